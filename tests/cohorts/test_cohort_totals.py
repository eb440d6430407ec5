"""Counts, densities and totals per animal, with a cell model that an earlier version saved."""

import gzip
import json
import shutil
from collections import Counter
from pathlib import Path

import histozoo
import numpy as np
import pytest
import shapely
from helpers.commands import run_cli
from helpers.data import ROOT, get_data_path
from helpers.files import parse_probabilities, read_table
from helpers.slides import save_slide
from histozoo import Drawn, HistozooError
from matplotlib.figure import Figure
from PIL import Image

CLASS_NAMES = ("dying", "healthy")
SAMPLE_SHEET = "slide,animal,treatment\na.tif,R1,sham\nb.tif,R2,drug\n"


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(ROOT / "tests/data/format-1.tar.xz", directory)
    return directory


@pytest.fixture(scope="module")
def model(archive_directory):
    return histozoo.load(archive_directory / "cells.onnx")


@pytest.fixture(scope="module")
def pixels(archive_directory):
    """Three rows of simulated neurons, like those that the model was trained on."""
    return np.asarray(Image.open(archive_directory / "sections/a.tif"))[:, :480]


@pytest.fixture(autouse=True)
def _create_two_slides(pixels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("slides").mkdir()
    save_slide(Path("slides/a.tif"), pixels[:, :240], 0.5, "zlib")
    save_slide(Path("slides/b.tif"), pixels[:, 240:], 0.5, "zlib")
    Path("sheet.csv").write_text("slide,animal\na.tif,R1\nb.tif,R1\n")


def read_output_table(name):
    return read_table(Path("out", name))


def read_columns(name, *column_names):
    return [tuple(row[column_name] for column_name in column_names) for row in read_output_table(name)]


def darken_stain(pixels):
    """Return the same cells with a stain colour that is not in the training data."""
    return (240 * (pixels / 240) ** [3, 2, 1]).clip(0, 255).astype(np.uint8)


def write_regions(path, boxes):
    histozoo.write_annotations(path, [Drawn(shapely.box(*box), name) for name, box in boxes.items()])
    return path


def test_ood_cells_are_counted_and_flagged(model, pixels):
    save_slide(Path("slides/a.tif"), np.hstack([pixels[:, :240], darken_stain(pixels[:, 240:])]), 0.5, "zlib")
    roi = write_regions("roi.geojson", {"all": (0, 0, 480, 144)})
    (summary,) = histozoo.infer(model, "slides/a.tif", "out", roi=roi, samples="sheet.csv")
    rows = read_output_table("a/cells.csv")
    assert [row["class"] for row in rows] == [
        CLASS_NAMES[class_index] for class_index in parse_probabilities(rows).argmax(axis=1)
    ]
    counts = Counter(row["class"] for row in rows)
    ood_counts = Counter(row["class"] for row in rows if row["unfamiliar"] == "True")
    assert 5 < ood_counts.total() < counts.total() == summary.cells
    for row in [
        *read_output_table("summary.csv"),
        *read_output_table("regions.csv"),
        *read_output_table("animals.csv"),
    ]:
        assert (int(row["cells"]), int(row["unfamiliar_cells"])) == (counts.total(), ood_counts.total())
        assert float(row["unfamiliar_share"]) == ood_counts.total() / counts.total()
        for name in CLASS_NAMES:
            assert int(row[f"count_{name}"]) == counts[name]
            assert float(row[f"share_{name}"]) == counts[name] / counts.total()
            assert float(row[f"unfamiliar_share_{name}"]) == ood_counts[name] / counts[name]
    features = json.loads(gzip.decompress(Path("out/a/objects.geojson.gz").read_bytes()))["features"]
    assert Counter(feature["properties"]["classification"]["name"] for feature in features) == counts


def test_jpeg_copy_has_same_counts(model, pixels):
    Image.fromarray(pixels).save("exact.png")
    Image.fromarray(pixels).save("copy.jpg", quality=50)
    png_summary, jpeg_summary = histozoo.infer(model, ["exact.png", "copy.jpg"], "out", mpp=0.5)
    assert jpeg_summary.unfamiliar_cells > png_summary.unfamiliar_cells + 3
    assert jpeg_summary.cells == png_summary.cells == len(read_output_table("copy/cells.csv"))


@pytest.mark.slow
def test_evaluate_and_infer_count_ood_cells_equally(model, pixels):
    Path("marked").mkdir()
    slide = save_slide(Path("marked/s.tif"), darken_stain(pixels), 0.5, "zlib")
    (summary,) = histozoo.infer(model, slide, "out")
    predictions = histozoo.read_result("out/s")[1]
    annotations = [
        Drawn(shapely.MultiPoint(predictions.places[predictions.labels == n]), name)
        for n, name in enumerate(CLASS_NAMES)
    ]
    histozoo.write_annotations("marked/s.geojson", annotations)
    (metrics,) = histozoo.evaluate("marked", "scores", model=model.path, fully_marked=True).values()
    (image,) = metrics["counting"]["images"]
    assert image["automatic"] == image["manual"] == [summary.classes[name].count for name in CLASS_NAMES]
    assert image["unfamiliar"] == summary.unfamiliar_cells > summary.cells / 2


def test_mostly_ood_slide_flagged_in_every_output(model, pixels, monkeypatch):
    save_slide(Path("slides/b.tif"), darken_stain(pixels[:, 240:]), 0.5, "zlib")
    Path("sheet.csv").write_text(SAMPLE_SHEET)
    roi = write_regions("roi.geojson", {"all": (0, 0, 240, 144)})
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    histozoo.infer(model, "slides", "out", roi=roi, samples="sheet.csv")
    assert [histozoo.read_result(f"out/{name}")[0].mostly_unfamiliar for name in "ab"] == [False, True]
    assert ["unlike the training data" in row["message"] for row in read_output_table("summary.csv")] == [False, True]
    for name in ("summary.csv", "regions.csv"):
        assert read_columns(name, "mostly_unfamiliar") == [("False",), ("True",)]
    assert (
        read_columns("animals.csv", "mostly_unfamiliar", "slides_mostly_unfamiliar")
        == [("False", "0"), ("True", "1")] * 2
    )
    captions = Path("out/contact-sheet.html").read_text().split("<figure")[1:]
    assert ["unlike the training data" in caption for caption in captions] == [False, True]
    title_strips = [np.asarray(Image.open(f"out/{name}/overview.png"))[:72].astype(int) for name in "ab"]
    assert [(strip[..., 0] - strip[..., 1] > 100).any() for strip in title_strips] == [False, True]  # in red
    assert "unlike the training data" in figures[-1].get_supxlabel().replace("\n", " ")
    sham, drug = figures[-1].axes[0].collections
    assert [points.get_facecolor()[:, 3].sum() for points in (sham, drug)] == [1, 0]


@pytest.mark.slow
def test_external_image_counted_and_flagged_ood():
    model = get_data_path("released/cells.onnx")
    field = get_data_path("awkward/field.tif")
    (summary,) = histozoo.infer(model, field, "out", mpp=0.25)
    assert (sum(statistics.count for statistics in summary.classes.values()), summary.mostly_unfamiliar) == (30, True)
    (external_summary,) = histozoo.infer(
        model, field, "given", mpp=0.25, detections=get_data_path("awkward/class_mask.png")
    )
    assert external_summary.cells == 45


def test_format_1_result_excluded_until_rerun(model, archive_directory):
    shutil.copytree(archive_directory / "cell-result", "out")
    shutil.copytree(archive_directory / "sections", "sections")
    old_summary, predictions = histozoo.read_result("out/a")
    assert (old_summary.cells, len(predictions.labels), predictions.labels.min()) == (51, 52, 0)

    b, a = histozoo.infer(model, "sections/b.tif", "out", samples="sheet.csv")
    assert (a.status, "earlier histozoo" in a.message) == ("failed", True)
    assert "1 out-of-distribution cells uncounted" in read_output_table("summary.csv")[0]["message"]
    assert read_columns("animals.csv", "slides", "slides_left_out", "cells") == [("1", "1", str(b.cells))]

    a, b = histozoo.infer(model, "sections", "out", samples="sheet.csv")
    assert (a.cells, a.unfamiliar_cells) == (52, 1)
    assert read_columns("animals.csv", "slides", "slides_left_out", "cells") == [("2", "0", str(52 + b.cells))]


def test_region_name_spellings_are_merged(model):
    Path("roi").mkdir()
    spellings = ["N\u00e9crose", "n\u00e9crose ", "Ne\u0301crose"]
    write_regions("roi/a.geojson", {name: (80 * n, 0, 80 * n + 80, 144) for n, name in enumerate(spellings)})
    write_regions("roi/b.geojson", {"N\u00c9CROSE": (0, 0, 240, 144)})
    a, b = histozoo.infer(model, "slides", "out", roi="roi", samples="sheet.csv")
    assert [statistics.cells for statistics in a.regions.values()] == [a.cells]
    ((name,),) = set(read_columns("regions.csv", "region"))
    total = str(a.cells + b.cells)
    assert read_columns("animals.csv", "region", "slides", "cells") == [("", "2", total), (name, "2", total)]


@pytest.mark.slow
def test_missing_slide_reported_and_excluded(model):
    Path("sheet.csv").write_text("slide,animal\na.tif,R1\nb.tif,R1\nc.tif,R1\nd.tif,R2\n")
    process = run_cli("infer", model.path, "slides", "-o", "out", "--samples", "sheet.csv")
    assert process.returncode == 1
    assert [f"{name}.tif is listed" in process.stderr for name in "abcd"] == [False, False, True, True]
    assert read_columns("animals.csv", "animal", "slides", "slides_left_out") == [("R1", "2", "1"), ("R2", "0", "1")]
    assert read_columns("summary.csv", "status") == [("done",), ("done",), ("failed",), ("failed",)]


def test_missing_slide_excluded_from_patient_table(archive_directory):
    Path("sheet.csv").write_text("slide,patient\na.tif,P1\nb.tif,P1\nc.tif,P1\n")
    *_, missing_summary = histozoo.infer(archive_directory / "tiles.onnx", "slides", "out", samples="sheet.csv")
    assert (missing_summary.name, missing_summary.status) == ("c.tif", "failed")
    assert read_columns("patients.csv", "images", "images_left_out") == [("2", "1")]


def test_sample_sheet_sets_pixel_size(model, pixels):
    Path("slides/b.tif").unlink()
    Image.fromarray(pixels[:, :240]).resize((480, 288), Image.Resampling.LANCZOS).save("slides/b.png")
    Path("sheet.csv").write_text("slide;animal;mpp\na;R1;\nb;R1;0,25\n")
    a, b = histozoo.infer(model, "slides", "out", samples="sheet.csv")
    assert [(summary.mpp, summary.mpp_source) for summary in (a, b)] == [
        (0.5, "resolution tag"),
        (0.25, "sample sheet"),
    ]
    assert (b.cells, b.area_mm2) == (a.cells, pytest.approx(a.area_mm2))
    assert read_columns("animals.csv", "slides", "cells") == [("2", str(2 * a.cells))]


def test_region_density_uses_tissue_area(model, pixels):
    save_slide(Path("slides/a.tif"), np.hstack([pixels, np.full_like(pixels, 240)]), 0.5, "zlib")
    roi = write_regions("roi.geojson", {"half background": (0, 0, 960, 144), "background": (700, 0, 900, 144)})
    (summary,) = histozoo.infer(model, "slides/a.tif", "out", roi=roi, samples="sheet.csv")
    tissue_mm2 = 0.24 * 0.072
    for name in ("regions.csv", "animals.csv"):
        rows = {row["region"]: row for row in read_output_table(name)}
        half_row = rows["half background"]
        background_row = rows["background"]
        assert float(half_row["drawn_area_mm2"]) == pytest.approx(2 * tissue_mm2)
        assert float(half_row["area_mm2"]) == pytest.approx(tissue_mm2, rel=0.02)
        assert float(half_row["per_mm2_dying"]) == pytest.approx(summary.classes["dying"].count / tissue_mm2, rel=0.02)
        assert (float(background_row["area_mm2"]), background_row["per_mm2_dying"]) == (0, "")


@pytest.mark.slow
def test_region_with_background_has_slide_density():
    model = get_data_path("released/cells.onnx")
    slide = get_data_path("awkward/half_glass.jpg")
    (slide_summary,) = histozoo.infer(model, slide, "whole", mpp=0.25)
    (region_summary,) = histozoo.infer(
        model, slide, "drawn", mpp=0.25, roi=get_data_path("awkward/half_glass_roi.geojson")
    )
    assert region_summary.cells / region_summary.area_mm2 == pytest.approx(
        slide_summary.cells / slide_summary.area_mm2, rel=0.1
    )
    assert region_summary.area_mm2 / region_summary.drawn_area_mm2 == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("first_mask", "second_mask"), [("none", "auto"), ("auto", "none")])
def test_results_with_different_masks_not_pooled(model, first_mask, second_mask):
    histozoo.infer(model, "slides/a.tif", "out", mask=first_mask)
    b, a = histozoo.infer(model, "slides/b.tif", "out", mask=second_mask, samples="sheet.csv")
    assert (a.name, a.status, "other options" in a.message) == ("a", "failed", True)
    assert read_columns("animals.csv", "slides", "slides_left_out", "cells") == [("1", "1", str(b.cells))]


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_pooled_tables_removed_when_results_change(model, change):
    histozoo.infer(model, "slides", "out", samples="sheet.csv")
    histozoo.infer(model, "slides", "out")
    assert read_columns("animals.csv", "slides") == [("2",)]
    if change == "deleted":
        shutil.rmtree("out/b")
    options = {"mpp": 0.4, "overwrite": True} if change == "replaced" else {}
    histozoo.infer(model, "slides/a.tif", "out", **options)
    assert not Path("out/animals.csv").exists()


def simulate_locked_file(patch, name):
    """Make `out/name` impossible to replace or delete, as Windows does while another program has it open."""

    def deny_access(method, path_index):
        def wrapper(*paths, **options):
            if Path(paths[path_index]) == Path("out", name):
                raise PermissionError(13, "Access is denied", str(paths[path_index]))
            return method(*paths, **options)

        return wrapper

    patch.setattr(Path, "replace", deny_access(Path.replace, 1))
    patch.setattr(Path, "unlink", deny_access(Path.unlink, 0))


@pytest.mark.parametrize("name", ["summary.csv", "regions.csv", "animals.csv"])
def test_locked_table_does_not_stop_inference(model, monkeypatch, name):
    roi = write_regions("roi.geojson", {"left": (0, 0, 100, 144)})
    histozoo.infer(model, "slides/a.tif", "out", roi=roi, samples="sheet.csv")
    with monkeypatch.context() as patch:
        simulate_locked_file(patch, name)
        with pytest.raises(HistozooError, match=f"{name} could not be replaced"):
            histozoo.infer(model, "slides", "out", samples="sheet.csv", overwrite=True)
    summaries = [histozoo.read_result(f"out/{slide}")[0] for slide in "ab"]
    assert [(summary.status, summary.regions) for summary in summaries] == [("done", {})] * 2
    assert histozoo.infer(model, "slides", "out", samples="sheet.csv") == summaries
    assert read_columns("summary.csv", "status") == [("done",)] * 2
    assert read_columns("animals.csv", "region", "slides") == [("", "2")]


def test_empty_directory_rejected_before_loading_model():
    Path("empty").mkdir()
    with pytest.raises(HistozooError, match="empty") as error_info:
        histozoo.infer("absent.onnx", "empty", "out")
    assert "absent.onnx" not in str(error_info.value)
    assert not Path("out").exists()
