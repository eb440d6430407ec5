"""Comparison of the free-text terms in model cards, such as stains and organs."""

import re
import unicodedata
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # listing models imports no NumPy
    from histozoo.slides.calibration_record import Hue

SYNONYMS = {
    "haematoxylin": "h",
    "hematoxylin": "h",
    "eosin": "e",
    "and": "",
    "immunohistochemistry": "ihc",
    "colorectal": "colon",
    "colonic": "colon",
    "mammary": "breast",
    "mice": "mouse",
    "murine": "mouse",
    "tumor": "tumour",
}
STAINS_WITHOUT_DAB = ("H&E", "HES", "Nissl", "cresyl violet", "PAS", "Giemsa", "trichrome")
STAINS_WITH_DAB = ("DAB", "IHC", "Ki-67")
OTHER_CHROMOGENS = ("AEC", "red", "magenta", "purple")


def format_stain_warning(model_stain: str, hue: Hue | None) -> str:
    """Return a warning if an image of `hue` cannot have the `model_stain` of a card, or else an empty string."""

    def has_any_term(text: str, terms: tuple[str, ...]) -> bool:
        return any(contains_term(text, term) for term in terms)

    # A card may list several stains, and an unknown one may have any colour.
    lacks_dab = [has_any_term(stain, STAINS_WITHOUT_DAB) for stain in re.split(r"[,;/]| or ", model_stain)]
    has_dab = has_any_term(model_stain, STAINS_WITH_DAB)
    if hue == "brown" and all(lacks_dab) and not has_dab:
        appearance = "is brown, like DAB immunohistochemistry"
    elif hue == "pink" and has_dab and not any(lacks_dab) and not has_any_term(model_stain, OTHER_CHROMOGENS):
        appearance = "is pink or purple, like H&E"
    else:
        return ""
    return (
        f"The model was made for another stain, {model_stain}, and the image {appearance}. Find a model with "
        "`histozoo models --stain`, or train one."
    )


def contains_term(text: str, term: str) -> bool:
    """Return whether `term` equals consecutive words of `text`, whatever their case, punctuation and spacing.

    Thus "Ki67" is in "Ki-67 (DAB)" and "HE" is in "H&E", but "HE" is not in "HER2", nor "CD3" in "CD31".
    """
    words = _split_words(text)
    key = "".join(_split_words(term))
    return any("".join(words[start:end]) == key for end in range(len(words) + 1) for start in range(end))


def _split_words(text: str) -> list[str]:
    letters = "".join(
        character for character in unicodedata.normalize("NFKD", text) if not unicodedata.combining(character)
    )
    words = (SYNONYMS.get(word, word) for word in re.findall(r"\d+|[^\W\d_]+", letters.casefold()))
    # A final s of a longer word is taken as a plural. PAS and HES are stains.
    return [word.removesuffix("s") if len(word) > 3 else word for word in words if word]
