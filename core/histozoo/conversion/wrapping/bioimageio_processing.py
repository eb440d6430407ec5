"""Translate the preprocessing and postprocessing of a bioimage.io tensor into graph steps."""

from functools import partial

import numpy as np

from histozoo.conversion.wrapping import steps
from histozoo.conversion.wrapping.bioimageio_description import Arguments, Processing, Tensor
from histozoo.conversion.wrapping.external_model import Step
from histozoo.graph import Array
from histozoo.utils.errors import HistozooError

FLOAT_DTYPES = ("float32", "float64")
PIXEL_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")  # they hold 0 to 255 exactly
STEP_IDS = (
    "binarize",
    "clip",
    "ensure_dtype",
    "fixed_zero_mean_unit_variance",
    "scale_linear",
    "scale_range",
    "sigmoid",
    "softmax",
    "zero_mean_unit_variance",
)


class _UnsupportedStepError(Exception):
    """Its argument is the reason, as a clause."""


def translate_steps(tensor: Tensor, axes: str, name: str, *, is_input: bool, is_segmentation: bool) -> list[Step]:
    """Return the steps of `tensor`, whose `axes` are given as letters. `name` identifies the package in errors."""
    descriptions = list(tensor.steps)
    if not descriptions or descriptions[-1].id not in ("ensure_dtype", "binarize"):
        descriptions.append(Processing(id="ensure_dtype", arguments=Arguments(dtype=tensor.data.type)))
    letters = {axis.name: letter for axis, letter in zip(tensor.axes, axes, strict=True)}
    translated_steps = []
    has_integer_values = is_input
    for description in descriptions:
        arguments = description.arguments
        try:
            if description.id not in STEP_IDS:
                raise _UnsupportedStepError("it has no equivalent in a histozoo model")
            if arguments.model_extra:
                raise _UnsupportedStepError(f"its argument {min(arguments.model_extra)} is unknown")
            if description.id == "ensure_dtype":
                exact_dtypes = PIXEL_DTYPES if is_input else (*PIXEL_DTYPES, "int8", "bool")
                if not (arguments.dtype in FLOAT_DTYPES or (has_integer_values and arguments.dtype in exact_dtypes)):
                    raise _UnsupportedStepError(f"it rounds the values to {arguments.dtype}")
                continue
            has_integer_values = description.id == "binarize"
            if description.id == "scale_range" or (description.id == "zero_mean_unit_variance" and not arguments.mean):
                if not is_input or arguments.reference_tensor not in (None, tensor.id):
                    raise _UnsupportedStepError("it uses statistics of an output or of another tensor")
                translated_steps.append(_translate_statistics(description, letters, is_segmentation))
            else:
                translated_steps.append(_translate_fixed_step(description, letters, name))
        except _UnsupportedStepError as error:
            stage = "preprocessing" if is_input else "postprocessing"
            remedy = " To replace the preprocessing by fixed values, give --mean and --std." if is_input else ""
            raise HistozooError(
                f"histozoo cannot reproduce the {stage} step {description.id} of {name}: {error}.{remedy}"
            ) from None
    return translated_steps


def _translate_statistics(description: Processing, letters: dict[str, str], is_segmentation: bool) -> Step:
    """Translate a step that normalises by statistics of the image."""
    arguments = description.arguments
    reduced_axes = {letters.get(axis, "?") for axis in arguments.axes or letters}
    if arguments.mode == "per_dataset" or reduced_axes not in ({"y", "x"}, {"c", "y", "x"}):
        raise _UnsupportedStepError("it uses statistics of a data set, or of axes other than the height and width")
    if is_segmentation:
        raise _UnsupportedStepError(
            "it uses statistics of a whole image, and those of each window would leave seams in a slide"
        )
    if arguments.measure_of_spread != "std":
        raise _UnsupportedStepError(f"its measure_of_spread is {arguments.measure_of_spread}")
    is_per_channel = "c" not in reduced_axes
    if description.id == "zero_mean_unit_variance":
        return partial(steps.standardise_patches, is_per_channel=is_per_channel, eps=arguments.eps)
    percentiles = arguments.min_percentile, arguments.max_percentile
    return partial(
        steps.scale_by_percentiles, is_per_channel=is_per_channel, percentiles=percentiles, eps=arguments.eps
    )


def _translate_fixed_step(description: Processing, letters: dict[str, str], name: str) -> Step:
    """Translate a step whose result for a pixel depends only on that pixel."""
    arguments = description.arguments
    # Format 0.5 names the axis along which the constants vary, and 0.4 those along which they do not.
    varying_axes = {letters.get(arguments.axis, "?")} if arguments.axis else set()
    if arguments.axes:
        varying_axes |= set(letters.values()) - {"b", *(letters.get(axis) for axis in arguments.axes)}
    if varying_axes - {"c"}:
        raise _UnsupportedStepError("it is applied along an axis other than the channels")

    def scale_linearly(values: Array) -> Array:
        gain = steps.broadcast_channel_values(arguments.gain, values)
        return values * gain + steps.broadcast_channel_values(arguments.offset, values)

    def clip_values(values: Array) -> Array:
        values = values if arguments.min is None else values.maximum(arguments.min)
        return values if arguments.max is None else values.minimum(arguments.max)

    def binarise(values: Array) -> Array:
        if values.shape[1] > 1:
            raise HistozooError(f"histozoo cannot reproduce the step binarize of {name} for more than one channel.")
        return values > steps.broadcast_channel_values(arguments.threshold or [], values)

    match description.id:
        case "scale_linear":
            return scale_linearly
        case "sigmoid":
            return Array.sigmoid
        case "softmax":
            return steps.apply_channel_softmax
        case "binarize":
            return binarise
        case "clip" if arguments.model_fields_set.isdisjoint({"min_percentile", "max_percentile"}):
            return clip_values
        case "clip":
            raise _UnsupportedStepError("it clips at percentiles")
        case _:
            return partial(steps.standardise, mean=arguments.mean or [], std=np.add(arguments.std or [], arguments.eps))
