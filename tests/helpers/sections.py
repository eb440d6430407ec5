"""Simulated sections of neurons, with the centre of every cell."""

import numpy as np
import shapely
from histozoo.cli.demos.neurons import simulate_section, write_class_annotations

from helpers.slides import save_slide

CLASSES = ("dying", "healthy")
OPTIONS = {"cells": True, "stain": "dab", "diameter": "12um"}


def make_section(seed, dying_fraction=0.5, size=(384, 480)):
    pixels, cells = simulate_section(np.random.default_rng(seed), dying_fraction)
    return pixels[: size[0], : size[1]], {
        kind: centres[(centres < size[::-1]).all(axis=1)] for kind, centres in cells.items()
    }


def write_annotated_sections(directory, count, min_dying_fraction):
    for seed in range(count):
        pixels, cells = make_section(seed, min_dying_fraction + seed / 10)
        save_slide(directory / f"{seed}.tif", pixels, 0.5, "zlib")
        write_class_annotations(
            directory / f"{seed}.geojson", {name: shapely.MultiPoint(cells[name]) for name in CLASSES}
        )
    return directory


def parse_centres(rows):
    return np.array([[float(row["x"]), float(row["y"])] for row in rows])
