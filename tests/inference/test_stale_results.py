"""No table reports a result as done after its slide has changed."""

from pathlib import Path

import histozoo
import numpy as np
import pytest
from helpers.files import read_table, swap_files
from helpers.models import COLOURS, write_mean_colour_model
from helpers.slides import save_slide

SLIDES = [Path(f"{name}.tif") for name in COLOURS]
OPTIONS = {"mask": "none", "samples": "sheet.csv"}
STATUSES_AFTER_SWAP = {"red": ("failed", ""), "green": ("done", "green"), "blue": ("failed", "")}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in SLIDES:
        save_slide(path, np.full((128, 128, 3), COLOURS[path.stem], np.uint8), 0.5)
    Path("sheet.csv").write_text("slide,patient,group\nred,1,a\ngreen,2,a\nblue,3,b\n")
    model = write_mean_colour_model(tmp_path)
    histozoo.infer(model, SLIDES, "results", **OPTIONS)
    return model


def read_statuses():
    """Return each slide's status and the concatenated names of its classes with a non-zero area."""
    return {
        row["name"]: (row["status"], "".join(name for name in COLOURS if float(row[f"share_{name}"] or 0)))
        for row in read_table(Path("results/summary.csv"))
    }


def test_swapped_slides_fail_until_restored_or_overwritten(model):
    expected = read_statuses()
    swap_files(Path("red.tif"), Path("blue.tif"))
    histozoo.infer(model, SLIDES, "results", **OPTIONS)
    assert read_statuses() == STATUSES_AFTER_SWAP
    assert [row["class"] for row in read_table(Path("results/patients.csv"))] == ["", "green", ""]
    with pytest.raises(histozoo.HistozooError, match=r"red: it has no result .* has changed"):
        histozoo.compare("results", "comparison", samples="sheet.csv", by="group")
    histozoo.infer(model, "green.tif", "results", mask="none")
    assert read_statuses() == STATUSES_AFTER_SWAP

    swap_files(Path("red.tif"), Path("blue.tif"))
    histozoo.infer(model, SLIDES, "results", **OPTIONS)
    assert read_statuses() == expected
    swap_files(Path("red.tif"), Path("blue.tif"))
    histozoo.infer(model, SLIDES, "results", overwrite=True, **OPTIONS)
    assert read_statuses() == {"red": ("done", "blue"), "green": ("done", "green"), "blue": ("done", "red")}


@pytest.mark.parametrize("is_damaged", [False, True])
def test_changed_slide_reported_as_failed(model, is_damaged):
    Path("red.tif").write_bytes(b"damaged" if is_damaged else Path("blue.tif").read_bytes())
    with pytest.raises(histozoo.HistozooError):
        histozoo.infer(model, "red.tif", "results", mask="none", overwrite=is_damaged)
    assert read_statuses()["red"] == ("failed", "")
    assert not Path("results/patients.csv").exists()


def test_interrupted_overwrite_hides_stale_results(model):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    swap_files(Path("red.tif"), Path("blue.tif"))
    with pytest.raises(KeyboardInterrupt):
        histozoo.infer(model, SLIDES, "results", overwrite=True, monitor=histozoo.Monitor(on_findings=raise_interrupt))
    assert read_statuses() == STATUSES_AFTER_SWAP
