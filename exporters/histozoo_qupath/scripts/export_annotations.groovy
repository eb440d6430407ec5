// Writes the saved annotations of every image in the project into its subdirectory histozoo-training. Run it once, then:
//     histozoo train histozoo-training/slides.csv --method sml-pnn -o model.onnx

import qupath.lib.common.GeneralTools
import qupath.lib.images.servers.ImageServerBuilder
import qupath.lib.images.servers.ImageServers
import qupath.lib.scripting.QP

boolean includeClassifiedCells = false  // true for --cells, if you have classified detections yourself

def project = QP.getProject()
if (!project) {
    println 'Nothing was exported. Open a project first.'
    return
}
def outputDirectory = new File(project.getPath().toFile().getParentFile(), 'histozoo-training')
def entries = project.getImageList(), entryCounts = entries.countBy { it.getURIs().toList() }
def rows = []
outputDirectory.mkdirs()

// Returns the scene number, counted from 1 without labels and thumbnails, or 0 if the file has no numbered scenes.
def findSceneNumber = { builder ->
    def getSeries = { (it.getArgs() ?: []).join(' ').find(/--series[ =](\d+)/) { match, series -> series } }
    if (getSeries(builder) == null || !(builder.getURI().getPath() ==~ /(?i).*\.(czi|nd2|lif|tiff?|btf|tf8)/))
        return 0
    def allSeries = ImageServers.getImageSupport(builder.getURI(), '--classname', 'BioFormatsServerBuilder').getBuilders().collect(getSeries)
    allSeries.size() > 1 ? allSeries.indexOf(getSeries(builder)) + 1 : 0
}

entries.eachWithIndex { entry, index ->
    def hierarchy = entry.readHierarchy(), uris = entry.getURIs().toList()
    def objects = hierarchy.getAnnotationObjects().toList()
    if (includeClassifiedCells)
        objects += hierarchy.getDetectionObjects().findAll { it.getPathClass() && !it.isTile() }
    if (!objects)
        return
    def slide = uris.size() == 1 ? GeneralTools.toPath(uris[0]) : null
    // The coordinates of a rotated or cropped image differ from histozoo's.
    boolean isUntransformed = slide != null && entry.getServerBuilder() instanceof ImageServerBuilder.DefaultImageServerBuilder
    int sceneNumber = isUntransformed ? findSceneNumber(entry.getServerBuilder()) : 0
    if (!isUntransformed || (entryCounts[uris] > 1 && !sceneNumber)) {
        println "${entry.getImageName()} was skipped: it is not a complete, untransformed image in one local file. " +
            'Run `histozoo setup-qupath` and train from the menu, or export it as OME-TIFF.'
        return
    }
    def name = "image-${index + 1}.geojson".toString()
    QP.exportObjectsToGeoJson(objects, new File(outputDirectory, name).getPath(), 'FEATURE_COLLECTION')
    try (def server = entry.readImageData().getServer()) {
        def calibration = server.getPixelCalibration()
        def mpp = calibration.hasPixelSizeMicrons() ? calibration.getAveragedPixelSizeMicrons() : ''
        // With --no-crop, QuPath's origin is the corner of the scanner's canvas, so `train` must shift the annotations.
        boolean noCrop = Scan.canOpen(server) && new Scan(server).withCloseable { !it.cropped }
        def imagePath = slide.toAbsolutePath().toString() + (sceneNumber ? '#' + sceneNumber : '')
        rows << ['"' + imagePath.replace('"', '""') + '"', name, mpp, noCrop].join(',')
    }
}
new File(outputDirectory, 'slides.csv').setText((['image,annotations,mpp,no_crop'] + rows).join('\n') + '\n', 'UTF-8')
println "Wrote the annotations of ${rows.size()} images into $outputDirectory"
