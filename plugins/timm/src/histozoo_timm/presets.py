"""Backbone presets, each configured as in its authors' code or model card."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import JsonValue

type Colour = tuple[float, float, float]

DEFAULT_PRESET = "dino-light"
IMAGENET_NORMALISATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BIOPTIMUS_NORMALISATION = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HISTAI_NORMALISATION = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
SYMMETRIC_NORMALISATION = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
MPP_RANGE_20X = (0.5, 0.5)
MPP_RANGE_40X_TO_5X = (0.25, 2.0)


@dataclass(frozen=True)
class Preset:
    repository: str
    licence: str
    normalisation: tuple[Colour, Colour] = IMAGENET_NORMALISATION
    """The RGB mean and deviation. They override the repository's, which for Kaiko's ViT-L differ from its authors'."""
    mpp: tuple[float, float] | None = MPP_RANGE_20X
    """The minimum and maximum pixel size of its training data, in um/px."""
    arguments: Mapping[str, JsonValue] = field(default_factory=dict)
    """The arguments of timm.create_model that the repository's configuration lacks."""
    class_token: bool = True
    patch_tokens: bool = False
    depth: int | None = None
    scale: float = 1


LAYER_SCALE: dict[str, JsonValue] = {"init_values": 1e-5}
SWIGLU: dict[str, JsonValue] = {"mlp_layer": "SwiGLUPacked", "act_layer": "SiLU"}
UNI2_ARGUMENTS: dict[str, JsonValue] = {
    "img_size": 224,
    "patch_size": 14,
    "depth": 24,
    "num_heads": 24,
    "embed_dim": 1536,
    "mlp_ratio": 2.66667 * 2,
    "num_classes": 0,
    "no_embed_class": True,
    "reg_tokens": 8,
    **LAYER_SCALE,
    **SWIGLU,
}
APACHE_LICENCE = "Apache-2.0"
NO_DERIVATIVES_LICENCE = "CC-BY-NC-ND-4.0"
OWKIN_LICENCE = "Owkin's non-commercial licence"


def _build_kaiko_preset(architecture: str) -> Preset:
    """Return the preset of a third party's copy on Hugging Face. Kaiko publishes the originals on GitHub."""
    repository = f"1aurent/{architecture}_224.kaiko_ai_towards_large_pathology_fms"
    return Preset(repository, "Kaiko's non-commercial licence", SYMMETRIC_NORMALISATION, MPP_RANGE_40X_TO_5X)


PRESETS = {
    # At this depth, the patch tokens generalise to other labs' slides better than the class token does.
    DEFAULT_PRESET: Preset(
        "timm/vit_small_patch16_224.dino",
        APACHE_LICENCE,
        mpp=None,
        class_token=False,
        patch_tokens=True,
        depth=7,
        scale=0.85,
    ),
    "uni": Preset("MahmoodLab/UNI", NO_DERIVATIVES_LICENCE, arguments=LAYER_SCALE),
    "uni2-h": Preset("MahmoodLab/UNI2-h", NO_DERIVATIVES_LICENCE, arguments=UNI2_ARGUMENTS),
    "virchow": Preset("paige-ai/Virchow", APACHE_LICENCE, arguments=SWIGLU, patch_tokens=True),
    "virchow2": Preset(
        "paige-ai/Virchow2", NO_DERIVATIVES_LICENCE, mpp=MPP_RANGE_40X_TO_5X, arguments=SWIGLU, patch_tokens=True
    ),
    "h-optimus-0": Preset("bioptimus/H-optimus-0", APACHE_LICENCE, BIOPTIMUS_NORMALISATION, arguments=LAYER_SCALE),
    "h-optimus-1": Preset(
        "bioptimus/H-optimus-1", NO_DERIVATIVES_LICENCE, BIOPTIMUS_NORMALISATION, arguments=LAYER_SCALE
    ),
    "prov-gigapath": Preset("prov-gigapath/prov-gigapath", "Apache-2.0, meant for research only"),
    "phikon": Preset("owkin/phikon", OWKIN_LICENCE),
    "phikon-v2": Preset("owkin/phikon-v2", OWKIN_LICENCE),
    "hibou-b": Preset("histai/hibou-b", APACHE_LICENCE, HISTAI_NORMALISATION),
    "hibou-l": Preset("histai/hibou-L", APACHE_LICENCE, HISTAI_NORMALISATION),
    "midnight": Preset("kaiko-ai/midnight", "MIT", SYMMETRIC_NORMALISATION, MPP_RANGE_40X_TO_5X, patch_tokens=True),
    "kaiko-s16": _build_kaiko_preset("vit_small_patch16"),
    "kaiko-s8": _build_kaiko_preset("vit_small_patch8"),
    "kaiko-b16": _build_kaiko_preset("vit_base_patch16"),
    "kaiko-b8": _build_kaiko_preset("vit_base_patch8"),
    "kaiko-l14": _build_kaiko_preset("vit_large_patch14_reg4"),
}


def find_preset(backbone: str) -> Preset | None:
    return PRESETS.get(backbone.strip().lower())
