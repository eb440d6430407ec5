"""Images larger than a patch, the pooling of their predictions, and the out-of-distribution (OOD) score."""

import histozoo
import numpy as np
import pytest
from helpers.commands import make_offline_environment, run_cli
from helpers.data import KATHER_MPP, SLIDE_PATTERN, get_data_path, link_kather_tiles, load_patches, read_tiles
from helpers.files import parse_probabilities, read_table
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image, make_mosaic
from helpers.slides import save_slide
from histozoo import graph
from histozoo.extraction.features import Features
from histozoo.training.trainer import Trainer
from histozoo_gd_glcm.components import Haralick
from PIL import Image

FAST_OPTIONS = {"method": "haralick+logistic", "settings": {"cost": 1}}


@pytest.fixture(scope="module")
def graded_directory(tiles, tmp_path_factory):
    """Twelve images of four tiles on a blank background, from six patients with one grade each."""
    directory = tmp_path_factory.mktemp("graded")
    pixels = read_tiles(tiles)[1]
    lines = ["slide,grade,patient"]
    for index in range(12):
        image = np.pad(
            make_mosaic(pixels[4 * index : 4 * index + 4], 2), ((0, 150), (150, 150), (0, 0)), constant_values=242
        )
        save_slide(directory / f"field{index}.tif", image, KATHER_MPP, "zlib")
        lines.append(f"field{index},{'low' if index < 6 else 'high'},P{index // 2}")
    (directory / "grades.csv").write_text("\n".join(lines))
    return directory


@pytest.mark.slow
def test_pooling_consistent_across_infer_predict_evaluate(graded_directory, tmp_path):
    sample_sheet = graded_directory / "grades.csv"
    options = {"patch_size": 75, **FAST_OPTIONS}
    (result,) = histozoo.evaluate(sample_sheet, tmp_path / "scores", leave_one_out=True, **options).values()
    assert {level: scores["cases"] for level, scores in result["levels"].items()} == {
        "patch": 192,
        "image": 12,
        "patient": 6,
    }
    assert result["level"] == "image"

    # Training without P0 reproduces the model of the fold that holds out P0.
    lines = sample_sheet.read_text().splitlines()
    (graded_directory / "others.csv").write_text("\n".join(line for line in lines if not line.endswith("P0")))
    histozoo.train(graded_directory / "others.csv", tmp_path / "m.onnx", folds=0, **options)
    slides = [graded_directory / "field0.tif", graded_directory / "field1.tif"]
    test_rows = [row for row in read_table(tmp_path / "scores/images.csv") if row["group"] == "P0"]
    expected = parse_probabilities(test_rows)
    histozoo.predict(tmp_path / "m.onnx", slides, tmp_path / "table.csv", samples=sample_sheet)
    histozoo.infer(tmp_path / "m.onnx", slides, tmp_path / "out", samples=sample_sheet)
    for slide_table, patient_table in [("table.csv", "table.patients.csv"), ("out/summary.csv", "out/patients.csv")]:
        np.testing.assert_allclose(parse_probabilities(read_table(tmp_path / slide_table)), expected, atol=1e-4)
        patient, *other_patients = read_table(tmp_path / patient_table)
        assert {(row["images"], row["class"], row["images_left_out"]) for row in other_patients} <= {("0", "", "2")}
        assert (patient["patient"], patient["images"], patient["class"]) == ("P0", "2", "low")
        np.testing.assert_allclose(parse_probabilities([patient])[0], expected.mean(axis=0), atol=1e-4)


def test_pool_combines_patient_tables(tmp_path):
    (tmp_path / "x50.csv").write_text("patient,images,class,prob_a,prob_b\nP1,3,a,0.6,0.4\nP2,1,a,0.9,0.1\n")
    (tmp_path / "x200.csv").write_text("patient,images,class,prob_b,prob_a\nP2,0,,,\nP1,1,b,0.9,0.1\n")
    assert run_cli("pool", "x50.csv", "x200.csv", "-o", "both.csv", cwd=tmp_path).returncode == 0
    assert [list(row.values()) for row in read_table(tmp_path / "both.csv")] == [
        ["P1", "4", "b", "0.35", "0.65"],
        ["P2", "1", "a", "0.9", "0.1"],
    ]
    (tmp_path / "x200.csv").write_text("patient,images,class,prob_b,prob_a\nP1,1,b,0.9,0.1\n")
    assert "P2" in run_cli("pool", "x50.csv", "x200.csv", "-o", "both.csv", cwd=tmp_path).stderr


def test_resize_model_classifies_entire_image(graded_directory, tmp_path):
    card = histozoo.train(
        graded_directory / "grades.csv", tmp_path / "m.onnx", resize=True, patch_size=64, **FAST_OPTIONS
    )
    assert card.training["patches"] == {"high": 6, "low": 6}
    assert card.patch.field_um == pytest.approx((450 * KATHER_MPP, 600 * KATHER_MPP), rel=1e-3)
    Image.fromarray(load_ihc_image()[:300]).save(tmp_path / "photo.png")
    resized_image = np.asarray(Image.fromarray(load_ihc_image()[:300]).resize((64, 64), Image.Resampling.LANCZOS))
    model = histozoo.load(tmp_path / "m.onnx")
    np.testing.assert_allclose(
        histozoo.predict(model, tmp_path / "photo.png").probabilities, model.classify(resized_image[None])[0], atol=1e-6
    )
    (summary,) = histozoo.infer(model, graded_directory / "field0.tif", tmp_path / "out", mask="none")
    assert (summary.tile_width, summary.tile_height, summary.tiles) == (600, 450, 1)


@pytest.mark.slow
def test_ood_flags_other_stains_not_held_out_slides(tmp_path):
    classes = [path.name for path in get_data_path("kather2016").iterdir()]
    tile_directory = link_kather_tiles(tmp_path / "data", classes, slide_count=8, tiles_per_slide=8)
    (result,) = histozoo.evaluate(tile_directory, tmp_path / "scores", group=SLIDE_PATTERN, **FAST_OPTIONS).values()
    assert result["unfamiliar_share"] < 0.15
    histozoo.train(tile_directory, tmp_path / "m.onnx", group=SLIDE_PATTERN, mpp=KATHER_MPP, folds=0, **FAST_OPTIONS)
    for image, mpp in [(get_data_path("ki67/0.jpg"), 0.5), (next(get_data_path("nissl/images").iterdir()), 0.346)]:
        process = run_cli("infer", tmp_path / "m.onnx", image, "--mpp", mpp, "-o", tmp_path / "out")
        assert "unlike the training data" in process.stdout
        assert histozoo.predict(tmp_path / "m.onnx", image, mpp=mpp).unfamiliarity[0] > 1
    assert [row["mostly_unfamiliar"] for row in read_table(tmp_path / "out/summary.csv")] == ["True", "True"]
    tiles = read_table(tmp_path / "out/0/tiles.csv")
    assert all(row["unfamiliar"] == str(float(row["unfamiliarity"]) > 1) for row in tiles)


def test_ood_score_uses_classifier_embedding(tiles):
    class EmbeddingClassifier(histozoo.Classifier):
        name = "embedding"

        def fit(self, data, context):
            return histozoo.Fitted(graph.trace(lambda features: (features[:, :3], features[:, 3:8]), data.shape))

    monitor = histozoo.Monitor()
    features = Features(Haralick(), load_patches(tiles), monitor)
    trained_model = Trainer(features, EmbeddingClassifier(), 0, monitor).train_model(np.arange(72))
    assert trained_model.ood_graph.graph.input[0].type.tensor_type.shape.dim[1].dim_value == 5
    assert np.median(trained_model.predict(np.arange(72))[1]) < 1


def test_hub_model_loads_by_url(tmp_path):
    snapshot = tmp_path / "hub/models--lab--zoo/snapshots/abc/colon"
    snapshot.mkdir(parents=True)
    (tmp_path / "hub/models--lab--zoo/refs").mkdir()
    (tmp_path / "hub/models--lab--zoo/refs/main").write_text("abc")
    write_mean_colour_model(tmp_path).rename(snapshot / "model.onnx")
    assert (
        "red, green, blue"
        in run_cli("info", "hf://lab/zoo/colon/model.onnx", env=make_offline_environment(tmp_path)).stdout
    )
    assert (
        "Download other.onnx from"
        in run_cli("info", "hf://lab/zoo/other.onnx", env=make_offline_environment(tmp_path)).stderr
    )
    assert run_cli("info", "hf://lab/zoo/../../x", env=make_offline_environment(tmp_path)).returncode == 2
