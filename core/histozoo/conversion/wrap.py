"""The `wrap` command: convert an externally trained network to a histozoo model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from histozoo import graph
from histozoo.conversion.wrapping.external_model import ExternalModel, ReferenceTensors
from histozoo.conversion.wrapping.formats import read_external_model
from histozoo.conversion.wrapping.network import adapt_input, find_input_axes, get_input_dimensions
from histozoo.conversion.wrapping.score_graph import ScoreGraph, build_score_graph
from histozoo.conversion.wrapping.segmentation import DEFAULT_WINDOW_SIZE_PX, fit_pixel_layout
from histozoo.conversion.wrapping.steps import apply_channel_softmax
from histozoo.graph import Array
from histozoo.model.card import Card
from histozoo.model.saving import save_model
from histozoo.model.selftest import self_test_patches
from histozoo.options.commands import WrapOptions
from histozoo.options.converters import convert_authors, convert_text
from histozoo.options.declaration import with_options
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.files import StrPath, check_extension, check_output_file
from histozoo.utils.geometry import PatchSpec, Size
from histozoo.utils.limits import MAX_PATCH_SIZE_PX, check_mpp
from histozoo.utils.names import get_name_key, normalize_name

# These drive a single logit out of the range of a probability, which the self-test patches may not do.
EXTREME_COLOURS = ((0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 255, 0), (0, 0, 255))
REFERENCE_TOLERANCE = 2e-3  # both absolute and relative
MAX_REFERENCE_MISMATCH_FRACTION = 1e-3  # a threshold may flip a few pixels


@with_options(WrapOptions)
def wrap(net: StrPath, output: StrPath, options: WrapOptions) -> Card:
    """Convert an externally trained network to a histozoo model.

    Parameters
    ----------
    net : path
        An ONNX file that maps RGB values from 0 to 255 to class probabilities, for a patch or for each pixel. Or a
        WSInfer model's directory or `config.json`, or a bioimage.io package's ZIP file, directory or `rdf.yaml`.
    output : path
        The .onnx file to write.

    Returns
    -------
    Card
        The model card.

    Examples
    --------
    >>> import onnx
    >>> onnx.save(histozoo.graph.trace(lambda rgb: rgb.mean((2, 3)), (3, 32, 32)), "net.onnx")
    >>> histozoo.wrap("net.onnx", "wrapped.onnx", classes=["red", "green", "blue"], logits=True).method
    'wrapped'
    """
    output_path = Path(output)
    check_mpp(options.mpp)
    mean, std = (
        None if values is None else np.ravel(values).astype(float).tolist() for values in (options.mean, options.std)
    )
    check_extension(output_path, ".onnx")
    check_output_file(output_path, [Path(net)])
    model = read_external_model(Path(net), options)
    check_output_file(output_path, model.weight_paths)
    class_names = _choose_class_names(model, options.classes)
    score_counts = [2, 1] if len(class_names) == 2 else [len(class_names)]
    if options.has_normalisation:
        channel_means, channel_deviations = _parse_normalisation(mean, std)
        normalise = partial(graph.standardised_rgb, mean=channel_means, deviation=channel_deviations)
        model = replace(model, preprocessing=[normalise, *model.preprocessing])
    model = _adapt_network_input(model)
    if model.reference:
        _check_reference(model, model.reference, score_counts)
    has_logits = options.logits or model.has_logits
    score_graph = _build_sized_graph(model, options.patch_size, score_counts)
    height, width = score_graph.size
    patch = PatchSpec.model_validate({"mpp": options.mpp, **model.patch_fields, "height": height, "width": width})
    probability_graph = _convert_to_probabilities(score_graph, has_logits, patch)

    settings = {"mean": mean, "std": std, "logits": has_logits, **model.settings}
    fields = _merge_card_fields(model, options)
    if len(probability_graph.shape) > 1:
        probability_graph, layout, seam_difference = fit_pixel_layout(
            probability_graph, options.margin, model.min_margin
        )
        settings["seam_difference"] = round(seam_difference, 6)
        fields |= {"unit": "pixel", "pixel_layout": layout}
    elif options.margin is not None:
        raise UsageError(f"{model.name} classifies whole patches, and --margin is for segmentation networks. Omit it.")
    batch_size = "N" if _has_dynamic_batch_size(probability_graph, patch) else probability_graph.batch_size
    parts = list(probability_graph.parts)
    parts[0].graph.input[0].type.CopyFrom(
        helper.make_tensor_type_proto(TensorProto.FLOAT, [batch_size, 3, *patch.size])
    )
    return save_model(output_path, parts, patch, class_names, method="wrapped", settings=settings, **fields)


def _choose_class_names(model: ExternalModel, provided_names: Sequence[str] | None) -> list[str]:
    names = list(model.class_names if provided_names is None else provided_names)
    if provided_names is None and len(names) == 1:
        names.insert(0, f"not {names[0]}")
    names = [normalize_name(name) for name in names]
    has_distinct_names = len(set(map(get_name_key, names))) >= max(len(names), 2)
    if isinstance(provided_names, str) or not has_distinct_names or not all(names):
        raise UsageError(
            "--classes needs two or more different names, in the order of the network's outputs. For a single sigmoid, "
            "name the negative class and then the positive one."
        )
    return names


def _parse_normalisation(mean: Sequence[float] | None, std: Sequence[float] | None) -> tuple[list[float], list[float]]:
    """Validate `mean` and `std`, and return both on the scale from 0 to 1. Any value above 1 implies 0 to 255."""
    provided_arrays = [np.asarray(values, float) for values in (mean, std) if values is not None]
    is_valid = all(values.size in (1, 3) and np.isfinite(values).all() for values in provided_arrays)
    if not is_valid or 0 in (std or ()):
        raise UsageError("--mean and --std each take one number or three (R,G,B), and --std must not contain 0.")
    scale = 255 if max(values.max() for values in provided_arrays) > 1 else 1
    return [value / scale for value in mean or [0]], [value / scale for value in std or [1]]


def _adapt_network_input(model: ExternalModel) -> ExternalModel:
    input_axes = find_input_axes(model.network, model.name, model.input_axes)
    takes_bytes = model.network.graph.input[0].type.tensor_type.elem_type == TensorProto.UINT8
    if takes_bytes and model.preprocessing:
        raise UsageError(f"{model.name} takes uint8 pixels, which cannot be normalised. Omit --mean and --std.")
    adapt_input(model.network, input_axes)
    return replace(model, input_axes=input_axes)


def _check_reference(model: ExternalModel, reference: ReferenceTensors, score_counts: Sequence[int]) -> None:
    """Raise an error unless the graph gives the output that the model's authors recorded."""
    _, _, height, width = reference.pixels.shape
    score_graph = build_score_graph(model, (height, width), score_counts)
    actual = score_graph.compute_scores(np.moveaxis(reference.pixels, 1, -1)).ravel()
    expected = reference.scores.ravel()
    if actual.size != expected.size:
        cause = f"it has {expected.size} values, and the network gives {actual.size}"
    elif (
        np.isclose(actual, expected, REFERENCE_TOLERANCE, REFERENCE_TOLERANCE).mean()
        < 1 - MAX_REFERENCE_MISMATCH_FRACTION
    ):
        cause = f"they differ by up to {np.abs(actual - expected).max():.2g}"
    else:
        return
    raise HistozooError(
        f"histozoo does not reproduce the test output of {model.name} from its test input: {cause}. Check the package "
        "with `bioimageio test`."
    )


def _build_sized_graph(model: ExternalModel, patch_size: int | None, score_counts: Sequence[int]) -> ScoreGraph:
    """Build the graph at the network's fixed size, or else at `patch_size` or the model's default."""
    fixed_sizes = get_input_dimensions(model.network)[2:]
    if patch_size and (other_sizes := set(fixed_sizes) - {0, patch_size}):
        raise UsageError(f"{model.name} requires patches of {min(other_sizes)} px. Omit --patch-size.")
    default_sizes = (patch_size, patch_size) if patch_size else model.default_size or (0, 0)
    size: Size = fixed_sizes[0] or default_sizes[0], fixed_sizes[1] or default_sizes[1]
    if 0 < min(size) <= max(size) <= MAX_PATCH_SIZE_PX:
        return build_score_graph(model, size, score_counts)
    if size == (0, 0):
        # The size of a classifier's patches decides its results, so only a segmentation network gets a default.
        with suppress(HistozooError):
            score_graph = build_score_graph(model, (DEFAULT_WINDOW_SIZE_PX, DEFAULT_WINDOW_SIZE_PX), score_counts)
            if len(score_graph.shape) > 1:
                return score_graph
    raise HistozooError(
        f"{model.name} has no fixed height and width of up to {MAX_PATCH_SIZE_PX} px. Set the size with --patch-size."
    )


def _convert_to_probabilities(score_graph: ScoreGraph, has_logits: bool, patch: PatchSpec) -> ScoreGraph:
    """Append the activation and, to a single score, its complement. Raise an error unless these are probabilities."""
    is_binary = score_graph.shape[0] == 1

    def compute_probabilities(scores: Array) -> Array:
        if not is_binary:
            return apply_channel_softmax(scores)
        positive = scores.sigmoid() if has_logits else scores
        return graph.concatenate([1 - positive, positive])

    probability_graph = score_graph.append_step(compute_probabilities) if has_logits or is_binary else score_graph
    probabilities = probability_graph.compute_scores(self_test_patches(patch))
    if not np.isfinite(probabilities).all():
        raise HistozooError(f"The scores of {score_graph.name} are not finite. Check its input normalisation.")
    if has_logits:
        return probability_graph
    if is_binary:
        flat_patches = np.broadcast_to(np.array(EXTREME_COLOURS)[:, None, None], (len(EXTREME_COLOURS), *patch.size, 3))
        probabilities = np.concatenate([probabilities, probability_graph.compute_scores(flat_patches)])
    if (probabilities < -1e-6).any() or (np.abs(probabilities.sum(axis=1) - 1) > 1e-3).any():
        cause = "they are not between 0 and 1" if is_binary else "they do not sum to 1"
        raise HistozooError(
            f"The outputs of {score_graph.name} are not probabilities: {cause}. If they are logits, add --logits. "
            "A network with a separate sigmoid for each of several classes cannot be wrapped."
        )
    return probability_graph


def _has_dynamic_batch_size(score_graph: ScoreGraph, patch: PatchSpec) -> bool:
    """Test whether batch sizes 1 and 3 agree. Many exported networks declare a batch size of 1 but accept any."""
    patches = self_test_patches(patch)[[0, 1, 0]]
    try:
        single_scores, batch_scores = (
            (score_graph if size == score_graph.batch_size else replace(score_graph, batch_size=size)).compute_scores(
                patches
            )
            for size in (1, 3)
        )
    except HistozooError:
        return False
    return single_scores.shape == batch_scores.shape and np.allclose(single_scores, batch_scores, atol=1e-4)


def _merge_card_fields(model: ExternalModel, options: WrapOptions) -> dict[str, Any]:
    """Return the descriptive fields of `model` as printable text. Those in `options` take precedence."""
    fields: dict[str, Any] = {
        key: convert_authors(value) if key == "authors" else convert_text(value)
        for key, value in model.card_fields.items()
    }
    return fields | options.card_fields | ({"citation": options.citation} if options.citation else {})
