/** The annotations of the class Ignore*, selected or not. As in `histozoo infer --roi`, objects centred in them are excluded. */
class IgnoredAreas {
    private List rois

    IgnoredAreas(Collection annotations) {
        rois = annotations.findAll { isIgnored(it) && it.getROI().isArea() }.collect { it.getROI() }
    }

    static boolean isIgnored(annotation) {
        return 'Ignore*'.equalsIgnoreCase(annotation.getPathClass()?.toString())
    }

    boolean contains(double x, double y, plane) {
        return rois.any { it.contains(x, y) && it.getImagePlane().getZ() == plane.getZ() && it.getImagePlane().getT() == plane.getT() }
    }
}
