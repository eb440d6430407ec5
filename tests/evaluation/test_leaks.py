"""Scores are not inflated by a patient in both training and test sets, by duplicate images, or by stale results."""

import json

import histozoo
import numpy as np
import pytest
import shapely
from click.testing import CliRunner
from helpers.commands import install_plugin, run_cli
from helpers.data import read_dataset
from helpers.patches import make_mosaic
from histozoo import DataOptions, Drawn, HistozooError
from histozoo.annotations.writing import write_annotations
from histozoo.cli.commands import cli as commands
from PIL import Image
from sklearn.model_selection import GroupKFold, cross_val_score

PATIENT_COUNT = 40
TILES_PER_PATIENT = 3
TILE_SIZE = 32
SETTINGS_BY_METHOD = {
    "haralick+lda": {},
    "haralick+logistic": {},
    "haralick+mlp": {},
    "haralick+pnn": {"exhaustive": 1, "max_features": 3},
    "haralick+shallow": {},
    "haralick+svm": {},
    "pixels+cnn": {"epochs": 3},
    "tfts+lstm": {"epochs": 3, "units": 8},
}
FAST_OPTIONS = {"method": "haralick+lda", "settings": {"shrinkage": 1}}


def generate_patient_tiles(patient_count=PATIENT_COUNT):
    """Return shifted, noisy views of a texture that is unique to each patient."""
    rng = np.random.default_rng(0)
    tiles = []
    for _ in range(patient_count):
        texture = np.tile(rng.uniform(20, 200, (8, 8, 1)), (TILE_SIZE // 8, TILE_SIZE // 8, 3)) * [1, 0.6, 1]
        tiles += [
            np.roll(texture, 2 * shift, (0, 1)) + rng.uniform(0, 8, texture.shape) for shift in range(TILES_PER_PATIENT)
        ]
    return np.array(tiles, np.uint8)


def save_annotated_image(path, pixels, labels):
    """Save `pixels`, with one annotated row of tiles for each of `labels`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    # The gap prevents adjacent regions of one class from merging.
    boxes = [
        shapely.box(0, row * TILE_SIZE, pixels.shape[1], row * TILE_SIZE + TILE_SIZE - 1) for row in range(len(labels))
    ]
    write_annotations(path.with_suffix(".geojson"), list(map(Drawn, boxes, labels, strict=True)))


@pytest.fixture(scope="module")
def shuffled_dataset(tmp_path_factory):
    """One set of tiles and labels in three layouts: annotated slides by patient, a table, and regions of one slide."""
    directory = tmp_path_factory.mktemp("shuffled")
    tiles = generate_patient_tiles()
    labels = np.random.default_rng(0).permutation(["a", "b"] * (PATIENT_COUNT // 2)).tolist()
    rows = []
    for index, tile in enumerate(tiles):
        patient = index // TILES_PER_PATIENT
        save_annotated_image(directory / f"slides/patient{patient}/{index}.png", tile, [labels[patient]])
        Image.fromarray(tile).save(directory / f"{index}.png")
        rows.append(f"{index}.png,{labels[patient]},{patient}")
    (directory / "labels.csv").write_text("\n".join(["image,label,Patient No.", *rows]))
    save_annotated_image(directory / "one/slide.png", make_mosaic(tiles, TILES_PER_PATIENT), labels)
    return directory, tiles, np.repeat(labels, TILES_PER_PATIENT)


def measure_accuracy(interface, method, shuffled_dataset, output_directory):
    directory, tiles, labels = shuffled_dataset
    settings = SETTINGS_BY_METHOD[method]
    options = {"method": method, "settings": settings, "folds": 2, "patch_size": TILE_SIZE}
    match interface:
        case "train":
            return histozoo.train(directory / "slides", output_directory / "m.onnx", **options).scores.balanced_accuracy
        case "one slide":
            card = histozoo.train(directory / "one", output_directory / "m.onnx", **options)
            assert card.scores is None
            return card.training["balanced_accuracy_within_its_one_slide"]
        case "evaluate":
            return histozoo.evaluate(directory / "slides", output_directory, **options)[method]["accuracy"]
        case "command":
            flags = [f"--method={method}", "--folds=2", *(f"--set={key}={value}" for key, value in settings.items())]
            arguments = ["train", str(directory / "labels.csv"), "-o", str(output_directory / "m.onnx"), *flags]
            output = CliRunner().invoke(commands, arguments, catch_exceptions=False).output
            return float(output.partition("Score: accuracy ")[2].partition("%")[0]) / 100
        case "estimator":
            estimator = histozoo.MethodClassifier(method, settings)
            groups = np.arange(len(tiles)) // TILES_PER_PATIENT
            folds = GroupKFold(2)
            return cross_val_score(estimator, tiles, labels, groups=groups, cv=folds, params={"groups": groups}).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interface", "method"),
    [("train", method) for method in SETTINGS_BY_METHOD]
    # The other interfaces share the fitting code, so they use only the classifier that both selects and tunes.
    + [(interface, "haralick+pnn") for interface in ("one slide", "evaluate", "command", "estimator")],
)
def test_shuffled_labels_score_at_chance(shuffled_dataset, tmp_path, method, interface):
    # With 40 patients, the accuracy at chance has a standard deviation of 0.08.
    assert measure_accuracy(interface, method, shuffled_dataset, tmp_path) == pytest.approx(0.5, abs=0.2)


def test_shuffled_dataset_detects_leak_and_covers_classifiers(shuffled_dataset, tmp_path):
    options = {"group": "file", "patch_size": TILE_SIZE, **FAST_OPTIONS}
    assert histozoo.train(shuffled_dataset[0] / "slides", tmp_path / "m.onnx", **options).scores.accuracy > 0.8
    classifiers = {
        component["name"] for component in histozoo.methods(pieces=True) if component["role"] == "classifier"
    }
    assert classifiers == {method.partition("+")[2] for method in SETTINGS_BY_METHOD}


def read_groups(data, **options):
    return [sample.group for sample in read_dataset(data, DataOptions(**options)).samples]


def save_tiles(directory, names):
    for name, tile in zip(names, generate_patient_tiles(len(names))[::TILES_PER_PATIENT], strict=True):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(tile).save(directory / name)


def save_slides(directory, names):
    for name in names:
        save_annotated_image(
            directory / name, make_mosaic(generate_patient_tiles(2)[::TILES_PER_PATIENT], 1), ["a", "b"]
        )


def save_table(directory, column_names, rows, names=("a.png", "b.png", "c.png", "d.png")):
    save_tiles(directory, names)
    lines = [f"{name},{label},{row}" for name, label, row in zip(names, "xyxy", rows, strict=True)]
    (directory / "labels.csv").write_text("\n".join([f"image,label,{column_names}", *lines]))
    return directory / "labels.csv"


@pytest.mark.parametrize("path_template", ["patient{}/{}.png", "colon/Rat {}/HE/{}.png", "patient{}_{}.png"])
def test_annotated_slides_grouped_by_path(tmp_path, path_template):
    save_slides(tmp_path, [path_template.format(patient, slide) for patient in (1, 2) for slide in "ab"])
    first, second, third, fourth = read_groups(tmp_path)
    assert first == second != third == fourth


@pytest.mark.parametrize("column_name", ["Patient No.", "Animal #", "PatientNumber"])
def test_patient_column_name_variants(tmp_path, column_name):
    assert read_groups(save_table(tmp_path, column_name, "1122")) == ["1", "1", "2", "2"]


@pytest.mark.parametrize(("other_column", "group"), [("Age", None), ("Block", "Block"), ("Case", None)])
def test_unused_patient_like_column_error(tmp_path, other_column, group):
    table = save_table(tmp_path, f"Patient pseudonym,{other_column}", ["Ash,1", "Ash,2", "Elm,3", "Elm,4"])
    with pytest.raises(HistozooError, match="'Ash', in the column 'Patient pseudonym'"):
        read_groups(table, group=group)
    assert read_groups(table, group="Patient pseudonym") == ["Ash", "Ash", "Elm", "Elm"]


def test_patient_attribute_columns_are_not_groups(tmp_path):
    table = save_table(tmp_path, "Patient,Patient age,Patient group", ["1,60,A", "2,60,A", "3,70,B", "4,70,B"])
    assert read_groups(table) == ["1", "2", "3", "4"]


def test_unused_patient_like_directory_error(tmp_path):
    save_slides(tmp_path / "slides", ["P01/a.png", "P01/b.png", "P02/c.png", "P02/d.png"])
    with pytest.raises(HistozooError, match="'P01', in the folders of level 1"):
        read_groups(tmp_path / "slides")
    assert read_groups(tmp_path / "slides", group="folder") == ["p01", "p01", "p02", "p02"]
    table = save_table(
        tmp_path, "Block", "1234", [f"patient{index // 2 + 1}/{name}/{name}.png" for index, name in enumerate("abcd")]
    )
    for group in ("Block", r"(\w)\.png"):
        with pytest.raises(HistozooError, match="'patient1', in the patient folders"):
            read_groups(table, group=group)


@pytest.mark.parametrize("levels", [("40X", "100X"), ("images", "images")])
def test_magnification_and_image_directories_are_not_groups(tmp_path, levels):
    subdirectories = [f"{label}/{level}" for label in "xy" for level in levels]
    save_tiles(
        tmp_path / "named",
        [
            f"{subdirectory}/{patient}/{index}.png"
            for index, subdirectory in enumerate(subdirectories)
            for patient in ("P1", "P2")
        ],
    )
    samples = read_dataset(tmp_path / "named", DataOptions()).samples
    assert {(sample.path.parent.name, sample.group) for sample in samples} == {("P1", "p1"), ("P2", "p2")}
    save_tiles(
        tmp_path / "bare", [f"{subdirectory}/{number}.png" for number, subdirectory in enumerate(subdirectories)]
    )
    assert read_groups(tmp_path / "bare") == [None] * 4


def test_jpeg_copies_of_training_tiles_rejected(tiles, tmp_path):
    for index, path in enumerate(sorted(tiles.glob("0[24]*/*"))[::2]):
        directory = tmp_path / ("unseen" if index % 2 else "seen") / path.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(directory / f"{index}.png")
    model = tmp_path / "m.onnx"
    histozoo.train(tmp_path / "seen", model, **FAST_OPTIONS)
    for path in list(tmp_path.glob("*seen/*/*.png")):
        Image.open(path).save(path.with_suffix(".jpg"), quality=75)
        path.unlink()
    with pytest.raises(HistozooError, match="trained on 12 of these images or on copies"):
        histozoo.evaluate(tmp_path / "seen", tmp_path / "out", model=model)
    histozoo.evaluate(tmp_path / "unseen", tmp_path / "out", model=model)
    assert len((tmp_path / "out/predictions.csv").read_text().splitlines()) == 1 + 12


PLUGIN_SOURCE = '''
import os

import histozoo
from histozoo import graph


class Brightness(histozoo.FeatureExtractor):
    """The mean of each channel."""

    name = "brightness"

    def graph(self, patch):
        return graph.trace(lambda pixels: pixels.mean((2, 3)).flatten(), patch)


class Threshold(histozoo.Classifier):
    """Bright is the second class."""

    name = "threshold"

    def fit(self, data, context):
        sign = 1 * float(os.environ["SIGN"])
        weights = [[-sign, sign]] * 3
        return histozoo.Fitted(graph.trace(lambda values: (values - 128) @ weights, data.shape))


@histozoo.hookimpl
def histozoo_extractors():
    return [Brightness]


@histozoo.hookimpl
def histozoo_classifiers():
    return [Threshold]
'''


@pytest.mark.slow
def test_plugin_code_change_invalidates_fold_cache(tmp_path):
    for index, tile in enumerate(generate_patient_tiles(12)[::TILES_PER_PATIENT]):
        directory = tmp_path / "data" / "ab"[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(tile // 2 + np.uint8(index % 2 * 128)).save(directory / f"{index}.png")
    environment = install_plugin(tmp_path, "changing", PLUGIN_SOURCE)

    def evaluate_accuracy(sign, *flags):
        arguments = ["--method=brightness+threshold", "--group=file", "--folds=2", "-o", tmp_path / "out", *flags]
        process = run_cli("evaluate", tmp_path / "data", *arguments, env=environment | {"SIGN": sign})
        assert process.returncode == 0, process.stderr
        return json.loads((tmp_path / "out/metrics.json").read_text())["brightness+threshold"]["accuracy"]

    assert evaluate_accuracy("1") == 1
    (tmp_path / "changing.py").write_text(PLUGIN_SOURCE.replace("sign = 1", "sign = -1"))
    assert evaluate_accuracy("1") == 0
    # The cache key cannot include a plugin's external inputs, so --overwrite must discard all cached folds.
    assert evaluate_accuracy("-1", "--overwrite") == 1
