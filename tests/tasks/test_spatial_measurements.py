"""Distances to regions, hotspots and excluded classes of cells, against brute force and sections with known cells."""

import gzip
import json

import histozoo
import numpy as np
import pytest
import shapely
from helpers.data import get_data_path, link_kather_tiles
from helpers.files import read_table
from helpers.models import write_pixel_model
from helpers.slides import save_slide
from histozoo.annotations.distances import RegionDistances
from histozoo.annotations.regions import Roi
from histozoo.annotations.tracing import trace_labels
from histozoo.cohorts.measures import list_measures
from histozoo.tasks.cell.hotspots import find_hotspots
from scipy.spatial.distance import cdist
from skimage.draw import disk

SPACING_PX = 24
BORDERS_PX = {"s0": 144, "s1": 96, "s2": 144, "s3": 0}
FIELD_SIZE = 9


def compute_field_shares(centres, is_positive, field_size):
    neighbours = np.argsort(cdist(centres, centres, "sqeuclidean"), axis=1, kind="stable")[:, :field_size]
    return is_positive[neighbours].mean(axis=1)


@pytest.mark.parametrize("layout", ["uniform", "clusters", "grid", "duplicates"])
@pytest.mark.parametrize("field_size", [1, 40, 900])
def test_hotspots_match_brute_force(layout, field_size):
    rng = np.random.default_rng(0)
    centres = {
        "uniform": rng.uniform(0, 1000, (900, 2)),
        "clusters": rng.normal(0, rng.choice([5, 300], (900, 1)), (900, 2)) + rng.choice([0, 1e5], (900, 1)),
        "grid": 10.0 * np.argwhere(np.ones((30, 30))),
        "duplicates": rng.integers(0, 3, (900, 2)).astype(float),
    }[layout]
    is_positive = rng.random((900, 3)) < [0.3, 0.01, 0]
    shares = compute_field_shares(centres, is_positive, field_size)
    for hotspot, expected in zip(find_hotspots(centres, is_positive, field_size), shares.T, strict=True):
        distances = cdist([(hotspot.x, hotspot.y)], centres)[0]
        assert hotspot.share == pytest.approx(expected.max()) == expected[distances.argmin()]
        assert hotspot.radius == pytest.approx(np.sort(distances)[field_size - 1], abs=0.01)


def test_distances_to_drawn_regions_match_shapely():
    rng = np.random.default_rng(0)
    regions = {
        "triangle": shapely.Polygon([(0, 0), (0, 0), (5, 0), (0, 5)]),
        "ring": shapely.Point(500, 500).buffer(400, 64) - shapely.box(300, 300, 700, 303),
        "scattered": shapely.union_all(shapely.buffer(shapely.points(rng.uniform(0, 900, (40, 2))), 30)),
    }
    roi = Roi(regions)
    points = np.r_[rng.uniform(-100, 1100, (1500, 2)), [(500, 500), (1, 1)]]
    actual = RegionDistances(roi).measure_points(points, roi.find_members(points))
    for name, region in regions.items():
        signs = np.where(shapely.contains_xy(region, points), -1, 1)
        np.testing.assert_allclose(actual[name], signs * shapely.distance(shapely.points(points), region.boundary))


def test_distance_inside_class_is_to_nearest_other_class():
    rng = np.random.default_rng(0)
    edges = np.arange(13) * 100.0
    shapes = trace_labels(rng.choice([-1, 0, 0, 0, 1, 2], (12, 12)).astype(np.int32), edges, edges)
    roi = Roi({**dict(zip("abc", shapes.values(), strict=True)), "absent": shapely.Polygon()}, covers_tissue=True)
    points = rng.uniform(0, 1200, (1000, 2))
    actual = RegionDistances(roi).measure_points(points, roi.find_members(points))
    a, b, c = (shapely.distance(shapely.points(points), shape) for shape in shapes.values())
    np.testing.assert_allclose(actual["a"], np.where(a > 0, a, -np.minimum(b, c)))
    assert np.isnan(actual["absent"]).all()


def draw_section(path, seed, border_px):
    """Write 12 x 8 nuclei on a reddish tumour, left of `border_px`, and greenish stroma. Return centres and classes."""
    rng = np.random.default_rng(seed)
    pixels = np.full((8 * SPACING_PX, 12 * SPACING_PX, 3), (205, 240, 205), np.uint8)
    pixels[:, :border_px] = 240, 205, 205
    centres = (np.argwhere(np.ones((12, 8))) + 0.5) * SPACING_PX
    is_positive = rng.random(len(centres)) < np.where(centres[:, 0] < border_px, 0.5, 0.15)
    for (x, y), is_cell_positive in zip(centres, is_positive, strict=True):
        pixels[disk((y - 0.5, x - 0.5), 6.5)] = (110, 65, 30) if is_cell_positive else (70, 75, 150)
    save_slide(path, pixels, 0.5, "zlib")
    return centres, is_positive


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A directory with a pixel model's results in `tissue`, those of `detect` in `cells`, and each slide's cells."""
    directory = tmp_path_factory.mktemp("cohort")
    (directory / "slides").mkdir()
    cells = {
        name: draw_section(directory / f"slides/{name}.tif", seed, border_px)
        for seed, (name, border_px) in enumerate(BORDERS_PX.items())
    }
    (directory / "sheet.csv").write_text("slide,animal,arm\ns0,a,x\ns1,a,x\ns2,b,y\ns3,c,y\n")
    model = write_pixel_model(directory / "pixels.onnx")
    tissue_options = {"mask": "none", "min_region_area": 200, "exclude_classes": "blue"}
    histozoo.infer(model, directory / "slides", directory / "tissue", **tissue_options)
    histozoo.detect(
        directory / "slides",
        directory / "cells",
        roi=directory / "tissue",
        samples=directory / "sheet.csv",
        margin=12,
        margin_regions="red",
        hotspot_cells=FIELD_SIZE,
        mask="none",
        detector="watershed",
        diameter="6.5um",
        white_point=(240, 240, 240),
        intensity_classes="always",
    )
    return directory, cells


def test_pixel_result_excludes_class(cohort):
    summary, _ = histozoo.read_result(cohort[0] / "tissue/s0")
    red, green, blue = summary.classes.values()
    assert blue.area_px > 0
    assert blue.share is None
    assert summary.area_px == red.area_px + green.area_px
    assert red.share == pytest.approx(red.area_px / summary.area_px)


def test_regions_and_margins_have_expected_cells_and_areas(cohort):
    directory, cells = cohort
    rows = {(row["name"], row["region"]): row for row in read_table(directory / "cells/regions.csv")}
    centres, is_positive = cells["s1"]
    limits = {"red": (0, 96), "green": (96, 288), "red inner margin": (72, 96), "red outer margin": (96, 120)}
    for region, (left, right) in limits.items():
        is_inside = (centres[:, 0] > left) & (centres[:, 0] < right)
        row = rows["s1", region]
        assert int(row["cells"]) == is_inside.sum()
        assert float(row["dab_positive_share"]) == pytest.approx(is_positive[is_inside].mean())
        assert float(row["per_mm2_cell"]) == pytest.approx(1e6 / 12**2, rel=0.05)
    absent_row = rows["s3", "red"]
    assert (float(absent_row["area_mm2"]), absent_row["cells"], absent_row["per_mm2_cell"]) == (0, "0", "")


def test_cells_have_signed_distances(cohort):
    directory, _ = cohort
    rows = read_table(directory / "cells/s1/cells.csv")
    distances = [float(row["distance_um_red"]) for row in rows]
    assert distances == pytest.approx([(float(row["x"]) - 96) / 2 for row in rows], abs=1.1)
    features = json.loads(gzip.decompress((directory / "cells/s1/objects.geojson.gz").read_bytes()))["features"]
    assert [cell["properties"]["measurements"]["Signed distance to red \u00b5m"] for cell in features] == distances
    assert {row["distance_um_red"] for row in read_table(directory / "cells/s3/cells.csv")} == {""}


def test_hotspot_of_region_uses_only_its_cells(cohort):
    directory, _ = cohort
    summary, _ = histozoo.read_result(directory / "cells/s1")
    rows = [row for row in read_table(directory / "cells/s1/cells.csv") if row["region"] == "green"]
    centres = np.array([[float(row["x"]), float(row["y"])] for row in rows])
    is_positive = np.array([float(row["dab_grade"]) > 0 for row in rows])
    hotspot = summary.regions["green"].hotspots["DAB+"]
    assert hotspot.share == pytest.approx(compute_field_shares(centres, is_positive, FIELD_SIZE).max())
    assert hotspot.share < summary.hotspots["DAB+"].share
    assert not summary.regions["red inner margin"].hotspots  # which has 8 cells
    circles = {
        circle.name: circle.geometry for circle in histozoo.stream_annotations(summary.folder / "hotspots.geojson")
    }
    assert circles["DAB+ hotspot in green"].centroid.coords[0] == pytest.approx((hotspot.x, hotspot.y))


def test_compare_pools_distances_and_hotspots_on_request(cohort):
    directory, cells = cohort
    options = {"samples": directory / "sheet.csv", "by": "arm", "regions": "all,red outer margin"}
    measures = ["distance_um_red_of_DAB+", "hotspot_dab_positive_share"]
    comparison = histozoo.compare(directory / "cells", directory / "comparison", measures=measures, **options)
    assert "field of 9 cells" in comparison.methods
    assert "within 12 \u00b5m" in comparison.methods
    distances = np.concatenate([(cells[name][0][cells[name][1], 0] - BORDERS_PX[name]) / 2 for name in ("s0", "s1")])
    shares = [float(row[measures[1]]) for row in read_table(directory / "cells/summary.csv")[:2]]
    for table in ("comparison/by-animal.csv", "cells/animals.csv"):
        first_row, _, last_row, *_ = read_table(directory / table)
        assert float(first_row[measures[0]]) == pytest.approx(distances.mean(), abs=0.6)
        assert float(first_row[measures[1]]) == pytest.approx(np.mean(shares))
        assert last_row[measures[0]] == ""
    summaries = [histozoo.read_result(directory / "cells" / name)[0] for name in BORDERS_PX]
    default_names = [measure.name for measure in list_measures(summaries) if measure.is_default]
    assert not [name for name in default_names if name.startswith(("distance", "hotspot"))]


@pytest.mark.slow
def test_trained_model_stores_excluded_classes(tmp_path):
    tiles = link_kather_tiles(tmp_path / "tiles", slide_count=1, tiles_per_slide=5)
    options = {"method": "haralick+lda", "folds": 0, "stain_augmentation": "never", "exclude_classes": "07_adipose"}
    histozoo.train(tiles, tmp_path / "model.onnx", **options)
    assert histozoo.load(tmp_path / "model.onnx").card.excluded_classes == ["07_ADIPOSE"]


def test_excluded_cell_class_keeps_its_count_and_leaves_totals(tmp_path):
    arguments = get_data_path("released/cells.onnx"), get_data_path("released/format-2/study/s1.jpg")
    class_names = histozoo.info(arguments[0]).class_names
    options = {"exclude_classes": class_names[0], "intensity_classes": "always", "hotspot_cells": 5, "native": True}
    (summary,) = histozoo.infer(*arguments, tmp_path, **options)
    all_rows = read_table(summary.folder / "cells.csv")
    rows = [row for row in all_rows if row["class"] != class_names[0]]
    assert summary.cells == len(rows) > 0
    assert summary.classes[class_names[0]].count == len(all_rows) - len(rows) > 0
    assert sum(summary.classes[name].share for name in class_names[1:]) == pytest.approx(1)
    assert summary.dab_positive_share == pytest.approx(np.mean([float(row["dab_grade"]) > 0 for row in rows]))
    assert summary.phenotypes["DAB+"].parent_count == len(rows)
    assert class_names[0] not in summary.hotspots
