"""Every list of image formats agrees with the format registry."""

import re
import shutil

import histozoo
import numpy as np
import tifffile
import yaml
from helpers.data import ROOT
from histozoo.slides.discovery import find_images
from histozoo.slides.formats.registry import FORMATS, SAMPLES_ARCHIVE, UNSUPPORTED_EXTENSIONS, detect_format


def test_manual_lists_every_format():
    rows = [line for line in (ROOT / "docs/slides.md").read_text().splitlines() if re.match(r"\| .* \| `\.", line)]
    actual = {row.split("|")[1].strip(): tuple(re.findall(r"`(\.\w+)`", row.split("|")[2])) for row in rows}
    assert actual == {image_format.name: image_format.extensions for image_format in FORMATS}


def test_napari_manifest_lists_slide_formats():
    """Photos and plain TIFFs are excluded, because napari reads them itself."""
    manifest = yaml.safe_load((ROOT / "plugins/napari/src/napari_histozoo/napari.yaml").read_text())
    readable_formats = [
        image_format
        for image_format in FORMATS
        if image_format.name != "Photos" and image_format.extensions != UNSUPPORTED_EXTENSIONS
    ]
    patterns = manifest["contributions"]["readers"][0]["filename_patterns"]
    assert {pattern.replace(".ome.", ".") for pattern in patterns} == {
        f"*{extension}" for image_format in readable_formats for extension in image_format.extensions
    }


def test_directory_search_finds_every_extension(tmp_path):
    for index, extension in enumerate([*histozoo.IMAGE_EXTENSIONS, ".txt"]):
        (tmp_path / f"{index}{extension.upper()}").touch()
    assert {path.suffix.lower() for path in find_images([tmp_path])} == set(histozoo.IMAGE_EXTENSIONS)


def test_doctor_samples_match_their_formats(tmp_path):
    shutil.unpack_archive(SAMPLES_ARCHIVE, tmp_path)
    samples = {file: image_format for image_format in FORMATS for file in image_format.samples.values()}
    assert {file: detect_format(tmp_path / file) for file in samples} == samples


def test_micron_annotations_on_stack_without_plane(tmp_path):
    metadata = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    image = tmp_path / "a.ome.tif"
    tifffile.imwrite(image, np.zeros((5, 64, 64), np.uint8), metadata=metadata)
    table = tmp_path / "a.tsv"
    table.write_text("Classification\tCentroid X \u00b5m\tCentroid Y \u00b5m\nglia\t10\t4\n", "utf-8")
    annotations = histozoo.stream_annotations(table, image)
    assert [annotation.geometry.centroid.coords[0] for annotation in annotations] == [(20, 8)]
