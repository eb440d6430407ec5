"""Scanner formats, compared with the pixels that were written and with a second reader."""

import shutil

import histozoo
import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
import tifffile
import zarr
from helpers import vendor_writers
from helpers.data import get_data_path
from helpers.files import read_table
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from helpers.slides import save_slide
from helpers.vendor_writers import write_zarr
from histozoo import HistozooError, open_slide
from histozoo.slides.discovery import find_images
from histozoo.slides.formats.openslide import open_with_openslide
from PIL import Image

PIXELS = np.tile(load_ihc_image(), (2, 3, 1))
WRITERS = [
    getattr(vendor_writers, f"write_{name}") for name in ("mrxs", "leica", "philips", "ventana", "dicom", "ndpi")
]


def read_level(level):
    return level.read(0, 0, *level.size).astype(int)


@pytest.mark.parametrize("write_slide", WRITERS)
def test_vendor_slide_round_trip(write_slide, tmp_path):
    """Pixel coordinates start at the corner of the scanned area."""
    with open_slide(write_slide(tmp_path, PIXELS, 0.25)) as slide:
        assert (slide.size, slide.mpp) == (PIXELS.shape[:2], pytest.approx(0.25))
        tolerance = 12 if write_slide is vendor_writers.write_ndpi else 0
        assert np.abs(read_level(slide.levels[0]) - PIXELS).max() <= tolerance
        expected_level = Image.fromarray(PIXELS).reduce(slide.downsample(slide.levels[1])[0])
        assert np.abs(read_level(slide.levels[1]) - expected_level).mean() < 5


@pytest.mark.slow
def test_mixed_formats_give_equal_results(tmp_path):
    """Each slide gives one result, and no label image is processed or shown."""
    slide_directory = tmp_path / "slides"
    slide_directory.mkdir()
    for write_slide in WRITERS:
        (slide_directory / write_slide.__name__).mkdir()
        write_slide(slide_directory / write_slide.__name__, PIXELS, 0.5)
    for version in ("0.4", "0.5"):
        write_zarr(slide_directory / f"v{version}.ome.zarr", np.moveaxis(PIXELS, 2, 0), version)
    save_slide(slide_directory / "plain.tif", PIXELS, 0.5, "zlib")
    Image.new("RGB", (600, 300), vendor_writers.LABEL_COLOUR).save(slide_directory / "plain_Label.jpg")
    summaries = histozoo.infer(write_mean_colour_model(tmp_path), slide_directory, tmp_path / "out", mask="none")
    assert [(summary.status, summary.tiles) for summary in summaries] == [("done", 16 * 24)] * 9
    for summary in summaries:
        assert summary.classes["red"].prob == pytest.approx(summaries[0].classes["red"].prob, abs=2e-3)
        overview = np.asarray(Image.open(tmp_path / "out" / summary.name / "overview.png")).astype(int)
        assert np.abs(overview - vendor_writers.LABEL_COLOUR).sum(axis=2).min() > 60


@pytest.mark.parametrize("write_slide", [vendor_writers.write_mrxs, vendor_writers.write_philips])
def test_unscanned_tile_is_white(write_slide, tmp_path):
    skipped_tile = (1, 2)
    with open_slide(write_slide(tmp_path, PIXELS, 0.5, skipped_tile)) as slide:
        assert slide.levels[0].read(256, 512, 256, 256).min() == 255


@pytest.mark.parametrize("name", ["cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs", "generic", "ndpi"])
def test_tifffile_and_openslide_agree(name, tmp_path):
    writers = {
        "generic": lambda: save_slide(tmp_path / "generic.tif", PIXELS, 0.346),
        "ndpi": lambda: vendor_writers.write_ndpi(tmp_path, PIXELS, 0.346),
    }
    path = writers[name]() if name in writers else get_data_path(f"slides/{name}")
    with open_slide(path) as actual, open_with_openslide(path) as expected:
        assert (actual.size, actual.mpp) == (expected.size, pytest.approx(expected.mpp))
        corner = actual.size[0] // 2, actual.size[1] // 2
        difference = actual.levels[0].read(*corner, 700, 700).astype(int) - expected.levels[0].read(*corner, 700, 700)
        assert np.abs(difference).mean() < 1


def test_real_zarr_matches_source_svs():
    svs_path = get_data_path("slides/cmu-1-small-region.svs")
    zarr_path = get_data_path("slides/CMU-1-Small-Region.ome.zarr")
    with open_slide(svs_path) as svs_slide, open_slide(zarr_path) as zarr_slide:
        assert (svs_slide.size, svs_slide.mpp) == (zarr_slide.size, zarr_slide.mpp)
        assert np.abs(read_level(svs_slide.levels[0]) - read_level(zarr_slide.levels[0])).mean() < 1


def test_infer_on_real_slides(tmp_path):
    """Every brightfield slide succeeds, and the fluorescence slide is rejected."""
    histozoo.infer(write_mean_colour_model(tmp_path, 224), get_data_path("slides"), tmp_path / "out", native=True)
    rows = {row["name"]: row for row in read_table(tmp_path / "out/summary.csv")}
    assert "fluorescence" in rows.pop("test3-TRITC 2 (560)")["message"]
    assert [row["status"] for row in rows.values()] == ["done"] * 6
    (dicom,) = get_data_path("slides/dicom").iterdir()
    with open_slide(dicom) as slide:
        expected = openslide.OpenSlide(dicom).read_region((0, 0), 0, slide.size[::-1]).convert("RGB")
        assert np.array_equal(read_level(slide.levels[0]), expected)


def test_zarr_scenes_exclude_associated_images(tmp_path):
    store = tmp_path / "brain.ome.zarr"
    zarr.create_group(store, zarr_format=2, attributes={"bioformats2raw.layout": 3})
    planes = np.moveaxis(load_ihc_image(), 2, 0)
    series = [{"name": "label image"}, {}, {"mpp": None}, {"name": "section 2"}]
    for index, options in enumerate(series):
        write_zarr(store / str(index), planes[:, : 512 - 32 * index], **options)
    summaries = histozoo.infer(write_mean_colour_model(tmp_path), store, tmp_path / "out")
    assert [(summary.name, summary.height) for summary in summaries] == [("brain-1", 480), ("brain-3", 416)]


def test_dicom_series_is_one_slide(tmp_path):
    """Any file of the series opens the same slide."""
    base_level_path = vendor_writers.write_dicom(tmp_path, PIXELS, 0.5)
    assert find_images([tmp_path]) == find_images(sorted(base_level_path.parent.iterdir())) == [base_level_path]
    for path in base_level_path.parent.iterdir():
        with open_slide(path) as slide:
            assert slide.size == PIXELS.shape[:2]


def test_fluorescence_and_stack_errors_describe_contents(tmp_path):
    planes = np.moveaxis(load_ihc_image(), 2, 0)
    write_zarr(tmp_path / "dyes.zarr", planes, labels=["DAPI", "FITC", "Cy5"])
    write_zarr(tmp_path / "depths.zarr", planes, "0.5", axes="zyx")
    channel = {"Name": "NeuN", "ContrastMethod": "Fluorescence"}
    tifffile.imwrite(tmp_path / "one.ome.tif", planes[0], metadata={"Channel": channel})
    base_level_path = vendor_writers.write_dicom(tmp_path, PIXELS, 0.5)
    dicom = pydicom.dcmread(base_level_path)
    dicom.TotalPixelMatrixFocalPlanes = 7
    dicom.save_as(base_level_path)
    cases = {
        "dyes.zarr": "DAPI, FITC, Cy5",
        "depths.zarr": "depth: 3",
        "one.ome.tif": "NeuN",
        base_level_path: "depth: 7",
    }
    for name, message in cases.items():
        with pytest.raises(HistozooError, match=message):
            histozoo.predict(write_mean_colour_model(tmp_path), tmp_path / name)
    fluorescence = (255 - load_ihc_image()[..., 2:]) ** 3.0 / 255**2 * [0.2, 1, 0.6]
    Image.fromarray(fluorescence.astype(np.uint8)).save(tmp_path / "export.png")
    with pytest.raises(HistozooError, match="fluorescence"):
        histozoo.infer(write_mean_colour_model(tmp_path), tmp_path / "export.png", tmp_path / "out", mpp=0.5)


def test_mrxs_without_directory_rejected(tmp_path):
    """The .mrxs file alone is a JPEG preview, which must not be opened as a photo."""
    path = vendor_writers.write_mrxs(tmp_path, PIXELS, 0.5)
    shutil.rmtree(path.with_suffix(""))
    with pytest.raises(HistozooError, match="only a preview"):
        open_slide(path)


def test_corrupt_tile_isolated_in_openslide_and_zarr(tmp_path):
    philips = vendor_writers.write_philips(tmp_path, PIXELS, 0.5)
    with tifffile.TiffFile(philips) as file:
        offset = file.pages[0].dataoffsets[0]
    with philips.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(800))
    store = write_zarr(tmp_path / "store.zarr", np.moveaxis(PIXELS, 2, 0))
    (store / "0/0.0.0").write_bytes(b"damaged")
    for summary in histozoo.infer(write_mean_colour_model(tmp_path), [philips, store], tmp_path / "out", mask="none"):
        assert summary.status == "incomplete"
        assert 0 < summary.unread_tiles <= 81
        assert summary.tiles + summary.unread_tiles == 16 * 24


def test_single_uncompressed_strip_read_by_rows(tmp_path):
    for dtype, factor in ((np.uint8, 1), (np.uint16, 257)):
        tifffile.imwrite(tmp_path / "a.tif", PIXELS[:1000].astype(dtype) * factor, rowsperstrip=1000, byteorder=">")
        with open_slide(tmp_path / "a.tif") as slide:
            assert slide.levels[0].tile_size[0] < 100
            assert np.array_equal(read_level(slide.levels[0]), PIXELS[:1000])


def test_unusable_icc_profile_logs_warning(tmp_path, caplog):
    from PIL import ImageCms

    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    tifffile.imwrite(tmp_path / "a.tif", load_ihc_image(), iccprofile=profile)
    Image.fromarray(load_ihc_image()).save(tmp_path / "a.png", icc_profile=profile)
    for name in ("a.tif", "a.png"):
        with open_slide(tmp_path / name) as slide:
            assert np.array_equal(read_level(slide.levels[0]), load_ihc_image())
        assert f"{name} has a colour profile that cannot be used" in caplog.text


def test_oversized_image_rejected_before_decoding(tmp_path):
    jpeg = tmp_path / "huge.jpg"
    Image.new("RGB", (16, 16)).save(jpeg)
    jpeg.write_bytes(jpeg.read_bytes().replace(b"\x08\x00\x10\x00\x10", b"\x08\xea\x60\xea\x60"))
    with pytest.raises(HistozooError, match="3,600,000,000 pixels in one tile"):
        open_slide(jpeg)
    for name, shape in (("long.tif", (16, 1_000_016, 3)), ("wide.tif", (400_000, 400_000, 3))):
        tile_shape = min(shape[0], 16384), 16384
        tile_count = -(-shape[0] // tile_shape[0]) * -(-shape[1] // tile_shape[1])
        tifffile.imwrite(
            tmp_path / name, iter([b""] * tile_count), shape=shape, dtype="u1", tile=tile_shape, compression="zlib"
        )
    with pytest.raises(HistozooError, match="limit of 1,000,000"):
        open_slide(tmp_path / "long.tif")
    with pytest.raises(HistozooError, match="tiles, over the limit"):
        histozoo.infer(write_mean_colour_model(tmp_path), tmp_path / "wide.tif", tmp_path / "out", mpp=0.5)


@pytest.mark.parametrize("source", ["svs", "dicom", "leica", "real"])
@pytest.mark.parametrize(("max_full_read_size", "tolerance"), [(4096, 0), (0, 0.4)])
def test_openslide_odd_sized_level_matches_stored(tmp_path, monkeypatch, source, max_full_read_size, tolerance):
    monkeypatch.setattr("histozoo.slides.formats.openslide.MAX_SINGLE_TILE_LEVEL_SIZE", max_full_read_size)
    pixels = np.tile(load_ihc_image(), (5, 5, 1))[:2051, :2305]
    expected = vendor_writers.downsample_by_two(pixels)
    if source == "real":
        path = get_data_path("slides/tcga-cr-7395-01a-01-ts1.svs")
        expected = tifffile.imread(path, level=1)
    elif source == "svs":
        path = vendor_writers.write_svs(tmp_path / "a.svs", [pixels, expected], 0.25)
    else:
        path = getattr(vendor_writers, f"write_{source}")(tmp_path, pixels, 0.25)
    with open_with_openslide(path) as slide:
        actual = read_level(slide.levels[1])
    height, width = np.minimum(actual.shape[:2], expected.shape[:2])
    differences = np.abs(actual[:height, :width] - expected[:height, :width])
    assert differences.mean() <= tolerance
    assert np.quantile(differences, 0.999) <= 5 * tolerance


@pytest.mark.parametrize("profile", ["adobergb", "displayp3"])
@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.svs", "a.jpg"])
def test_icc_profile_converted_to_srgb(tmp_path, profile, name):
    embedded_profile = imagecodecs.cms_profile(profile)
    srgb_profile = imagecodecs.cms_profile("srgb")
    stored_pixels = imagecodecs.cms_transform(load_ihc_image(), srgb_profile, embedded_profile)
    if name == "a.svs":
        vendor_writers.write_svs(tmp_path / name, [stored_pixels], 0.5, iccprofile=embedded_profile)
    else:
        jpeg_options = {"quality": 100, "subsampling": 0} if name == "a.jpg" else {}
        Image.fromarray(stored_pixels).save(tmp_path / name, icc_profile=embedded_profile, **jpeg_options)
    with (
        open_slide(tmp_path / name) as converted_slide,
        open_slide(tmp_path / name, icc_profile="ignored") as raw_slide,
    ):
        assert np.abs(read_level(converted_slide.levels[0]) - load_ihc_image()).mean() < 0.8
        assert np.abs(read_level(raw_slide.levels[0]) - load_ihc_image()).mean() > 2
        assert np.abs(read_level(raw_slide.levels[0]) - stored_pixels).mean() < 0.6
    if name == "a.svs":
        assert open_with_openslide(tmp_path / name).icc_profile[128:] == embedded_profile[128:]


def test_grey_icc_profile_applied(tmp_path):
    Image.new("L", (8, 8), 128).save(tmp_path / "a.png", icc_profile=imagecodecs.cms_profile("gray", gamma=1.0))
    with open_slide(tmp_path / "a.png") as slide:
        assert (
            read_level(slide.levels[0])[0, 0].tolist() == [round(255 * (1.055 * (128 / 255) ** (1 / 2.4) - 0.055))] * 3
        )


@pytest.mark.parametrize("end_marker", [b"", b"\xff\xd9"])
@pytest.mark.parametrize("source", ["ycbcr", "rgb", "photo"])
def test_truncated_jpeg_data_not_classified(tmp_path, source, end_marker):
    if source == "photo":
        path = tmp_path / "a.jpg"
        Image.fromarray(load_ihc_image()).save(path)
        offset = 0
        byte_count = path.stat().st_size
    else:
        path = tmp_path / "a.svs"
        if source == "rgb":
            shutil.copyfile(get_data_path("slides/cmu-1-small-region.svs"), path)
        else:
            save_slide(path, PIXELS, 0.5)
        with tifffile.TiffFile(path) as file:
            index = np.argmax(file.pages[0].databytecounts)
            offset = file.pages[0].dataoffsets[index]
            byte_count = file.pages[0].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset + byte_count // 2)
        file.write(end_marker.rjust(byte_count - byte_count // 2, b"\0"))
    intact_path = save_slide(tmp_path / "sound.tif", load_ihc_image(), 0.5)
    summary, _ = histozoo.infer(
        write_mean_colour_model(tmp_path), [path, intact_path], tmp_path / "out", mpp=0.5, mask="none"
    )
    assert summary.status == ("failed" if source == "photo" else "incomplete")
    assert "JPEG" in summary.message
