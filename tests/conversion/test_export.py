"""`export`, and the GeoJSON and OME-TIFF that QuPath reads."""

import gzip
import json
from types import SimpleNamespace

import histozoo
import numpy as np
import onnx
import pytest
import shapely
import spox.opset.ai.onnx.v18 as op
import tifffile
import zarr
from helpers.commands import run_cli
from helpers.compatibility import OPENCV_VERSIONS, assert_qupath_imports, run_in_opencv
from helpers.models import COLOURS, run_onnx, write_mean_colour_model
from helpers.slides import save_slide
from histozoo import Drawn, HistozooError, graph
from histozoo.results.class_regions import write_regions
from histozoo.results.probability_map import CHUNK_ROWS, ProbabilityMap
from histozoo.slides.grid import TileGrid
from histozoo.utils.geometry import PatchSpec
from hypothesis import given
from hypothesis import strategies as st
from qubalab.objects import ImageFeature, geojson_features_from_string

pytestmark = pytest.mark.slow

CLASS_NAMES = ['<a> & "b"', "gr\u00fcn: tief", "=c"]
CLASS_COLOURS = dict(zip(CLASS_NAMES, histozoo.generate_class_colours(3), strict=True))


@given(st.integers(0, 2**32 - 1), st.integers(1, 14), st.integers(1, 14))
def test_region_geojson_readable_by_qupath_and_qubalab(tmp_path_factory, seed, row_count, column_count):
    labels = np.random.default_rng(seed).choice([-2, -1, 0, 0, 0, 1, 1], (row_count, column_count)).astype(np.int32)
    y_edges = np.minimum(np.arange(row_count + 1) * 10, row_count * 10 - 3)
    x_edges = np.arange(column_count + 1) * 7
    class_map = SimpleNamespace(
        grid=SimpleNamespace(y_edges=y_edges, x_edges=x_edges), classes=CLASS_COLOURS, labels=labels
    )
    path = tmp_path_factory.mktemp("regions") / "r.geojson.gz"
    write_regions(path, class_map, "run")
    text = gzip.decompress(path.read_bytes()).decode()
    assert_qupath_imports(json.loads(text))
    features = [ImageFeature.create_from_feature(feature) for feature in geojson_features_from_string(text)]
    assert len(features) == len(set(labels[labels >= 0].tolist()))
    for feature in features:
        grid_indices = np.argwhere(labels == CLASS_NAMES.index(": ".join(feature.classification.names)))
        tiles = [
            shapely.box(x_edges[column], y_edges[row], x_edges[column + 1], y_edges[row + 1])
            for row, column in grid_indices
        ]
        assert shapely.geometry.shape(feature.geometry).equals(shapely.union_all(tiles))


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.03, 1, 500]))
def test_self_intersecting_annotations_readable_by_qupath(tmp_path_factory, seed, size):
    random_polygon = shapely.Polygon(np.random.default_rng(seed).random((12, 2)) * size)
    path = tmp_path_factory.mktemp("drawn") / "a.geojson"
    histozoo.write_annotations(path, [Drawn(random_polygon, "a"), Drawn(shapely.box(0, 0, 1, 1), None, name="b")] * 2)
    document = json.loads(path.read_text())
    assert_qupath_imports(document)
    assert [feature["properties"].get("name") for feature in document["features"]].count("b") == 2


@pytest.mark.parametrize("shape", [(1, 1), (5, 40), (300, 1100), (2100, 3)])
def test_zarr_and_tiff_maps_across_chunks_and_gaps(shape, tmp_path):
    values = np.random.default_rng(0).random((3, *shape), np.float32)
    values[:, 100:280] = values[:, :100, 1000:] = np.nan
    grid = TileGrid(histozoo.Slide.from_pixels(np.zeros((*shape, 3), np.uint8)), PatchSpec(height=1, width=1), (1, 1))
    probability_map = ProbabilityMap(tmp_path / "p.zarr", grid, CLASS_COLOURS, None)
    for top in range(0, shape[0], CHUNK_ROWS):
        rows, columns = np.nonzero(~np.isnan(values[0, top : top + CHUNK_ROWS]))
        if len(rows):
            probability_map.add(rows + top, columns, values[:, rows + top, columns].T)
    probability_map.flush()
    probability_map.copy_to_tiff(tmp_path / "p.ome.tif", "run")
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "p.zarr", mode="r")["0"][0, :, 0], values)
    with tifffile.TiffFile(tmp_path / "p.ome.tif") as file:
        page_levels = [file.pages, *zip(*(page.pages for page in file.pages), strict=True)]
        for level, pages in enumerate(page_levels):
            planes = [page.asarray() for page in pages]
            np.testing.assert_array_equal(planes, values[:, :: 2**level, :: 2**level])
        assert len(page_levels) > 1


def test_ome_tiff_is_calibrated_pyramid_matching_zarr(tmp_path):
    pattern = np.random.default_rng(0).integers(3, size=(9, 600))
    pixels = np.array(list(COLOURS.values()), np.uint8)[pattern].repeat(4, 0).repeat(4, 1)
    model = write_mean_colour_model(tmp_path, 4, classes=CLASS_NAMES)
    slide = save_slide(tmp_path / "s.tif", pixels, 0.5, "zlib")
    histozoo.infer(model, slide, tmp_path / "out", mask="none")
    with tifffile.TiffFile(tmp_path / "out/s/probabilities.ome.tif") as file:
        levels = [level.asarray() for level in file.series[0].levels]
        ome_pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    assert [level.shape for level in levels] == [(3, 9, 600), (3, 5, 300), (3, 3, 150)]
    np.testing.assert_array_equal(levels[0], zarr.open_group(tmp_path / "out/s/probabilities.ome.zarr")["0"][0, :, 0])
    np.testing.assert_array_equal(levels[2].argmax(axis=0), pattern[::4, ::4])
    assert (ome_pixels["PhysicalSizeX"], ome_pixels["PhysicalSizeY"]) == (2, 2)  # in um, the default of the schema
    assert [channel["Name"] for channel in ome_pixels["Channel"]] == CLASS_NAMES
    colours = [tuple(channel["Color"].to_bytes(4, signed=True)[:3]) for channel in ome_pixels["Channel"]]
    assert colours == histozoo.generate_class_colours(3)

    summary, predictions = histozoo.read_result(tmp_path / "out/s")
    assert (predictions.class_names, predictions.square, summary.tiles) == (CLASS_NAMES, (4, 4), 5400)
    np.testing.assert_array_equal(predictions.labels.reshape(pattern.shape), pattern)
    summaries = histozoo.infer(model, tmp_path, tmp_path / "out", mask="none")
    assert [summary.name for summary in summaries] == ["s"]


def make_int64_constant(*values):
    return op.const(np.array(values, np.int64))


@pytest.mark.parametrize(
    ("operation", "operator_name"),
    [
        (lambda x: op.top_k(x, make_int64_constant(3))[0], "TopK"),
        (lambda x: op.where(op.isnan(x), op.neg(x), x), "IsNaN"),
        (lambda x: op.cast(op.cast(x, to=np.int32), to=np.float32), "Cast"),
        (lambda x: op.hardmax(x), "Hardmax"),
    ],
)
def test_qupath_export_rejects_unsupported_operator(tmp_path, operation, operator_name):
    network = graph.trace(lambda pixels: graph.Array(operation(pixels.mean((2, 3)).flatten().var)) * 0.01, (3, 8, 8))
    onnx.save(network, tmp_path / "net.onnx")
    histozoo.wrap(tmp_path / "net.onnx", tmp_path / "m.onnx", classes=list("abc"), logits=True)
    with pytest.raises(HistozooError, match=rf"operator {operator_name}\b.*histozoo setup-qupath"):
        histozoo.export(tmp_path / "m.onnx", tmp_path / "out", to="qupath")
    assert not (tmp_path / "out").exists()


def test_opencv_rewrite_of_flip_and_gelu():
    def forward(pixels):
        flipped = graph.Array(
            op.slice(
                pixels.var,
                make_int64_constant(-1),
                make_int64_constant(-99),
                make_int64_constant(3),
                make_int64_constant(-1),
            )
        ).flatten()
        erf_values = graph.Array(op.erf(op.div(flipped.var, graph.constant(np.sqrt(2)))))
        return flipped * graph.Array(op.mul(graph.constant(0.5), op.add(erf_values.var, graph.constant(1))))

    model = graph.trace(forward, (3, 4, 5))
    inputs = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    for version in OPENCV_VERSIONS:
        np.testing.assert_allclose(
            run_in_opencv(graph.for_opencv(model), inputs, version), run_onnx(model, inputs), atol=1e-5
        )


def test_export_rerun_preserves_user_files(tmp_path):
    model = write_mean_colour_model(tmp_path)
    assert [run_cli("export", model, "--to", "qupath", "-o", tmp_path / "out").returncode for _ in range(2)] == [0, 0]
    script = tmp_path / "out/classify.groovy"
    script.write_text("// mine")
    with pytest.raises(HistozooError, match=r"classify\.groovy already exists"):
        histozoo.export(model, tmp_path / "out", to="qupath")
    assert script.read_text() == "// mine"
    with pytest.raises(HistozooError, match="also an input"):
        histozoo.export(model.rename(tmp_path / "model.onnx"), tmp_path, to="qupath", overwrite=True)
    with pytest.raises(histozoo.UsageError, match="Did you mean 'qupath'"):
        histozoo.export(model, tmp_path, to="QuPath")


@pytest.mark.parametrize("kind", ["pretrained", "wrapped", "cells"])
def test_bioimageio_package_passes_validation(tmp_path, kind):
    from bioimageio.core import test_model

    if kind == "cells":
        rng = np.random.default_rng(0)
        for index in range(8):
            class_directory = tmp_path / "crops" / "ab"[index % 2]
            class_directory.mkdir(parents=True, exist_ok=True)
            pixels = np.pad(rng.integers(9, 200, (9, 9, 3), np.uint8), [(3, 3), (3, 3), (0, 0)])
            tifffile.imwrite(class_directory / f"{index}.tif", pixels)
        model = tmp_path / "c.onnx"
        histozoo.train(tmp_path / "crops", model, method="gd-glcm+lda", cells=True)
    else:
        model = "gd-glcm.kather2016" if kind == "pretrained" else write_mean_colour_model(tmp_path, classes=CLASS_NAMES)
    histozoo.export(model, tmp_path / "out", to="bioimageio")
    summary = test_model(tmp_path / "out/rdf.yaml", weight_format="onnx")
    assert summary.status == "passed", summary.format()
    documentation = (tmp_path / "out/README.md").read_text()
    assert "<a>" not in documentation
    patch = histozoo.load(model).card.patch
    expected = "{:g}, {:g}, {:g} (red".format(*patch.white_point) if patch.calibrated else "none"
    assert f"- White point: {expected}" in documentation
