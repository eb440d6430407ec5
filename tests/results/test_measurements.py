"""Per-cell measurements compared with scikit-image, and the DAB statistics of slides, regions and animals."""

import histozoo
import numpy as np
import pandas as pd
import pytest
import shapely
from helpers.commands import run_cli
from helpers.data import get_data_path
from helpers.files import read_table
from helpers.patches import load_ihc_image
from histozoo import Drawn, UsageError
from PIL import Image
from skimage import color, draw, measure, segmentation

DAB_DENSITY_BY_GRADE = (0, 0.3, 0.5, 0.9)


def make_graded_image(grades):
    """Return an image at 0.5 um/px with one round 8 um nucleus per item of `grades`, in rows of six."""
    row_count = -(-len(grades) // 6)
    stains = np.zeros((60 * row_count, 360, 3))
    stains[..., 0] = 0.08
    for index, grade in enumerate(grades):
        row, column = divmod(index, 6)
        haematoxylin_density = 0.15 if grade else 0.6
        stains[draw.disk((30 + 60 * row, 30 + 60 * column), 9)] = (haematoxylin_density, 0, DAB_DENSITY_BY_GRADE[grade])
    pixels = 255 * 10 ** -(stains @ color.rgb_from_hed) + np.random.default_rng(0).normal(0, 2, stains.shape)
    return pixels.clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def cell_model(tmp_path_factory):
    image_path = tmp_path_factory.mktemp("counter") / "ihc.png"
    Image.fromarray(load_ihc_image()).save(image_path)
    annotations = [Drawn(shapely.Point(xy), None) for xy in histozoo.detect(image_path, mpp=0.5).centres[::10]]
    model_path = image_path.with_suffix(".onnx")
    histozoo.train({image_path: annotations}, model_path, cells=True, mpp=0.5, diameter="8um")
    return model_path


def test_external_cell_measurements_match_skimage(cell_model, tmp_path):
    labels = np.zeros(load_ihc_image().shape[:2], np.uint16)
    rng = np.random.default_rng(0)
    for label, grid_index in enumerate(np.ndindex(8, 8), start=1):
        centre = 60 * np.array(grid_index) + 40
        radii = rng.uniform(7, 18, 2)
        labels[draw.ellipse(*centre, *radii, rotation=rng.uniform(-3, 3))] = label
    (summary,) = histozoo.infer(cell_model, load_ihc_image(), tmp_path, mpp=0.5, detections=labels)
    table = pd.read_csv(tmp_path / "image/cells.csv")
    table = table.iloc[np.argsort(labels[table["y"].astype(int), table["x"].astype(int)])]
    # scikit-image divides optical densities by 6, and gives black a higher density than 8 bits can represent.
    densities = 6 * color.rgb2hed(load_ihc_image().clip(1) / summary.calibration.white_point)
    ring_labels = segmentation.expand_labels(labels, 4) - labels
    property_names = ("area", "perimeter", "eccentricity", "intensity_mean")
    cell_properties, ring_properties = (
        measure.regionprops_table(label_image, densities, property_names) for label_image in (labels, ring_labels)
    )
    np.testing.assert_allclose(table["area_um2"], cell_properties["area"] / 4, rtol=0.01)
    np.testing.assert_allclose(table["perimeter"], cell_properties["perimeter"], rtol=0.08)
    np.testing.assert_allclose(
        table["circularity"], 4 * np.pi * cell_properties["area"] / cell_properties["perimeter"] ** 2, rtol=0.15
    )
    np.testing.assert_allclose(table["eccentricity"], cell_properties["eccentricity"], atol=0.02)
    for stain, channel in (("haematoxylin", 0), ("dab", 2)):
        np.testing.assert_allclose(table[f"{stain}_od"], cell_properties[f"intensity_mean-{channel}"], atol=0.002)
        np.testing.assert_allclose(table[f"ring_{stain}_od"], ring_properties[f"intensity_mean-{channel}"], atol=0.03)


def test_detected_cell_dab_matches_contour_mean(tmp_path):
    image = get_data_path("ki67/1.jpg")
    (summary,) = histozoo.detect(image, tmp_path, mpp=0.25)
    transmissions = np.asarray(Image.open(image)).clip(1) / summary.calibration.white_point
    table = pd.read_csv(tmp_path / "1/cells.csv")
    dab = 6 * color.rgb2hed(transmissions)[..., 2]
    contours = [
        shapely.get_coordinates(annotation.geometry)
        for annotation in histozoo.stream_annotations(tmp_path / "1/objects.geojson.gz")
    ]
    expected = [dab[draw.polygon(*(contour[:, ::-1] - 0.5).T, dab.shape)].mean() for contour in contours]
    assert np.median(abs(table["dab_od"] - expected)) < 0.005
    # The detector averages the image's pixels when it downsamples, which lightens cells that are nearly black.
    np.testing.assert_allclose(table["dab_od"].clip(upper=1), np.minimum(expected, 1), rtol=0.05, atol=0.02)


def test_detect_dab_scores_without_training(tmp_path):
    grades_by_image = {"a": [0] * 6 + [1, 1, 2, 3, 3, 3], "b": [0] * 12, "c": [3] * 6 + [2] * 6}
    image_directory = tmp_path / "fields"
    image_directory.mkdir()
    for name, grades in grades_by_image.items():
        Image.fromarray(make_graded_image(grades)).save(image_directory / f"{name}.png")
    sample_sheet = tmp_path / "rats.csv"
    sample_sheet.write_text("slide,rat\na,r1\nb,r1\nc,r2\n")
    regions = [Drawn(shapely.box(0, top, 360, top + 60), None, name=name) for top, name in ((0, "top"), (60, "bottom"))]
    roi = tmp_path / "rows.geojson"
    histozoo.write_annotations(roi, regions)
    process = run_cli(
        "detect", image_directory, "-o", tmp_path / "out", "--mpp", 0.5, "--roi", roi, "--samples", sample_sheet
    )
    assert process.returncode == 0, process.stderr

    def read_dab_statistics(table_name, **filters):
        rows = [row for row in read_table(tmp_path / "out" / table_name) if filters.items() <= row.items()]
        return np.array([[float(row[key]) for key in ("cells", "dab_positive_share", "dab_h_score")] for row in rows])

    np.testing.assert_allclose(read_dab_statistics("summary.csv"), [(12, 0.5, 1300 / 12), (12, 0, 0), (12, 1, 250)])
    np.testing.assert_allclose(read_dab_statistics("regions.csv", name="a"), [(6, 1, 1300 / 6), (6, 0, 0)])
    np.testing.assert_allclose(read_dab_statistics("animals.csv", region=""), [(24, 0.25, 1300 / 24), (12, 1, 250)])
    assert all((tmp_path / "out" / name / "overview.png").exists() for name in grades_by_image)

    (strict_summary,) = histozoo.detect(
        image_directory / "a.png", tmp_path / "strict", mpp=0.5, dab_thresholds=[0.7, 1.5, 2]
    )
    assert (strict_summary.dab_cells, strict_summary.dab_thresholds) == ([9, 3, 0, 0], [0.7, 1.5, 2])
    with pytest.raises(UsageError, match="three increasing"):
        histozoo.detect(image_directory, tmp_path / "wrong", dab_thresholds=[0.4, 0.2, 0.6])
    with pytest.raises(UsageError, match="need a directory"):
        histozoo.detect(image_directory, tmp_path / "all.geojson")


def test_he_images_have_no_dab_statistics(tmp_path):
    """Dark haematoxylin nuclei must not be mistaken for DAB."""
    summaries = histozoo.detect(get_data_path("monuseg"), tmp_path, mpp=0.25)
    assert [(summary.cells > 100, summary.dab_positive_share, summary.dab_h_score) for summary in summaries] == [
        (True, None, None)
    ] * 4
