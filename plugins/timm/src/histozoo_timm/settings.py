"""The settings of the `timm` extractor, which the component and its graph builder share."""

import json
from typing import Annotated, Literal, Self

from histozoo import DenseExtractor
from pydantic import BeforeValidator, Field, JsonValue, PositiveInt, model_validator

from histozoo_timm.presets import DEFAULT_PRESET, find_preset

ParseJson = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)


class BackboneSettings(DenseExtractor):
    has_exact_margin = False

    backbone: str = DEFAULT_PRESET
    """The pretrained network: a preset (uni2-h), a timm name (resnet18.a1_in1k), a Hugging Face model (owner/model)
    or a local directory."""
    depth: PositiveInt | None = None
    """For a transformer: use only this many blocks, from the first. By default all blocks, or the preset's number."""
    scale: Annotated[float, Field(gt=0, le=1)] = 1
    """Downscale the patches by about this factor, but not below 128 px. For a transformer's feature map, the factor is
    rounded to 1, 0.5 or 0.25. A preset may change the default."""
    class_token: bool = True
    """For a transformer with a class token: include that token in the features. A preset may change the default."""
    patch_tokens: bool = True
    """For a transformer with a class token: include the mean of the patch tokens in the features. A preset may change
    the default."""
    blocks: PositiveInt = 4
    """For a transformer with a class token: average the features of this many final blocks. Presets use 1."""
    context: bool = False
    """For a transformer's feature map: also include the mean of the 5 x 5 tokens around each token."""
    turns: Annotated[int, Field(ge=1, le=4)] = 1
    """The number of rotations (0, 90, 180 and 270 degrees, in that order) whose features are averaged. Each rotation
    runs the network once more."""
    bits: Annotated[Literal[32, 16, 8] | None, ParseJson] = None
    """The bits per stored weight in the dense layers: 32, 16 or 8. By default the highest that keeps the model under
    2 GB."""
    arguments: Annotated[dict[str, JsonValue], ParseJson] = Field(default={})
    """Extra arguments of timm.create_model as JSON, such as {"init_values": 1e-5}. The backbone's page lists them."""
    dense: bool = False
    """For cells: sample feature maps of the image, which is faster. If false, each cell's patch is run separately."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, object]) -> dict[str, object]:
        """Add the preset's defaults to `values`, so that the model card stays correct if the preset changes."""
        preset = find_preset(str(values.get("backbone", DEFAULT_PRESET)))
        if not preset:
            return values
        pooling = {"class_token": preset.class_token, "patch_tokens": preset.patch_tokens, "blocks": 1}
        if "patch_tokens" in values and not preset.class_token:  # patch_tokens=false would leave no features
            pooling["class_token"] = True
        return {"depth": preset.depth, "scale": preset.scale, **pooling, **values}

    @model_validator(mode="after")
    def _check_token_selection(self) -> Self:
        if not (self.class_token or self.patch_tokens):
            raise ValueError("set class_token or patch_tokens to true")
        return self
