"""The Cellpose detector. No test has the pretrained weights: its network is replaced by a tiny one."""

from types import SimpleNamespace

import histozoo
import numpy as np
import pytest
import torch
from cellpose import models, vit
from helpers.files import read_table
from helpers.patches import load_ihc_image
from histozoo import HistozooError, UsageError, testing
from histozoo_cellpose import Cellpose
from segment_anything.modeling import ImageEncoderViT
from skimage.draw import disk
from torch.nn.functional import avg_pool2d, interpolate

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


class DiscNetwork(vit.BaseModel):
    """Gives the flows and logits of discs whose blue channel is near 0 after normalisation."""

    def __init__(self, dtype=torch.float32):
        super().__init__(dtype)
        self.W2 = torch.nn.Parameter(torch.ones(1))  # Cellpose recognises its own weights by this name

    def forward(self, pixels):
        logits = 0.5 - pixels[:, 2:].abs()
        density = avg_pool2d((logits > 0).float(), 4)
        density = interpolate(avg_pool2d(avg_pool2d(density, 5, 1, 2), 5, 1, 2), scale_factor=4, mode="bilinear")
        flows = torch.nn.functional.normalize(torch.cat(torch.gradient(density, dim=(2, 3)), 1), eps=1e-3)
        return torch.cat([5 * flows, logits], 1), torch.zeros(len(pixels), 256)


@pytest.fixture
def disc_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "CPSAM", DiscNetwork)
    torch.save(DiscNetwork().state_dict(), tmp_path / "discs")
    return str(tmp_path / "discs")


def test_random_weights_give_the_labels_of_cellpose(tmp_path, monkeypatch):
    def build_encoder(_):
        return SimpleNamespace(image_encoder=ImageEncoderViT(embed_dim=8, depth=1, num_heads=1, out_chans=8))

    monkeypatch.setitem(vit.sam_model_registry, "vit_l", build_encoder)
    torch.manual_seed(0)
    torch.save(vit.CPSAM().state_dict(), tmp_path / "random")
    pixels = load_ihc_image()[:96, :128]
    options = {"flow_threshold": 0, "cellprob_threshold": -0.5}
    expected, _, _ = models.CellposeModel(pretrained_model=str(tmp_path / "random"), use_bfloat16=False).eval(
        pixels, **options
    )
    assert expected.max() > 5
    detector = Cellpose(weights=str(tmp_path / "random"), gpu=False, **options).settled([pixels], 0.5)
    np.testing.assert_array_equal(detector.label(pixels), expected)


@pytest.mark.slow
def test_contract_conformance(disc_weights):
    for check in testing.detector_checks("cellpose", {"weights": disc_weights, "flow_threshold": 0}):
        check()


def test_detect_measures_large_cells(disc_weights, tmp_path):
    centres = [(70, 80), (90, 300), (230, 190)]
    pixels = np.full((320, 400, 3), (235, 205, 225), np.uint8)
    for centre in centres:
        pixels[disk(centre, 30)] = 85, 55, 135
    options = {"detector": "cellpose", "diameter": "30um", "settings": {"weights": disc_weights}}
    (summary,) = histozoo.detect(pixels, tmp_path / "out", mpp=0.5, mask="none", **options)
    rows = read_table(summary.folder / "cells.csv")
    np.testing.assert_allclose(sorted((float(row["y"]), float(row["x"])) for row in rows), centres, atol=1.5)
    np.testing.assert_allclose([float(row["area_um2"]) for row in rows], np.pi * 15**2, rtol=0.05)


def test_wrong_weights_are_refused(disc_weights, tmp_path):
    with pytest.raises(UsageError, match="'cyto3' are neither a file"):
        Cellpose(weights="cyto3")
    settings = Cellpose(weights=disc_weights).model_dump()
    torch.save({"downsample.weight": torch.zeros(1)}, disc_weights)
    with pytest.raises(HistozooError, match="has changed"):
        Cellpose(**settings)
    with pytest.raises(HistozooError, match="from Cellpose 4"):
        Cellpose(weights=disc_weights).label(np.zeros((32, 32, 3), np.uint8))
