// Classifies tiles in the selected annotations, or in all if none is selected, outside the areas of the class Ignore*.
// The only objects that it removes are tiles from its earlier runs that now lie in such an area.

import qupath.lib.objects.PathObjects
import qupath.lib.roi.ROIs
import qupath.lib.scripting.QP
import qupath.lib.scripting.ScriptAttributes

boolean usePixelsAsTheyAre = false  // true ignores the pixel sizes of the image and the model
def whitePoint = null  // the background's red, green and blue, such as [240, 235, 220]; null estimates it in each image

def ignoredAreas = new IgnoredAreas(QP.getAnnotationObjects())
def areas = (QP.getSelectedObjects() ?: QP.getAnnotationObjects()).findAll {
    it.isAnnotation() && it.getROI().isArea() && !IgnoredAreas.isIgnored(it)
}
if (!areas) {
    println 'Nothing was classified. Draw or select an annotation around the tissue first.'
    return
}

def server = QP.getCurrentServer()
try (def network = new Network(binding.variables[ScriptAttributes.FILE_PATH] as String);
     def levels = new Levels(server, network.card.convertToSrgb)) {
    levels.warnings.each { println it }
    def whiteBalance = new WhiteBalance(server, levels, network.card, whitePoint)
    def cutter = new Cutter(server, levels, whiteBalance, network.card, usePixelsAsTheyAre)
    def getTileKey = { roi -> [roi.getBoundsX(), roi.getBoundsY(), roi.getBoundsWidth(), roi.getImagePlane()] }
    // The tiles of an earlier run are updated, not duplicated.
    def existingTiles = QP.getDetectionObjects().findAll { it.isTile() && network.hasMeasurements(it) }
        .collectEntries { [(getTileKey(it.getROI())): it] }
    def visitedKeys = new HashSet()
    def staleTiles = []
    int width = cutter.tileWidth, height = cutter.tileHeight

    // The grid starts at the origin of the image, as in `histozoo infer`.
    for (area in areas.sort { it.getROI().getArea() }) {
        def roi = area.getROI(), newTiles = []
        int left = Math.max(roi.getBoundsX(), 0d) / width, top = Math.max(roi.getBoundsY(), 0d) / height
        for (int y = top * height; y < roi.getBoundsY() + roi.getBoundsHeight(); y += height) {
            for (int x = left * width; x < roi.getBoundsX() + roi.getBoundsWidth(); x += width) {
                int w = Math.min(width, server.getWidth() - x), h = Math.min(height, server.getHeight() - y)
                double centreX = x + w / 2d + 0.001d, centreY = y + h / 2d + 0.002d
                if (w <= 0 || 2d * w * h < width * height || !roi.contains(centreX, centreY))
                    continue
                def box = ROIs.createRectangleROI(x, y, w, h, roi.getImagePlane())
                if (!visitedKeys.add(getTileKey(box)))
                    continue
                if (ignoredAreas.contains(centreX, centreY, roi.getImagePlane())) {
                    if (existingTiles[getTileKey(box)])
                        staleTiles << existingTiles[getTileKey(box)]
                    continue
                }
                def tile = existingTiles[getTileKey(box)] ?: PathObjects.createTileObject(box)
                network.classify(tile, cutter.cutTile(x, y, roi.getImagePlane()))
                if (!existingTiles[getTileKey(box)])
                    newTiles << tile
            }
        }
        area.addChildObjects(newTiles)
    }
    QP.getCurrentHierarchy().removeObjects(staleTiles, true)
    whiteBalance.messages.each { println it }
    println network.formatSummary('tiles')
} finally {
    QP.fireHierarchyUpdate()
}
