"""Load a model file. This requires no plugin, torch or network access."""

import io
import logging
import re
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from histozoo.model.card import Card
from histozoo.model.devices import CPU, CPU_FLOAT32, CPU_INT8, Target, start_on_target
from histozoo.model.metadata import compute_model_digest, read_card_from_file, read_onnx_file
from histozoo.model.runner import Runner
from histozoo.model.sampling import MapSampler
from histozoo.model.selftest import check_self_test_outputs, run_self_test, start_detector
from histozoo.utils.errors import HistozooError, UsageError

INT8_OPERATORS = re.compile(rb"QuantizeLinear|QLinearConv|QLinearMatMul|MatMulInteger|ConvInteger")
NO_PATCHES_REASON = "classifies cells from feature maps of the whole image, and takes no patches."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """A loaded model that has passed its self-test.

    Examples
    --------
    >>> model = histozoo.load("model.onnx")
    >>> model.path.name
    'model.onnx'
    >>> class_names = model.card.class_names
    """

    path: Path
    sha256: str
    card: Card
    runner: Runner
    target: Target = CPU
    """Where its networks run, including the detector. A dense cell model's classifier always runs on the CPU."""
    url: str | None = None
    """For a model from Hugging Face, its `hf://` URL with the commit that was downloaded."""

    @property
    def name(self) -> str:
        """The model's name in results."""
        return self.url or self.path.name

    def classify(self, patches: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return `[N, classes]` probabilities and `[N]` out-of-distribution scores for `[N, H, W, C]` `patches`.

        The patches must have the model's input size. A wrapped network has no such score, and returns NaN for it.
        """
        if self.card.sampling:
            raise UsageError(f"{self.path.name} {NO_PATCHES_REASON} Run it with `infer` or `predict`.")
        return self.score(patches)[:2]

    def score(self, patches: np.ndarray) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
        """Return the two results of `classify`, followed by each patch's evidence, the input of the aggregator.

        For a dense cell model, `patches` has one vector of sampled features for each cell.
        """
        probabilities, *other_outputs = self.runner.run_patches(patches)
        evidence = other_outputs[1] if self.card.evidence_size else probabilities
        if not (np.isfinite(probabilities).all() and np.isfinite(evidence).all()):
            raise HistozooError(f"{self.path} returns NaN for some patches. Train or export the model again.")
        if self.card.unfamiliarity_threshold is None:
            return probabilities, np.full(len(patches), np.nan, np.float32), evidence
        return probabilities, other_outputs[0].ravel(), evidence

    @cached_property
    def aggregator(self) -> Runner | None:
        """The runner that maps an image's tiles to its class scores, or None if probabilities are averaged."""
        return Runner(self.card.aggregator_graph) if self.card.aggregator_graph else None


def open_model(path: Path, target: Target = CPU) -> Model:
    return load_model_from_bytes(path, read_onnx_file(path), target)


def move_to_target(model: Model, requested: Target) -> Model:
    """Return `model` on the target `requested`. A model on a GPU stays there, and `auto` keeps a chosen precision."""
    current = model.target
    if current.device != "cpu" and requested.device in ("auto", "cpu") and not requested.is_int8:
        requested = replace(requested, device=current.device)
    if requested.precision == "auto" and not current.is_int8:  # int8 does not rule out a GPU
        requested = replace(requested, precision=current.precision)

    def move_model(target: Target) -> Model:
        if target == current or (target == CPU and current.is_int8):
            return model
        content = model.path.read_bytes()
        if compute_model_digest(content) != model.sha256:
            raise HistozooError(f"{model.path} has changed since it was loaded. Load it again.")
        return replace(_start_model(model.path, content, model.card, requested, target), url=model.url)

    return start_on_target(requested, move_model)


def load_model_from_bytes(path: Path, content: bytes, requested: Target = CPU) -> Model:
    """Load the serialised model `content` and run its self-test. `path` is the model's location."""
    try:
        card = read_card_from_file(io.BytesIO(content), path)
    except HistozooError:
        _check_is_onnx(path, content)
        raise
    return start_on_target(requested, partial(_start_model, path, content, card, requested))


def _has_only_int8_form(content: bytes, requested: Target, target: Target) -> bool:
    """Return whether the graph `content` is faster on the CPU than on the GPU `target`, which `auto` selected."""
    if target.device == "cpu" or requested.device != "auto" or not INT8_OPERATORS.search(content):
        return False
    logger.info("Running on the CPU: the model is in int8, and most int8 operators do not run on a GPU.")
    return True


def _start_model(path: Path, content: bytes, card: Card, requested: Target, target: Target) -> Model:
    if target.is_int8 or (target == CPU and card.int8_calibration):
        try:
            return _start_int8_model(path, content, card)
        except HistozooError:
            if target.is_int8:
                raise
            logger.warning("Running in float32, which is slower, because the model fails its self-test in int8.")
            target = CPU_FLOAT32
    # A GPU session takes 8-bit pixels, which would round a quantitative model's input.
    if card.patch.is_quantitative or _has_only_int8_form(content, requested, target):
        target = CPU
    sampler = MapSampler.from_card(card, target)
    try:
        runner = Runner(content, CPU if sampler else target)
    except Exception as error:  # ONNX Runtime's errors share no base class
        if target.device != "cpu":
            raise
        _check_is_onnx(path, content)
        raise HistozooError(f"ONNX Runtime cannot load {path}: {error} Get a new copy of the model.") from None
    _check_self_test(path, card, runner, sampler)
    network_target = (sampler.runner if sampler else runner).target
    is_reference = target in (CPU, CPU_FLOAT32)
    if card.detector_graph and not is_reference and start_detector(card.detector_graph, target).target.is_float16:
        network_target = target
    return Model(path, compute_model_digest(content), card, runner, network_target)


def _start_int8_model(path: Path, content: bytes, card: Card) -> Model:
    from histozoo.model.int8.quantisation import Quantiser

    if not (calibration := card.int8_calibration):
        raise HistozooError(f"{path} has no int8 form. Omit --precision int8, or add one with `histozoo optimize`.")
    try:
        runner = Runner(Quantiser(content).build_graph(calibration.statistics), CPU_INT8)
        _check_self_test(path, card, runner, None, calibration.self_test_tolerance)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise HistozooError(f"{path} fails its self-test in int8. Use --precision float32.") from error
    return Model(path, compute_model_digest(content), card, runner, CPU_INT8)


def _check_is_onnx(path: Path, content: bytes) -> None:
    """Raise an error unless `content` is an ONNX model. It is called only after a failure: onnx imports slowly."""
    from histozoo.model.saving import parse_onnx

    parse_onnx(content, path)


def _check_self_test(
    path: Path, card: Card, runner: Runner, sampler: MapSampler | None, min_tolerance: float = 0
) -> None:
    expected_shape = [card.sampling.feature_count] if card.sampling else [card.patch.channels, *card.patch.size]
    min_output_count = 1
    if card.unfamiliarity_threshold is not None:
        min_output_count = 3 if card.evidence_size else 2
    has_expected_input = runner.input_shape == expected_shape and len(runner.inputs) == 1
    expected = card.self_test.probabilities
    has_expected_rows = [len(row) for row in expected] == [len(card.class_names)] * 2
    if not (has_expected_input and has_expected_rows) or len(runner.session.get_outputs()) < min_output_count:
        raise HistozooError(
            f"The card of {path} does not match its graph or its self-test. Get a new copy of the model."
        )
    actual = run_self_test(runner, card, sampler)
    tolerance = max(card.self_test.tolerance, min_tolerance)
    check_self_test_outputs(path, sampler.runner if sampler else runner, actual, np.array(expected), tolerance)
