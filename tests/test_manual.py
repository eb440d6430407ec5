"""Run the commands and the Python code of the manual verbatim."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import histozoo
import pytest
from helpers.commands import install_plugin
from helpers.data import ROOT, link_kather_tiles
from helpers.files import read_table
from histozoo.cli.commands import cli as commands
from sklearn.metrics import adjusted_mutual_info_score

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def run_shell_commands(lines, environment=None):
    """Run `lines` of shell commands. Without an `environment`, histozoo runs in-process to save its start-up time."""
    for line in "".join(lines).splitlines():
        program, *arguments = shlex.split(line)
        if program == "cd":
            os.chdir(*arguments)
        elif program == "cp":
            shutil.copy(*arguments)
        elif program == "histozoo" and environment is None:
            commands.main(arguments, standalone_mode=False)
        else:
            process = subprocess.run(
                [sys.executable, "-m", program, *arguments], env=environment, capture_output=True, text=True
            )
            assert process.returncode == 0, process.stdout + process.stderr


@pytest.fixture(autouse=True)
def _chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_compare_methods_page(tmp_path):
    link_kather_tiles(tmp_path / "kather", slide_count=3, tiles_per_slide=4)
    run_shell_commands(read_code_blocks("compare-methods.md", "sh"))
    assert all(name in Path("comparison/report.html").read_text() for name in ("gd-glcm", "sml-pnn", "timm"))
    assert histozoo.info("tissue.onnx").scores.accuracy > 0.8
    assert read_table(tmp_path / "results/summary.csv")[0]["mostly_unfamiliar"] == "True"


def test_count_cells_page(tmp_path):
    *blocks, last_block = read_code_blocks("count-cells.md", "sh")
    run_shell_commands(block.replace("--fully-marked", "--fully-marked --detector-set steps=20") for block in blocks)
    counter = histozoo.FrameCounter("frames")
    for index in range(len(counter.names)):
        counter.save_points(index, counter.reveal_detections(index))
    run_shell_commands(last_block)
    (row,) = read_table(tmp_path / "demo/corrected/statistics.csv")
    assert float(row["corrected_difference"]) == pytest.approx(float(row["difference"]), abs=0.01)
    assert read_table(tmp_path / "demo/check/counts.csv")
    rows = [row for row in read_table(tmp_path / "demo/counts/animals.csv") if not row["region"]]
    assert len(rows) > 3
    assert [float(row["share_dying"]) > 0.2 for row in rows] == [row["treatment"] == "ischaemia" for row in rows]
    rows = read_table(tmp_path / "demo/answer/statistics.csv")
    assert [(row["group_b"], float(row["ci_low"]) > 0) for row in rows] == [("ischaemia", True)] * 2
    assert Path("answer/figures/share_dying.svg").exists()


def test_score_ihc_page():
    run_shell_commands(read_code_blocks("score-ihc.md", "sh"))
    expected = [float(row["true_positive_fraction"]) for row in read_table(Path("animals.csv"))]
    actual = [float(row["dab_positive_share"]) for row in read_table(Path("scores/summary.csv"))]
    assert actual == pytest.approx(expected, abs=0.06)
    assert [float(row["ci_high"]) < 0 for row in read_table(Path("answer/statistics.csv"))] == [True, True]
    assert float(read_table(Path("membrane/summary.csv"))[0]["dab_positive_share"]) == pytest.approx(0.5, abs=0.1)
    assert Path("scores/tumour1/intensities.png").exists()


def test_measure_tissue_page():
    run_shell_commands(read_code_blocks("measure-tissue.md", "sh"))
    areas = {
        annotation.label: annotation.geometry.area for annotation in histozoo.stream_annotations("drawn/slide.geojson")
    }
    (row,) = read_table(Path("measured/summary.csv"))
    assert float(row["share_epithelium"]) == pytest.approx(areas["epithelium"] / sum(areas.values()), abs=0.03)
    assert float(row["area_mm2_epithelium"]) == pytest.approx(areas["epithelium"] * 0.5**2 / 1e6, rel=0.05)


def test_cells_in_regions_page():
    run_shell_commands(read_code_blocks("cells-in-regions.md", "sh"))
    rows = {row["region"]: row for row in read_table(Path("positive/regions.csv"))}
    (tissue_row,) = read_table(Path("tissue/summary.csv"))
    epithelium = rows["epithelium"]
    assert float(epithelium["area_mm2"]) == pytest.approx(float(tissue_row["area_mm2_epithelium"]), rel=0.02)
    assert float(epithelium["hotspot_dab_positive_share"]) > float(epithelium["dab_positive_share"])
    assert -20 < float(rows["epithelium inner margin"]["distance_um_epithelium_of_DAB+"]) < 0
    assert 0 < float(rows["epithelium outer margin"]["distance_um_epithelium"]) < 20


def test_stained_area_page():
    run_shell_commands(read_code_blocks("stained-area.md", "sh"))
    (first_row,), (second_row,) = (read_table(Path(name, "summary.csv")) for name in ("first-look", "second-look"))
    assert float(first_row["share_positive"]) > float(second_row["share_positive"])
    fractions = {row["region"]: float(row["share_positive"]) for row in read_table(Path("stained/regions.csv"))}
    assert fractions["epithelium"] > 0.5 > 0.15 > fractions["stroma and lumen"]


def test_embedding_page():
    run_shell_commands(read_code_blocks("embedding.md", "sh"))
    namespace = {}
    exec(read_code_blocks("embedding.md", "python")[0], namespace)
    class_by_coordinates = {
        (float(row["x"]), float(row["y"])): row["class"] for row in read_table(Path("demo/results/slide/tiles.csv"))
    }
    observations = namespace["tiles"].obs
    classes = [class_by_coordinates[xy] for xy in zip(observations.x, observations.y, strict=True)]
    assert adjusted_mutual_info_score(classes, namespace["groups"]) > 0.2
    assert Path("groups.png").exists()


def test_classify_slides_and_slide_labels_pages():
    run_shell_commands(read_code_blocks("classify-slides.md", "sh"))
    assert [row["class"] for row in read_table(Path("results/patients.csv"))] == ["lesion", "healthy"] * 2
    assert Path("results/slide21/top-tiles.png").exists()
    run_shell_commands(read_code_blocks("slide-labels.md", "sh"))
    assert len(read_table(Path("check/images.csv"))) == len(read_table(Path("check-features/images.csv"))) == 20
    # `embed` balances slides to a neutral white point, and `train` to the white point of its training slides.
    patch_specs = [histozoo.info(name).patch for name in ("from-features.onnx", "model.onnx")]
    assert patch_specs[0] == patch_specs[1].model_copy(update={"white_point": (242, 242, 242)})


def test_share_model_page(tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOZOO_CONFIG", str(tmp_path / "config"))
    # test_huggingface.py covers the block that uploads, against a mock.
    run_shell_commands(block for block in read_code_blocks("share-model.md", "sh") if "OWNER" not in block)
    histozoo.infer("model.onnx", "slide.tif", "own-results")
    assert read_table(Path("shared-results/summary.csv")) == read_table(Path("own-results/summary.csv"))
    assert Path("colon-package/src/histozoo_mylab_colon/mylab.colon.onnx").exists()


def test_first_plugin_page(tmp_path):
    generate_block, first_run_block, check_block, usage_block = read_code_blocks("first-plugin.md", "sh")
    demo_command, *first_run_commands = first_run_block.splitlines(keepends=True)
    train_command, export_command = usage_block.splitlines(keepends=True)
    # Skip `pip install`, which would modify the environment of the other tests. test_installation.py covers it.
    run_shell_commands([generate_block.partition("pip install")[0], demo_command])
    source_path = tmp_path / "my-method/src/histozoo_my_method/__init__.py"
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    environment = install_plugin(site_directory, "histozoo_my_method", source_path.read_text())
    run_shell_commands(first_run_commands, environment)
    assert read_table(tmp_path / "results/summary.csv")[0]["status"] == "done"
    for example, setting in zip(read_code_blocks("first-plugin.md", "python"), ("units", "filters"), strict=True):
        assert len(example.splitlines()) < 40
        (site_directory / "histozoo_my_method.py").write_text(example)
        run_shell_commands([check_block, train_command], environment)
        run_shell_commands([export_command])
        assert setting in str(histozoo.info("for-qupath/model.onnx").settings)
        shutil.rmtree("for-qupath")


def test_python_page_sklearn_example():
    namespace = {}
    exec(read_code_blocks("python.md", "python")[1], namespace)
    assert namespace["forest"].score(namespace["patches"], namespace["labels"]) == 1
    assert histozoo.info("model.onnx").method == "gd-glcm"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_documented_command_flags_exist(page):
    for line in re.findall(
        r"^histozoo [a-z].*", "".join(read_code_blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE
    ):
        _, name, *arguments = shlex.split(line, comments=True)
        valid_flags = {flag for option in commands.commands[name].params for flag in option.opts}
        assert {argument for argument in arguments if argument.startswith("-")} <= valid_flags, line


def test_troubleshooting_flags_exist():
    valid_flags = {flag for command in commands.commands.values() for option in command.params for flag in option.opts}
    assert set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs/troubleshooting.md").read_text())) <= valid_flags
