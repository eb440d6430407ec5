"""Microscope files: formats, scenes, pixel sizes and bit depths."""

import struct
import tracemalloc

import histozoo
import numpy as np
import pytest
import tifffile
from helpers.data import get_data_path
from helpers.files import read_table
from helpers.microscope_writers import make_scene, write_czi, write_lif, write_nd2
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from histozoo import HistozooError, open_slide
from histozoo.slides.discovery import find_images
from PIL import ExifTags, Image

RGB = load_ihc_image()[:130, :201]
STACK = np.random.default_rng(0).integers(4096, size=(3, 2, 40, 50, 1), dtype=np.uint16)
DYES = ("NeuN", "DAPI")


def write_ome(path, scenes, mpp=0.5, names=("",), bits=None):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for scene in scenes:
            is_colour = scene.shape[4] == 3
            metadata = {"axes": "ZCYXS" if is_colour else "ZCYX", "PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
            metadata |= {"Channel": {"Name": list(names)}, "SignificantBits": bits or 8 * scene.itemsize}
            pixels = scene if is_colour else scene[..., 0]
            tiff.write(pixels, photometric="rgb" if is_colour else "minisblack", metadata=metadata)
    return path


WRITERS = {"czi": write_czi, "nd2": write_nd2, "lif": write_lif, "ome.tif": write_ome}
parametrize_formats = pytest.mark.parametrize(("extension", "write"), WRITERS.items())


def read_pixels(path, **options):
    with open_slide(path, **options) as slide:
        levels = slide.glow.values if slide.glow else slide.levels
        return levels[0].read(0, 0, *slide.size)


@parametrize_formats
def test_each_scene_opens_as_slide(tmp_path, extension, write):
    path = write(tmp_path / f"brain.{extension}", [make_scene(RGB), make_scene(RGB[::-1])], 0.5)
    first_scene, second_scene = histozoo.scenes_in(path)
    assert np.array_equal([read_pixels(first_scene), read_pixels(second_scene)], [RGB, RGB[::-1]])
    with pytest.raises(HistozooError, match=r"2 scenes.*#1"):
        open_slide(path)
    sample_sheet = tmp_path / "sheet.csv"
    sample_sheet.write_text(f"image,patient\n{path.name},A\n")
    summaries = histozoo.infer(write_mean_colour_model(tmp_path), path, tmp_path / "out", samples=sample_sheet)
    actual = [(summary.name, summary.status, round(summary.mpp, 6)) for summary in summaries]
    assert actual == [("brain-1", "done", 0.5), ("brain-2", "done", 0.5)]
    assert summaries[0].run.slide_fingerprint != summaries[1].run.slide_fingerprint


@parametrize_formats
def test_stack_plane_and_channel_selection(tmp_path, extension, write):
    path = write(tmp_path / f"a.{extension}", [STACK], names=DYES, bits=12)
    with pytest.raises(HistozooError, match=r"depth: 3.*NeuN, DAPI.*--plane"):
        open_slide(path)
    assert np.array_equal(read_pixels(path, plane=2), np.dstack(STACK[1, ::-1]))
    assert np.array_equal(read_pixels(path, plane="max", channels="neun"), STACK[:, 0].max(axis=0))
    assert np.array_equal(read_pixels(path, plane=3, channels=[2]), STACK[2, 1])
    with pytest.raises(HistozooError, match=r"no channel GFAP\. Its channels are NeuN, DAPI"):
        open_slide(path, plane=1, channels="GFAP")


@parametrize_formats
def test_metadata_bit_depth_used(tmp_path, extension, write):
    pixels_14_bit = np.rint(RGB // 2 / 255 * 16383).astype(np.uint16)
    assert np.array_equal(
        read_pixels(write(tmp_path / f"a.{extension}", [make_scene(pixels_14_bit)], bits=14)), RGB // 2
    )


@parametrize_formats
def test_corrupt_files_fail_individually(tmp_path, extension, write):
    """Each corrupt file gets the same message, and the rest of the directory is processed."""
    directory = tmp_path / "in"
    directory.mkdir()
    content = write(directory / f"whole.{extension}", [make_scene(RGB)]).read_bytes()
    for index, length in enumerate((20, 600, len(content) // 2, len(content) - 30)):
        (directory / f"cut{index}.{extension}").write_bytes(content[:length])
    (directory / f"noise.{extension}").write_bytes(content[:16] + np.random.default_rng(0).bytes(len(content)))
    *failures, success = histozoo.infer(write_mean_colour_model(tmp_path), directory, tmp_path / "out")
    assert (len(failures), success.status) == (5, "done")
    for summary in failures:
        assert summary.status == "failed"
        assert "truncated" in summary.message


@pytest.mark.parametrize("extension", ["czi", "lif"])
def test_mosaic_stitched_with_white_gaps(tmp_path, extension):
    fields = [(0, 0, 70, 110), (0, 91, 70, 110), (60, 0, 70, 110)]
    expected = RGB.copy()
    expected[70:, 110:] = 255
    path = WRITERS[extension](tmp_path / f"a.{extension}", [make_scene(RGB)], fields=fields)
    assert np.array_equal(read_pixels(path), expected)


def test_czi_pyramid_and_compressed_nd2(tmp_path):
    with open_slide(write_czi(tmp_path / "a.czi", [make_scene(RGB[:, :200])], has_pyramid=True)) as slide:
        assert np.array_equal(slide.levels[1].read(0, 0, 65, 100), RGB[::2, :200:2])
    assert np.array_equal(read_pixels(write_nd2(tmp_path / "a.nd2", [make_scene(RGB)], is_compressed=True)), RGB)


@pytest.mark.parametrize("extension", ["czi", "nd2", "lif"])
def test_region_read_uses_bounded_memory(tmp_path, extension, monkeypatch):
    monkeypatch.setattr("histozoo.slides.formats.nikon.MAX_MAPPED_BYTES", 1)
    pixels = np.tile(load_ihc_image(), (9, 9, 1))
    options = {}
    if extension == "czi":
        options["fields"] = [(y, x, 512, 512) for y, x in 512 * np.argwhere(np.ones((9, 9)))]
    path = WRITERS[extension](tmp_path / f"a.{extension}", [make_scene(pixels)], **options)
    with open_slide(path) as slide:
        tracemalloc.start()
        region = slide.levels[0].read(2000, 3100, 100, 100)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert np.array_equal(region, pixels[2000:2100, 3100:3200])
    assert peak_bytes < pixels.nbytes / 3


def test_unsupported_images_reported(tmp_path, caplog):
    tifffile.imwrite(tmp_path / "a.tif", RGB)
    for name in ("b.oir", "c.heic"):
        (tmp_path / name).write_bytes(b"?")
    histozoo.infer(write_mean_colour_model(tmp_path), find_images([tmp_path]), tmp_path / "out", mpp=0.5)
    assert "c.heic" in caplog.text
    assert "b.oir is in a format" in read_table(tmp_path / "out/summary.csv")[1]["message"]


@pytest.mark.parametrize(
    ("unit", "micrometres"),
    [
        *((unit, 1) for unit in ("microns", "micrometer", "um", "uM", "\\u00B5m")),
        ("nm", 1e-3),
        ("mm", 1e3),
        ("inch", 25400),
    ],
)
def test_imagej_units(tmp_path, unit, micrometres):
    tifffile.imwrite(tmp_path / "a.tif", RGB, imagej=True, resolution=(4 * micrometres,) * 2, metadata={"unit": unit})
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.mpp == pytest.approx(0.25)


def test_print_resolution_ignored(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, imagej=True, resolution=(300, 300), metadata={"unit": "inch"})
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.mpp is None


def write_aperio(path, fields):
    with tifffile.TiffWriter(path) as tiff:
        for step in (1, 2):
            header = b"Aperio Image Library v12\n" + fields
            tiff.write(load_ihc_image()[::step, ::step], tile=(128, 128), description=header, metadata=None)
    return path


@pytest.mark.parametrize(
    "name", ["M\u00fcller".encode("latin-1"), "\u6771\u3001".encode("shift-jis"), "\u00c1".encode()]
)
def test_svs_header_encodings(tmp_path, name):
    with open_slide(write_aperio(tmp_path / "a.svs", b"|User = %b|AppMag = 20|MPP = 0.499" % name)) as slide:
        assert (slide.mpp, len(slide.levels)) == (0.499, 2)


def test_pixel_size_contradicting_magnification_rejected(tmp_path):
    path = write_aperio(tmp_path / "a.svs", b"|AppMag = 40|MPP = 2.5")
    with open_slide(path) as slide, pytest.raises(HistozooError, match=r"2\.5 um/px.*40x.*--mpp"):
        slide.mpp  # noqa: B018
    with open_slide(path, mpp=2.5) as slide:
        assert slide.mpp == 2.5


def test_keyence_maker_note(tmp_path):
    (calibration,) = struct.unpack("<q", struct.pack("<d", 377.44))
    exif = {ExifTags.IFD.Exif: {ExifTags.Base.MakerNote: b"KmsFile\1"}}
    path = tmp_path / "a.tif"
    Image.fromarray(RGB).save(path, tiffinfo=exif, dpi=(96, 96))
    path.write_bytes(path.read_bytes() + b'<Data><Calibration Type="System.Double">%d</Calibration>' % calibration)
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx(0.37744)


@pytest.mark.parametrize("factor", [4, 16, 30, 64, 150])
def test_bit_depth_estimated_from_background(tmp_path, factor):
    """Without a bit depth in the metadata, pixels are scaled so that the background is white."""
    tifffile.imwrite(tmp_path / "a.tif", RGB.astype(np.uint16) * factor)
    assert np.abs(read_pixels(tmp_path / "a.tif").astype(int) - RGB).mean() < 6
    assert np.array_equal(read_pixels(tmp_path / "a.tif", bits=16), np.rint(RGB.astype(int) * factor / 257))


def test_fiji_three_plane_composite_is_rgb(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(RGB, 2, 0), imagej=True, metadata={"mode": "composite"})
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize(
    ("name", "sizes", "channels", "mpp"),
    [
        ("RGB-8bit.czi", [(624, 924)], [], 1.0833),
        ("tiles.czi", [(512, 510)], ["Ch1", "T PMT"], 0.8303),
        ("DAPI_GFP.czi", [(640, 640)], ["DAPI", "GFP"], None),
        ("three_mosaics.czi", [(122, 295), (64, 64), (237, 352)], ["DAPI"], 1.6),
        ("two_stacks.czi", [(251, 251)] * 2, ["ChA"], 0.1956),
        ("imagej_micrometer.tif", [(364, 260)], [], 0.1),
        ("keyence.tif", [(360, 480)], ["1"], 7.5488),
    ],
)
def test_real_file_metadata(name, sizes, channels, mpp):
    for scene, size in zip(histozoo.scenes_in(get_data_path(f"bench/real/{name}")), sizes, strict=True):
        with open_slide(scene, plane="max") as slide:
            assert (slide.size, slide.channels, slide.mpp and round(slide.mpp, 4)) == (size, channels, mpp)


@pytest.mark.parametrize("name", ["RGB-8bit", "tiles", "three_mosaics"])
def test_real_mosaics_match_czifile(name):
    import czifile

    path = get_data_path(f"bench/real/{name}.czi")
    with czifile.CziFile(path) as file:
        for scene, image in zip(histozoo.scenes_in(path), file.scenes.values(), strict=True):
            expected = np.dstack(image.asarray()) if "C" in image.dims else np.atleast_3d(image.asarray())
            assert np.array_equal(read_pixels(scene), expected)
