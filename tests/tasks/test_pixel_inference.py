"""`infer` with a pixel model, against a NumPy implementation of the model that has no windows."""

import csv
import json

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
import zarr
from helpers.models import COLOURS, write_pixel_model
from helpers.slides import save_slide
from histozoo.annotations.tracing import trace_labels
from histozoo.tasks.pixel import regions as pixel_regions
from histozoo.tasks.pixel.slide import PixelSlideTask
from scipy import ndimage

PALETTE = np.array(list(COLOURS.values()), np.uint8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_pixel_model(tmp_path_factory.mktemp("pixel") / "model.onnx")


@pytest.fixture(scope="module")
def pixels():
    """Irregular patches of the three colours with noise, in an image that is no multiple of the window."""
    rng = np.random.default_rng(0)
    classes = ndimage.gaussian_filter(rng.normal(size=(3, 150, 222)), (0, 6, 6)).argmax(axis=0)
    return (PALETTE[classes] + rng.integers(-20, 21, (150, 222, 3))).astype(np.uint8)


def compute_expected_labels(pixels):
    padded = np.pad(pixels.astype(int), ((2, 2), (2, 2), (0, 0)), "reflect")
    sums = padded.reshape(len(padded) // 2, 2, -1, 2, 3).sum(axis=(1, 3))
    return ndimage.convolve(sums, np.ones((3, 3, 1), int))[1:-1, 1:-1].argmax(axis=2) + 1


def read_labels(directory, level=0):
    return zarr.open_array(directory / "labels.ome.zarr" / str(level), mode="r")[0, 0, 0]


def read_regions(directory):
    return {region.label: region.geometry for region in histozoo.stream_annotations(directory / "objects.geojson.gz")}


def test_labels_and_areas_match_oracle(model, pixels, tmp_path):
    (summary,) = histozoo.infer(model, pixels, tmp_path, mpp=0.5, mask="none", roi_set=True, min_region_area=0)
    expected = compute_expected_labels(pixels)
    np.testing.assert_array_equal(read_labels(summary.folder), expected)
    with (tmp_path / "summary.csv").open() as file:
        (row,) = csv.DictReader(file)
    regions = read_regions(summary.folder)
    for label, name in enumerate(COLOURS, 1):
        assert int(row[f"area_px_{name}"]) == 4 * (expected == label).sum()
        assert float(row[f"share_{name}"]) == pytest.approx((expected == label).mean())
        assert float(row[f"prob_{name}"]) == pytest.approx((expected == label).mean(), abs=0.01)
        assert regions[name].area == pytest.approx(4 * (expected == label).sum(), rel=0.03)
    assert {roi.label for roi in histozoo.stream_annotations(summary.folder / "RoiSet.zip")} == set(COLOURS)
    attributes = json.loads((summary.folder / "labels.ome.zarr/.zattrs").read_text())
    assert attributes["image-label"]["properties"][1] == {"label-value": 2, "class": "green"}
    assert attributes["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"][-1] == 1

    _, findings = histozoo.read_result(summary.folder)
    np.testing.assert_array_equal(findings.label_image.levels[0], expected)
    x, y = findings.places.astype(int).T // 2
    np.testing.assert_array_equal(findings.labels + 1, expected[y, x])


def test_mask_and_overlapping_regions_apply_to_single_pixels(model, pixels, tmp_path):
    mask = np.zeros(pixels.shape[:2], np.uint8)
    mask[10:140, 6:200] = 255
    shapes = {"disc": shapely.Point(90.3, 70.2).buffer(65), "box": shapely.box(100, 0, 222, 50)}
    roi = [histozoo.Drawn(shape, None, name=name) for name, shape in shapes.items()]
    (summary,) = histozoo.infer(model, pixels, tmp_path, mpp=0.5, mask=mask, roi=roi)
    expected = compute_expected_labels(pixels) * (mask[::2, ::2] > 0)
    y, x = 2 * np.indices(expected.shape) + 1
    masks = {name: shapely.contains_xy(shape, x, y) for name, shape in shapes.items()}
    is_inside = masks["disc"] | masks["box"]
    np.testing.assert_array_equal(read_labels(summary.folder), expected * is_inside)
    for statistics, region_mask in [(summary, is_inside), *((summary.regions[name], masks[name]) for name in masks)]:
        expected_areas = 4 * np.bincount(expected[region_mask], minlength=4)[1:]
        assert [class_area.area_px for class_area in statistics.classes.values()] == expected_areas.tolist()


def test_excluded_class_and_regions_from_result(model, pixels, tmp_path):
    slide = save_slide(tmp_path / "slide.tif", pixels, 0.5, compression="zlib")
    options = {"mask": "none", "min_region_area": 0}
    (summary,) = histozoo.infer(model, slide, tmp_path / "first", exclude_classes="blue", **options)
    counts = np.bincount(compute_expected_labels(pixels).ravel())
    assert summary.classes["red"].share == pytest.approx(counts[1] / (counts[1] + counts[2]))
    (summary,) = histozoo.infer(model, slide, tmp_path / "second", roi=tmp_path / "first", **options)
    assert list(summary.regions) == ["green", "red"]
    assert all(statistics.classes[name].share > 0.95 for name, statistics in summary.regions.items())


@pytest.mark.parametrize(("mpp", "size"), [(0.5, (5, 7)), (0.37, (101, 163)), (0.9, (33, 45))])
def test_area_is_exact_at_any_pixel_size(model, tmp_path, mpp, size):
    (summary,) = histozoo.infer(model, np.full((*size, 3), PALETTE[1]), tmp_path, mpp=mpp, mask="none")
    assert summary.classes["green"].area_px == summary.area_px == pytest.approx(size[0] * size[1], abs=3)


def test_regions_have_minimum_area_and_partition_tissue(model, pixels, tmp_path):
    (summary,) = histozoo.infer(model, pixels, tmp_path, mpp=0.5, mask="none", min_region_area=100)
    regions = list(read_regions(summary.folder).values())
    assert shapely.area(shapely.get_parts(regions)).min() * 0.25 >= 100
    assert shapely.union_all(regions).area == pytest.approx(150 * 222) == pytest.approx(shapely.area(regions).sum())


@pytest.mark.parametrize("seed", range(6))
def test_smooth_tracing_gives_valid_disjoint_polygons(seed):
    noise = np.random.default_rng(seed).normal(size=(3, 40, 50))
    labels = ndimage.gaussian_filter(noise, (0, seed / 3, seed / 3)).argmax(axis=0)
    regions = list(trace_labels(labels, np.arange(41), np.arange(51), should_smooth=True).values())
    assert shapely.is_valid(regions).all()
    assert shapely.union_all(regions).area == pytest.approx(2000) == pytest.approx(shapely.area(regions).sum())


def test_large_map_has_pyramid_and_downsampled_regions(pixels, tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_regions, "MAX_REGION_MAP_PIXELS", 15_000)
    image = np.tile(pixels, (1, 10, 1))
    model = write_pixel_model(tmp_path / "model.onnx", size=108)
    (summary,) = histozoo.infer(model, image, tmp_path, mpp=0.5, mask="none", min_region_area=0)
    expected = compute_expected_labels(image)
    np.testing.assert_array_equal(read_labels(summary.folder, level=1), expected[::4, ::4])
    y, x = 2 * np.nonzero(expected == 1)[0] + 1, 2 * np.nonzero(expected == 1)[1] + 1
    assert shapely.contains_xy(read_regions(summary.folder)["red"], x, y).mean() > 0.8


def test_interrupted_run_resumes(model, pixels, tmp_path, monkeypatch):
    slide = save_slide(tmp_path / "slide.tif", pixels, 0.5, compression="zlib")
    process_chunk = PixelSlideTask.process_chunk
    chunks = []

    def record_chunk(context, chunk):
        chunks.append(chunk)
        if len(chunks) == 10:
            raise histozoo.Cancelled
        return process_chunk(context, chunk)

    monkeypatch.setattr(PixelSlideTask, "process_chunk", staticmethod(record_chunk))
    with pytest.raises(histozoo.Cancelled):
        histozoo.infer(model, slide, tmp_path / "results", mask="none", workers=1)
    first_count = len(chunks)
    (summary,) = histozoo.infer(model, slide, tmp_path / "results", mask="none", workers=1)
    assert len(chunks) - first_count == summary.tiles - 9
    np.testing.assert_array_equal(read_labels(summary.folder), compute_expected_labels(pixels))


def test_damaged_tile_gives_incomplete_result(model, pixels, tmp_path):
    slide = tmp_path / "slide.tif"
    tifffile.imwrite(slide, pixels, tile=(32, 32), compression="zlib")
    with tifffile.TiffFile(slide) as tiff:
        offset = tiff.pages[0].dataoffsets[-1]
    with slide.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(20))
    (summary,) = histozoo.infer(model, slide, tmp_path / "results", mpp=0.5, mask="none", modality="brightfield")
    assert (summary.status, summary.unread_tiles) == ("incomplete", 2)
    assert summary.area_px == 4 * np.count_nonzero(read_labels(summary.folder))


@pytest.mark.slow
def test_dask_matches_oracle(model, pixels, tmp_path):
    distributed = pytest.importorskip("distributed")
    slide = save_slide(tmp_path / "slide.tif", pixels, 0.5, compression="zlib")
    roi = [histozoo.Drawn(shapely.box(0, 0, 222, 150), None, name="all")]
    options = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with distributed.LocalCluster(protocol="tcp://", host="127.0.0.1", **options) as cluster:
        scheduler = cluster.scheduler_address
        (summary,) = histozoo.infer(model, slide, tmp_path / "results", mask="none", roi=roi, scheduler=scheduler)
    np.testing.assert_array_equal(read_labels(summary.folder), compute_expected_labels(pixels))


def test_other_commands_reject_pixel_model(model, pixels, tmp_path):
    calls = {
        "`predict` takes a tile or cell model": lambda: histozoo.predict(model, pixels, mpp=0.5),
        "`embed` takes": lambda: histozoo.embed(pixels, tmp_path, model=model, mpp=0.5),
        "`export` takes": lambda: histozoo.export(model, tmp_path, to="qupath"),
        "pixels, so --overlap does not apply": lambda: histozoo.infer(model, pixels, tmp_path, mpp=0.5, overlap=0.5),
    }
    for message, call in calls.items():
        with pytest.raises(histozoo.UsageError, match=message):
            call()
