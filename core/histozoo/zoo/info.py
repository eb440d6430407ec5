"""`info`: read a model's card."""

from histozoo.model.card import Card
from histozoo.model.loading import Model
from histozoo.model.metadata import read_card
from histozoo.utils.files import StrPath
from histozoo.zoo.loading import load
from histozoo.zoo.pretrained import find_catalogue_source, find_pretrained


def info(model: StrPath | Model) -> Card:
    """Read a model's card, the metadata stored in its file. For a pretrained model, this downloads nothing.

    Parameters
    ----------
    model : path, str or Model
        As for `load`.

    Returns
    -------
    Card
        The model's classes, patch size, training data, scores, licence and citation.

    Examples
    --------
    >>> histozoo.info("gd-glcm.kather2016").patch.size
    (150, 150)
    """
    if isinstance(model, str):
        model = find_catalogue_source(model) or model
    pretrained = find_pretrained(model) if isinstance(model, str) else None
    return read_card(pretrained.path) if pretrained else load(model).card
