"""The entry of a model in a listing, which is the same for the command line, napari and the gallery."""

from typing import Any

from histozoo.model.card import Card, Scores

type ModelEntry = dict[str, Any]


def build_model_entry(name: str, card: Card, size_bytes: int) -> ModelEntry:
    """Return an entry of the form that `models` lists, for a model that is ready to run.

    Parameters
    ----------
    name : str
        The name to list it under.
    card : Card
        The model's card.
    size_bytes : int
        The size of its file.

    Returns
    -------
    dict
        The main fields of the card as JSON values, and None for what a card does not record.

    Examples
    --------
    >>> histozoo.build_model_entry("mine", histozoo.info("model.onnx"), 250_000)["task"]
    'tile'
    """
    excluded_fields = {"settings", "training", *card.HASH_FIELDS, "self_test", *card.GRAPH_FIELDS}
    return {
        "name": name,
        "summary": card.description,
        **card.model_dump(mode="json", exclude=excluded_fields),
        "task": card.task or card.unit,
        "size_mb": round(size_bytes / 1e6, 2),
        "installed": True,
        **dict.fromkeys(["provider", "source", "install_command", "fetches", "download_mb", "cpu_seconds_per_mm2"]),
    }


def format_model_entry(entry: ModelEntry) -> list[str]:
    """Describe a model in a few lines of plain text.

    Parameters
    ----------
    entry : dict
        An entry that `models` lists.

    Returns
    -------
    list of str
        Its description, and then lines of the form "Label: value", such as its purpose, score, size and speed.

    Examples
    --------
    >>> histozoo.format_model_entry(histozoo.models(organ="breast")[0])[1]
    'Task: cell. Stain: H&E. Organ: breast. Species: human.'
    """
    purpose = [f"{key.capitalize()}: {entry[key]}." for key in ("task", "stain", "organ", "species") if entry[key]]
    scores = [Scores.model_validate(entry["scores"]).text] if entry["scores"] else []
    if entry["held_out_score"]:
        scores.append(f"{entry['held_out_score']} (reported by its authors)")
    size = f"{entry['size_mb']:.3g} MB" if entry["size_mb"] < 100 else f"{entry['size_mb']:,.0f} MB"
    if entry["fetches"]:
        download_size = f" ({entry['download_mb']} MB)" if entry["download_mb"] else ""
        size += f", and the first run downloads {entry['fetches']}{download_size}"
    mpp = entry["patch"]["mpp"]
    speed = entry["cpu_seconds_per_mm2"]
    licence, _, attribution = entry["licence"].partition(". Trained on ")
    fields = {
        "Classes": ", ".join(entry["class_names"]),
        "Pixel size": mpp and f"{mpp:.3g} um/px",
        "Score": "; ".join(scores) or "not measured on held-out data",
        "Size": size,
        "Speed": speed and f"about {speed:g} s per mm2 of tissue on one CPU core",
        "Licence": f"{licence} (`histozoo info` has the full terms)" if attribution else licence,
        "Not installed. To install": not entry["installed"] and entry["install_command"],
    }
    lines = [entry["description"], " ".join(purpose), *(f"{key}: {value}" for key, value in fields.items() if value)]
    return list(filter(None, lines))
