"""Training, inference, `stream_annotations` and napari match a file to the same image."""

import histozoo
import pytest
import shapely
from histozoo.annotations.matching import find_sibling_image
from histozoo.datasets.loaders.annotated_regions import find_annotations
from histozoo.options.shared import DataOptions
from histozoo.tables.sidecars import SidecarIndex
from PIL import Image

IMAGE_NAMES = ("a.png", "a_2.png", "ab.png", "Rat 1.v2.png", "b.png", "b_cells.png")


@pytest.fixture
def images(tmp_path):
    for name in IMAGE_NAMES:
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    return [tmp_path / name for name in IMAGE_NAMES]


def write_region(path):
    histozoo.write_annotations(path, [histozoo.Drawn(shapely.box(0, 0, 4, 4), "tumour")])
    return path


@pytest.mark.parametrize(
    ("file_name", "image_name"),
    [
        ("a.geojson", "a.png"),
        ("A.GeoJSON", "a.png"),
        ("a.png.geojson", "a.png"),
        ("a.png - Image0.geojson", "a.png"),
        ("a_annotations.geojson.gz", "a.png"),
        ("a_2.geojson", "a_2.png"),
        ("a_2 RoiSet.zip", "a_2.png"),
        ("RoiSet_ab.zip", "ab.png"),
        ("CellCounter_ab.json", "ab.png"),
        ("Rat 1.v2-qupath.geojson", "Rat 1.v2.png"),
        ("b_cells.geojson", "b_cells.png"),
    ],
)
def test_callers_match_same_image(tmp_path, images, file_name, image_name):
    file = write_region(tmp_path / file_name)
    expected = tmp_path / image_name
    assert list(find_annotations(tmp_path, images, DataOptions(), False).by_image) == [expected]
    assert SidecarIndex.from_detections(tmp_path, images).find_file(expected) == file
    assert find_sibling_image(file) == expected
    assert histozoo.find_annotated_image(file) == expected


@pytest.mark.parametrize("file_name", ["a_3.geojson", "abc.geojson", "RoiSet.zip"])
def test_callers_reject_unrelated_name(tmp_path, images, file_name):
    file = write_region(tmp_path / file_name)
    assert not find_annotations(tmp_path, images, DataOptions(), False).by_image
    with pytest.raises(histozoo.HistozooError, match="no file"):
        SidecarIndex.from_detections(tmp_path, images).find_file(images[0])
    assert find_sibling_image(file) is None
    assert histozoo.find_annotated_image(file) is None


def test_viewer_accepts_any_trailing_word(tmp_path, images):
    file = tmp_path / "a_2_second_rater.geojson"
    open_image = tmp_path / "elsewhere" / "a_2.tif"
    assert histozoo.find_annotated_image(file) == images[1]
    assert histozoo.find_annotated_image(file, [images[0], open_image]) == open_image
