"""Reading pixels and pixel sizes, and resampling to a model's pixel size."""

import histozoo
import numpy as np
import pytest
import tifffile
from helpers.data import get_data_path
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from histozoo import HistozooError, UsageError, open_slide
from histozoo.slides.grid import TileGrid
from histozoo.slides.thumbnail import make_thumbnail
from histozoo.utils.geometry import PatchSpec
from PIL import Image

RGB = load_ihc_image()[:100, :130]
GREY = RGB[..., 1]


def read_pixels(path):
    with open_slide(path) as slide:
        return slide.levels[0].read(0, 0, *slide.size)


@pytest.mark.parametrize("name", ["cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs", "OS-1-detail.ome.tif"])
def test_real_slide_regions_match_tifffile(name):
    path = get_data_path(f"slides/{name}")
    with open_slide(path) as slide:
        for index, level in enumerate(slide.levels):
            expected = tifffile.imread(path, level=index)
            assert np.array_equal(level.read(500, 230, 300, 700), expected[500:800, 230:930])
            assert np.array_equal(level.read(level.size[0] - 9, level.size[1] - 40, 64, 64), expected[-9:, -40:])


@pytest.mark.parametrize(
    ("name", "mpp"),
    [("cmu-1-small-region.svs", 0.499), ("OS-2-ndpi.ome.tif", 0.2271), ("tcga-cr-7395-01a-01-ts1.svs", None)],
)
def test_real_slide_pixel_sizes(name, mpp):
    with open_slide(get_data_path(f"slides/{name}")) as slide:
        assert slide.mpp == (mpp and pytest.approx(mpp, rel=1e-3))


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (RGB, {"rowsperstrip": 7, "compression": "lzw"}, RGB),
        (RGB, {"tile": (32, 48), "byteorder": ">", "bigtiff": True}, RGB),
        (np.moveaxis(RGB, 2, 0), {"photometric": "rgb", "planarconfig": "separate", "tile": (64, 64)}, RGB),
        (
            np.moveaxis(RGB, 2, 0),
            {
                "ome": True,
                "photometric": "minisblack",
                "metadata": {"axes": "CYX", "Channel": {"Name": ["Red", "Green", "Blue"]}},
            },
            RGB,
        ),
        (RGB.astype(np.uint16) * 257, {}, RGB),
        (RGB[None], {}, RGB),
        (GREY, {}, np.dstack([GREY] * 3)),
        (
            GREY,
            {"colormap": np.tile(np.arange(256, dtype=np.uint16)[::-1] * 257, (3, 1))},
            255 - np.dstack([GREY] * 3),
        ),
        (np.dstack([RGB, 255 * (GREY > 99).astype(np.uint8)]), {}, np.where(GREY[..., None] > 99, RGB, 255)),
    ],
)
def test_tiff_layouts(tmp_path, data, options, expected):
    tifffile.imwrite(tmp_path / "image.tif", data, **options)
    assert np.array_equal(read_pixels(tmp_path / "image.tif"), expected)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (RGB, RGB),
        (GREY.astype(np.uint16) * 257, np.dstack([GREY] * 3)),
        (np.dstack([RGB, 255 * (GREY > 99).astype(np.uint8)]), np.where(GREY[..., None] > 99, RGB, 255)),
    ],
)
def test_photo_format_detected_by_content(tmp_path, data, expected):
    Image.fromarray(data).save(tmp_path / "image.tif", "PNG")
    assert np.array_equal(read_pixels(tmp_path / "image.tif"), expected)


def test_ycbcr_jpeg_tile_colours(tmp_path):
    assert np.abs(read_pixels(save_slide(tmp_path / "slide.tif", RGB, 0.5)).astype(int) - RGB).mean() < 3


@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        ({"resolution": (300, 300)}, None),
        ({"resolution": (72, 72)}, None),
        ({"resolution": (50800, 50800)}, 0.5),
        ({"resolution": (4, 4), "imagej": True, "metadata": {"unit": "um"}}, 0.25),
        (
            {
                "ome": True,
                "metadata": {
                    f"PhysicalSize{axis}{suffix}": value
                    for axis in "XY"
                    for suffix, value in [("", 346), ("Unit", "nm")]
                },
            },
            0.346,
        ),
    ],
)
def test_pixel_size_tags(tmp_path, options, mpp):
    tifffile.imwrite(tmp_path / "image.tif", RGB, **options)
    with open_slide(tmp_path / "image.tif") as slide:
        assert slide.mpp == pytest.approx(mpp)


def test_implausible_pixel_size_requires_override(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, ome=True, metadata={"PhysicalSizeX": 0.00025, "PhysicalSizeY": 0.00025})
    with open_slide(tmp_path / "a.tif") as slide, pytest.raises(HistozooError, match="--mpp"):
        slide.mpp  # noqa: B018
    with open_slide(tmp_path / "a.tif", mpp=0.25) as slide:
        assert (slide.mpp, slide.mpp_source) == (0.25, "user")
    with pytest.raises(UsageError, match="micrometres"):
        open_slide(tmp_path / "a.tif", mpp=250)


def test_fluorescence_channel_name_and_stack_error(tmp_path):
    with open_slide(get_data_path("slides/test3-TRITC 2 (560).ndpi")) as slide:
        assert slide.channels == ["TRITC 2 (560)"]
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([RGB] * 5), ome=True, metadata={"axes": "ZYXS"})
    with pytest.raises(HistozooError, match="depth: 5"):
        open_slide(tmp_path / "stack.tif")


@pytest.mark.parametrize("fraction", [0.0001, 0.01, 0.3, 0.7, 0.95, 0.999])
def test_truncated_slide_rejected(tmp_path, fraction):
    for intact_path in (
        get_data_path("slides/cmu-1-small-region.svs"),
        save_slide(tmp_path / "a.tif", np.tile(load_ihc_image(), (4, 4, 1)), 0.5),
    ):
        content = intact_path.read_bytes()
        (tmp_path / "cut.tif").write_bytes(content[: int(len(content) * fraction)])
        with pytest.raises(HistozooError, match="truncated"):
            open_slide(tmp_path / "cut.tif")


@pytest.mark.parametrize(
    ("mpp", "tile_size", "is_resampled"),
    [(0.5, 64, False), (0.486, 64, False), (0.515, 64, False), (0.48, 67, True), (1.0, 32, True)],
)
def test_resampling_only_beyond_three_percent(tmp_path, mpp, tile_size, is_resampled):
    Image.fromarray(RGB).save(tmp_path / "image.png")
    patch = PatchSpec(height=64, width=64, mpp=0.5)
    grid = TileGrid(open_slide(tmp_path / "image.png"), patch, patch.compute_field_size("image", mpp))
    assert (grid.tile_width, grid.is_resampled) == (tile_size, is_resampled)
    expected = Image.fromarray(RGB[:tile_size, :tile_size]).resize((64, 64), Image.Resampling.LANCZOS)
    assert np.array_equal(grid.extract_patch(0, 0), expected)


def test_edge_tile_padded_by_reflection(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "image.png")
    patch = TileGrid(open_slide(tmp_path / "image.png"), PatchSpec(height=64, width=64), (64, 64)).extract_patch(1, 0)
    assert np.array_equal(patch, RGB[[*range(64, 100), *range(98, 70, -1)], :64])


@pytest.mark.parametrize(("model_mpp", "image_mpp"), [(0.5, None), (None, 0.5)])
def test_missing_pixel_size_requires_option(model_mpp, image_mpp):
    """If only the model or only the image has a pixel size, --mpp or --native is required."""
    patch = PatchSpec(height=8, width=8, mpp=model_mpp)
    with pytest.raises(HistozooError, match=r"--mpp.*--native"):
        patch.compute_field_size("image", image_mpp)
    assert patch.compute_field_size("image", image_mpp, native=True) == (8, 8)


def test_twelve_bit_scaling_with_and_without_metadata(tmp_path):
    pixels_12_bit = np.rint(RGB / 255 * 4095).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels_12_bit, metadata={"SignificantBits": 12})
    assert np.array_equal(read_pixels(tmp_path / "a.ome.tif"), RGB)
    tifffile.imwrite(tmp_path / "b.tif", pixels_12_bit)
    assert np.array_equal(read_pixels(tmp_path / "b.tif"), RGB)


def test_second_page_and_second_scene(tmp_path):
    """A second page is not a pyramid level, and a second scene is not silently dropped."""
    for name in ("pages.tif", "scenes.ome.tif"):
        with tifffile.TiffWriter(tmp_path / name) as writer:
            for pixels in (load_ihc_image(), load_ihc_image()[:256, :256]):
                writer.write(pixels, metadata={} if "ome" in name else None)
    with open_slide(tmp_path / "pages.tif") as slide:
        assert len(slide.levels) == 1
    with pytest.raises(HistozooError, match="2 scenes"):
        open_slide(tmp_path / "scenes.ome.tif")


def test_non_jpeg_ycbcr_rejected(tmp_path):
    """Only the JPEG codec converts YCbCr to RGB."""
    tifffile.imwrite(tmp_path / "a.tif", RGB, photometric="ycbcr", subsampling=(1, 1), compression="lzw")
    with pytest.raises(HistozooError, match="YCBCR"):
        open_slide(tmp_path / "a.tif")


def test_svs_without_thumbnail_keeps_levels(tmp_path):
    """The label page of a converted SVS is not a pyramid level."""
    path = tmp_path / "converted.svs"
    with tifffile.TiffWriter(path) as writer:
        for step, text in ((1, "|MPP = 0.5"), (2, ""), (4, ""), (8, "label 64x64")):
            options = {"description": f"Aperio Image Library\n{text}", "metadata": None, "subfiletype": int(step > 1)}
            writer.write(load_ihc_image()[::step, ::step], tile=(64, 64), **options)
    assert [level.size[0] for level in open_slide(path).levels] == [512, 256, 128]


def test_thumbnail_size_limit():
    slide = histozoo.Slide.from_pixels(np.zeros((8, 7000, 3), np.uint8))
    assert make_thumbnail(slide, 1.9).image.size == (3500, 4)
