"""A small study of simulated sections, and a counter who knows where each cell is."""

from pathlib import Path

import numpy as np
from histozoo.utils.files import write_table

from helpers.files import read_table
from helpers.sections import make_section
from helpers.slides import save_slide

SECTION_SIZE = (384, 480)


def write_sections(directory):
    """Write six sections and `sheet.csv`, and return the true x, y of each by slide name.

    Each treated section also has 60 cells that the image does not show, so the detector misses them.
    """
    cells = {}
    rows = []
    for index in range(6):
        name = f"section{index}"
        pixels, centres = make_section(index, size=SECTION_SIZE)
        save_slide(directory / f"{name}.tif", pixels, 0.5, "zlib")
        faint_cells = np.random.default_rng(index).random((60 * (index >= 3), 2)) * SECTION_SIZE[::-1]
        cells[name] = np.concatenate([*centres.values(), faint_cells])
        rows.append([name, f"rat {index}", "treated" if index >= 3 else "sham"])
    write_table(directory / "sheet.csv", ["slide", "animal", "treatment"], rows)
    return cells


def find_cells(row, cells):
    """Return the x, y of the `cells` in the frame of a `row` of frames.csv, relative to its corner."""
    offsets = cells[Path(row["slide"]).stem] - [int(row["x"]), int(row["y"])]
    return offsets[((offsets >= 0) & (offsets < [int(row["width"]), int(row["height"])])).all(axis=1)]


def fill_in_table(directory, get_values):
    """Update each row of frames.csv with the dict that `get_values` returns for it."""
    rows = [row | get_values(row) for row in read_table(directory / "frames.csv")]
    write_table(directory / "frames.csv", rows[0], [row.values() for row in rows])
    return rows
