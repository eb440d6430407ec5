"""A model card as Markdown, for the README of every export and package."""

import html
import re
from collections.abc import Mapping

from histozoo.model.card import Card


def format_model_readme(card: Card) -> str:
    """Describe a model in Markdown: its purpose, input, training data, scores, licence and citation.

    Parameters
    ----------
    card : Card
        The model's card. Its text is escaped, so that none of it is rendered as markup.

    Returns
    -------
    str
        A document with a title and sections, to which an exporter can append further sections.

    Examples
    --------
    >>> histozoo.format_model_readme(histozoo.info("gd-glcm.kather2016")).splitlines()[0]
    '# A histozoo model'
    """
    purpose = {
        "Task": card.task or card.unit,
        "Stain": card.stain,
        "Organ": card.organ,
        "Species": card.species,
        "Classes": ", ".join(card.class_names),
        "Input": _describe_input(card),
    }
    training = {
        "Method": card.method,
        "Pretrained weights": card.training.get("pretrained_weights"),
        "Cell detector": card.detector and card.detector["name"],
        "Data": card.training_data,
        "Images": card.training.get("images"),
        "Patients or slides": card.training.get("groups"),
    }
    validation = {
        "Measured by histozoo": card.scores.text if card.scores else "no score on held-out data",
        "Reported by the authors": card.held_out_score,
    }
    credit = {
        "Authors": "; ".join(card.authors),
        "Licence": card.licence or "not stated",
        "Citation of the method": card.citation,
    }
    blocks = ["# A histozoo model", _escape_markdown(card.description), "For research, not for diagnosis."]
    sections: dict[str, Mapping[str, object]] = {
        "Purpose": purpose,
        "Training": training,
        "Validation": validation,
        "Credit": credit,
    }
    for title, fields in sections.items():
        bullets = [f"- {name}: {_escape_markdown(str(value))}" for name, value in fields.items() if value]
        blocks += [f"## {title}", "\n".join(bullets)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _describe_input(card: Card) -> str:
    patch = card.patch
    if card.sampling:
        return "images, in which histozoo detects the cells and samples feature maps"
    text = f"0-255 RGB of {patch.width} x {patch.height} px"
    if patch.mpp:
        text += f" at {patch.mpp:.4g} um/px"
    if patch.fluorescence:
        text += f", rendered from the fluorescence channels {', '.join(patch.fluorescence.names)}"
    if patch.channels == 4:
        text += ", centred on a cell, with its mask (255 inside) as a fourth channel"
    return text


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|#~$])", r"\\\1", html.escape(" ".join(text.split()), quote=False))
