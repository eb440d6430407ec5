// Classifies the selected cells, those in the selected annotations, or all if nothing is selected.
// Detect the cells first. Their classes are replaced; their contours and other measurements are unchanged.
// Cells in an area of the class Ignore* are not classified.

import qupath.lib.objects.PathObjectTools
import qupath.lib.scripting.QP
import qupath.lib.scripting.ScriptAttributes

boolean usePixelsAsTheyAre = false  // true ignores the pixel sizes of the image and the model
def whitePoint = null  // the background's red, green and blue, such as [240, 235, 220]; null estimates it in each image

def selectedObjects = new HashSet(QP.getSelectedObjects())
def areas = selectedObjects.findAll { it.isAnnotation() }.collect { it.getROI() }
def ignoredAreas = new IgnoredAreas(QP.getAnnotationObjects())
// As in `histozoo infer`, a cell is located at the centroid of its nucleus, offset so that it lies on no border.
def getCentre = { cell ->
    def nucleus = PathObjectTools.getROI(cell, true)
    [nucleus.getCentroidX() + 0.001d, nucleus.getCentroidY() + 0.002d]
}
def cells = QP.getDetectionObjects().toList().findAll { cell ->
    if (cell.isTile() || !cell.getROI().isArea())
        return false
    def (double x, double y) = getCentre(cell)
    !selectedObjects || cell in selectedObjects || areas.any { it.contains(x, y) }
}
if (!cells) {
    println 'Nothing was classified. Detect cells first, for example with Analyze > Cell detection.'
    return
}

def server = QP.getCurrentServer()
try (def network = new Network(binding.variables[ScriptAttributes.FILE_PATH] as String);
     def levels = new Levels(server, network.card.convertToSrgb)) {
    levels.warnings.each { println it }
    def whiteBalance = new WhiteBalance(server, levels, network.card, whitePoint)
    def cutter = new Cutter(server, levels, whiteBalance, network.card, usePixelsAsTheyAre)
    // Sorted into horizontal bands, so that neighbouring cells reuse cached blocks.
    for (cell in cells.sort { Math.floor(it.getROI().getCentroidY() / 512d) * server.getWidth() + it.getROI().getCentroidX() }) {
        def (double x, double y) = getCentre(cell)
        if (!ignoredAreas.contains(x, y, cell.getROI().getImagePlane()))
            network.classify(cell, cutter.cutCell(PathObjectTools.getROI(cell, true)))
        else if (network.hasMeasurements(cell))
            cell.setPathClass(null)  // QuPath would still count the class from an earlier run
    }
    whiteBalance.messages.each { println it }
    println network.formatSummary('cells')
} finally {
    QP.fireHierarchyUpdate()
}
