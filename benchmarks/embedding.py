"""The peak memory of `embed` in each file format, for one slide at two tile counts that differ tenfold.

python benchmarks/embedding.py DATA [-o benchmark-output]
"""

import argparse
import multiprocessing
from pathlib import Path

from timing import HISTOZOO_EXECUTABLE, time_command

SLIDE_SIZE_PX = 6144
FEATURE_COUNT = 1024
TILE_SIZES_PX = (51, 16)


def prepare_inputs(data_directory: Path, directory: Path) -> None:
    """Write a slide, and models that cost almost nothing to run but have as many features as a foundation model."""
    import histozoo
    import numpy as np
    from kather_slide import assemble_slide

    directory.mkdir(parents=True)
    assemble_slide(data_directory / "kather2016", directory / "slide.svs", SLIDE_SIZE_PX)
    hidden_weights = np.random.default_rng(0).normal(size=(3, FEATURE_COUNT)).astype("f")
    output_weights = np.random.default_rng(0).normal(size=(FEATURE_COUNT, 2)).astype("f")

    def compute_scores(patches: histozoo.graph.Array) -> histozoo.graph.Array:
        return (patches.mean((2, 3)).flatten() @ hidden_weights).abs() @ output_weights

    for tile_size_px in TILE_SIZES_PX:
        network = histozoo.graph.trace(compute_scores, (3, tile_size_px, tile_size_px))
        (directory / "net.onnx").write_bytes(network.SerializeToString())
        histozoo.wrap(directory / "net.onnx", directory / f"{tile_size_px}.onnx", classes=["a", "b"], logits=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-output"))
    arguments = parser.parse_args()
    directory = arguments.output.absolute() / "embedding"
    if not directory.exists():
        child = multiprocessing.Process(target=prepare_inputs, args=[arguments.data.absolute(), directory])
        child.start()
        child.join()
    print("| Format | Tiles | File, MB | CPU, s | Peak, MB |\n|---|---|---|---|---|")
    for file_format in ("h5", "h5ad", "parquet"):
        for tile_size_px in TILE_SIZES_PX:
            options = [
                "--model",
                directory / f"{tile_size_px}.onnx",
                "--native",
                "--mask",
                "none",
                "--format",
                file_format,
            ]
            timing = time_command(
                [HISTOZOO_EXECUTABLE, "embed", directory / "slide.svs", "-o", directory / "out", *options],
                directory / "out",
            )
            megabytes = (directory / f"out/slide.{file_format}").stat().st_size / 1e6
            tile_count = round(SLIDE_SIZE_PX / tile_size_px) ** 2
            print(
                f"| {file_format} | {tile_count:,} | {megabytes:.0f} "
                f"| {timing.cpu_seconds:.1f} | {timing.peak_mb:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
