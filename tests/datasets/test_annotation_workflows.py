"""Training and inference with annotations from Fiji, tables and masks, and ROI sets written for Fiji."""

import histozoo
import numpy as np
import pytest
import roifile
import shapely
import tifffile
from helpers.data import read_dataset
from helpers.files import read_table
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from histozoo import DataOptions, Drawn, HistozooError
from histozoo.tasks.selection import choose_task
from PIL import Image

CENTRES = [(x, y) for y in (20, 50, 80) for x in (20, 50, 80)]
CELLS = [shapely.Point(centre).buffer(7) for centre in CENTRES]
WATERSHED_OPTIONS = {"detector": "watershed", "diameter": "14px"}
LEFT_HALF = shapely.box(0, 0, 64, 128)


def make_label_image():
    x, y = np.meshgrid(np.arange(128) + 0.5, np.arange(128) + 0.5)
    return sum(number * shapely.contains_xy(cell, x, y) for number, cell in enumerate(CELLS, start=1)).astype(np.uint8)


def save_field(path, overlay=()):
    path.parent.mkdir(exist_ok=True, parents=True)
    pixels = np.where(make_label_image()[..., None], (70, 50, 130), (225, 190, 210)).astype(np.uint8)
    rois = [roifile.ImagejRoi.frompoints(shape.exterior.coords, name="1").tobytes() for shape in overlay]
    metadata = {"unit": "um"} | ({"Overlays": rois} if rois else {})
    tifffile.imwrite(path, pixels, imagej=True, resolution=(2, 2), metadata=metadata)
    return path


def save_image(path, values):
    path.parent.mkdir(exist_ok=True, parents=True)
    Image.fromarray(values).save(path)


def format_fiji_results(counters):
    rows = (f"1,9,{x / 2},{y / 2},{counter}\n" for (x, y), counter in zip(CENTRES, counters, strict=False))
    return " ,Mean,X,Y,Counter\n" + "".join(rows)


def read_labels_by_image(directory, **options):
    samples = read_dataset(directory, DataOptions(cells=True, **options)).samples
    return {sample.path.stem: sorted(annotation.label for annotation in sample.cell_annotations) for sample in samples}


def test_annotations_matched_to_images(tmp_path):
    """Sample sheets and histozoo's own outputs are not read as annotations."""
    for name in ("a", "b", "c", "alone/e"):
        save_field(tmp_path / f"{name}.tif")
    save_field(tmp_path / "d.tif", CELLS[:4])
    histozoo.write_annotations(tmp_path / "a_RoiSet.zip", [Drawn(cell, None) for cell in CELLS[:2]])
    histozoo.write_annotations(tmp_path / "alone/RoiSet.zip", [Drawn(CELLS[0], None)])
    (tmp_path / "export.tsv").write_text("Image\tCentroid X px\tCentroid Y px\nb.tif\t5\t5\nc.tif\t5\t5\nc.tif\t9\t9\n")
    (tmp_path / "a.csv").write_text("slide,animal,x,y\na,1,5,5\n")
    (tmp_path / "b_cells.csv").write_text("x,y,width,height,class\n5,5,9,9,cell\n")
    histozoo.detect(tmp_path / "c.tif", tmp_path / "c.zip", **WATERSHED_OPTIONS)
    actual = {name: len(labels) for name, labels in read_labels_by_image(tmp_path).items()}
    assert actual == {"a": 2, "b": 1, "c": 2, "d": 4, "e": 1}


def test_points_without_counter_default_to_counter_0(tmp_path):
    save_field(tmp_path / "a.tif")
    save_field(tmp_path / "b.tif")
    (tmp_path / "a.csv").write_text(format_fiji_results([0, 1]))
    (tmp_path / "Results of b.csv").write_text(" ,X,Y\n1,10,10\n")
    assert read_labels_by_image(tmp_path) == {"a": ["Counter 0", "Counter 1"], "b": ["Counter 0"]}


def test_class_directories_override_overlays(tmp_path):
    save_field(tmp_path / "x/a.tif", CELLS)
    save_field(tmp_path / "y/b.tif")
    assert [sample.label for sample in read_dataset(tmp_path, DataOptions()).samples] == ["x", "y"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [("images/a.tif", "labels/a.tif"), ("a.tif", "a_cp_masks.png"), ("rat1/images/a.tif", "rat1/masks/a_mask.png")],
)
def test_instance_and_semantic_masks(tmp_path, image, mask):
    save_field(tmp_path / image)
    save_image(tmp_path / mask, make_label_image())
    assert read_labels_by_image(tmp_path) == {"a": ["cell"] * 9}
    save_image(tmp_path / mask, np.uint8((make_label_image() > 0) * (1 + make_label_image() % 2)))
    assert read_labels_by_image(tmp_path) == {"a": ["Class 1"] * 4 + ["Class 2"] * 5}
    save_image(tmp_path / mask, make_label_image()[:60])
    with pytest.raises(HistozooError, match="not the shape of"):
        read_labels_by_image(tmp_path)


@pytest.mark.parametrize(
    ("values", "classes"), [((0, 255), ["Background", "Foreground"]), ((1, 2), ["Class 1", "Class 2"])]
)
def test_train_from_images_and_masks(tmp_path, values, classes):
    for index, name in enumerate("ab"):
        save_image(tmp_path / f"images/{name}.png", load_ihc_image()[128 * index :][:64, :64])
        save_image(tmp_path / f"masks/{name}.png", np.tile(np.uint8(values).repeat(32), (64, 1)))
    card = histozoo.train(tmp_path, tmp_path / "m.onnx", method="haralick+lda", patch_size=16, folds=0)
    assert card.training["patches"] == dict.fromkeys(classes, 16)


def test_trained_cell_model_reads_masks_as_cells(tmp_path):
    save_field(tmp_path / "images/a.tif")
    save_image(tmp_path / "labels/a.png", make_label_image())
    (sample,) = choose_task(cells=True).read_dataset(tmp_path, DataOptions(), for_training=False).samples
    assert [annotation.label for annotation in sample.cell_annotations] == ["cell"] * 9


def test_cell_roi_set_round_trip(tmp_path):
    field = save_field(tmp_path / "a.tif")
    (tmp_path / "a.csv").write_text(format_fiji_results([0, 1] * 5))
    model = tmp_path / "m.onnx"
    histozoo.train(tmp_path, model, cells=True, method="haralick+lda", folds=0, **WATERSHED_OPTIONS)
    histozoo.infer(model, field, tmp_path / "out", roi_set=True)
    labels = [annotation.label for annotation in histozoo.stream_annotations(tmp_path / "out/a/RoiSet.zip")]
    assert labels == [row["class"] for row in read_table(tmp_path / "out/a/cells.csv")]
    assert len(labels) == 9
    overlay = save_field(tmp_path / "out/overlay.tif", CELLS[:4])
    for index, (detections, cell_count) in enumerate([(tmp_path / "out", 9), (tmp_path / "a.csv", 9), (overlay, 4)]):
        assert histozoo.infer(model, field, tmp_path / f"again{index}", detections=detections)[0].cells == cell_count


def test_fiji_regions_and_edited_roi_set(tmp_path):
    """A ROI set that the user has edited is not overwritten."""
    field = save_field(tmp_path / "a.tif", [LEFT_HALF])
    model = write_mean_colour_model(tmp_path)
    assert histozoo.infer(model, field, tmp_path / "masked", mask=field)[0].tiles == 2
    histozoo.write_annotations(tmp_path / "left.zip", [Drawn(LEFT_HALF, None, name="CA1")])
    options = {"mask": "none", "roi": tmp_path / "left.zip"}
    assert histozoo.infer(model, field, tmp_path / "out", **options)[0].regions["CA1"].tiles == 2
    histozoo.infer(model, field, tmp_path / "out", roi_set=True, **options)
    roi_set = tmp_path / "out/a/RoiSet.zip"
    assert sum(annotation.geometry.area for annotation in histozoo.stream_annotations(roi_set)) == LEFT_HALF.area
    histozoo.infer(model, field, tmp_path / "out", overwrite=True, mask="none")
    assert not roi_set.exists()
    edited_content = (tmp_path / "left.zip").read_bytes()
    roi_set.write_bytes(edited_content)
    histozoo.infer(model, field, tmp_path / "out", overwrite=True, roi_set=True, mask="none")
    assert roi_set.read_bytes() == edited_content
