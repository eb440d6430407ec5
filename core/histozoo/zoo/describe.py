"""`describe`: edit the descriptive fields of a model's card."""

from pathlib import Path

from histozoo.model.card import WEIGHTS_LICENCE_PREFIX, Card, format_licence
from histozoo.model.metadata import edit_description, read_card
from histozoo.options.commands import DescribeOptions
from histozoo.options.declaration import with_options
from histozoo.utils.errors import UsageError
from histozoo.utils.files import StrPath, check_output_file
from histozoo.zoo.pretrained import is_model_name


@with_options(DescribeOptions)
def describe(model: StrPath, options: DescribeOptions) -> Card:
    """Record in a model file what the model is for, and who made it. Fields that are not given keep their values.

    The model's predictions do not change, and its existing results remain valid. An empty text clears a field.

    Parameters
    ----------
    model : path
        The model file to edit.

    Returns
    -------
    Card
        The edited card.

    Examples
    --------
    >>> histozoo.describe("model.onnx", stain="H-DAB", organ="colon").organ
    'colon'
    """
    if is_model_name(str(model)) or str(model).startswith("hf://"):
        raise UsageError(
            f"`describe` edits a model file, and {model} is not one. Save a copy with `histozoo fetch {model} -o "
            "model.onnx`, and describe that."
        )
    path = Path(model)
    card = read_card(path)
    fields = options.card_fields
    if not fields:
        return card
    if options.licence is not None:
        # The licence of a pretrained backbone applies whatever the author chooses for the rest.
        weights_licence = card.licence.partition(WEIGHTS_LICENCE_PREFIX)[2].removesuffix(".")
        fields["licence"] = format_licence(options.licence, weights_licence)
    check_output_file(path)
    return edit_description(path, fields)
