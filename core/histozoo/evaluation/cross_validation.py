"""Predictions for the test patches, by cross-validating a method or by running a trained model."""

import hashlib
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from histozoo.contract.fitting import FitContext, FloatArray, Fold, IntArray
from histozoo.datasets.patches import Patches, release_pages
from histozoo.datasets.whole_slides import find_patch_rows
from histozoo.evaluation.counts import count_cells_per_image, select_detection_errors
from histozoo.evaluation.protocols import Protocol
from histozoo.evaluation.report.data import FeatureSeparation
from histozoo.evaluation.robustness import predict_under_shifts, select_rows_to_shift
from histozoo.evaluation.separation import find_separating_features
from histozoo.extraction.dense_features import measure_ms_per_cell, sample_training_cells
from histozoo.model.loading import Model
from histozoo.model.pooling import TilePool
from histozoo.model.runner import Runner
from histozoo.model.sampling import MapSampler
from histozoo.model.selftest import self_test_patches
from histozoo.training.ood import OOD_THRESHOLD
from histozoo.training.trainer import Trainer
from histozoo.utils.files import write_atomically
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor
from histozoo.zoo.registry import MethodConfig

MIN_TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class HeldOutPredictions:
    """One method's predictions. The per-patch arrays have one row for each time that a patch was tested."""

    rows: IntArray
    folds: IntArray
    probabilities: FloatArray
    ood_scores: FloatArray
    ood_threshold: float | None
    ms_per_patch: float
    fit_seconds: float | None
    settings: Mapping[str, Any]
    feature_separations: list[FeatureSeparation]
    image_probabilities: np.ndarray
    """For each patch, the probabilities pooled over all tiles of its image, or the patch's if images are not tiled."""
    aggregator_names: np.ndarray
    """The name of each fold's aggregator, for the folds that have one."""
    shift_predictions: np.ndarray
    """The result of `predict_under_shifts`."""
    is_augmented: np.ndarray
    """For each fold, whether it was trained with stain augmentation."""
    cell_counts: np.ndarray
    """The result of `count_cells_per_image`."""
    detection_errors: np.ndarray
    detection_error_pixels: np.ndarray
    """The detector's errors in the test images, in the format of `FullyAnnotatedCells`."""


def compute_data_digest(patches: Patches, protocol: Protocol) -> str:
    """Hash the pixels, labels, groups and folds."""
    cell_digests = patches.fully_annotated.patches.digests if patches.fully_annotated else []
    digest = hashlib.sha256(b"".join([*patches.digests, *cell_digests]) + repr(patches.class_names).encode())
    fold_rows = chain.from_iterable(protocol.folds)
    for indices in (patches.labels, patches.image_group_ids, patches.patient_group_ids, *fold_rows):
        digest.update(b"|" if indices is None else indices.astype("<i8").tobytes() + b"|")
    if slides := patches.whole_slides:
        digest.update(b"|".join(map(slides.compute_digest, range(len(patches.dataset.samples)))))
    return digest.hexdigest()


def cross_validate_method(
    trainer: Trainer, method_config: MethodConfig, protocol: Protocol, cache_directory: Path
) -> HeldOutPredictions:
    """Train and test on each fold of `protocol`.

    Each fold's result is cached in `cache_directory`, keyed by the code, the settings, the data and the folds.
    """
    patches = trainer.features.patches
    data_digest = compute_data_digest(patches, protocol)
    key = f"{trainer.fit_key} {data_digest} {patches.card_fields} {patches.detector_digest}".encode()
    index_arrays = (
        patches.images,
        patches.region_group_ids,
        patches.fully_annotated.patches.images if patches.fully_annotated else None,
    )
    key += b"|".join(indices.tobytes() for indices in index_arrays if indices is not None)
    prefix = hashlib.sha256(key).hexdigest()[:24]
    results = []
    shift_rows = select_rows_to_shift(patches, protocol.folds, is_dense=bool(trainer.features.sampler))
    with trainer.monitor.stage(f"Evaluating {method_config.name}", len(protocol.folds), "fold") as advance:
        for fold_index, fold in enumerate(protocol.folds):
            path = cache_directory / f"{prefix}-{fold_index}.npz"
            results.append(_evaluate_fold(trainer, fold, shift_rows[fold_index], path, is_timed=fold_index == 0))
            advance(1)

    def concatenate_folds(name: str) -> np.ndarray:
        return np.concatenate([result[name] for result in results])

    return HeldOutPredictions(
        rows=np.concatenate([fold.validation for fold in protocol.folds]),
        folds=np.repeat(np.arange(len(results)), [len(fold.validation) for fold in protocol.folds]),
        ood_threshold=OOD_THRESHOLD,
        ms_per_patch=float(results[0]["ms_per_patch"]),
        fit_seconds=float(np.mean([result["fit_seconds"] for result in results])),
        settings=method_config.settings,
        feature_separations=find_separating_features(trainer.features),
        probabilities=concatenate_folds("probabilities"),
        ood_scores=concatenate_folds("ood_scores"),
        image_probabilities=concatenate_folds("image_probabilities"),
        aggregator_names=concatenate_folds("aggregator_names"),
        shift_predictions=concatenate_folds("shift_predictions"),
        is_augmented=concatenate_folds("is_augmented"),
        cell_counts=concatenate_folds("cell_counts"),
        detection_errors=concatenate_folds("detection_errors"),
        detection_error_pixels=concatenate_folds("detection_error_pixels"),
    )


def _evaluate_fold(trainer: Trainer, fold: Fold, shift_rows: IntArray, path: Path, is_timed: bool) -> dict[str, Any]:
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as cached_result:
        return dict(cached_result)
    patches = trainer.features.patches.apply_fine_tuning(fold.training, FitContext(trainer.seed, trainer.monitor))
    trainer = trainer.copy_for_patches(patches)
    start_time = time.perf_counter()
    trained = trainer.train_model(fold.training)
    fit_seconds = time.perf_counter() - start_time
    probabilities, ood_scores = trained.predict(fold.validation)

    def classify_rows(other_patches: Patches, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        other_trainer = trainer.copy_for_patches(other_patches)
        other_trained = replace(trained, features=other_trainer.features, colour_features=other_trainer.colour_features)
        return other_trained.predict(rows)

    result = {
        "probabilities": probabilities,
        "ood_scores": ood_scores,
        "image_probabilities": _compute_image_probabilities(
            patches, fold.validation, probabilities, trained.predict_slides
        ),
        "aggregator_names": np.array([trained.aggregation.settings["name"]] if trained.aggregation else [], str),
        "shift_predictions": predict_under_shifts(patches, shift_rows, classify_rows, trainer.monitor),
        "is_augmented": [trained.fitted.notes["stain_augmentation"]],
        "cell_counts": count_cells_per_image(
            patches, fold.validation, classify_rows, patches.class_names, OOD_THRESHOLD
        ),
        "ms_per_patch": (
            _measure_ms_per_patch(Runner(trained.build_graph().SerializeToString()), patches, trainer.features.sampler)
            if is_timed
            else np.nan
        ),
        "fit_seconds": fit_seconds,
        **select_detection_errors(patches, fold.validation),
    }
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **{key: np.asarray(values) for key, values in result.items()})
    trainer.remove_checkpoints()
    return result


def evaluate_model(model: Model, patches: Patches, monitor: Monitor) -> HeldOutPredictions:
    def score_rows(source: Patches, rows: IntArray) -> list[FloatArray]:
        batch_size = model.runner.batch_size
        results = []
        inputs = sample_training_cells(sampler, source) if sampler else source.pixels
        with monitor.stage(f"Evaluating {model.path.name}", len(rows), "patch") as advance:
            batches = np.split(rows, range(batch_size, len(rows), batch_size))
            for result in ordered_map(lambda batch: model.score(inputs[batch]), batches):
                results.append(result)
                advance(len(result[0]))
                release_pages(source.pixels)
        return list(map(np.concatenate, zip(*results, strict=True)))

    def classify_rows(source: Patches, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        probabilities, ood_scores, _ = score_rows(source, rows)
        return probabilities, ood_scores

    def predict_slides(images: Sequence[int]) -> np.ndarray:
        slides = patches.whole_slides
        batch_size = model.runner.batch_size
        slide_probabilities = []
        assert slides
        with monitor.stage("Classifying whole images", len(images), "image") as advance:
            for image in images:
                sampled_rows = find_patch_rows(patches.images, image)
                skipped_evidence = ordered_map(
                    lambda tiles: model.score(tiles)[2], slides.iter_skipped_tiles(image, batch_size)
                )
                tile_evidence = np.concatenate([evidence[sampled_rows], *skipped_evidence])
                pool = TilePool(model.aggregator, len(card.class_names))
                pool.add_tiles(tile_evidence, slides.get_areas(image))
                slide_probabilities.append(pool.compute_probabilities())
                advance(1)
        return np.array(slide_probabilities)

    card = model.card
    sampler = MapSampler.from_card(card)
    rows = np.arange(len(patches.labels))
    probabilities, ood_scores, evidence = score_rows(patches, rows)
    (shift_rows,) = select_rows_to_shift(patches, [Fold(rows[:0], rows)], is_dense=bool(sampler))
    detection_errors = select_detection_errors(patches, rows)
    return HeldOutPredictions(
        rows=rows,
        folds=np.zeros_like(rows),
        probabilities=probabilities,
        ood_scores=ood_scores,
        ood_threshold=card.unfamiliarity_threshold,
        ms_per_patch=_measure_ms_per_patch(model.runner, patches, sampler),
        fit_seconds=None,
        settings=card.settings,
        feature_separations=[],
        image_probabilities=_compute_image_probabilities(patches, rows, probabilities, predict_slides),
        aggregator_names=np.array([], str),
        shift_predictions=predict_under_shifts(patches, shift_rows, classify_rows, monitor),
        is_augmented=np.array([], bool),
        cell_counts=count_cells_per_image(patches, rows, classify_rows, card.class_names, card.unfamiliarity_threshold),
        detection_errors=detection_errors["detection_errors"],
        detection_error_pixels=detection_errors["detection_error_pixels"],
    )


def _compute_image_probabilities(
    patches: Patches, rows: IntArray, probabilities: FloatArray, predict_slides: Callable[[list[int]], np.ndarray]
) -> np.ndarray:
    if not patches.whole_slides:
        return probabilities
    images, image_indices = np.unique(patches.images[rows], return_inverse=True)
    return predict_slides(images.tolist())[image_indices]


def _measure_ms_per_patch(runner: Runner, patches: Patches, sampler: MapSampler | None) -> float:
    """Return the fastest time per patch of the complete graph on one core, without the time of cell detection."""
    if sampler:
        return measure_ms_per_cell(sampler, runner, patches)
    batch = np.array(patches.pixels[: runner.batch_size]) if patches.has_pixels else self_test_patches(patches.spec)
    durations = list[float]()
    while len(durations) < 2 or sum(durations) < MIN_TIMING_SECONDS:
        start_time = time.perf_counter()
        runner.run_patches(batch)
        durations.append(time.perf_counter() - start_time)
    return 1000 * min(durations) / len(batch)
