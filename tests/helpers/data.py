"""Locating the real test data, and loading it as tiles, datasets or patches."""

import os
import re
from collections import defaultdict
from pathlib import Path

import histozoo
import numpy as np
import pytest
from histozoo.tasks.selection import choose_task
from PIL import Image

ROOT = Path(__file__).parents[2]
SLIDE_PATTERN = r"HE-(\d+)"
KATHER_MPP = 0.495


def require_path(path, description):
    """Return `path` if it exists. Otherwise skip the test, or fail it in CI, which must have every requirement."""
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description} at {path}")
    return path


def get_data_path(relative_path):
    data_directory = Path(os.environ.get("HISTOZOO_TEST_DATA", ROOT.parent / "shared" / "data"))
    return require_path(data_directory / relative_path, "real images")


def link_kather_tiles(directory, classes=("02_STROMA", "04_LYMPHO", "07_ADIPOSE"), slide_count=4, tiles_per_slide=6):
    for class_name in classes:
        paths_by_slide = defaultdict(list)
        for path in sorted(get_data_path(f"kather2016/{class_name}").iterdir()):
            paths_by_slide[re.search(SLIDE_PATTERN, path.name)[1]].append(path)
        (directory / class_name).mkdir(parents=True)
        for paths in sorted(paths_by_slide.values(), key=len, reverse=True)[:slide_count]:
            for path in paths[:tiles_per_slide]:
                (directory / class_name / path.name).symlink_to(path.resolve())
    return directory


def read_tiles(directory):
    paths = sorted(directory.glob("*/*"))
    return paths, np.stack([np.asarray(Image.open(path)) for path in paths])


def read_dataset(data, options):
    return choose_task(cells=options.cells).read_dataset(data, options)


def load_patches(data, **options):
    options = histozoo.DataOptions(**options)
    return choose_task(cells=options.cells).extract_patches(read_dataset(data, options), options)
