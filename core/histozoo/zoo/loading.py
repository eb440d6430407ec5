"""`load`: open a model by its path, its name or its Hugging Face URL."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from histozoo.model.devices import CPU_FLOAT32, Target
from histozoo.model.loading import Model, load_model_from_bytes, move_to_target, open_model
from histozoo.model.metadata import read_card
from histozoo.utils.files import StrPath, get_cache_directory, write_atomically
from histozoo.zoo.pretrained import find_catalogue_source, find_pretrained, has_pretrained_backbone
from histozoo.zoo.weights import fetch_hub_file

if TYPE_CHECKING:
    from histozoo.contract.components import Pretrained


def load(model: StrPath | Model, *, device: str = "cpu", precision: str = "auto") -> Model:
    """Open a model and run its self-test. To use a model in many calls, load it once and pass the result.

    Parameters
    ----------
    model : path, str or Model
        A model file, a name that `models` lists, or `hf://owner/repository/file`.
    device : str
        "cpu", "cuda", "cuda:N", or "auto", which uses a GPU if the model passes its self-test there. A model that is
        already on a GPU stays there.
    precision : str
        "float32", "float16", or "auto", which runs a learned backbone in float16 on a GPU if it passes the self-test.
        On a CPU, "auto" runs a model in "int8" if it has that form.

    Returns
    -------
    Model
        The loaded model, with its `card` and the method `classify` for patches.

    Examples
    --------
    >>> histozoo.load("model.onnx").card.class_names
    ['epithelium', 'stroma and lumen']
    """
    return load_on_target(model, Target(device, precision))


def load_on_target(model: StrPath | Model, target: Target) -> Model:
    if isinstance(model, Model):
        return move_to_target(model, target)
    if isinstance(model, str):
        model = find_catalogue_source(model) or model
    if isinstance(model, str) and (pretrained := find_pretrained(model)):
        return _load_pretrained(pretrained, target)
    path, url = fetch_hub_file(str(model)) if str(model).startswith("hf://") else (Path(model), None)
    return replace(open_model(path, target), url=url)


def _load_pretrained(model: Pretrained, target: Target) -> Model:
    card = read_card(model.path)
    if not (model.is_packed and has_pretrained_backbone(card)):
        return open_model(model.path, target)
    digest = hashlib.sha256(model.path.read_bytes()).hexdigest()[:16]
    cache_path = get_cache_directory("models") / digest / f"{model.name}.onnx"
    if cache_path.exists():
        return open_model(cache_path, target)
    from histozoo.zoo.backbone import attach_backbone

    # The self-test verifies that the downloaded weights are those that the classifier was trained with.
    content = attach_backbone(model.path, card)
    if card.int8_calibration:  # whose tolerance is too wide for that
        load_model_from_bytes(cache_path, content, CPU_FLOAT32)
    loaded_model = load_model_from_bytes(cache_path, content, target)
    with write_atomically(cache_path) as temporary_path:
        temporary_path.write_bytes(content)
    return loaded_model
