"""run_cell_networks.py IMAGE, in the environment of InstanSeg and Cellpose. The image has 0.25 um/px.

It prints the CPU seconds of each network with random weights, excluding reading, overlap, decoding and contours.
"""

import json
import math
import sys
import time

import numpy as np
import torch
from cellpose.vit import CPSAM
from instanseg.utils.models.InstanSeg_UNet import InstanSeg_UNet
from PIL import Image
from torch.fx.experimental.optimization import fuse

CELLPOSE_TILE_SIZE_PX = 256


def measure_min_seconds(network, pixels, run_count):
    network = network.to(memory_format=torch.channels_last)
    seconds = []
    batch = torch.tensor(np.asarray(pixels)[None] / 255).permute(0, 3, 1, 2).float()
    for _ in range(run_count):
        start_seconds = time.process_time()
        with torch.inference_mode():
            network(batch)
        seconds.append(time.process_time() - start_seconds)
    return min(seconds)


def main():
    image = Image.open(sys.argv[1]).convert("RGB")
    # InstanSeg runs at 0.5 um/px, and needs a width and height that are multiples of 8.
    downscaled_image = image.resize([size // 16 * 8 for size in image.size])
    instanseg_network = fuse(InstanSeg_UNet(3, [[2, 2, 1]]).eval())
    seconds = {"InstanSeg": measure_min_seconds(instanseg_network, downscaled_image, 2)}
    # Cellpose expects cells of about 30 px, as here. All its tiles take the same time, so only one is run.
    # It runs in float32, since its default, bfloat16, is meant for a GPU.
    tile = image.crop((0, 0, CELLPOSE_TILE_SIZE_PX, CELLPOSE_TILE_SIZE_PX))
    tile_count = math.prod(image.size) / CELLPOSE_TILE_SIZE_PX**2
    seconds["Cellpose-SAM"] = tile_count * measure_min_seconds(CPSAM().eval(), tile, 1)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
