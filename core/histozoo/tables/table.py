"""Finding the header and the columns of a table of images, labels or patients."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from histozoo.utils.errors import HistozooError
from histozoo.utils.limits import MPP_RANGE
from histozoo.utils.memory_paths import MemoryPath
from histozoo.utils.names import normalize_name
from histozoo.utils.raw_tables import (
    HEADER_SEARCH_ROWS,
    WORKBOOK_EXTENSIONS,
    RawTable,
    Rows,
    check_quotes,
    iter_raw_tables,
    normalize_column_name,
    select_data_rows,
)

EXTENSIONS = (".csv", ".tsv", ".txt", *WORKBOOK_EXTENSIONS)
MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "?")
MISSING_IDENTIFIERS = (*MISSING_VALUES, "null")  # as a class or a treatment, null is a genotype
PATIENT_WORDS = (
    *("patient", "animal", "subject", "participant", "donor", "mouse", "rat", "pup", "rabbit", "pig", "sheep"),
    *("monkey", "fish", "individual", "pat", "pt", "case"),
)
# Qualifiers that people add to a column name, as in "Animal No." and "Treatment (mg/kg)".
BRACKETS_PATTERN = r"\(.*\)|\[.*\]"
NUMBERING_PATTERN = r"\b(id|no|nr|n|num|number|code|name|identifier)\b"
QUALIFIER_PATTERNS = {
    "patient": f"{BRACKETS_PATTERN}|{NUMBERING_PATTERN}",
    "treatment": rf"{BRACKETS_PATTERN}|{NUMBERING_PATTERN}|\b[mun\u03bc]?g[ /]?(kg|ml)\b",
    "mpp": BRACKETS_PATTERN,
}

# The accepted column names for each role, as `normalize_column_name` returns them. Earlier names take precedence.
COLUMN_NAMES_BY_ROLE = {
    "image": (
        *("path", "filepath", "imagepath", "filename", "file", "image", "imagefile", "imagename", "imageid"),
        *("slide", "slidename", "slideid", "photo", "tile", "name", "slidefile", "slideno", "slidenumber"),
    ),
    "label": ("label", "class", "classname", "grade", "diagnosis", "category"),
    "annotations": ("annotations", "annotationfile", "geojson"),
    "patient": tuple(word + ending for word in PATIENT_WORDS for ending in ("", "id")),
    "treatment": (
        *("treatment", "treatmentgroup", "condition", "experimentalgroup", "group", "arm", "genotype", "dose"),
        "cohort",
    ),
    "mpp": (
        "mpp",
        "umpx",
        "umperpx",
        "umpixel",
        "umperpixel",
        "micronsperpixel",
        "pixelsize",
        "pixelsizeum",
        "pixelsizeumpx",
        "resolutionumpx",
        "resolutionumpixel",
    ),
}


def separate_words(column_name: str) -> str:
    """Return `column_name` in lower case, with spaces where underscores and camel case separate words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", column_name).casefold()


class FrameContent(NamedTuple):
    """The value of the `MemoryPath` of a DataFrame."""

    raw_table: RawTable
    images: Mapping[str, Path]
    """The image arrays, by the text that stands for each in `raw_table`."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: Mapping[int, list[str]]
    """The rows below the header that hold anything, by line number and as long as the header."""
    array_images: Mapping[str, Path] = field(default_factory=dict)
    """The image arrays of a DataFrame, by the text that stands for each in `rows`."""

    @property
    def directory(self) -> Path:
        """The base of the table's relative paths. For a DataFrame it is the working directory."""
        return Path() if isinstance(self.path, MemoryPath) else self.path.parent

    def find_column(self, role: str, column_name: str | None = None) -> int | None:
        """Return the index of the column `column_name`, or by default of one with an accepted name for `role`."""
        if column_name:  # it keeps its punctuation, or a regular expression could pass for one
            expected_name, *exact_names = (
                re.sub(r"[\s_]", "", normalize_name(text).casefold()) for text in (column_name, *self.header)
            )
            searches = [(expected_name, exact_names)]
        else:
            exact_names = list(map(normalize_column_name, self.header))
            stripped_names = [
                normalize_column_name(re.sub(QUALIFIER_PATTERNS.get(role, ""), "", separate_words(text)))
                for text in self.header
            ]
            searches = [
                (name, candidates)
                for name in COLUMN_NAMES_BY_ROLE[role]
                for candidates in (exact_names, stripped_names)
            ]
        for name, candidates in searches:
            match [index for index, candidate in enumerate(candidates) if name and candidate == name]:
                case [index]:
                    return index
                case [first, second, *_]:
                    quoted_names = "' and '".join(dict.fromkeys([self.header[first], self.header[second]]))
                    raise HistozooError(f"{self.path} has two columns called '{quoted_names}'. Rename one.")
        return None

    def get_required_values(self, column: int, missing_values: Sequence[str] = MISSING_IDENTIFIERS) -> dict[int, str]:
        """Return the values of `column` by line number. Raise if one is in `missing_values`."""
        for line, row in self.rows.items():
            if row[column].casefold() in missing_values:
                raise HistozooError(
                    f"{self.path}, line {line} ({', '.join(filter(None, row))}) has no value in the column "
                    f"'{self.header[column]}'. Fill it in, or remove the line."
                )
        return {line: row[column] for line, row in self.rows.items()}

    def parse_mpps(self) -> dict[int, float]:
        """Return the pixel size in um/px by line number, for the rows that state one."""
        column = self.find_column("mpp")
        mpps = {}
        for line, row in self.rows.items():
            if column is not None and row[column].casefold() not in MISSING_IDENTIFIERS:
                try:
                    mpps[line] = float(row[column].replace(",", "."))
                except ValueError:
                    mpps[line] = 0
                if not MPP_RANGE[0] <= mpps[line] <= MPP_RANGE[1]:
                    raise HistozooError(
                        f"{self.path}, line {line}: '{row[column]}' is not a valid pixel size. Write um/px as a plain "
                        f"number from {MPP_RANGE[0]:g} to {MPP_RANGE[1]:g}."
                    )
        return mpps


def read_table(path: Path, required_columns: Sequence[Mapping[str, str | None]]) -> Table:
    """Read the table whose header has one of the sets in `required_columns`, each as {role: column name or None}.

    Titles above the header, empty rows, stray spaces and the choice of separator make no difference.
    """
    array_images = {}
    if isinstance(path, MemoryPath):
        raw_tables = [path.value.raw_table]
        array_images = path.value.images
    elif path.is_file():
        raw_tables = list(iter_raw_tables(path))
    else:
        raise HistozooError(f"The table {path} does not exist. Check the path.")
    tables = filter(None, (_find_table(path, raw_table, required_columns) for raw_table in raw_tables))
    if table := next(tables, None):
        if path.suffix.lower() in WORKBOOK_EXTENSIONS and next(tables, None):
            raise HistozooError(f"{path} has several sheets with these columns. Join them, or save one by itself.")
        if not table.rows:
            raise HistozooError(f"{path} has a header and no rows.")
        return replace(table, array_images=array_images)
    top_rows = [
        (list(filter(None, row)), raw_table)
        for raw_table in raw_tables
        for row in islice(raw_table.rows.values(), HEADER_SEARCH_ROWS)
    ]
    widest_row, raw_table = max(top_rows, key=lambda top: len(top[0]), default=([], RawTable(Rows({}))))
    check_quotes(path, raw_table)
    expected_columns = " and ".join(f"'{column_name or role}'" for role, column_name in required_columns[0].items())
    raise HistozooError(
        f"{path} needs the columns {expected_columns}, and has: {', '.join(widest_row)[:300] or 'none'}."
    )


def _find_table(path: Path, raw_table: RawTable, required_columns: Sequence[Mapping[str, str | None]]) -> Table | None:
    for index, header in enumerate(islice(raw_table.rows.values(), HEADER_SEARCH_ROWS)):
        table = Table(path, header, {})
        if any(
            all(table.find_column(*requirement) is not None for requirement in option.items())
            for option in required_columns
        ):
            return Table(path, header, select_data_rows(path, raw_table, index))
    return None
