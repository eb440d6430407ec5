import javax.imageio.ImageIO
import org.bytedeco.javacpp.FloatPointer
import org.bytedeco.javacpp.PointerScope
import org.bytedeco.opencv.global.opencv_core
import org.bytedeco.opencv.global.opencv_dnn
import org.bytedeco.opencv.opencv_core.Mat
import org.bytedeco.opencv.opencv_core.MatVector
import org.bytedeco.opencv.opencv_core.StringVector
import qupath.lib.io.GsonTools
import qupath.lib.objects.classes.PathClass
import qupath.opencv.tools.OpenCVTools

/** Runs the model in this script's directory with QuPath's OpenCV. The constructor runs the self-test. */
class Network implements AutoCloseable {
    Map card
    private def net
    private int[] classCounts, oodCounts

    Network(String scriptPath) {
        File directory = scriptPath ? new File(scriptPath).getParentFile() : null
        if (!directory || !new File(directory, 'model.json').isFile())
            throw new IOException('Open this script from the exported directory, which contains model.json.')
        card = GsonTools.getInstance().fromJson(new File(directory, 'model.json').getText('UTF-8'), Map)
        classCounts = new int[card.classes.size()]
        oodCounts = new int[card.classes.size()]
        // On Windows, OpenCV cannot open a path that is not ASCII.
        net = opencv_dnn.readNetFromONNX(new File(directory, 'model.onnx').getBytes())
        try {
            runSelfTest(ImageIO.read(new File(directory, 'self_test.png')))
        } catch (Exception error) {
            close()
            throw error
        }
    }

    /** Sets the class and the measurements of a tile or a cell. */
    void classify(object, float[] patch) {
        def values = runInference(patch), probabilities = values.take(card.classes.size())
        int bestIndex = probabilities.indexOf(probabilities.max())
        def measurements = object.getMeasurements()
        card.classes.eachWithIndex { name, i -> measurements.put('Probability: ' + name, values[i]) }
        classCounts[bestIndex]++
        if (card.unfamiliarityThreshold) {
            int oodFlag = values.last() > card.unfamiliarityThreshold ? 1 : 0
            measurements.put('Unfamiliarity', values.last())
            measurements.put('Unfamiliar', oodFlag)
            oodCounts[bestIndex] += oodFlag
        } else {
            // Otherwise an earlier model's values would be attributed to this model.
            ['Unfamiliarity', 'Unfamiliar'].findAll { measurements.containsKey(it) }.each { measurements.put(it, Double.NaN) }
        }
        def pathClass = PathClass.fromString(card.classes[bestIndex], card.colours[bestIndex] as Integer)
        // An existing class would otherwise keep its old colour.
        pathClass.setColor(card.colours[bestIndex] as Integer)
        object.setPathClass(pathClass)
    }

    /** Returns the count of each class, one per line. `objectName` is "tiles" or "cells". */
    String formatSummary(String objectName) {
        int total = classCounts.sum(), oodTotal = oodCounts.sum()
        def formatPercent = { int count, int totalCount -> "${Math.round(100d * count / totalCount)}%" }
        def formatOodNote = { int count, int totalCount ->
            card.unfamiliarityThreshold && totalCount ? " ($count unfamiliar, ${formatPercent(count, totalCount)})" : ''
        }
        def lines = ["Classified $total $objectName${formatOodNote(oodTotal, total)}:"]
        card.classes.eachWithIndex { name, i -> lines << "  $name: ${classCounts[i]}${formatOodNote(oodCounts[i], classCounts[i])}" }
        if (2 * oodTotal > total)
            lines << "Most of these $objectName (${formatPercent(oodTotal, total)}) are unlike the training data. Do not trust their classes."
        return lines.join('\n')
    }

    boolean hasMeasurements(object) {
        card.classes.every { object.getMeasurements().containsKey('Probability: ' + it) }
    }

    void close() {
        net.close()
    }

    private List<Float> runInference(float[] patch) {
        if (Thread.currentThread().isInterrupted())
            throw new InterruptedException('The script was stopped.')
        // The scope frees all native memory that is allocated inside it.
        try (def scope = new PointerScope()) {
            def blob = new Mat([1, card.channels, card.height, card.width] as int[], opencv_core.CV_32F)
            new FloatPointer(blob.data()).put(patch)
            def outputs = new MatVector()
            net.setInput(blob)
            net.forward(outputs, new StringVector(card.outputs as String[]))
            return outputs.get().toList().collectMany { OpenCVTools.extractFloats(it).toList() }
        }
    }

    private void runSelfTest(image) {
        def pixels = image.getRGB(0, 0, image.getWidth(), image.getHeight(), null, 0, image.getWidth()).toList()
        def planes = [16, 8, 0, 24].take(card.channels as int).collectMany { bitOffset -> pixels.collect { it >> bitOffset & 255 } }
        def actual = runInference(planes as float[]).take(card.classes.size())
        if (![actual, card.selfTest].transpose().every { Math.abs(it[0] - it[1]) <= card.tolerance })
            throw new IllegalStateException("The self-test has failed: the model gives $actual, not $card.selfTest. " +
                'Run it with `histozoo infer` instead, and import the objects.geojson.gz that it writes.')
    }
}
