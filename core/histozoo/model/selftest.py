"""The input patches of the self-test, which runs when a model is saved and whenever it is loaded."""

import numpy as np
from numpy.typing import NDArray

from histozoo.model.card import DEFAULT_SELF_TEST_TOLERANCE, Card
from histozoo.model.devices import CPU, Target
from histozoo.model.runner import Runner, get_shared_runner
from histozoo.model.sampling import MapSampler
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.orientation import STORED_ORIENTATION

TEXTURE_SIZE_PX = 64
FLOAT16_TOLERANCE = 0.02
INT8_TOLERANCE = 0.05  # a value that another CPU rounds differently changes by a full int8 step


def self_test_patches(patch: PatchSpec) -> NDArray[np.uint8]:
    """Generate the self-test patches: a texture and a blank background. Their formula is part of the model format.

    Parameters
    ----------
    patch : PatchSpec
        The `patch` field of a model card.

    Returns
    -------
    array
        uint8 `[2, height, width, channels]`. The patches are synthetic, so a model contains no patient data from them.

    Examples
    --------
    >>> histozoo.self_test_patches(histozoo.info("model.onnx").patch).shape
    (2, 16, 16, 3)
    """
    rows, columns = np.indices(patch.size)
    stain = (rows * rows // 7 + columns * columns // 11 + rows * columns // 5) % 64
    texture = np.stack([235 - 2 * stain, 190 - 2 * stain, 220 - stain, np.full_like(stain, 255)], axis=-1)
    return np.stack([texture, np.full_like(texture, 240)])[..., : patch.channels].astype(np.uint8)


def build_self_test_inputs(patch: PatchSpec, sampler: MapSampler | None) -> np.ndarray:
    """Return the self-test patches or, for a dense cell model, two rows of features sampled from their texture."""
    if sampler is None:
        return self_test_patches(patch)
    return sampler.sample_test_image(_make_texture())


def _make_texture() -> NDArray[np.uint8]:
    return self_test_patches(PatchSpec(height=TEXTURE_SIZE_PX, width=TEXTURE_SIZE_PX))[0]


def check_self_test_outputs(
    name: object,
    runner: Runner,
    actual: np.ndarray,
    expected: np.ndarray,
    tolerance: float = DEFAULT_SELF_TEST_TOLERANCE,
) -> None:
    """Raise an error unless `actual`, from `runner`, is within `tolerance` times the largest of `expected` and 1."""
    is_float16 = runner.target.is_float16
    tolerance = max(tolerance, FLOAT16_TOLERANCE * is_float16, INT8_TOLERANCE * runner.target.is_int8)
    tolerance *= float(np.abs(expected).max(initial=1))
    is_close = actual.shape == expected.shape and np.allclose(actual, expected, rtol=0, atol=tolerance)
    if is_float16 and (runner.has_overflowed or not is_close):
        raise HistozooError(f"{name} fails its self-test in float16. Use --precision float32.")
    if not is_close:
        raise HistozooError(
            f"{name} fails its self-test: its outputs for the test patches differ from the reference values. "
            "Get a new copy of the model; if that fails too, this version of ONNX Runtime computes it incorrectly."
        )


def start_detector(graph: bytes, target: Target) -> Runner:
    """Return the shared runner of a detector's `graph` on `target`, after comparing its maps with the CPU's."""
    runner, reference = (get_shared_runner(graph, choice, skip_winograd=True) for choice in (target, CPU))
    actual, expected = (each.run_image(_make_texture(), STORED_ORIENTATION)[0] for each in (runner, reference))
    check_self_test_outputs("The cell detector", runner, actual, expected)
    return runner


def run_self_test(runner: Runner, card: Card, sampler: MapSampler | None) -> NDArray[np.float32]:
    """Return the `[2, classes]` probabilities of the self-test patches. A pixel model's maps are averaged."""
    patch = card.patch
    pixel_layout = card.pixel_layout
    probabilities = runner.run_patches(build_self_test_inputs(patch, sampler))[0]
    if pixel_layout is None:
        return probabilities
    map_size = patch.height // pixel_layout.stride
    if probabilities.shape[2:] != (map_size, map_size):
        raise HistozooError(
            f"A pixel model with a {patch.height} px window and a stride of {pixel_layout.stride} must return "
            f"[N, classes, {map_size}, {map_size}], but returned {list(probabilities.shape)}. Train the model again."
        )
    return probabilities.mean(axis=(2, 3), dtype=np.float64).astype(np.float32)
