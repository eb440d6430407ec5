"""`sample-frames`, `validate` and `compare --validation`, from images to corrected comparisons."""

import json
import shutil
from collections import Counter
from pathlib import Path

import histozoo
import numpy as np
import pytest
import roifile
import shapely
from click.testing import CliRunner
from helpers.files import read_table
from helpers.frames import fill_in_table, find_cells, write_sections
from helpers.models import COLOURS, write_mean_colour_model, write_pixel_model
from helpers.slides import save_slide
from histozoo import Drawn, HistozooError
from histozoo.cli.commands import cli
from histozoo.slides.discovery import find_images
from PIL import Image
from scipy import stats


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    cells = write_sections(directory)
    images = sorted(directory.glob("*.tif"))
    histozoo.detect(images, directory / "results", diameter="12um", samples=directory / "sheet.csv")
    histozoo.sample_frames(directory / "results", directory / "frames", count=30)
    return directory, cells


@pytest.fixture
def frames(study, tmp_path):
    return Path(shutil.copytree(study[0] / "frames", tmp_path / "frames"))


@pytest.fixture
def counted_frames(study, frames):
    fill_in_table(frames, lambda row: {"manual_cell": len(find_cells(row, study[1]))})
    return frames


def get_row(validation, measure, group="all"):
    return next(row for row in validation.rows if (row.measure, row.group) == (measure, group))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def get_margin(frames, row):
    return (Image.open(frames / f"{row['frame']}.png").width - int(row["width"])) // 2


def test_frames_are_stratified_shuffled_and_reproducible(study, tmp_path):
    directory, _ = study
    rows = read_table(directory / "frames/frames.csv")
    assert list(rows[0]) == ["frame", "slide", "x", "y", "width", "height", "manual_cell", "skipped"]
    slides = [Path(row["slide"]).stem for row in rows]
    assert set(Counter(slides).values()) == {5}
    assert slides != sorted(slides)
    assert [row["frame"] for row in rows] == [f"frame-{number:03d}" for number in range(1, 31)]
    for seed in (0, 1):
        histozoo.sample_frames(directory / "results", tmp_path / str(seed), count=30, seed=seed)
        assert (read_table(tmp_path / f"{seed}/frames.csv") == rows) == (seed == 0)


def test_frame_image_shows_slide_and_lines(study):
    frames = study[0] / "frames"
    row = next(row for row in read_table(frames / "frames.csv") if int(row["x"]) and int(row["y"]) < 200)
    x, y, width, height = (int(row[name]) for name in ("x", "y", "width", "height"))
    margin = get_margin(frames, row)
    image = np.asarray(Image.open(frames / f"{row['frame']}.png"))
    with histozoo.open_slide(row["slide"]) as slide:
        expected = slide.levels[0].read(y, x, height, width)
    assert np.array_equal(image[margin + 1 : margin + height, margin + 1 : margin + width], expected[1:, 1:])
    assert (image[: margin + height, margin] == (230, 0, 40)).all()
    assert (image[margin + height, margin : margin + width] == (230, 0, 40)).all()
    assert 0.3 < (image[margin, margin : margin + width] == (0, 200, 60)).all(axis=1).mean() < 0.8


def test_validation_corrects_missed_cells(study, counted_frames, tmp_path):
    result = CliRunner().invoke(cli, ["validate", str(counted_frames), "-o", str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    rows = read_table(tmp_path / "out/validation.csv")
    assert list(rows[0])[:6] == ["measure", "group", "automatic", "corrected", "ci_low", "ci_high"]
    counts = {row["group"]: row for row in rows if row["measure"] == "count_cell"}
    sizes = [len(cells) for cells in study[1].values()]
    for group, expected in {"all": sum(sizes), "sham": sum(sizes[:3]), "treated": sum(sizes[3:])}.items():
        assert float(counts[group]["ci_low"]) <= expected <= float(counts[group]["ci_high"])
    assert float(counts["treated"]["automatic"]) < float(counts["treated"]["ci_low"])
    assert float(counts["all"]["automatic"]) == sum(
        int(row["cells"]) for row in read_table(study[0] / "results/summary.csv")
    )
    assert float(counts["all"]["p_bias_differs"]) < 0.05
    report = (tmp_path / "out/report.html").read_text()
    assert "Bland-Altman plot of" in report
    assert "detections were hidden" in report


def test_census_gives_manual_totals(study, tmp_path):
    histozoo.sample_frames(study[0] / "results", tmp_path, count=100, frame_size="80um")
    rows = fill_in_table(tmp_path, lambda row: {"manual_cell": len(find_cells(row, study[1]))})
    assert len(rows) == 6 * 2 * 3
    row = get_row(histozoo.validate(tmp_path, tmp_path), "count_cell")
    assert [row.corrected, row.ci_low, row.ci_high] == pytest.approx([sum(map(len, study[1].values()))] * 3)


def test_compare_shows_corrected_beside_automatic(study, counted_frames, tmp_path):
    directory, _ = study
    histozoo.validate(counted_frames, tmp_path / "validation")
    options = {"samples": directory / "sheet.csv", "by": "treatment", "measures": "count_cell,dab_h_score"}
    plain = histozoo.compare(directory / "results", tmp_path / "plain", **options)
    assert "were not validated" in plain.methods
    comparison = histozoo.compare(
        directory / "results", tmp_path / "out", validation=tmp_path / "validation", **options
    )
    assert "30 unbiased counting frames" in comparison.methods
    assert "not validated" not in comparison.methods
    table = comparison.to_frame()
    assert table[plain.to_frame().columns].equals(plain.to_frame())
    counts, scores = (row for _, row in table.iterrows())
    assert counts["ci_high"] < 60
    assert counts["corrected_ci_low"] < 60 < counts["corrected_ci_high"]
    values = [float(row["corrected_count_cell"]) for row in read_table(tmp_path / "out/by-animal.csv")]
    assert counts["corrected_p"] == pytest.approx(stats.ttest_ind(values[3:], values[:3], equal_var=False).pvalue)
    assert np.isnan(scores["corrected_p"])
    assert any("dab_h_score, which are not corrected" in text for text in comparison.cautions)
    assert "(corrected)" in comparison.sentences[0]
    assert "corrected" in (tmp_path / "out/figures/count_cell.svg").read_text()


@pytest.mark.parametrize("marks_margin", [False, True])
def test_point_files_match_typed_counts(study, counted_frames, tmp_path, marks_margin):
    expected = get_row(histozoo.validate(counted_frames, tmp_path / "typed"), "count_cell")
    for index, row in enumerate(fill_in_table(counted_frames, lambda _: {"manual_cell": ""})):
        margin = get_margin(counted_frames, row)
        extent = margin * marks_margin
        marked_area = {name: int(row[name]) - extent for name in "xy"} | {
            name: int(row[name]) + 2 * extent for name in ("width", "height")
        }
        points = find_cells(row | marked_area, study[1]) + margin - extent
        path = counted_frames / row["frame"]
        if index % 3 == 0:
            histozoo.write_annotations(f"{path}.geojson", [Drawn(shapely.MultiPoint(points), None)])
        elif index % 3 == 1:  # QuPath's table of points
            Path(f"{path}.png-points.tsv").write_text("x\ty\tclass\n" + "".join(f"{x}\t{y}\tCell\n" for x, y in points))
        else:
            roi = roifile.ImagejRoi.frompoints(points.astype(np.float32) - 0.5)
            roi.roitype = roifile.ROI_TYPE.POINT
            roi.tofile(f"{path}.roi")
    validation = histozoo.validate(counted_frames, tmp_path / "points")
    assert get_row(validation, "count_cell").corrected == pytest.approx(expected.corrected, rel=0.01)
    assert get_row(validation, "count_cell", "sham").recall > 0.9
    assert 0.3 < get_row(validation, "count_cell", "treated").recall < 0.7
    assert get_row(validation, "count_cell").precision > 0.9
    assert any("lie outside their frame" in text for text in validation.cautions) == marks_margin


def test_line_rule_is_matched_by_automatic_counts(study, frames, tmp_path):
    """A counter who follows the lines exactly, and agrees with the detector, has no error in any frame."""
    corners = {}
    for name in study[1]:
        _, findings = histozoo.read_result(study[0] / "results" / name, outlines=True)
        corners[name] = shapely.bounds(findings.outlines.polygons())[:, [0, 3]].clip(0, [479.5, 383.5])
    fill_in_table(frames, lambda row: {"manual_cell": len(find_cells(row, corners))})
    assert get_row(histozoo.validate(frames, tmp_path / "out"), "count_cell").icc > 0.95


def test_skipped_frames_are_reported(counted_frames, tmp_path):
    changes = {"frame-001": {"skipped": "<b>fold</b>"}, "frame-002": {"manual_cell": ""}}
    fill_in_table(counted_frames, lambda row: changes.get(row["frame"], {}))
    validation = histozoo.validate(counted_frames, tmp_path / "out")
    assert (validation.rows[0].frames, validation.rows[0].frames_skipped) == (28, 2)
    assert "frame-001 (&lt;b&gt;fold&lt;/b&gt;); frame-002 (not counted)" in validation.report.read_text()


def test_table_as_excel_saves_it(counted_frames, tmp_path):
    expected = histozoo.validate(counted_frames, tmp_path / "out").rows
    header, *lines = (counted_frames / "frames.csv").read_text().replace(",", ";").splitlines()
    text = "\r\n".join(["My counts;;", "", header.upper(), *reversed(lines), ";;;;;;;", "Total;;9;9;9;9;9;"])
    (counted_frames / "frames.csv").write_text(text, encoding="utf-8-sig")
    assert histozoo.validate(counted_frames, tmp_path / "out").rows == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"manual_cell": "-3"}, "line 4: manual_cell of frame-003 is '-3', which is not a count"),
        ({"manual_cell": "2.5"}, "not a count"),
        ({"manual_cell": "many"}, "not a count"),
        ({"x": "7"}, "the x of frame-003 is '7', but it was sampled as"),
        ({"frame": "frame-002"}, "repeats frame-002"),
        ({"frame": "extra"}, "not one of the sampled frames"),
        (dict.fromkeys(["frame", "slide", "x", "y", "width", "height", "manual_cell"], ""), "no row for these frames"),
    ],
)
def test_malformed_table_is_refused(counted_frames, tmp_path, change, message):
    fill_in_table(counted_frames, lambda row: change if row["frame"] == "frame-003" else {})
    with pytest.raises(HistozooError, match=message):
        histozoo.validate(counted_frames, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_too_few_frames_are_refused(frames, tmp_path):
    fill_in_table(frames, lambda row: {"manual_cell": 5} if row["frame"] < "frame-005" else {})
    with pytest.raises(HistozooError, match="Too few frames are counted"):
        histozoo.validate(frames, tmp_path / "out")


def test_conflicting_counts_are_refused(counted_frames, tmp_path):
    histozoo.write_annotations(counted_frames / "frame-001.geojson", [])
    with pytest.raises(HistozooError, match="Remove the one that is wrong"):
        histozoo.validate(counted_frames, tmp_path / "out")


def test_changed_result_is_refused(study, counted_frames, tmp_path):
    results = shutil.copytree(study[0] / "results", tmp_path / "moved")
    histozoo.validate(counted_frames, tmp_path / "out", results=results)
    histozoo.detect(study[0] / "section1.tif", results, diameter="12um", overwrite=True)
    histozoo.validate(counted_frames, tmp_path / "out", results=results)
    with (results / "section1/cells.csv").open("a") as file:
        file.write("5,5,5,5,cell,1\n")
    with pytest.raises(HistozooError, match=r"section1 .* has changed"):
        histozoo.validate(counted_frames, tmp_path / "out", results=results)
    with pytest.raises(HistozooError, match=r"section1 .* has changed"):
        histozoo.compare(
            results, tmp_path / "c", samples=study[0] / "sheet.csv", by="treatment", validation=tmp_path / "out"
        )


def test_adding_frames_preserves_counts(study, counted_frames):
    files = read_files(counted_frames)
    with pytest.raises(HistozooError, match="never replaced"):
        histozoo.sample_frames(study[0] / "results", counted_frames)
    assert read_files(counted_frames) == files
    earlier_rows = fill_in_table(counted_frames, lambda row: {"comment": "mine"})
    histozoo.sample_frames(study[0] / "results", counted_frames, count=42)
    rows = read_table(counted_frames / "frames.csv")
    assert rows[:30] == earlier_rows
    assert len({(row["slide"], row["x"], row["y"]) for row in rows}) == 42
    assert set(Counter(row["slide"] for row in rows).values()) == {7}
    (counted_frames / "sampling.json").unlink()
    with pytest.raises(HistozooError, match="not written by histozoo"):
        histozoo.sample_frames(study[0] / "results", counted_frames)


def test_counter_preserves_earlier_points(frames):
    counter = histozoo.FrameCounter(frames)
    for points in ([[50, 50]], [[50, 50]], [[60, 60], [70, 70]]):
        counter.save_points(0, {"cell": points})
    counter.skip_frame(1, "fold")
    assert counter.list_statuses()[:3] == ["counted", "skipped", "open"]
    assert counter.read_points(0)["cell"].tolist() == [[60, 60], [70, 70]]
    (earlier_path,) = (frames / "earlier-counts").iterdir()
    assert [point.geometry for point in histozoo.stream_annotations(earlier_path)] == [shapely.Point(50, 50)]
    fill_in_table(frames, lambda row: {"manual_cell": 3} if row["frame"] == "frame-003" else {})
    with pytest.raises(HistozooError, match=r"filled in in frames\.csv"):
        counter.save_points(2, {})


def test_region_and_phenotype(study, tmp_path):
    region = shapely.Polygon([(0, 0), (480, 0), (0, 384)])
    regions = [Drawn(region, "cortex"), Drawn(shapely.box(400, 300, 480, 384), "other layer")]
    (summary,) = histozoo.detect(study[0] / "section0.tif", tmp_path / "results", diameter="12um", roi=regions)
    histozoo.sample_frames(tmp_path / "results", tmp_path, region="Cortex", phenotype="dab+", frame_size="96px")
    counter = histozoo.FrameCounter(tmp_path)
    for index, row in enumerate(read_table(tmp_path / "frames.csv")):
        x, y, width, height = (int(row[name]) for name in ("x", "y", "width", "height"))
        assert shapely.box(x, y, x + width, y + height).distance(region) < 15
        points = find_cells(row, study[1]) + get_margin(tmp_path, row)
        is_left = points[:, 0] - get_margin(tmp_path, row) + x < 100
        counter.save_points(index, {"DAB+": points[is_left], "other": points[~is_left]})
    validation = histozoo.validate(tmp_path, tmp_path / "out")
    cells = study[1]["section0"][shapely.contains_xy(region, *study[1]["section0"].T)]
    assert get_row(validation, "count_cell").corrected == pytest.approx(len(cells))
    share = get_row(validation, "dab_positive_share")
    assert share.automatic == pytest.approx(summary.regions["cortex"].dab_positive_share)
    assert share.corrected == pytest.approx((cells[:, 0] < 100).mean())


def draw_stripes(path, seed=0):
    """Write a slide that is red in the left 40% and blue elsewhere."""
    pixels = np.where(np.arange(1280)[:, None] < 512, COLOURS["red"], COLOURS["blue"])
    noise = np.random.default_rng(seed).integers(-25, 26, (20, 20, 3)).repeat(64, axis=0).repeat(64, axis=1)
    return save_slide(path, (pixels + noise).astype(np.uint8), 0.5, "zlib")


@pytest.mark.parametrize("unit", ["tile", "pixel"])
def test_point_counting_corrects_area_fraction(tmp_path, unit):
    model = write_mean_colour_model(tmp_path) if unit == "tile" else write_pixel_model(tmp_path / "model.onnx")
    histozoo.infer(model, draw_stripes(tmp_path / "slide.tif"), tmp_path / "results", mask="none")
    sample = histozoo.sample_frames(tmp_path / "results", tmp_path / "frames", count=30)
    assert sample.is_point_counting
    frames = json.loads((tmp_path / "frames/sampling.json").read_text())["frames"]
    points = {frame["name"]: np.array(frame["detections"])[:, 0] for frame in frames}

    def count_points(row):
        """For the counter, red extends to 55% of the width."""
        red_count = (points[row["frame"]] < 704).sum()
        return {"manual_red": red_count, "manual_green": 0, "manual_blue": int(row["points"]) - red_count}

    fill_in_table(tmp_path / "frames", count_points)
    validation = histozoo.validate(tmp_path / "frames", tmp_path / "out")
    for name, total in {"share_red": 1, "area_mm2_red": 0.64**2}.items():
        row = get_row(validation, name)
        assert row.automatic == pytest.approx(0.4 * total, rel=0.01)
        assert row.automatic < row.ci_low < 0.55 * total < row.ci_high
    fill_in_table(tmp_path / "frames", lambda _: {"manual_green": 1})
    with pytest.raises(HistozooError, match="has only 25 crosses"):
        histozoo.validate(tmp_path / "frames", tmp_path / "out")


def test_training_areas_are_never_sampled(tmp_path):
    (tmp_path / "data").mkdir()
    slide = draw_stripes(tmp_path / "data/slide.tif")
    boxes = {"red": shapely.box(0, 0, 384, 384), "blue": shapely.box(768, 768, 1152, 1152)}
    histozoo.write_annotations(slide.with_suffix(".geojson"), [Drawn(box, name) for name, box in boxes.items()])
    histozoo.train(tmp_path / "data", tmp_path / "model.onnx", method="haralick+lda", patch_size=64, folds=0)
    with histozoo.open_slide(slide) as opened_slide:
        copy = save_slide(tmp_path / "copy.tif", opened_slide.levels[0].read(0, 0, 1280, 1280)[::-1], 0.5, "zlib")
    histozoo.infer(tmp_path / "model.onnx", [slide, copy], tmp_path / "results", mask="none")
    histozoo.sample_frames(tmp_path / "results", tmp_path / "frames", count=500, frame_size="128px")
    rows = read_table(tmp_path / "frames/frames.csv")
    assert {Path(row["slide"]).name for row in rows} == {"slide.tif"}
    assert len(rows) == 100 - 2 * 9
    centres = shapely.points([(int(row["x"]) + 64, int(row["y"]) + 64) for row in rows])
    assert not shapely.union_all(list(boxes.values())).contains(centres).any()


def test_frames_in_class_of_tissue_result(study, tmp_path):
    """The model finds no green, so that region is empty."""
    slide = study[0] / "section0.tif"
    histozoo.infer(write_mean_colour_model(tmp_path), slide, tmp_path / "tissue", mask="none")
    histozoo.detect(slide, tmp_path / "cells", diameter="12um", roi=tmp_path / "tissue")
    assert len(histozoo.sample_frames(tmp_path / "cells", tmp_path / "red", region="red", count=6).images) == 6
    with pytest.raises(HistozooError, match="No frame is left to sample"):
        histozoo.sample_frames(tmp_path / "cells", tmp_path / "green", region="green")


def test_frame_images_are_not_inputs(study):
    assert find_images([study[0]]) == sorted(study[0].glob("*.tif"))


def test_user_mask_limits_counted_cells(study, tmp_path):
    mask = np.broadcast_to(np.arange(480) < 200, (384, 480))
    histozoo.detect(study[0] / "section0.tif", tmp_path / "results", diameter="12um", mask=mask)
    histozoo.sample_frames(tmp_path / "results", tmp_path, frame_size="128px")
    counter = histozoo.FrameCounter(tmp_path)
    for index, row in enumerate(read_table(tmp_path / "frames.csv")):
        counter.save_points(index, {"cell": find_cells(row, study[1]) + get_margin(tmp_path, row)})
    row = get_row(histozoo.validate(tmp_path, tmp_path / "out"), "count_cell")
    assert row.corrected == pytest.approx((study[1]["section0"][:, 0] < 200).sum())
