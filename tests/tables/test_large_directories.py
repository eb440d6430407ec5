"""The indexes and shortcuts that keep large inputs fast, compared with naive implementations."""

import os
from pathlib import Path

import histozoo
import numpy as np
from histozoo.annotations.matching import find_sibling_image
from histozoo.slides.calibration import modality
from histozoo.tables.image_index import ImageIndex
from hypothesis import given
from hypothesis import strategies as st

PATHS = st.lists(st.sampled_from("abc"), min_size=1, max_size=4).map(lambda parts: Path(*parts).with_suffix(".png"))


@given(st.lists(PATHS, unique=True), PATHS)
def test_image_index_matches_path_suffix(images, query_path):
    images = [Path("/study", image) for image in images]
    assert ImageIndex(images).find(str(query_path)) == [image for image in images if image.match(query_path)]


def test_sibling_lookup_detects_new_image_despite_same_mtime(tmp_path):
    assert find_sibling_image(tmp_path / "a.csv") is None
    original_stat = tmp_path.stat()
    (tmp_path / "a.png").touch()
    os.utime(tmp_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert find_sibling_image(tmp_path / "a.csv") == tmp_path / "a.png"
    (tmp_path / "a.png").rename(tmp_path / "a.tif")
    os.utime(tmp_path, (1, 1))
    assert find_sibling_image(tmp_path / "a.csv") == tmp_path / "a.tif"


@given(st.lists(st.integers(0, 65535), min_size=1), st.floats(0, 100))
def test_fast_percentiles_match_numpy(values, percent):
    values = np.array(values, np.uint16)
    np.testing.assert_allclose(
        modality._compute_percentiles(values, [percent]), np.percentile(values, [percent]), atol=1e-6
    )


def test_colours_for_thousand_classes():
    colours = histozoo.assign_class_colours([f"class {index}" for index in range(1000)])
    assert (len(colours), len(set(colours[:100]))) == (1000, 100)
