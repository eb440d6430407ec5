"""The `optimize` command: calibrate a model's int8 form, and keep it if it is faster and equally accurate."""

import time
from pathlib import Path

import numpy as np

from histozoo.contract.fitting import IntArray
from histozoo.datasets.patches import Patches
from histozoo.model.card import Card
from histozoo.model.runner import Runner
from histozoo.options.commands import ModelSource, OptimizeOptions
from histozoo.options.declaration import with_options
from histozoo.options.shared import DataOptions
from histozoo.slides.discovery import find_images
from histozoo.tables.in_memory import DataInput, to_data_path
from histozoo.tasks.selection import choose_task
from histozoo.training.int8_trial import (
    MAX_ACCURACY_LOSS,
    Int8Trial,
    QuantisationError,
    check_quantisable,
    compute_accuracy_loss,
    run_on_rows,
)
from histozoo.utils.errors import UsageError
from histozoo.utils.files import StrPath, check_extension, check_output_file
from histozoo.utils.names import get_name_key
from histozoo.zoo.loading import load

CALIBRATION_PATCH_COUNT = 64
MAX_TEST_PATCH_COUNT = 1000
TIMED_BATCH_COUNT = 7
MIN_SPEEDUP = 1.1  # a smaller speed-up is within timing noise


@with_options(OptimizeOptions)
def optimize(model: ModelSource, data: DataInput, output: StrPath, options: OptimizeOptions) -> Card:
    """Save a copy of a model that runs in int8, if that is faster on this CPU and loses at most half a point.

    The copy keeps its float32 graph, for a GPU and for `export`.

    Parameters
    ----------
    model : path, str or Model
        A model with convolutions or a transformer. A cell model detects its cells as in `infer`.
    data : path, DataFrame or array
        Training data as for `train`, or unlabelled images. Some patches calibrate the copy, and the rest test it.
    output : path
        The .onnx file to write.

    Returns
    -------
    Card
        The model card of the copy, with the test results under `training["int8"]` and `training["pruning"]`.

    Examples
    --------
    >>> try:
    ...     card = histozoo.optimize("model.onnx", "tiles", "small.onnx", mpp=0.5)
    ... except histozoo.HistozooError as error:
    ...     print(error)
    model.onnx has no convolution or transformer layer, so int8 would not be faster. Use it as it is.
    """
    check_extension(Path(output), ".onnx")
    data_path = to_data_path(data)
    find_images([data_path])
    loaded_model = load(model, precision="float32")
    loaded_model.card.check_not_pixel_model("optimize")
    card = loaded_model.card
    check_quantisable(card, loaded_model.path.name)
    task = choose_task(card)
    if options.prune and card.unit != "tile":
        raise UsageError("--prune is for tile models. Omit it.")
    data_fields = {name: value for name, value in vars(options).items() if name != "prune"}
    max_patches = None if options.prune else CALIBRATION_PATCH_COUNT + MAX_TEST_PATCH_COUNT
    data_options = DataOptions(**data_fields, max_patches=max_patches)
    dataset = task.read_dataset(data_path, data_options, for_training=options.prune)
    check_output_file(Path(output), [loaded_model.path, data_path, *(sample.path for sample in dataset.samples)])
    patches = task.extract_patches(dataset, data_options, for_training=options.prune)
    if options.prune:
        from histozoo.conversion.pruning import save_pruned_model  # imports scikit-learn

        return save_pruned_model(loaded_model, patches, Path(output), options.monitor)
    trial = Int8Trial(loaded_model.path, card, patches, options.monitor, CALIBRATION_PATCH_COUNT, MAX_TEST_PATCH_COUNT)
    float_runner = loaded_model.runner
    speedup = _measure_speedup(float_runner, trial.runner, patches, trial.test_rows)
    if speedup < MIN_SPEEDUP:
        raise QuantisationError(
            f"In int8, {loaded_model.path.name} is not faster on this CPU ({speedup:.2f} times the speed of float32), "
            "so no copy was saved."
        )
    float_outputs = run_on_rows(float_runner, patches, trial.test_rows, options.monitor, "Testing float32")
    int8_outputs = trial.compare_outputs(float_outputs)
    targets, loss_source = _choose_targets(float_outputs[0], card, patches, trial.test_rows)
    accuracy_loss = compute_accuracy_loss(float_outputs[0], int8_outputs[0], targets)
    trial.check_accuracy_loss(accuracy_loss, loss_source, MAX_ACCURACY_LOSS)
    trial.record["speedup"] = round(speedup, 2)
    return trial.save_model(Path(output))


def _measure_speedup(float_runner: Runner, int8_runner: Runner, patches: Patches, rows: IntArray) -> float:
    """Return the median ratio of CPU times. The runners alternate, so that system load affects both equally."""

    def time_batch(runner: Runner, batch_rows: IntArray) -> float:
        pixels = patches.pixels[batch_rows]
        start_time = time.thread_time()
        runner.run_patches(pixels)
        return max(time.thread_time() - start_time, 1e-6)

    batches = np.resize(rows, (TIMED_BATCH_COUNT, float_runner.batch_size))
    return float(np.median([time_batch(float_runner, batch) / time_batch(int8_runner, batch) for batch in batches]))


def _choose_targets(probabilities: np.ndarray, card: Card, patches: Patches, rows: IntArray) -> tuple[np.ndarray, str]:
    """Return one-hot labels of `rows` or, if they are not classes of `card`, `probabilities`, and a description."""
    class_indices = {get_name_key(name): index for index, name in enumerate(card.class_names)}
    label_indices = np.array([class_indices.get(get_name_key(name), -1) for name in patches.class_names])
    if label_indices.min() < 0:
        return probabilities, "expected from the model's probabilities"
    return np.eye(len(class_indices))[label_indices[patches.labels[rows]]], "measured on labels"
