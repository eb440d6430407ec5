"""The sheets of Excel and OpenDocument files, with merged cells and zero-padded numbers as they are displayed.

python-calamine loads an entire sheet into memory, so a first pass over the XML checks its size. That pass also collects
the number formats and merged ranges that the library omits.
"""

import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path, PurePosixPath
from typing import IO, Any
from xml.parsers import expat

from histozoo.utils.errors import HistozooError

MAX_CELL_COUNT = 20_000_000  # from A1 to the last row and column that have a value
CELL_NAME = re.compile(r"([A-Za-z]+)(\d+)")
# Excel's number formats such as 000 and "S"00, in which literal text is quoted or escaped.
LITERAL = r'(?:"[^"]*"|\\.|[- ])*'
PADDED_FORMAT = re.compile(f"({LITERAL})(0+)({LITERAL})(?:;.*)?")
PADDED_TEXT = re.compile(r"([^\d.,]*)(0\d+)")

type CellIndex = tuple[int, int]
"""Row and column, from 0."""
type NumberFormat = tuple[str, int, str]
"""The prefix, the minimum digit count and the suffix."""


@dataclass
class _SheetLayout:
    row_count: int = 0
    column_count: int = 0
    """Both counts end at the last value. Cells that are only formatted do not count."""
    number_formats: dict[CellIndex, NumberFormat] = field(default_factory=dict)
    merged_ranges: list[tuple[CellIndex, CellIndex]] = field(default_factory=list)
    """The first and the last cell. Only for OpenDocument, since the library gives Excel's."""


def iter_sheets(path: Path, max_bytes: int) -> Iterator[list[list[Any]]]:
    """Yield each sheet's rows. `max_bytes` limits the size of the uncompressed XML."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        layouts = _read_layouts(path, max_bytes) if zipfile.is_zipfile(path) else {}
        is_excel = path.suffix.lower() != ".ods"
        with CalamineWorkbook.from_path(path) as workbook:
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=is_excel)
                rows = sheet.to_python(skip_empty_area=False)
                layout = layouts.get(name, _SheetLayout())
                _apply_number_formats(rows, layout.number_formats)
                _fill_merged_cells(rows, sheet.merged_cell_ranges if is_excel else layout.merged_ranges)
                yield rows
    except (
        CalamineError,
        zipfile.BadZipFile,
        zlib.error,
        expat.ExpatError,
        EOFError,
        RuntimeError,
        ValueError,
    ) as error:
        raise HistozooError(f"{path} is not a readable workbook ({error}). Save it again.") from None


def _apply_number_formats(rows: list[list[Any]], number_formats: dict[CellIndex, NumberFormat]) -> None:
    for (row, column), (prefix, digit_count, suffix) in number_formats.items():
        value = rows[row][column] if 0 <= row < len(rows) and column < len(rows[row]) else None
        if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0 and value.is_integer():
            rows[row][column] = f"{prefix}{int(value):0{digit_count}}{suffix}"


def _fill_merged_cells(rows: list[list[Any]], merged_ranges: list[tuple[CellIndex, CellIndex]]) -> None:
    """Copy each value down its first column only, so that a merged title does not become several column names."""
    has_values = [row.count("") < len(row) for row in rows]
    next_rows: dict[int, int] = {}
    for (top, column), (bottom, _) in sorted(merged_ranges):
        if next_rows.get(column, 0) <= top < len(rows) and column < len(rows[top]):  # overlapping ranges are invalid
            next_rows[column] = bottom + 1
            for row in range(top + 1, min(bottom + 1, len(rows))):
                if has_values[row]:
                    rows[row][column] = rows[top][column]


def _read_layouts(path: Path, max_bytes: int) -> dict[str, _SheetLayout]:
    """Read each sheet's layout by its name, and reject a workbook that is over a limit."""
    with zipfile.ZipFile(path) as archive:
        entries = [
            entry
            for entry in archive.infolist()
            if entry.filename.lower().endswith((".xml", ".rels")) and entry.file_size
        ]
        if sum(entry.file_size for entry in entries) > max_bytes:
            raise HistozooError(
                f"{path} unpacks to over the limit of {max_bytes // 2**20} MB for a table. Save the sheet that is "
                "needed by itself."
            )
        parser = _LayoutParser()
        # Excel's sheets refer to its styles.
        for entry in sorted(entries, key=lambda entry: not entry.filename.lower().endswith("styles.xml")):
            with archive.open(entry) as text:
                parser.parse(text, PurePosixPath(entry.filename).name)
    if sum(layout.row_count * layout.column_count for _, layout in parser.layouts) > MAX_CELL_COUNT:
        largest_layout = max(
            (layout for _, layout in parser.layouts), key=lambda layout: layout.row_count * layout.column_count
        )
        raise HistozooError(
            f"{path} is over the limit of {MAX_CELL_COUNT:,} cells: a sheet reaches row {largest_layout.row_count:,} "
            f"and column {largest_layout.column_count:,}. Delete what lies beyond the table, or copy the table into a "
            "new workbook."
        )
    sheet_names = {parser.part_names.get(relation_id): name for relation_id, name in parser.sheet_names.items()}
    return {sheet_names.get(key, key): layout for key, layout in parser.layouts}


class _LayoutParser:
    """Collects the layouts of the sheets from the XML parts of a workbook."""

    def __init__(self) -> None:
        self.layouts: list[tuple[str, _SheetLayout]] = []
        """Each layout, with the name of its XML part in Excel or of its sheet in OpenDocument."""
        self.sheet_names: dict[str, str] = {}
        self.part_names: dict[str, str] = {}
        """`sheet_names` and `part_names` are keyed by Excel's relationship ID."""
        self._formats_by_id: dict[str, NumberFormat] = {}
        self._formats_by_style: dict[str, NumberFormat | None] = {}
        self._part_name = ""
        self._section = ""
        self._layout: _SheetLayout | None = None
        self._row = 0  # rows and columns count from 1
        self._column = 0
        self._number_format: NumberFormat | None = None
        self._is_number = False

    def parse(self, text: IO[bytes], part_name: str) -> None:
        self._part_name = part_name
        self._layout = None
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler = self._handle_element
        parser.CharacterDataHandler = self._handle_text if part_name == "content.xml" else None
        parser.ParseFile(text)

    def _handle_element(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        if tag == "sheetData" or name == "table:table":
            self._layout = _SheetLayout()
            self._row = 0
            self.layouts.append((attributes.get("table:name", self._part_name), self._layout))
        elif self._layout:
            self._handle_sheet_element(self._layout, tag, attributes)
        elif tag == "sheet":
            relation_id = next((value for key, value in attributes.items() if key.endswith(":id")), "")
            self.sheet_names[relation_id] = attributes.get("name", "")
        elif tag == "Relationship" and self._part_name == "workbook.xml.rels":
            self.part_names[attributes.get("Id", "")] = PurePosixPath(attributes.get("Target", "")).name
        elif tag in ("numFmts", "cellStyleXfs", "cellXfs", "dxfs"):
            self._section = tag
        elif tag == "numFmt" and self._section == "numFmts":
            if match := PADDED_FORMAT.fullmatch(attributes.get("formatCode", "")):
                prefix, suffix = (re.sub(r'["\\]', "", literal) for literal in (match[1], match[3]))
                if len(match[2]) > 1:  # a single 0 with text is a quantity and its unit
                    self._formats_by_id[attributes.get("numFmtId", "")] = prefix, len(match[2]), suffix
        elif tag == "xf" and self._section == "cellXfs":
            style_index = str(len(self._formats_by_style))
            self._formats_by_style[style_index] = self._formats_by_id.get(attributes.get("numFmtId", ""))

    def _handle_sheet_element(self, layout: _SheetLayout, tag: str, attributes: dict[str, str]) -> None:
        has_value = tag in ("v", "is")
        if tag in ("row", "table-row"):
            step = int(attributes.get("table:number-rows-repeated", 1))
            self._row = int(attributes.get("r", self._row + step))
            self._column = 0
        elif tag == "c":
            self._number_format = self._formats_by_style.get(attributes.get("s", ""))
            self._column += 1
            if cell_name := CELL_NAME.fullmatch(attributes.get("r", "")):
                self._row = int(cell_name[2])
                self._column = reduce(lambda total, letter: 26 * total + ord(letter) - 64, cell_name[1].upper(), 0)
        elif tag in ("table-cell", "covered-table-cell"):
            if (row_span := int(attributes.get("table:number-rows-spanned", 1))) > 1:
                layout.merged_ranges.append(((self._row - 1, self._column), (self._row + row_span - 2, self._column)))
            self._column += int(attributes.get("table:number-columns-repeated", 1))
            self._is_number = attributes.get("office:value-type") == "float"
            has_value = any(key.startswith("office:") for key in attributes)
        if has_value:
            layout.row_count = max(layout.row_count, self._row)
            layout.column_count = max(layout.column_count, self._column)
            if self._number_format:
                layout.number_formats[self._row - 1, self._column - 1] = self._number_format

    def _handle_text(self, text: str) -> None:
        """Infer the current cell's number format from `text`, the displayed value that OpenDocument stores."""
        if self._layout and self._is_number and (match := PADDED_TEXT.fullmatch(text)):
            self._layout.number_formats[self._row - 1, self._column - 1] = match[1], len(match[2]), ""
