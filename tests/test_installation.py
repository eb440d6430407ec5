"""Installation with pip into a clean virtual environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv

import histozoo
import pytest
from helpers.commands import make_offline_environment, run_cli
from helpers.data import KATHER_MPP, ROOT, get_data_path
from helpers.files import read_table

pytestmark = pytest.mark.slow

SLIDE_PATH = "slides/cmu-1-small-region.svs"


def run_pip(python, *arguments):
    # Compiling every installed module would take longer than the tests, which import few of them.
    environment = os.environ | {"PIP_COMPILE": "false"}
    command = [sys.executable, "-m", "pip", "--python", python, "--quiet", *map(str, arguments)]
    subprocess.run(command, check=True, env=environment)


def list_method_providers(cli_options):
    return {method["provider"] for method in json.loads(run_cli("methods", "--json", **cli_options).stdout)}


def has_module(python, name):
    return subprocess.run([python, "-I", "-c", f"import {name}"], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory)
    return directory / "bin/python"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Copy the working tree into a new git repository, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("repository")
    git_listing = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), git_listing.split("\0")):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]):
        subprocess.run(["git", *command], cwd=directory, check=True)
    return directory


@pytest.mark.parametrize("source", ["wheels", "git"])
def test_install_without_torch_and_infer_without_plugin(python, repository, tiles, tmp_path, source):
    if source == "wheels":
        run_pip(python, "wheel", "--no-deps", "-w", tmp_path, repository, repository / "plugins/gd-glcm")
        run_pip(python, "install", *tmp_path.glob("*.whl"))
    else:
        run_pip(
            python,
            "install",
            f"git+{repository.as_uri()}",
            f"git+{repository.as_uri()}#subdirectory=plugins/gd-glcm",
        )
    cli_options = {"python": python, "cwd": tmp_path}
    try:
        assert not has_module(python, "torch")
        assert (
            run_cli(
                "train", tiles, "--method", "gd-glcm", "--mpp", KATHER_MPP, "-o", "m.onnx", **cli_options
            ).returncode
            == 0
        )
        assert run_cli("infer", "m.onnx", get_data_path(SLIDE_PATH), "-o", "with", **cli_options).returncode == 0
        run_pip(python, "uninstall", "-y", "histozoo-gd-glcm")
        assert list_method_providers(cli_options) == {"histozoo"}
        assert run_cli("infer", "m.onnx", get_data_path(SLIDE_PATH), "-o", "without", **cli_options).returncode == 0
    finally:
        run_pip(python, "uninstall", "-y", "histozoo")
    rows_with_plugin, rows_without_plugin = (
        read_table(tmp_path / name / "cmu-1-small-region/tiles.csv") for name in ("with", "without")
    )
    assert rows_with_plugin == rows_without_plugin
    assert len(rows_with_plugin) > 100


def test_core_alone_runs_pretrained_and_scaffolded_models(python, repository, tiles, tmp_path):
    run_pip(python, "install", repository)
    cli_options = {"python": python, "cwd": tmp_path}
    try:
        assert not has_module(python, "torch")
        assert run_cli("new-plugin", "my-method", "-o", "package", **cli_options).returncode == 0
        run_pip(python, "install", tmp_path / "package", "pytest")
        subprocess.run([python, "-m", "pytest", "-q"], cwd=tmp_path / "package", check=True)
        process = run_cli(
            "train", tiles, "--method", "my-method", "--mpp", KATHER_MPP, "-o", "mine.onnx", **cli_options
        )
        assert process.returncode == 0, process.stderr
        run_pip(python, "uninstall", "-y", "histozoo-my-method")
        assert list_method_providers(cli_options) == {"histozoo"}
        assert run_cli("infer", "mine.onnx", get_data_path(SLIDE_PATH), "-o", "mine", **cli_options).returncode == 0
        assert int(read_table(tmp_path / "mine/summary.csv")[0]["tiles"]) > 100

        tile = next(tiles.glob("07_ADIPOSE/*"))
        for model in (model for model in histozoo.models() if model["unit"] == "tile"):
            histozoo.fetch(model["name"], tmp_path / "whole.onnx")
            process = run_cli("predict", "whole.onnx", tile, "-o", "table.csv", **cli_options)
            assert process.returncode == 0, process.stderr
            assert read_table(tmp_path / "table.csv")[0]["class"] == "07_ADIPOSE"
        assert run_cli("export", "mine.onnx", "--to", "qupath", "-o", "qupath", **cli_options).returncode == 0
    finally:
        run_pip(python, "uninstall", "-y", "histozoo")


def test_shared_model_gives_same_numbers_with_core_alone(python, repository, tiles, tmp_path):
    """Train with a plugin in one environment, and find and run the model in another, which has only core."""
    run_pip(python, "install", repository)
    # The author's environment borrows the other's packages through a .pth file, which saves installing them twice.
    venv.create(tmp_path / "author-environment")
    author_python = tmp_path / "author-environment/bin/python"
    (site_directory,) = tmp_path.glob("author-environment/lib/*/site-packages")
    (site_directory / "core.pth").write_text(str(next(python.parents[1].glob("lib/*/site-packages"))))
    run_pip(author_python, "install", "--no-deps", repository / "plugins/gd-glcm")

    def run_as(user, *arguments):
        home = tmp_path / user
        home.mkdir(exist_ok=True)
        environment = make_offline_environment(home) | {"HISTOZOO_CONFIG": str(home), "PYTHONPATH": ""}
        process = run_cli(*arguments, python=author_python if user == "author" else python, cwd=home, env=environment)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def classify_slide(user, model):
        run_as(user, "infer", model, get_data_path(SLIDE_PATH), "-o", model + "-results")
        return (tmp_path / user / f"{model}-results/cmu-1-small-region/tiles.csv").read_text()

    def list_models():
        return [entry["name"] for entry in json.loads(run_as("colleague", "models", "--stain", "PAS", "--json"))]

    try:
        run_as("author", "train", tiles, "--method", "gd-glcm", "--mpp", KATHER_MPP, "-o", "m.onnx")
        expected = classify_slide("author", "m.onnx")
        assert len(expected.splitlines()) > 100
        run_as("author", "describe", "m.onnx", "--stain", "PAS", "--organ", "colon", "--authors", "First Author")
        run_as("author", "export", "m.onnx", "--to", "huggingface", "-o", tmp_path / "our-lab/colon")
        run_as("author", "new-plugin", "mylab.colon", "--kind", "model", "--model", "m.onnx", "-o", "../package")
        shutil.rmtree(tmp_path / "author")

        assert not has_module(python, "histozoo_gd_glcm")
        assert list_models() == []
        run_as("colleague", "catalogues", "--add", tmp_path / "our-lab")
        run_pip(python, "install", tmp_path / "package")
        assert list_models() == ["mylab.colon", "our-lab.colon"]
        assert classify_slide("colleague", "our-lab.colon") == classify_slide("colleague", "mylab.colon") == expected
    finally:
        run_pip(python, "uninstall", "-y", "histozoo", "histozoo-mylab-colon")


@pytest.mark.parametrize(("plugin", "settings"), [("sml-pnn", []), ("vgg16-svm", ["--set", "blocks=1"])])
def test_plugin_trains_without_torch_or_other_plugins(python, repository, tiles, tmp_path, plugin, settings):
    run_pip(python, "install", repository, repository / "plugins" / plugin)
    try:
        assert not has_module(python, "torch")
        process = run_cli("train", tiles, "--method", plugin, *settings, "-o", "m.onnx", python=python, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
    finally:
        run_pip(python, "uninstall", "-y", "histozoo", f"histozoo-{plugin}")
