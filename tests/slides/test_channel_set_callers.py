"""Annotation files, label tables and studies match an image that is stored as one file per channel."""

import shutil

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from helpers.data import get_data_path, read_dataset
from helpers.vendor_writers import write_ndpi
from histozoo.annotations.shapes import Drawn
from histozoo.annotations.writing import write_annotations
from histozoo.datasets.loaders.annotated_regions import find_annotations
from histozoo.options.shared import DataOptions
from histozoo.slides.discovery import find_images
from histozoo.tables.sidecars import SidecarIndex
from roifile import ImagejRoi


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "in").mkdir()
    for section in ("s1", "s2"):
        for dye in ("DAPI", "NeuN"):
            source = get_data_path(f"misread/one_file_per_channel/section1_{dye}.tif")
            shutil.copyfile(source, tmp_path / f"in/{section}_{dye}.tif")
    return tmp_path / "in"


def test_annotation_file_matches_set_or_channel_name(directory):
    files = [directory / "s1.geojson", directory / "s2_NeuN.geojson"]
    for file in files:
        write_annotations(file, [Drawn(shapely.box(0, 0, 50, 50), file.stem)])
    images = find_images([directory])
    sidecar_index = SidecarIndex("--roi", directory, (".geojson", ".tif"), images)
    assert list(map(sidecar_index.find_file, images)) == files
    annotations = find_annotations(directory, images, DataOptions(), include_raster_files=True).by_image
    assert [annotations[image][0].label for image in images] == ["s1", "s2_NeuN"]


def test_channel_files_are_not_masks(directory):
    assert not find_annotations(directory, find_images([directory]), DataOptions(), include_raster_files=True).by_image


def test_channel_overlay_applies_to_set(directory):
    overlay = ImagejRoi.frompoints([[0, 0], [40, 0], [40, 40]]).tobytes()
    file = directory / "s1_NeuN.tif"
    pixels = tifffile.imread(file)
    tifffile.imwrite(file, pixels, imagej=True, resolution=(2, 2), metadata={"unit": "um", "Overlays": [overlay]})
    images = find_images([directory])
    assert (
        list(find_annotations(directory, images, DataOptions(cells=True), include_raster_files=True).by_image)
        == images[:1]
    )
    assert SidecarIndex("--roi", directory, (".geojson",), images).find_file(images[0]) == file


def test_fiji_results_match_channel_files(directory):
    table = directory / "Results.csv"
    table.write_text(" ,Label,X,Y\n1,s1_DAPI.tif,10.5,20.5\n2,s2_NeuN.tif,30.5,40.5\n")
    points = [next(histozoo.stream_annotations(table, image)).geometry.centroid for image in find_images([directory])]
    assert [(point.x, point.y) for point in points] == [(21, 41), (61, 81)]


def test_ndpa_positioned_on_ndpi_set(tmp_path):
    write_ndpi(tmp_path, np.zeros((256, 256, 3), np.uint8), 0.5, offset=(1000, 2000)).rename(tmp_path / "a-DAPI.ndpi")
    (tmp_path / "a.ndpis").write_text("[NanoZoomer Digital Pathology Image Set]\nNoImages=1\nImage0=a-DAPI.ndpi\n")
    view_state = '<ndpviewstate><annotation type="pin"><x>1000</x><y>2000</y></annotation></ndpviewstate>'
    file = tmp_path / "a.ndpis.ndpa"
    file.write_text(f"<annotations>{view_state}</annotations>")
    (annotation,) = histozoo.stream_annotations(file, tmp_path / "a.ndpis")
    assert annotation.geometry.centroid.coords[0] == (128, 128)


def test_label_table_matches_set_or_files(directory):
    table = directory / "labels.csv"
    table.write_text("file,label\ns1_DAPI.tif,a\ns1_NeuN.tif,a\ns2,b\n")
    samples = read_dataset(table, DataOptions()).samples
    assert [sample.path for sample in samples] == find_images([directory])


def test_study_migrates_per_channel_rows(directory):
    assert [row.animal for row in histozoo.Study(directory).sheet.rows.values()] == ["s1", "s2"]
    rows = "./s1_DAPI.tif,M1,sham\n./s1_NeuN.tif,s1_NeuN,\n./s2_DAPI.tif,M2,diet\n./s2_NeuN.tif,M2,diet\n"
    (directory / "histozoo-study/samples.csv").write_text(f"slide,animal,group\n{rows}")
    assert [row.animal for row in histozoo.Study(directory).sheet.rows.values()] == ["M1", "M2"]
    (backup,) = directory.glob("histozoo-study/samples-*.csv")
    assert backup.read_text().endswith(rows)
