"""Dataset layouts: which directories are classes, and which files are images."""

import histozoo
import numpy as np
import pytest
import shapely
from helpers.data import read_dataset
from helpers.files import read_table
from helpers.patches import load_ihc_image
from helpers.vendor_writers import OFFSET, write_mrxs
from histozoo import DataOptions, Drawn, HistozooError, UsageError
from histozoo.annotations.writing import write_annotations
from histozoo.slides.discovery import find_images
from PIL import Image

FAST_TRAINING_OPTIONS = {"method": "haralick+lda", "settings": {"shrinkage": 1}}
LEFT_HALF = shapely.box(0, 0, 32, 64)
RIGHT_HALF = shapely.box(32, 0, 64, 64)
ORANGE = (213, 94, 0)
BLUE = (0, 114, 178)


def save_images(directory, *names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(load_ihc_image()[:64, 37 * index :][:, :64]).save(directory / name)


def read_samples(data):
    return read_dataset(data, DataOptions()).samples


@pytest.mark.parametrize("splits", [("train", "test"), ("Training", "val"), ("train", "testA"), ("train", "holdout")])
@pytest.mark.parametrize("layout", ["{part}/{label}/1.png", "{label}/{part}/1.png", "{part}/{label}.png"])
def test_split_directories_rejected(tmp_path, layout, splits):
    """The directories of a train/test split are neither classes nor patients."""
    save_images(tmp_path, *(layout.format(part=split, label=label) for split in splits for label in "ab"))
    with pytest.raises(HistozooError, match=f"already split into the directories {' and '.join(sorted(splits))}"):
        read_samples(tmp_path)


def test_single_test_directory_is_class(tmp_path):
    save_images(tmp_path, "control/1.png", "test/2.png")
    assert [sample.label for sample in read_samples(tmp_path)] == ["control", "test"]


@pytest.mark.parametrize("mask", ["masks/a.png", "masks/other.png"])
def test_image_and_mask_directories_are_not_classes(tmp_path, mask):
    save_images(tmp_path, "images/a.png", mask)
    with pytest.raises(HistozooError, match="'images' is not a class"):
        read_samples(tmp_path)


def test_masks_in_class_directories_excluded(tmp_path):
    images = ["x/images/a.png", "y/images/b.tif"]
    save_images(tmp_path, *images, "x/masks/a.png", "y/images/b_mask.png", "y/images/b_outlines.png")
    assert [sample.path for sample in read_samples(tmp_path)] == [tmp_path / name for name in images]
    save_images(tmp_path, "x/masks/other.png")
    with pytest.raises(HistozooError, match="'masks' is not a class"):
        read_samples(tmp_path)


def test_discovery_skips_masks_outlines_and_plots(tmp_path):
    save_images(tmp_path, "a.tif", "a_mask.png", "a_outlines.png", "a_cp_masks.png", "out/treatments.png", "b_mask.png")
    (tmp_path / "out/animals.csv").touch()
    # b_mask.png counts as an image, because there is no image named b.
    assert [path.name for path in find_images([tmp_path])] == ["a.tif", "b_mask.png"]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n"])
def test_empty_xml_sidecar_skipped(tmp_path, content):
    save_images(tmp_path, "a.png", "b.png")
    write_annotations(tmp_path / "a.geojson", [Drawn(LEFT_HALF, "x"), Drawn(RIGHT_HALF, "y")])
    for name in ("a.xml", "b.xml"):
        (tmp_path / name).write_bytes(content)
    assert [(sample.path.name, sample.labels) for sample in read_samples(tmp_path)] == [("a.png", {"x", "y"})]


@pytest.mark.parametrize("layout", ["folders", "table", "regions", "cells"])
def test_class_name_spellings_merged(tmp_path, layout):
    names = ["Tumor", "tumor ", "N\u00e9crose", "Ne\u0301crose"]
    data = tmp_path
    images = [f"{name}/{index}.png" if layout == "folders" else f"{index}.png" for index, name in enumerate(names)]
    save_images(tmp_path, *images)
    if layout == "table":
        rows = map(",".join, [("image", "label"), *zip(images, names, strict=True)])
        data = tmp_path / "labels.csv"
        data.write_text("\n".join(rows), "utf-8")
    elif layout != "folders":
        for index, name in enumerate(names):
            write_annotations(tmp_path / f"{index}.geojson", [Drawn(LEFT_HALF, name)])
    dataset = read_dataset(data, DataOptions(cells=layout == "cells"))
    samples = sorted(dataset.samples, key=lambda sample: sample.path.name)
    assert [sample.labels for sample in samples] == [{"Tumor"}] * 2 + [{"N\u00e9crose"}] * 2


def test_no_crop_column_offsets_annotations(tmp_path):
    """Annotations drawn on the uncropped slide are translated to the scanned area."""
    slide = write_mrxs(tmp_path, load_ihc_image(), 0.5)
    regions = {"x": LEFT_HALF, "y": RIGHT_HALF}
    annotations = [Drawn(shapely.transform(shape, lambda xy: xy + OFFSET), name) for name, shape in regions.items()]
    write_annotations(tmp_path / "marks.geojson", annotations)

    def read_region_origin(value):
        (tmp_path / "slides.csv").write_text(f"image,annotations,no_crop\n{slide.name},marks.geojson,{value}\n")
        return read_samples(tmp_path / "slides.csv")[0].regions["x"].bounds[:2]

    assert [read_region_origin(value) for value in ("true", "TRUE", "1", "yes")] == [(0, 0)] * 4
    assert [read_region_origin(value) for value in ("false", "0", "")] == [OFFSET] * 3
    with pytest.raises(HistozooError, match=r"line 2: .*'WAHR'"):
        read_region_origin("WAHR")


@pytest.mark.parametrize("name", ["x.json", "x.xlsx"])
def test_features_rejects_unsupported_output_format(tmp_path, name):
    save_images(tmp_path, "data/a.png")
    with pytest.raises(UsageError, match=r"\.csv"):
        histozoo.features(tmp_path / "data", tmp_path / name, extractor="haralick")
    assert not (tmp_path / name).exists()


def test_features_includes_every_tile(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 160, (368, 368, 3), np.uint8)).save(tmp_path / "slide.png")
    histozoo.features(tmp_path, tmp_path / "x.csv", extractor="haralick", patch_size=8)
    assert len({(row["x"], row["y"]) for row in read_table(tmp_path / "x.csv")}) == 46 * 46


def test_class_colours_from_annotations(tmp_path):
    colours = {"stroma": (1, 200, 2), "tumor": (200, 3, 4)}
    save_images(tmp_path, "own/a.png", "own/b.png", "new/c.png")
    for name in ("own/a", "own/b"):
        annotations = [
            Drawn(shape, label, colour=colours[label])
            for shape, label in zip((LEFT_HALF, RIGHT_HALF), colours, strict=True)
        ]
        write_annotations(tmp_path / f"{name}.geojson", annotations)
    model = tmp_path / "m.onnx"
    histozoo.train(tmp_path / "own", model, patch_size=16, folds=0, **FAST_TRAINING_OPTIONS)
    (summary,) = histozoo.infer(model, tmp_path / "new/c.png", tmp_path / "results", mask="none")
    assert summary.class_colours == colours
    # The evaluation report uses the model's colours, regardless of those of the new annotations.
    write_annotations(tmp_path / "new/c.geojson", [Drawn(LEFT_HALF, "Stroma"), Drawn(RIGHT_HALF, "Tumor")])
    histozoo.evaluate(tmp_path / "new", tmp_path / "report", model=model)
    report = (tmp_path / "report/report.html").read_text()
    assert all(f"#{bytes(colour).hex()}" in report for colour in colours.values())


@pytest.mark.parametrize("names", [("negative", "positive"), ("Ki-67 neg", "Ki-67 pos"), ("Ki67-", "Ki67+")])
def test_default_positive_and_negative_colours(tmp_path, names):
    save_images(tmp_path, *(f"{name}/{index}.png" for name in names for index in range(3)))
    card = histozoo.train(tmp_path, tmp_path / "m.onnx", **FAST_TRAINING_OPTIONS)
    assert dict(zip(card.class_names, card.colours, strict=True)) == dict(zip(names, (BLUE, ORANGE), strict=True))
