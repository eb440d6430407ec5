"""`wrap` with WSInfer models. The oracle cuts and transforms patches as WSInfer 0.6.1 does, with torchvision."""

import json
import os
import pickle
import zipfile

import histozoo
import numpy as np
import pytest
from helpers.files import read_table
from helpers.networks import write_network_from_text
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from histozoo import HistozooError
from histozoo.cli.commands import cli
from PIL import Image

torch = pytest.importorskip("torch")
transforms = pytest.importorskip("torchvision.transforms")
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

NORMALIZE = {"name": "Normalize", "arguments": {"mean": [0.72, 0.57, 0.68], "std": [0.11, 0.14, 0.1]}}
CONFIG = {
    "spec_version": "1.0",
    "architecture": "test_resnet",
    "num_classes": 3,
    "class_names": ["other", "tumour", "stroma"],
    "patch_size_pixels": 50,
    "spacing_um_px": 0.5,
    "transform": [{"name": "Resize", "arguments": {"size": 32}}, {"name": "ToTensor"}, NORMALIZE],
}


def build_module(class_count):
    """Return a network whose maximum pooling makes it sensitive to the resampling kernel."""
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, class_count)
    return nn.Sequential(*layers).eval()


def write_model(directory, module=None, **fields):
    """Write `config.json` with `fields` replaced, and `module` as TorchScript. Return the configuration."""
    (directory / "config.json").write_text(json.dumps(CONFIG | fields))
    if module:
        torch.jit._script.script(module).save(str(directory / "torchscript_model.pt"))
    return CONFIG | fields


def compute_expected_probabilities(module, config, patches):
    steps = [getattr(transforms, step["name"])(**step.get("arguments", {})) for step in config["transform"]]
    with torch.no_grad():
        logits = module(torch.stack([transforms.Compose(steps)(Image.fromarray(patch)) for patch in patches]))
    return (logits.softmax(1) if logits.shape[1] > 1 else logits.sigmoid()).numpy()


@pytest.mark.parametrize(("class_names", "slide_mpp"), [(CONFIG["class_names"], 0.125), (["tumour"], 0.49)])
def test_slide_probabilities_equal_wsinfer(tmp_path, class_names, slide_mpp):
    module = build_module(len(class_names))
    config = write_model(tmp_path, module, class_names=class_names, num_classes=len(class_names))
    cli.main(["wrap", str(tmp_path), "-o", str(tmp_path / "model.onnx"), "--organ", "breast"], standalone_mode=False)
    card = histozoo.info(tmp_path / "model.onnx")
    assert card.class_names == (class_names if len(class_names) > 1 else ["not tumour", "tumour"])
    assert (card.organ, card.patch.field_um) == ("breast", (25, 25))

    size = round(50 * 0.5 / slide_mpp)
    pixels = np.pad(load_ihc_image(), ((0, 300), (0, 300), (0, 0)), "wrap")[: 3 * size, : 4 * size]
    slide_path = save_slide(tmp_path / "slide.tif", pixels, slide_mpp, "zlib")
    (summary,) = histozoo.infer(tmp_path / "model.onnx", slide_path, tmp_path / "out", mask="none")
    rows = read_table(summary.folder / "tiles.csv")
    assert len(rows) == 12
    patches = [pixels[int(row["y"]) :, int(row["x"]) :][:size, :size] for row in rows]
    actual = [[float(row[f"prob_{name}"]) for name in class_names] for row in rows]
    np.testing.assert_allclose(actual, compute_expected_probabilities(module, config, patches), atol=1e-4)
    with pytest.raises(HistozooError, match="bilinear"):
        histozoo.export(tmp_path / "model.onnx", tmp_path / "qupath", to="qupath")


@pytest.mark.slow
def test_state_dict_of_timm_architecture(tmp_path):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    module = timm.create_model("test_resnet", num_classes=3, zero_init_last=False).eval()
    config = write_model(tmp_path)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    histozoo.wrap(tmp_path / "config.json", tmp_path / "model.onnx")
    patch = load_ihc_image()[:50, :50]
    Image.fromarray(patch).save(tmp_path / "patch.png")
    actual = histozoo.predict(tmp_path / "model.onnx", tmp_path / "patch.png").probabilities
    np.testing.assert_allclose(actual, compute_expected_probabilities(module, config, [patch]), atol=1e-5)
    write_model(tmp_path, architecture="preactresnet34")
    with pytest.raises(HistozooError, match="no architecture 'preactresnet34'"):
        histozoo.wrap(tmp_path, tmp_path / "other.onnx")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"transform": [{"name": "CenterCrop"}, {"name": "ToTensor"}]}, "transforms CenterCrop, ToTensor"),
        (
            {"transform": [{"name": "Resize", "arguments": {"size": 8, "interpolation": 3}}, {"name": "ToTensor"}]},
            "Resize.*interpolation",
        ),
        ({"transform": [{"name": "ToTensor"}]}, "describes patches of 50 x 50 px"),
        ({"num_classes": 2}, "3 class_names"),
        ({"spacing_um_px": None}, "spacing_um_px"),
    ],
)
def test_unsupported_configuration_is_refused_by_name(tmp_path, fields, message):
    write_model(tmp_path, **fields)
    write_network_from_text(tmp_path / "network.onnx", "p = GlobalAveragePool(x) y = Flatten(p)")
    with pytest.raises(HistozooError, match=message):
        histozoo.wrap(tmp_path / "config.json", tmp_path / "model.onnx")


class WritesInForward(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def forward(self, pixels):
        if pixels.dim() == 4:
            torch.save(pixels, self.path)
        return pixels.mean((2, 3))


class WritesWhenLoaded(WritesInForward):
    def forward(self, pixels):
        return pixels.mean((2, 3))

    @torch.jit.export
    def __getstate__(self) -> tuple[str, bool]:
        return self.path, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[str, bool]) -> None:
        self.path = state[0]
        self.training = state[1]
        torch.save(torch.zeros(1), state[0])


@pytest.mark.parametrize(
    ("module_type", "message"), [(WritesInForward, "aten::save"), (WritesWhenLoaded, "__setstate__")]
)
def test_torchscript_with_side_effects_is_not_run(tmp_path, module_type, message):
    write_model(tmp_path, module_type(str(tmp_path / "marker")))
    with pytest.raises(HistozooError, match=message):
        histozoo.wrap(tmp_path, tmp_path / "model.onnx")
    assert not (tmp_path / "marker").exists()


def test_pickled_python_objects_are_not_loaded(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    write_model(tmp_path)
    torch.save(CreatesDirectory(), tmp_path / "saved.pt")
    with zipfile.ZipFile(tmp_path / "archive.pt", "w") as archive:
        archive.writestr("archive/constants.pkl", pickle.dumps(CreatesDirectory(), 2))
    for name, message in [("saved.pt", "not a TorchScript archive"), ("archive.pt", "pickled object .*mkdir")]:
        with pytest.raises(HistozooError, match=message):
            histozoo.wrap(tmp_path / name, tmp_path / "model.onnx")
    assert not (tmp_path / "marker").exists()
