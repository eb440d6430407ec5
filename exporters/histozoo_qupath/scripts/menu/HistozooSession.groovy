import java.nio.ByteBuffer
import java.nio.file.Files
import java.nio.file.Paths
import qupath.lib.common.GeneralTools
import qupath.lib.gui.QuPathGUI
import qupath.lib.images.servers.ImageServerBuilder
import qupath.lib.io.GsonTools
import qupath.lib.objects.PathObject
import qupath.lib.scripting.QP

/** Sends requests to a histozoo process, and applies its events. histozoo_qupath/menu/protocol.py defines both. */
class HistozooSession {
    private static final String PYTHON_URI = '@PYTHON_URI@'
    private static final String EVENT_PREFIX = 'histozoo-event ', TASK_KEY = 'histozoo task'
    private static final int THUMBNAIL_SIZE = 128
    private def window, project
    private Closure log
    private File workDirectory
    private List<String> messages
    private boolean hasFailed
    private volatile boolean isCancelled
    private volatile Process process

    HistozooSession(window, project, Closure log) {
        this.window = window
        this.project = project
        this.log = log
    }

    List<Map> listModels() {
        List<Map> choices = null
        execute([action: 'list'], { [] }) { Map event -> choices = event.choices }
        return isCancelled ? null : choices
    }

    void processImage(Map request, imageData, List<String> selectedIds) {
        def entry = project?.getEntry(imageData)
        execute(request, { [describeImage(0, entry, imageData) + [selected_ids: selectedIds]] }) { Map event ->
            replaceObjects(imageData.getHierarchy(), event)
        }
    }

    void processProject(Map request) {
        def entries = project.getImageList().toList()
        def describeImages = {
            (0..<entries.size()).findResults { int index ->
                window.updateProgress('Reading the project', index / (double) entries.size())
                isCancelled ? null : withImageData(entries[index], false) { describeImage(index, entries[index], it) }
            }
        }
        execute(request, describeImages) { Map event ->
            withImageData(entries[event.index as int], true) { replaceObjects(it.getHierarchy(), event) }
        }
    }

    /** Calls `action` with the data of `entry`. An open image has unsaved changes, and is left for the user to save. */
    def withImageData(entry, boolean shouldSave, Closure action) {
        def imageData = null, openImageData = QuPathGUI.getInstance().getAllViewers().collect { it.getImageData() }
            .find { it != null && project.getEntry(it) == entry }
        try {
            imageData = openImageData ?: entry.readImageData()
            def result = action(imageData)
            if (shouldSave && openImageData == null)
                entry.saveImageData(imageData)
            return result
        } catch (Exception error) {
            addError(entry.getImageName() + ': ' + error)
            return null
        } finally {
            if (openImageData == null)
                imageData?.close()
        }
    }

    Map describeImage(int index, entry, imageData) {
        def server = imageData.getServer(), calibration = server.getPixelCalibration(), uris = server.getURIs().toList()
        def annotationFile = new File(workDirectory, "annotations${index}.geojson")
        QP.exportObjectsToGeoJson(imageData.getHierarchy().getAnnotationObjects(), annotationFile.getPath(), 'FEATURE_COLLECTION')
        String builderJson = GsonTools.getInstance().toJson(server.getBuilder(), ImageServerBuilder.ServerBuilder)
        return [
            index: index,
            name: entry?.getImageName() ?: server.getMetadata().getName(),
            path: uris.size() == 1 ? GeneralTools.toPath(uris[0])?.toString() : null,
            builder: builderJson,
            width: server.getWidth(),
            height: server.getHeight(),
            z_count: server.nZSlices(),
            pixel_size: calibration.hasPixelSizeMicrons() ? [calibration.getPixelWidthMicrons(), calibration.getPixelHeightMicrons()] : null,
            metadata: new LinkedHashMap(entry?.getMetadata() ?: [:]),
            annotation_path: annotationFile.getPath(),
        ] + (builderJson.contains('BioFormats') ? writeThumbnail(server, new File(workDirectory, "thumbnail$index")) : [:])
    }

    /** Writes the pixels by which histozoo identifies a scene. Only Bio-Formats reads files with several. */
    Map writeThumbnail(server, File file) {
        double downsample = Math.max(Math.max(server.getWidth(), server.getHeight()) / (double) THUMBNAIL_SIZE, 1d)
        def raster = server.readRegion(downsample, 0, 0, server.getWidth(), server.getHeight(), server.nZSlices().intdiv(2), 0).getRaster()
        int rowCount = raster.getHeight(), columnCount = raster.getWidth()
        def buffer = ByteBuffer.allocate(Float.BYTES * raster.getNumBands() * rowCount * columnCount), samples = buffer.asFloatBuffer()
        for (int band = 0; band < raster.getNumBands(); band++)
            samples.put(raster.getSamples(0, 0, columnCount, rowCount, band, new float[rowCount * columnCount]))
        Files.write(file.toPath(), buffer.array())
        return [thumbnail_path: file.getPath(), thumbnail_size: [rowCount, columnCount]]
    }

    /** Adds the objects of `event`, and removes only those that an earlier run of the same task made there. */
    void replaceObjects(hierarchy, Map event) {
        def gson = GsonTools.getInstance(), objectFile = new File(event.object_path as String), newObjects = []
        def area = gson.fromJson(event.area as String, PathObject).getROI()
        // PathIO.readObjects would hold the JSON tree of all objects in memory.
        objectFile.eachLine('UTF-8') { String line -> newObjects << gson.fromJson(line, PathObject) }
        objectFile.delete()
        def replacedIds = new HashSet(event.replaced_ids + newObjects.collect { it.getID().toString() })
        def oldObjects = hierarchy.getAnnotationObjects().findAll { replacedIds.contains(it.getID().toString()) }
        oldObjects += hierarchy.getDetectionObjects().findAll { detection ->
            def roi = detection.getROI()
            def isReplaced = replacedIds.contains(detection.getID().toString()) ||
                (area.getZ() == roi.getZ() && area.contains(roi.getCentroidX(), roi.getCentroidY()))
            isReplaced && detection.getMetadata().get(TASK_KEY) == event.task
        }
        hierarchy.removeObjects(oldObjects, true)
        hierarchy.addObjects(newObjects)
    }

    /** Runs `request` on the images that `describeImages` returns. `handleResult` receives each result event. */
    void execute(Map request, Closure describeImages, Closure handleResult) {
        messages = []
        hasFailed = false
        workDirectory = Files.createTempDirectory('histozoo').toFile()
        window.openProgress { cancel() }
        try {
            def images = describeImages()
            if (!isCancelled)
                runProcess(request + [images: images], handleResult)
        } catch (Exception error) {
            if (!isCancelled)
                addError(error.getMessage() ?: error.toString())
        } finally {
            stopProcess()
            process?.onExit()?.join()
            workDirectory.deleteDir()
            window.closeProgress()
        }
        if (isCancelled)
            addMessage('Cancelled. Images that were finished keep their new objects.')
        if (hasFailed || request.action != 'list')
            window.showMessages(messages, hasFailed)
    }

    void runProcess(Map request, Closure handleResult) {
        def pythonPath = Paths.get(new URI(PYTHON_URI))
        if (!Files.exists(pythonPath))
            throw new IOException("histozoo is no longer installed at $pythonPath. Run `histozoo setup-qupath` again.")
        File projectDirectory = project?.getPath()?.toFile()?.getAbsoluteFile()?.getParentFile()
        def requestFile = new File(workDirectory, 'request.json'), errorFile = new File(workDirectory, 'stderr.txt')
        def directories = [work_directory: workDirectory.getPath(), project_directory: projectDirectory?.getPath()]
        requestFile.setText(GsonTools.getInstance().toJson(request + directories), 'UTF-8')
        // The user's text is only in the request file. -P prevents imports from the working directory.
        def processBuilder = new ProcessBuilder([pythonPath.toString(), '-P', '-m', 'histozoo_qupath.menu', requestFile.getPath()])
        processBuilder.directory(projectDirectory).redirectError(errorFile)
        // A cancelled process cannot delete its own temporary files.
        processBuilder.environment().put('TMPDIR', workDirectory.getPath())
        process = processBuilder.start()
        process.getOutputStream().close()
        if (isCancelled)
            return
        process.getInputStream().eachLine('UTF-8') { String line ->
            if (Thread.currentThread().isInterrupted())
                cancel()
            if (line.startsWith(EVENT_PREFIX))
                handleEvent(GsonTools.getInstance().fromJson(line.drop(EVENT_PREFIX.length()), Map), handleResult)
        }
        if (process.waitFor() != 0 && !isCancelled) {
            hasFailed = true
            if (errorFile.length() || !messages)
                addError("histozoo ended with the exit status ${process.exitValue()}.\n" + errorFile.readLines('UTF-8').takeRight(20).join('\n'))
        }
    }

    void handleEvent(Map event, Closure handleResult) {
        if (event.type == 'progress')
            window.updateProgress(event.text as String, event.fraction as double)
        else if (event.type == 'message')
            addMessage(event.text as String)
        else
            handleResult(event)
    }

    void cancel() {
        isCancelled = true
        stopProcess()
    }

    void stopProcess() {
        // On Windows, the python.exe of a virtual environment runs the interpreter as a child process.
        process?.descendants()?.forEach { it.destroyForcibly() }
        process?.toHandle()?.destroyForcibly()
    }

    void addMessage(String text) {
        messages << text
        log.call(text)
    }

    void addError(String text) {
        hasFailed = true
        addMessage('Error: ' + text)
    }
}
