"""The pixel model of `measure-stain`, and the estimation of its stain vectors."""

import hashlib
import math
from pathlib import Path

import numpy as np
import spox.opset.ai.onnx.v18 as op
from numpy.typing import NDArray

from histozoo.graph import Array, concatenate, constant, trace
from histozoo.model.card import PixelLayout
from histozoo.model.saving import save_model
from histozoo.model.stains import STAIN_CLASSES, StainSpec
from histozoo.slides.calibration.image import REFERENCE_LEVEL, CalibratedSlide
from histozoo.slides.colour.stain_vectors import MIN_SINE, complete_stain_vectors
from histozoo.tasks.pixel.measurement import MeasurementGrid
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.geometry import Fluorescence, PatchSpec
from histozoo.utils.provenance import get_histozoo_version

BLOCK_SIZE = 512  # with 256, Python's overhead and the number of label files cost more than the core's cache saves
VACUOLE_MARGIN = 2
CITATION = "Ruifrok and Johnston, Anal. Quant. Cytol. Histol. 23:291 (2001)"
# For the estimation of stain vectors.
MAX_SAMPLED_WINDOWS = 32
MIN_SAMPLED_PIXELS = 200
DENSITY_RANGE = 0.2, 1.5  # a fainter or darker pixel has no reliable colour
MIN_PURITY = 0.6
PUREST_FRACTION = 0.25


def build_patch_spec(stain: StainSpec, mpp: float) -> tuple[PatchSpec, PixelLayout]:
    margin = VACUOLE_MARGIN if stain.kind == "unstained" else 0
    size = BLOCK_SIZE + 2 * margin
    fluorescence = Fluorescence.from_names([stain.name]) if stain.kind == "fluorescence" else None
    patch = PatchSpec(
        height=size,
        width=size,
        mpp=mpp,
        kernel="box",
        fluorescence=fluorescence,
        is_quantitative=True,
        measures_vacuoles=stain.kind == "unstained",
    )
    return patch, PixelLayout(stride=1, margin=margin)


def save_stain_model(stain: StainSpec, mpp: float, directory: Path) -> Path:
    """Save the model in `directory`. Its name has a hash, so that it replaces no other result's model."""
    digest = hashlib.sha256(f"{get_histozoo_version()} {mpp} {stain.model_dump_json()}".encode()).hexdigest()
    path = directory / f"{'fluorescence' if stain.kind == 'fluorescence' else stain.name}-{digest[:8]}.onnx"
    patch, layout = build_patch_spec(stain, mpp)
    graph = trace(lambda pixels: _classify_pixels(pixels, stain), (3, *patch.size))
    save_model(
        path,
        [graph],
        patch,
        list(STAIN_CLASSES),
        method="measure-stain",
        unit="pixel",
        pixel_layout=layout,
        measured_stain=stain,
        stain=stain.label,
        training={"no_score": "it applies a threshold, and was not trained"},
        citation=CITATION if stain.kind == "dye" else "",
    )
    return path


def _compute_unmixing_matrix(stain: StainSpec) -> NDArray[np.float64]:
    """Return the matrix from R, G and B optical densities to the counterstain, the third stain and the dye."""
    vectors = np.array(complete_stain_vectors(stain.vectors or ()))
    if stain.third_vector:
        third_vector = np.array(stain.third_vector) / np.linalg.norm(stain.third_vector)
        if abs(third_vector @ vectors[1]) < MIN_SINE:
            raise UsageError(
                f"The stain vectors cannot be separated from the haematoxylin of {stain.name}. Check them."
            )
        vectors[1] = third_vector
    return np.linalg.inv(vectors)


def _classify_pixels(pixels: Array, stain: StainSpec) -> tuple[Array, Array]:
    """Return the probabilities of the two classes, which are 0 or 1, and the measured value of each pixel."""
    if stain.kind == "fluorescence":
        values = pixels[:, :1]
        is_positive = values > stain.threshold
    elif stain.kind == "unstained":
        values = _compute_density(pixels[:, :1].minimum(pixels[:, 1:2]).minimum(pixels[:, 2:]), np.ones(1))
        # A morphological closing: a pale speck or slit under 3 px wide is not a vacuole.
        is_positive = _dilate(-_dilate(values)) > -stain.threshold
    else:
        values = _compute_density(pixels, _compute_unmixing_matrix(stain)[:, 2])
        is_positive = values > stain.threshold
    return concatenate([is_positive, 1 - is_positive]), values


def _compute_density(pixels: Array, weights: NDArray[np.float64]) -> Array:
    """Return the weighted sum of the channels' optical densities, clipped at 0."""
    _, channel_count, height, width = pixels.shape
    logarithms = pixels.clip(1).log().reshape(channel_count, height * width)
    # A matrix product is ten times as fast as a convolution or a reduction over so few channels.
    sums = Array(op.matmul(constant(-weights[None] / math.log(10)), logarithms.var)).reshape(1, height, width)
    return (sums + weights.sum() * math.log10(REFERENCE_LEVEL)).relu()


def _dilate(values: Array) -> Array:
    return Array(op.max_pool(values.var, kernel_shape=[3, 3], pads=[1, 1, 1, 1])[0])


def estimate_stain_vectors(slide: CalibratedSlide, stain: StainSpec, mpp: float) -> tuple[float, ...]:
    """Estimate `stain.vectors` from the tissue of `slide`.

    Each is the mean colour of the purest pixels among those in which the preset finds mainly that stain. The extreme
    colours, which Macenko's method takes, are noise or a third stain if the dye covers little of the tissue.
    """
    patch, layout = build_patch_spec(stain, mpp)
    grid = MeasurementGrid(slide, patch, patch.compute_field_size(slide.path, slide.mpp), layout)
    grid_indices = np.argwhere(slide.calibration.tissue.select_tiles(grid))
    samples = [np.empty((0, 3))]
    for row, column in grid_indices[:: len(grid_indices) // MAX_SAMPLED_WINDOWS + 1].tolist():
        window = grid.crop_output(grid.extract_patch(row, column).transpose(2, 0, 1), row, column)
        densities = -np.log10(window.reshape(3, -1).T.clip(1) / REFERENCE_LEVEL)
        lengths = np.linalg.norm(densities, axis=1)
        samples.append(densities[(lengths > DENSITY_RANGE[0]) & (lengths < DENSITY_RANGE[1])])
    densities = np.concatenate(samples)
    amounts = (densities @ _compute_unmixing_matrix(stain)).clip(1e-6)
    vectors = []
    for purities in (amounts[:, ::2] / amounts.sum(axis=1, keepdims=True)).T:
        candidates = purities[purities > MIN_PURITY]
        if len(candidates) < MIN_SAMPLED_PIXELS:
            raise HistozooError(
                f"The stain vectors cannot be estimated from {slide.path}: it does not show both {stain.name} and its "
                "counterstain. Choose another image, or omit --estimate-vectors to use the preset."
            )
        colour = densities[purities >= np.quantile(candidates, 1 - PUREST_FRACTION)].mean(axis=0, dtype=float)
        vectors += (colour / np.linalg.norm(colour)).round(3).tolist()
    return tuple(vectors)
