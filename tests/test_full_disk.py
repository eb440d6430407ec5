"""A full disk gives a clear error, and leaves a command's existing output files unchanged."""

import errno
from pathlib import Path

import histozoo
import pytest
from helpers.commands import run_cli
from helpers.data import KATHER_MPP
from helpers.files import limit_file_size
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from PIL import Image


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("run_command", "last_file_name"),
    [
        (lambda model, tiles, output: histozoo.export(model, output, to="qupath", overwrite=True), "self_test.png"),
        (
            lambda model, tiles, output: histozoo.predict(
                model, tiles, output / "table.csv", mpp=KATHER_MPP, samples=tiles / "sheet.csv"
            ),
            "table.patients.csv",
        ),
        (lambda model, tiles, output: histozoo.evaluate(tiles, output, model=model, mpp=KATHER_MPP), "report.html"),
    ],
    ids=["export", "predict", "evaluate"],
)
def test_full_disk_preserves_existing_outputs(tmp_path, monkeypatch, run_command, last_file_name):
    tiles = tmp_path / "tiles"
    output_directory = tmp_path / "output"
    for index, name in enumerate(("red", "blue")):
        (tiles / name).mkdir(parents=True)
        Image.fromarray(load_ihc_image()[index * 64 :][:64, :64]).save(tiles / name / f"{name}.png")
    (tiles / "sheet.csv").write_text("image,patient\nred.png,1\nblue.png,2\n")
    model = write_mean_colour_model(tmp_path)
    run_command(model, tiles, output_directory)
    for path in output_directory.glob("*.*"):
        path.write_bytes(path.read_bytes() + b"\n")  # so that a replaced file differs
    expected = read_files(output_directory)
    expected.pop(output_directory / "folds.csv", None)  # `evaluate` writes this file before the others
    original_with_name = Path.with_name

    def redirect_temporary_file(path, name):
        temporary_path = original_with_name(path, name)
        if path == output_directory / last_file_name and name.startswith(".partial"):
            temporary_path.symlink_to("/dev/full")
        return temporary_path

    monkeypatch.setattr(Path, "with_name", redirect_temporary_file)
    with pytest.raises(histozoo.HistozooError, match=f"{last_file_name}: its disk is full") as error_info:
        run_command(model, tiles, output_directory)
    actual = read_files(output_directory)
    actual.pop(output_directory / "folds.csv", None)
    assert (actual, error_info.value.errno) == (expected, errno.ENOSPC)


def test_cli_reports_full_disk_for_temporary_files(tiles, tmp_path):
    arguments = ["train", tiles, "--method", "haralick+lda", "-o", tmp_path / "model.onnx"]
    with limit_file_size(10_000):
        process = run_cli(*arguments)
    assert process.returncode == 1
    assert "its disk is full" in process.stderr
    assert "Traceback" not in process.stderr
