"""`embed`: each output format is read with its reference library and compared with independently computed features."""

import json
import sys
from contextlib import contextmanager

import anndata
import distributed
import h5py
import histozoo
import numpy as np
import onnx
import openslide
import pandas as pd
import pytest
import shapely
import tifffile
from helpers.data import get_data_path
from helpers.files import read_table
from helpers.models import run_extractor, write_mean_colour_model
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from histozoo import HistozooError, UsageError, graph
from histozoo.cli.commands import cli
from histozoo.results.feature_writers import base
from histozoo.tasks.tile import slide as slide_module
from histozoo.zoo.registry import Registry
from PIL import Image

HARALICK_OPTIONS = {"extractor": "haralick", "patch_size": 64}


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """A landscape slide with tissue on the left and background on the right."""
    pixels = np.hstack([load_ihc_image()[:384], np.full((384, 256, 3), 245, np.uint8)])
    return save_slide(tmp_path_factory.mktemp("slides") / "a.tif", pixels, 0.5, "zlib")


@pytest.fixture(scope="module")
def expected_embedding(slide, tmp_path_factory):
    return read_h5_file(histozoo.embed(slide, tmp_path_factory.mktemp("whole"), **HARALICK_OPTIONS)[0].file)


def read_h5_file(path):
    with h5py.File(path) as file:
        return {name: file[name][:] for name in file} | {"attrs": dict(file["coords"].attrs)}


def read_patches_like_clam(slide, embedding):
    size = int(embedding["attrs"]["patch_size"])
    level = int(embedding["attrs"]["patch_level"])
    with openslide.OpenSlide(slide) as reader:
        return [
            reader.read_region(corner, level, (size, size)).convert("RGB") for corner in embedding["coords"].tolist()
        ]


def assert_h5_file_matches(path, expected):
    np.testing.assert_equal({name: read_h5_file(path)[name] for name in expected}, expected)


@pytest.mark.parametrize("mpp", [0.5, 1])
def test_h5_coordinates_follow_clam_and_trident_conventions(slide, tmp_path, mpp):
    cli.main(
        f"embed {slide} -o {tmp_path} --extractor haralick --patch-size 32 --model-mpp {mpp}".split(),
        standalone_mode=False,
    )
    embedding = read_h5_file(tmp_path / "a.h5")
    patches = np.stack(
        [patch.resize((32, 32), Image.Resampling.LANCZOS) for patch in read_patches_like_clam(slide, embedding)]
    )
    np.testing.assert_allclose(
        embedding["features"], run_extractor(Registry().create_extractor({"name": "haralick"}), patches), 1e-4
    )
    attributes = embedding["attrs"]
    assert (embedding["features"].dtype, embedding["coords"].dtype) == (np.float32, np.int64)
    trident_size = attributes["patch_size"] * attributes["level0_magnification"] / attributes["target_magnification"]
    assert trident_size == attributes["patch_size_level0"] == 64 * mpp
    assert [attributes[f"level0_{name}"] for name in ("width", "height", "magnification")] == [768, 384, 20]
    assert 384 < embedding["coords"][:, 0].max() < 640


@pytest.mark.parametrize("options", [{}, {"mask": "none"}, {"mask": np.eye(2).repeat(2, axis=1)}, {"roi": True}])
def test_embed_tiles_match_infer_tiles(slide, tmp_path, options):
    if "roi" in options:
        boxes = {"=outer": shapely.box(0, 0, 700, 200), "inner": shapely.box(64, 0, 200, 130)}
        options = {"roi": [histozoo.Drawn(box, None, name=name) for name, box in boxes.items()]}
    histozoo.infer(write_mean_colour_model(tmp_path), slide, tmp_path, **options)
    (result,) = histozoo.embed(slide, tmp_path, **HARALICK_OPTIONS, **options)
    rows = read_table(tmp_path / "a/tiles.csv")
    embedding = read_h5_file(result.file)
    assert embedding["coords"].tolist() == [[int(row["x"]), int(row["y"])] for row in rows] != []
    if "roi" in options:
        assert [name.decode() for name in embedding["region"]] == [row["region"].lstrip("'") for row in rows]


def test_embed_overlap_writes_row_per_tile(slide, tmp_path, expected_embedding):
    embedding = read_h5_file(histozoo.embed(slide, tmp_path, **HARALICK_OPTIONS, overlap=0.5)[0].file)
    is_on_grid = (embedding["coords"] % 64 == 0).all(axis=1)
    assert (embedding["attrs"]["overlap"], embedding["attrs"]["patch_size"]) == (32, 64)
    assert len(is_on_grid) > 3 * len(expected_embedding["coords"])
    np.testing.assert_allclose(embedding["features"][is_on_grid], expected_embedding["features"], 1e-5)


def test_parquet_and_anndata_match_h5(slide, tmp_path, expected_embedding, monkeypatch):
    monkeypatch.setattr(base, "MAX_ROWS_PER_BLOCK", 10)
    for file_format in ("parquet", "h5ad", "h5"):
        histozoo.embed(slide, tmp_path, **HARALICK_OPTIONS, format=file_format)
        assert (
            histozoo.embed(slide, tmp_path, **HARALICK_OPTIONS, format=file_format).to_frame()["status"].item()
            == "done"
        )
    assert_h5_file_matches(tmp_path / "a.h5", expected_embedding)
    table = pd.read_parquet(tmp_path / "a.parquet")
    annotated_data = anndata.read_h5ad(tmp_path / "a.h5ad")
    names = [name.decode() for name in expected_embedding["feature_names"]]
    assert list(table) == ["slide", "x", "y", "width", "height", *names]
    assert list(annotated_data.var_names) == names
    np.testing.assert_equal([table[names].to_numpy(), annotated_data.X], [expected_embedding["features"]] * 2)
    np.testing.assert_equal(
        [table[["x", "y"]].to_numpy(), annotated_data.obsm["spatial"] - 32], [expected_embedding["coords"]] * 2
    )
    assert annotated_data.obs.to_numpy().tolist() == table.iloc[:, :5].to_numpy().tolist()
    assert list(annotated_data.obs_names) == [f"a-{row}" for row in range(len(table))]
    assert json.loads(annotated_data.uns["histozoo"])["settings"]["extractor"]["name"] == "haralick"


def test_features_csv_parquet_and_anndata_match(tiles, tmp_path):
    for suffix in ("csv", "parquet", "h5ad"):
        names = histozoo.features(tiles, tmp_path / f"f.{suffix}", extractor="haralick", group=r"HE-(\d+)")
    csv_table = pd.read_csv(tmp_path / "f.csv", dtype={"group": str})
    annotated_data = anndata.read_h5ad(tmp_path / "f.h5ad")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "f.parquet"), csv_table, check_dtype=False)
    np.testing.assert_equal(annotated_data.X, csv_table[names].to_numpy(np.float32))
    assert annotated_data.obs.to_numpy().tolist() == csv_table.iloc[:, :7].to_numpy().tolist()
    assert (annotated_data.obsm["spatial"] == 75).all()


def test_anndata_cell_coordinates_are_centres(tmp_path):
    options = {"extractor": "haralick", "cells": True, "detector": "watershed", "diameter": "12px", "patch_size": 24}
    histozoo.features(load_ihc_image()[:300, :400], tmp_path / "f.h5ad", **options)
    annotated_data = anndata.read_h5ad(tmp_path / "f.h5ad")
    assert len(annotated_data) > 20
    np.testing.assert_equal(annotated_data.obsm["spatial"], annotated_data.obs[["x", "y"]].to_numpy())


@pytest.mark.parametrize("file_format", ["h5", "h5ad", "parquet"])
def test_embed_blank_slide_writes_no_rows(tmp_path, file_format):
    (result,) = histozoo.embed(
        np.full((200, 200, 3), 245, np.uint8), tmp_path, mpp=0.5, **HARALICK_OPTIONS, format=file_format
    )
    readers = {"h5": lambda path: read_h5_file(path)["features"], "h5ad": anndata.read_h5ad, "parquet": pd.read_parquet}
    assert (result.status, len(readers[file_format](result.file))) == ("empty", 0)


@pytest.mark.parametrize("name", ["gd-glcm", "sml-pnn"])
def test_embed_model_gives_classifier_inputs(slide, tmp_path, name):
    model = f"{name}.kather2016"
    card = histozoo.info(model)
    embedding = read_h5_file(histozoo.embed(slide, tmp_path, model=model)[0].file)
    extractor = Registry().create_extractor(card.settings["extractor"])
    feature_names = [feature_name.decode() for feature_name in embedding["feature_names"]]
    expected = run_extractor(extractor, np.stack(read_patches_like_clam(slide, embedding)[:2]))
    column_names = extractor.get_column_names(histozoo.PatchShape(3, 150, 150), expected.shape[-1])
    if expected.ndim == 2:
        expected = expected[:, [column_names.index(feature_name) for feature_name in feature_names]]
    else:
        expected = expected.reshape(2, -1)
    np.testing.assert_allclose(embedding["features"][:2], expected, rtol=1e-4, atol=1e-6)


def test_embed_network_gives_last_layer_inputs(slide, tmp_path):
    hidden_weights, output_weights = (
        np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32) for shape in [(3, 5), (5, 2)]
    )
    network = graph.trace(
        lambda pixels: (pixels.mean((2, 3)).flatten() @ hidden_weights).abs() @ output_weights, (3, 64, 64)
    )
    onnx.save(network, tmp_path / "net.onnx")
    histozoo.wrap(tmp_path / "net.onnx", tmp_path / "m.onnx", classes=["a", "b"], mpp=0.5, logits=True)
    embedding = read_h5_file(histozoo.embed(slide, tmp_path, model=tmp_path / "m.onnx")[0].file)
    means = np.stack(read_patches_like_clam(slide, embedding)).mean(axis=(1, 2))
    np.testing.assert_allclose(embedding["features"], np.abs(means @ hidden_weights), atol=1e-3)
    assert histozoo.embed(slide, tmp_path / "cnn", model="cmb-cnn.kather2016")[0].features == 64


def test_embed_released_cell_model_matches_infer(tmp_path):
    model = get_data_path("released/cells.onnx")
    image = load_ihc_image()[:256]
    histozoo.infer(model, image, tmp_path, native=True)
    annotated_data = anndata.read_h5ad(histozoo.embed(image, tmp_path, model=model, native=True, format="h5ad")[0].file)
    centres = sorted([float(row["x"]), float(row["y"])] for row in read_table(tmp_path / "image/cells.csv"))
    assert sorted(annotated_data.obsm["spatial"].tolist()) == centres
    assert len(np.unique(annotated_data.X, axis=0)) == len(centres) > 3


class CancellingMonitor(histozoo.Monitor):
    """Cancels the run after 20 tiles."""

    tile_count = 0

    @contextmanager
    def display(self, name, total, unit):
        def on_progress(step_count):
            if unit == "tile":
                self.tile_count += step_count
            if self.tile_count >= 20:
                self.cancel()

        yield on_progress


def test_embed_resume_after_cancel(slide, tmp_path, expected_embedding, monkeypatch):
    """A cancelled run resumes, and a finished one is neither recomputed nor replaced without `overwrite`."""
    options = {"extractor": "haralick", "patch_size": 32, "mask": "none", "workers": 1}
    uninterrupted_embedding = read_h5_file(histozoo.embed(slide, tmp_path / "whole", **options)[0].file)
    with pytest.raises(histozoo.Cancelled):
        histozoo.embed(slide, tmp_path, **options, monitor=CancellingMonitor())
    assert not list(tmp_path.glob("*.h5"))
    chunk_sizes = []
    original_process_tiles = slide_module.process_tiles

    def record_chunk(*arguments):
        chunk_sizes.append(len(arguments[2]))
        return original_process_tiles(*arguments)

    monkeypatch.setattr(slide_module, "process_tiles", record_chunk)
    for _ in range(2):
        histozoo.embed(slide, tmp_path, **options)
    assert 0 < sum(chunk_sizes) <= len(uninterrupted_embedding["coords"]) - 20
    assert_h5_file_matches(tmp_path / "a.h5", uninterrupted_embedding)
    assert {path.suffix for path in tmp_path.glob(".work/*")} <= {".lock"}

    with pytest.raises(HistozooError, match=r"another model.*--overwrite"):
        histozoo.embed(slide, tmp_path, **HARALICK_OPTIONS)
    assert_h5_file_matches(
        histozoo.embed(slide, tmp_path, **HARALICK_OPTIONS, overwrite=True)[0].file, expected_embedding
    )


def test_embed_on_dask_matches_local(slide, tmp_path, expected_embedding, monkeypatch):
    monkeypatch.setattr("histozoo.inference.executors.MIN_BLOB_BYTES", 1000)  # so that this small graph is sent once
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(processes=False, protocol="tcp://", **options) as cluster:
        (result,) = histozoo.embed(slide, tmp_path, **HARALICK_OPTIONS, scheduler=cluster.scheduler_address)
    assert_h5_file_matches(result.file, expected_embedding)
    assert {path.suffix for path in tmp_path.glob(".work/*")} <= {".lock"}


def test_embed_preserves_foreign_and_same_name_files(slide, tmp_path):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    with h5py.File(output_directory / "a.h5", "w") as file:
        file["features"] = [[1.0]]
    with pytest.raises(HistozooError, match="no features that histozoo wrote"):
        histozoo.embed(slide, output_directory, **HARALICK_OPTIONS)
    (output_directory / "a.h5").unlink()
    same_name_slide = save_slide(tmp_path / "a.tif", load_ihc_image()[:128], 0.5)
    first_file, second_file = (
        histozoo.embed(path, output_directory, **HARALICK_OPTIONS, overwrite=True)[0].file
        for path in (slide, same_name_slide)
    )
    corrupt_slide = tmp_path / "b.tif"
    corrupt_slide.write_bytes(b"II*\0")
    results = histozoo.embed([slide, same_name_slide, corrupt_slide], output_directory, **HARALICK_OPTIONS)
    assert [(result.status, result.file) for result in results] == [
        ("done", first_file),
        ("done", second_file),
        ("failed", None),
    ]
    assert sorted(output_directory.glob("*.h5")) == sorted({first_file, second_file})


def test_embed_skips_and_reports_corrupt_tiles(tmp_path):
    path = save_slide(tmp_path / "a.tif", np.tile(load_ihc_image(), (2, 2, 1)), 0.5, "zlib")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[1])
        file.write(bytes(200))
    with pytest.raises(HistozooError, match="cannot be decoded"):
        cli.main(f"embed {path} -o {tmp_path} --extractor haralick --mask none".split(), standalone_mode=False)
    features = read_h5_file(tmp_path / "a.h5")["features"]
    assert 0 < len(features) < 24
    assert np.isfinite(features).all()


def test_embed_added_fluorescence_reuses_scaling(tmp_path):
    intensities = (255 - load_ihc_image()[:128, :128, 2]).astype(np.uint16) ** 2 // 16
    for name, image in {"dim": intensities // 4, "bright": intensities}.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", np.pad(image, 64))
    options = {**HARALICK_OPTIONS, "mpp": 0.5, "mask": "none"}
    (dim_result,) = histozoo.embed(tmp_path / "dim.tif", tmp_path / "out", **options)
    results = histozoo.embed(list(tmp_path.glob("*.tif")), tmp_path / "out", **options)
    assert dim_result.patch.fluorescence
    assert [(result.status, result.patch) for result in results] == [("done", dim_result.patch)] * 2


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("out", {}, "either --extractor or --model"),
        ("out", {"model": "gd-glcm.kather2016", "patch_size": 64}, "its own settings"),
        ("out", {"extractor": "pixels"}, "gives images"),
        ("out", {**HARALICK_OPTIONS, "format": "xlsx"}, "h5, h5ad, parquet"),
        ("out.h5", HARALICK_OPTIONS, "Give a directory"),
        ("out", {**HARALICK_OPTIONS, "format": "parquet"}, r"pip install '.\[parquet\]'"),
    ],
)
def test_embed_invalid_options_write_nothing(slide, tmp_path, monkeypatch, output, options, message):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "histozoo.results.feature_writers.parquet", raising=False)
    with pytest.raises(UsageError, match=message):
        histozoo.embed(slide, tmp_path / output, **options)
    assert not list(tmp_path.iterdir())
