import groovy.transform.CompileStatic
import javax.imageio.ImageIO
import qupath.lib.images.servers.ImageServerBuilder

/** An image's pyramid as histozoo reads it: no resampling, unscanned areas white, and in the model's colour space. */
class Levels implements AutoCloseable {
    private static final int MAX_CACHED_PIXELS = 1 << 25
    List<String> warnings = []
    private def source
    private Profile profile
    private Map<List, int[]> blockCache = new LinkedHashMap(16, 0.75f, true)
    private long cachedPixelCount = 0

    Levels(server, boolean toSrgb) {
        if (!server.isRGB())
            throw new IllegalArgumentException('The model takes brightfield RGB images, and this image is not RGB.')
        def file = Scan.findLocalFile(server), profileBytes = Profile.readEmbedded(file)
        // Java's decoder applies a JPEG's profile, so QuPath's pixels for a JPEG depend on its reader.
        byte[] jpeg = profileBytes && Profile.isJpeg(file) ? Profile.splitJpeg(file.bytes).remainder : null
        boolean isConverted = false
        if (Scan.canOpen(server))
            source = new Scan(server)
        else if (jpeg && server.getBuilder() instanceof ImageServerBuilder.DefaultImageServerBuilder)
            source = new DecodedImage(image: ImageIO.read(new ByteArrayInputStream(jpeg)))
        else {
            source = new ServerTiles(server)
            def reader = "${server.getServerType()} ${server.getPath()}"
            isConverted = reader.contains('(ICC profile)') || jpeg && reader =~ /Bio-?Formats/
        }
        if (isConverted && !toSrgb)
            throw new IllegalArgumentException('QuPath converts the colours of this image, and the model was trained ' +
                'on stored colours. Add the image to the project again, without rotating or cropping it.')
        try {
            profile = profileBytes && toSrgb && !isConverted ? Profile.fromBytes(profileBytes) : null
        } catch (RuntimeException error) {
            warnings << "The image has a colour profile that cannot be used ($error.message), so it is treated as sRGB.".toString()
        }
    }

    /** Returns the width and height of each level. */
    List<List<Integer>> getSizes() {
        source.sizes
    }

    /** Returns the full-resolution pixels per pixel of `level`, in x and y. */
    List<Double> getDownsamples(int level) {
        List<Integer> fullSize = sizes[0], levelSize = sizes[level]
        // Scanners downsample by an integer factor and round the size, so the ratio of sizes is inexact.
        double integerFactor = Math.rint(fullSize.max() / (double) levelSize.max())
        boolean isIntegerFactor = [0, 1].every { Math.abs(fullSize[it] / integerFactor - levelSize[it]) <= 1 }
        return [0, 1].collect { isIntegerFactor ? integerFactor : fullSize[it] / (double) levelSize[it] }
    }

    /** Returns the coarsest level whose downsample is at most `downsample`, or level 0 if there is none. */
    int findCoarsestLevel(double downsample) {
        Math.max((0..<sizes.size()).findLastIndexOf { getDownsamples(it).max() <= downsample }, 0)
    }

    /** Returns packed RGB in row-major order. The region is in pixels of `level`, and must lie inside it. */
    int[] read(int level, int left, int top, int width, int height, plane) {
        int[] region = new int[width * height]
        def (int blockWidth, int blockHeight) = source.getBlockSize(level)
        def (int levelWidth, int levelHeight) = sizes[level]
        for (int y = top - top % blockHeight; y < top + height; y += blockHeight)
            for (int x = left - left % blockWidth; x < left + width; x += blockWidth) {
                int w = Math.min(blockWidth, levelWidth - x), h = Math.min(blockHeight, levelHeight - y)
                copyPixels(getBlock(level, x, y, w, h, plane), w, x - left, y - top, region, width)
            }
        return region
    }

    void close() {
        source.close()
    }

    private int[] getBlock(int level, int x, int y, int width, int height, plane) {
        def key = [level, x, y, plane.getZ(), plane.getT()]
        int[] pixels = blockCache.get(key)
        if (pixels == null) {
            pixels = source.decode(level, x, y, width, height, plane)
            profile?.convert(pixels)
            for (cachedPixelCount += pixels.length; cachedPixelCount > MAX_CACHED_PIXELS && blockCache;)
                cachedPixelCount -= blockCache.remove(blockCache.keySet().first()).length
            blockCache.put(key, pixels)
        }
        return pixels
    }

    /** Copies `from` into `to` with its top left corner at `x` and `y`, clipped to the bounds of `to`. */
    @CompileStatic
    static void copyPixels(int[] from, int fromWidth, int x, int y, int[] to, int toWidth) {
        int first = Math.max(x, 0), count = Math.min(x + fromWidth, toWidth) - first
        int end = Math.min(y + Math.floorDiv(from.length, fromWidth), Math.floorDiv(to.length, toWidth))
        for (int row = Math.max(y, 0); row < end; row++)
            System.arraycopy(from, (row - y) * fromWidth + first - x, to, row * toWidth + first, count)
    }
}

/** Reads a level by its native tiles. QuPath resamples any other region, which blurs it on a reduced level. */
class ServerTiles {
    private static final int MIN_GAP_PX = 64
    List<List<Integer>> sizes
    private def server
    private Map<Integer, Map> requests = [:]

    ServerTiles(server) {
        this.server = server
        sizes = server.getMetadata().getLevels().collect { [it.getWidth(), it.getHeight()] }
    }

    List<Integer> getBlockSize(int level) {
        [server.getMetadata().getPreferredTileWidth(), server.getMetadata().getPreferredTileHeight()]
    }

    int[] decode(int level, int x, int y, int width, int height, plane) {
        if (!requests.containsKey(level))
            requests[level] = server.getTileRequestManager().getTileRequestsForLevel(level)
                .collectEntries { [([it.getTileX(), it.getTileY(), it.getZ(), it.getT()]): it] }
        def request = requests[level].get([x, y, plane.getZ(), plane.getT()])
        def image = request ? server.readRegion(request.getRegionRequest()) : null
        int[] pixels = new int[width * height]
        if (image) {
            int columns = image.getWidth()
            Levels.copyPixels(image.getRGB(0, 0, columns, image.getHeight(), null, 0, columns), columns, 0, 0, pixels, width)
        }
        compositeOnWhite(pixels)
        // A single-level image has no unscanned areas, and may have a black border.
        return sizes.size() > 1 ? whitenGaps(pixels, width, height) : pixels
    }

    void close() {}

    @CompileStatic
    private static void compositeOnWhite(int[] pixels) {
        for (int i = 0; i < pixels.length; i++) {
            int opacity = pixels[i] >>> 24, colour = 0
            if (opacity == 255)
                colour = pixels[i] & 0xFFFFFF
            else
                for (int bitOffset = 0; bitOffset < 24; bitOffset += 8)
                    colour |= (255 - (int) Math.round((255 - ((pixels[i] >> bitOffset) & 255)) * opacity / 255d)) << bitOffset
            pixels[i] = colour
        }
    }

    /** Whitens unscanned areas, which QuPath fills with black. Unlike dark tissue, they are long runs of 0 from a tile's edge. */
    @CompileStatic
    private static int[] whitenGaps(int[] pixels, int width, int height) {
        int[] result = Arrays.copyOf(pixels, pixels.length)
        for (int y = 0; y < height; y++) {
            whitenRun(pixels, result, y * width, 1, width)
            whitenRun(pixels, result, (y + 1) * width - 1, -1, width)
        }
        for (int x = 0; x < width; x++) {
            whitenRun(pixels, result, x, width, height)
            whitenRun(pixels, result, (height - 1) * width + x, -width, height)
        }
        return result
    }

    @CompileStatic
    private static void whitenRun(int[] pixels, int[] result, int start, int step, int length) {
        int runLength = 0
        while (runLength < length && pixels[start + runLength * step] == 0)
            runLength++
        if (runLength >= Math.min(MIN_GAP_PX, length))
            for (int i = 0; i < runLength; i++)
                result[start + i * step] = 0xFFFFFF
    }
}

class DecodedImage {
    def image

    List<List<Integer>> getSizes() {
        [[image.getWidth(), image.getHeight()]]
    }

    List<Integer> getBlockSize(int level) {
        [512, 512]
    }

    int[] decode(int level, int x, int y, int width, int height, plane) {
        image.getRGB(x, y, width, height, null, 0, width)
    }

    void close() {}
}
