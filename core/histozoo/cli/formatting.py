"""Formatting of results as text for a terminal."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from histozoo.cli.doctor import Diagnosis
    from histozoo.model.card import Card
    from histozoo.results.summary import SlideSummary
    from histozoo.slides.calibration_record import CalibrationRecord
    from histozoo.utils.geometry import PatchSpec

LINE_WIDTH = 100


def format_methods(entries: list[dict[str, Any]]) -> str:
    """Format one line for each method or component."""
    name_width = max((len(entry["name"]) for entry in entries), default=0)
    lines = []
    for entry in entries:
        role = f"{entry['role']:<12}" if "role" in entry else ""
        lines.append(f"{entry['name']:<{name_width}}  {role}{entry['summary']}")
    return "\n".join([*lines, "", "`histozoo methods NAME` shows the settings of one of them."])


def format_method_settings(entries: list[dict[str, Any]]) -> str:
    blocks = []
    for entry in entries:
        if "role" not in entry:
            description = f"{entry['extractor']}+{entry['classifier']}"
        elif entry["kinds"]:
            description = f"{entry['role']} of the kind {' or '.join(entry['kinds'])}"
        else:
            description = entry["role"]
        lines = [f"{entry['name']}  ({description}, from {entry['provider']})", _wrap_text(entry["summary"], 2, 2)]
        for name, setting in entry["settings"].items():
            text = f"{name}={format_value(setting['default'])}: {setting.get('description', '')}"
            lines.append(_wrap_text(text, 4, 8))
        if entry.get("citation"):
            lines.append(_wrap_text(f"Citation: {entry['citation']}", 2, 4))
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def format_models(entries: list[dict[str, Any]]) -> str:
    from histozoo.zoo.entries import format_model_entry

    blocks = []
    for entry in entries:
        *details, last_line = format_model_entry(entry)
        # The install command is the last line, and stays unwrapped so that it can be copied.
        wrapped_last_line = _wrap_text(last_line, 2, 4) if entry["installed"] else f"  {last_line}"
        title = f"{entry['name']}  (from {entry['provider']})"
        blocks.append("\n".join([title, *(_wrap_text(detail, 2, 4) for detail in details), wrapped_last_line]))
    return "\n\n".join(blocks) or "No model matches. `histozoo models` lists all, and `histozoo train` trains your own."


def format_catalogues(catalogues: list[dict[str, Any]]) -> str:
    blocks = [
        f"{catalogue['name']}  ({catalogue['location']})\n"
        + _wrap_text(f"Models: {format_value(catalogue['models']) or 'none'}", 2, 4)
        for catalogue in catalogues
    ]
    return "\n\n".join(blocks) or "There are no catalogues. To add one, run `histozoo catalogues --add DIRECTORY`."


def format_saved_model(path: Path, card: Card) -> str:
    class_count = len(card.class_names)
    noun = "classes" if class_count > 1 else "class"
    lines = [f"Saved {path}: {class_count} {noun}, {_format_input(card)}."]
    if card.detector:
        lines.append(f"Cell detector: {format_detector(card.detector)}.")
    if card.fine_tuning_report:
        lines.append(_wrap_text(card.fine_tuning_report, 0, 0))
    if card.aggregator_name:
        lines.append(f"Aggregator of a slide's tiles: {card.aggregator_name}.")
    return "\n".join(lines)


def format_detector(description: Mapping[str, object]) -> str:
    return format_value({key: value for key, value in description.items() if key != "fine_tuning"})


def _format_input(card: Card) -> str:
    return (
        f"{card.sampling.feature_count} features from maps of the image"
        if card.sampling
        else format_patch_spec(card.patch)
    )


def format_patch_spec(spec: PatchSpec) -> str:
    scale = f"at {spec.mpp:.4g} um/px" if spec.mpp else "of unknown pixel size"
    channels = f", of the fluorescence channels {', '.join(spec.fluorescence.names)}" if spec.fluorescence else ""
    return f"{spec.width} x {spec.height} px patches {scale}{channels}"


def format_score(card: Card) -> str:
    if card.scores is None:
        return f"none, because {card.training.get('no_score', 'the model was trained elsewhere')}"
    return card.scores.text


def format_card(card: Card) -> str:
    stain = card.measured_stain
    fields = {
        "Description": card.description or "not stated",
        "Task": card.task or card.unit,
        "Stain": card.stain or "not stated",
        "Organ": card.organ or "not stated",
        "Species": card.species or "not stated",
        "Authors": "; ".join(card.authors) or "not stated",
        "Training data": card.training_data or "not stated",
        "Method": card.method,
        "Classes": card.class_names,
        "Input": f"{card.unit}s, as {_format_input(card)}",
        **({"Detector": format_detector(card.detector)} if card.detector else {}),
        **({"Fine-tuning": card.fine_tuning_report} if card.fine_tuning_report else {}),
        **({"Measures": stain.model_dump(mode="json", exclude_none=True)} if stain else {}),
        "Score": format_score(card),
        **({"Score by its authors": card.held_out_score} if card.held_out_score else {}),
        **{key.replace("_", " ").capitalize(): value for key, value in (card.settings | card.training).items()},
        "Licence": card.licence or "not stated",
        "Method's citation": card.citation or "not stated",
        "Saved by": f"histozoo {card.histozoo_version}, model format {card.format_version}",
    }
    fields.pop("No score", None)
    return "\n".join(_wrap_text(f"{key + ':':<22} {format_value(value)}", 0, 23) for key, value in fields.items())


def format_slide_summary(summary: SlideSummary, output: Path) -> str:
    from histozoo.tasks.selection import choose_report

    if summary.status == "failed":
        return f"{summary.name}: failed"
    details = [summary.status, choose_report(summary).format_count(summary)]
    if summary.unfamiliar_cells:
        details.append(f"{summary.unfamiliar_cells:,} of them out-of-distribution")
    if summary.stain_text:
        details.append(summary.stain_text)
    if summary.slide_prediction_text:
        details.append(summary.slide_prediction_text)
    if len(summary.hotspots) == 1:
        details += [f"hotspot {hotspot.share:.1%}" for hotspot in summary.hotspots.values()]
    if summary.excluded_classes:
        details.append(f"totals exclude {' and '.join(summary.excluded_classes)}")
    if summary.unread_tiles:
        details.append(f"{summary.unread_tiles} unreadable")
    warning = "".join(
        f" {text}" for text in (summary.ood_warning, summary.stain_warning, summary.region_warning) if text
    )
    image_path = output / summary.name / ("deciding-tiles.png" if summary.slide_prediction_text else "overview.png")
    images = f"{image_path} and intensities.png" if summary.intensity_classes else image_path
    return f"{summary.name}: {', '.join(details)}.{format_calibration(summary.calibration)}{warning} See {images}"


def format_calibration(record: CalibrationRecord | None) -> str:
    """Format the calibration values that a user should check as sentences, each with a leading space."""
    if not record:
        return ""
    notes = []
    if record.channels and record.cell_diameter_px:
        notes.append(f"Cells were detected in channel {record.nuclear_channel}.")
    if record.channels and (len(record.channels) > 1 or not record.cell_diameter_px):
        notes.append(f"Fluorescence channels used: {', '.join(record.channels)}.")
    if record.stain_vectors_source == "estimated":
        notes.append(f"Estimated stain vectors: {','.join(map(str, record.stain_vectors or ()))}.")
    if record.cell_diameter_source == "estimated":
        size = f"{record.cell_diameter_um:g} um" if record.cell_diameter_um else f"{record.cell_diameter_px:g} px"
        notes.append(f"Cell diameter: {size}.")
    if record.valid_fraction is not None and record.valid_fraction < 1:
        notes.append(f"{1 - record.valid_fraction:.0%} of the image is excluded.")
    return "".join(f" {note}" for note in notes)


def format_ranking(metrics: dict[str, dict[str, Any]]) -> str:
    first_metrics = next(iter(metrics.values()))
    if first_metrics["level"] == "pixel":
        return _format_dice_ranking(metrics)
    counting_lines = _format_counting(first_metrics["counting"]) if "counting" in first_metrics else []
    if "accuracy" not in first_metrics:
        return "\n".join([f"By {first_metrics['protocol']}:", *counting_lines])
    name_width = max(map(len, [*metrics, "method"]))
    level = "cell" if "detector" in first_metrics else first_metrics["level"]
    lines = [
        f"Per {level}, by {first_metrics['protocol']}:",
        "",
        f"{'method':<{name_width}}  balanced (95% interval)   accuracy  ms/patch",
    ]
    for name, row in metrics.items():
        interval = "({:.1%} to {:.1%})".format(*row["intervals"]["balanced_accuracy"])
        values = f"{row['balanced_accuracy']:>6.1%} {interval:<18} {row['accuracy']:>8.1%}  {row['ms_per_patch']:>8.1f}"
        lines.append(f"{name:<{name_width}}  {values}")
    return "\n".join(lines + counting_lines)


def _format_dice_ranking(metrics: dict[str, dict[str, Any]]) -> str:
    def format_dice(scores: dict[str, Any], name: str) -> str:
        if scores[name] is None:
            return "n/a"
        return "{:.3f} ({:.3f} to {:.3f})".format(scores[name], *scores["intervals"][name])

    first_metrics = next(iter(metrics.values()))
    width = max(len(name) for name in ["mean", *first_metrics["classes"]]) + 2
    lines = [f"Over all labelled pixels, by {first_metrics['protocol']}:"]
    for method, scores in metrics.items():
        lines += ["", method, f"{'':<{width}}  Dice (95% interval)     labelled area  predicted area"]
        for name, class_scores in scores["classes"].items():
            areas = "{manual:>13.1%}  {automatic:>14.1%}".format(**class_scores["area_fraction"])
            lines.append(f"{'  ' + name:<{width}}  {format_dice(class_scores, 'dice'):<22}  {areas}")
        lines.append(f"{'  mean':<{width}}  {format_dice(scores, 'mean_dice')}")
    return "\n".join(lines)


def _format_counting(counting: dict[str, Any]) -> list[str]:
    manual_count = sum(counts["manual"] for counts in counting["classes"].values())
    automatic_count = sum(counts["automatic"] for counts in counting["classes"].values())
    return [
        f"\nDetection F1 in fully annotated regions: {counting['detection']['f1']:.1%}",
        *([f"Mean class F1, with detection: {counting['mean_class_f1']:.1%}"] if len(counting["classes"]) > 1 else []),
        f"Cells in these regions: {automatic_count:,.0f} counted automatically, {manual_count:,} annotated.",
    ]


def format_diagnosis(diagnosis: Diagnosis) -> str:
    sections = {title: entries for title, entries in vars(diagnosis).items() if isinstance(entries, dict)}
    blocks = [
        "\n".join([title.capitalize(), *(_wrap_text(f"{name:<38}{text}", 2, 40) for name, text in entries.items())])
        for title, entries in sections.items()
    ]
    if not diagnosis.problems:
        blocks.append("No problems found.")
    return "\n\n".join(blocks)


def format_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={format_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(format_value, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _wrap_text(text: str, first_indent: int, hanging_indent: int) -> str:
    return textwrap.fill(text, LINE_WIDTH, initial_indent=" " * first_indent, subsequent_indent=" " * hanging_indent)
