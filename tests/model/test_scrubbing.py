"""What is exported or packaged has no patient name or local path, and gives the same numbers."""

import base64
import re
import sys
from pathlib import Path

import histozoo
import numpy as np
import onnx
import pandas as pd
import pytest
import shapely
from helpers.commands import install_plugin
from helpers.data import ROOT
from helpers.models import write_mean_colour_model
from helpers.sections import OPTIONS, make_section
from helpers.slides import save_slide
from histozoo import Drawn, HistozooError, UsageError
from histozoo.model.saving import serialise_with_card
from histozoo.model.scrubbing import scrub_model
from onnx import helper

PATIENTS = ("Abernathy", "Quillfeather")
PATIENT_COLUMN = "patient (Dr Zabriskie)"
SECRETS = (*PATIENTS, "Zabriskie")
TILE_OPTIONS = {"method": "haralick+lda", "patch_size": 48}
OPTIONS_BY_TASK = {
    "tiles": TILE_OPTIONS,
    "slide labels": TILE_OPTIONS | {"aggregator": "attention", "folds": 0},
    "pixels": {"pixels": True, "method": "filters+lda", "settings": {"max_scale": 8}},
    "dense cells": OPTIONS,
    "cell patches": OPTIONS | {"method": "haralick+lda", "detector": "watershed"},
}


def find_secrets(directory, *local_paths):
    """Search the names and bytes of all files in `directory`, including base64 fields such as embedded graphs."""
    secrets = [*SECRETS, *map(str, [*local_paths, ROOT, sys.prefix])]
    matches = set()
    for path in filter(Path.is_file, directory.rglob("*")):
        content = path.read_bytes()
        fields = re.findall(rb'"([\w+/-]{40,}=*)"', content)
        decoded_fields = [base64.urlsafe_b64decode(field) for field in fields if len(field) % 4 == 0]
        text = b" ".join([bytes(path.relative_to(directory)), content, *decoded_fields]).lower()
        matches |= {secret for secret in secrets if secret.lower().encode() in text}
    return matches


def publish_model(model, directory, targets=("huggingface",)):
    """Write each export and package of `model` into `directory`. Return the complete model files that it now has."""
    for target in targets:
        histozoo.export(model, directory / target, to=target)
    histozoo.new_plugin("lab.mine", directory / "package", kind="model", model=model)
    histozoo.pack(model, directory / "packed.onnx")
    return [directory / "huggingface/model.onnx", directory / "package/src/histozoo_lab_mine/lab.mine.onnx"]


@pytest.fixture(scope="module")
def patient_images(tmp_path_factory):
    """Two annotated sections of each patient, whose name is in the directory, the file and each annotation."""
    directory = tmp_path_factory.mktemp("clinic")
    rows = []
    for index in range(4):
        patient = PATIENTS[index // 2]
        pixels, cells = make_section(index, 0.3 + 0.4 * (index % 2), size=(192, 288))
        (directory / patient).mkdir(exist_ok=True)
        path = save_slide(directory / patient / f"{patient}-{index}.tif", pixels, 0.5, "zlib")
        points = [Drawn(shapely.MultiPoint(cells[name]), name, name=patient) for name in ("healthy", "dying")]
        regions = [Drawn(shapely.box(144 * x, 0, 144 * x + 144, 192), "ab"[x], name=patient) for x in range(2)]
        for suffix, annotations in ((".points.geojson", points), (".regions.geojson", regions)):
            histozoo.write_annotations(path.with_suffix(suffix), annotations)
        rows.append({"image": path, PATIENT_COLUMN: patient, "label": "ab"[index % 2]})
    return pd.DataFrame(rows)


@pytest.mark.slow
@pytest.mark.parametrize("task", OPTIONS_BY_TASK)
def test_published_model_has_no_names_and_gives_same_results(patient_images, tmp_path, task):
    options = {"group": PATIENT_COLUMN, "stain_augmentation": "never", "folds": 2} | OPTIONS_BY_TASK[task]
    image = patient_images.image[0]
    table = patient_images
    if task != "slide labels":
        suffix = ".points.geojson" if "cells" in options else ".regions.geojson"
        table = table.drop(columns="label").assign(annotations=[path.with_suffix(suffix) for path in table.image])
    table.to_csv(tmp_path / "labels.csv", index=False)
    model = tmp_path / "private" / f"{PATIENTS[0]}.onnx"
    histozoo.train(tmp_path / "labels.csv", model, training_data=f"Sections in {image.parent}", **options)
    local_paths = tmp_path, image.parents[1]
    assert find_secrets(model.parent, *local_paths) >= {"Abernathy", "Zabriskie", str(image.parents[1])}

    targets = ["huggingface"] if task in ("pixels", "dense cells") else ["huggingface", "bioimageio", "qupath"]
    hub_model, packaged_model = publish_model(model, tmp_path / "public", targets)
    assert find_secrets(tmp_path / "public", *local_paths) == set()
    assert hub_model.read_bytes() == packaged_model.read_bytes()
    (actual,), (expected,) = (histozoo.infer(path, image, tmp_path / path.stem) for path in (hub_model, model))
    assert actual.run == expected.run
    assert (actual.classes, actual.was_trained_on) == (expected.classes, task == "slide labels")


def test_onnx_comments_are_removed_at_every_depth(tmp_path):
    model = write_mean_colour_model(tmp_path)
    card = histozoo.info(model)
    network = onnx.load_model_from_string(model.read_bytes())
    trace = f'File "/home/{PATIENTS[0]}/train.py", line 3'
    output = helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [], doc_string=trace)
    node = helper.make_node("Constant", [], ["unused"], value_float=1.0, doc_string=trace)
    branch = helper.make_graph([node], "branch", [], [output], doc_string=trace)
    network.graph.initializer.append(helper.make_tensor("condition", onnx.TensorProto.BOOL, [], [True]))
    network.graph.node.append(helper.make_node("If", ["condition"], ["result"], then_branch=branch, else_branch=branch))
    network.functions.append(helper.make_function("local", "f", [], ["unused"], [node], network.opset_import))
    for message in (network, network.graph, network.graph.node[0], network.graph.initializer[0], network.functions[0]):
        message.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
        message.doc_string = trace
    embedded_graph = histozoo.graph.trace(lambda values: values * 2, (3,))
    embedded_graph.graph.node[0].doc_string = f'File "/home/{PATIENTS[1]}/train.py"'
    model.write_bytes(
        serialise_with_card(network, card.model_copy(update={"detector_graph": embedded_graph.SerializeToString()}))
    )
    assert find_secrets(tmp_path) == set(PATIENTS)
    patches = histozoo.self_test_patches(card.patch)
    for copy in publish_model(model, tmp_path / "public", ["huggingface", "bioimageio"]):
        np.testing.assert_array_equal(
            histozoo.load(copy).classify(patches)[0], histozoo.load(model).classify(patches)[0]
        )
    assert find_secrets(tmp_path / "public", tmp_path) == set()


@pytest.mark.slow
def test_local_backbone_stays_in_packed_model(tiles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = Path(PATIENTS[0], f"{PATIENTS[1]}.safetensors")
    weights.parent.mkdir()
    weights.symlink_to(histozoo.fetch_weights("timm/vgg16.tv_in1k", "model.safetensors"))
    settings = {"blocks": "1", "weights": str(weights)}
    options = {"mpp": 0.5, "model_mpp": 4, "folds": 0, "stain_augmentation": "never"}
    histozoo.train(tiles, "m.onnx", method="vgg16+lda", settings=settings, **options)
    weights.unlink()
    publish_model("m.onnx", tmp_path / "public")
    assert find_secrets(tmp_path / "public", tmp_path) == set()
    assert histozoo.load(tmp_path / "public/packed.onnx").card.settings["extractor"]["weights"] == "(local path)"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Slides in /data/Jane Doe/slides, 2024", "Slides in (local path)"),
        (r"From C:\Users\doe", "From (local path)"),
        (r"See '\\server\share'", "See '(local path)"),
        ("~/slides", "(local path)"),
        ("file:///data/doe", "(local path)"),
        ("H&E and/or PAS / DAB at 0.5 um/px, https://example.org/a/b/, doi:10.5281/zenodo.1/2", None),
    ],
)
def test_paths_in_free_text(text, expected):
    card = histozoo.info("gd-glcm.kather2016").model_copy(update={"description": text})
    assert scrub_model(onnx.ModelProto(), card).description == (expected or text)


def test_shipped_models_have_nothing_to_remove():
    for path in [*ROOT.glob("core/histozoo/builtin/models/*.onnx"), *ROOT.glob("plugins/*/src/*/*.onnx")]:
        card = histozoo.info(path.stem)
        actual = scrub_model(onnx.ModelProto(), card)
        assert (actual.settings, actual.licence, actual.citation) == (card.settings, card.licence, card.citation)
        assert actual.training | {"grouped_by": None} == card.training | {"grouped_by": None}


def test_detector_that_reads_local_file_is_refused():
    card = histozoo.info("gd-glcm.kather2016").model_copy(update={"detector": {"name": "other", "model": "/data/a"}})
    with pytest.raises(HistozooError, match="reads a local file"):
        scrub_model(onnx.ModelProto(), card)


def test_model_package_runs_without_its_method(tmp_path, monkeypatch):
    model = write_mean_colour_model(tmp_path, classes=['"a" $b', "b'\\", "gr\u00fcn"])
    network = onnx.load_model_from_string(model.read_bytes())
    card = histozoo.info(model).model_copy(update={"training": {"pretrained_weights": "owner/backbone"}})
    model.write_bytes(serialise_with_card(network, card))
    histozoo.new_plugin("mine", tmp_path / "package", kind="model", model=model)
    module_directory = tmp_path / "package/src/histozoo_mine"
    install_plugin(module_directory, "histozoo_mine", (module_directory / "__init__.py").read_text("utf-8"))
    monkeypatch.syspath_prepend(module_directory)
    try:
        namespace = {}
        exec((tmp_path / "package/tests/test_histozoo_mine.py").read_text("utf-8"), namespace)
        namespace["test_model_is_listed_and_passes_self_test"]()
        assert [entry["fetches"] for entry in histozoo.models() if entry["name"] == "wrapped.mine"] == [None]
        with pytest.raises(UsageError, match="installed model"):
            histozoo.new_plugin("mine", tmp_path / "other", kind="model", model=model)
    finally:
        sys.modules.pop("histozoo_mine", None)
    with pytest.raises(UsageError, match="--model"):
        histozoo.new_plugin("mine", tmp_path / "other", kind="model")
