"""`fetch`: save a pretrained or Hugging Face model as a self-contained file."""

import shutil
from pathlib import Path

from histozoo.model.card import Card
from histozoo.model.loading import Model
from histozoo.utils.files import StrPath, check_extension, check_output_file, write_atomically
from histozoo.zoo.loading import load


def fetch(model: StrPath | Model, output: StrPath) -> Card:
    """Save a pretrained or `hf://` model as one self-contained file, which runs with no plugin and no network.

    Parameters
    ----------
    model : path, str or Model
        As for `load`.
    output : path
        The .onnx file to write.

    Returns
    -------
    Card
        The model's card.

    Examples
    --------
    >>> histozoo.fetch("gd-glcm.kather2016", "colon.onnx").method
    'gd-glcm'
    """
    check_extension(Path(output), ".onnx")
    check_output_file(Path(output))
    loaded_model = load(model, precision="float32")
    with write_atomically(Path(output)) as temporary_path:
        shutil.copyfile(loaded_model.path, temporary_path)
    return loaded_model.card
