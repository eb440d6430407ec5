"""run_lazyslide.py NET.pth SLIDE OUTPUT WORKERS BATCH, in LazySlide's environment."""

import sys
from pathlib import Path

import lazyslide
import numpy as np
from nets import load_optimised_network


def main():
    weights_path, slide_path, output_directory, worker_count, batch_size = sys.argv[1:]
    Path(output_directory).mkdir()
    network = load_optimised_network(weights_path)
    slide = lazyslide.open_wsi(slide_path, store=None)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 224, mpp=0.5)
    probabilities = lazyslide.tl.feature_extraction(
        slide,
        lambda images: network(images.permute(0, 3, 1, 2) / 255).softmax(1),
        model_name="net",
        batch_size=int(batch_size),
        num_workers=int(worker_count),
        pbar=False,
        return_features=True,
    )
    coordinates = slide["tiles"].bounds.values[:, :2]
    np.savetxt(f"{output_directory}/tiles.csv", np.c_[coordinates, probabilities], delimiter=",")


if __name__ == "__main__":
    main()
