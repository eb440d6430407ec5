"""Finding models: the filters, a lab's catalogues, and the first-party models whose plugin is not installed."""

import json
import os
import runpy
import shlex
import shutil

import histozoo
import numpy as np
import pytest
from click.testing import CliRunner
from helpers.data import ROOT
from histozoo import HistozooError, UsageError
from histozoo.cli.commands import cli
from histozoo.model.metadata import read_card
from histozoo.model.terms import contains_term
from histozoo.zoo import first_party, registry

FORMAT_1_MODEL = ROOT / "tests/data/format-1.onnx"


def invoke_cli(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).stdout


def list_names(**filters):
    return [entry["name"] for entry in histozoo.models(**filters)]


def write_model(path, **card_fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(FORMAT_1_MODEL, path)
    histozoo.describe(path, **card_fields)


@pytest.fixture(autouse=True)
def _isolate_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOZOO_CONFIG", str(tmp_path / "config"))


@pytest.fixture
def lab_directory(tmp_path):
    directory = tmp_path / "our lab"
    write_model(directory / "ki67.onnx", stain="Ki-67 (DAB)", organ="Breast", task="proliferation index")
    write_model(directory / "cortex/model.onnx", stain="Nissl", organ="brain", species="mouse")
    return directory


@pytest.fixture
def only_gd_glcm(monkeypatch):
    entry_points = [entry for entry in registry.find_entry_points() if entry[1] in ("histozoo", "histozoo-gd-glcm")]
    monkeypatch.setattr(registry, "find_entry_points", lambda: entry_points)


@pytest.mark.parametrize(
    ("spellings", "other_terms"),
    [
        (["H&E", "HE", "h&e", "H & E", "H+E", "H and E", "Hematoxylin-eosin"], ["HER2", "H-DAB", "HES"]),
        (["Ki67", "Ki-67", "KI 67", "ki\u201167"], ["Ki6", "DAB"]),
        (["CD3", "cd-3"], ["CD31", "CD34"]),
        (["lymph node", "Lymph nodes"], ["lung"]),
    ],
)
def test_spellings_of_one_term_match(spellings, other_terms):
    for spelling in spellings:
        assert all(contains_term(f"rat, {text}", spelling) for text in spellings)
        assert not any(contains_term(term, spelling) or contains_term(spelling, term) for term in other_terms)


def test_filters_select_first_party_models():
    assert list_names(task="cells") == ["unet.brca-m2c", "unet.puma-cells"]
    assert list_names(task="pixel", stain="he", organ="melanoma") == ["timm.puma-tissue"]
    assert list_names(organ="colorectal") == list_names(task="tile") != []
    assert json.loads(invoke_cli("models", "--stain", "Ki67", "--json")) == []
    assert "No model matches" in invoke_cli("models", "--stain", "Ki67")


def test_added_directory_is_listed_run_by_name_and_removed(lab_directory, monkeypatch):
    monkeypatch.chdir(lab_directory.parent)
    assert "our-lab.cortex, our-lab.ki67" in invoke_cli("catalogues", "--add", "our lab")
    monkeypatch.chdir(ROOT)
    assert len(histozoo.catalogues(add=lab_directory)) == 1
    (entry,) = json.loads(invoke_cli("models", "--stain", "ki67", "--organ", "breast", "--json"))
    assert (entry["name"], entry["task"], entry["size_mb"]) == ("our-lab.ki67", "proliferation index", 0.12)
    assert list_names(stain="IHC", task="tile") == ["our-lab.ki67"]
    assert list_names(species="mice") == ["our-lab.cortex"]
    patches = histozoo.self_test_patches(histozoo.info("our-lab.cortex").patch)
    actual, expected = (histozoo.load(model).classify(patches)[0] for model in ("our-lab.cortex", FORMAT_1_MODEL))
    np.testing.assert_array_equal(actual, expected)
    with pytest.raises(UsageError, match=r"It has: our-lab\.cortex, our-lab\.ki67"):
        histozoo.load("our-lab.ki68")
    assert histozoo.catalogues(remove="our-lab") == []
    assert list_names(stain="Nissl") == []


def test_unavailable_catalogue_and_damaged_file_hide_no_model(lab_directory, tmp_path, monkeypatch, caplog):
    (lab_directory / "cut.onnx").write_bytes(FORMAT_1_MODEL.read_bytes()[:-10])
    (lab_directory / "._ki67.onnx").write_bytes(b"a resource fork")
    monkeypatch.setenv("HISTOZOO_CATALOGUES", os.pathsep.join(map(str, [tmp_path / "unmounted", "", lab_directory])))
    assert list_names(organ="brain") == ["our-lab.cortex"]
    first_warning, second_warning = caplog.messages
    assert ("unmounted is not a readable directory" in first_warning, "cut.onnx" in second_warning) == (True, True)
    with pytest.raises(HistozooError, match="not a readable directory"):
        histozoo.catalogues(add=tmp_path / "missing")


def test_name_of_two_catalogue_models_is_refused(tmp_path):
    for parent in "ab":
        write_model(tmp_path / parent / "lab/ki67.onnx")
        histozoo.catalogues(add=tmp_path / parent / "lab")
    with pytest.raises(UsageError, match="Several models"):
        histozoo.load("lab.ki67")


def test_random_bytes_are_not_a_model(tmp_path):
    rng = np.random.default_rng(0)
    for size in range(200):
        (tmp_path / "a.onnx").write_bytes(rng.bytes(size))
        with pytest.raises(HistozooError, match=r"not an ONNX model|no card"):
            read_card(tmp_path / "a.onnx")


def test_models_are_listed_equally_without_their_plugins(request):
    expected = histozoo.models()
    request.getfixturevalue("only_gd_glcm")
    actual = histozoo.models()
    for actual_entry, expected_entry in zip(actual, expected, strict=True):
        stale_keys = [key for key, value in actual_entry.items() if value != expected_entry[key] and key != "installed"]
        assert stale_keys == [], f"{actual_entry['name']} has changed: run scripts/build_catalogue.py"
    installed_names = [entry["name"] for entry in actual if entry["installed"]]
    assert installed_names == ["gd-glcm.kather2016", "unet.brca-m2c", "unet.puma-cells"]


@pytest.mark.slow
def test_gallery_and_component_providers_match_plugins():
    script = runpy.run_path(str(ROOT / "scripts/build_catalogue.py"))
    index = first_party.read_first_party_index()
    assert script["GALLERY_PATH"].read_text(encoding="utf-8") == script["format_gallery"](index["models"])
    assert all(entry["cpu_seconds_per_mm2"] for entry in index["models"])
    for category, providers in script["build_index"]({})["providers"].items():
        assert providers.items() <= index["providers"][category].items(), "run scripts/build_catalogue.py"


@pytest.mark.usefixtures("only_gd_glcm")
def test_missing_model_or_method_names_its_plugin():
    for function, name in [(histozoo.load, "timm.kather2016"), (histozoo.methods, "timm")]:
        with pytest.raises(UsageError, match="plugin histozoo-timm") as error:
            function(name)
        command = str(error.value).partition("run: ")[2]
        assert 'name = "histozoo-timm"' in (ROOT / shlex.split(command)[-1] / "pyproject.toml").read_text()
    assert f"To install: {command}\n" in invoke_cli("models", "--task", "pixel")
    with pytest.raises(UsageError, match=r"Did you mean 'timm\.kather2016'"):
        histozoo.load("timm.kather")


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({}, "./plugins/timm"),
        ({"url": "file:///a/deleted/clone", "dir_info": {}}, "./plugins/timm"),
        ({"url": ROOT.as_uri(), "dir_info": {}}, str(ROOT / "plugins/timm")),
        (
            {"url": "https://example.org/zoo", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "git+https://example.org/zoo@abc#subdirectory=plugins/timm",
        ),
    ],
)
def test_install_command_uses_source_of_core(origin, expected, tmp_path, monkeypatch):
    metadata_directory = tmp_path / "histozoo-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: histozoo\nVersion: 1\n")
    (metadata_directory / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert shlex.split(first_party.format_install_command("histozoo-timm")) == ["pip", "install", expected]


def test_methods_prints_one_line_each_and_settings_by_name():
    names = [method["name"] for method in histozoo.methods()]
    assert [line.split()[0] for line in invoke_cli("methods").splitlines()[:-2]] == names
    (method,) = json.loads(invoke_cli("methods", "timm", "--json"))
    assert method in histozoo.methods()
    assert [entry.get("role") for entry in histozoo.methods("unet")] == [None, "detector"]
    assert "shrinkage" in histozoo.methods("haralick+lda")[0]["settings"]
    with pytest.raises(UsageError, match="Did you mean 'timm'"):
        histozoo.methods("tim")
