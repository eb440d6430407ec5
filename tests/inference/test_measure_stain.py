"""`measure-stain`, against scikit-image's colour deconvolution and synthetic sections of known area."""

import csv

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from click.testing import CliRunner
from helpers.slides import save_slide
from histozoo.cli.commands import cli
from scipy import ndimage
from skimage import color, data

WHITE_LAMP = (243, 243, 243)
WARM_LAMP = (240, 212, 165)
# The optical densities of negative tissue and of positive tissue. Only those of DAB are from the presets' vectors.
DENSITIES = {
    "dab": (0.3 * color.rgb_from_hdx[0], 0.15 * color.rgb_from_hdx[0] + 0.5 * color.rgb_from_hdx[1]),
    "sirius-red": ((0.05, 0.1, 0.3), (0.1, 0.5, 0.42)),
    "trichrome": ((0.1, 0.5, 0.35), (0.45, 0.3, 0.08)),
    "pas": ((0.17, 0.2, 0.08), (0.15, 0.65, 0.15)),
    "fat": ((0.08, 0.3, 0.14), (0, 0, 0)),
}
SIZE = 1000


def draw_section(stain, lamp=WHITE_LAMP, fraction=0.3):
    """Return a round section at 0.5 um/px with irregular positive areas, and the masks of the tissue and of those."""
    rng = np.random.default_rng(0)
    y, x = np.ogrid[:SIZE, :SIZE]
    radii = np.hypot(y - 503, x - 497)
    field = ndimage.zoom(rng.normal(size=(SIZE // 50, SIZE // 50)), 50, order=2)
    is_positive = (field > np.quantile(field, 1 - fraction)) & (radii < 400)
    is_positive |= np.hypot(y - 450, x - 550) < 100 * (fraction > 0)  # wider than the gaps that a tissue mask closes
    is_tissue = radii < 440
    densities = np.array([(0, 0, 0), *DENSITIES[stain]], np.float32)[is_tissue.astype(int) + is_positive]
    pixels = np.float32(lamp) * 10**-densities + 1.5 * rng.standard_normal((SIZE, SIZE, 3), np.float32)
    return pixels.round().clip(0, 255).astype(np.uint8), is_tissue, is_positive


@pytest.mark.parametrize("lamp", [WHITE_LAMP, WARM_LAMP], ids=["white", "warm"])
@pytest.mark.parametrize("stain", DENSITIES)
def test_fraction_of_synthetic_section(tmp_path, stain, lamp):
    pixels, is_tissue, is_positive = draw_section(stain, lamp)
    (summary,) = histozoo.measure_stain(pixels, tmp_path, stain=stain, mpp=0.5)
    assert summary.classes["positive"].share == pytest.approx(is_positive.sum() / is_tissue.sum(), abs=0.01)
    assert summary.area_px == pytest.approx(is_tissue.sum(), rel=0.005)
    assert not summary.warnings
    if stain == "dab":
        assert summary.stain_measurement.positive_mean == pytest.approx(0.5, abs=0.02)


def test_background_is_not_fat(tmp_path):
    pixels = draw_section("fat", fraction=0)[0]
    pixels[480:520, :500] = WHITE_LAMP  # a tear, which is open to the background
    (summary,) = histozoo.measure_stain(pixels, tmp_path, stain="fat", mpp=0.5)
    assert summary.classes["positive"].share < 0.002


@pytest.mark.parametrize(
    ("stain", "matrix", "index"),
    [("dab", color.hdx_from_rgb, 1), ("trichrome", color.bpx_from_rgb, 0), ("pas", color.hpx_from_rgb, 1)],
)
def test_deconvolution_matches_scikit_image(tmp_path, stain, matrix, index):
    pixels = data.immunohistochemistry()[:200, :300].clip(1)
    expected = 6 * color.separate_stains(pixels, matrix)[..., index]  # scikit-image's unit is an optical density of 6
    options = {"stain": stain, "threshold": 0.25, "white_point": (255, 255, 255), "mask": "none"}
    (summary,) = histozoo.measure_stain(pixels, tmp_path, **options)
    labels = histozoo.read_result(summary.folder)[1].label_image.levels[0][:]
    is_distinct = abs(expected - 0.25) > 0.015  # the presets' vectors are rounded
    np.testing.assert_array_equal((labels == 1)[is_distinct], (expected > 0.25)[is_distinct])
    assert summary.stain_measurement.mean == pytest.approx(expected.mean(), abs=0.003)


def test_given_and_estimated_vectors(tmp_path):
    vectors = np.array([(0.75, 0.6, 0.28), (0.36, 0.6, 0.714)])
    rng = np.random.default_rng(0)
    amounts = rng.choice([0, 0.1, 0.6], (30, 30, 2)).repeat(10, axis=0).repeat(10, axis=1)
    slide = save_slide(tmp_path / "a.tif", np.uint8(np.round(242 * 10 ** -(amounts @ vectors))), 1, "zlib")
    for name, options in {
        "option": {"stain_vectors": vectors.ravel()},
        "estimated": {"estimate_vectors": slide},
    }.items():
        (summary,) = histozoo.measure_stain(slide, tmp_path / name, stain="dab", mask="none", **options)
        assert summary.calibration.stain_vectors_source == name
        np.testing.assert_allclose(summary.calibration.stain_vectors, vectors.ravel(), atol=0.015)
        assert summary.stain_measurement.mean == pytest.approx(amounts[..., 1].mean(), abs=0.005)
    amounts[..., 1] = 0
    control = save_slide(tmp_path / "control.tif", np.uint8(242 * 10 ** -(amounts @ vectors)), 1, "zlib")
    with pytest.raises(histozoo.HistozooError, match="does not show both dab and its counterstain"):
        histozoo.measure_stain(slide, tmp_path / "failed", stain="dab", estimate_vectors=control)


@pytest.mark.parametrize("mpp", [1, 0.5, 0.4])
def test_fluorescence_uses_stored_values(tmp_path, mpp):
    values = np.random.default_rng(0).integers(100, 200, (2, 320, 400)).astype(np.uint16)
    values[0, 200:, 200:] += 3000
    values[1, :160, :100] += 20_000
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFAP"]}, "PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
    image = tmp_path / "section.ome.tif"
    tifffile.imwrite(image, values, metadata=metadata)
    roi = [histozoo.Drawn(shapely.box(0, 0, 200, 160), None, name="corner")]
    (row,) = histozoo.measure_stain(image, tmp_path / "all", stain="gfap", threshold=10_000).to_frame().itertuples()
    assert row.share_positive == pytest.approx(0.125, abs=0.001)
    assert row.mean_intensity == pytest.approx(values[1].mean(), rel=0.002)
    assert row.mean_intensity_positive == pytest.approx(20_150, rel=0.002)
    (summary,) = histozoo.measure_stain(image, tmp_path / "roi", stain="2", threshold=10_000, roi=roi)
    assert summary.regions["corner"].classes["positive"].share == pytest.approx(0.5, abs=0.002)
    with pytest.raises(histozoo.UsageError, match=r"no default threshold.*channel GFAP"):
        histozoo.measure_stain(image, tmp_path / "failed", stain="GFAP")


@pytest.mark.slow
def test_study_in_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    widths = {"a1": 10, "a2": 14, "b1": 50, "b2": 58}
    for name, width in widths.items():
        densities = np.zeros((120, 120, 3))
        densities[10:110, 10:110] = DENSITIES["dab"][0]
        densities[10:110, 10 : 10 + width] = DENSITIES["dab"][1]
        save_slide(tmp_path / f"images/{name}.tif", np.uint8(242 * 10**-densities), 2, "zlib")
    (tmp_path / "sheet.csv").write_text(
        "slide,animal,group\n" + "".join(f"{name},{name},{name[0]}\n" for name in widths)
    )
    run = CliRunner().invoke
    result = run(cli, "measure-stain images --stain DAB --samples sheet.csv -o results")
    assert "50.0% positive for dab (optical density above 0.2)" in result.output
    with (tmp_path / "results/summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["share_positive"]) for row in rows] == pytest.approx([0.1, 0.14, 0.5, 0.58])
    assert {row["threshold"] for row in rows} == {"0.2"}

    # The saved model gives the same result, for an image on its own.
    (summary,) = histozoo.infer(tmp_path / "results" / rows[0]["model"], "images/b2.tif", "single")
    assert summary.stain_measurement.mean == float(rows[3]["mean_od"])
    with pytest.raises(histozoo.HistozooError, match="another stain, threshold"):
        histozoo.measure_stain("images/a1.tif", "results", stain="dab", threshold=0.3)

    comparison = histozoo.compare("results", "comparison", samples="sheet.csv", by="group")
    assert len(comparison.sentences) == 2
    assert "mean optical density" in comparison.sentences[1]
    assert "optical density above 0.2 counted as positive for dab" in comparison.report.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stain": "dabb"}, "takes one of dab, sirius-red"),
        ({"stain": "dab", "threshold": 120}, "is an optical density"),
        ({"stain": "fat", "stain_vectors": [1, 0, 0, 0, 1, 0]}, "has no stain vectors"),
        ({"stain": "pas", "stain_vectors": [1, 0, 0]}, "takes R,G,B"),
        ({"stain": "GFAP", "channels": "DAPI", "threshold": 5}, "One fluorescence channel"),
    ],
)
def test_invalid_options(tmp_path, options, message):
    with pytest.raises(histozoo.UsageError, match=message):
        histozoo.measure_stain(data.immunohistochemistry()[:64, :64], tmp_path / "results", **options)
    assert not (tmp_path / "results").exists()
