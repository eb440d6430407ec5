"""One run's classes as the regions of another, margin bands, and classes that are excluded from the denominator."""

import shutil

import histozoo
import numpy as np
import pytest
import shapely
from helpers.data import get_data_path
from helpers.files import read_table
from helpers.models import COLOURS, write_mean_colour_model
from helpers.slides import save_slide
from histozoo import Drawn, HistozooError, UsageError
from histozoo.annotations.margins import add_margins
from histozoo.annotations.regions import Roi
from histozoo.annotations.tracing import trace_labels
from histozoo.slides.calibration.tissue_mask import TissueMask

TILE_PX = 64
TILE_MM2 = (TILE_PX * 0.5) ** 2 / 1e6
CLASS_NAMES = ("tumour", "stroma", "08_EMPTY")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_mean_colour_model(tmp_path_factory.mktemp("model"), classes=CLASS_NAMES)


def write_tile_slide(path, tumour_columns, empty_columns=2):
    """Write 4 x 8 tiles: from the left, columns of tumour, of stroma, and of the empty class."""
    labels = [0] * tumour_columns + [1] * (8 - tumour_columns - empty_columns) + [2] * empty_columns
    row = np.array(list(COLOURS.values()), np.uint8)[labels].repeat(TILE_PX, axis=0)
    path.parent.mkdir(exist_ok=True)
    return save_slide(path, np.tile(row, (4 * TILE_PX, 1, 1)), 0.5, "zlib")


@pytest.fixture
def cohort(model, tmp_path):
    """A directory with `slides` and their results in `tissue`. The slide `b` has no tumour."""
    write_tile_slide(tmp_path / "slides/a.tif", 2)
    write_tile_slide(tmp_path / "slides/b.tif", 0)
    histozoo.infer(model, tmp_path / "slides", tmp_path / "tissue", mask="none")
    return tmp_path


def test_empty_class_is_excluded_by_default(cohort):
    row, _ = read_table(cohort / "tissue/summary.csv")
    assert (row["excluded_classes"], row["share_08_EMPTY"], row["pooled_class"]) == ("08_EMPTY", "", "stroma")
    assert float(row["share_tumour"]) == pytest.approx(2 / 6)
    assert float(row["prob_tumour"]) == pytest.approx(2 / 6, abs=1e-3)
    assert float(row["area_mm2"]) == pytest.approx(24 * TILE_MM2)
    assert float(row["area_mm2_08_EMPTY"]) == pytest.approx(8 * TILE_MM2)
    summary, _ = histozoo.read_result(cohort / "tissue/a")
    _, legend_rows = histozoo.choose_report(summary).format_legend(summary)
    assert [row[-1] for row in legend_rows] == ["33.3%", "66.7%", "excluded"]


@pytest.mark.parametrize(("names", "expected"), [("none", 2 / 8), ([], 2 / 8), ("Stroma", 2 / 4), ("stroma,08_*", 1)])
def test_exclude_classes_option_overrides_card(model, cohort, names, expected):
    arguments = model, cohort / "slides/a.tif", cohort / "tissue"
    with pytest.raises(HistozooError, match="other settings"):
        histozoo.infer(*arguments, mask="none", exclude_classes=names)
    (summary,) = histozoo.infer(*arguments, mask="none", exclude_classes=names, overwrite=True)
    assert summary.classes["tumour"].share == pytest.approx(expected)


@pytest.mark.parametrize(("names", "message"), [("fat", "no 'fat'.*tumour, stroma"), ("*", "every class")])
def test_invalid_exclude_classes_is_rejected(model, tmp_path, names, message):
    with pytest.raises(HistozooError, match=message):
        histozoo.infer(model, write_tile_slide(tmp_path / "a.tif", 2), tmp_path / "out", exclude_classes=names)


def test_shipped_model_excludes_empty_class():
    assert histozoo.load("gd-glcm.kather2016").card.excluded_classes == ["08_EMPTY"]


def test_each_slide_gets_its_own_regions_and_margins(model, cohort):
    (cohort / "slides/a.tif").rename(cohort / "slides/renamed.tif")
    options = {"roi": cohort / "tissue", "mask": "none", "margin": 32, "margin_regions": "Tumour"}
    histozoo.infer(model, cohort / "slides", cohort / "out", **options)
    rows = {(row["name"], row["region"]): row for row in read_table(cohort / "out/regions.csv")}
    regions = ["stroma", "tumour", "tumour inner margin", "tumour outer margin"]
    assert list(rows) == [(name, region) for name in ("b", "renamed") for region in regions]
    tile_counts = [float(row["area_mm2"]) / TILE_MM2 for row in rows.values()]
    assert tile_counts == pytest.approx([24, 0, 0, 0, 16, 8, 4, 4])
    assert rows["b", "tumour"]["share_tumour"] == ""
    assert {row["region"] for row in read_table(cohort / "out/renamed/tiles.csv")} == {"tumour", "stroma"}
    with pytest.raises(HistozooError, match="other settings"):
        histozoo.infer(model, cohort / "slides/b.tif", cohort / "out", **options | {"margin": 64})


def test_slide_without_usable_result_fails_alone(model, cohort):
    write_tile_slide(cohort / "other/a.tif", 3)
    write_tile_slide(cohort / "other/c.tif", 4)
    shutil.copy(cohort / "slides/b.tif", cohort / "other")
    changed, unchanged, new = histozoo.infer(model, cohort / "other", cohort / "out", roi=cohort / "tissue")
    assert "different image of that name" in changed.message
    assert unchanged.status == "done"
    assert "no finished result" in new.message
    (cohort / "tissue/a/objects.geojson.gz").unlink()
    with pytest.raises(HistozooError, match="incomplete result"):
        histozoo.infer(model, cohort / "slides/a.tif", cohort / "out2", roi=cohort / "tissue")


def test_out_of_distribution_regions_are_flagged(model, cohort):
    path = cohort / "tissue/a/summary.json"
    path.write_text(path.read_text().replace('"mostly_unfamiliar": null', '"mostly_unfamiliar": true'))
    histozoo.infer(model, cohort / "slides", cohort / "out", roi=cohort / "tissue")
    assert ["out-of-distribution" in row["message"] for row in read_table(cohort / "out/summary.csv")] == [True, False]


def test_invalid_roi_and_margin_options_are_rejected(model, cohort):
    arguments = model, cohort / "slides/a.tif"
    for roi in ("tissue", "tissue/a"):
        with pytest.raises(UsageError, match="would replace the results"):
            histozoo.infer(*arguments, cohort / "tissue", roi=cohort / roi, overwrite=True)
    with pytest.raises(UsageError, match="Give --roi"):
        histozoo.infer(*arguments, cohort / "out", margin=50)
    with pytest.raises(HistozooError, match=r"no 'fat'.*stroma, tumour"):
        histozoo.infer(*arguments, cohort / "out", roi=cohort / "tissue", margin=50, margin_regions="fat")
    with pytest.raises(UsageError, match="results of cells"):
        histozoo.infer(*arguments, cohort / "out", roi=get_data_path("released/cell-results"))


def test_annotation_files_beside_results_are_still_used(model, cohort):
    histozoo.write_annotations(cohort / "tissue/a.geojson", [Drawn(shapely.box(0, 0, 64, 64), "drawn")])
    (summary,) = histozoo.infer(model, cohort / "slides/a.tif", cohort / "out", roi=cohort / "tissue")
    assert list(summary.regions) == ["drawn"]


@pytest.mark.parametrize("directory", ["released/tile-results", "released/format-2/tile-results"])
def test_released_result_gives_regions(tmp_path, directory):
    source, _ = histozoo.read_result(get_data_path(directory) / "glass_white")
    slide = get_data_path("bench/made/glass_white.jpg")
    (summary,) = histozoo.infer(
        get_data_path("released/tiles.onnx"), slide, tmp_path, roi=source.folder.parent, mpp=source.mpp
    )
    assert set(summary.regions) == set(source.classes)
    assert sum(region.tiles for region in summary.regions.values()) == summary.tiles > 0


def test_embed_labels_tiles_with_result_regions(cohort):
    import pandas as pd

    options = {
        "extractor": "haralick",
        "patch_size": TILE_PX,
        "roi": cohort / "tissue",
        "mask": "none",
        "format": "parquet",
    }
    (embedding,) = histozoo.embed(cohort / "slides/a.tif", cohort / "features", **options)
    assert pd.read_parquet(embedding.file)["region"].value_counts().to_dict() == {"stroma": 16, "tumour": 8}


def test_margins_match_distances_on_random_class_map():
    rng = np.random.default_rng(0)
    edges = np.arange(21) * 50.0
    labels = (rng.integers(-1, 2, (10, 10)).repeat(2, 0).repeat(2, 1)).astype(np.int32)
    regions = dict(zip("ab", trace_labels(labels, edges, edges).values(), strict=True))
    roi = add_margins(Roi(regions, covers_tissue=True), ["a"], 30, TissueMask.from_slide_size((1000, 1000)))
    points = shapely.points(rng.uniform(0, 1000, (2000, 2)))
    for band, inside, across in (("a inner margin", "a", "b"), ("a outer margin", "b", "a")):
        distances = shapely.distance(points, regions[across])
        expected = shapely.intersects(regions[inside], points) & (distances < 30)
        actual = shapely.intersects(roi.regions[band], points)
        assert expected.sum() > 50
        assert ((actual == expected) | (abs(distances - 30) < 0.2)).all()


def test_margins_of_drawn_region_are_limited_to_tissue():
    coverage = np.zeros((10, 10), np.uint8)
    coverage[:5] = 255
    tissue = TissueMask(coverage, (100, 100), (1000, 1000))
    roi = add_margins(Roi({"a": shapely.box(0, 0, 400, 1000)}), ["a"], 50, tissue)
    assert roi.regions["a outer margin"].equals(shapely.box(400, 0, 450, 500))
    assert roi.regions["a inner margin"].intersection(shapely.box(0, 0, 1000, 500)).area == pytest.approx(50 * 500)
