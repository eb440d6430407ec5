"""The scale from the unit of a table of points to pixels. An ambiguous unit is an error."""

import numpy as np
import tifffile

from histozoo.annotations.annotation_file import AnnotationFile, ImageMetadata
from histozoo.slides.scenes import get_main_file
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import is_same_scale

# In microns, or None for pixels. The last has a micro sign that was read in the wrong encoding.
UNITS: dict[str, float | None] = {
    **dict.fromkeys(("px", "pixel", "pixels")),
    **dict.fromkeys(("um", "micron", "microns", "micrometer", "micrometers", "micrometres", "âum"), 1),
    "nm": 1e-3,
    "mm": 1e3,
}
MICRONS_PER_TIFF_UNIT = {2: 25_400, 3: 10_000}
SCREEN_DPI = 72  # which Fiji treats as uncalibrated
UNCALIBRATED_EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
UNIT_REMEDY = "State the unit in the column names: X (px) and Y (px), or X (um) and Y (um)."


def compute_micron_scale(file: AnnotationFile) -> float:
    if file.image is None and file.mpp:
        return 1 / file.mpp
    metadata = file.require_image_metadata()
    if metadata.mpp and file.mpp and not is_same_scale(metadata.mpp, file.mpp):
        raise HistozooError(
            f"{file.path} is in microns, at either the {metadata.mpp:.4g} um/px that {metadata.path} states or "
            f"the {file.mpp:.4g} that you gave. Save the annotations in pixels, as GeoJSON or from Fiji's ROI Manager."
        )
    mpp = metadata.mpp or file.mpp
    if not mpp:
        raise HistozooError(f"{file.path} is in microns, and {metadata.path} states no pixel size. Give it with --mpp.")
    return 1 / mpp


def compute_fiji_scale(file: AnnotationFile, points: np.ndarray) -> float:
    """Return pixels per unit for a table from Fiji, which measures in the image's calibration, if it can read that."""
    if file.image is None and file.mpp:
        raise HistozooError(f"{file.path} does not say whether it is in pixels or in microns. {UNIT_REMEDY}")
    metadata = file.require_image_metadata()
    is_microns = metadata.path.suffix.lower() not in UNCALIBRATED_EXTENSIONS
    if metadata.path.suffix.lower() in (".tif", ".tiff"):
        with tifffile.TiffFile(get_main_file(metadata.path)) as tiff:
            page = tiff.pages.first
            has_unit = "unit" in (tiff.imagej_metadata or {})
            resolution = float(page.resolution[0])
            unit_um = MICRONS_PER_TIFF_UNIT.get(page.resolutionunit)
            is_microns = page.is_ome or page.is_svs
        if resolution > 0 and has_unit:
            return _validate_scale(file, metadata, points, resolution)
        if unit_um and resolution > 1 and resolution != SCREEN_DPI:
            # At such a resolution, points in any other unit would lie far outside the image.
            if _is_inside_image(metadata, points * resolution):
                return resolution
            is_microns = is_microns or bool(metadata.mpp and is_same_scale(unit_um / resolution, metadata.mpp))
    if is_microns and metadata.mpp:
        return _validate_scale(file, metadata, points, 1 / metadata.mpp)
    return infer_scale(file, points)


def infer_scale(file: AnnotationFile, points: np.ndarray) -> float:
    """Return pixels per unit for a table with no unit: pixels or microns, whichever keeps `points` in the image."""
    metadata = file.image_metadata
    scales = {1.0, *(1 / mpp for mpp in (file.mpp, metadata and metadata.mpp) if mpp)}
    valid_scales = sorted(scale for scale in scales if metadata is None or _is_inside_image(metadata, points * scale))
    if valid_scales and np.abs(points).max() * (valid_scales[-1] - valid_scales[0]) > 1:
        raise HistozooError(
            f"{file.path} does not say whether it is in pixels or in microns, and both fit. {UNIT_REMEDY}"
        )
    return valid_scales[0] if valid_scales else _validate_scale(file, file.require_image_metadata(), points, 1)


def _is_inside_image(metadata: ImageMetadata, points: np.ndarray) -> bool:
    return bool(((points >= -1) & (points <= np.add(metadata.size[::-1], 1))).all())


def _validate_scale(file: AnnotationFile, metadata: ImageMetadata, points: np.ndarray, scale: float) -> float:
    if not _is_inside_image(metadata, points * scale):
        raise HistozooError(
            f"Points of {file.path} lie outside {metadata.path}, so they are of another image, or not in the unit of "
            f"its calibration. {UNIT_REMEDY}"
        )
    return scale
