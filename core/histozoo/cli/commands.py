"""The click commands. Their docstrings are the help texts."""

import json
from pathlib import Path
from typing import Any

import click

import histozoo
from histozoo.cli import formatting
from histozoo.cli.options import PATH_TYPE, add_options, add_output_option
from histozoo.options import commands
from histozoo.utils.errors import format_bullets

MAX_PRINTED_COMPARISONS = 6

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
model_output_option = add_output_option("The model file to write (.onnx).")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(histozoo.__version__, prog_name="histozoo")
def cli() -> None:
    """Train a histopathology method, save it as one ONNX model file, and run it on whole slides.

    For research, not for diagnosis.
    """


@cli.command()
@add_output_option("The directory for the demo's data, model and results.", "demo-output")
@add_options(commands.DemoOptions)
def demo(output: Path, cells: bool, slides: bool, ihc: bool) -> None:
    """Train a model on a sample image, and classify the tissue in that image."""
    image_path = histozoo.demo(output, cells=cells, slides=slides, ihc=ihc)
    if cells:
        click.echo("Trained gd-glcm on annotated cells in two simulated sections, and counted cells in eight others.")
    elif slides:
        click.echo("Trained haralick+lda on the labels of twenty simulated slides, and classified four others.")
    elif ihc:
        click.echo("Wrote seven simulated IHC fields, and scored one of them.")
    else:
        click.echo("Trained haralick-mlp on model-labelled tiles of one IHC image, and classified that image.")
    click.echo(f"This shows the workflow, not accuracy.\n\nOpen {image_path}")


@cli.command()
@click.argument("name", required=False)
@json_option
@add_options(commands.MethodsOptions)
def methods(name: str | None, as_json: bool, pieces: bool) -> None:
    """List the installed methods, or show the settings of one.

    NAME is a method, a pair written as extractor+classifier, or a component.
    """
    entries = histozoo.methods(name, pieces=pieces)
    format_entries = formatting.format_method_settings if name else formatting.format_methods
    click.echo(json.dumps(entries, indent=2) if as_json else format_entries(entries))


@cli.command()
@json_option
@add_options(commands.ModelsOptions)
def models(as_json: bool, **options: Any) -> None:
    """List the pretrained models, installed or not, and those of your catalogues.

    You can give their names wherever a command takes a MODEL. The filters ignore letter case and punctuation.
    """
    entries = histozoo.models(**options)
    click.echo(json.dumps(entries, indent=2) if as_json else formatting.format_models(entries))


@cli.command()
@json_option
@add_options(commands.CataloguesOptions)
def catalogues(as_json: bool, **options: Any) -> None:
    """List, add or remove your lab's catalogues of models.

    A catalogue is a directory or a Hugging Face repository of model files. `histozoo models` lists its models, which
    run by name. The environment variable HISTOZOO_CATALOGUES adds further catalogues.
    """
    entries = histozoo.catalogues(**options)
    click.echo(json.dumps(entries, indent=2) if as_json else formatting.format_catalogues(entries))


@cli.command()
@click.argument("model")
@model_output_option
def fetch(model: str, output: Path) -> None:
    """Save a pretrained model as one file that runs without plugins or internet access.

    MODEL is a name that `histozoo models` lists, or a Hugging Face address of the form hf://owner/repository/file.onnx.
    To choose a commit, tag or branch, write hf://owner/repository@revision/file.onnx.
    """
    click.echo(formatting.format_saved_model(output, histozoo.fetch(model, output)))


@cli.command()
@click.argument("model")
@json_option
def info(model: str, as_json: bool) -> None:
    """Show a model's card: what it is for, its classes, training data, score and licence."""
    card = histozoo.info(model)
    if as_json:
        click.echo(card.model_dump_json(indent=2, exclude=histozoo.Card.GRAPH_FIELDS))
    else:
        click.echo(formatting.format_card(card))


@cli.command()
@click.argument("model")
@add_options(commands.DescribeOptions)
def describe(model: str, **options: Any) -> None:
    """Record in a model file what the model is for, and who made it.

    MODEL is the file to edit. Its predictions do not change, and its existing results remain valid. Fields that you do
    not give keep their values, and an empty text clears a field.
    """
    click.echo(formatting.format_card(histozoo.describe(model, **options)))


@cli.command()
@click.argument("data", type=PATH_TYPE)
@model_output_option
@add_options(commands.TrainOptions)
def train(data: Path, output: Path, **options: Any) -> None:
    """Train a method and save the model.

    DATA is a directory with one subdirectory of images for each class, a directory of annotated slides, or a table of
    images and their labels.
    """
    card = histozoo.train(data, output, **options)
    click.echo(formatting.format_saved_model(output, card))
    click.echo(f"Score: {formatting.format_score(card)}.")
    _echo_optimisations(card)


def _echo_optimisations(card: histozoo.Card) -> None:
    for key, label in (("pruning", "Pruned"), ("int8", "A CPU runs it in int8")):
        if key in card.training:
            click.echo(f"{label}: {formatting.format_value(card.training[key])}.")


@cli.command()
@click.argument("data", type=PATH_TYPE)
@add_output_option("The directory for the report.")
@add_options(commands.EvaluateOptions)
def evaluate(data: Path, output: Path, **options: Any) -> None:
    """Compare methods by cross-validation on held-out patients.

    DATA is labelled data in any form that train accepts.
    """
    click.echo(formatting.format_ranking(histozoo.evaluate(data, output, **options)))
    click.echo(f"\nOpen {output / 'report.html'}")


@cli.command()
@click.argument("data", type=PATH_TYPE)
@add_output_option("The table to write: .csv, .parquet, or .h5ad for AnnData.")
@add_options(commands.FeaturesOptions)
def features(data: Path, output: Path, **options: Any) -> None:
    """Write a table of the features of each patch.

    DATA is labelled data in any form that train accepts, or a directory of images without labels.
    """
    feature_names = histozoo.features(data, output, **options)
    click.echo(f"Wrote {output}: {len(feature_names):,} features for each patch.")


@cli.command()
@click.argument("tables", type=PATH_TYPE, nargs=-1, required=True)
@add_output_option("The CSV table to write.")
def pool(tables: tuple[Path, ...], output: Path) -> None:
    """Average the per-patient predictions of several models.

    TABLES are patient tables that predict or infer wrote with --samples, for example one for each magnification.
    """
    click.echo(f"Wrote {output}: {len(histozoo.pool(tables, output).patients)} patients.")


@cli.command()
@click.argument("model")
@click.argument("images", type=PATH_TYPE, nargs=-1, required=True)
@add_output_option("The CSV table to write.")
@add_options(commands.PredictOptions)
def predict(model: str, images: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Predict one class for each image.

    IMAGES are image files, or directories that are searched for images. MODEL is a model file or the name of a
    pretrained model.
    """
    predictions = histozoo.predict(model, images, output, **options)
    classified_count = sum(map(bool, predictions.classes))
    click.echo(f"Wrote {output}: {classified_count} images classified.")
    if error_messages := list(predictions.problems.values()):
        raise histozoo.HistozooError(f"{len(error_messages)} could not be classified:{format_bullets(error_messages)}")


@cli.command()
@click.argument("model")
@click.argument("slides", type=PATH_TYPE, nargs=-1, required=True)
@add_output_option("The directory for the results.")
@add_options(commands.InferOptions)
def infer(model: str, slides: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Classify the tissue tiles, the pixels or the cells in whole slides.

    SLIDES are slide files, or directories that are searched for slides. MODEL is a model file or the name of a
    pretrained model.
    """
    _print_summaries(histozoo.infer(model, slides, output, **options), output)


def _print_summaries(summaries: list[Any], output: Path) -> None:
    for summary in summaries:
        click.echo(formatting.format_slide_summary(summary, output))
    if any(summary.regions for summary in summaries):
        click.echo(f"These totals are of all regions together. For each region, see {output / 'regions.csv'}")
    _check_all_finished(summaries)


def _check_all_finished(summaries: list[Any]) -> None:
    error_messages = [summary.message for summary in summaries if summary.status in ("failed", "incomplete")]
    if error_messages:
        raise histozoo.HistozooError(
            f"{len(error_messages)} of {len(summaries)} slides failed or are incomplete:"
            f"{format_bullets(error_messages)}"
        )


@cli.command()
@click.argument("images", type=PATH_TYPE, nargs=-1, required=True)
@add_output_option(
    "The directory for counts, tables and overviews, or for a single image a .geojson or .geojson.gz file."
)
@add_options(commands.DetectOptions)
def detect(images: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Segment, measure and count cells, without training a model.

    IMAGES are image files, or directories that are searched for images.
    """
    result = histozoo.detect(images, output, **options)
    if isinstance(result, list):
        _print_summaries(result, output)
    else:
        detector = formatting.format_detector(result.detector.description)
        calibration = formatting.format_calibration(result.calibration)
        count_text = histozoo.choose_report(result.statistics).format_count(result.statistics)
        click.echo(f"Wrote {output}: {count_text} ({detector}).{calibration}")


@cli.command()
@click.argument("images", type=PATH_TYPE, nargs=-1, required=True)
@add_output_option("The directory for the results.")
@add_options(commands.MeasureStainOptions)
def measure_stain(images: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Measure the stained area and its optical density, without training a model.

    IMAGES are image or slide files, or directories that are searched for them.
    """
    _print_summaries(histozoo.measure_stain(images, output, **options), output)


@cli.command()
@click.argument("results", type=PATH_TYPE)
@add_output_option("The directory for the statistics, figures and report.")
@add_options(commands.CompareOptions)
def compare(results: Path, output: Path, **options: Any) -> None:
    """Test for differences between groups of animals or patients.

    RESULTS is an output directory of infer, detect or measure-stain.
    """
    comparison = histozoo.compare(results, output, **options)
    if len(comparison.sentences) > MAX_PRINTED_COMPARISONS:
        click.echo(
            f"{len(comparison.sentences)} comparisons. Select fewer with --measures and --regions to reduce the "
            "correction for multiple testing."
        )
    else:
        click.echo("\n\n".join(comparison.sentences).replace("\u2212", "-"))
    click.echo(f"\nOpen {comparison.report}")
    if comparison.left_out:
        raise histozoo.HistozooError(
            f"These slides in the sample sheet are excluded from the comparison:{format_bullets(comparison.left_out)}"
        )


@cli.command("sample-frames")
@click.argument("results", type=PATH_TYPE)
@add_output_option("The directory for the frames. Frames and counts that it has already are kept.")
@add_options(commands.SampleFramesOptions)
def sample_frames(results: Path, output: Path, **options: Any) -> None:
    """Draw a random sample of counting frames, for validation against manual counts.

    RESULTS is an output directory of infer, detect or measure-stain.
    """
    sample = histozoo.sample_frames(results, output, **options)
    task = (
        "count the crosses that lie on each class"
        if sample.is_point_counting
        else "count the cells inside the frame or on a dashed green line, unless they touch a solid red line"
    )
    click.echo(
        f"{output} has {len(sample.images)} frames. In each image, {task}.\n"
        f"The classes are: {', '.join(sample.class_names)}.\n"
        f"Type the numbers into {sample.table}, or mark points in napari, QuPath or Fiji. Then run `histozoo validate`."
    )
    if sample.left_out:
        raise histozoo.HistozooError(f"These slides are not sampled:{format_bullets(sample.left_out)}")


@cli.command()
@click.argument("frames", type=PATH_TYPE)
@add_output_option("The directory for the corrected estimates and the report.")
@add_options(commands.ValidateOptions)
def validate(frames: Path, output: Path, **options: Any) -> None:
    """Compare automatic with manual counts, and correct them, with confidence intervals.

    FRAMES is the output directory of sample-frames, after its frames have been counted.
    """
    validation = histozoo.validate(frames, output, **options)
    overall_group = validation.rows[0].group
    for row, sentence in zip(validation.rows, validation.sentences, strict=True):
        if row.group == overall_group or len(validation.rows) <= MAX_PRINTED_COMPARISONS:
            click.echo(sentence)
    click.echo(f"\nOpen {validation.report}")


@cli.command()
@click.argument("slides", type=PATH_TYPE, nargs=-1, required=True)
@add_output_option("The output directory, with one file for each slide.")
@add_options(commands.EmbedOptions)
def embed(slides: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Write the features (embeddings) of each slide's tissue tiles.

    SLIDES are slide files, or directories that are searched for slides. The output can be read by CLAM, TRIDENT,
    scanpy or R.
    """
    results = histozoo.embed(slides, output, **options)
    for result in results:
        line = f"{result.name}: {result.status}"
        if result.file:
            line += f", {result.rows:,} rows of {result.features:,} features in {output / result.file.name}"
        click.echo(line)
    _check_all_finished(results)


@cli.command()
@click.argument("net", type=PATH_TYPE)
@model_output_option
@add_options(commands.WrapOptions)
def wrap(net: Path, output: Path, **options: Any) -> None:
    """Convert a neural network that was trained elsewhere into a histozoo model.

    NET is an ONNX file, a WSInfer model's directory or config.json, or a bioimage.io package. By default an ONNX file's
    input is taken to be RGB from 0 to 255, and its output class probabilities, for a patch or for each pixel.
    """
    card = histozoo.wrap(net, output, **options)
    click.echo(formatting.format_saved_model(output, card))


@cli.command()
@click.argument("model")
@click.option(
    "--data", type=PATH_TYPE, required=True, help="Your images, with or without labels, in any form that train accepts."
)
@model_output_option
@add_options(commands.OptimizeOptions)
def optimize(model: str, data: Path, output: Path, **options: Any) -> None:
    """Make a faster copy of a model by quantizing it to 8-bit integers (int8), and optionally by pruning it.

    The copy is saved only if it is faster and as accurate on your data.
    """
    card = histozoo.optimize(model, data, output, **options)
    click.echo(f"Saved {output}.")
    _echo_optimisations(card)


@cli.command()
@click.argument("model")
@add_output_option("The directory for the exported files.")
@add_options(commands.ExportOptions)
def export(model: str, output: Path, **options: Any) -> None:
    """Export a model for QuPath, bioimage.io or Hugging Face, without local paths."""
    files = histozoo.export(model, output, **options)
    click.echo(f"Wrote {', '.join(file.name for file in files)} into {output}.")


@cli.command()
@add_options(commands.SetupQupathOptions)
def setup_qupath(**options: Any) -> None:
    """Add scripts to QuPath's menu that run and train models."""
    scripts = histozoo.setup_qupath(**options)
    click.echo(f"Installed:{format_bullets(list(map(str, scripts)))}")
    click.echo("In QuPath, choose Automate > User scripts > histozoo > Run a model, and then Run > Run.")


@cli.command()
@click.argument("name")
@add_output_option("The directory for the new package.")
@add_options(commands.NewPluginOptions)
def new_plugin(name: str, output: Path, **options: Any) -> None:
    """Create a plugin package to use as a starting point for your own.

    It contains a small working component called NAME, a README and tests. With --kind model it contains
    your trained model instead, and NAME has the form lab.model.
    """
    histozoo.new_plugin(name, output, **options)
    click.echo(f"Wrote the plugin {name} into {output}. Its README.md has the next steps.")


@cli.command()
@click.argument("path", type=PATH_TYPE, required=False)
def view(path: Path | None) -> None:
    """Open a study, a slide or a result in napari.

    PATH is a directory of images or one image, which opens as a study, or the results directory of one slide.
    """
    histozoo.view(path)


@cli.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the installation: versions, plugins, slide readers and the GPU."""
    diagnosis = histozoo.doctor()
    click.echo(json.dumps(vars(diagnosis), indent=2) if as_json else formatting.format_diagnosis(diagnosis))
    if diagnosis.problems:
        raise histozoo.HistozooError(f"The installation has problems:{format_bullets(diagnosis.problems)}")
