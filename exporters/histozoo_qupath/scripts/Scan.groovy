import groovy.transform.CompileStatic
import qupath.lib.common.GeneralTools
import qupath.lib.images.servers.openslide.OpenslideImageServer
import qupath.lib.images.servers.openslide.jna.OpenSlideLoader

/**
 * Reads a slide with QuPath's OpenSlide, in the coordinates of the open image. QuPath's tiles are unsuitable: they have
 * no alpha channel, may be colour-converted, and are blurred on levels whose downsample is not an integer.
 */
class Scan implements AutoCloseable {
    private static final int BLOCK_SIZE = 512, MAX_SINGLE_BLOCK_SIZE = 4096, JPEG_BLOCK_SIZE = 8
    private static final int MARGIN = 6  // px; the edge error of unblending decays to zero over this distance
    List<List<Integer>> sizes
    /** Whether the coordinates start at the scanned area, and not at the corner of the scanner's canvas. */
    boolean cropped
    private def slide
    private List<Integer> levels
    private List<Double> downsamples
    private int left, top
    private boolean blendsPixels

    static File findLocalFile(server) {
        def uris = server.getURIs().toList()
        def file = uris.size() == 1 ? GeneralTools.toPath(uris[0])?.toFile() : null
        return file?.isFile() ? file.toPath().toRealPath().toFile() : null
    }

    static boolean canOpen(server) {
        server instanceof OpenslideImageServer && findLocalFile(server) != null
    }

    Scan(server) {
        slide = OpenSlideLoader.openImage(findLocalFile(server).getPath())
        Map<String, String> metadata = slide.getProperties()
        List<Integer> size = [server.getWidth(), server.getHeight()]
        def readLevelProperty = { int level, String name -> metadata.get("openslide.level[$level].$name".toString())?.toDouble() }
        // OpenSlide adds levels to an NDPI file by downsampling its tiles. histozoo reads only the stored levels.
        levels = (0..<slide.getLevelCount()).findAll {
            metadata.get('openslide.vendor') != 'hamamatsu' || (readLevelProperty(it, 'tile-height') ?: JPEG_BLOCK_SIZE) >= JPEG_BLOCK_SIZE
        }
        downsamples = levels.collect { readLevelProperty(it, 'downsample') }
        sizes = levels.collect { [slide.getLevelWidth(it) as int, slide.getLevelHeight(it) as int] }
        def bounds = ['x', 'y', 'width', 'height'].collect { metadata.get('openslide.bounds-' + it)?.toInteger() }
        cropped = null !in bounds && size == bounds.drop(2)
        if (cropped) {
            (left, top) = bounds
            sizes = downsamples.collect { factor -> size.collect { Math.max(Math.rint(it / factor) as int, 1) } }
        }
        blendsPixels = metadata.get('openslide.vendor') != 'leica'
    }

    List<Integer> getBlockSize(int level) {
        // Only a read from the level's origin is guaranteed to be aligned with its pixels.
        int levelSize = sizes[level].max()
        return [downsamples[level] % 1 && levelSize <= MAX_SINGLE_BLOCK_SIZE ? levelSize : BLOCK_SIZE] * 2
    }

    int[] decode(int level, int x, int y, int width, int height, plane) {
        double downsample = downsamples[level]
        def spanX = computeSpan((left / downsample as int) + x, width, downsample)
        def spanY = computeSpan((top / downsample as int) + y, height, downsample)
        int[] argb = new int[spanX.length * spanY.length]
        slide.paintRegionARGB(argb, spanX.start, spanY.start, levels[level], spanX.length, spanY.length)
        return compositeOnWhite(argb, spanX.length, spanX.shift, spanY.shift, spanX.padding, spanY.padding, width, height)
    }

    void close() {
        slide.close()
    }

    /**
     * Returns the range to read along one axis. OpenSlide divides a full-resolution coordinate by the downsample,
     * and blends each pixel with its neighbour by the fractional part.
     */
    private Map computeSpan(int first, int count, double downsample) {
        if (!blendsPixels || first == 0 || downsample % 1 == 0)
            return [start: Math.ceil(first * downsample) as long, length: count, padding: 0, shift: 0d]
        int padding = Math.min(first, MARGIN)
        long start = Math.rint((first - padding) * downsample)
        double shift = start / downsample - (first - padding)
        return [start: start, length: padding + count + MARGIN, padding: padding, shift: Math.abs(shift) > 1d / 256 ? shift : 0d]
    }

    /** Unblends premultiplied `argb`, crops it to the requested region, and composites it on white. */
    @CompileStatic
    private static int[] compositeOnWhite(int[] argb, int columns, double shiftX, double shiftY, int left, int top, int width, int height) {
        int rows = Math.floorDiv(argb.length, columns)
        int[] result = new int[width * height], background = new int[width * height]
        float[] values = new float[argb.length]
        for (int bitOffset = 24; bitOffset >= 0; bitOffset -= 8) {
            for (int i = 0; i < argb.length; i++)
                values[i] = (float) ((argb[i] >> bitOffset) & 255)
            for (int x = 0; x < columns; x++)
                unblend(values, x, columns, rows, shiftY)
            for (int y = 0; y < height; y++) {
                unblend(values, (top + y) * columns, 1, columns, shiftX)
                for (int x = 0; x < width; x++) {
                    float unrounded = values[(top + y) * columns + left + x]
                    int value = Math.max(0, Math.min((int) Math.rint(unrounded), 255)), index = y * width + x
                    if (bitOffset == 24)
                        background[index] = unrounded > 253f && (shiftX != 0d || shiftY != 0d) ? 0 : 255 - value
                    else
                        result[index] = result[index] | (Math.min(value + background[index], 255) << bitOffset)
                }
            }
        }
        return result
    }

    /** Solves blended[i] = (1 - shift) line[i] + shift line[i + 1]. A negative shift is towards i - 1. */
    @CompileStatic
    private static void unblend(float[] values, int start, int step, int count, double shift) {
        double fraction = Math.abs(shift)
        int stride = shift < 0d ? step : -step, index = shift < 0d ? start : start + (count - 1) * step
        for (int i = 1; fraction > 0d && i < count; i++) {
            index += stride
            values[index] = (float) ((values[index] - fraction * values[index - stride]) / (1d - fraction))
        }
    }
}
