"""`evaluate`: absence of leakage, protocols, metrics against scikit-learn's, resuming, and the report."""

import json
import re
import shutil
from collections import defaultdict
from html.parser import HTMLParser

import histozoo
import numpy as np
import pytest
from helpers.commands import run_cli
from helpers.data import KATHER_MPP, SLIDE_PATTERN, get_data_path, link_kather_tiles, load_patches, read_tiles
from helpers.files import parse_probabilities, read_table
from histozoo.evaluation.metrics import compute_resampled_scores, draw_resample_counts
from histozoo.evaluation.report.data import Cases
from histozoo.extraction.features import Features
from histozoo.training.trainer import Trainer
from PIL import Image, ImageOps
from sklearn import metrics as oracle

FAST_OPTIONS = {"method": "haralick+logistic", "settings": {"cost": 1}}


@pytest.mark.slow
def test_random_labels_score_at_chance_only_when_grouped(tmp_path):
    # Each GlaS image represents one slide, and is cut into twelve tiles.
    rng = np.random.default_rng(0)
    paths = sorted(get_data_path("glas").glob("train_*.jpg"))[:40]
    for path, label in zip(paths, rng.permutation(["a", "b"] * 20), strict=True):
        (tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
        tint = rng.uniform(0.6, 1, 3)  # simulates a separate staining batch
        pixels = (np.asarray(Image.open(path)) * tint).astype(np.uint8)
        for index, (y, x) in enumerate(np.ndindex(3, 4)):
            Image.fromarray(pixels[y * 96 :, x * 96 :][:96, :96]).save(
                tmp_path / "data" / label / f"{path.stem}-{index}.png"
            )
    options = {"method": "sml+svm", "settings": {"cost": 10, "gamma": 1}}
    grouped_scores = histozoo.evaluate(tmp_path / "data", tmp_path / "grouped", group=r"train_(\d+)", **options)[
        "sml+svm"
    ]
    options["stain_augmentation"] = "never"  # augmentation would hide much of the leaking tint
    ungrouped_scores = histozoo.evaluate(tmp_path / "data", tmp_path / "mixed", group="none", **options)["sml+svm"]
    assert grouped_scores["intervals"]["accuracy"][0] < 0.5 < grouped_scores["intervals"]["accuracy"][1]
    assert ungrouped_scores["accuracy"] > max(
        grouped_scores["intervals"]["accuracy"][1], grouped_scores["accuracy"] + 0.2
    )
    assert "not grouped by patient" in (tmp_path / "mixed/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gd-glcm", "haralick+pnn", "haralick+svm", "haralick+logistic", "cmb-cnn"])
def test_fit_reads_no_test_group(tiles, tmp_path, monkeypatch, method):
    active_fits = []
    groups_per_fit = []
    original_train_model = Trainer.train_model
    original_read = Features.read

    def spy_train_model(self, *arguments):
        active_fits.append(set())
        trained = original_train_model(self, *arguments)
        groups_per_fit.append(active_fits.pop())
        return trained

    def spy_read(self, rows, augment=None):
        assert active_fits or augment is None
        for groups in active_fits:
            groups.update(self.patches.group_names[group] for group in self.patches.groups[rows])
        return original_read(self, rows, augment)

    monkeypatch.setattr(Trainer, "train_model", spy_train_model)
    monkeypatch.setattr(Features, "read", spy_read)
    settings = {"cmb-cnn": {"epochs": 2}, "haralick+pnn": {"max_features": 2}}.get(method)
    histozoo.evaluate(
        tiles, tmp_path, method=method, settings=settings, group=SLIDE_PATTERN, folds=2, mpp=0.5, model_mpp=2
    )
    table = read_table(tmp_path / "predictions.csv")
    assert len(groups_per_fit) == 2
    for fold, accessed_groups in enumerate(groups_per_fit):
        assert accessed_groups == {row["group"] for row in table} - {
            row["group"] for row in table if row["fold"] == str(fold)
        }


@pytest.mark.slow
def test_predictions_independent_of_test_labels(tiles, tmp_path):
    relabelled_directory = shutil.copytree(tiles, tmp_path / "swapped")
    moved_paths = list(relabelled_directory.glob("02_STROMA/*HE-03*"))
    for path in moved_paths:
        path.rename(relabelled_directory / "04_LYMPHO" / path.name)
    results = []
    for data in (tiles, relabelled_directory):
        histozoo.evaluate(data, tmp_path / f"out-{data.name}", group=SLIDE_PATTERN, leave_one_out=True, **FAST_OPTIONS)
        rows = [row for row in read_table(tmp_path / f"out-{data.name}/predictions.csv") if row["group"] == "03"]
        results.append(parse_probabilities(sorted(rows, key=lambda row: row["path"].rpartition("/")[2])))
    assert moved_paths
    np.testing.assert_allclose(*results, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "fold_count", "tests_per_patch"),
    [
        ({"folds": 3}, 3, 1),
        ({"folds": 2, "repeats": 3}, 6, 3),
        ({"leave_one_out": True}, None, 1),
        ({"bootstrap": 6}, 6, None),
    ],
)
def test_protocol_separates_groups_and_saves_folds(tiles, tmp_path, options, fold_count, tests_per_patch):
    (result,) = histozoo.evaluate(tiles, tmp_path, group=SLIDE_PATTERN, **options, **FAST_OPTIONS).values()
    groups_by_fold = defaultdict(lambda: defaultdict(set))
    fold_rows = read_table(tmp_path / "folds.csv")
    for row in fold_rows:
        groups_by_fold[row["fold"]][row["role"]].add(row["group"])
    all_groups = {row["group"] for row in fold_rows}
    assert len(groups_by_fold) == (fold_count or len(all_groups))
    assert all(
        groups_by_role["test"] and groups_by_role["training"] == all_groups - groups_by_role["test"]
        for groups_by_role in groups_by_fold.values()
    )
    assert len({frozenset(groups_by_role["test"]) for groups_by_role in groups_by_fold.values()}) > 2
    table = read_table(tmp_path / "predictions.csv")
    if tests_per_patch:
        assert len(table) == 72 * tests_per_patch
        assert result["accuracy"] == pytest.approx(np.mean([row["class"] == row["label"] for row in table]), abs=1e-5)
    else:
        assert max(int(row["times"]) for row in fold_rows) > 1


def test_resampled_scores_match_sklearn():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=300)
    group_ids = rng.integers(9, size=300)
    probabilities = (rng.dirichlet([1, 1, 1], 300) + 0.3 * np.eye(3)[labels]).round(1)  # with many ties
    cases = Cases(np.arange(300), group_ids * 0, labels, probabilities, np.ones(300), group_ids)
    counts = draw_resample_counts(9, 0)
    scores = compute_resampled_scores(cases, counts)
    for resample in (0, 17):
        rows = np.arange(300).repeat(counts[resample][group_ids])
        true_labels = labels[rows]
        predicted = cases.predicted_labels[rows]
        precision, recall, f1, _ = oracle.precision_recall_fscore_support(true_labels, predicted, average=None)
        expected = {
            "sensitivity": recall,
            "specificity": [oracle.recall_score(true_labels != label, predicted != label) for label in range(3)],
            "precision": precision,
            "f1": f1,
            "auc": [oracle.roc_auc_score(true_labels == label, probabilities[rows, label]) for label in range(3)],
        }
        for name, values in expected.items():
            np.testing.assert_allclose(scores.per_class[name][resample], values)
        assert scores.overall["balanced_accuracy"][resample] == pytest.approx(
            oracle.balanced_accuracy_score(true_labels, predicted)
        )


def test_resume_after_interrupt(tiles, tmp_path, monkeypatch):
    fits = []
    original_train_model = Trainer.train_model

    def interrupt_third_fit(self, rows):
        fits.append(rows)
        if len(fits) == 3:
            raise KeyboardInterrupt
        return original_train_model(self, rows)

    options = {"group": SLIDE_PATTERN, "folds": 4, **FAST_OPTIONS}
    histozoo.evaluate(tiles, tmp_path / "unbroken", **options)
    monkeypatch.setattr(Trainer, "train_model", interrupt_third_fit)
    with pytest.raises(KeyboardInterrupt):
        histozoo.evaluate(tiles, tmp_path / "out", **options)
    assert not (tmp_path / "out/metrics.json").exists()
    histozoo.evaluate(tiles, tmp_path / "out", **options)
    assert len(fits) == 5
    assert read_table(tmp_path / "out/predictions.csv") == read_table(tmp_path / "unbroken/predictions.csv")
    histozoo.evaluate(tiles, tmp_path / "out", **options | {"settings": {"cost": 2}})
    assert len(fits) == 9
    with pytest.raises(histozoo.HistozooError, match="--overwrite"):
        histozoo.evaluate(tiles, tmp_path / "out", **options | {"folds": 3})


def test_missing_groups_error_lists_remedies(tiles, tmp_path):
    process = run_cli("evaluate", tiles, "--method", "gd-glcm", "-o", tmp_path / "out")
    assert process.returncode == 1
    assert all(hint in process.stderr for hint in ("--group 'patient", "--samples", "--group none"))
    assert not (tmp_path / "out").exists()


def test_model_evaluation_rejects_rotated_training_image(tiles, tmp_path):
    model = tmp_path / "m.onnx"
    histozoo.train(tiles, model, mpp=KATHER_MPP, **FAST_OPTIONS)
    test_directory = link_kather_tiles(tmp_path / "new", classes=("04_LYMPHO", "07_ADIPOSE"), tiles_per_slide=9)
    for path in read_tiles(tiles)[0]:
        (test_directory / path.parent.name / path.name).unlink(missing_ok=True)
    result = histozoo.evaluate(test_directory, tmp_path / "out", model=model, group=SLIDE_PATTERN)["m.onnx"]
    paths = read_tiles(test_directory)[0]
    is_correct = [
        actual == path.parent.name for actual, path in zip(histozoo.predict(model, paths).classes, paths, strict=True)
    ]
    assert result["accuracy"] == pytest.approx(np.mean(is_correct), abs=1e-5)
    Image.open(next(tiles.glob("04_LYMPHO/*"))).rotate(90).save(test_directory / "04_LYMPHO/renamed-HE-99.png")
    with pytest.raises(histozoo.HistozooError, match=r"trained on 1 of these images(.|\n)*renamed"):
        histozoo.evaluate(test_directory, tmp_path / "refused", model=model, group=SLIDE_PATTERN)
    assert not (tmp_path / "refused").exists()


def test_duplicates_reported_and_grouped(tiles, tmp_path):
    data = shutil.copytree(tiles, tmp_path / "data")
    first_path, second_path = sorted(data.glob("02_STROMA/*"))[:2]
    ImageOps.mirror(Image.open(first_path).rotate(90)).save(data / "02_STROMA/copy-HE-77.jpg", quality=80)
    shutil.copy(second_path, data / "04_LYMPHO")
    patches = load_patches(data, group=SLIDE_PATTERN)
    label_warning, group_warning = patches.warnings
    assert "two labels" in label_warning
    assert label_warning.count(second_path.name) == 2
    assert re.search(rf"two groups.*\n.*{re.escape(first_path.name)}.*copy-HE-77", group_warning)
    assert len(set(patches.image_group_ids)) == 72
    assert len(set(patches.patient_group_ids)) == len(patches.group_names) - 1


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_cli_comparison_and_escaped_report(tiles, tmp_path):
    data = shutil.copytree(tiles, tmp_path / "data")
    name = "=<script>$x^{$ & 壊死"
    (data / "02_STROMA").rename(data / name)
    methods = ["haralick+logistic", "gd-glcm"]
    flags = ["--method", ",".join(methods), "--group", SLIDE_PATTERN, "--folds", 3, "--set", "cost=1"]
    process = run_cli("evaluate", data, *flags, "-o", tmp_path / "out")
    assert (process.returncode, process.stderr) == (0, "")
    results = json.loads((tmp_path / "out/metrics.json").read_text())
    first_result, second_result = (results[method] for method in methods)
    assert first_result["differences"]["gd-glcm"]["accuracy"] == pytest.approx(
        first_result["accuracy"] - second_result["accuracy"], abs=1e-5
    )
    table = read_table(tmp_path / "out/predictions.csv")
    assert [(row["path"], row["fold"]) for row in table[:72]] == [(row["path"], row["fold"]) for row in table[72:]]
    assert f"'{name}" in {row["label"] for row in table}
    page = ParsedPage((tmp_path / "out/report.html").read_text())
    assert "script" not in page.tags
    assert all(address.startswith(("data:image/", "#")) for address in page.urls)
    for text in (name, "Ranking", "Confusion matrix", "per patient or slide", "most confident errors", "d1_0deg_"):
        assert text in page.text
