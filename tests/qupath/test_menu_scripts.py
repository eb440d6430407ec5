"""`setup-qupath`, and the scripts that it installs, which start the real histozoo process from stubs of QuPath."""

import json
import plistlib
import shutil
import subprocess
import sys
from pathlib import Path

import histozoo
import pytest
from helpers import microscope_writers
from helpers.data import require_path
from helpers.files import read_table
from helpers.models import write_mean_colour_model
from helpers.qupath import (
    CLASS_NAMES,
    TEST_DIRECTORY,
    build_annotation,
    build_box_ring,
    make_block_image,
    make_reader_builder,
    run_jobs,
)
from histozoo.cli.commands import cli
from histozoo_qupath.preferences import decode_registry_value, find_user_directories
from histozoo_qupath.sources import join_sources
from PIL import Image

PREFERENCE_PROGRAM = """class Store { public static void main(String[] args) {
    java.util.prefs.Preferences.userRoot().node("io.github.qupath/0.7").put("userPath", args[0]); } }"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    (tmp_path / "my <QuPath>").mkdir()
    return tmp_path


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Java stores preferences in files only on Linux")
def test_user_directory_from_java_preferences(home):
    (home / "Store.java").write_text(PREFERENCE_PROGRAM)
    java = require_path(Path(shutil.which("java") or "/usr/bin/java"), "Java")
    arguments = ["-XX:TieredStopAtLevel=1", f"-Djava.util.prefs.userRoot={home}", "Store.java", home / "my <QuPath>"]
    subprocess.run([java, *arguments], cwd=home, check=True)
    assert {script.parent for script in histozoo.setup_qupath()} == {home / "my <QuPath>/scripts/histozoo"}


def test_user_directory_from_macos_preferences(home, monkeypatch):
    nodes = {"0.6/": {"userPath": str(home / "my <QuPath>")}, "0.7/": {"userPath": str(home / "deleted")}}
    (home / "Library/Preferences").mkdir(parents=True)
    content = plistlib.dumps({"/": {"io.github.qupath/": nodes}}, fmt=plistlib.FMT_BINARY)
    (home / "Library/Preferences/com.apple.java.util.prefs.plist").write_bytes(content)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert find_user_directories() == [home / "my <QuPath>"]


def test_windows_registry_escapes():
    value = r"/C:///Users//ufeed///J/u00f6rg /ud83d/ude00\/Qu/Path"
    assert decode_registry_value(value) == "C:\\Users\\ufeed\\J\u00f6rg \U0001f600/QuPath"


def test_default_directory_without_preferences(home, caplog):
    cli.main(["setup-qupath"], standalone_mode=False)
    assert (home / "QuPath/v0.7/scripts/histozoo/Run_a_model.groovy").exists()
    assert str(home / "QuPath/v0.7") in caplog.text


def test_only_unedited_scripts_are_replaced(tmp_path, monkeypatch):
    run_script, train_script = histozoo.setup_qupath(directory=tmp_path)
    monkeypatch.setattr(sys, "executable", "/my 'new' $env\\u/python")
    histozoo.setup_qupath(directory=tmp_path)
    assert "'file:///my%20%27new%27%20%24env%5Cu/python'" in run_script.read_text()
    run_script.unlink()
    for content in ("println 1\n" + train_script.read_text(), "println 1\n", ""):
        train_script.write_text(content)
        with pytest.raises(histozoo.HistozooError, match="Rename or delete it"):
            histozoo.setup_qupath(directory=tmp_path)
        assert (train_script.read_text(), run_script.exists()) == (content, False)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    project = tmp_path_factory.mktemp("menu") / "-my 'pr\u00f6ject' $1"
    run_script, train_script = histozoo.setup_qupath(directory=project)
    for script in (run_script, train_script):
        window_source = join_sources(["menu/HistozooWindow.groovy"])
        script.write_bytes(
            script.read_bytes().replace(window_source, (TEST_DIRECTORY / "window_stub.groovy").read_bytes())
        )
    model = write_mean_colour_model(project, size=32, classes=CLASS_NAMES)
    histozoo.export(model, project / "exported", to="qupath")
    scenes = [make_block_image(seed) for seed in range(2)]
    path = microscope_writers.write_czi(project / '-a "b" $c.czi', list(map(microscope_writers.make_scene, scenes)))
    user_objects = [
        build_annotation(build_box_ring(0, 0, 96, 64), "left"),
        build_annotation(build_box_ring(96, 0, 192, 128), "right"),
        build_annotation(build_box_ring(0, 0, 32, 32), "Ignore*"),
        {"kind": "tile", "ring": build_box_ring(32, 0, 64, 32), "label": "mine"},
    ]
    images = []
    for index, pixels in enumerate(scenes):
        Image.fromarray(pixels).save(project / f"{index}.png")
        images.append({"path": str(path), "mpp": 0.5, "objects": user_objects, "levels": [f"{project}/{index}.png"]})
    menu_images = [image | {"builder": make_reader_builder()} for image in images]
    form = {"model": str(model), "options": "--mask none", "scope": "project"}
    run_job = {"script": str(run_script), "images": menu_images, "form": form}
    old_objects = [
        {"kind": "tile", "ring": build_box_ring(x, 0, x + 9, 9), "label": label, "metadata": {"histozoo task": task}}
        for x, label, task in [(0, "stale", "tile"), (100, "outside", "tile"), (40, "other task", "cell")]
    ]
    rerun_images = [menu_images[0] | {"objects": user_objects + old_objects}]
    jobs = {
        "project": run_job,
        "rerun": run_job | {"images": rerun_images, "form": form | {"scope": "selection"}, "selected": [0], "runs": 2},
        "cancel": run_job | {"cancelAt": f"Image 1 of 2: {path.name}"},
        "train": run_job | {"script": str(train_script), "form": {"task": "tile", "model": "", "options": ""}},
        "export": {
            "script": str(project / "exported/export_annotations.groovy"),
            "images": [images[1] | {"builderArgs": ["--series", "2"], "allSeries": [1, 2]}],
        },
    }
    for name in jobs:
        jobs[name] = jobs[name] | {"project": str(project / "p.qpproj"), "windowLog": str(project / f"{name}.log")}
    results = run_jobs("0.7", jobs, project)
    assert [result["error"] for result in results.values()] == [None] * len(jobs)
    for log_path in project.glob("*.log"):
        results[log_path.stem]["window"] = list(map(json.loads, log_path.read_text("utf-8").splitlines()))
    return results | {"directory": project}


def get_tile_classes(objects):
    """Return the x, y and class of each generated tile."""
    return sorted((*min(item["ring"]), item["label"]) for item in objects if item["measurements"])


def compute_expected_classes(seed, width=192, height=128):
    pixels = make_block_image(seed)
    corners = [(x, y) for x in range(0, width, 32) for y in range(0, height, 32) if x or y]
    return [(x, y, CLASS_NAMES[pixels[y, x].argmax()]) for x, y in corners]


@pytest.mark.slow
def test_project_run_updates_open_and_closed_images(results):
    result = results["project"]
    assert get_tile_classes(result["objects"]) == compute_expected_classes(0)
    assert get_tile_classes(result["savedObjects"][1]) == compute_expected_classes(1)
    form, *_, last_progress, summary = result["window"]
    assert (form["scopes"], form["choices"][0]["label"]) == (["image", "project"], "Detect cells")
    assert (last_progress["progress"][:12], last_progress["fraction"]) == ("Image 2 of 2", 1)
    assert (summary["isError"], summary["messages"][0]) == (False, '-a "b" $c.czi: 23 tiles.')


@pytest.mark.slow
def test_rerun_neither_duplicates_nor_deletes_user_objects(results):
    objects = results["rerun"]["objects"]
    assert get_tile_classes(objects) == compute_expected_classes(0, 96, 64)
    other_labels = [item["label"] for item in objects if not item["measurements"]]
    assert other_labels == ["left", "right", "Ignore*", "mine", "outside", "other task"]


@pytest.mark.slow
def test_cancel_changes_no_object(results):
    result = results["cancel"]
    assert [len(objects) for objects in result["savedObjects"]] == [4, 4]
    assert result["window"][-1]["messages"][-1].startswith("Cancelled")


@pytest.mark.slow
def test_error_is_shown_without_traceback(results):
    summary = results["train"]["window"][-1]
    assert summary["isError"]
    assert [message[:29] for message in summary["messages"]] == ["Error: Give the model a name "]


@pytest.mark.slow
def test_exported_annotations_keep_their_scene(results, tmp_path):
    table = results["directory"] / "histozoo-training/slides.csv"
    assert [Path(row["image"]).name for row in read_table(table)] == ['-a "b" $c.czi#2']
    card = histozoo.train(table, tmp_path / "m.onnx", method="haralick+lda", patch_size=32)
    assert card.training["patches"] == {"left": 5, "right": 12}
