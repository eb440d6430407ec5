"""`compare`, on synthetic results with known answers and on real results."""

import html
import re
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import histozoo
import numpy as np
import pytest
import shapely
from helpers.data import ROOT
from helpers.files import limit_file_size, read_table
from helpers.models import COLOURS, write_mean_colour_model
from helpers.slides import save_slide
from histozoo import Drawn, HistozooError, SlideSummary
from histozoo.cli.commands import cli as commands
from histozoo.cohorts.analysis import plan_analysis
from histozoo.cohorts.design import read_design
from histozoo.cohorts.warnings import collect_warnings
from histozoo.options.commands import CompareOptions
from histozoo.results.directories import read_all_summaries
from histozoo.results.statistics import CellAccumulator
from histozoo.results.summary import ModelMetadata, ResultKey
from histozoo.slides.discovery import find_images
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.utils.files import write_table
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats
from statsmodels.stats.multitest import multipletests

MODEL_METADATA = ModelMetadata(
    method="gd-glcm",
    mpp=0.5,
    detector={"name": "unet", "diameter": "12um"},
    scores=histozoo.Scores(protocol="5-fold", accuracy=0.93, balanced_accuracy=0.9),
    citation="Whom to cite, 2021.",
)
SAMPLE_SHEET = "slide,animal,treatment\n" + "".join(
    f"s{n}.tif,R{n // 2},{'sham' if n < 6 else 'drug'}\n" for n in range(12)
)


def build_statistics(dying_count, healthy_count, area_mm2, class_names=("dying", "healthy")):
    accumulator = CellAccumulator(class_names, True)
    accumulator.cell_counts += [dying_count, healthy_count]
    accumulator.grade_counts += [healthy_count, 0, dying_count, 0]
    return accumulator.compute_statistics(area_mm2, None)


def build_summary(name, statistics, model_sha256="a" * 64, settings=(), **fields):
    run = ResultKey(model_sha256=model_sha256, slide_fingerprint=name, settings={"mask": "auto", **dict(settings)})
    defaults = {
        "status": "done",
        "mpp": 0.5,
        "model": "neurons.onnx",
        "model_facts": MODEL_METADATA,
        "histozoo_version": "0.2",
    }
    return SlideSummary(**dict(statistics) | defaults | fields, name=name, slide=f"/slides/{name}.tif", run=run)


def write_result(name, statistics=None, **fields):
    Path("results", name).mkdir(parents=True, exist_ok=True)
    Path("results", name, "summary.json").write_text(
        build_summary(name, statistics or build_default_statistics(name), **fields).model_dump_json()
    )


def build_default_statistics(name):
    """Return the statistics of the slide `name`. Each animal has one small and one large slide."""
    index = int(name[1:])
    return build_statistics(5 + index**2, 90 - 3 * index, 4 if index % 2 else 0.5)


@pytest.fixture(autouse=True)
def _create_six_animals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sheet.csv").write_text(SAMPLE_SHEET)
    for index in range(12):
        write_result(f"s{index}")


@pytest.fixture
def saved_figures(monkeypatch):
    """Collect figures instead of saving them, which is most of a comparison's run time."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    return figures


def run_compare(**options):
    return histozoo.compare("results", "out", **{"samples": "sheet.csv", "by": "treatment"} | options)


def build_analysis(by="treatment", summaries=None, **options):
    design = read_design(
        summaries or read_all_summaries(Path("results")), SampleSheet(Path("sheet.csv"), options.get("unit")), by
    )
    return plan_analysis(design, CompareOptions(samples="sheet.csv", by=by, **options))


def read_report_text():
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", Path("out/report.html").read_text())).split())


def read_all_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_animal_value_is_ratio_of_sums(saved_figures):
    comparison = run_compare()
    dying = (5 + np.arange(12) ** 2).reshape(6, 2).sum(axis=1)
    healthy = (90 - 3 * np.arange(12)).reshape(6, 2).sum(axis=1)
    dying_fraction = dying / (dying + healthy)
    expected = {"per_mm2": (dying + healthy) / 4.5, "per_mm2_dying": dying / 4.5, "per_mm2_healthy": healthy / 4.5}
    expected |= {
        "share_dying": dying_fraction,
        "share_healthy": 1 - dying_fraction,
        "dab_positive_share": dying_fraction,
        "dab_h_score": 200 * dying_fraction,
    }
    header_prefix = "measure,region,group_a,group_b,n_a,n_b,difference,ci_low,ci_high,p,p_adjusted,"
    assert Path("out/statistics.csv").read_text().startswith(header_prefix)
    rows = read_table(Path("out/statistics.csv"))
    for row, (measure, values) in zip(rows, expected.items(), strict=True):
        reference = stats.ttest_ind(values[3:], values[:3], equal_var=False)
        assert list(row.values())[:6] == [measure, "", "sham", "drug", "3", "3"]
        expected_values = [values[3:].mean() - values[:3].mean(), *reference.confidence_interval(), reference.pvalue]
        assert [float(value) for value in list(row.values())[6:10]] == pytest.approx(expected_values)
        assert [float(animal_row[measure]) for animal_row in read_table(Path("out/by-animal.csv"))] == pytest.approx(
            values
        )
    frame = comparison.to_frame()
    assert frame["p_adjusted"].tolist() == pytest.approx(multipletests(frame["p"], method="holm")[1])
    slide_points, animal_points, *_ = saved_figures[3].axes[0].collections
    assert animal_points.get_offsets()[:, 1].tolist() == pytest.approx(dying[:3] / 4.5)
    assert (len(slide_points.get_offsets()), slide_points.get_alpha() < 0.5) == (6, True)
    assert comparison.sentences[1].startswith(
        f"dying, cells per mm\u00b2: {dying[3:].mean() / 4.5:.3g} in drug (n = 3)"
    )
    methods_text = read_report_text().partition(" Methods ")[2]
    expected_phrases = (
        "neurons.onnx",
        "histozoo 0.2",
        "0.5 \u00b5m/px",
        "error was 7.0%",
        "Welch's t",
        "all 7",
        "Whom to cite",
    )
    assert comparison.methods in methods_text
    assert [phrase for phrase in expected_phrases if phrase not in methods_text] == []


def test_false_positive_rate_with_animal_variation():
    rng = np.random.default_rng(0)
    p_values = []
    slide_level_p_values = []
    lines = [f"s{n},R{n // 3},{'sham' if n < 15 else 'drug'}" for n in range(30)]
    Path("sheet.csv").write_text("\n".join(["slide,animal,treatment", *lines]))
    design = build_analysis(summaries=[build_summary(f"s{n}", build_statistics(1, 1, 1)) for n in range(30)]).design
    options = CompareOptions(samples="sheet.csv", by="treatment", measures="per_mm2_dying")
    for _ in range(600):
        areas = rng.uniform(0.5, 2, 30)
        dying = rng.poisson(np.repeat(rng.lognormal(6, 0.4, 10), 3) * areas)
        slides = [
            replace(slide, summary=build_summary(slide.name, build_statistics(count, 100, area)))
            for slide, count, area in zip(design.slides, dying, areas, strict=True)
        ]
        p_values += [
            difference.p for difference in plan_analysis(replace(design, slides=slides), options).differences.values()
        ]
        slide_level_p_values.append(stats.ttest_ind(*np.split(dying / areas, 2)).pvalue)
    assert 0.025 < np.mean(np.array(p_values) < 0.05) < 0.075
    assert np.mean(np.array(slide_level_p_values) < 0.05) > 0.2


def test_figures_editable_and_not_discovered_as_slides():
    (png,) = run_compare(measures="share_dying").figures.values()
    texts = [element.text for element in ElementTree.parse(png.with_suffix(".svg")).findall(".//{*}text")]
    assert {"dying, % of cells", "sham", "drug", "n = 3"} <= set(texts)
    pdf = png.with_suffix(".pdf").read_bytes()
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf) == (True, False)
    assert Image.open(png).info["dpi"] == pytest.approx((300, 300), abs=0.1)
    with pytest.raises(HistozooError, match="contains no images"):
        find_images([Path("out")])


def test_excluded_and_ood_slides_listed_by_group(saved_figures):
    write_result("s1", status="incomplete")
    write_result("s7", mostly_unfamiliar=True, unfamiliar_share=0.8)
    write_result("s99")
    shutil.rmtree("results/s8")
    shutil.rmtree("results/s9")
    with pytest.raises(HistozooError, match=r"s1 \(sham\): parts of it could not be read"):
        commands.main(
            ["compare", "results", "--samples", "sheet.csv", "--by", "treatment", "-o", "out"], standalone_mode=False
        )
    text = read_report_text()
    assert "sham 3 5 s1 (R0): parts of it could not be read none drug 2 4 s8.tif (R4): it has no result" in text
    assert "s7 (R3): 80% not in the sample sheet 0 s99" in text
    assert "needs three animals for a p-value, and drug has 2" in text
    assert {(row["n_b"], row["p"], row["ci_low"]) for row in read_table(Path("out/statistics.csv"))} == {("2", "", "")}
    first_row, *_ = read_table(Path("out/by-animal.csv"))
    assert (first_row["slides"], first_row["slides_left_out"], first_row["per_mm2_dying"]) == ("1", "1", "10.0")
    assert sum(bool(row["left_out"]) for row in read_table(Path("out/by-slide.csv"))) == 3


def test_missing_region_differs_from_empty_region():
    for index in range(2, 12):
        statistics = {2: build_statistics(0, 0, 1), 3: build_statistics(0, 0, 2)}.get(
            index, build_default_statistics(f"s{index}")
        )
        write_result(f"s{index}", regions={"CA1" if index < 8 else "ca1 ": statistics})
    analysis = build_analysis()
    assert analysis.regions == ["", "CA1"]
    assert analysis.panels["per_mm2_dying", "CA1"].get_values("sham") == {"R1": 0, "R2": (21 + 30) / 4.5}
    assert list(analysis.panels["share_dying", "CA1"].get_values("sham")) == ["R2"]
    warnings = " ".join(collect_warnings(analysis))
    assert "CA1 is not on any slide of R0 (sham)" in warnings
    assert "R1 (sham): no value of share_dying" in warnings
    assert list(build_analysis(regions="ca1", measures="share_*").panels) == [
        ("share_dying", "CA1"),
        ("share_healthy", "CA1"),
    ]


def test_group_by_any_column_copies_all_columns(saved_figures):
    lines = [f"s{n};R{n // 2};{('ipsi', 'contra')[n % 2]};{(10, 2, 0)[n // 4]};L{n // 4};n{n}" for n in range(12)]
    Path("sheet.csv").write_text("\n".join(["File;Rat;Side;Dose (mg/kg);litter;region", *lines]))
    (row,) = run_compare(by="side", measures=["share_dying"]).to_frame().to_dict("records")
    dying_fractions = np.array([build_default_statistics(f"s{n}").classes["dying"].share for n in range(12)])
    assert (row["group_a"], row["test"], row["n_a"]) == ("contra", "paired t-test", 6)
    assert row["p"] == pytest.approx(stats.ttest_rel(dying_fractions[::2], dying_fractions[1::2]).pvalue)
    assert "rename them in the sample sheet" in read_report_text()

    frame = run_compare(by="dose", measures="per_mm2").to_frame()
    assert frame[["group_a", "group_b"]].values.tolist() == [["0", "2"], ["0", "10"], ["2", "10"]]
    first_row, *_ = read_table(Path("out/by-animal.csv"))
    assert [first_row[name] for name in ("Side", "Dose (mg/kg)", "region", "region_in_sheet")] == [
        "ipsi; contra",
        "10",
        "",
        "n0; n1",
    ]
    assert read_table(Path("out/by-slide.csv"))[1]["Side"] == "contra"
    assert len(read_table(Path("out/anova.csv"))) == 1
    assert {path.stem for path in Path("out/figures").iterdir()} == {"per_mm2"}
    assert build_analysis("dose", control="10").pairs == [("10", "0"), ("10", "2")]
    by_litter = build_analysis("side", unit="litter")
    assert (by_litter.design.unit_noun, by_litter.differences["per_mm2", "", "contra", "ipsi"].n_a) == ("litter", 3)
    run_compare(by="side", measures="per_mm2")
    assert not Path("out/anova.csv").exists()


def test_messy_sample_sheet_gives_same_result():
    expected = build_analysis().differences
    lines = [
        f"S{n} ;r{n // 2};{'' if n % 2 else ['sham', 'sham ', 'sham', 'drug', 'drug', 'drug'][n // 2]}"
        for n in range(12)
    ]
    Path("sheet.csv").write_text(
        "\r\n".join(["My study;;", "Slide;Animal No.;Treatment", *lines[::-1], lines[0], ";;", "Total;;"])
    )
    assert (build_analysis().differences, len(build_analysis().design.slides)) == (expected, 12)


def test_special_characters_in_names_are_escaped(saved_figures):
    Path("sheet.csv").write_text(SAMPLE_SHEET.replace("drug", "=<script>$x_{$"))
    for index in range(12):
        write_result(f"s{index}", build_statistics(index**2, 50, 1, ("../a", "<b>")))
    comparison = run_compare(measures="share_*")
    assert {path.parent for path in comparison.figures.values()} == {Path("out/figures")}
    assert not re.search("<script|<b>", comparison.report.read_text())
    assert read_table(Path("out/statistics.csv"))[0]["group_b"] == "'=<script>$x_{$"
    saved_figures[0].draw_without_rendering()


def test_signs_and_numbers_survive_round_trip(saved_figures):
    rows = [(f"s{n}.tif", f"R{n // 2}", "-/-" if n < 6 else "+/+", "-2.3", "-2+3") for n in range(12)]
    write_table(Path("sheet.csv"), ["slide", "animal", "treatment", "bregma", "note"], rows)
    assert run_compare(measures="per_mm2").to_frame()[["group_a", "group_b"]].values.tolist() == [["+/+", "-/-"]]
    first_row = read_table(Path("out/by-slide.csv"))[0]
    assert (first_row["group"], first_row["bregma"], first_row["note"]) == ("'-/-", "-2.3", "'-2+3")


def test_warnings_for_scanner_difference_and_duplicates():
    write_result("s6", mpp=0.25)
    shutil.copytree("results/s0", "results/s1", dirs_exist_ok=True)
    copy_path = Path("results/s1/summary.json")
    copy_path.write_text(copy_path.read_text().replace('"name":"s0"', '"name":"s1"').replace("s0.tif", "s1.tif"))
    scanner_warning, duplicate_warning = collect_warnings(build_analysis())
    assert "sham: 0.5; drug: 0.25, 0.5" in scanner_warning
    assert "s0 = s1" in duplicate_warning


# By expected error message: a function that makes the input invalid, or that returns invalid options.
INVALID_INPUTS = {
    "only one group, 'sham'": lambda: Path("sheet.csv").write_text(SAMPLE_SHEET.replace("drug", "sham ")),
    "Only one group, 'sham', has results": lambda: [shutil.rmtree(f"results/s{n}") for n in range(6, 12)],
    "no column 'treatment'. Set --by to one of: slide, animal, sex": lambda: Path("sheet.csv").write_text(
        SAMPLE_SHEET.replace("treatment", "sex")
    ),
    "needs the columns": lambda: Path("sheet.csv").write_text(SAMPLE_SHEET.replace("animal", "note")),
    "names none": lambda: Path("sheet.csv").write_text(SAMPLE_SHEET.replace(".tif", "x.tif")),
    "line 14 assigns s0.tif": lambda: Path("sheet.csv").write_text(SAMPLE_SHEET + "s0.tif,R0,drug"),
    "different models": lambda: write_result("s3", model_sha256="b" * 64),
    "different options": lambda: write_result("s3", settings={"dab_thresholds": [0.3, 0.5, 0.7]}),
    "copy and s3 are different results": lambda: [
        shutil.move("results/s3", "results/copy"),
        write_result("s3", model_sha256="b"),
    ],
    "different versions": lambda: write_result("s3", format_version=1),
    "newer histozoo": lambda: write_result("s3", format_version=99),
    "no finished slide results": lambda: shutil.rmtree("results"),
    "report.html was not written by histozoo": lambda: Path("out/report.html").write_text("mine"),
    "share_dying.png was not written": lambda: Path("out/figures/share_dying.png").write_text("mine"),
    "is no 'weight'": lambda: {"measures": "weight"},
    "is no 'ca3'": lambda: {"regions": "CA3"},
    "no group 'saline'": lambda: {"control": "saline"},
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_raises_and_changes_nothing(message, saved_figures):
    run_compare(measures="per_mm2")
    options = INVALID_INPUTS[message]()
    expected_files = read_all_files()
    with pytest.raises(HistozooError, match=re.escape(message)):
        run_compare(**options if isinstance(options, dict) else {})
    assert read_all_files() == expected_files


def test_tile_fractions_weighted_by_area_probabilities_by_slide(tmp_path):
    """The two slides of a patient have the same number of pixels, but one has four times the area."""
    model = write_mean_colour_model(tmp_path, size=32)
    lines = ["slide,patient,stage"]
    Path("slides").mkdir()
    for index in range(4):
        pixels = np.full((64, 256, 3), COLOURS["blue"], np.uint8)
        pixels[:, : 64 * index] = COLOURS["red"]
        save_slide(Path(f"slides/{index}.tif"), pixels, 0.5 if index % 2 else 0.25, "zlib")
        lines.append(f"{index}.tif,P{index // 2},{'ab'[index // 2]}")
    Path("sheet.csv").write_text("\n".join(lines))
    histozoo.write_annotations("roi.geojson", [Drawn(shapely.box(0, 0, 256, 64), "all")])
    results = histozoo.infer(model, "slides", "tiled", mask="none", samples="sheet.csv", roi="roi.geojson")
    analysis = build_analysis("stage", results)
    assert (analysis.design.unit_noun, analysis.regions) == ("patient", ["", "all"])
    assert analysis.panels["share_red", "all"].get_values("a") == {"P0": pytest.approx((0 + 4 * 0.25) / 5)}
    pooled_probability = float(read_table(Path("tiled/patients.csv"))[1]["prob_red"])
    assert analysis.panels["prob_red", ""].get_values("b") == {"P1": pytest.approx(pooled_probability, abs=1e-5)}
    assert build_analysis("stage", results, regions="all").regions == ["all"]


@pytest.mark.parametrize("task", ["cell", "tile"])
def test_compare_format_1_results(task, saved_figures):
    shutil.unpack_archive(ROOT / "tests/data/format-1.tar.xz", "stored")
    (summary_path,) = Path(f"stored/{task}-result").glob("*/summary.json")
    for index in range(12):
        content = re.sub(r'"(name|slide)": ".*"', rf'"\1": "s{index}"', summary_path.read_text())
        Path(f"results/s{index}/summary.json").write_text(content)
    name, expected = next(iter(histozoo.read_result(summary_path.parent)[0].classes.items()))
    comparison = run_compare(measures=f"share_{name}")
    assert comparison.to_frame()["mean_a"][0] == pytest.approx(expected.share)
    assert "held-out error is not recorded" in comparison.methods
    has_warning = any("omitted 12 out-of-distribution cells" in warning for warning in comparison.cautions)
    assert has_warning == (task == "cell")


def test_report_cites_version_of_results(saved_figures):
    for index in range(12):
        write_result(f"s{index}", histozoo_version="0.0.7")
    run_compare(measures="share_dying")
    assert re.findall(r"histozoo (\d+\.\d+\.\d+)", read_report_text()) == ["0.0.7", "0.0.7"]


def test_full_disk_keeps_previous_comparison():
    run_compare(measures="share_dying")
    expected = read_all_files()
    with limit_file_size(10_000), pytest.raises(HistozooError, match=r"out.*: its disk is full"):
        run_compare(measures="share_healthy")
    assert read_all_files() == expected
