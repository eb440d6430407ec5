"""Tests of the backbones against timm, and of trained models."""

import json

import histozoo
import numpy as np
import pytest
import safetensors.numpy
import timm
import torch
from helpers.commands import make_offline_environment, run_cli
from helpers.compatibility import assert_runtimes_agree
from helpers.data import KATHER_MPP, SLIDE_PATTERN
from helpers.models import compute_feature_maps, run_extractor
from helpers.patches import make_sample_patches, to_nchw
from histozoo import HistozooError, PatchShape
from histozoo.model.runner import Runner
from histozoo_timm import TimmBackbone
from histozoo_timm.source import BackboneLoader

pytestmark = pytest.mark.slow

RESNET = "timm/resnet18.a1_in1k"
DINO = "timm/vit_small_patch16_224.dino"


def normalise_patches(patches):
    return torch.tensor(to_nchw((patches / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]))


def test_convolutional_backbone_matches_timm():
    patches = make_sample_patches(64, 80)
    network = timm.create_model(f"hf-hub:{RESNET}", pretrained=True, num_classes=0).eval()
    expected = network(normalise_patches(patches)).detach().numpy()
    np.testing.assert_allclose(
        run_extractor(TimmBackbone(backbone="resnet18.a1_in1k", turns=1), patches), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("height", "settings", "blocks", "rotations"),
    [
        (45, {"backbone": DINO, "depth": 3, "blocks": 2, "turns": 2}, [1, 2], [0, 2]),
        (60, {"turns": 2}, [6], [0, 1]),
        (48, {"backbone": DINO, "depth": 2, "blocks": 2, "patch_tokens": False}, [0, 1], [0]),
    ],
)
def test_transformer_token_pooling(height, settings, blocks, rotations):
    patches = make_sample_patches(height, 64)
    outputs = []
    padding = -height % 16
    network = timm.create_model(f"hf-hub:{DINO}", pretrained=True, img_size=(height + padding, 64)).eval()
    for block in (network.blocks[index] for index in blocks):
        block.register_forward_hook(lambda _, __, tokens: outputs.append(network.norm(tokens).detach().numpy()))
    padded = np.pad(patches, ((0, 0), (padding // 2, padding - padding // 2), (0, 0), (0, 0)), mode="reflect")
    for rotation in rotations:
        network(normalise_patches(np.rot90(padded, rotation, (1, 2))))
    tokens = np.mean(outputs, axis=0)
    actual = run_extractor(TimmBackbone(**settings), patches)
    class_token = [tokens[:, 0]] if "backbone" in settings else []
    patch_tokens = [tokens[:, 1:].mean(axis=1)] if settings.get("patch_tokens", True) else []
    np.testing.assert_allclose(actual, np.hstack([*class_token, *patch_tokens]), atol=1e-3)


def test_default_downscales_to_token_multiple():
    patches = make_sample_patches(150, 180)
    network = timm.create_model(f"hf-hub:{DINO}", pretrained=True, img_size=(128, 160)).eval()
    images = torch.nn.functional.interpolate(normalise_patches(patches), (128, 160), mode="bilinear", antialias=True)
    (tokens,) = network.get_intermediate_layers(images, [1], norm=True)
    np.testing.assert_allclose(run_extractor(TimmBackbone(depth=2), patches), tokens.mean(1).detach(), atol=1e-3)


def test_token_map_matches_timm():
    windows = make_sample_patches(64, 96)[:2]
    network = timm.create_model(f"hf-hub:{DINO}", pretrained=True, img_size=(32, 48)).eval()
    images = torch.nn.functional.interpolate(normalise_patches(windows), (32, 48), mode="bilinear", antialias=True)
    expected = sum(network.get_intermediate_layers(images, [0, 1], reshape=True, norm=True)) / 2
    extractor = TimmBackbone(depth=2, blocks=2, scale=0.5)
    assert (TimmBackbone().get_layout(), extractor.get_layout()) == (((16,), 32, 256), ((32,), 64, 512))
    np.testing.assert_allclose(compute_feature_maps(extractor, windows)[0], expected.detach(), atol=2e-3)


def test_stage_maps_match_timm():
    windows = make_sample_patches(64, 96)[:2]
    network = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    expected = network.forward_intermediates(normalise_patches(windows), 3, intermediates_only=True)
    for actual, maps in zip(compute_feature_maps(TimmBackbone(backbone=RESNET), windows), expected, strict=True):
        np.testing.assert_allclose(actual, maps.detach(), atol=2e-3)


@pytest.mark.parametrize("architecture", ["crossvit_9_240", "inception_v3"])
def test_backbone_without_aligned_maps_rejected(tmp_path, architecture):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": {}}))
    with pytest.raises(histozoo.UsageError, match=r"no feature maps.*dense=false"):
        TimmBackbone(backbone=str(tmp_path)).get_layout()


def test_token_selection_cannot_be_empty():
    assert TimmBackbone(patch_tokens="false").class_token
    with pytest.raises(ValueError, match="class_token or patch_tokens"):
        TimmBackbone(backbone="uni", class_token=False)


def test_first_release_settings_use_full_network():
    card_settings = {"backbone": DINO, "patch_tokens": True, "blocks": 4, "turns": 2, "arguments": {}}
    assert TimmBackbone(**card_settings).model_dump() == {
        **card_settings,
        "depth": None,
        "scale": 1,
        "class_token": True,
        "bits": None,
        "dense": False,
        "context": False,
    }


@pytest.mark.parametrize(("backbone", "cause"), [(DINO, "has 12 blocks"), (RESNET, "plain vision transformers")])
def test_unsupported_depth_rejected(backbone, cause):
    with pytest.raises(histozoo.UsageError, match=cause):
        TimmBackbone(backbone=backbone, depth=13).graph(PatchShape(3, 32, 32))


def test_lower_bits_size_and_error():
    patches = make_sample_patches(32, 32)
    shape = PatchShape(3, 32, 32)
    graphs = [TimmBackbone(depth=2, bits=bits).graph(shape).SerializeToString() for bits in ("32", "16", "8")]
    float32_features, *low_precision_features = (Runner(graph).run_patches(patches)[0] for graph in graphs)
    dense_weight_count = 2 * 12 * 384**2
    assert [len(graphs[0]) - len(graph) for graph in graphs[1:]] == pytest.approx(
        [2 * dense_weight_count, 3 * dense_weight_count], rel=0.01
    )
    errors = [
        np.linalg.norm(features - float32_features) / np.linalg.norm(float32_features)
        for features in low_precision_features
    ]
    assert 0 < errors[0] < 0.001 < errors[1] < 0.03


@pytest.mark.parametrize("name", [RESNET, f"hf-hub:{RESNET}", "resnet18.a1_in1k", "resnet18"])
def test_backbone_name_variants(name):
    assert BackboneLoader(name).name == RESNET


@pytest.mark.parametrize(("depth", "bits", "cause"), [(40, 16, r"2\.3 GB .* Omit"), (80, None, "8 bits.*smaller")])
def test_oversized_backbone_rejected_before_download(tmp_path, depth, bits, cause):
    config = {"architecture": "vit_giant_patch14_dinov2", "model_args": {"depth": depth}, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(HistozooError, match=cause):
        TimmBackbone(backbone=str(tmp_path), bits=bits).graph(PatchShape(3, 224, 224))


@pytest.mark.parametrize("defect", ["no weights", "one tensor missing"])
def test_missing_weights_rejected(tmp_path, defect):
    weights_directory = BackboneLoader(RESNET).fetch_weights_directory()
    (tmp_path / "config.json").write_bytes((weights_directory / "config.json").read_bytes())
    if defect == "one tensor missing":
        weights = safetensors.numpy.load_file(weights_directory / "model.safetensors")
        del weights["layer2.0.conv1.weight"]
        safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(HistozooError, match="timm cannot load"):
        TimmBackbone(backbone=str(tmp_path)).graph(PatchShape(3, 64, 64))


def test_unknown_name_and_format_errors(tmp_path):
    with pytest.raises(histozoo.UsageError, match=r"no pretrained backbone 'resnet19'.* uni2-h"):
        BackboneLoader("resnet19")
    (tmp_path / "config.json").write_text('{"model_type": "clip"}')
    with pytest.raises(HistozooError, match="not in timm's format"):
        BackboneLoader(str(tmp_path))


def test_offline_error_explains_manual_download(tiles, tmp_path):
    process = run_cli(
        "train", tiles, "--method", "timm", "-o", tmp_path / "model.onnx", env=make_offline_environment(tmp_path)
    )
    assert process.returncode == 1
    assert f"https://huggingface.co/{DINO}" in process.stderr
    assert str(tmp_path / "cache/weights" / DINO) in process.stderr
    assert not (tmp_path / "model.onnx").exists()


def test_model_accuracy_and_runtime_agreement(tiles, tmp_path):
    model = tmp_path / "model.onnx"
    backbone = RESNET
    card = histozoo.train(
        tiles, model, method="timm", mpp=KATHER_MPP, group=SLIDE_PATTERN, settings={"backbone": backbone, "turns": 1}
    )
    assert card.scores.accuracy > 0.8
    assert card.training["pretrained_weights"] == backbone
    assert b"site-packages" not in model.read_bytes()
    assert_runtimes_agree(model, tiles, tmp_path, check_opencv=False)
