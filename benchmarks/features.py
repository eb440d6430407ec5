"""The speed of the handcrafted extractors on one core, compared with libraries that compute the same features.

The library versions are mostly the tests' reference implementations. The agreement of their values is reported too.
"""

import sys
import time
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

import histozoo
import numpy as np
from histozoo.model.runner import Runner
from histozoo.zoo.registry import Registry
from PIL import Image
from protocols import parse_arguments
from scipy import ndimage
from skimage.feature import graycomatrix

ROOT = Path(__file__).parent.parent
sys.path += map(str, [ROOT / "tests", *ROOT.glob("plugins/*/tests")])
from helpers.patches import to_grey  # noqa: E402
from test_sml_features import compute_reference_features  # noqa: E402
from test_tfts_features import compute_reference_recurrence_entropies, compute_reference_spectral_features  # noqa: E402

TILE_COUNT = 24
ROUND_COUNT = 5
CELL_SIZE_PX = 48


def compute_reference_gd_glcm(patch: np.ndarray) -> np.ndarray:
    grey = to_grey(patch).astype(np.float32)
    gradient_x, gradient_y = (ndimage.sobel(grey, axis, mode="nearest") for axis in (1, 0))
    levels = (np.arctan2(0 - gradient_y, gradient_x) * (4 / np.pi) + 4.00001).astype(np.uint8) % 8
    if patch.shape[2] == 4:
        levels[patch[..., 3] == 0] = 8
    # scikit-image measures angles in the opposite direction, and distances along the diagonal.
    axial_counts, diagonal_counts = (
        graycomatrix(levels, np.arange(1, 5) * length, -np.radians([angle, angle + 90]), 9, symmetric=True)[:8, :8]
        for angle, length in ((0, 1), (45, 2**0.5))
    )
    counts = np.stack([axial_counts, diagonal_counts], axis=-1).reshape(64, 16).T
    return counts / counts.sum(axis=1, keepdims=True).clip(1)


def compute_reference_sequences(patch: np.ndarray, is_vectorised: bool) -> np.ndarray:
    series = to_grey(patch).ravel(order="F").astype(float)
    spectral = compute_reference_spectral_features(series)
    segments = np.array_split(series, len(spectral[0]))
    stacks = [np.stack(list(group)) for _, group in groupby(segments, len)] if is_vectorised else segments
    entropies = np.hstack([np.reshape(compute_reference_recurrence_entropies(stack), (2, -1)) for stack in stacks])
    return np.vstack([*spectral, entropies]).T


def compare_extractor(
    label: str, method: str, patches: np.ndarray, compute_reference: Callable[[np.ndarray], object]
) -> None:
    shape = histozoo.PatchShape(patches.shape[3], *patches.shape[1:3])
    runner = Runner(Registry().configure_method(method).extractor.graph(shape).SerializeToString())
    seconds = []
    for _ in range(ROUND_COUNT):  # in alternation, so that other load affects both equally
        start_seconds = time.thread_time()
        actual = runner.run_patches(patches)[0]
        split_seconds = time.thread_time()
        expected = list(map(compute_reference, patches))
        seconds.append((split_seconds - start_seconds, time.thread_time() - split_seconds))
    histozoo_ms, library_ms = 1000 * np.median(seconds, axis=0) / len(patches)
    agreement = np.isclose(actual.ravel(), np.ravel(expected), 2e-3, 2e-3).mean()
    print(
        f"| {label} | {histozoo_ms:.3f} | {library_ms:.3f} | {library_ms / histozoo_ms:.1f} | {agreement:.1%} |",
        flush=True,
    )


def main() -> None:
    arguments = parse_arguments(__doc__)
    paths = sorted((arguments.data / "kather2016").glob("*/*"))
    tiles = np.stack([np.asarray(Image.open(path)) for path in paths[:: len(paths) // TILE_COUNT]])
    centre_distances = np.hypot(*np.indices((CELL_SIZE_PX, CELL_SIZE_PX)) - CELL_SIZE_PX / 2)
    cell_mask = 255 * (centre_distances < CELL_SIZE_PX / 3).astype(np.uint8)
    cells = np.stack(
        [
            np.dstack([tile[offset:, offset:][:CELL_SIZE_PX, :CELL_SIZE_PX], cell_mask])
            for tile in tiles
            for offset in range(0, 100, 9)
        ]
    )
    cases = [
        ("69 sML features", "sml-pnn", tiles, lambda patch: list(compute_reference_features(patch).values())),
        ("GD-GLCM, tiles", "gd-glcm", tiles, compute_reference_gd_glcm),
        (f"GD-GLCM, {CELL_SIZE_PX} px cells", "gd-glcm", cells, compute_reference_gd_glcm),
        (
            "TF-TS, a loop over segments",
            "tfts-lstm-paper",
            tiles[::4],
            lambda patch: compute_reference_sequences(patch, is_vectorised=False),
        ),
        (
            "TF-TS, vectorised NumPy",
            "tfts-lstm-paper",
            tiles[::4],
            lambda patch: compute_reference_sequences(patch, is_vectorised=True),
        ),
    ]
    print("| Features | histozoo, ms | Libraries, ms | Ratio | Values that agree |\n|---|---|---|---|---|")
    with histozoo.single_threaded_maths():
        for label, method, patches, compute_reference in cases:
            if method.removesuffix("-paper") in arguments.methods:
                compare_extractor(label, method, patches, compute_reference)


if __name__ == "__main__":
    main()
