"""Calibration of common images that are easy to misinterpret: ink, eyepiece rims, scale bars and channels."""

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from helpers.commands import run_cli
from helpers.data import get_data_path
from helpers.files import read_table
from histozoo import Drawn, HistozooError, UsageError
from histozoo.results.plots.overview import EXCLUDED_COLOUR
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.read_options import ReadOptions
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from skimage.color import rgb2hed

PEN_COLOURS = {"green": (30, 140, 70), "blue": (30, 60, 170), "black": (25, 25, 30), "red": (200, 30, 45)}


def read_image(name):
    return np.asarray(Image.open(get_data_path(name)).convert("RGB"))


def detect_file(name, tmp_path, **options):
    (summary,) = histozoo.detect(get_data_path(name), tmp_path / "out", **options)
    return summary


def calibrate_image(pixels, mpp=None):
    return open_calibrated_slide(pixels, mpp, ReadOptions().with_modality_detection()).calibration


def compute_calibration_record(pixels, mpp=None):
    return calibrate_image(pixels, mpp).to_record(with_stain=True, with_valid_area=True)


def test_pen_ink_excluded_and_shown_in_overview(tmp_path):
    summary = detect_file("misread/pen_marks.jpg", tmp_path, mpp=0.5)
    assert summary.area_mm2 == pytest.approx(0.049, rel=0.03)
    unmarked_pixels = read_image("misread/pen_marks.jpg").copy()
    unmarked_pixels[:, 512:] = 242  # the strokes are on the background of the right half
    (unmarked_summary,) = histozoo.detect(unmarked_pixels, tmp_path / "unmarked", mpp=0.5)
    assert summary.classes["cell"].per_mm2 == pytest.approx(unmarked_summary.classes["cell"].per_mm2, rel=0.06)
    overview = np.asarray(Image.open(summary.folder / "overview.png"))
    assert (overview == EXCLUDED_COLOUR).all(axis=2).sum() > 10_000


@pytest.mark.parametrize("colour", PEN_COLOURS)
@pytest.mark.parametrize("name", ["misread/plain.jpg", "ki67/0.jpg"])
def test_translucent_ink_excluded(name, colour):
    tissue = read_image(name)[:384, :512]
    pixels = np.hstack([tissue, np.full_like(tissue, np.percentile(tissue, 99))])
    stroke = Image.new("L", (1024, 384))
    ImageDraw.Draw(stroke).line([(300, 60), (700, 200), (950, 330)], 230, 60, "curve")
    opacity = np.asarray(stroke.filter(ImageFilter.GaussianBlur(3)))[..., None] / 255
    inked_pixels = (pixels * (1 - opacity) + np.multiply(PEN_COLOURS[colour], opacity)).astype(np.uint8)
    assert calibrate_image(inked_pixels, 0.5).tissue.area == pytest.approx((opacity[:, :512] < 0.1).sum(), rel=0.04)


@pytest.mark.parametrize("colour", [(50, 150, 100), (60, 80, 190)])
def test_transparent_ink_excluded_across_real_section(colour):
    """The stroke is traced from the background into the tissue."""
    with histozoo.open_slide(get_data_path("slides/cmu-1-small-region.svs")) as slide:
        pixels = slide.levels[0].read(0, 0, *slide.size)[::2, ::2]
    ink_layer = Image.new("RGB", pixels.shape[1::-1], "white")
    ImageDraw.Draw(ink_layer).arc((75, 450, 1050, 1350), 0, 300, colour, 65)
    tissue = calibrate_image(pixels, 1).tissue
    transmissions = np.asarray(ink_layer) / 255
    expected_area = tissue.contains_points(np.argwhere(transmissions[..., 0] == 1)[:, ::-1]).sum()
    assert calibrate_image((pixels * transmissions).astype(np.uint8), 1).tissue.area == pytest.approx(
        expected_area, rel=0.04
    )


@pytest.mark.parametrize("pattern", ["ki67/*.jpg", "endonuke/*.jpg", "puma/images/primary_roi_00*", "nissl/images/*"])
def test_dab_melanin_and_dark_tissue_not_excluded(pattern):
    paths = sorted(get_data_path(".").glob(pattern))
    assert {compute_calibration_record(read_image(path), 0.4).valid_fraction for path in paths} == {1}


def test_blood_pool_not_excluded_as_ink():
    image = Image.fromarray(read_image("misread/plain.jpg"))
    ImageDraw.Draw(image).ellipse((150, 100, 350, 250), (200, 50, 70))
    assert compute_calibration_record(np.asarray(image), 8).valid_fraction == 1


def test_eyepiece_rim_excluded(tmp_path):
    """The dark rim is not tissue, and does not indicate fluorescence."""
    summary = detect_file("misread/eyepiece.jpg", tmp_path, mpp=0.5)
    assert summary.calibration.modality == "brightfield"
    assert summary.area_mm2 == pytest.approx(0.056, rel=0.03)
    assert summary.cells == pytest.approx(120, rel=0.08)


@pytest.mark.parametrize("radius", [200, 310, 400])
@pytest.mark.parametrize("rim_level", [0, 25])
def test_rim_sizes_around_ihc(radius, rim_level):
    distances = np.hypot(*(np.indices((640, 640)) - 319.5))
    transmission = np.clip((radius - distances) / 8 + 0.5, 0, 1)[..., None]
    pixels = read_image("ki67/0.jpg") * transmission + rim_level * (1 - transmission)
    calibration = calibrate_image(pixels.astype(np.uint8), 0.25)
    assert calibration.to_record(with_stain=True, with_valid_area=True).stain == "H-DAB"
    assert calibration.tissue.area == pytest.approx((distances < radius).sum(), rel=0.05)


def test_boxed_scale_bar_excluded(tmp_path):
    summary = detect_file("misread/scale_bar.jpg", tmp_path, mpp=0.5)
    box = shapely.box(372, 319, 504, 378)
    assert not shapely.contains_xy(box, *histozoo.read_result(summary.folder)[1].places.T).any()
    assert summary.area_px == pytest.approx(512 * 384 - box.area, rel=0.01)


@pytest.mark.parametrize(
    ("name", "ink_colour", "box_colour"),
    [("ki67/9.jpg", "black", None), ("ki67/9.jpg", "white", "black"), ("dsb2018/images/00071198d0.jpg", "white", None)],
)
def test_scale_bar_and_label_affect_only_their_area(tmp_path, name, ink_colour, box_colour):
    original_image = Image.fromarray(read_image(name)[:256, :256]).resize((512, 512))
    labelled_image = original_image.copy()
    draw = ImageDraw.Draw(labelled_image)
    if box_colour:
        draw.rectangle((20, 440, 150, 500), box_colour)
    draw.rectangle((35, 485, 135, 490), ink_colour)
    draw.text((85, 478), "100 um", ink_colour, ImageFont.load_default(26), "ms")
    original_image.save(tmp_path / "plain.jpg", quality=90)
    labelled_image.save(tmp_path / "labelled.jpg", quality=90)
    expected, actual = (histozoo.detect(tmp_path / f"{stem}.jpg", diameter="32px") for stem in ("plain", "labelled"))
    assert not shapely.contains_xy(shapely.box(35, 455, 135, 490), *actual.centres.T).any()
    assert 0.93 < actual.calibration.valid_fraction < 0.99
    assert (actual.centres[:, 1] < 380).sum() == pytest.approx((expected.centres[:, 1] < 380).sum(), abs=1)


def test_fluorescence_on_grey_background(tmp_path):
    assert detect_file("misread/grey_ground.tif", tmp_path).cells == 5
    for path in sorted(get_data_path("dsb2018/images").iterdir())[::50]:
        assert compute_calibration_record((read_image(path) * 0.6 + 90).astype(np.uint8)).modality == "fluorescence"


@pytest.mark.parametrize("exposure", [1, 1 / 8, 1 / 16])
def test_dapi_tissue_modality_at_any_exposure(exposure):
    images = [read_image(path) * exposure for path in sorted(get_data_path("bitdepth/images").iterdir())[::7]]
    assert {compute_calibration_record(pixels.round().astype(np.uint8)).modality for pixels in images} == {
        "fluorescence"
    }
    assert {compute_calibration_record((pixels * (0, 0.2, 1)).astype(np.uint8)).modality for pixels in images[:3]} == {
        "fluorescence"
    }


def test_greyscale_brightfield_modality():
    for name in ("misread/plain.jpg", "ki67/2.jpg", "glas/testA_1.jpg", "endonuke/endonuke_00.jpg"):
        grey = np.asarray(Image.open(get_data_path(name)).convert("L"))
        assert (
            compute_calibration_record(grey).modality == compute_calibration_record(grey // 2).modality == "brightfield"
        )


def test_modality_option_overrides_estimate(tmp_path):
    calibration = detect_file("misread/grey_ground.tif", tmp_path, modality="brightfield").calibration
    assert (calibration.modality, calibration.modality_source) == ("brightfield", "option")


def test_nuclear_channel_estimated_and_printed(tmp_path):
    process = run_cli("detect", get_data_path("misread/nuclei_second.tif"), "-o", tmp_path)
    assert "11 cells. Cells were detected in channel 2." in process.stdout
    (row,) = read_table(tmp_path / "summary.csv")
    assert (row["nuclear_channel"], row["nuclear_channel_source"]) == ("2", "estimated")


def test_nuclear_channel_skips_transmitted_light(tmp_path):
    assert detect_file("misread/dic_first.nd2", tmp_path).calibration.nuclear_channel == "FITC BP"


@pytest.mark.parametrize("name", ["four_channels.ome.tif", "float32.ome.tif", "one_file_per_channel"])
def test_named_nuclear_channel_needs_no_option(tmp_path, name):
    summary = detect_file(f"misread/{name}", tmp_path)
    assert (summary.cells, summary.calibration.nuclear_channel, summary.mpp) == (30, "DAPI", 0.5)


def test_float_intensities_reported_unscaled(tmp_path):
    summary = detect_file("misread/float32.ome.tif", tmp_path)
    dapi = tifffile.imread(get_data_path("misread/float32.ome.tif"))[0]
    assert summary.intensities["mean_DAPI"].mean == pytest.approx(dapi[dapi > dapi.max() / 2].mean(), rel=0.2)


def test_detect_with_different_channels_per_image(tmp_path):
    paths = [get_data_path(f"misread/{name}") for name in ("four_channels.ome.tif", "dic_first.nd2", "metamorph.tif")]
    assert [summary.status for summary in histozoo.detect(paths, tmp_path)] == ["done"] * 3


def test_unknown_channel_error_lists_channels(tmp_path):
    with pytest.raises(HistozooError, match=r"has no channel NeuM\. Its channels are DAPI, NeuN"):
        detect_file("misread/four_channels.ome.tif", tmp_path, channels="DAPI,NeuM")


def test_diameter_estimated_with_known_pixel_size(tmp_path):
    summary = detect_file("misread/large_nuclei.tif", tmp_path)
    assert summary.cells == pytest.approx(6, abs=1)  # The sixth cell is mostly outside the image.
    assert summary.calibration.cell_diameter_um == pytest.approx(25, rel=0.2)
    expected = histozoo.detect(get_data_path("ki67/9.jpg"), mpp=0.25)
    actual = histozoo.detect(get_data_path("ki67/9.jpg"), mpp=0.7)
    assert expected.detector.diameter == "8um"
    assert len(actual.centres) == pytest.approx(len(expected.centres), rel=0.15)


def test_h_dab_stain_recognition(tmp_path):
    fields = [read_image(path) for path in get_data_path("ki67").glob("*.jpg")]
    crops = [crop for field in fields for half in np.split(field, 2) for crop in np.split(half, 2, axis=1)]
    assert [compute_calibration_record(crop).stain for crop in crops] == ["H-DAB"] * 52
    for pattern in ("monuseg/*.jpg", "nissl/images/*", "glas/testB_1*"):
        assert {compute_calibration_record(read_image(path)).stain for path in get_data_path(".").glob(pattern)} == {
            "other"
        }
    pale_fields = map(read_image, get_data_path("tnbc/images").iterdir())  # H&E, some of it with almost no eosin
    assert sum(compute_calibration_record(field).stain == "other" for field in pale_fields) >= 28
    assert detect_file("misread/sirius_red.png", tmp_path, mpp=1.0124).dab_positive_share is None


def test_optical_density_relative_to_white_point(tmp_path):
    white_point = np.array([230, 215, 180])
    pixels = np.ones((256, 256, 3))
    pixels[np.hypot(*(np.indices((256, 256)) - 128)) < 16] = 0.55, 0.4, 0.3
    histozoo.detect((pixels * white_point).astype(np.uint8), tmp_path, mpp=0.25, diameter="4um")
    (row,) = read_table(tmp_path / "image/cells.csv")
    assert float(row["dab_od"]) == pytest.approx(6 * rgb2hed(pixels)[128, 128, 2], rel=0.12)


def test_calibration_options_override_and_invalidate_results(tmp_path):
    vectors = (0.7, 0.65, 0.3, 0.3, 0.55, 0.78)
    summary = detect_file("misread/sirius_red.png", tmp_path, mpp=1, white_point=(250, 240, 230), stain_vectors=vectors)
    (row,) = read_table(tmp_path / "out/summary.csv")
    assert (row["white_point"], row["white_point_source"], row["stain_source"]) == ("250, 240, 230", "option", "option")
    assert summary.dab_positive_share is not None
    with pytest.raises(HistozooError, match="other settings"):
        detect_file("misread/sirius_red.png", tmp_path, mpp=1, white_point=(250, 240, 230))
    calibration = detect_file("misread/metamorph.tif", tmp_path, intensity_range=(50, 3000)).calibration
    assert (calibration.intensity_range, calibration.intensity_range_source) == ((50, 3000), "option")


@pytest.mark.parametrize(
    "options",
    [
        {"modality": "darkfield"},
        {"white_point": (240, 240)},
        {"white_point": (240, 240, 300)},
        {"intensity_range": (900, 100)},
        {"stain_vectors": (1, 1, 1, 2, 2, 2)},
    ],
)
def test_invalid_calibration_options_rejected(options):
    with pytest.raises(UsageError, match="--" + next(iter(options)).replace("_", "-")):
        histozoo.detect("a.tif", **options)


def test_detect_with_mask(tmp_path):
    image = get_data_path("misread/pen_marks.jpg")
    mask = tmp_path / "mask.geojson"
    histozoo.write_annotations(mask, [Drawn(shapely.Point(250, 190).buffer(150), "tissue")])
    (summary,) = histozoo.detect(image, tmp_path / "masked", mpp=0.5, mask=mask)
    centres = histozoo.detect(image, mpp=0.5, mask=mask).centres
    assert summary.area_px == pytest.approx(np.pi * 150**2, rel=0.005)
    assert summary.cells == len(centres) > 20
    assert np.hypot(*(centres - (250, 190)).T).max() < 151
    assert run_cli("detect", image, "-o", tmp_path / "whole", "--mpp", 0.5, "--mask", "none").returncode == 0
    assert read_table(tmp_path / "whole/summary.csv")[0]["area_px"] == str(1024 * 384)


def test_compare_reports_calibration_differences(tmp_path):
    """A slide that is not H-DAB is excluded from the DAB statistics, which the other slides still give."""
    directory = tmp_path / "images"
    directory.mkdir()
    for index in range(6):
        pixels = read_image(f"ki67/{4 + index}.jpg")[:320, :320]
        Image.fromarray((pixels * (1, 1, 0.8 if index > 2 else 1)).astype(np.uint8)).save(directory / f"s{index}.png")
    Image.fromarray(read_image("misread/plain.jpg")).save(directory / "s6.png")
    rows = [
        f"s{index},R{min(index, 5)},{'drug' if index > 2 else 'sham'},{0.75 if index > 2 else 0.25}"
        for index in range(7)
    ]
    sample_sheet = tmp_path / "sheet.csv"
    sample_sheet.write_text("\n".join(["slide,animal,group,mpp", *rows]))
    summaries = histozoo.detect(directory, tmp_path / "out", samples=sample_sheet)
    comparison = histozoo.compare(tmp_path / "out", tmp_path / "compared", samples=sample_sheet, by="group")
    report = comparison.report.read_text()
    for text in ("median cell diameter", "ratio of blue to red", "excluded from DAB measures: s6"):
        assert text in report
    assert "dab_positive_share" in comparison.figures
    animal = read_table(tmp_path / "out/animals.csv")[-1]
    assert (float(animal["dab_positive_share"]), animal["slides_with_dab"]) == (summaries[5].dab_positive_share, "1")
    assert "untrained" in animal["dab_method"]
