"""Annotations that correct a model's predictions in `infer`."""

import histozoo
import numpy as np
import pytest
import shapely
from helpers.files import read_table
from helpers.models import COLOURS, write_mean_colour_model
from helpers.slides import save_slide
from histozoo import FULLY_ANNOTATED, NOT_A_CELL, Drawn
from histozoo.cells.contours import Cells
from histozoo.datasets.corrections import KEEP, REMOVE, match_cell_corrections
from hypothesis import given
from hypothesis import strategies as st

CENTRES = np.argwhere(np.ones((6, 6))) * 30.0 + 20
CELLS = Cells.from_geometries(shapely.buffer(shapely.points(CENTRES), 5))


@given(st.lists(st.sampled_from(["a", "b", NOT_A_CELL, "beside", None]), min_size=36, max_size=36), st.integers(1, 36))
def test_cell_corrections_independent_of_batch_size(actions, batch_size):
    # A missed cell is closer to its neighbour than the matching radius in training, which is 0.7 diameters.
    coordinates = CENTRES + [(9, 0) if action == "beside" else (2, 1) for action in actions]
    annotations = [
        Drawn(shapely.Point(xy), "B " if action == "beside" else action)
        for xy, action in zip(coordinates, actions, strict=True)
        if action
    ]
    batches = [CELLS.take(np.arange(36)[start : start + batch_size]) for start in range(0, 36, batch_size)]
    corrections = match_cell_corrections(annotations, ["a", "b"], batches, diameter=16)
    assert corrections.detection_labels.tolist() == [
        {"a": 0, "b": 1, NOT_A_CELL: REMOVE}.get(action, KEEP) for action in actions
    ]
    np.testing.assert_allclose(
        corrections.added_cells.centres, coordinates[[action == "beside" for action in actions]], atol=0.02
    )
    assert set(corrections.added_labels.tolist()) <= {1}


def test_fully_annotated_region_removes_and_splits_cells():
    annotations = [
        Drawn(shapely.box(0, 0, 60, 60), FULLY_ANNOTATED),
        Drawn(shapely.MultiPoint([(17, 20), (24, 20)]), "a"),
    ]
    corrections = match_cell_corrections(annotations, ["a", "b"], [CELLS], diameter=16)
    assert corrections.detection_labels.reshape(6, 6)[:3, :3].tolist() == [
        [0, REMOVE, KEEP],
        [REMOVE, REMOVE, KEEP],
        [KEEP] * 3,
    ]
    assert len(corrections.added_cells) == 1


@pytest.mark.parametrize(("shift", "expected_count"), [(0.5, 1), (2, 2)])
def test_adjacent_contours_kept_and_duplicates_merged(shift, expected_count):
    annotations = [Drawn(shapely.box(x, 0, x + 2, 10), "a") for x in (0, shift)]
    assert len(match_cell_corrections(annotations, ["a"], [CELLS], diameter=16).added_cells) == expected_count


def test_region_corrects_tiles_and_is_reported(tmp_path):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    for name in "ab":
        save_slide(image_directory / f"{name}.tif", np.full((256, 256, 3), COLOURS["red"], np.uint8), 0.5, "zlib")
    histozoo.write_annotations(image_directory / "a.geojson", [Drawn(shapely.box(0, 0, 128, 192), "blue")])
    model = write_mean_colour_model(tmp_path)
    a, b = histozoo.infer(model, image_directory, tmp_path / "out", corrections=image_directory, mask="none")
    assert [(summary.classes["red"].tiles, summary.classes["blue"].tiles) for summary in (a, b)] == [(10, 6), (16, 0)]
    assert [row["tiles_reclassified"] for row in read_table(tmp_path / "out/summary.csv")] == ["6", "0"]
    assert sum(row["correction"] == "reclassified" for row in read_table(tmp_path / "out/a/tiles.csv")) == 6

    histozoo.write_annotations(image_directory / "a.geojson", [Drawn(shapely.box(0, 0, 128, 192), "violet")])
    with pytest.raises(histozoo.HistozooError, match="other settings"):
        histozoo.infer(model, image_directory / "a.tif", tmp_path / "out", corrections=image_directory, mask="none")
    with pytest.raises(histozoo.HistozooError, match="knows only red"):
        histozoo.infer(model, image_directory / "a.tif", tmp_path / "new", corrections=image_directory, mask="none")
    with pytest.raises(histozoo.HistozooError, match="none of the slides"):
        histozoo.infer(model, image_directory, tmp_path / "new", corrections=tmp_path / "out")
