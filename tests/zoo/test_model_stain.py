"""The warning that a model was made for another stain."""

import histozoo
import pytest
from helpers.data import get_data_path
from helpers.models import write_mean_colour_model
from histozoo.model.terms import format_stain_warning
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.read_options import ReadOptions
from skimage.data import immunohistochemistry


@pytest.mark.parametrize(
    ("stain", "expected_hues"),
    [
        ("H&E", ["brown"]),
        ("haematoxylin and eosin, PAS", ["brown"]),
        ("Ki67", ["pink"]),
        ("CD3 (DAB)", ["pink"]),
        ("Ki-67 (AEC)", []),
        ("H&E, DAB", []),
        ("H&E or CD3", []),
        ("HER2", []),
        ("", []),
    ],
)
def test_warning_needs_contradictory_hue(stain, expected_hues):
    assert [hue for hue in ("brown", "pink", None) if format_stain_warning(stain, hue)] == expected_hues


@pytest.mark.parametrize(
    ("pattern", "allowed_hues"),
    [
        ("tnbc/images/0[12]_*", {"pink", None}),  # pale eosin
        ("kather2016/0[78]*/10[01]*", {"pink", None}),  # fat and background
        ("puma/images/*_00?.jpg", {"pink"}),
        ("ki67/?.jpg", {"brown"}),
    ],
)
def test_hue_of_real_images(pattern, allowed_hues):
    hues = set()
    for path in sorted(get_data_path(".").glob(pattern))[:6]:
        with open_calibrated_slide(path, None, ReadOptions()) as slide:
            hues.add(slide.calibration.estimate_hue())
    assert set() < hues <= allowed_hues


@pytest.mark.parametrize(("stain", "has_warning"), [("H&E", True), ("H-DAB", False), ("", False)])
def test_infer_and_predict_warn_about_another_stain(stain, has_warning, tmp_path, caplog):
    model_path = write_mean_colour_model(tmp_path)
    histozoo.describe(model_path, stain=stain)
    (summary,) = histozoo.infer(model_path, immunohistochemistry(), tmp_path / "results", native=True)
    (stored_summary, *_) = histozoo.read_result(summary.folder)
    histozoo.predict(model_path, immunohistochemistry(), native=True)
    for warnings in (stored_summary.warnings, caplog.messages):
        assert ("made for another stain, H&E" in " ".join(warnings)) == has_warning
