"""A study's files and jobs, without the user interface."""

import os
import shlex
from pathlib import Path

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
import zarr
from helpers.files import limit_file_size, read_table, swap_files
from helpers.models import COLOURS, write_mean_colour_model
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from histozoo import NOT_A_CELL, Drawn, Study
from histozoo.cells.contours import Cells
from histozoo.cli.commands import cli
from histozoo.datasets.loaders.annotated_regions import find_annotations
from histozoo.slides.discovery import find_images_below
from histozoo.studies import state


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_path", lambda _: tmp_path / "data")
    image_directory = tmp_path / "my images"
    image_directory.mkdir()
    for index, name in enumerate(("rat1_a", "rat1_b", "-x")):
        save_slide(image_directory / f"{name}.tif", load_ihc_image()[index * 64 :][:64, :64], 0.5)
    histozoo.write_annotations(
        image_directory / "rat1_a.geojson", [Drawn(shapely.MultiPoint([(5, 5), (30, 30)]), "old")]
    )
    return image_directory


def read_training_labels(directory):
    search_result = find_annotations(
        directory, find_images_below(directory), histozoo.DataOptions(cells=True), include_raster_files=True
    )
    labels = {
        image.stem: sorted(
            str(annotation.label) for annotation in annotations for _ in shapely.get_parts(annotation.geometry)
        )
        for image, annotations in search_result.by_image.items()
    }
    return labels, search_result.warnings


def read_user_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_edits_and_undo_reach_training_without_changing_user_files(image_directory):
    expected_files = read_user_files(image_directory)
    study = Study(image_directory)
    image = image_directory / "rat1_a.tif"
    study.set_annotations({image: [study.get_annotations(image)[0], Drawn(shapely.Point(9, 40), "new")]})
    assert (
        read_training_labels(image_directory)
        == read_training_labels(image_directory.parent)
        == ({"rat1_a": ["new", "old"]}, [])
    )
    study.set_annotations({image: []})
    assert read_training_labels(image_directory)[0] == {}
    assert study.annotations.undo() == study.annotations.undo() == [image]
    assert read_training_labels(image_directory)[0] == {"rat1_a": ["old", "old"]}
    study.annotations.redo()
    study.rename_class("old", "New")
    assert (Study(image_directory).count_annotations(), Study(image_directory).classes) == ({"new": 2}, ["new"])
    assert read_user_files(image_directory) == expected_files

    histozoo.write_annotations(study.home / "marks/rat1_a.tif.geojson", [Drawn(shapely.Point(1, 1), "QuPath's")])
    assert ([annotation.label for annotation in study.get_annotations(image)], study.classes[-1]) == (
        ["QuPath's"],
        "QuPath's",
    )
    os.utime(image_directory / "rat1_a.geojson", (2**31, 2**31))
    assert "rat1_a.geojson has changed" in read_training_labels(image_directory)[1][0]


def test_external_annotation_changes_survive_next_edit(image_directory):
    study = Study(image_directory)
    for name in ("rat1_a", "rat1_b"):
        histozoo.write_annotations(image_directory / f"{name}.geojson", [Drawn(shapely.Point(9, 9), "theirs")])
        image = image_directory / f"{name}.tif"
        study.set_annotations({image: [*study.get_annotations(image), Drawn(shapely.Point(40, 40), "ours")]})
    assert read_training_labels(image_directory) == ({name: ["ours", "theirs"] for name in ("rat1_a", "rat1_b")}, [])


def test_rename_class_and_orphaned_annotation_warning(image_directory, caplog):
    study = Study(image_directory)
    study.add_class("second")
    study.rename_class("old", "first")
    assert (study.classes, study.count_annotations()) == (["first", "second"], {"first": 2})
    study.rename_class("first", "SECOND")
    assert (study.classes, study.count_annotations()) == (["second"], {"second": 2})
    (image_directory / "rat1_a.tif").rename(image_directory / "rat2.tif")
    Study(image_directory)
    assert str(study.home / "marks/rat1_a.tif.geojson") in caplog.text


def test_label_images_kept_after_adding_class(image_directory):
    (image_directory / "rat1_a.geojson").unlink()
    (image_directory / "labels").mkdir()
    for name in ("rat1_a", "rat1_b"):
        tifffile.imwrite(
            image_directory / f"labels/{name}.tif",
            np.pad(np.uint8([[1, 0, 2]]).repeat(8, 0).repeat(8, 1), ((28, 28), (20, 20))),
        )
    study = Study(image_directory)
    study.set_annotations({image_directory / "-x.tif": [Drawn(shapely.Point(9, 9), "glia")]})
    assert read_training_labels(image_directory)[0] == {"-x": ["glia"], "rat1_a": ["cell"] * 2, "rat1_b": ["cell"] * 2}


def test_read_only_directory_relocates_study(image_directory, monkeypatch):
    Study(image_directory).set_annotations({image_directory / "-x.tif": [Drawn(shapely.Point(9, 9), "first")]})
    write_text = state.write_text

    def write_unless_read_only(path, text):  # permissions would not stop root
        if path.is_relative_to(image_directory):
            raise PermissionError
        write_text(path, text)

    monkeypatch.setattr(state, "write_text", write_unless_read_only)
    expected_files = {path: path.read_bytes() for path in image_directory.rglob("*") if path.is_file()}
    Study(image_directory).set_annotations({image_directory / "rat1_b.tif": [Drawn(shapely.Point(9, 9), "second")]})
    assert read_training_labels(image_directory)[0] == {"-x": ["first"], "rat1_a": ["old", "old"], "rat1_b": ["second"]}
    assert {path: path.read_bytes() for path in image_directory.rglob("*") if path.is_file()} == expected_files


def test_sample_sheet_special_names_and_invalid_input(image_directory, tmp_path):
    study = Study(image_directory)
    assert [row.animal for row in study.sheet.rows.values()] == ["-x", "rat1", "rat1"]
    sheet_path = tmp_path / "sheet.csv"
    sheet_path.write_text("Study 7\n\nFile;Mouse No.;Genotype;um/px\nRAT1_A;7;+/+;0,25\n-x.tif;=8;-/-;\nz;9;;")
    assert study.sheet.load(sheet_path) == ["z"]
    expected = [("=8", "-/-", None), ("7", "+/+", 0.25), ("rat1", "", None)]
    sheet_path.write_text("slide,animal\nrat1_a,1\nrat1_a,2\n")
    with pytest.raises(histozoo.HistozooError, match="line 3"):
        study.sheet.load(sheet_path)
    with pytest.raises(histozoo.HistozooError, match="outside"):
        study.sheet.edit(study.images, mpp=900)
    for opened_study in (study, Study(image_directory)):
        assert [tuple(vars(row).values()) for row in opened_study.sheet.rows.values()] == expected
    assert not any(value[:1] in tuple("=+-@") for row in read_table(study.sheet.path) for value in row.values())


def test_preview_clicks_edit_only_target_cell():
    discs = Cells.from_geometries(shapely.buffer(shapely.points([(20, 20), (50, 20), (80, 20)]), 8))
    scores = np.float32([[0.9, 0.1], [0.45, 0.55], [0.2, 0.8]])
    initial_predictions = histozoo.Findings(["a", "b"], discs.centres, scores, np.zeros(3, bool), None, [], discs)
    preview = histozoo.Preview(initial_predictions, shapely.box(0, 0, 100, 60), 16)
    class_names = ["b", "a"]

    def get_displayed_labels(annotations):
        predictions = preview.apply_corrections(annotations, class_names)[0]
        return {
            tuple(xy): class_names[label]
            for xy, label in zip(predictions.places.tolist(), predictions.labels, strict=True)
        }

    assert preview.rank_by_uncertainty([], class_names)[:, 0].tolist() == [50, 80, 20]
    annotations = preview.annotate_at(preview.annotate_at([], (55, 22), "b"), (47, 17), "a")
    annotations = preview.remove_cell_at(preview.annotate_at(annotations, (20, 31), "b"), (84, 20))
    assert get_displayed_labels(annotations) == {(20, 20): "a", (50, 20): "a", (20, 31): "b"}
    assert [annotation.label for annotation in annotations] == ["a", "b", NOT_A_CELL]
    confirmed_annotations = preview.confirm_region(annotations, shapely.box(0, 0, 500, 500), class_names)
    assert get_displayed_labels(confirmed_annotations) == get_displayed_labels(annotations)
    assert confirmed_annotations[-1].geometry.equals(preview.area)
    assert get_displayed_labels(
        preview.remove_cell_at(preview.remove_cell_at(annotations, (84, 20)), (21, 33))
    ).keys() == {
        (20, 20),
        (50, 20),
        (80, 20),
    }


@pytest.mark.slow
def test_tissue_study_incremental_run_and_command_replay(tmp_path):
    image_directory = tmp_path / "it's $HOME"
    image_directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(3):
        pixels = np.uint8([[COLOURS["red"]] * 5 + [COLOURS["blue"]] * 3]).repeat(256, 0).repeat(32, 1)
        save_slide(
            image_directory / f"{index}.tif",
            (pixels + rng.normal(0, 9, pixels.shape)).clip(0, 255).astype(np.uint8),
            0.5,
        )
    regions = [Drawn(shapely.box(0, 0, 128, 128), "red"), Drawn(shapely.box(160, 0, 256, 256), "blue")]
    histozoo.write_annotations(image_directory / "0.geojson", regions)
    study = Study(image_directory)
    image = image_directory / "1.tif"
    assert study.job.name == "tiles"
    study.settings.method = "sml+lda"
    study.settings.patch_size = 32
    study.settings.learns_at_once = False
    study.train()
    study.set_corrected([image], True)
    study.run()
    preview = study.preview(image, (0, 0))
    study.set_annotations({image: preview.annotate_at([], (40, 250), "blue")})
    assert [is_current for _, is_current in study.results().values()] == [True, False, True]
    with pytest.raises(histozoo.HistozooError, match="out of date"):
        study.export(tmp_path)
    unchanged_time = (study.home / "results/0/summary.json").stat().st_mtime_ns
    study.run()
    assert (study.home / "results/0/summary.json").stat().st_mtime_ns == unchanged_time
    predictions = histozoo.read_result(study.home / "results/1")[1]
    np.testing.assert_array_equal(
        preview.apply_corrections(study.get_annotations(image), predictions.class_names)[0].labels, predictions.labels
    )
    exported_rows = read_table(study.export(tmp_path) / "results/summary.csv")
    assert [row["tiles_reclassified"] for row in exported_rows] == ["0", "1", "0"]
    Path(study.home, "results/summary.csv").unlink()
    cli.main(shlex.split(study.commands()[-1])[1:], standalone_mode=False)
    assert read_table(study.home / "results/summary.csv") == exported_rows

    study.save()
    (image_directory / "2.tif").unlink()
    study = Study(image_directory.rename(tmp_path / "moved"))
    os.utime(study.images[1], (4e9, 4e9))
    roi_path = tmp_path / "layers.geojson"
    histozoo.write_annotations(roi_path, regions)
    study.settings.roi = str(roi_path)
    study.run()
    rows = read_table(study.export(tmp_path) / "results/summary.csv")
    assert [(row["name"], row["status"]) for row in rows] == [("0", "done"), ("1", "done")]
    study.images[0].touch()
    assert study.is_run_behind


@pytest.mark.slow
def test_pixel_preview_equals_result_and_command_replay(tmp_path):
    rng = np.random.default_rng(0)
    red_widths = [96, 192]
    for index, red_width in enumerate(red_widths):
        pixels = np.where(np.arange(256)[:, None] < red_width, COLOURS["red"], COLOURS["blue"])
        pixels = pixels + rng.normal(0, 9, (192, 256, 3))
        save_slide(tmp_path / f"{index}.tif", pixels.clip(0, 255).astype(np.uint8), 1)
    red_scribble = Drawn(shapely.LineString([(10, 10), (88, 60), (10, 120), (88, 180)]), "red")
    histozoo.write_annotations(tmp_path / "0.geojson", [red_scribble])
    study = Study(tmp_path)
    annotated_image, other_image = study.images
    assert (study.job.name, study.method) == ("pixels", "filters")
    assert not study.preview(other_image, (0, 0)).predictions.label_image  # one class cannot be fitted

    # The second fit uses the cached feature maps of the first. No model has been trained yet.
    annotations = [red_scribble]
    for vertices in ([(245, 10), (104, 60), (245, 120)], [(245, 130), (104, 180)]):
        annotations.append(Drawn(shapely.LineString(vertices), "blue"))
        study.set_annotations({annotated_image: annotations})
        preview = study.preview(other_image, (0, 0))
    assert (study.has_model, preview.error_message, study.classes) == (False, "", ["red", "blue"])
    predictions = preview.apply_corrections([], study.classes)[0]
    centres = np.arange(192) + 0.5, np.arange(256) + 0.5
    displayed_labels = predictions.label_image.sample_grid(*centres)
    assert (displayed_labels == np.where(centres[1] < red_widths[1], 1, 2)).mean() > 0.97
    assert float(preview.format_class_totals(predictions)[0].rstrip("%")) == pytest.approx(75, abs=3)
    assert preview.remove_cell_at(annotations, (10, 13), radius=4) == annotations[1:]

    study.run()
    result_labels = np.asarray(histozoo.read_result(study.home / "results/1")[1].label_image.levels[0])
    np.testing.assert_array_equal(preview.predictions.label_image.levels[0][:], result_labels)
    study.settings.learns_at_once = False  # the preview now runs the model file
    np.testing.assert_array_equal(
        study.preview(other_image, (0, 0)).predictions.label_image.levels[0][:], result_labels
    )
    model_content = study.model.read_bytes()
    study.model.unlink()
    cli.main(shlex.split(study.commands()[0])[1:], standalone_mode=False)
    assert study.model.read_bytes() == model_content
    assert not study.is_run_behind
    assert not Study(tmp_path, "tiles").has_model


def test_stored_tissue_study_keeps_tiles(image_directory):
    (Study(image_directory).home / "study.json").write_text('{"cells": false}')
    assert Study(image_directory).job.name == "tiles"


def test_first_training_without_detector_to_reuse(image_directory, monkeypatch):
    calls = []

    def record_options(*_, **options):
        calls.append(options)
        raise RuntimeError("stop before fitting")

    monkeypatch.setattr("histozoo.training.train.train", record_options)
    study = Study(image_directory)
    for teach in (False, True):
        with pytest.raises(RuntimeError, match="stop before fitting"):
            study.train(teach=teach)
    assert calls[0]["cells"]
    assert "detector" not in calls[0]
    assert calls[0] == calls[1]


def test_view_without_napari_plugin(tmp_path, monkeypatch):
    monkeypatch.setattr("histozoo.cli.view.entry_points", lambda **_: [])
    with pytest.raises(histozoo.HistozooError, match="plugin is not installed"):
        histozoo.view(tmp_path)


def test_swapped_images_are_stale_and_rerun(tmp_path, monkeypatch):
    directory = tmp_path / "images"
    directory.mkdir()
    for name, colour in COLOURS.items():
        # Uncompressed and with one modification time, so that only the content differs.
        tifffile.imwrite(directory / f"{name}.tif", np.full((128, 128, 3), colour, np.uint8))
        os.utime(directory / f"{name}.tif", (1e9, 1e9))
    study = Study(directory, "tiles")
    study.sheet.edit(study.images, mpp=0.5)
    write_mean_colour_model(tmp_path).rename(study.model)
    study.run()
    unchanged_time = (study.home / "results/green/summary.json").stat().st_mtime_ns
    with monkeypatch.context() as patch:
        patch.setattr("histozoo.slides.opening.open_file", pytest.fail)  # the panel's queries open no image
        assert not study.is_run_behind
        swap_files(directory / "red.tif", directory / "blue.tif")
        actual = {image.stem: is_current for image, (_, is_current) in study.results().items()}
    assert actual == {"blue": False, "green": True, "red": False}
    with pytest.raises(histozoo.HistozooError, match="out of date"):
        study.export(tmp_path)

    class CancelAtInference(histozoo.Monitor):
        def display(self, name, total, unit):
            if name == "Slides":
                self.cancel()
            return super().display(name, total, unit)

    with pytest.raises(histozoo.Cancelled):
        study.run(CancelAtInference())
    assert study.is_run_behind
    (directory / "green.tif").touch()
    study.run()
    with limit_file_size(1000), pytest.raises(histozoo.HistozooError, match="disk is full"):
        study.export(tmp_path)
    assert not list(tmp_path.glob("images results*"))
    export_directory = study.export(tmp_path)
    assert zarr.open_group(export_directory / "results/red/probabilities.ome.zarr", mode="r")["0"].size
    rows = read_table(export_directory / "results/summary.csv")
    assert [(row["name"], row["status"], float(row["share_red"])) for row in rows] == [
        ("blue", "done", 1),
        ("green", "done", 0),
        ("red", "done", 0),
    ]
    assert (study.home / "results/green/summary.json").stat().st_mtime_ns == unchanged_time
