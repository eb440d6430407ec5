"""Tables with a row per point: Fiji's Results, QuPath's points and measurements, napari's points, or custom ones."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PureWindowsPath

import numpy as np
import shapely

from histozoo.annotations.annotation_file import AnnotationFile, FormatMismatchError
from histozoo.annotations.formats.point_units import UNITS, compute_fiji_scale, compute_micron_scale, infer_scale
from histozoo.annotations.shapes import Drawn, format_counter_class
from histozoo.slides.discovery import list_aliases, strip_extensions
from histozoo.utils.errors import HistozooError
from histozoo.utils.names import get_name_key
from histozoo.utils.raw_tables import (
    HEADER_SEARCH_ROWS,
    RawTable,
    Rows,
    iter_raw_tables,
    normalize_column_name,
    select_data_rows,
)

HEAD_BYTES = 2**16
# Patterns for the normalized names of the x and y columns, in order of priority.
COORDINATE_COLUMNS = (
    "centroid{}",
    "{}",
    "{}m",
    "{}centroid",
    "center{}",
    "centre{}",
    "position{}",
    "{}position",
    "{}coordinate",
)
CLASS_COLUMNS = ("classification", "class", "classname", "celltype", "groupname", "counter", "type", "label", "group")
FIJI_COLUMNS = {"mean", "counter", "intden", "rawintden", "slice", "xm", "perim", "circ", "stddev", "feret"}
SUMMARY_ROW_NAMES = ("mean", "sd", "min", "max", "total", "sum", "average")
CELL_COUNTER_COLUMNS = {"type", "slice", "value"}  # Cell Counter's Measure command always gives pixels
QUPATH_POINT_COLUMNS = {"x", "y", "c", "z", "t", "class", "name", "color"}
RESULT_COLUMNS = ["x", "y", "width", "height", "class"]  # of histozoo's own result tables
# In a table with one of these columns, x and y are the position of an image or a patch.
SAMPLE_SHEET_COLUMNS = re.compile("(patient|animal|subject|mouse|rat|treatment|mpp|path)(id|no)?")
UNCLASSIFIED_VALUES = ("", "na", "nan", "none", "unclassified")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", re.IGNORECASE | re.ASCII)
THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class TableLayout:
    column_names: list[str]
    x_column: int
    y_column: int
    unit: str
    """One of `UNITS`; "fiji" for the unit of the image's calibration; or empty if it is unknown."""

    def find_column(self, *names: str) -> int | None:
        return next((self.column_names.index(name) for name in names if name in self.column_names), None)

    def get_value(self, row: list[str], *names: str) -> str:
        column = self.find_column(*names)
        return "" if column is None else row[column]

    @property
    def is_fiji(self) -> bool:
        return self.unit == "fiji" or not FIJI_COLUMNS.isdisjoint(self.column_names)

    def get_image_key(self, row: list[str]) -> str:
        """Return the key of the image that `row` names. QuPath appends a series to the name, and Fiji a selection."""
        name = self.get_value(row, "image", "slide", "file", "filename", "imagename")
        if not name and self.is_fiji:
            title = self.get_value(row, "label").split(":")[0]
            if strip_extensions(title) != title:
                name = title
        name = PureWindowsPath(name).name
        file_name = name.rpartition(" - ")[0]
        return get_name_key(strip_extensions(file_name if strip_extensions(file_name) != file_name else name))

    def get_class(self, row: list[str]) -> str | None:
        for column_name in CLASS_COLUMNS:
            text = self.get_value(row, column_name)
            # Fiji's label is the image's title.
            if text.casefold() in UNCLASSIFIED_VALUES or (column_name == "label" and self.is_fiji):
                continue
            if text.isdecimal() and column_name == "counter":
                return format_counter_class(int(text))
            if text.isdecimal() and column_name in ("type", "group"):
                return None if (column_name, text) == ("group", "0") else f"{column_name.title()} {text}"
            # A numeric label is the object's ID in a label image.
            return None if column_name == "label" and text.isdecimal() else text
        return None

    def is_point(self, row: list[str]) -> bool:
        """Return whether `row` is a point, and not the centroid of a region or a summary row."""
        if self.get_value(row, "objecttype").casefold() in ("annotation", "tma core", "image", "root"):
            is_point_roi = self.get_value(row, "roi").casefold().startswith("point")
            return is_point_roi and self.get_value(row, "numpoints") in ("", "1")
        return not any(
            normalize_column_name(value) in SUMMARY_ROW_NAMES for value in (row[0], self.get_value(row, "label"))
        )


def is_point_table(path: Path) -> bool:
    with suppress(OSError, FormatMismatchError):
        return bool(_find_header(path, HEAD_BYTES))
    return False


def read_image_keys(path: Path) -> set[str]:
    layout = _find_header(path, HEAD_BYTES)[2]
    if layout.find_column("image", "slide", "file", "filename", "imagename", "label") is None or not layout.unit:
        return set()
    raw_table, index, layout = _find_header(path)
    return {layout.get_image_key(row) for row in select_data_rows(path, raw_table, index).values()} - {""}


def read_points(file: AnnotationFile) -> Iterator[Drawn]:
    raw_table, index, layout = _find_header(file.path)
    if "shapetype" in layout.column_names:
        raise HistozooError(f"{file.path} holds napari's shapes, and not points. Save the layer as QuPath GeoJSON.")
    rows = select_data_rows(file.path, raw_table, index)
    rows = rows.select_lines(line for line, row in rows.items() if layout.is_point(row))
    rows = _select_image_rows(file, layout, rows)
    if not rows:
        return
    points = _parse_coordinates(file.path, layout, rows)
    if layout.unit in UNITS:
        unit_um = UNITS[layout.unit]
        points *= unit_um * compute_micron_scale(file) if unit_um else 1
    else:
        points *= compute_fiji_scale(file, points) if layout.unit else infer_scale(file, points)
    for row, point in zip(rows.values(), np.asarray(shapely.points(points)), strict=True):
        object_type = layout.get_value(row, "objecttype").casefold()
        is_detection = object_type in ("cell", "detection", "tile")
        yield Drawn(point, layout.get_class(row), is_detection, is_tile=object_type == "tile")


def _find_header(path: Path, max_bytes: int | None = None) -> tuple[RawTable, int, TableLayout]:
    for raw_table in iter_raw_tables(path, max_bytes):
        for index, header in enumerate(islice(raw_table.rows.values(), HEADER_SEARCH_ROWS)):
            if layout := _parse_header(path, header):
                return raw_table, index, layout
    raise FormatMismatchError


def _parse_header(path: Path, header: list[str]) -> TableLayout | None:
    column_names = [normalize_column_name(column_name) for column_name in header]
    nonempty_names = list(filter(None, column_names))
    if nonempty_names[: len(RESULT_COLUMNS)] == RESULT_COLUMNS:
        return None
    # napari puts rows before columns, and any depth before both.
    axes = sorted(name for name in column_names if re.fullmatch(r"axis\d", name))
    if len(axes) > 1:
        return TableLayout(column_names, column_names.index(axes[-1]), column_names.index(axes[-2]), "px")
    for pattern, unit in ((pattern, unit) for pattern in COORDINATE_COLUMNS for unit in (*UNITS, "")):
        x, y = (pattern.format(axis) + unit for axis in "xy")
        if x in column_names and y in column_names:
            has_sample_sheet_column = any(map(SAMPLE_SHEET_COLUMNS.fullmatch, column_names))
            if not unit and has_sample_sheet_column and FIJI_COLUMNS.isdisjoint(column_names):
                return None
            return TableLayout(
                column_names, column_names.index(x), column_names.index(y), unit or _infer_unit(path, header)
            )
    return None


def _infer_unit(path: Path, header: list[str]) -> str:
    """Return the unit of the program that writes `header`, or an empty string."""
    column_names = set(map(normalize_column_name, header)) - {""}
    is_tsv = path.suffix.lower() == ".tsv"
    is_qupath_table = column_names <= QUPATH_POINT_COLUMNS and (is_tsv or "color" in column_names)
    if column_names >= CELL_COUNTER_COLUMNS:
        return "px"
    if column_names & FIJI_COLUMNS or (not header[0] and {"X", "Y"} <= set(header)):
        return "fiji"
    return "px" if is_qupath_table else ""


def _select_image_rows(file: AnnotationFile, layout: TableLayout, rows: Rows) -> Rows:
    """Return the `rows` of `file.image`, or all of them if the table names fewer than two images."""
    image_keys = {line: layout.get_image_key(row) for line, row in rows.items()}
    names = sorted(set(image_keys.values()) - {""})
    if len(names) < 2:
        return rows
    keys = {get_name_key(strip_extensions(alias.name)) for alias in list_aliases(file.image)} if file.image else set()
    if keys.isdisjoint(names):
        remedy = f"none is {file.image}. Export that image too" if file.image else "in Python, image= picks one"
        raise HistozooError(f"{file.path} has the points of {len(names)} images, such as '{names[0]}'; {remedy}.")
    return rows.select_lines(line for line in rows if image_keys[line] in keys)


def _parse_coordinates(path: Path, layout: TableLayout, rows: Rows) -> np.ndarray:
    values = [(line, row[column]) for line, row in rows.items() for column in (layout.x_column, layout.y_column)]
    for line, text in values:
        if not NUMBER.fullmatch(text) or len(text) > 40:
            raise HistozooError(
                f"{path}, line {line}: '{text[:40]}' is not a coordinate. Correct it, or remove the line."
            )
    if values_with_comma := [(line, text) for line, text in values if "," in text]:
        line, text = values_with_comma[0]
        has_decimal_point = any("." in other for _, other in values)
        if has_decimal_point or all(THOUSANDS.fullmatch(other) for _, other in values_with_comma):
            raise HistozooError(
                f"{path}, line {line}: the comma in '{text}' may separate decimals or thousands. Save the table with "
                "decimal points, and no thousands separator."
            )
    return np.array([float(text.replace(",", ".")) for _, text in values]).reshape(-1, 2)
