"""Intensity classes, compartments and multiplex phenotypes, on synthetic images with known answers."""

from collections import Counter

import histozoo
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from helpers.files import read_table
from histozoo import Drawn, HistozooError, UsageError
from histozoo.cells import search
from histozoo.cli.commands import cli
from histozoo.results.plots import intensities
from histozoo.tasks.cell import outputs
from PIL import Image
from skimage import color

SIZE_PX = 192
CENTRES = np.array([(x, y) for y in range(24, SIZE_PX, 48) for x in range(24, SIZE_PX, 48)])
NUCLEUS_RADIUS_PX = 8
GRADES = np.array([0, 0, 1, 3, 0, 2, 0, 3, 1, 0, 0, 3, 0, 2, 0, 3])
GRADE_NAMES = np.array(["Negative", "1+", "2+", "3+"])
DAB_DENSITIES = np.array([0, 0.34, 0.55, 0.9])[GRADES]
CHANNELS = ["GFAP", "DAPI", "Iba1", "NeuN", "c-Fos", "CD8"]
OPTIONS = {"detector": "watershed", "diameter": "8um", "mpp": 0.5, "mask": "none"}


def draw_rings(values, inner_radius=0, outer_radius=NUCLEUS_RADIUS_PX):
    """Return a plane with each of `values` between two radii, in px, around its cell's centre."""
    y, x = np.mgrid[:SIZE_PX, :SIZE_PX] + 0.5
    distances = np.hypot(x[..., None] - CENTRES[:, 0], y[..., None] - CENTRES[:, 1])
    return ((distances >= inner_radius) & (distances < outer_radius)) @ np.broadcast_to(values, len(CENTRES))


def save_ihc_image(path, dab):
    stains = np.dstack([draw_rings(np.where(GRADES, 0.2, 0.5)), np.zeros_like(dab), dab])
    Image.fromarray((242 * 10 ** -(stains @ color.rgb_from_hed)).round().astype(np.uint8)).save(path)
    return path


def save_multiplex_image(path, seed=0):
    """Return which cells are positive in each channel. CD8 is in the membrane, and the others in the nucleus."""
    is_positive = dict(zip(CHANNELS, np.random.default_rng(seed).random((6, len(CENTRES))) < 0.5, strict=True))
    is_positive["DAPI"][:] = True
    planes = [draw_rings(1000 * is_positive[name], *((12, 14) if name == "CD8" else ())) for name in CHANNELS]
    metadata = {"axes": "CYX", "Labels": CHANNELS}
    tifffile.imwrite(path, (100 + np.array(planes)).astype(np.uint16), imagej=True, metadata=metadata)
    return is_positive


def read_cells(directory):
    """Return `cells.csv` in the order of `CENTRES`."""
    table = pd.read_csv(directory / "cells.csv")
    assert len(table) == len(CENTRES)
    return table.iloc[np.argsort(table["y"] // 48 * 4 + table["x"] // 48)]


def count_geojson_classes(path):
    return Counter(annotation.label for annotation in histozoo.stream_annotations(path))


def test_dab_classes_agree_in_all_outputs(tmp_path, capsys):
    image = save_ihc_image(tmp_path / "a.png", draw_rings(DAB_DENSITIES))
    for output in ("out", "cells.geojson"):
        arguments = ["detect", image, "-o", tmp_path / output, *(f"--{key}={value}" for key, value in OPTIONS.items())]
        cli.main(list(map(str, arguments)), standalone_mode=False)
        assert "16 cells, DAB-positive 50.0%, H-score 112" in capsys.readouterr().out
    cells = read_cells(tmp_path / "out/a")
    assert list(cells["intensity_class"]) == list(GRADE_NAMES[GRADES])
    assert set(cells["class"]) == {"cell"}
    for path in ("out/a/objects.geojson.gz", "cells.geojson"):
        assert count_geojson_classes(tmp_path / path) == Counter(GRADE_NAMES[GRADES])
    (row,) = read_table(tmp_path / "out/summary.csv")
    assert [row[f"count_{name}"] for name in ("cell", "DAB+", "DAB Negative", "DAB 3+")] == ["16", "8", "8", "4"]
    assert float(row["per_mm2_DAB+"]) == pytest.approx(8 / 0.096**2)
    summary, predictions = histozoo.read_result(tmp_path / "out/a")
    assert list(predictions.intensity_classes.labels) == list(cells.sort_index()["dab_grade"])
    for name in ("overview.png", "intensities.png"):
        colours = {colour for _, colour in Image.open(tmp_path / "out/a" / name).getcolors(10**6)}
        assert {cells.colour for cells in summary.intensity_classes.values()} <= colours

    (summary,) = histozoo.detect(image, tmp_path / "out", intensity_classes="never", overwrite=True, **OPTIONS)
    assert (summary.dab_h_score, summary.intensity_classes) == (112.5, {})
    assert count_geojson_classes(tmp_path / "out/a/objects.geojson.gz") == {"cell": 16}
    assert not (tmp_path / "out/a/intensities.png").exists()


def test_other_stain_is_scored_only_on_request(tmp_path):
    stains = np.dstack([draw_rings(0.6), draw_rings(0.4, 0, 22), draw_rings(0.0)])
    image = (242 * 10 ** -(stains @ color.rgb_from_hed)).astype(np.uint8)
    default = histozoo.detect(image, **OPTIONS).statistics
    assert (default.intensity_classes, default.phenotypes, default.dab_h_score) == ({}, {}, None)
    forced = histozoo.detect(image, intensity_classes="always", **OPTIONS).statistics
    assert forced.intensity_classes["Negative"].count == forced.cells > 0


@pytest.fixture(scope="module")
def cell_model(tmp_path_factory):
    image = save_ihc_image(tmp_path_factory.mktemp("model") / "a.png", draw_rings(DAB_DENSITIES))
    classes = np.where(GRADES > 1, "dark", "pale").tolist()
    annotations = [Drawn(shapely.Point(xy), name) for xy, name in zip(CENTRES, classes, strict=True)]
    options = {"cells": True, "method": "haralick+lda", "folds": 0, "stain_augmentation": "never", "mpp": 0.5}
    histozoo.train({image: annotations}, image.with_suffix(".onnx"), detector="watershed", diameter="8um", **options)
    return image.with_suffix(".onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compartment", "radii", "expected_fraction"),
    [
        ("cytoplasm", (8, 22), 1),
        ("cell", (8, 22), 1 - (8 / 18) ** 2),
        ("membrane", (10, 12.5), 1),
        ("membrane", (15, 17.5), 1),
    ],
)
def test_compartment_recovers_drawn_density(cell_model, tmp_path, compartment, radii, expected_fraction):
    image = save_ihc_image(tmp_path / "a.png", draw_rings(DAB_DENSITIES, *radii))
    labels = draw_rings(np.arange(1, 17)).astype(np.uint16)
    options = {"detections": labels, "compartment": compartment, "mpp": 0.5, "white_point": (242, 242, 242)}
    (summary,) = histozoo.infer(cell_model, image, tmp_path / "out", mask="none", **options)
    cells = read_cells(tmp_path / "out/a")
    np.testing.assert_allclose(cells[f"{compartment}_dab_od"], DAB_DENSITIES * expected_fraction, atol=0.015)
    assert list(cells["intensity_class"]) == list(cells["class"] + ": " + GRADE_NAMES[GRADES])
    for name, group in cells.groupby("class"):
        assert summary.score_columns[f"dab_h_score_{name}"] == pytest.approx(100 * group["dab_grade"].mean())
        assert summary.score_columns[f"share_DAB+ of {name}"] == pytest.approx((group["dab_grade"] > 0).mean())
    with pytest.raises(HistozooError, match="other settings"):
        histozoo.infer(cell_model, image, tmp_path / "out", mask="none", expansion=3, **options)


def test_membrane_ignores_positive_neighbour(tmp_path):
    dab = np.zeros((SIZE_PX, SIZE_PX))
    dab[:, 36:40] = 1  # passes the first column of cells on one side
    image = save_ihc_image(tmp_path / "a.png", dab)
    histozoo.detect(image, tmp_path / "out", compartment="membrane", stain="haematoxylin", **OPTIONS)
    cells = pd.read_csv(tmp_path / "out/a/cells.csv")
    assert list(cells["dab_grade"][cells["x"] < 30]) == [0] * 4


def test_expansion_is_limited_across_blocks(tmp_path, monkeypatch):
    """The expansion of a cell must not cover a positive nucleus in the neighbouring block."""
    image = save_ihc_image(tmp_path / "a.png", draw_rings(DAB_DENSITIES))
    monkeypatch.setattr(search, "BLOCK_SIZE_PX", 48)
    histozoo.detect(image, tmp_path / "out", compartment="cytoplasm", expansion=20, **OPTIONS)
    assert read_cells(tmp_path / "out/a")["cytoplasm_dab_od"][GRADES == 0].max() < 0.02


def test_multiplex_phenotypes_by_slide_region_and_animal(tmp_path):
    truths = [pd.DataFrame(save_multiplex_image(tmp_path / f"s{seed}.tif", seed)) for seed in range(4)]
    samples = pd.DataFrame({"slide": ["s0", "s1", "s2", "s3"], "animal": [*"aabc"], "treatment": [*"xxxy"]})
    histozoo.detect(
        sorted(tmp_path.glob("*.tif")),
        tmp_path / "out",
        channel_thresholds="neun=600,c-Fos=600,CD8:membrane=600",
        phenotypes="c-Fos- NeuN+",
        roi=[Drawn(shapely.box(0, 0, SIZE_PX, 96), None, name="top"), Drawn(shapely.box(0, 96, 192, 192), "rest")],
        samples=samples,
        **OPTIONS,
    )
    cells = read_cells(tmp_path / "out/s0")
    truth = truths[0]
    for name in CHANNELS[:-1]:
        np.testing.assert_allclose(cells[f"mean_{name}"], 100 + 1000 * truth[name], rtol=0.2)
        assert cells[f"ring_mean_{name}"].between(100, 400).all()
    np.testing.assert_allclose(cells["membrane_mean_CD8"], 100 + 1000 * truth["CD8"], rtol=0.2)
    assert list(cells["positive_CD8"]) == list(truth["CD8"])
    names = [" ".join(name + "-+"[int(row[name])] for name in CHANNELS[3:]) for _, row in truth.iterrows()]
    assert list(cells["intensity_class"]) == names
    assert count_geojson_classes(tmp_path / "out/s0/objects.geojson.gz") == Counter(names)

    histozoo.compare(tmp_path / "out", tmp_path / "compared", samples=samples, by="treatment", measures="share_*Fos+*")
    for table, query, expected in (
        ("out/summary.csv", "name == 's0'", truth),
        ("out/regions.csv", "name == 's0' and region == 'top'", truth[:8]),
        ("out/animals.csv", "animal == 'a' and region.isna()", pd.concat(truths[:2])),
        ("compared/by-animal.csv", "animal == 'a' and region.isna()", pd.concat(truths[:2])),
    ):
        row = pd.read_csv(tmp_path / table).query(query).squeeze()
        is_neuron = expected["NeuN"]
        assert row["share_NeuN+ c-Fos+"] == pytest.approx((is_neuron & expected["c-Fos"]).mean())
        assert row["share_c-Fos+ of NeuN+"] == pytest.approx(expected["c-Fos"][is_neuron].mean())
        if table.startswith("out"):
            assert row["count_NeuN+ c-Fos-"] == (is_neuron & ~expected["c-Fos"]).sum()
            assert row["per_mm2_NeuN+"] == pytest.approx(is_neuron.sum() / row["area_mm2"])
    assert "CD8 intensity in the membrane from 600" in (tmp_path / "compared/report.html").read_text()


def test_many_markers_in_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "ROWS_PER_WRITE", 3)
    monkeypatch.setattr(intensities, "MAX_SAMPLE_SIZE", 4)
    truth = pd.DataFrame(save_multiplex_image(tmp_path / "a.tif"))[CHANNELS[:5]]
    thresholds = dict.fromkeys(CHANNELS[:5], 600)
    (summary,) = histozoo.detect(tmp_path / "a.tif", tmp_path / "out", channel_thresholds=thresholds, **OPTIONS)
    expected = Counter("+ ".join(truth.columns[row]) + "+ only" for row in truth.to_numpy())
    assert {name: cells.count for name, cells in summary.intensity_classes.items()} == expected
    assert summary.phenotypes["GFAP+ NeuN+"].count == (truth["GFAP"] & truth["NeuN"]).sum()


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"compartment": "golgi"}, UsageError, "--compartment takes"),
        ({"expansion": 3}, UsageError, "no effect on the nucleus"),
        ({"compartment": "cell", "expansion": 0}, UsageError, "above 0"),
        ({"channel_thresholds": {"NeuN": float("nan")}}, UsageError, "CHANNEL=NUMBER"),
        ({"phenotypes": "NeuN+"}, UsageError, "Give --channel-thresholds"),
        ({"channel_thresholds": "Olig2=5"}, HistozooError, "no channel Olig2.*c-Fos"),
        ({"channel_thresholds": "NeuN=5,NeuN:cell=6"}, HistozooError, "twice"),
        ({"channel_thresholds": "NeuN=5", "phenotypes": "NeuN+ CD8+"}, HistozooError, "with a threshold are NeuN"),
        ({"compartment": "cell", "mpp": None}, HistozooError, "no pixel size"),
    ],
)
def test_invalid_scoring_options(tmp_path, options, error_type, message):
    save_multiplex_image(tmp_path / "a.tif")
    with pytest.raises(error_type, match=message):
        histozoo.detect(tmp_path / "a.tif", **OPTIONS | options)
