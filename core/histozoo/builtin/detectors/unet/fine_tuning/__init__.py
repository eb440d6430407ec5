"""Fine-tune the pretrained network on a lab's annotations. Only this subpackage requires torch."""

from collections.abc import Sequence

from histozoo.builtin.detectors.unet.fine_tuning.crops import CropSampler, iter_batches
from histozoo.builtin.detectors.unet.fine_tuning.network import from_onnx, to_onnx
from histozoo.builtin.detectors.unet.fine_tuning.training import iter_training_steps, make_lr_schedule
from histozoo.cells.maps import StoredDetector
from histozoo.contract.fitting import MarkedImage
from histozoo.neural import choose_device

LEARNING_RATE = 0.01
# The earlier layers are frozen, which is faster and preserves the features that distinguish cell types.
FIRST_TRAINED_LAYER = "from_coarse"


class FineTuner:
    """Fine-tunes the serialised ONNX model `weights` on `images`, with a schedule of `step_count` steps."""

    def __init__(self, weights: bytes, images: Sequence[MarkedImage], step_count: int, seed: int) -> None:
        self._network = from_onnx(weights).to(choose_device())
        layer_names = list(self._network.convolutions)
        self._network.requires_grad_(False)
        for name in layer_names[layer_names.index(FIRST_TRAINED_LAYER) : layer_names.index("head") + 1]:
            self._network.convolutions[name].requires_grad_(True)
        samplers = [CropSampler(image, StoredDetector(content=weights).maps) for image in images]
        schedule = make_lr_schedule(LEARNING_RATE, step_count)
        self._steps = iter_training_steps(self._network, iter_batches(samplers, seed), schedule)

    def run_step(self) -> None:
        next(self._steps)

    def export_weights(self) -> bytes:
        return to_onnx(self._network)
