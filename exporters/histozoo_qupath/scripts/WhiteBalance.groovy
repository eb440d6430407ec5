import groovy.transform.CompileStatic

/** Scales each channel so that the image's white point becomes the model's. It mirrors histozoo's slides/calibration. */
class WhiteBalance {
    private static final int MAX_TILE_SIZE = 320, MAX_SAMPLE_SIZE = 512, MIN_REDUCTION = 2, BLOCK_SIZE = 512
    private static final int MIN_THUMBNAIL_SIZE = 900, MAX_THUMBNAIL_SIZE = 4096
    private static final double THUMBNAIL_DOWNSAMPLE = 16, THUMBNAIL_MPP = 8, ASSUMED_MPP = 0.5
    private static final double PLATEAU_WIDTH = 0.05, MIN_UNPADDED_FRACTION = 0.1, MAX_UNPADDED_TINT = 0.035
    private static final int MEAN_SHIFT_STEPS = 2, CLIPPED_LEVEL = 253
    private static final List<Double> SEED_QUANTILES = [0.995d, 0.999d]
    // Each pair holds the inputs at which a linear ramp is 0 and 1.
    private static final List<Double> PLATEAU_FRACTIONS = [0.001d, 0.004d], GREEN_RATIOS = [0.85d, 0.91d]
    private static final List<Double> CHANNEL_RATIOS = [0.53d, 0.58d], BRIGHTNESSES = [25d, 50d], GAIN_TOLERANCES = [0.015d, 0.03d]
    private static final List<Double> GAP_FRACTIONS = [0.06d, 0.03d]
    private static final List<Double> MIN_GAP_TRANSMISSIONS = [0.86d, 0.9d], MAX_GAP_TRANSMISSIONS = [1.05d, 1.03d]

    /** One line for each white point that has been used. */
    List<String> messages = []
    private Levels levels
    private List<Double> modelWhite, userWhite
    private double mpp
    private boolean isTile, isTileModel
    private Map<List, int[]> lookupTables = [:]  // by z and t

    WhiteBalance(server, Levels levels, Map card, whitePoint) {
        boolean isValid = whitePoint instanceof List && whitePoint.size() == 3 &&
            whitePoint.every { it instanceof Number && it >= 1 && it <= 255 }
        if (whitePoint != null && !isValid)
            throw new IllegalArgumentException('whitePoint takes null, or red, green and blue from 1 to 255, such as [240, 235, 220].')
        this.levels = levels
        modelWhite = card.whitePoint
        userWhite = whitePoint?.collect { it as double }
        def calibration = server.getPixelCalibration()
        mpp = calibration.hasPixelSizeMicrons() ?
            Math.max(calibration.getPixelWidthMicrons(), calibration.getPixelHeightMicrons()) : ASSUMED_MPP
        isTile = levels.sizes[0].max() <= Math.min(2 * Math.max(card.nativeWidth, card.nativeHeight), MAX_TILE_SIZE)
        isTileModel = card.channels == 3
        if (!modelWhite)
            messages << 'White point: none, since this model takes the pixels without white balance.'
    }

    /** Balances packed RGB in place. The first call for a plane estimates its white point. */
    void applyGains(int[] pixels, plane) {
        if (!modelWhite)
            return
        def key = [plane.getZ(), plane.getT()]
        if (!lookupTables.containsKey(key)) {
            def (List<Double> white, String source) = findWhitePoint(plane)
            messages << "White point: ${white.join(', ')} ($source)".toString()
            lookupTables[key] = buildLookupTable(white)
        }
        applyLookupTable(pixels, lookupTables[key])
    }

    /** Returns the white point, and its source as named in summary.csv. */
    private List findWhitePoint(plane) {
        if (userWhite)
            return [userWhite, 'option']
        if (isTile)
            return [modelWhite, 'model']
        def (List<Double> white, double confidence, double fraction) = estimateWhitePoint(sampleColours(plane))
        if (isTileModel) {
            // Small gaps in tissue are darker and pinker than the background outside it.
            def transmissions = (0..2).collect { white[it] / modelWhite[it] }
            confidence *= 1 - computeRamp(fraction, GAP_FRACTIONS) *
                computeRamp(transmissions.min(), MIN_GAP_TRANSMISSIONS) * computeRamp(transmissions.max(), MAX_GAP_TRANSMISSIONS)
        }
        def blended = (0..2).collect { Math.rint((confidence * white[it] + (1 - confidence) * modelWhite[it]) * 10) / 10 }
        return confidence > 0 ? [blended, 'estimated'] : [modelWhite, 'model']
    }

    /** Returns 256 output levels per channel. The gains ramp down to 1 within the error of the estimate. */
    private int[] buildLookupTable(List<Double> white) {
        def gains = (0..2).collect { modelWhite[it] / white[it] }
        double strength = computeRamp(gains.collect { Math.abs(it - 1) }.max(), GAIN_TOLERANCES)
        return gains.collectMany { gain ->
            float fadedGain = (float) (1 + (gain - 1) * strength)
            // Each step is rounded to float32, as in histozoo.
            (0..255).collect { Math.min(((it * fadedGain).floatValue() + 0.5d).floatValue().intValue(), 255) }
        } as int[]
    }

    /** Returns packed RGB of the thumbnail, downsampled further. Only one block of the level is in memory at a time. */
    private int[] sampleColours(plane) {
        double size = levels.sizes[0].max()
        double downsample = [size / MIN_THUMBNAIL_SIZE, THUMBNAIL_DOWNSAMPLE, THUMBNAIL_MPP / mpp].min()
        downsample = Math.max(downsample, size / MAX_THUMBNAIL_SIZE)
        int level = levels.findCoarsestLevel(downsample * 1.5d)
        def (int width, int height) = levels.sizes[level]
        int levelSize = Math.max(width, height)
        int factor = Math.max((int) (downsample / levels.getDownsamples(level)[0]), divideUp(levelSize, MAX_THUMBNAIL_SIZE))
        int sampleFactor = Math.max(divideUp(divideUp(levelSize, factor), MAX_SAMPLE_SIZE), MIN_REDUCTION)
        int step = factor * sampleFactor, blockSize = step * divideUp(BLOCK_SIZE, step)
        int[] colours = new int[divideUp(width, step) * divideUp(height, step)]
        for (int y = 0; y < height; y += blockSize)
            for (int x = 0; x < width; x += blockSize) {
                int blockWidth = Math.min(blockSize, width - x)
                int[] block = readBlock(level, x, y, blockWidth, Math.min(blockSize, height - y), plane)
                block = reducePixels(reducePixels(block, blockWidth, factor), divideUp(blockWidth, factor), sampleFactor)
                Levels.copyPixels(block, divideUp(blockWidth, step), x.intdiv(step), y.intdiv(step), colours, divideUp(width, step))
            }
        return colours
    }

    private int[] readBlock(int level, int x, int y, int width, int height, plane) {
        if (Thread.currentThread().isInterrupted())
            throw new InterruptedException('The script was stopped.')
        try {
            return levels.read(level, x, y, width, height, plane)
        } catch (IOException error) {
            throw new IOException("The white point cannot be estimated, since part of the image is unreadable ($error.message). " +
                'Set whitePoint at the top of the script.', error)
        }
    }

    /** Returns the brightest plateau's colour, the confidence in it from 0 to 1, and the fraction of `colours` near it. */
    private static List estimateWhitePoint(int[] colours) {
        def (List<Double> white, double fraction) = findPlateau(colours)
        int[] unclipped = removeClipped(colours)
        if (white.min() >= CLIPPED_LEVEL - 1 && unclipped.length) {
            // Scanners pad a grey background with pure white.
            def (List<Double> grey, double greyFraction) = findPlateau(unclipped)
            if (greyFraction >= MIN_UNPADDED_FRACTION && grey.max() - grey.min() <= MAX_UNPADDED_TINT * grey.max())
                white = grey
        }
        double confidence = computeRamp(fraction, PLATEAU_FRACTIONS) *
            computeRamp(white[1] / (Math.pow(white[0], 0.6d) * Math.pow(white[2], 0.4d)), GREEN_RATIOS) *
            computeRamp(white.min() / white.max(), CHANNEL_RATIOS) *
            computeRamp(white.max(), BRIGHTNESSES)
        return [white, confidence, fraction]
    }

    /** Runs a mean shift from the brightest colours. Returns the mode, and the fraction of `colours` near it. */
    @CompileStatic
    private static List findPlateau(int[] colours) {
        int[] sorted = new int[colours.length]
        for (int i = 0; i < colours.length; i++)
            sorted[i] = computeBrightness(colours[i])
        Arrays.sort(sorted)
        int low = sorted[(int) (SEED_QUANTILES[0] * (sorted.length - 1))]
        int high = sorted[(int) (SEED_QUANTILES[1] * (sorted.length - 1))]
        double minBrightness = low * Math.pow(1 - PLATEAU_WIDTH, 3 * MEAN_SHIFT_STEPS), fraction = 0d
        double[] white = new double[3]
        // Step 0 takes the mean of the seeds.
        for (int step = 0; step <= MEAN_SHIFT_STEPS; step++) {
            double[] sums = new double[3]
            double total = 0d
            for (int colour : colours) {
                int brightness = computeBrightness(colour)
                if (step == 0 ? brightness < low || brightness > high : brightness < minBrightness)
                    continue
                double weight = step == 0 ? 1d : computeWeight(colour, white)
                total += weight
                for (int channel = 0; channel < 3; channel++)
                    sums[channel] += weight * getChannel(colour, channel)
            }
            for (int channel = 0; channel < 3 && total > 0d; channel++)
                white[channel] = Math.max(sums[channel] / total, 1d)
            if (step > 0 && total > 0d)
                fraction = total / colours.length
        }
        return [white.toList(), fraction]
    }

    @CompileStatic
    private static double computeWeight(int colour, double[] white) {
        double distance = 0d
        for (int channel = 0; channel < 3; channel++)
            distance = Math.max(distance, Math.abs(getChannel(colour, channel) / white[channel] - 1) / PLATEAU_WIDTH)
        return Math.max(1 - distance * distance, 0d)
    }

    @CompileStatic
    private static int[] removeClipped(int[] colours) {
        int[] unclipped = new int[colours.length]
        int count = 0
        for (int colour : colours)
            if (Math.min(getChannel(colour, 0), Math.min(getChannel(colour, 1), getChannel(colour, 2))) < CLIPPED_LEVEL)
                unclipped[count++] = colour
        return Arrays.copyOf(unclipped, count)
    }

    /** Returns the mean of each `factor` x `factor` box of packed RGB, rounded as in Pillow's `reduce`. */
    @CompileStatic
    private static int[] reducePixels(int[] pixels, int width, int factor) {
        int height = Math.floorDiv(pixels.length, width), index = 0
        int[] reduced = new int[divideUp(width, factor) * divideUp(height, factor)]
        for (int top = 0; top < height; top += factor)
            for (int left = 0; left < width; left += factor) {
                int bottom = Math.min(top + factor, height), right = Math.min(left + factor, width)
                int count = (bottom - top) * (right - left), colour = 0
                // For complete boxes of these two factors, Pillow multiplies by a truncated 24-bit reciprocal.
                boolean isTruncated = (factor == 3 || factor == 5) && count == factor * factor
                for (int channel = 0; channel < 3; channel++) {
                    long sum = count >> 1
                    for (int y = top; y < bottom; y++)
                        for (int x = left; x < right; x++)
                            sum += getChannel(pixels[y * width + x], channel)
                    long mean = isTruncated ? (sum * Math.floorDiv(1 << 24, count)) >> 24 : Math.floorDiv(sum, (long) count)
                    colour = colour << 8 | (int) mean
                }
                reduced[index++] = colour
            }
        return reduced
    }

    @CompileStatic
    private static void applyLookupTable(int[] pixels, int[] table) {
        for (int i = 0; i < pixels.length; i++) {
            int colour = 0
            for (int channel = 0; channel < 3; channel++)
                colour = colour << 8 | table[256 * channel + getChannel(pixels[i], channel)]
            pixels[i] = colour
        }
    }

    @CompileStatic
    private static int getChannel(int colour, int channel) {
        (colour >> (16 - 8 * channel)) & 255
    }

    @CompileStatic
    private static int computeBrightness(int colour) {
        getChannel(colour, 0) * getChannel(colour, 1) * getChannel(colour, 2)
    }

    @CompileStatic
    private static int divideUp(int dividend, int divisor) {
        Math.floorDiv(dividend + divisor - 1, divisor)
    }

    private static double computeRamp(double value, List<Double> limits) {
        Math.min(Math.max((value - limits[0]) / (limits[1] - limits[0]), 0d), 1d)
    }
}
