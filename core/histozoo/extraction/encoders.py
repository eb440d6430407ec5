"""An extractor, or the first part of a trained model, as a predictor whose outputs are the features."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
import onnx
from cachetools import LRUCache, cached
from numpy.typing import NDArray
from onnx import ModelProto, helper
from pydantic import JsonValue

from histozoo import graph
from histozoo.contract.components import FeatureExtractor, describe_component
from histozoo.contract.kinds import PatchShape
from histozoo.extraction.features import build_extractor_graph
from histozoo.extraction.tabular import flatten_feature_names
from histozoo.graph.building import remove_unused_nodes
from histozoo.model.card import FEATURES_NAME, INPUT_NAME, Card
from histozoo.model.devices import CPU, Target, start_on_target
from histozoo.model.int8.quantisation import Quantiser
from histozoo.model.loading import Model
from histozoo.model.predictors import Predictor
from histozoo.model.runner import Runner
from histozoo.model.sampling import MapSampler, list_dense_feature_names
from histozoo.model.selftest import build_self_test_inputs, check_self_test_outputs, self_test_patches
from histozoo.model.tensors import set_output
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec
from histozoo.zoo.registry import Registry

LAYER_OPERATORS = ("Gemm", "MatMul", "Conv")
FEATURE_MAP_RANK = 4


@dataclass(frozen=True, kw_only=True)
class Encoder(Predictor):
    """A predictor of features. It is built with only a serialized graph, and `start` adds a runner."""

    feature_names: list[str]
    settings: dict[str, JsonValue]
    serialized_graph: bytes = field(repr=False)
    self_test_features: NDArray[np.float32] = field(repr=False)
    """The features of the self-test patches, computed without graph optimisations."""

    def start(self, requested: Target, worker_device: str | None = None) -> Self:
        """Return the running encoder. With `worker_device` it keeps its graph, to send to a cluster."""
        encoder = start_on_target(requested, self._start_on)
        return (
            replace(encoder, worker_device=worker_device) if worker_device else replace(encoder, serialized_graph=b"")
        )

    def predict(self, patches: np.ndarray) -> NDArray[np.float32]:
        assert self.runner
        features = self.runner.run_patches(patches)[0]
        if not np.isfinite(features).all():
            raise HistozooError(f"{self.name} gives NaN for some patches. Try an --extractor, or another one.")
        return features

    def _start_on(self, target: Target) -> Self:
        sampler = self.sampler and replace(self.sampler, target=target)
        runner = Runner(self.serialized_graph, CPU if sampler else target)
        network_runner = sampler.runner if sampler else runner
        actual = runner.run_patches(build_self_test_inputs(self.patch, sampler))[0]
        check_self_test_outputs(self.name, network_runner, actual, self.self_test_features)
        is_cell_model = self.patch.channels > 3  # whose detector uses `target` even if the features are handcrafted
        return replace(self, runner=runner, sampler=sampler, target=target if is_cell_model else network_runner.target)

    def __reduce__(self) -> tuple[Any, ...]:
        state: dict[str, Any] = vars(self) | {"runner": None, "training_card": None, "feature_names": []}
        state["target"] = self.worker_target
        return _start_on_worker, (state,)


def _get_cache_key(state: dict[str, Any]) -> tuple[str, Target]:
    return state["digest"], state["target"]


@cached(LRUCache(2), key=_get_cache_key, lock=threading.Lock())
def _start_on_worker(state: dict[str, Any]) -> Encoder:
    return Encoder(**state).start(state["target"])


def build_extractor_encoder(extractor: FeatureExtractor, patch: PatchSpec) -> Encoder:
    network = graph.chain(build_extractor_graph(extractor, patch), input_name=INPUT_NAME)
    digest = hashlib.sha256(network.SerializeToString(deterministic=True))
    digest.update(patch.model_dump_json().encode())
    sample = _truncate_graph(network, network.graph.output[0].name, self_test_patches(patch), extractor.name)
    return _build_encoder(
        network,
        sample,
        name=extractor.name,
        digest=digest.hexdigest(),
        patch=patch,
        feature_names=_get_feature_names(lambda: extractor, patch, sample.shape[1:]),
        settings={"extractor": describe_component(extractor)},
        training_card=None,
    )


def build_model_encoder(model: Model) -> Encoder:
    """Return an encoder of the classifier's input in `model`. If that is an image, use the last layer's input."""
    card = model.card
    name = model.name
    sampler = MapSampler.from_card(card)
    inputs = build_self_test_inputs(card.patch, sampler)
    network = onnx.load_model_from_string(model.path.read_bytes())
    features_name = find_features_tensor(network)

    def truncate_network(tensor_name: str) -> np.ndarray:
        content = model.path.read_bytes()
        if model.target.is_int8 and card.int8_calibration:
            content = Quantiser(content).build_graph(card.int8_calibration.statistics, tensor_name)
        network.ParseFromString(content)
        del content
        return _truncate_graph(network, tensor_name, inputs, name)

    sample = truncate_network(features_name) if features_name else None
    if sample is not None and sample.ndim < FEATURE_MAP_RANK:
        names = _get_trained_feature_names(card, sample.shape[1:])
        is_trained = "features" in card.training
    else:
        network.ParseFromString(model.path.read_bytes())
        sample = truncate_network(_find_last_layer_input(network, name))
        names = None
        is_trained = True
    if sample.ndim == FEATURE_MAP_RANK:
        sample = sample.mean(axis=(2, 3))
        _append_operator(network, "GlobalAveragePool")
    return _build_encoder(
        network,
        sample,
        name=name,
        digest=model.sha256,
        patch=card.patch,
        feature_names=names or [f"feature_{index}" for index in range(sample[0].size)],
        settings=card.settings,
        training_card=card if is_trained else None,
        sampler=sampler,
    )


def find_features_tensor(network: ModelProto) -> str | None:
    """Return the name of the tensor between a trained model's extractor and its classifier."""
    values = (value for node in network.graph.node for value in node.output)
    return next((value for value in values if value.rpartition("/")[2] == FEATURES_NAME), None)


def _get_feature_names(
    create_extractor: Callable[[], FeatureExtractor], patch: PatchSpec, shape: tuple[int, ...]
) -> list[str]:
    return flatten_feature_names(
        create_extractor().get_column_names(PatchShape(patch.channels, *patch.size), shape[-1]), shape
    )


def _get_trained_feature_names(card: Card, shape: tuple[int, ...]) -> list[str] | None:
    """Return the selected features that `card` lists, or else all of the extractor's if its plugin is installed."""
    names = cast(list[str] | None, card.training.get("features"))
    if card.sampling and not isinstance(names, list):
        return list_dense_feature_names(
            str(cast(dict[str, JsonValue], card.settings["extractor"])["name"]), card.sampling
        )
    if not isinstance(names, list):
        settings = cast(dict[str, JsonValue], card.settings.get("extractor"))
        with suppress(HistozooError):
            names = _get_feature_names(lambda: Registry().create_extractor(settings), card.patch, shape)
    return names if isinstance(names, list) and len(names) == np.prod(shape) else None


def _find_last_layer_input(network: ModelProto, name: str) -> str:
    del network.graph.output[1:]
    remove_unused_nodes(network.graph)
    data_tensors = {network.graph.input[0].name}
    layer_input = None
    for node in network.graph.node:
        if data_inputs := [value for value in node.input if value in data_tensors]:
            data_tensors.update(node.output)
            layer_input = data_inputs[0] if node.op_type in LAYER_OPERATORS else layer_input
    if layer_input is None:
        raise HistozooError(f"{name} has no layer to take features from. Give an --extractor instead.")
    return layer_input


def _truncate_graph(network: ModelProto, tensor_name: str, patches: np.ndarray, name: str) -> np.ndarray:
    """Make `tensor_name` the only output of `network`, and return its value for the self-test patches."""
    set_output(network, tensor_name)
    remove_unused_nodes(network.graph)
    try:
        runner = Runner(network.SerializeToString(), skip_winograd=True)
        batch_size = runner.batch_size if isinstance(runner.input.shape[0], int) else len(patches)
        batch = np.moveaxis(np.resize(patches, (batch_size, *patches.shape[1:])), -1, 1)
        row_count = len(runner.run_single_batch(batch)[0])
        sample = runner.run_patches(patches)[0]
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise HistozooError(f"Cannot take features from {name}: {error} Try an --extractor, or another one.") from None
    if row_count != batch_size or not np.isfinite(sample).all():
        raise HistozooError(f"{name} gives no row of numbers for each patch. Try an --extractor, or another one.")
    return sample


def _append_operator(network: ModelProto, operator: str) -> None:
    """Apply `operator` to the output. It must mean the same in every opset, since a wrapped network keeps its own."""
    output_name = network.graph.output[0].name
    network.graph.node.append(helper.make_node(operator, [output_name], [f"{output_name}/{operator}"]))
    set_output(network, f"{output_name}/{operator}")


def _build_encoder(network: ModelProto, sample: np.ndarray, **fields: Any) -> Encoder:
    """Flatten the output of `network`, which is `sample` for the self-test patches."""
    _append_operator(network, "Flatten")
    features = sample.reshape(len(sample), -1)
    return Encoder(
        serialized_graph=network.SerializeToString(),
        self_test_features=features,
        output_size=features.shape[1],
        runner=None,
        **fields,
    )
