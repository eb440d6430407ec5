"""Fiji's selections: a .roi file, a RoiSet.zip, or the overlay of a TIFF. roifile decodes each one."""

import re
import struct
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
import shapely
import tifffile
from shapely.geometry.base import BaseGeometry

from histozoo.annotations.annotation_file import AnnotationFile
from histozoo.annotations.formats.archives import list_entries, open_entry
from histozoo.annotations.overlaps import union_areas
from histozoo.annotations.shapes import (
    Drawn,
    check_is_finite,
    format_counter_class,
    make_box,
    make_ellipse,
    make_line,
    make_polygon,
    make_rounded_box,
    make_valid,
)
from histozoo.utils.errors import HistozooError

if TYPE_CHECKING:
    from roifile import ImagejRoi

MAX_ROI_BYTES = 64 * 2**20
SIGNATURE = b"Iout"
CLASS_PROPERTY = "class"
SCALE_BAR_PREFIXES = ("|SB|", "|CB|")  # the names of the parts of a scale bar and a calibration bar
# Fiji names a selection after its coordinates, as 0123-0456, and plugins number them.
AUTOMATIC_NAME = re.compile(
    r"([\W\d_]|id|roi)*|\d+_\d+_cp\w*|F\d\d-C\d+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I
)
NUMBERED_NAME = re.compile(r"(.+)[-_ ](\d+)")
SEGMENT_MOVE = 0
SEGMENT_CLOSE = 4
CURVE_STEPS = 24
MIN_KNOT_INTERVAL = 0.001  # ImageJ's, for duplicate vertices
MAX_PADDING_KNOTS = 7  # ImageJ closes a spline by repeating this many knots at each end
# The number of points for each segment type of a Java path: 1 is a line, 2 a quadratic curve, 3 a cubic curve.
SEGMENT_POINT_COUNTS = {SEGMENT_MOVE: 1, 1: 1, 2: 2, 3: 3, SEGMENT_CLOSE: 0}


def read_roi(file: AnnotationFile) -> Iterator[Drawn]:
    _check_roi_size(file, file.path.stat().st_size)
    content = file.path.read_bytes()
    if not SIGNATURE.startswith(content[: len(SIGNATURE)]):  # other programs use the extension too
        raise HistozooError(file.describe_unknown_format())
    return _iter_annotations([_decode_roi(content)])


def is_roi_set(path: Path) -> bool:
    """Return whether `path` is a zip of .roi files. A corrupt zip counts as one, so that its reader reports it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(list_entries(archive, (".roi",))) or not archive.namelist()
    except OSError, ValueError, RuntimeError, zipfile.BadZipFile:
        return True


def read_roi_set(file: AnnotationFile) -> Iterator[Drawn]:
    with zipfile.ZipFile(file.path) as archive:
        entries = list_entries(archive, (".roi",))
        file.check_size(sum(entry.file_size for entry in entries))
        _check_roi_size(file, max((entry.file_size for entry in entries), default=0))
        rois = []
        for entry in entries:
            with open_entry(archive, entry) as content:
                rois.append(_decode_roi(content.read(entry.file_size + 1), PurePosixPath(entry.filename).stem))
    return _iter_annotations(rois)


def has_overlay(path: Path) -> bool:
    try:
        return bool(_read_overlay_rois(path))
    except OSError, ValueError, LookupError, TypeError, struct.error:  # the image reader reports the error
        return False


def read_overlay(file: AnnotationFile) -> Iterator[Drawn]:
    return _iter_annotations([_decode_roi(content) for content in _read_overlay_rois(file.path)])


def _read_overlay_rois(path: Path) -> list[bytes]:
    """Return the overlay's encoded selections, and the one that was active when the image was saved."""
    with tifffile.TiffFile(path) as tiff:
        metadata = tiff.pages.first.tags.valueof("IJMetadata") or {}
    entries = [metadata.get(key, []) for key in ("Overlays", "ROI")]
    rois = (roi for entry in entries for roi in ([entry] if isinstance(entry, bytes) else entry))
    return list(dict.fromkeys(rois))


def _check_roi_size(file: AnnotationFile, size_bytes: int) -> None:
    if size_bytes > MAX_ROI_BYTES:
        raise HistozooError(f"{file.path} is over the limit of {MAX_ROI_BYTES // 2**20} MB for one selection.")


def _decode_roi(content: bytes, name: str = "") -> ImagejRoi:
    from roifile import ImagejRoi

    if not content.startswith(SIGNATURE):
        raise ValueError("a selection lacks the signature of Fiji's .roi format")
    # roifile only warns of a truncated end, which holds the name and the counters, and so the classes.
    version, point_count, header2_offset = struct.unpack_from(">4xh10xH42xi", content)
    if version >= 218 and header2_offset > 0:
        header2 = struct.unpack_from(">16x2i16x3i", content, header2_offset)
        name_offset, name_length, properties_offset, properties_length, counters_offset = header2
        counters_end = counters_offset + 4 * point_count if counters_offset else 0
        if max(name_offset + 2 * name_length, properties_offset + 2 * properties_length, counters_end) > len(content):
            raise ValueError("a selection is truncated")
    roi = ImagejRoi.frombytes(content)
    roi.name = (roi.name or name).strip()
    return roi


def _iter_annotations(rois: list[ImagejRoi]) -> Iterator[Drawn]:
    """Convert `rois` to annotations. The class is the counter, or else the name, or else the group."""
    from roifile import ROI_SUBTYPE, ROI_TYPE

    rois = [roi for roi in rois if roi.subtype not in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE)]
    rois = [roi for roi in rois if not roi.name.startswith(SCALE_BAR_PREFIXES)]
    stems = _strip_numbering(roi.name for roi in rois if roi.roitype != ROI_TYPE.POINT or roi.n_coordinates == 1)
    for roi in rois:
        name = None if AUTOMATIC_NAME.fullmatch(roi.name) else roi.name
        class_match = re.search(f"^{CLASS_PROPERTY}: (.+)$", roi.props, re.MULTILINE)
        # The class property applies only while the name starts with it, so renaming in Fiji corrects the class.
        if class_match and roi.name.startswith(f"{class_match[1]}-"):
            label = class_match[1]
        else:
            label = name and stems.get(name, name)
        if not label:
            label = f"Group {roi.group}" if roi.group else None
        if roi.roitype != ROI_TYPE.POINT:
            red, green, blue = roi.stroke_color[1:]
            colour = (red, green, blue) if any(roi.stroke_color) else None
            yield Drawn(_make_geometry(roi), label, name=name, colour=colour)
            continue
        counters = roi.counters.tolist() if roi.counters is not None and roi.counters.any() else None
        for index, point in enumerate(np.asarray(roi.coordinates(), float)):
            point_label = format_counter_class(counters[index]) if counters else label
            yield Drawn(make_valid(shapely.Point(point)), point_label, name=name)


def _strip_numbering(names: Iterable[str]) -> dict[str, str]:
    """Map neuron-1 and neuron-2 to neuron. Ki-67 keeps its number, since it is not part of a sequence from 0 or 1."""
    name_counts = Counter(names)
    numbers_by_stem = defaultdict[str, dict[str, str]](dict)
    for name in name_counts:
        if match := NUMBERED_NAME.fullmatch(name):
            numbers_by_stem[match[1]][name] = match[2]
    return {
        name: stem
        for stem, numbers in numbers_by_stem.items()
        if all(name_counts[name] == 1 for name in numbers)
        and (stem in name_counts or any(number == "1" or number.startswith("0") for number in numbers.values()))
        for name in numbers
    }


def _make_geometry(roi: ImagejRoi) -> BaseGeometry:
    """Return the geometry that ImageJ measures. Ellipses and rotated rectangles are stored with their vertices."""
    from roifile import ROI_OPTIONS, ROI_TYPE

    if roi.multi_coordinates is not None:
        return _fill_even_odd([np.array(ring) for ring in _decode_rings(roi.multi_coordinates)])
    if roi.roitype == ROI_TYPE.OVAL:
        return make_ellipse(_get_corners(roi))
    if roi.roitype == ROI_TYPE.RECT:
        diameter = roi.rounded_rect_arc_size
        return make_rounded_box(_get_corners(roi), diameter) if diameter > 0 else make_box(_get_corners(roi))
    is_closed = roi.roitype in (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
    if not is_closed and roi.roitype not in (ROI_TYPE.LINE, ROI_TYPE.POLYLINE, ROI_TYPE.FREELINE, ROI_TYPE.ANGLE):
        raise ValueError(f"a selection is of the unknown type {roi.roitype.value}")
    points = np.asarray(roi.coordinates(), float)
    check_is_finite(points)
    if roi.options & ROI_OPTIONS.SPLINE_FIT and len(points) > 2:
        points = _fit_spline(points, is_closed)
    if not is_closed:
        return make_line(points)
    return _fill_even_odd([points]) if len(points) > 2 else make_polygon(points)


def _get_corners(roi: ImagejRoi) -> np.ndarray:
    if roi.subpixelrect:
        return np.array([(roi.xd, roi.yd), (roi.xd + roi.widthd, roi.yd + roi.heightd)])
    return np.array([(roi.left, roi.top), (roi.right, roi.bottom)], float)


def _fit_spline(points: np.ndarray, is_closed: bool) -> np.ndarray:
    """Sample the cubic spline of ImageJ's PolygonRoi, whose knots are spaced by the square root of each chord."""
    from scipy.interpolate import CubicSpline

    padding = min(len(points), MAX_PADDING_KNOTS) if is_closed else 0
    node_count = len(points) + 1 if is_closed else len(points)
    nodes = points.take(range(-padding, node_count + padding), axis=0, mode="wrap")
    intervals = np.maximum(np.sqrt(np.hypot(*np.diff(nodes, axis=0).T)), MIN_KNOT_INTERVAL)
    knots = np.r_[0, np.cumsum(intervals)]
    spline = CubicSpline(knots, nodes, bc_type="natural")
    knots = knots[padding : len(knots) - padding]
    samples = spline(np.linspace(knots[:-1], knots[1:], CURVE_STEPS, endpoint=False, axis=1).ravel())
    return samples if is_closed else np.vstack([samples, points[-1:]])


def _fill_even_odd(rings: list[np.ndarray]) -> BaseGeometry:
    """Return the area that `rings` enclose an odd number of times, which is ImageJ's fill rule."""
    rings = [ring for ring in rings if len(ring) > 2]
    for ring in rings:
        check_is_finite(ring)
    areas = np.array([shapely.Polygon(ring) for ring in rings], object)
    if len(areas) == 1 and areas[0].is_valid:
        return areas[0]
    edges = shapely.union_all(shapely.boundary(areas))
    faces = shapely.get_parts(shapely.polygonize(shapely.get_parts(edges)))
    face_indices = shapely.STRtree(shapely.point_on_surface(faces)).query(areas, "intersects")[1]
    return union_areas(faces[np.bincount(face_indices, minlength=len(faces)) % 2 == 1])


def _decode_rings(path: np.ndarray) -> list[list[list[float]]]:
    """Decode the `path` of a composite selection into rings of x, y points. roifile rejects a path with curves."""
    rings: list[list[list[float]]] = []
    offset = 0
    fractions = np.linspace(0, 1, CURVE_STEPS + 1)[1:, None, None]
    while offset < len(path):
        segment_type = int(path[offset])
        point_count = SEGMENT_POINT_COUNTS[segment_type]
        points = path[offset + 1 : offset + 1 + 2 * point_count].reshape(point_count, 2)
        offset += 1 + 2 * point_count
        if segment_type == SEGMENT_MOVE:
            rings.append([])
        if point_count > 1:
            curve = np.array([[rings[-1][-1], *points]])
            for _ in range(point_count):
                curve = (1 - fractions) * curve[:, :-1] + fractions * curve[:, 1:]
            points = curve[:, 0]
        rings[-1] += points.tolist()
    return rings
