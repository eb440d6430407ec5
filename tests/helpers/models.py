"""Building small models, components and training data, and running ONNX graphs."""

from pathlib import Path

import histozoo
import numpy as np
import onnxruntime
from histozoo.extraction.graph_cache import load_or_build_dense_graph
from histozoo.model.card import PixelLayout
from histozoo.model.runner import Runner
from histozoo.model.saving import save_model
from histozoo.utils.geometry import PatchSpec

from helpers.patches import to_nchw

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


def run_onnx(model, inputs):
    """Return the first output of `model`, a graph or a file path, in ONNX Runtime without histozoo."""
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: np.asarray(inputs, np.float32)})[0]


def run_extractor(extractor, patches):
    return run_onnx(extractor.graph(histozoo.PatchShape(patches.shape[3], *patches.shape[1:3])), to_nchw(patches))


def compute_feature_maps(extractor, windows):
    """Return the maps of a dense `extractor` for uint8 `[N, H, W, 3]` `windows`, after checking their shapes."""
    network = load_or_build_dense_graph(extractor, histozoo.PatchShape(3, *windows.shape[1:3]))
    return Runner(network.SerializeToString()).run_patches(windows)


def write_mean_colour_network(path, size):
    """Write an ONNX network whose logits are proportional to the channel means, and return `path`."""
    network = histozoo.graph.trace(lambda pixels: pixels.mean((2, 3)).flatten() * 0.05, (3, size, size))
    path.write_bytes(network.SerializeToString())
    return path


def write_mean_colour_model(directory, size=64, mpp=0.5, classes=tuple(COLOURS)):
    model_path = directory / f"colour-{size}-{mpp}.onnx"
    histozoo.wrap(
        write_mean_colour_network(directory / "net.onnx", size), model_path, classes=classes, mpp=mpp, logits=True
    )
    return model_path


def write_pixel_model(path, size=48, stride=2, margin=4, mpp=0.5):
    """Write a pixel model whose class is the strongest channel, in the mean of 3 x 3 output pixels. Return `path`."""
    count = size // stride

    def classify(pixels):
        means = pixels.reshape(3 * count, stride, count, stride).mean((2, 4)).reshape(3, count, count)
        padded = means.pad((1, 1), (1, 1))
        sums = sum(padded[:, :, y : y + count, x : x + count] for y in range(3) for x in range(3))
        return (sums * 0.01).transpose(0, 2, 3, 1).softmax().transpose(0, 3, 1, 2)

    network = histozoo.graph.trace(classify, (3, size, size))
    patch = PatchSpec(height=size, width=size, mpp=mpp)
    layout = PixelLayout(stride=stride, margin=margin)
    save_model(path, [network], patch, list(COLOURS), method="colour", unit="pixel", pixel_layout=layout)
    return path


def build_method_component(component_class, method_name):
    """Instantiate `component_class` with the default settings of the method `method_name`."""
    (settings,) = (method["settings"] for method in histozoo.methods() if method["name"] == method_name)
    return component_class(**{name: settings[name]["default"] for name in component_class.model_fields})


def make_training_data(features, labels, kind=histozoo.Kind.VECTOR, read_log=None):
    """Wrap arrays as a classifier's `TrainingData`, with four folds.

    Each read appends its row indices, and whether it requested augmentation, to the list `read_log`.
    """
    features = np.asarray(features, np.float32)
    indices = np.arange(len(labels))
    fold_ids = np.random.default_rng(0).permutation(indices) % 4

    def read_features(batch_indices, augment):
        if read_log is not None:
            read_log.append((batch_indices, augment is not None))
        return features[batch_indices]

    return histozoo.TrainingData(
        kind,
        features.shape[1:],
        [f"feature{index}" for index in range(features.shape[1 if kind == "image" else -1])],
        [f"class{label}" for label in range(max(labels) + 1)],
        np.asarray(labels),
        [histozoo.Fold(indices[fold_ids != fold], indices[fold_ids == fold]) for fold in range(4)],
        read_features,
    )


def calibrate_on_uniform_grey(monkeypatch):
    """Make every int8 calibration wrong, so that the int8 form clips all texture."""
    from histozoo.model.int8.quantisation import Quantiser

    calibrate = Quantiser.calibrate
    monkeypatch.setattr(Quantiser, "calibrate", lambda self, patches, _: calibrate(self, patches[:1] * 0 + 116))
