// Runs scripts as QuPath does, through Java's script engine, against the stubs: run.groovy JOBS.json RESULTS.json

import groovy.json.JsonOutput
import groovy.json.JsonSlurper
import javax.imageio.ImageIO
import javax.script.SimpleScriptContext
import org.codehaus.groovy.jsr223.GroovyScriptEngineImpl

def request = new JsonSlurper().parse(new File(args[0]), 'UTF-8'), loader = new GroovyClassLoader(this.class.classLoader)
new File(request.stubs).text.split(/(?m)^(?=package )/).tail().each { loader.parseClass(it) }
def loadStubClass = { String name -> loader.loadClass(name.startsWith('org') ? name : "qupath.lib.$name") }
def createStub = { String name, Object argument -> loadStubClass(name).newInstance([argument] as Object[]) }
def scripting = loadStubClass('scripting.QP'), engine = new GroovyScriptEngineImpl(loader)
loadStubClass('org.bytedeco.opencv.opencv_dnn.Net').command = request.opencv
def openslide = new ProcessBuilder(request.openslide).redirectError(ProcessBuilder.Redirect.INHERIT).start()
loadStubClass('images.servers.openslide.jna.OpenSlideLoader').process = openslide

def openImage = { image ->
    def objects = image.objects.collect { it ->
        def label = it.label ? loadStubClass('objects.classes.PathClass').fromString(it.label, 0) : null
        def nucleus = it.nucleus ? createStub('roi.ROI', it.nucleus) : null
        createStub('objects.PathObject', [kind: it.kind, boundary: createStub('roi.ROI', it.ring), nucleus: nucleus, pathClass: label])
            .tap { object -> object.measurements.putAll(it.measurements ?: [:]); object.metadata.putAll(it.metadata ?: [:]) }
    }
    def uri = new File(image.path).toURI(), server
    if (image.levels) {
        def levelImages = image.levels.collect { ImageIO.read(new File(it)) }
        def metadata = loadStubClass('images.servers.ImageServerMetadata').of(levelImages.collect { [it.width, it.height] })
        server = createStub('images.servers.InMemoryServer', [levelImages: levelImages, metadata: metadata, serverType: 'Bio-Formats'])
    } else {
        server = loadStubClass('images.servers.openslide.OpenslideImageServer').newInstance(uri, image.args)
    }
    if (image.rotated)
        server = createStub('images.servers.openslide.WrappingServer', [inner: server, metadata: server.metadata, serverType: server.serverType + ' (Rotate 180)'])
    server.uri = uri
    server.pixelCalibration = createStub('images.servers.PixelCalibration', [mpp: image.mpp])
    server.builder = image.builder ?: image.rotated ? new Object()
        : createStub('images.servers.ImageServerBuilder$DefaultImageServerBuilder', [uri: uri, args: image.builderArgs])
    loadStubClass('images.servers.ImageServers').seriesByUri[uri] = image.allSeries
    createStub('projects.ProjectImageEntry', [
        uri: uri,
        server: server,
        hierarchy: createStub('objects.PathObjectHierarchy', [rootObjects: objects]),
        serverBuilder: server.builder,
    ])
}

def results = request.jobs.collectEntries { name, job ->
    loadStubClass('objects.classes.PathClass').instances.clear()
    def entries = job.images.collect(openImage), printed = new StringWriter(), error = null
    scripting.project = createStub('projects.Project', [path: new File(job.project ?: 'project.qpproj').toPath(), imageList: entries])
    scripting.currentServer = entries[0].server
    scripting.hierarchy = entries[0].hierarchy
    scripting.selectedObjects = (job.selected ?: []).collect { entries[0].hierarchy.rootObjects[it] }
    scripting.updates = 0
    loadStubClass('gui.QuPathGUI').instance.job = job
    try {
        (job.runs ?: 1).times {
            def context = new SimpleScriptContext(writer: printed)
            context.setAttribute('qupath.script.file', job.script, SimpleScriptContext.ENGINE_SCOPE)
            def script = new File(job.script).getText('UTF-8')
            if (job.whitePoint) {
                // Simulates the user's edit with a variable, so that the engine compiles the script once for all values.
                script = script.replace('whitePoint = null', 'whitePoint = jobWhitePoint')
                context.setAttribute('jobWhitePoint', job.whitePoint, SimpleScriptContext.ENGINE_SCOPE)
            }
            engine.eval(script, context)
        }
    } catch (Throwable thrown) {
        error = thrown.toString()
    }
    def describeObject = {
        [kind: it.kind, ring: it.boundary.ring, label: it.pathClass?.name, colour: it.pathClass?.color,
            measurements: it.measurements.collectEntries { key, value -> [(key): Double.isNaN(value as double) ? 'NaN' : value] }]
    }
    def objects = scripting.hierarchy.listAllObjects().collect(describeObject)
    def savedObjects = job.form ? entries.collect { it.hierarchy.listAllObjects().collect(describeObject) } : null
    def unfreed = loadStubClass('org.bytedeco.javacpp.Pointer').unfreed.size()
    [(name): [objects: objects, savedObjects: savedObjects, printed: printed.toString(), error: error, unfreed: unfreed, updates: scripting.updates]]
}
openslide.outputStream.close()
new File(args[1]).setText(JsonOutput.toJson(results), 'UTF-8')
