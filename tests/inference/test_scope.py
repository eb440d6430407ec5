"""The area that `infer` analyses: the tissue mask, user masks, regions of interest (ROIs), and overlapping tiles."""

import json

import histozoo
import numpy as np
import pytest
import shapely
import zarr
from helpers.commands import run_cli
from helpers.data import get_data_path
from helpers.files import parse_probabilities, read_table
from helpers.models import COLOURS, write_mean_colour_model
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from histozoo import HistozooError
from PIL import Image
from scipy.special import softmax


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_mean_colour_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def slide(tmp_path):
    """Red on the left and blue on the right, in 8 x 16 tiles."""
    pixels = np.empty((512, 1024, 3), np.uint8)
    pixels[:, :512] = COLOURS["red"]
    pixels[:, 512:] = COLOURS["blue"]
    return save_slide(tmp_path / "slide.tif", pixels, 0.5, "zlib")


def write_regions(path, *regions):
    features = [
        {"type": "Feature", "geometry": shapely.geometry.mapping(shape), "properties": properties}
        for shape, properties in regions
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(features))
    return path


def read_grid_indices(directory):
    return {(int(row["y"]) // 64, int(row["x"]) // 64) for row in read_table(directory / "tiles.csv")}


@pytest.mark.parametrize("pattern", ["glas/*A_1.*", "ki67/1.jpg", "nissl/images/*", "monuseg/*A13E*.jpg"])
def test_tissue_mask_on_image_with_and_without_background(tmp_path, pattern):
    image = np.asarray(Image.open(min(get_data_path(".").glob(pattern))).convert("RGB"))[:512, :512]
    padded_image = np.full((1536, 1536, 3), max(np.percentile(image, 99.9), 215), np.uint8)
    padded_image[512:1024, 512:1024] = image
    slides = [save_slide(tmp_path / name, pixels, 0.5) for name, pixels in (("a.tif", image), ("b.tif", padded_image))]
    assert [
        summary.tiles for summary in histozoo.infer(write_mean_colour_model(tmp_path, 128), slides, tmp_path / "out")
    ] == [16, 16]


@pytest.mark.parametrize("file_name", ["0/1.png", "full.tif", "lossy.jpg", "colour.png", "drawn.geojson"])
def test_user_mask_formats(model, slide, tmp_path, file_name):
    mask = np.zeros((64, 128), np.uint8)
    path = tmp_path / file_name.replace("/", "")
    mask[8:24, 40:88] = 1
    if file_name.endswith("json"):
        write_regions(path, (shapely.box(320, 64, 704, 192), {}))
    else:
        masks_by_file_name = {
            "full.tif": mask.repeat(8, 0).repeat(8, 1).astype(bool),
            "lossy.jpg": mask * 255,
            "colour.png": np.dstack([mask * 0 + 9, mask * 0, mask * 0, mask * 255]),
        }
        Image.fromarray(masks_by_file_name.get(file_name, mask)).save(path)
    assert run_cli("infer", model, tmp_path, "-o", tmp_path / "out", "--mask", path).returncode == 0
    assert read_grid_indices(tmp_path / "out/slide") == {(row, column) for row in (1, 2) for column in range(5, 11)}


def test_mask_rejects_wrong_shape_and_changed_content(model, slide, tmp_path):
    mask = tmp_path / "mask.png"
    Image.new("L", (50, 50), 255).save(mask)
    with pytest.raises(HistozooError, match="not the shape"):
        histozoo.infer(model, slide, tmp_path / "out", mask=mask)
    Image.new("L", (100, 50), 255).save(mask)
    assert histozoo.infer(model, slide, tmp_path / "out", mask=mask)[0].tiles == 128
    Image.new("L", (100, 50), 0).save(mask)
    with pytest.raises(HistozooError, match="other settings"):
        histozoo.infer(model, slide, tmp_path / "out", mask=mask)


def test_roi_results_per_named_region(model, slide, tmp_path):
    ring = shapely.box(256, 0, 768, 256).difference(shapely.box(320, 64, 384, 128))
    roi = write_regions(
        tmp_path / "roi.geojson",
        (ring, {"name": "=cortex", "classification": "Region*"}),
        (shapely.box(512, 64, 640, 128), {"classification": {"name": "CA1"}}),
        (shapely.box(960, 448, 2000, 2000), {"classification": {"name": "CA1"}}),
        (shapely.box(0, 448, 64, 512), {}),
        (shapely.box(704, 192, 768, 256), {"classification": "Ignore*"}),
        (shapely.Point(5, 5), {"name": "a mark"}),
    )
    (summary,) = histozoo.infer(model, slide, tmp_path / "out", roi=roi)
    tile_counts = {
        name: [class_summary.tiles for class_summary in region.classes.values()]
        for name, region in summary.regions.items()
    }
    assert tile_counts == {"=cortex": [15, 0, 15], "CA1": [0, 0, 3], "Region 1": [1, 0, 0]}
    assert summary.tiles == 32
    regions = [row["region"] for row in read_table(tmp_path / "out/slide/tiles.csv")]
    assert [regions.count(name) for name in ("'=cortex", "CA1", "Region 1")] == [28, 3, 1]
    table = read_table(tmp_path / "out/regions.csv")
    assert [(row["region"], float(row["area_mm2_blue"])) for row in table][1] == ("CA1", pytest.approx(3 * 0.032**2))
    histozoo.infer(model, slide, tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out/regions.csv").exists()


def test_roi_files_matched_to_slides(model, slide, tmp_path):
    slides = [slide, *(save_slide(tmp_path / name, load_ihc_image(), 0.5) for name in ("second.tif", "third.tif"))]
    single_slide_roi = write_regions(
        tmp_path / "rois/SLIDE.tif - annotations.geojson", (shapely.box(0, 0, 128, 128), {})
    )
    write_regions(tmp_path / "rois/second_roi.json", (shapely.box(5000, 0, 6000, 128), {}))
    first, second, third = histozoo.infer(model, slides, tmp_path / "out", roi=tmp_path / "rois")
    assert (first.tiles, second.status, third.status) == (4, "failed", "failed")
    assert "belongs to this slide" in second.message
    assert "holds no file" in third.message
    with pytest.raises(HistozooError, match="named after one of the slides"):
        histozoo.infer(model, slides, tmp_path / "other", roi=single_slide_roi)


def test_roi_nesting_limit(model, slide, tmp_path):
    for depth in (150, 100_000):
        text = '{"type": "Feature", "properties": {"childObjects": [' * depth + "]}}" * depth
        (tmp_path / "roi.json").write_text(text)
        with pytest.raises(HistozooError, match="limit of 100 levels"):
            histozoo.infer(model, slide, tmp_path / "out", roi=tmp_path / "roi.json")


@pytest.mark.parametrize(("overlap", "stride"), [(0.5, 32), (0.25, 48), (0.7, 19)])
def test_overlap_averages_per_pixel(model, tmp_path, overlap, stride):
    pixels = np.tile(load_ihc_image()[:, :200], (6, 1, 1))[:2700]  # spans more than one chunk of rows
    (summary,) = histozoo.infer(
        model, save_slide(tmp_path / "s.tif", pixels, 0.5, "zlib"), tmp_path / "out", overlap=overlap, mask="none"
    )
    probability_sums = np.zeros((2800, 300, 3))
    tile_counts = np.zeros((2800, 300, 1))
    for top in range(0, 2700, stride):
        for left in range(0, 200, stride):
            tile = pixels[top : top + 64, left : left + 64]
            if tile.size >= 64 * 64 * 3 / 2:
                tile = np.pad(tile, [(0, 64 - tile.shape[0]), (0, 64 - tile.shape[1]), (0, 0)], "reflect")
                probability_sums[top : top + 64, left : left + 64] += softmax(tile.mean((0, 1)) * 0.05)
                tile_counts[top : top + 64, left : left + 64] += 1
    table = read_table(tmp_path / "out/s/tiles.csv")
    grid_cells = [
        np.s_[int(row["y"]) : int(row["y"]) + stride, int(row["x"]) : int(row["x"]) + stride] for row in table
    ]
    expected = [probability_sums[grid_cell].sum((0, 1)) / tile_counts[grid_cell].sum() for grid_cell in grid_cells]
    np.testing.assert_allclose(parse_probabilities(table), expected, atol=1e-4)
    assert {row["width"] for row in table} == {str(stride)}
    assert 0.95 < sum(class_summary.area_px for class_summary in summary.classes.values()) / (2700 * 200) <= 1
    group = zarr.open_group(tmp_path / "out/s/probabilities.ome.zarr", mode="r")
    assert group.attrs["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"][-1] == stride * 0.5
    values = group["0"][:].reshape(3, -1).T
    np.testing.assert_allclose(values[~np.isnan(values[:, 0])], expected, atol=1e-4)


def test_overlap_preserves_tissue_area(tmp_path):
    model = write_mean_colour_model(tmp_path, 128)
    slide = get_data_path("slides/cmu-1-small-region.svs")
    default_summary, overlap_summary = (
        histozoo.infer(model, slide, tmp_path / str(overlap), overlap=overlap)[0] for overlap in (0, 0.75)
    )
    assert overlap_summary.tiles / 16 == pytest.approx(default_summary.tiles, rel=0.05)
    assert run_cli("infer", model, slide, "-o", tmp_path / "out", "--overlap", 50).returncode == 2
