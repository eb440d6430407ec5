import groovy.transform.CompileStatic
import java.awt.color.ColorSpace
import java.awt.color.ICC_Profile
import java.awt.image.ColorConvertOp
import java.awt.image.DataBufferByte
import java.awt.image.Raster
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.util.zip.InflaterInputStream
import qupath.lib.images.servers.openslide.jna.OpenSlideLoader

/** Converts colours from an embedded ICC profile to sRGB. */
class Profile {
    private static final int TIFF_TAG = 34675
    private ColorConvertOp operation

    /** Returns null if the profile equals sRGB within rounding. Throws a RuntimeException if it is unusable. */
    static Profile fromBytes(byte[] profileBytes) {
        int[] probes = ([(0..255).step(51)] * 3).combinations().collect { it[0] << 16 | it[1] << 8 | it[2] }
        int[] converted = Arrays.copyOf(probes, probes.length)
        def source = ICC_Profile.getInstance(profileBytes), profile = new Profile()
        if (source.getColorSpaceType() != ColorSpace.TYPE_RGB)
            throw new IllegalArgumentException('it is not an RGB profile')
        profile.operation = new ColorConvertOp([source, ICC_Profile.getInstance(ColorSpace.CS_sRGB)] as ICC_Profile[], null)
        profile.convert(converted)
        def isChanged = { i -> [0, 8, 16].any { Math.abs((probes[i] >> it & 255) - (converted[i] >> it & 255)) > 1 } }
        return (0..<probes.length).any(isChanged) ? profile : null
    }

    /** Converts packed RGB in place. */
    @CompileStatic
    void convert(int[] pixels) {
        int count = pixels.length
        byte[] samples = new byte[3 * count]
        for (int i = 0; i < samples.length; i++)
            samples[i] = (byte) (pixels[Math.floorDiv(i, 3)] >> (16 - 8 * (i % 3)))
        def buffer = new DataBufferByte(samples, samples.length)
        def raster = Raster.createInterleavedRaster(buffer, count, 1, 3 * count, 3, [0, 1, 2] as int[], null)
        operation.filter(raster, raster)
        for (int i = 0; i < count; i++)
            pixels[i] = (samples[3 * i] & 255) << 16 | (samples[3 * i + 1] & 255) << 8 | samples[3 * i + 2] & 255
    }

    static byte[] readEmbedded(File file) {
        if (file == null)
            return null
        try {
            if (OpenSlideLoader.detectVendor(file.getPath()) !in [null, 'generic-tiff'])
                return OpenSlideLoader.openImage(file.getPath()).withCloseable { it.getICCProfileBytes() }
        } catch (IOException | UnsupportedOperationException ignored) {
            // QuPath has other readers for the files that OpenSlide recognises but cannot open.
        }
        if (isJpeg(file))
            return splitJpeg(file.bytes).profile
        try (def input = new RandomAccessFile(file, 'r')) {
            def signature = new String(readBytesAt(input, 0, 4).array(), 'ISO-8859-1')
            return signature.endsWith('PNG') ? readFromPng(input) : signature =~ /^(II[*+]\x00|MM\x00[*+])/ ? readFromTiff(input, signature) : null
        }
    }

    static boolean isJpeg(File file) {
        file.withInputStream { it.read() == 0xFF && it.read() == 0xD8 }
    }

    /** Returns the ICC profile, and the remainder of the file without it. */
    static Map splitJpeg(byte[] file) {
        def profile = new ByteArrayOutputStream(), remainder = new ByteArrayOutputStream()
        int offset = 2
        remainder.write(file, 0, offset)
        // Each segment has a marker and a length, up to the start-of-scan marker.
        while (offset + 16 <= file.length && file[offset] == -1 && (file[offset + 1] & 255) != 0xDA) {
            int length = file[offset + 1] == -1 ? 1 : 2 + (ByteBuffer.wrap(file).getShort(offset + 2) & 0xFFFF)
            if ((file[offset + 1] & 255) == 0xE2 && new String(file, offset + 4, 11, 'ISO-8859-1') == 'ICC_PROFILE')
                profile.write(file, offset + 18, length - 18)
            else
                remainder.write(file, offset, length)
            offset += length
        }
        remainder.write(file, offset, file.length - offset)
        return [profile: profile.toByteArray(), remainder: remainder.toByteArray()]
    }

    private static byte[] readFromPng(RandomAccessFile input) {
        for (long offset = 8; ; offset += 12 + readBytesAt(input, offset, 4).getInt()) {
            def chunkType = new String(readBytesAt(input, offset + 4, 4).array(), 'ISO-8859-1')
            if (chunkType == 'IDAT')
                return null
            if (chunkType == 'iCCP') {
                byte[] chunk = readBytesAt(input, offset + 8, readBytesAt(input, offset, 4).getInt()).array()
                int dataStart = chunk.findIndexOf { it == 0 } + 2  // after the profile name and the compression method
                return new InflaterInputStream(new ByteArrayInputStream(chunk, dataStart, chunk.length - dataStart)).readAllBytes()
            }
        }
    }

    private static byte[] readFromTiff(RandomAccessFile input, String signature) {
        def readInteger = { long offset, int size ->
            def bytes = readBytesAt(input, offset, size).order(signature[0] == 'I' ? ByteOrder.LITTLE_ENDIAN : ByteOrder.BIG_ENDIAN)
            size == 8 ? bytes.getLong() : size == 4 ? bytes.getInt() & 0xFFFFFFFFL : bytes.getShort() & 0xFFFFL
        }
        def (int offsetSize, int countSize) = signature.contains('+') ? [8, 8] : [4, 2]  // BigTIFF has wider fields
        long ifdOffset = readInteger(offsetSize, offsetSize)
        def entry = (0..<readInteger(ifdOffset, countSize)).collect { ifdOffset + countSize + it * (4 + 2 * offsetSize) }.find { readInteger(it, 2) == TIFF_TAG }
        return entry ? readBytesAt(input, readInteger(entry + 4 + offsetSize, offsetSize), readInteger(entry + 4, offsetSize) as int).array() : null
    }

    private static ByteBuffer readBytesAt(RandomAccessFile input, long offset, int count) {
        byte[] bytes = new byte[count]
        input.seek(offset)
        input.readFully(bytes)
        return ByteBuffer.wrap(bytes)
    }
}
