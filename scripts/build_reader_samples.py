"""Build the archive of sample images that `histozoo doctor` reads: python scripts/build_reader_samples.py"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from histozoo.cli.doctor import SAMPLE_COLOURS, SAMPLE_MPP, SAMPLE_SIZE_PX
from histozoo.slides.formats.registry import SAMPLES_ARCHIVE
from PIL import Image

sys.path.append(str(Path(__file__).absolute().parents[1] / "tests"))
from helpers import microscope_writers, vendor_writers

SLIDE_WRITERS = (
    vendor_writers.write_mrxs,
    vendor_writers.write_leica,
    vendor_writers.write_philips,
    vendor_writers.write_ventana,
    vendor_writers.write_dicom,
    vendor_writers.write_ndpi,
)
MICROSCOPE_WRITERS = {
    "zeiss.czi": microscope_writers.write_czi,
    "nikon.nd2": microscope_writers.write_nd2,
    "leica.lif": microscope_writers.write_lif,
}


def write_samples(directory: Path) -> None:
    pixels = np.array(SAMPLE_COLOURS, np.uint8).repeat(SAMPLE_SIZE_PX // 2, 0).repeat(SAMPLE_SIZE_PX // 2, 1)
    for write_slide in SLIDE_WRITERS:
        write_slide(directory, pixels, SAMPLE_MPP)
    for file_name, write_scenes in MICROSCOPE_WRITERS.items():
        write_scenes(directory / file_name, [microscope_writers.make_scene(pixels)], SAMPLE_MPP)
    for version in ("0.4", "0.5"):
        vendor_writers.write_zarr(directory / f"v{version}.ome.zarr", np.moveaxis(pixels, 2, 0), version, SAMPLE_MPP)
    levels = [pixels, vendor_writers.downsample_by_two(pixels)]
    for name, compression in (("jpeg", "jpeg"), ("jpeg2000", "aperio_jp2000_rgb")):
        vendor_writers.write_svs(directory / f"{name}.svs", levels, SAMPLE_MPP, compression)
    metadata = {"PhysicalSizeX": SAMPLE_MPP, "PhysicalSizeY": SAMPLE_MPP}
    tifffile.imwrite(directory / "sample.ome.tif", pixels, tile=(256, 256), compression="zlib", metadata=metadata)
    dpi = (25400 / SAMPLE_MPP,) * 2
    Image.fromarray(pixels).save(directory / "plain.tif", dpi=dpi, compression="tiff_lzw")
    for extension in ("png", "bmp"):
        Image.fromarray(pixels).save(directory / f"photo.{extension}", dpi=dpi)
    for extension in ("jpg", "webp", "jp2"):
        Image.fromarray(pixels).save(directory / f"photo.{extension}", quality=95)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_samples(Path(directory))
        shutil.make_archive(SAMPLES_ARCHIVE.with_suffix(""), "zip", directory)


if __name__ == "__main__":
    main()
