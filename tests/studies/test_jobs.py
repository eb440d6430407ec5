"""A study's jobs, its choice of what to compare, and studies of one image."""

import json
import re
import shlex
import shutil

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from helpers.files import read_table
from helpers.models import COLOURS, write_mean_colour_model
from helpers.slides import save_slide
from histozoo import Drawn, Study
from histozoo.cli.commands import cli
from histozoo.cli.demos.ihc import simulate_field
from histozoo.datasets.loaders.annotated_regions import find_annotations
from histozoo.slides.colour.stain_vectors import DEFAULT_STAIN_VECTORS


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_path", lambda _: tmp_path / "data")
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


def save_ihc_field(path, seed=0):
    """Save a field of 4 x 6 nuclei."""
    return save_slide(path, simulate_field(np.random.default_rng(seed), 0.5, False)[0][:128, :192], 0.5, "zlib")


def make_dab_bands(weak_width):
    """Return 256 x 256 px of tissue on a background, with DAB densities of 0.6 in 64 columns and 0.3 in the next."""
    densities = np.zeros((256, 256, 3))
    densities[..., 0] = 0.3
    densities[:, :64, 2] = 0.6
    densities[:, 64 : 64 + weak_width, 2] = 0.3
    optical_densities = np.pad(densities @ DEFAULT_STAIN_VECTORS, ((64, 64), (64, 64), (0, 0)))
    return (245 * 10**-optical_densities).astype(np.uint8)


def assert_command_reproduces_results(study, command_index=-1):
    expected_rows = read_table(study.results_directory / "summary.csv")
    shutil.rmtree(study.results_directory)
    cli.main(shlex.split(study.commands()[command_index])[1:], standalone_mode=False)
    assert read_table(study.results_directory / "summary.csv") == expected_rows


def read_preview_totals(study, image):
    return study.preview(image, (0, 0)).apply_thresholds(study.settings.thresholds).totals


@pytest.mark.slow
def test_ihc_preview_equals_result(directory):
    image = save_ihc_field(directory / "a.tif")
    study = Study(directory, "ihc")
    study.update_settings(diameter="8um", thresholds={"3+": 0.7})
    measure_names = {measure.name for measure in study.list_measures()}
    totals = read_preview_totals(study, image)
    study.run()
    values, is_current = study.format_results()[image]
    grade_names = ["Negative", "1+", "2+", "3+"]
    densities = [float(row["dab_od"]) for row in read_table(study.results_directory / "a/cells.csv")]
    expected_counts = list(map(str, np.histogram(densities, [-1, 0.25, 0.4, 0.7, 9])[0]))
    assert (
        [values[name] for name in grade_names] == [totals[name].split()[0] for name in grade_names] == expected_counts
    )
    assert (len(densities), is_current, values["Measure"]) == (24, True, totals["DAB-positive"])
    assert measure_names == {measure.name for measure in study.list_measures()}
    assert_command_reproduces_results(study)
    study.update_settings(thresholds={})
    assert not study.format_results()[image][1]


@pytest.mark.slow
def test_fluorescence_thresholds(directory):
    y, x = np.mgrid[:128, :128]
    nuclei = np.hypot(y % 32 - 16, x % 32 - 16) < 7
    channels = np.stack([nuclei * 3000, nuclei * np.where(x < 32, 2000, 300)])
    channels = channels + np.random.default_rng(0).integers(90, 110, channels.shape)
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "Fos"]}, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    image = directory / "a.ome.tif"
    tifffile.imwrite(image, channels.astype(np.uint16), metadata=metadata)
    study = Study(directory, "ihc")
    study.update_settings(diameter="7um")
    assert [(entry.name, entry.value) for entry in study.preview(image, (0, 0)).list_thresholds({})] == [
        ("DAPI", 0),
        ("Fos", 0),
    ]
    study.update_settings(thresholds={"Fos": 1000})
    assert read_preview_totals(study, image) == {"Fos-": "12 (75%)", "Fos+": "4 (25%)"}
    study.run()
    assert study.format_results()[image][0] == {"Measure": "25.0%", "Fos-": "12", "Fos+": "4"}

    study = Study(directory, "stain")
    study.update_settings(measured_stain="Fos", thresholds={"Fos": 1000})
    study.run()
    actual = float(read_preview_totals(study, image)["positive"].partition("%")[0])
    assert actual == pytest.approx(float(study.format_results()[image][0]["Measure"].rstrip("%")), abs=0.3)
    assert actual > 3


@pytest.mark.slow
def test_stain_comparison_uses_chosen_measure_and_column(directory, tmp_path):
    lines = ["File,Patient ID,Treatment,Diet,Slide"]
    for index, weak_width in enumerate((16, 20, 24, 64, 72, 80)):
        save_slide(directory / f"{index}.tif", make_dab_bands(weak_width), 1, "zlib")
        lines.append(f"{index}.tif,P{index},{'ab'[index % 2]},{'lean' if index < 3 else 'fat'},G{index}")
    (tmp_path / "sheet.csv").write_text("\n".join(lines))
    study = Study(directory, "stain")
    study.sheet.load(tmp_path / "sheet.csv")
    study.update_settings(group_column="Diet")
    preview = study.preview(study.images[3], (0, 0))
    for thresholds, expected_percent in (({}, 50), ({"dab": 0.45}, 25)):
        actual_percent = float(preview.apply_thresholds(thresholds).totals["positive"].partition("%")[0])
        assert actual_percent == pytest.approx(expected_percent, abs=2.5)
    study = Study(directory)
    assert read_table(study.sheet.path)[5] == {
        **{"slide": "./5.tif", "Patient ID": "P5", "Treatment": "b"},
        **{"Diet": "fat", "original Slide": "G5", "pixel size": ""},
    }
    study.run()
    (row,) = read_table(study.directory / "comparison/statistics.csv")
    assert (row["measure"], row["group_a"], row["group_b"]) == ("share_positive", "fat", "lean")
    assert float(row["difference"]) == pytest.approx(-52 / 256, abs=0.01)
    report_text = re.sub(r"<[^>]*>|by-animal\.csv", "", (study.directory / "comparison/report.html").read_text())
    assert (study.sheet.unit_noun, re.findall("(?i).{,30}animal.{,30}", report_text)) == ("patient", [])
    assert not study.is_run_behind
    study.update_settings(measure="mean_od")
    assert study.is_run_behind
    assert all(is_current for _, is_current in study.results().values())
    assert_command_reproduces_results(study, -2)


@pytest.mark.slow
def test_pretrained_detector_counts_inside_tissue_class(directory, tmp_path):
    image = save_ihc_field(directory / "a.tif")
    study = Study(directory)
    study.update_settings(diameter="8um")
    study.run()
    assert study.format_results()[image][0]["cell"] == "24"

    tissue_study = Study(directory, "tiles")
    with pytest.raises(histozoo.HistozooError, match="classifies cells"):
        tissue_study.import_model("unet.brca-m2c")
    tissue_study.import_model(write_mean_colour_model(tmp_path, size=32))
    bands = [Drawn(shapely.box(0, 0, 64, 128), "green"), Drawn(shapely.box(64, 0, 192, 128), "red")]
    tissue_study.set_annotations({image: bands})
    tissue_study.set_corrected([image], True)
    study = Study(directory, "cells")
    assert study.list_regions() == [("tiles", name) for name in COLOURS]
    study.update_settings(region_job="tiles", region="green")
    study.run()
    assert (study.format_results()[image][0]["cell"], study.is_run_behind) == ("8", False)
    assert study.read_region(image).equals(bands[0].geometry)
    assert (study.export(tmp_path) / "tissue/results/summary.csv").exists()
    assert_command_reproduces_results(study)
    tissue_study.set_annotations({image: bands[:1]})
    assert not study.format_results()[image][1]


def test_jobs_have_separate_classes_and_annotations(directory):
    image = save_ihc_field(directory / "a.tif")
    region = Drawn(shapely.box(0, 0, 120, 120), "tumour")
    histozoo.write_annotations(directory / "a.geojson", [Drawn(shapely.MultiPoint([(5, 5), (9, 9)]), "glia"), region])
    cell_study = Study(directory, "cells")
    cell_study.set_annotations({image: [*cell_study.get_annotations(image), Drawn(shapely.Point(50, 9), "neuron")]})
    (cell_study.home / ".score.json").write_text('{"metrics": {}}')
    tissue_study = Study(directory, "pixels")
    assert (tissue_study.classes, tissue_study.made("score")) == (["tumour"], {})
    scribble = Drawn(shapely.LineString([(130, 5), (180, 90)]), "stroma")
    tissue_study.set_annotations({image: [*tissue_study.get_annotations(image), scribble]})
    for option, expected_labels in (("cells", {"glia", "neuron", "tumour"}), ("pixels", {"stroma", "tumour"})):
        annotations = find_annotations(directory, [image], histozoo.DataOptions(**{option: True}), True).by_image[image]
        assert {annotation.label for annotation in annotations} == set(Study(directory, option).classes)
        assert set(Study(directory, option).classes) == expected_labels
    with pytest.raises(histozoo.HistozooError, match="no model"):
        Study(directory, "ihc").train()
    with pytest.raises(histozoo.HistozooError, match="Choose one of: cells, ihc"):
        Study(directory, "../elsewhere")


@pytest.mark.slow
def test_annotations_correct_only_chosen_images(directory, tmp_path):
    (directory / "more").mkdir()
    for name in ("a.tif", "more/a.tif"):
        save_slide(directory / name, np.full((128, 128, 3), COLOURS["red"], np.uint8), 0.5)
    study = Study(directory, "tiles")
    study.import_model(write_mean_colour_model(tmp_path))
    study.set_annotations({image: [Drawn(shapely.box(0, 0, 64, 64), "blue")] for image in study.images})
    # One animal in two groups is a paired design, which `infer` accepts only without the groups.
    study.sheet.edit(study.images, animal="rat", group="before")
    study.sheet.edit(study.images[1:], group="after")
    assert "group" not in read_table(study.sheet.prepare_for_inference(tmp_path / "sheet.csv"))[0]
    for corrected_images, expected in (([], ["0%", "0%"]), (study.images[:1], ["25%", "0%"])):
        study.set_corrected(corrected_images, True)
        study.update_results()
        assert [values["blue"] for values, _ in study.format_results().values()] == expected


@pytest.mark.parametrize(
    ("stored_values", "expected_job", "is_corrected"),
    [({}, "cells", True), ({"cells": False, "keeps_corrections": False}, "tiles", False)],
)
def test_format_2_settings_migrate(directory, stored_values, expected_job, is_corrected):
    save_ihc_field(directory / "a.tif")
    home = directory / "histozoo-study"
    home.mkdir()
    (home / "study.json").write_text(json.dumps(stored_values | {"window": {"tab": 2}}))
    (home / "samples.csv").write_text("slide,animal,paired group,pixel size\n./a.tif,R1,left,0.25\n")
    study = Study(directory)
    settings = study.settings
    assert (settings.job, settings.corrected_images, settings.measure) == (
        expected_job,
        ["a.tif"][:is_corrected],
        "all",
    )
    assert (study.directory, study.window_state, study.sheet.groups) == (home, {"tab": 2}, {"left"})


def test_single_image_and_array_open_as_studies(directory):
    image = save_ihc_field(directory / "s1.tif")
    save_ihc_field(directory / "s10.tif")
    for name in ("s1", "s10"):
        histozoo.write_annotations(directory / f"{name}.geojson", [Drawn(shapely.Point(5, 5), name)])
    expected_paths = set(directory.iterdir())
    pixels = tifffile.imread(image)
    for source, expected_classes in ((image, ["s1", "new"]), (pixels, ["new"])):
        Study(source).add_class("new")
        study = Study(source)
        assert (len(study.images), study.classes) == (1, expected_classes)
        np.testing.assert_array_equal(tifffile.imread(study.images[0]), pixels)
    assert set(directory.iterdir()) == expected_paths
    with pytest.raises(histozoo.HistozooError, match="does not exist"):
        Study(directory / "missing.tif")
