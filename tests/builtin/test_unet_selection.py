"""The held-out check that selects the U-Net's pretrained weights, fitted thresholds or fine-tuned weights."""

from dataclasses import replace

import numpy as np
import pytest
from histozoo import FitContext, MarkedImage
from histozoo.builtin.detectors.unet import Unet
from histozoo.builtin.detectors.unet.validation import DetectionScore, count_cells, make_splits, score_maps
from histozoo.cells.detectors import build_card_fields, fit_detector
from histozoo.cells.maps import StoredDetector
from scipy import ndimage

SPACING_PX = 32
PURPLE, BROWN, PINK = (85, 55, 135), (120, 75, 40), (235, 205, 225)


def simulate_image(seed, row_count=6, colours=(PURPLE,)):
    """Return a fully annotated grid of discs of random `colours`. Only those of the first colour are annotated."""
    rng = np.random.default_rng(seed)
    centres = (np.indices((row_count,) * 2).reshape(2, -1).T + rng.uniform(0.35, 0.65, (row_count**2, 2))) * SPACING_PX
    colour_indices = rng.integers(len(colours), size=len(centres))
    rows, columns = np.indices((row_count * SPACING_PX,) * 2) + 0.5
    distances = np.hypot(columns[..., None] - centres[:, 0], rows[..., None] - centres[:, 1])
    disc_colours = np.array(colours, float)[colour_indices[distances.argmin(axis=2)]]
    pixels = ndimage.gaussian_filter(np.where(distances.min(axis=2)[..., None] < 8, disc_colours, PINK), (0.7, 0.7, 0))
    pixels = (pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)
    return MarkedImage(pixels, centres[colour_indices == 0], np.zeros(rows.shape, np.int32), np.ones(rows.shape, bool))


def list_source_ids(images):
    return {image.source_id for image in images}


def test_marked_image_unpacks_to_four_arrays():
    image = replace(simulate_image(0, 2), source_id=3)
    pixels, _, _, complete = image
    assert pixels is image.pixels
    assert complete is image.complete


@pytest.mark.parametrize(
    ("source_count", "expected_held_out_counts"), [(2, [1, 1]), (6, [3, 3]), (20, [5]), (90, [16])]
)
def test_blocks_of_one_source_are_held_out_together(source_count, expected_held_out_counts):
    block = simulate_image(0, 2)
    splits = make_splits([replace(block, source_id=index // 2) for index in range(2 * source_count)], seed=0)
    held_out_ids = [set(range(source_count)) - list_source_ids(split.training) for split in splits]
    assert list(map(len, held_out_ids)) == expected_held_out_counts
    assert len(set.union(*held_out_ids)) == sum(expected_held_out_counts)
    assert all(list_source_ids(split.held_out) <= ids for split, ids in zip(splits, held_out_ids, strict=True))


def test_single_image_is_cut_in_two():
    image = simulate_image(0)
    first, second = make_splits([image], seed=0)
    assert (count_cells(first.training), count_cells(first.held_out)) == (18, 18)
    assert np.array_equal(np.hstack([first.training[0].pixels, first.held_out[0].pixels]), image.pixels)
    assert second.held_out[0] is first.training[0]
    columns, rows = first.held_out[0].centres.astype(int).T
    assert first.held_out[0].pixels[rows, columns, 0].max() < 120  # the centres are still on the discs


def test_count_errors_of_sources_do_not_cancel():
    image = simulate_image(0, 2)
    maps = np.zeros((2, *image.complete.shape), np.float32)
    maps[:, *image.centres[:3, ::-1].astype(int).T] = 0.9
    images = [replace(image, source_id=0), replace(image, centres=image.centres[:2], source_id=1)]
    score = score_maps(images, [maps, maps], max_distance_px=6)
    assert (score.f1, score.count_error) == pytest.approx((2 * 5 / 12, 2 / 6))


@pytest.mark.parametrize(
    ("f1", "count_error", "source_count", "expected"),
    [
        (0.82, 0.2, 2, False),
        (0.82, 0.2, 16, True),
        (0.9, 0.2, 2, True),
        (0.82, 0.4, 16, False),
        (0.8, 0.0, 2, False),
        (0.8, 0.07, 16, True),
        (0.77, 0.0, 16, False),
    ],
)
def test_required_gain_decreases_with_sample_size(f1, count_error, source_count, expected):
    baseline = DetectionScore(0.8, 0.2, 0, cell_count=150 * source_count, source_count=source_count)
    assert replace(baseline, f1=f1, count_error=count_error).is_better_than(baseline) == expected


@pytest.mark.slow
def test_shuffled_annotations_keep_pretrained_detector():
    pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    images = [replace(simulate_image(seed), centres=rng.uniform(0, 6 * SPACING_PX, (20, 2))) for seed in range(2)]
    detector = Unet(steps=5)
    graph, report = fit_detector(detector, images, FitContext())
    assert graph is None
    assert "kept unchanged" in report
    assert "40 held-out cells of 2 images" in report
    assert "taught" not in build_card_fields(detector, graph, report=report)["detector"]


@pytest.mark.slow
def test_informative_annotations_replace_pretrained_weights():
    """No threshold separates the annotated discs from the equally clear ones of another colour."""
    pytest.importorskip("torch")
    *images, test_image = (simulate_image(seed, 8, (BROWN, PURPLE)) for seed in range(5))
    graph, report = fit_detector(Unet(steps=20), images, FitContext())
    assert "fine-tuned weights are used" in report
    pretrained_score, fine_tuned_score = (
        score_maps([test_image], [detector.maps(test_image.pixels)], max_distance_px=6)
        for detector in (Unet(), StoredDetector(content=graph))
    )
    assert pretrained_score.f1 < 0.75
    assert fine_tuned_score.f1 > 0.9
