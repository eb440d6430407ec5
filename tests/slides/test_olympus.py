"""Olympus VSI files, as written by `helpers.olympus_writer`."""

import shutil

import histozoo
import numpy as np
import pytest
from helpers.microscope_writers import make_scene
from helpers.models import write_mean_colour_model
from helpers.olympus_writer import MACRO, OVERVIEW, SCAN, write_vsi
from helpers.patches import load_ihc_image
from histozoo import HistozooError, open_slide

RGB = load_ihc_image()[:130, :202]
STACK = np.random.default_rng(0).integers(200, size=(3, 2, 150, 200, 1), dtype=np.uint8)


@pytest.mark.parametrize("codec", ["jpeg2000", "raw", "raw_bgr"])
def test_scenes_exclude_label_and_overview(tmp_path, codec):
    scene_types = [("Label", MACRO), ("Overview", OVERVIEW), ("20x", SCAN), ("20x_2", SCAN)]
    scenes = [make_scene(pixels) for pixels in (255 - RGB[:60, :60], 255 - RGB[:60], RGB, RGB[:100])]
    path = write_vsi(tmp_path / "a.vsi", scenes, (0.5, 0.25), scene_types=scene_types, codec=codec)
    for scene, pixels in zip(histozoo.scenes_in(path), (RGB, RGB[:100]), strict=True):
        with open_slide(scene) as slide:
            assert slide.metadata_mpp == (0.5, 0.25)
            assert np.array_equal(slide.levels[0].read(0, 0, *slide.size), pixels)
            assert np.array_equal(slide.levels[1].read(0, 0, len(pixels) // 2, 101), pixels[::2, ::2])


def test_raw_colour_stack_with_white_gaps(tmp_path):
    stack = np.stack([255 - RGB, RGB])[:, None]
    path = write_vsi(tmp_path / "a.vsi", [stack], codec="raw_bgr", unscanned_tiles=[(1, 1)])
    expected = RGB.copy()
    expected[64:128, 64:128] = 255
    with open_slide(path, plane=2) as slide:
        assert np.array_equal(slide.levels[0].read(0, 0, *slide.size), expected)


@pytest.mark.parametrize(("codec", "dtype"), [("jpeg2000", np.uint8), ("raw", np.uint8), ("raw", np.uint16)])
def test_unscanned_fluorescence_tile_is_black(tmp_path, codec, dtype):
    stack = STACK.astype(dtype) * (np.iinfo(dtype).max // 255)
    path = write_vsi(tmp_path / "a.vsi", [stack], names=["DAPI", "NeuN"], unscanned_tiles=[(1, 1)], codec=codec)
    expected = stack[1, 1].copy()
    expected[64:128, 64:128] = 0
    with open_slide(path, plane=2, channels="neun") as slide:
        assert np.array_equal(slide.glow.values[0].read(0, 0, *slide.size), expected)


@pytest.mark.parametrize(
    ("scene_count", "options", "message"),
    [(1, {"codec": "png"}, "other than JPEG"), (1, {"third_axis": 2}, "time: 3"), (2, {}, "same size")],
)
def test_unsupported_vsi_rejected(tmp_path, scene_count, options, message):
    """These files would be misread if they were opened."""
    with pytest.raises(HistozooError, match=message):
        open_slide(write_vsi(tmp_path / "a.vsi", [STACK] * scene_count, **options), plane=1)


def test_corrupt_files_fail_individually(tmp_path):
    directory = tmp_path / "in"
    directory.mkdir()
    write_vsi(directory / "cut.vsi", [make_scene(RGB)] * 2)
    for name in ("alone", "whole"):
        write_vsi(directory / f"{name}.vsi", [make_scene(RGB)])
    shutil.rmtree(directory / "_alone_")
    ets_path = directory / "_cut_/stack1/frame_t.ets"
    ets_path.write_bytes(ets_path.read_bytes()[:-10])
    orphan_summary, truncated_summary, intact_summary = histozoo.infer(
        write_mean_colour_model(tmp_path), directory, tmp_path / "out"
    )
    assert "lacks the directory _alone_" in orphan_summary.message
    assert "frame_t.ets is truncated" in truncated_summary.message
    assert intact_summary.status == "done"
