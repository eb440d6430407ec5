"""`measure-stain`: the stained area and its optical density, with no training."""

from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path

from histozoo.cohorts import cohort_tables
from histozoo.inference import infer
from histozoo.inference.pipeline import Pipeline
from histozoo.inference.result_writer import ResultWriter
from histozoo.inference.stain_model import build_patch_spec, estimate_stain_vectors, save_stain_model
from histozoo.model.stains import ANY_CHANNEL, STAIN_PRESETS, StainSpec, find_stain_preset
from histozoo.options.commands import InferOptions, MeasureStainOptions
from histozoo.options.declaration import with_options
from histozoo.results.summary import SlideSummaries
from histozoo.slides.discovery import find_images
from histozoo.slides.opening import open_calibrated_slide
from histozoo.tables.in_memory import ImageInput, to_image_paths
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.files import StrPath, check_output_file

MAX_DENSITY = 3


@with_options(MeasureStainOptions)
def measure_stain(images: ImageInput, output: StrPath, options: MeasureStainOptions) -> SlideSummaries:
    """Measure the fraction of the tissue that has a stain, and the stain's mean optical density or intensity.

    This saves a pixel model of the classes `positive` and `negative` in `output`, and runs it as `infer` does.

    Parameters
    ----------
    images : path, array, or a list of them
        Images or slides, or directories that are searched recursively.
    output : path
        The directory for the results.

    Returns
    -------
    list of SlideSummary
        As from `infer`. `to_frame()` has `share_positive`, and `mean_od` or `mean_intensity`.

    Examples
    --------
    >>> table = histozoo.measure_stain("slide.tif", "stained-area", stain="dab").to_frame()
    >>> table["threshold"].item(), 0 < table["share_positive"].item() < 1
    (0.2, True)
    """
    with open_pipeline(to_image_paths(images), Path(output), options) as (pipeline, writer):
        return writer.write_all(pipeline)


def open_pipeline(
    paths: list[Path], output_directory: Path, options: MeasureStainOptions
) -> AbstractContextManager[tuple[Pipeline, ResultWriter]]:
    model_path, infer_options = prepare_inference(paths, output_directory, options)
    return infer.open_pipeline(model_path, paths, output_directory, infer_options)


def prepare_inference(
    paths: list[Path], output_directory: Path, options: MeasureStainOptions
) -> tuple[Path, InferOptions]:
    """Save the stain's model in `output_directory`, and return its path and the options that run it."""
    check_output_file(output_directory / cohort_tables.SUMMARY_TABLE)
    first_image = find_images(paths)[0]
    values = {field.name: getattr(options, field.name, None) for field in fields(InferOptions)}
    preset = find_stain_preset(options.stain)
    if preset:
        stain = _configure_preset(preset, options)
    else:
        stain = _configure_channel(first_image, options)
        if options.stain.casefold() != ANY_CHANNEL:
            values["channels"] = [stain.name]
    model_path = save_stain_model(stain, options.model_mpp, output_directory)
    values |= {"stain_vectors": None, "device": "cpu"}
    return model_path, InferOptions(**{name: value for name, value in values.items() if value is not None})


def _configure_preset(preset: StainSpec, options: MeasureStainOptions) -> StainSpec:
    if options.channels or options.intensity_range:
        raise UsageError(f"{preset.name} is a brightfield stain, so --channels and --intensity-range do not apply.")
    stain = preset
    if options.threshold is not None:
        if not 0 < options.threshold < MAX_DENSITY:
            raise UsageError(
                f"--threshold is an optical density for {preset.name}, and must be above 0 and below "
                f"{MAX_DENSITY}. The default is {preset.threshold}."
            )
        stain = stain.model_copy(update={"threshold": float(options.threshold)})
    if options.has_vector_options and preset.kind != "dye":
        raise UsageError(f"{preset.name} has no stain vectors. Omit --stain-vectors and --estimate-vectors.")
    if options.stain_vectors:
        vectors = tuple(map(float, options.stain_vectors))
        return stain.model_copy(update={"vectors": vectors, "vectors_source": "option"})
    if options.estimate_vectors:
        read_options = options.build_read_options().apply_patch_spec(build_patch_spec(stain, options.model_mpp)[0])
        with open_calibrated_slide(options.estimate_vectors, options.mpp, read_options) as slide:
            vectors = estimate_stain_vectors(slide, stain, options.model_mpp)
        return stain.model_copy(update={"vectors": vectors, "vectors_source": "estimated"})
    return stain


def _configure_channel(first_image: Path, options: MeasureStainOptions) -> StainSpec:
    read_options = options.build_read_options()
    if options.stain.casefold() != ANY_CHANNEL:
        read_options = replace(read_options, channels=(*read_options.channels, options.stain))
    if len(set(map(str.casefold, read_options.channels))) > 1:
        raise UsageError("One fluorescence channel is measured at a time. Name it with --stain, and omit --channels.")
    if options.has_vector_options:
        raise UsageError(
            f"--stain {options.stain} is not a preset, so it names a fluorescence channel, which has no stain vectors. "
            "Give the preset that is most like your stain."
        )
    name = read_options.channels[0] if read_options.channels else "1"  # which also matches an image's only channel
    if options.threshold is not None:
        return StainSpec(name=name, kind="fluorescence", threshold=options.threshold)
    preset_names = ", ".join(preset.name for preset in STAIN_PRESETS)
    try:
        with open_calibrated_slide(first_image, None, replace(read_options, modality="fluorescence")) as slide:
            assert slide.glow
            channel = slide.glow.intensity_ranges.channels[0]
    except HistozooError as error:
        raise UsageError(f"--stain takes one of {preset_names}, or a fluorescence channel. {error}") from None
    raise UsageError(
        "A fluorescence channel has no default threshold, since intensities depend on the exposure. Give --threshold "
        f"as a stored pixel value. In channel {channel.name} of {first_image.name}, the background is about "
        f"{channel.dark:.4g} and a strong signal about {channel.bright:.5g}. Choose a value between them that "
        "leaves a negative control unstained."
    )
