"""Extract a model's input patch from an image of a single cell."""

import numpy as np
import shapely

from histozoo.cells.contours import Cells, trace_labels
from histozoo.cells.grid import CellGrid
from histozoo.cells.sampling import CellSampler
from histozoo.cells.search import CellSearch
from histozoo.contract.components import CellDetector, convert_diameter_to_px
from histozoo.model.sampling import MapSampler
from histozoo.slides.calibration.image import REFERENCE_WHITE, CalibratedSlide, calibrate_slide
from histozoo.slides.read_options import ReadOptions
from histozoo.slides.slide import Pixels, Slide
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec

# A crop counts as already masked if this fraction of its border is black or white, within the tolerance.
MIN_MASKED_BORDER_FRACTION = 0.6
MASK_LEVEL_TOLERANCE = 4


def get_effective_mpp(slide: Slide, patch: PatchSpec, native: bool = False) -> float | None:
    """Return the pixel size that a cell model assumes for `slide`: with `native`, that of its training images."""
    if native or slide.metadata_mpp is None:
        return patch.mpp and patch.mpp * patch.height / patch.native_size[0]
    return slide.mpp


def extract_crop_patch(slide: Slide, patch: PatchSpec, detector: CellDetector, native: bool = False) -> Pixels:
    """Return the patch of the single cell in `slide`. The image is padded, never stretched."""
    canvas, cells = _locate_crop_cell(slide, patch, detector, native)
    field_size = patch.compute_field_size(slide.path, None if native else slide.mpp, native)
    return CellGrid(canvas, patch, field_size).extract_cell_patches(cells)[0]


def sample_crop_cell(
    slide: Slide, patch: PatchSpec, detector: CellDetector, sampler: MapSampler, native: bool = False
) -> np.ndarray:
    """Return the `[1, features]` input of a dense model for the single cell in `slide`."""
    canvas, cells = _locate_crop_cell(slide, patch, detector, native)
    diameter = convert_diameter_to_px(detector.diameter, slide.path, get_effective_mpp(slide, patch, native))
    return CellSampler(canvas, sampler, diameter).sample_cells(cells)


def _locate_crop_cell(
    slide: Slide, patch: PatchSpec, detector: CellDetector, native: bool
) -> tuple[CalibratedSlide, Cells]:
    """Return `slide` on a plain canvas, and the contour of its single cell on that canvas."""
    field_size = patch.compute_field_size(slide.path, None if native else slide.mpp, native)
    if max(slide.size) > 3 * max(field_size):
        raise HistozooError(
            f"{slide.path} is {slide.size[1]} x {slide.size[0]} px, too large for a crop of one cell. "
            "Use `histozoo infer` to detect and count the cells in an image."
        )
    pixels = slide.levels[0].read(0, 0, *slide.size)
    padding = round(max(field_size))
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    padded_pixels = np.empty((slide.size[0] + 2 * padding, slide.size[1] + 2 * padding, 3), np.uint8)
    padded_pixels[:] = np.quantile(border, 0.75, axis=0)
    padded_pixels[padding:-padding, padding:-padding] = pixels
    # The reference white point leaves the pixel values unchanged.
    canvas = calibrate_slide(Slide.from_pixels(padded_pixels, slide.path), ReadOptions(white_point=REFERENCE_WHITE))
    cells = _trace_masked_cell(pixels, border, padding)
    if not cells:
        cells = _detect_central_cell(canvas, detector, get_effective_mpp(slide, patch, native), padding)
    return canvas, cells


def _trace_masked_cell(pixels: Pixels, border: Pixels, padding: int) -> Cells | None:
    """Return the contour of the foreground if the background is plain black or white, and otherwise None."""
    for level in (0, 255):
        background_mask, border_mask = (
            np.abs(colours.astype(int) - level).max(axis=-1) <= MASK_LEVEL_TOLERANCE for colours in (pixels, border)
        )
        if border_mask.mean() >= MIN_MASKED_BORDER_FRACTION and not background_mask.all():
            return trace_labels((~background_mask).astype(np.uint8), (padding, padding))
    return None


def _detect_central_cell(canvas: CalibratedSlide, detector: CellDetector, mpp: float | None, padding: int) -> Cells:
    """Return the detected cell at the centre of `canvas`, or else the ellipse inscribed in the crop."""
    search = CellSearch(canvas, detector, mpp)
    centre = np.array(canvas.size[::-1]) / 2
    blocks = search.grid.find_blocks_near(centre[None], search.diameter)
    cells = Cells.concatenate([search.detect_in_block(block).cells for block in blocks])
    containing_indices = np.flatnonzero(shapely.contains_xy(cells.polygons(), *centre))
    if len(containing_indices):
        return cells.take(containing_indices[:1])
    ellipse = shapely.transform(shapely.Point(0, 0).buffer(1), lambda xy: centre + xy * (centre - padding))
    return Cells.from_geometries([ellipse])
