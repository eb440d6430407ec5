// Writes RoiSet.zip, and masks.tif with the pixels that ImageJ measures in each ROI after reading it back:
//     java -Djava.awt.headless=true -cp ij.jar WriteFixtures.java
// The committed files are from ImageJ 1.53t. masks.tif is then saved again with Deflate compression.

import ij.*;
import ij.gui.*;
import ij.io.*;
import ij.plugin.filter.ThresholdToSelection;
import ij.process.*;
import java.io.*;
import java.util.*;
import java.util.zip.*;

public class WriteFixtures {
    static final int SIZE = 400;

    static PolygonRoi makePolygon(int type, float... coordinates) {
        FloatPolygon points = new FloatPolygon();
        for (int index = 0; index < coordinates.length; index += 2)
            points.addPoint(coordinates[index], coordinates[index + 1]);
        return new PolygonRoi(points, type);
    }

    static Roi makeSpline(int type, float... coordinates) {
        PolygonRoi roi = makePolygon(type, coordinates);
        roi.fitSpline();
        return roi;
    }

    static Roi makeThresholdSelection() {
        ByteProcessor blocks = new ByteProcessor(20, 20);
        Random random = new Random(0);
        for (int index = 0; index < 400; index++)
            blocks.set(index, random.nextBoolean() ? 255 : 0);
        ImageProcessor image = blocks.resize(SIZE, SIZE);
        image.setThreshold(128, 255, ImageProcessor.NO_LUT_UPDATE);
        return new ThresholdToSelection().convert(image);
    }

    public static void main(String[] arguments) throws IOException {
        Map<String, Roi> rois = new LinkedHashMap<>();
        rois.put("rectangle", new Roi(20, 30, 200, 100));
        rois.put("rounded", new Roi(20, 30, 200, 200, 150));
        rois.put("rounded beyond height", new Roi(20, 30, 300, 80, 200));
        rois.put("rounded subpixel", new Roi(20.25, 30.25, 300.5, 200.5, 120));
        rois.put("oval", new OvalRoi(20, 30, 350, 240));
        rois.put("oval subpixel", new OvalRoi(20.25, 30.25, 349.5, 239.5));
        rois.put("ellipse", new EllipseRoi(50, 60, 350, 300, 0.5));
        rois.put("rotated rectangle", new RotatedRectRoi(80, 90, 320, 280, 110));
        rois.put("polygon", makePolygon(Roi.POLYGON, 50, 50, 350, 80, 200, 150, 300, 350, 60, 300));
        rois.put("polygon crossing", makePolygon(Roi.POLYGON, 200, 20, 310, 370, 20, 150, 380, 150, 90, 370));
        rois.put("spline triangle", makeSpline(Roi.POLYGON, 100, 100, 300, 120, 180, 300));
        rois.put("spline square", makeSpline(Roi.POLYGON, 100, 100, 300, 100, 300, 300, 100, 300));
        rois.put("spline uneven", makeSpline(Roi.POLYGON, 60, 80, 75, 70, 330, 90, 200, 180, 310, 330, 70, 300));
        rois.put("spline duplicate", makeSpline(Roi.POLYGON, 100, 100, 300, 100, 300, 300, 100, 300, 100, 100));
        rois.put("spline freehand", makeSpline(Roi.FREEROI, 100, 100, 300, 100, 300, 300, 100, 300));
        rois.put("traced", makePolygon(Roi.TRACED_ROI, 50, 50, 150, 50, 150, 250, 250, 250, 250, 150, 50, 150));
        rois.put("composite", new ShapeRoi(new OvalRoi(20, 20, 360, 300)).xor(new ShapeRoi(new Roi(90, 90, 300, 99))));
        rois.put("composite curves", new ShapeRoi(new java.awt.geom.Ellipse2D.Float(20, 30, 350, 300)));
        rois.put("composite threshold", makeThresholdSelection());

        ImageStack masks = new ImageStack(SIZE, SIZE);
        try (ZipOutputStream archive = new ZipOutputStream(new FileOutputStream("RoiSet.zip"))) {
            for (Map.Entry<String, Roi> entry : rois.entrySet()) {
                entry.getValue().setName(entry.getKey());
                byte[] content = RoiEncoder.saveAsByteArray(entry.getValue());
                archive.putNextEntry(new ZipEntry(entry.getKey() + ".roi"));
                archive.write(content);
                ByteProcessor mask = new ByteProcessor(SIZE, SIZE);
                mask.setValue(1);
                mask.fill(RoiDecoder.openFromByteArray(content));
                masks.addSlice(entry.getKey(), mask);
            }
        }
        new FileSaver(new ImagePlus("masks", masks)).saveAsTiffStack("masks.tif");
    }
}
