import groovy.transform.CompileStatic
import java.awt.Shape

/** Extracts patches as histozoo does: the same pyramid level, white balance, reflected edges and Lanczos-3 kernel. */
class Cutter {
    int tileWidth, tileHeight
    private Levels levels
    private WhiteBalance whiteBalance
    private Map card
    private double stepX, stepY  // full-resolution pixels per pixel of the level
    private int level, windowWidth, windowHeight, width, height

    Cutter(server, Levels levels, WhiteBalance whiteBalance, Map card, boolean ignorePixelSizes) {
        this.levels = levels
        this.whiteBalance = whiteBalance
        this.card = card
        (width, height) = [card.width as int, card.height as int]
        def calibration = server.getPixelCalibration()
        Double mpp = calibration.hasPixelSizeMicrons() ? calibration.getAveragedPixelSizeMicrons() : null
        if (!ignorePixelSizes && ((mpp == null) != (card.nativeMpp == null) || mpp && mpp > 4 * card.nativeMpp))
            throw new IllegalArgumentException("The image's pixel size is ${mpp ?: 'unknown'} um/px, and the model's is " +
                "${card.nativeMpp ?: 'unknown'}. Set the pixel size in the Image tab, or set usePixelsAsTheyAre.")
        def isClose = { actual, expected -> Math.abs(actual / expected - 1) <= 0.03d + 1e-9d }
        double ratio = ignorePixelSizes || !mpp || isClose(card.nativeMpp, mpp) ? 1d : card.nativeMpp / mpp
        double fieldWidth = ratio * card.nativeWidth, fieldHeight = ratio * card.nativeHeight
        level = levels.findCoarsestLevel(Math.min(fieldWidth / width, fieldHeight / height) * 1.03d)
        (stepX, stepY) = levels.getDownsamples(level)
        if (level > 0 && isClose(stepX, fieldWidth / width) && isClose(stepY, fieldHeight / height))
            (fieldWidth, fieldHeight) = [width * stepX, height * stepY]
        (tileWidth, tileHeight) = [fieldWidth, fieldHeight].collect { Math.rint(it) as int }
        (windowWidth, windowHeight) = [fieldWidth / stepX, fieldHeight / stepY].collect { Math.rint(it) as int }
    }

    float[] cutTile(int x, int y, plane) {
        def (int left, int top) = roundCorner(x / stepX, y / stepY)
        return readPatch(left, top, plane)
    }

    float[] cutCell(roi) {
        def (double x, double y) = [roi.getCentroidX(), roi.getCentroidY()].collect { Math.rint(it * 100d) / 100d }
        def (int left, int top) = roundCorner(x / stepX - windowWidth / 2d, y / stepY - windowHeight / 2d)
        float[] patch = readPatch(left, top, roi.getImagePlane())
        addMask(patch, roi.getShape(), left, top, card.surroundings == 'white')
        return patch
    }

    private List<Integer> roundCorner(double x, double y) {
        [[x, y], levels.sizes[level]].transpose().collect { coordinate, size -> Math.min(Math.rint(coordinate) as int, size - 1) }
    }

    /** Returns the patch whose top left corner is at `left` and `top`, in pixels of the pyramid level. */
    private float[] readPatch(int left, int top, plane) {
        def (int levelWidth, int levelHeight) = levels.sizes[level]
        int x = Math.max(left, 0), columns = Math.min(left + windowWidth, levelWidth) - x
        int y = Math.max(top, 0), rows = Math.min(top + windowHeight, levelHeight) - y
        int[] pixels = levels.read(level, x, y, columns, rows, plane)
        whiteBalance.applyGains(pixels, plane)
        return buildChannelPlanes(pixels, columns, left - x, top - y, card.channels as int)
    }

    @CompileStatic
    private float[] buildChannelPlanes(int[] pixels, int columns, int left, int top, int channels) {
        float[] patch = new float[channels * height * width]
        int rows = (int) (pixels.length / (double) columns)
        for (int channel = 0; channel < 3; channel++) {
            int[] plane = new int[windowHeight * windowWidth]
            for (int y = 0; y < windowHeight; y++)
                for (int x = 0; x < windowWidth; x++) {
                    int pixel = pixels[reflectIndex(top + y, rows) * columns + reflectIndex(left + x, columns)]
                    plane[y * windowWidth + x] = (pixel >> (16 - 8 * channel)) & 255
                }
            if (windowWidth != width || windowHeight != height)
                plane = resizeAndTranspose(resizeAndTranspose(plane, windowHeight, windowWidth, width), width, windowHeight, height)
            for (int i = 0; i < plane.length; i++)
                patch[channel * plane.length + i] = (float) plane[i]
        }
        return patch
    }

    @CompileStatic
    private void addMask(float[] patch, Shape contour, int left, int top, boolean whitenOutside) {
        double scaleX = windowWidth / (double) width, scaleY = windowHeight / (double) height
        for (int y = 0; y < height; y++)
            for (int x = 0; x < width; x++) {
                double centreX = (left + (x + 0.5d) * scaleX) * stepX, centreY = (top + (y + 0.5d) * scaleY) * stepY
                // A centre on the contour counts as inside. `contains` would exclude the right and bottom edges.
                boolean isInside = contour.intersects(centreX - 1e-5d, centreY - 1e-5d, 2e-5d, 2e-5d)
                for (int channel = 0; channel < 4; channel++)
                    if (channel == 3 ? isInside : whitenOutside && !isInside)
                        patch[(channel * height + y) * width + x] = 255f
            }
    }

    @CompileStatic
    private static int reflectIndex(int index, int length) {
        int period = Math.max(2 * length - 2, 1), offset = Math.floorMod(index, period)
        return offset < length ? offset : period - offset
    }

    /** Resizes each row to `size` and returns the transpose. The weights have 22 bits of precision, as in Pillow. */
    @CompileStatic
    private static int[] resizeAndTranspose(int[] source, int rows, int length, int size) {
        int[] result = new int[size * rows]
        double scale = length / (double) size, filterScale = Math.max(scale, 1d)
        for (int outputIndex = 0; outputIndex < size; outputIndex++) {
            double centre = (outputIndex + 0.5d) * scale, total = 0d
            int first = Math.max((int) (centre - 3 * filterScale + 0.5d), 0)
            double[] weights = new double[Math.min((int) (centre + 3 * filterScale + 0.5d), length) - first]
            for (int i = 0; i < weights.length; i++) {
                double t = Math.PI * (first + i + 0.5d - centre) / filterScale
                weights[i] = t == 0d ? 1d : 3 * Math.sin(t) * Math.sin(t / 3d) / (t * t)
                total += weights[i]
            }
            for (int row = 0; row < rows; row++) {
                long sum = 1 << 21
                for (int i = 0; i < weights.length; i++)
                    sum += source[row * length + first + i] * Math.round(weights[i] / total * (1 << 22))
                result[outputIndex * rows + row] = (int) Math.max(0L, Math.min(sum >> 22, 255L))
            }
        }
        return result
    }
}
