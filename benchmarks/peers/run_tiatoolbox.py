"""run_tiatoolbox.py NET.pth SLIDE OUTPUT WORKERS BATCH, in TIAToolbox's environment."""

import sys

import numpy as np
import torch
import zarr
from nets import load_optimised_network
from tiatoolbox.models.engine.patch_predictor import PatchPredictor
from tiatoolbox.models.models_abc import ModelABC


class Network(ModelABC):
    def __init__(self, path):
        super().__init__()
        self.net = load_optimised_network(path)

    def forward(self, images):
        return self.net(images).softmax(1)

    @staticmethod
    def infer_batch(model, batch_data, *, device):
        with torch.inference_mode():
            return model(batch_data.permute(0, 3, 1, 2) / 255).numpy()

    @staticmethod
    def postproc(image):
        return np.argmax(image, axis=-1)


def main():
    weights_path, slide_path, output_directory, worker_count, batch_size = sys.argv[1:]
    predictor = PatchPredictor(Network(weights_path), int(batch_size), int(worker_count), verbose=False)
    (result_path,) = predictor.run(
        [slide_path],
        input_resolutions=[{"units": "mpp", "resolution": 0.5}],
        patch_input_shape=(224, 224),
        stride_shape=(224, 224),
        patch_mode=False,
        save_dir=output_directory,
        output_type="zarr",
        return_probabilities=True,
    ).values()
    result = zarr.open(result_path, mode="r")
    rows = np.c_[result["coordinates"][:, :2], result["probabilities"][:]]
    np.savetxt(f"{output_directory}/tiles.csv", rows, delimiter=",")


if __name__ == "__main__":
    main()
