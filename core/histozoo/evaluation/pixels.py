"""Scoring pixel classifiers by the Dice coefficient, over all labelled pixels of the test images."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import shapely

from histozoo.annotations.regions import rasterize_region
from histozoo.contract.fitting import FloatArray, IntArray
from histozoo.datasets.images import DatasetImages
from histozoo.evaluation.counts import compute_concordance, compute_limits_of_agreement
from histozoo.evaluation.metrics import Float64Array, compute_confusion_scores, draw_resample_counts, summarise_scores
from histozoo.evaluation.protocols import Protocol
from histozoo.evaluation.report.data import PixelResult
from histozoo.evaluation.report.plots import render_overlays
from histozoo.model.card import PixelLayout
from histozoo.model.loading import Model
from histozoo.model.runner import Runner
from histozoo.slides.slide import Slide
from histozoo.tasks.pixel.features import make_window_grid
from histozoo.tasks.pixel.grid import WindowGrid
from histozoo.tasks.pixel.positions import PixelPatches, Runs, find_runs
from histozoo.training.pixels import PixelTrainer
from histozoo.utils.colours import Colour
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.parallel import count_workers_per_task, ordered_map

MAX_RENDERED_IMAGE_COUNT = 200

type MapFunction = Callable[[WindowGrid, int, int], list[FloatArray]]
type Head = Callable[..., list[FloatArray]]


class PixelPredictions(NamedTuple):
    confusions: Float64Array
    """`[images, labelled class, predicted class]` in full-resolution pixels, averaged over the folds that test each."""
    overlays: dict[int, list[str]]
    """For some images, the result of `render_overlays`."""
    seconds_per_window: float
    window_area_mm2: float | None
    fit_seconds: float | None
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class PixelScorer:
    patches: PixelPatches
    class_names: list[str]
    colours: Sequence[Colour]
    class_indices: Mapping[str, int]
    """The index in `class_names` of each class of the annotations."""

    def cross_validate(
        self, trainer: PixelTrainer, protocol: Protocol, name: str, settings: Mapping[str, Any]
    ) -> PixelPredictions:
        """Fit every fold first, so that the extractor runs once on each window however many folds test it."""
        heads: list[list[Head]] = [[] for _ in self.patches.dataset.samples]
        start_time = time.perf_counter()
        with trainer.monitor.stage(f"Evaluating {name}", len(protocol.folds), "fold") as advance:
            for fold in protocol.folds:
                runner = Runner(trainer.train_pixel_model(fold.training).build_head().SerializeToString())
                for image in np.unique(self.patches.images[fold.validation]).tolist():
                    heads[image].append(runner.run_single_batch)
                trainer.remove_checkpoints()
                advance(1)
        fit_seconds = round((time.perf_counter() - start_time) / len(protocol.folds), 2)
        features = trainer.features
        predictions = self._score_images(features.spec, features.layout, features.compute_maps, heads)
        return predictions._replace(fit_seconds=fit_seconds, settings=settings)

    def score_model(self, model: Model) -> PixelPredictions:
        card = model.card
        assert card.pixel_layout

        def compute_maps(grid: WindowGrid, row: int, column: int) -> list[FloatArray]:
            return model.runner.run_patches(grid.extract_patch(row, column)[None])

        heads: list[list[Head]] = [[lambda *maps: list(maps)]] * len(self.patches.dataset.samples)
        return self._score_images(card.patch, card.pixel_layout, compute_maps, heads)._replace(settings=card.settings)

    def _score_images(
        self, spec: PatchSpec, layout: PixelLayout, compute_maps: MapFunction, heads: Sequence[Sequence[Head]]
    ) -> PixelPredictions:
        """Classify each window that has labels. Each of an image's `heads` turns its maps into probabilities."""
        samples = self.patches.dataset.samples
        class_count = len(self.class_names)
        confusions = np.zeros((len(samples), class_count, class_count))
        overlays = {}
        durations = []

        def score_image(image: int, slide: Slide) -> None:
            grid = make_window_grid(slide, spec, layout)
            regions = samples[image].regions
            runs = {self.class_indices[name]: find_runs(region, slide.size) for name, region in regions.items()}

            def score_window(grid_index: list[int]) -> tuple[Float64Array, list[int], np.ndarray] | None:
                self.patches.options.monitor.check("Classifying pixels")
                y_indices, x_indices, top, left = _map_pixels_to_block(grid, *grid_index)
                bounds = left, top, left + len(x_indices), top + len(y_indices)
                window_runs = {label: class_runs.clip(*bounds) for label, class_runs in runs.items()}
                if not any(len(class_runs.rows) for class_runs in window_runs.values()):
                    return None
                start_time = time.thread_time()
                maps = compute_maps(grid, *grid_index)
                confusion = np.zeros((class_count, class_count))
                for head_index, head in enumerate(heads[image]):
                    probabilities = head(*maps)[0][0]
                    if not head_index:
                        durations.append(time.thread_time() - start_time)
                    predicted = grid.crop_output(probabilities, *grid_index).argmax(axis=0)
                    confusion += _count_pixels(predicted[:, x_indices], y_indices, window_runs, class_count)
                return confusion / len(heads[image]), grid_index, predicted

            grid_indices = grid.sort_tile_indices(grid.is_inside).tolist() if heads[image] else []
            example = None
            for result in filter(None, ordered_map(score_window, grid_indices, count_workers_per_task(len(samples)))):
                confusions[image] += result[0]
                if example is None or result[0].sum() > example[0].sum():
                    example = result
            if example and image % (len(samples) // MAX_RENDERED_IMAGE_COUNT + 1) == 0:
                overlays[image] = self._render_window(image, grid, *example[1:])

        DatasetImages.from_samples(samples, self.patches.options, spec).map_images("Classifying pixels", score_image)
        area_mm2 = spec.mpp and ((spec.height - 2 * layout.margin) * spec.mpp / 1000) ** 2
        return PixelPredictions(confusions, overlays, float(np.median(durations)), area_mm2, None, {})

    def _render_window(self, image: int, grid: WindowGrid, grid_index: list[int], predicted: np.ndarray) -> list[str]:
        stride = grid.layout.stride
        margin = grid.layout.margin
        height, width = (length * stride for length in predicted.shape)
        pixels = grid.extract_patch(*grid_index)[margin : margin + height, margin : margin + width]
        scale = stride / np.array(grid.map_downsample[::-1])
        origin = np.array(grid_index[::-1]) * grid.block_size * stride
        labelled = np.full((height, width), -1)
        for name, region in self.patches.dataset.samples[image].regions.items():
            window_region = shapely.transform(region, lambda points: points * scale - origin)
            labelled[rasterize_region(window_region, (height, width), 1) > 0] = self.class_indices[name]
        return render_overlays(pixels, [labelled, predicted.repeat(stride, 0).repeat(stride, 1)], self.colours)

    def compare_methods(
        self, protocol: Protocol, predictions_by_method: Mapping[str, PixelPredictions], seed: int
    ) -> list[PixelResult]:
        """Return each method's result, in descending order of mean Dice. All are scored on the same resamples."""
        patches = self.patches
        resample_counts = draw_resample_counts(int(patches.group_ids.max()) + 1, seed)
        images, first_rows = np.unique(patches.images, return_index=True)
        overall_scores = {}
        results = []
        for name, predictions in predictions_by_method.items():
            confusions = predictions.confusions
            group_confusions = np.zeros((resample_counts.shape[1], *confusions.shape[1:]))
            # Images may differ in pixel size, and each is weighted by its area.
            areas = confusions[images] * patches.pixel_areas[images, None, None]
            np.add.at(group_confusions, patches.group_ids[first_rows], areas)
            scores = compute_confusion_scores(group_confusions, resample_counts)
            class_scores = scores.per_class
            dice = np.where(np.isnan(class_scores["sensitivity"]), np.nan, class_scores["f1"])
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                overall_scores[name] = {"mean_dice": np.nanmean(dice, axis=1), **scores.overall}
            class_scores = {"dice": dice, **{key: class_scores[key] for key in ("sensitivity", "precision")}}
            area_mm2 = predictions.window_area_mm2
            metrics = {
                **summarise_scores(overall_scores[name]),
                "level": "pixel",
                "protocol": protocol.description,
                "grouped_by": patches.dataset.grouping,
                "ms_per_patch": round(1000 * predictions.seconds_per_window, 3),
                "cpu_seconds_per_mm2": area_mm2 and round(predictions.seconds_per_window / area_mm2, 3),
                "fit_seconds": predictions.fit_seconds,
                "unfamiliar_share": None,
                "class_names": self.class_names,
                "classes": {
                    class_name: {
                        **summarise_scores({key: values[:, label] for key, values in class_scores.items()}),
                        "area_fraction": _compare_area_fractions(confusions, label),
                    }
                    for label, class_name in enumerate(self.class_names)
                },
                "confusion": confusions.sum(axis=0).round(1).tolist(),
                "settings": predictions.settings,
            }
            results.append(PixelResult(name, metrics, confusions, predictions.overlays))
        for result in results:
            result.metrics["differences"] = {
                other_name: summarise_scores(
                    {key: values - other_scores[key] for key, values in overall_scores[result.name].items()}
                )
                for other_name, other_scores in overall_scores.items()
                if other_name != result.name
            }
        return sorted(results, key=lambda result: -result.metrics["mean_dice"])


def _map_pixels_to_block(grid: WindowGrid, row: int, column: int) -> tuple[IntArray, IntArray, int, int]:
    """Return the block's row for each full-resolution row of a window, likewise for columns, and its top and left."""
    indices = []
    origin = []
    for axis, map_slice in enumerate(grid.get_map_slices(row, column)):
        downsample = grid.map_downsample[axis]
        length = grid.slide.size[axis]
        start, stop = (min(int(np.ceil(edge * downsample - 0.5)), length) for edge in (map_slice.start, map_slice.stop))
        map_indices = ((np.arange(start, stop) + 0.5) // downsample).astype(np.intp)
        indices.append(map_indices.clip(map_slice.start, map_slice.stop - 1) - map_slice.start)
        origin.append(start)
    return indices[0], indices[1], origin[0], origin[1]


def _count_pixels(predicted: IntArray, y_indices: IntArray, runs: Mapping[int, Runs], class_count: int) -> Float64Array:
    """Return the confusion matrix of `runs`, by label. `predicted` has full-resolution columns, and the map's rows."""
    confusion = np.zeros((class_count, class_count))
    for predicted_label in np.flatnonzero(np.bincount(predicted.ravel())):
        cumulative_counts = np.pad((predicted == predicted_label).cumsum(axis=1, dtype=np.int32), ((0, 0), (1, 0)))
        for label, (rows, starts, stops, _) in runs.items():
            map_rows = y_indices[rows]
            counts = cumulative_counts[map_rows, stops] - cumulative_counts[map_rows, starts]
            confusion[label, predicted_label] = counts.sum()
    return confusion


def _compare_area_fractions(confusions: Float64Array, label: int) -> dict[str, Any]:
    """Compare the labelled and the predicted fraction of the class `label` in each test image's labelled area."""
    confusions = confusions[confusions.any(axis=(1, 2))]
    totals = confusions.sum(axis=(1, 2))
    manual = confusions[:, label].sum(axis=1) / totals
    automatic = confusions[:, :, label].sum(axis=1) / totals
    return {
        "manual": round(manual.mean(), 4),
        "automatic": round(automatic.mean(), 4),
        "mean_absolute_error": round(np.abs(automatic - manual).mean(), 4),
        "agreement": compute_limits_of_agreement(automatic - manual, digit_count=4),
        "concordance": compute_concordance(manual, automatic),
    }
