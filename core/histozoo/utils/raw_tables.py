"""Reading the values of CSV, TSV and Excel files, whatever their separator and layout."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from histozoo.utils.errors import HistozooError
from histozoo.utils.names import normalize_name
from histozoo.utils.text_encoding import decode_text
from histozoo.utils.workbooks import iter_sheets

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_TABLE_BYTES = 200 * 2**20
HEADER_SEARCH_ROWS = 50
# `str.splitlines` also splits at characters that a value may contain.
LINE_PATTERN = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
SENTINEL_LINE = "end of table"
INTEGRAL_FLOAT_PATTERN = re.compile(r"(?<![^\t])(\d++)\.0(?![^\t])")  # workbooks and data frames write patient 4 as 4.0
# The apostrophe that `open_csv_writer` puts before a value such as the genotype -/-, so that it is not a formula.
FORMULA_ESCAPE_PATTERN = re.compile(r"'(?<![^\t]')(?=[=+@-])")


class Rows(Mapping[int, list[str]]):
    """The values of each line, padded to `width`. They are stored joined by tabs, in an eighth of the memory."""

    def __init__(self, texts: dict[int, str], width: int = 0) -> None:
        self._texts = texts
        self._width = width

    def __getitem__(self, line: int) -> list[str]:
        values = self._texts[line].split("\t")
        return values + [""] * (self._width - len(values))

    def __iter__(self) -> Iterator[int]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def select_lines(self, lines: Iterable[int], width: int = 0) -> Rows:
        return Rows({line: self._texts[line] for line in lines}, width or self._width)


@dataclass(frozen=True)
class RawTable:
    """One candidate parse of a file: a workbook's sheet, or a text split at one separator."""

    rows: Rows
    """Keyed by the line number on which each row starts."""
    unclosed_quote_line: int | None = None
    """The line number of a quotation mark that would make one value of several rows."""


def normalize_column_name(column_name: str) -> str:
    """Return `column_name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", column_name.casefold().replace("\u03bc", "u"))


def select_data_rows(path: Path, raw_table: RawTable, header_index: int) -> Rows:
    """Return the non-empty rows below the header at `header_index`, padded to its width."""
    check_quotes(path, raw_table)
    data_lines = []
    lines = islice(raw_table.rows.items(), header_index, None)
    _, header = next(lines)
    for line, row in lines:
        if any(row[len(header) :]):
            raise HistozooError(f"{path}, line {line} has more values than the header. Put text in quotes.")
        if any(row) and row != header:
            data_lines.append(line)
    return raw_table.rows.select_lines(data_lines, len(header))


def check_quotes(path: Path, raw_table: RawTable) -> None:
    if raw_table.unclosed_quote_line:
        raise HistozooError(
            f'{path}, line {raw_table.unclosed_quote_line} has a quote (") that is not closed on that line, and '
            "would make one value of the rows after it. Remove or close it."
        )


def iter_raw_tables(path: Path, max_bytes: int | None = None) -> Iterator[RawTable]:
    """Yield each sheet of a workbook, or a text split at each separator. `max_bytes` truncates a text."""
    if max_bytes is None and path.stat().st_size > MAX_TABLE_BYTES:
        raise HistozooError(f"{path} is over the limit of {MAX_TABLE_BYTES // 2**20} MB for a table.")
    if path.suffix.lower() in WORKBOOK_EXTENSIONS:
        for sheet in iter_sheets(path, MAX_TABLE_BYTES):
            yield build_raw_table(sheet)
        return
    with path.open("rb") as file:
        lines = LINE_PATTERN.findall(decode_text(file.read(max_bytes)))
        if file.read(1):
            del lines[-1:]  # the last line may be incomplete
    yield from (_parse_delimited(lines, separator) for separator in ",;\t|")


def build_raw_table(rows: Iterable[Sequence[object]]) -> RawTable:
    """Build the raw table of a workbook's sheet or of a DataFrame. Empty rows are omitted."""
    return RawTable(Rows({line: _join_values(row) for line, row in enumerate(rows, 1) if row.count("") < len(row)}))


def _parse_delimited(lines: list[str], separator: str) -> RawTable:
    """Parse `lines`. A quoted value may span lines; it counts as unclosed if it never ends or they look like rows."""
    reader = csv.reader([*lines, SENTINEL_LINE], delimiter=separator, skipinitialspace=True)
    rows = dict[int, str]()
    parsed_line_count = 0
    width = 1
    with suppress(csv.Error):  # a value that exceeds the field size limit
        for row in reader:
            if parsed_line_count == len(lines):
                return RawTable(Rows(rows))
            if reader.line_num > parsed_line_count + 1:
                row_like_count = sum(
                    line.count(separator) >= max(width - 1, 1) for line in lines[parsed_line_count : reader.line_num]
                )
                if row_like_count > 1 or reader.line_num > len(lines):
                    break
            rows[parsed_line_count + 1] = _join_values(row)
            parsed_line_count = reader.line_num
            width = max(width, len(row))
    return RawTable(Rows(rows or {1: _join_values(lines[0].split(separator))}), parsed_line_count + 1)


def _join_values(values: Iterable[object]) -> str:
    """Normalize `values`, which removes any tab from them, and join them by tabs."""
    text = "\t".join([normalize_name(str(value)) for value in values])
    return FORMULA_ESCAPE_PATTERN.sub("", INTEGRAL_FLOAT_PATTERN.sub(r"\1", text))
