"""`predict`: one class for each image."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from histozoo.model.card import is_out_of_distribution
from histozoo.model.terms import format_stain_warning
from histozoo.options.commands import ModelSource, PredictOptions
from histozoo.options.declaration import with_options
from histozoo.results.columns import count_classes, format_prediction_header, format_prediction_rows
from histozoo.results.patients import PATIENT_COLUMNS, PatientClasses, pool_patients
from histozoo.slides.discovery import find_images
from histozoo.slides.opening import open_calibrated_slide
from histozoo.tables.in_memory import ImageInput, to_image_paths
from histozoo.tables.sample_sheet import SampleAssignments
from histozoo.tasks.selection import choose_task
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.files import (
    StrPath,
    check_extension,
    check_output_file,
    check_overwritable,
    write_all_atomically,
    write_table,
)
from histozoo.utils.memory_paths import format_path
from histozoo.utils.notebook import DisplayMixin, TableData, render_bar_chart
from histozoo.utils.parallel import count_workers_per_task, ordered_map
from histozoo.zoo.loading import load_on_target

PATIENT_SUFFIX = ".patients.csv"
MAX_STAIN_CHECKS = 16  # checking every image would slow down a run on many small tiles

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictions(DisplayMixin):
    """A row for each image."""

    paths: list[Path]
    class_names: list[str]
    probabilities: NDArray[np.float32]
    """`[images, classes]`, NaN for an image that could not be used."""
    unfamiliarity: NDArray[np.float32]
    """The median out-of-distribution score of each image's tiles. NaN for a wrapped network."""
    problems: dict[Path, str]
    """The error message for each image that could not be used, or that is in the sample sheet but missing."""
    patients: PatientClasses | None
    unfamiliarity_threshold: float | None

    @property
    def classes(self) -> list[str | None]:
        return [None if np.isnan(row[0]) else self.class_names[row.argmax()] for row in self.probabilities]

    def write(self, path: Path) -> None:
        with write_all_atomically():
            write_table(path, *self._get_table())
            if self.patients:
                self.patients.write(path.with_suffix(PATIENT_SUFFIX))

    def _get_table(self) -> TableData:
        names = self.class_names
        threshold = self.unfamiliarity_threshold
        rows = zip(
            self.paths, format_prediction_rows(names, self.probabilities, self.unfamiliarity, threshold), strict=True
        )
        return ["path", *format_prediction_header(names, threshold)], (
            [format_path(path), *cells] for path, cells in rows
        )

    def _render_plots(self) -> list[bytes]:
        return render_bar_chart("images", count_classes(self.class_names, self.probabilities))


@with_options(PredictOptions)
def predict(
    model: ModelSource, images: ImageInput, output: StrPath | None = None, *, options: PredictOptions
) -> Predictions:
    """Predict one class for each image.

    An image larger than a patch is tiled, and its tissue tiles are pooled. A cell model takes each image as the crop
    of one cell. With `samples`, each patient's pooled class goes into a second table, like `table.patients.csv`.

    Parameters
    ----------
    model : path, str or Model
        A model file, the name of a pretrained model, or `hf://owner/repository/file`.
    images : path, array, or a list of them
        Images, or directories that are searched recursively. An array is `[height, width, 3]`, or several of those.
    output : path
        The CSV table to write, if any.

    Returns
    -------
    Predictions
        An image that cannot be used has an empty row, and an entry in `problems`. If none can, an error is raised.

    Examples
    --------
    >>> from skimage.data import immunohistochemistry
    >>> histozoo.predict("model.onnx", immunohistochemistry()[40:120, :80], mpp=0.5).classes
    ['epithelium']
    """
    samples = options.samples
    if output is not None:
        check_extension(Path(output), ".csv")
    paths = find_images(to_image_paths(images))
    assignments = samples.assign_all_images(paths) if samples else SampleAssignments()
    missing_images = samples.find_missing_images(assignments.unmatched_patients, paths) if samples else {}
    loaded_model = load_on_target(model, options.target)
    loaded_model.card.check_not_pixel_model("predict")
    class_names = loaded_model.card.class_names
    threshold = loaded_model.card.unfamiliarity_threshold
    if output is not None:
        check_output_file(Path(output), [loaded_model.path, *paths, samples.path if samples else loaded_model.path])
        if samples:
            check_overwritable(Path(output).with_suffix(PATIENT_SUFFIX), ",".join(PATIENT_COLUMNS))
    task = choose_task(loaded_model.card)
    workers = count_workers_per_task(len(paths), options.workers)
    read_options = options.build_read_options().apply_patch_spec(loaded_model.card.patch).with_modality_detection()

    model_stain = loaded_model.card.stain
    stain_check_paths = paths[:: len(paths) // MAX_STAIN_CHECKS + 1] if model_stain else []
    stain_warnings: list[str] = []

    def try_classify(path: Path) -> tuple[NDArray[np.float64], float] | str:
        try:
            mpp = options.mpp or assignments.mpps.get(path)
            with open_calibrated_slide(path, mpp, read_options) as slide:
                if path in stain_check_paths:
                    stain_warnings.append(format_stain_warning(model_stain, slide.calibration.estimate_hue()))
                return task.classify_image(loaded_model, slide, options.native, workers)
        except HistozooError as error:
            return str(error)

    probabilities = np.full((len(paths), len(class_names)), np.nan, np.float32)
    ood_scores = np.full(len(paths), np.nan, np.float32)
    error_messages = {}
    with options.monitor.stage("Predicting", len(paths), "image") as advance:
        for index, result in enumerate(ordered_map(try_classify, paths, options.workers)):
            if isinstance(result, str):
                error_messages[paths[index]] = result
            else:
                probabilities[index], ood_scores[index] = result
            advance(1)
    if len(error_messages) == len(paths):
        causes = list(error_messages.values())
        raise HistozooError(causes[0] if len(causes) == 1 else f"No image can be used:{format_bullets(causes, 3)}")
    for warning, count in Counter(filter(None, stain_warnings)).items():
        logger.warning("In %d of %d checked images: %s", count, len(stain_warnings), warning)

    error_messages |= {Path(name): message for name, message in missing_images.items()}
    patient_classes = None
    if samples:
        patients = [*map(assignments.patients.__getitem__, paths), *assignments.unmatched_patients.values()]
        padding = (0, len(assignments.unmatched_patients))
        is_ood = np.pad(is_out_of_distribution(ood_scores, threshold), padding)
        patient_classes = pool_patients(
            patients, class_names, np.pad(probabilities, (padding, (0, 0)), constant_values=np.nan), is_ood
        )
    predictions = Predictions(paths, class_names, probabilities, ood_scores, error_messages, patient_classes, threshold)
    if output is not None:
        predictions.write(Path(output))
    return predictions
