"""Tests of the presets and the transformers format, against the way that each model's authors run it.

The presets' weights are not downloaded. Each architecture gets random weights, its real width and a single block.
"""

import json
from functools import partial

import histozoo
import httpx2
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from helpers.compatibility import assert_runtimes_agree
from helpers.data import KATHER_MPP, SLIDE_PATTERN
from helpers.models import run_extractor
from helpers.patches import load_ihc_image, make_sample_patches, to_nchw
from histozoo import HistozooError, PatchShape
from histozoo.extraction.features import build_extractor_graph
from histozoo.utils.geometry import PatchSpec
from histozoo_timm import TimmBackbone
from histozoo_timm.backbone import choose_weight_bits, load_pooled_backbone
from histozoo_timm.presets import DEFAULT_PRESET, PRESETS
from histozoo_timm.source import BackboneLoader
from timm.layers import GluMlp, SwiGLUPacked
from torch.nn import SiLU

pytestmark = pytest.mark.slow

IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
SYMMETRIC = (0.5, 0.5)
BIOPTIMUS = [0.707223, 0.578729, 0.703617], [0.211883, 0.230117, 0.177517]
HISTAI = [0.7068, 0.5755, 0.7220], [0.1950, 0.2316, 0.1816]
LAYER_SCALE = {"init_values": 1e-5}
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": SiLU}
GIANT = {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 5.33334, **LAYER_SCALE}
REGISTERS = {"patch_size": 14, "no_embed_class": True, "reg_tokens": 4}
VIRCHOW = {"mlp_ratio": 5.3375, "global_pool": "", "dynamic_img_size": True, **LAYER_SCALE}
VIRCHOW2 = {**VIRCHOW, "reg_tokens": 4}
GIGAPATH = {**GIANT, "img_size": 224, "patch_size": 16}
OPTIMUS = {**GIANT, **REGISTERS, "img_size": 224, "act_layer": SiLU, "mlp_layer": partial(GluMlp, gate_last=False)}

# The repository's architecture and arguments, the arguments in the authors' code, and their mean and deviation.
TIMM_PRESETS = {
    "uni": ("vit_large_patch16_224", {}, LAYER_SCALE, IMAGENET),
    "uni2-h": ("vit_giant_patch14_224", {}, {**GIANT, **SWIGLU, **REGISTERS, "reg_tokens": 8}, IMAGENET),
    "virchow": ("vit_huge_patch14_224", VIRCHOW, {**VIRCHOW, **SWIGLU}, IMAGENET),
    "virchow2": ("vit_huge_patch14_224", VIRCHOW2, {**VIRCHOW2, **SWIGLU}, IMAGENET),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, OPTIMUS, BIOPTIMUS),
    "h-optimus-1": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, OPTIMUS, BIOPTIMUS),
    "prov-gigapath": ("vit_giant_patch14_dinov2", GIGAPATH, GIGAPATH, IMAGENET),
    "kaiko-s16": ("vit_small_patch16_224", {}, {}, SYMMETRIC),
    "kaiko-s8": ("vit_small_patch8_224", {}, {}, SYMMETRIC),
    "kaiko-b16": ("vit_base_patch16_224", {}, {}, SYMMETRIC),
    "kaiko-b8": ("vit_base_patch8_224", {}, {}, SYMMETRIC),
    "kaiko-l14": ("vit_large_patch14_reg4_dinov2", {}, {"dynamic_img_size": True}, SYMMETRIC),
}
HIBOU = {"patch_size": 14, "use_swiglu_ffn": True, "num_register_tokens": 4}
# The model type, width, head count, other configuration keys, and the mean and deviation.
TRANSFORMERS_PRESETS = {
    "phikon": ("vit", 768, 12, {"layer_norm_eps": 1e-6}, IMAGENET),
    "phikon-v2": ("dinov2", 1024, 16, {"patch_size": 16}, IMAGENET),
    "hibou-b": ("dinov2_with_registers", 768, 12, HIBOU, HISTAI),
    "hibou-l": ("dinov2_with_registers", 1024, 16, HIBOU, HISTAI),
    "midnight": ("dinov2", 1536, 24, {"patch_size": 14, "image_size": 518, "use_swiglu_ffn": True}, SYMMETRIC),
}


@pytest.fixture
def create_preset_directory(tmp_path, monkeypatch):
    """Return a function that creates a preset's directory in the weights cache, as for a manual download."""
    monkeypatch.setenv("HISTOZOO_CACHE", str(tmp_path))

    def create_directory(preset):
        path = tmp_path / "weights" / PRESETS[preset].repository
        path.mkdir(parents=True)
        return path

    return create_directory


def normalise_patches(patches, mean, deviation):
    return torch.tensor(to_nchw((patches / 255 - mean) / deviation))


def randomise_weights(network):
    """Randomise the vectors and tokens. The initial tiny layer scales and zero biases would mask errors in blocks."""
    torch.manual_seed(0)
    for name, weights in network.eval().requires_grad_(False).named_parameters():
        if weights.ndim == 1 or "token" in name or "pos" in name:
            weights.uniform_(-1, 1)
    return network


def concatenate_class_and_mean_tokens(tokens, prefix_token_count):
    return torch.cat([tokens[:, 0], tokens[:, prefix_token_count:].mean(1)], dim=1)


def extract_features(settings, patches):
    """Return the features of `patches`. Export is slow, so only two presets, with all layer types, run as graphs."""
    if settings.backbone.lower() in ("virchow2", "hibou-b"):
        return run_extractor(settings, patches)
    source = BackboneLoader(settings.backbone, settings.arguments)
    return load_pooled_backbone(source, settings, (224, 224))(
        normalise_patches(patches, *source.read_normalisation())
    ).detach()


def write_timm_config(directory, preset, **model_arguments):
    architecture, stored_arguments, *_ = TIMM_PRESETS[preset]
    config = {
        "architecture": architecture,
        "num_classes": 0,
        "model_args": stored_arguments | model_arguments,
        "pretrained_cfg": {},
    }
    (directory / "config.json").write_text(json.dumps(config))


def test_all_presets_covered():
    assert {DEFAULT_PRESET, *TIMM_PRESETS, *TRANSFORMERS_PRESETS} == set(PRESETS)


@pytest.mark.parametrize("preset", TIMM_PRESETS)
def test_timm_preset_matches_authors_setup(preset, create_preset_directory):
    architecture, _, arguments, normalisation = TIMM_PRESETS[preset]
    network = randomise_weights(
        timm.create_model(architecture, **arguments, depth=1, num_classes=0, weight_init="skip")
    )
    directory = create_preset_directory(preset)
    write_timm_config(directory, preset)
    torch.save(network.state_dict(), directory / "pytorch_model.bin")
    patches = load_ihc_image()[None, :224, :224]
    expected = network(normalise_patches(patches, *normalisation))
    if preset.startswith("virchow"):
        expected = concatenate_class_and_mean_tokens(expected, 5 if preset == "virchow2" else 1)
    actual = extract_features(TimmBackbone(backbone=preset.upper(), arguments={"depth": 1}), patches)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("preset", TRANSFORMERS_PRESETS)
def test_transformers_preset_matches_authors_setup(preset, create_preset_directory):
    model_type, width, head_count, settings, normalisation = TRANSFORMERS_PRESETS[preset]
    sizes = {"hidden_size": width, "num_attention_heads": head_count, "num_hidden_layers": 1}
    network = randomise_weights(
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **sizes, **settings))
    )
    directory = create_preset_directory(preset)
    network.save_pretrained(directory)
    config = directory / "config.json"
    config.write_text(config.read_text().replace("dinov2_with_registers", "dinov2"))  # as in Hibou's config
    patches = load_ihc_image()[None, :224, :224]
    tokens = network(normalise_patches(patches, *normalisation)).last_hidden_state
    expected = concatenate_class_and_mean_tokens(tokens, 1) if preset == "midnight" else tokens[:, 0]
    np.testing.assert_allclose(extract_features(TimmBackbone(backbone=preset), patches), expected, atol=1e-3)


@pytest.mark.parametrize(("preset", "bits"), [("uni", 32), ("uni2-h", 16), ("virchow2", 16), ("h-optimus-0", 8)])
def test_preset_uses_widest_supported_bits(preset, bits, create_preset_directory):
    write_timm_config(create_preset_directory(preset), preset)
    assert choose_weight_bits(BackboneLoader(preset), TimmBackbone(backbone=preset)) == bits


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_pretrained_weights_match_transformers(name):
    patches = make_sample_patches(112, 112)[:2]
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    network = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    options = {"interpolate_pos_encoding": True} if "vit" in name else {}
    tokens = network(normalise_patches(patches, processor.image_mean, processor.image_std), **options).last_hidden_state
    actual = run_extractor(TimmBackbone(backbone=name, blocks=1), patches)
    np.testing.assert_allclose(actual, concatenate_class_and_mean_tokens(tokens, 1), atol=2e-3)


def test_eight_bit_model_trains_and_optimizes(tiles, tmp_path, monkeypatch):
    monkeypatch.setattr("histozoo.conversion.optimize.MIN_SPEEDUP", 0)
    monkeypatch.setattr("histozoo.conversion.optimize.MAX_ACCURACY_LOSS", 0.05)
    model = tmp_path / "model.onnx"
    settings = {"backbone": "facebook/dinov2-small", "depth": 2, "bits": 8}
    card = histozoo.train(tiles, model, method="timm", mpp=KATHER_MPP, group=SLIDE_PATTERN, settings=settings)
    assert card.scores.accuracy > 0.7
    assert_runtimes_agree(model, tiles, tmp_path, check_opencv=False)
    optimized_card = histozoo.optimize(model, tiles, tmp_path / "small.onnx", mpp=KATHER_MPP)
    assert optimized_card.training["int8"]["agreement"] > 0.95


@pytest.mark.parametrize("defect", ["missing", "extra"])
def test_mismatched_transformers_weights_rejected(tmp_path, defect):
    config = transformers.ViTConfig(hidden_size=8, num_attention_heads=1, num_hidden_layers=1, intermediate_size=8)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    if defect == "missing":
        del weights["layernorm.bias"]
    else:
        weights["encoder.layer.0.gate"] = torch.ones(8)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(HistozooError, match=r"cannot load.*(norm\.bias|0\.gate)"):
        TimmBackbone(backbone=str(tmp_path)).graph(PatchShape(3, 32, 32))


@pytest.mark.parametrize(
    ("preset", "mpp", "suggested_mpp"),
    [("uni", 0.25, "0.5"), ("uni", 0.46, None), ("virchow2", 1, None), ("virchow2", 4, "2"), (DEFAULT_PRESET, 4, None)],
)
def test_pixel_size_outside_preset_range_warns(preset, mpp, suggested_mpp, monkeypatch, caplog):
    for name in ("graph", "weights_digest"):
        monkeypatch.setattr(TimmBackbone, name, lambda *_: None)
    build_extractor_graph(TimmBackbone(backbone=preset), PatchSpec(height=224, width=224, mpp=mpp))
    assert [message.split("--model-mpp ")[1] for message in caplog.messages] == (
        [f"{suggested_mpp}."] if suggested_mpp else []
    )


def test_gated_model_error_explains_access(create_preset_directory, monkeypatch):
    def raise_gated_error(*_, **__):
        response = httpx2.Response(401, request=httpx2.Request("GET", "https://huggingface.co"))
        raise huggingface_hub.errors.GatedRepoError("gated", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_gated_error)
    with pytest.raises(
        HistozooError, match=r"Ask for access at https://huggingface\.co/MahmoodLab/UNI2-h.*hf auth login"
    ):
        TimmBackbone(backbone="uni2-h").graph(PatchShape(3, 224, 224))
