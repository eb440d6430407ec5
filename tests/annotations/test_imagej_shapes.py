"""Each type of ROI covers the pixels that ImageJ measures. `imagej/WriteFixtures.java` writes the fixtures."""

from pathlib import Path

import histozoo
import numpy as np
import pytest
import shapely
import tifffile

FIXTURES = Path(__file__).with_name("imagej")


def test_roi_types_match_imagej_masks(subtests):
    annotations = list(histozoo.stream_annotations(FIXTURES / "RoiSet.zip"))
    masks = tifffile.imread(FIXTURES / "masks.tif")
    y, x = np.indices(masks.shape[1:]) + 0.5
    for annotation, expected in zip(annotations, masks, strict=True):
        with subtests.test(annotation.name):
            # ImageJ rounds the bounds of subpixel ROIs to integers before it rasterises them.
            tolerance = 0.005 if "subpixel" in annotation.name else 0.002
            actual = shapely.contains_xy(annotation.geometry, x, y)
            assert annotation.geometry.is_valid
            assert annotation.geometry.area == pytest.approx(expected.sum(), rel=tolerance)
            assert np.count_nonzero(actual != expected) < tolerance * expected.sum()
