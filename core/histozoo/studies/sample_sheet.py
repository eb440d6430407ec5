"""Each image's animal or patient, pixel size and other columns, stored as the sample sheet that the commands read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from histozoo.cohorts.design import PATIENT_COLUMN_PATTERN
from histozoo.datasets.grouping import parse_patient
from histozoo.slides.channel_sets.detection import list_channel_files
from histozoo.slides.discovery import make_image_key, make_slide_key, strip_extensions
from histozoo.slides.scenes import split_scene_path
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.tables.table import MISSING_IDENTIFIERS, Table, separate_words
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.files import write_table
from histozoo.utils.limits import check_mpp
from histozoo.utils.names import get_name_key, normalize_name

IMAGE_COLUMN = "slide"
MPP_COLUMN = "pixel size"
DEFAULT_GROUP_COLUMN = "group"
PAIRED_GROUP_COLUMN = "paired group"  # format 2's name for a column that has an animal in two groups

type Columns = Mapping[str, Mapping[Path, str]]


@dataclass(frozen=True)
class Row:
    animal: str
    """The animal or the patient."""
    group: str = ""
    """The value in the selected column of groups."""
    mpp: float | None = None


class StudySampleSheet:
    def __init__(self, path: Path, image_directory: Path, images: Sequence[Path]) -> None:
        self.path = path
        self._image_directory = image_directory
        self._selected_column_name: str | None = None
        rows = {image: Row(self._guess_animal(image)) for image in images}
        has_patients = any(_names_patients(row.animal) or "TCGA" in row.animal for row in rows.values())
        self._set_content(rows, {}, "patient" if has_patients else "animal")

    @property
    def groups(self) -> set[str]:
        return {get_name_key(row.group) for row in self.rows.values() if row.group}

    @property
    def unit_noun(self) -> str:
        return "patient" if _names_patients(self.unit_column_name) else "animal"

    def set_unit_noun(self, noun: str) -> None:
        """Rename the column of animals or patients to `noun`, and save the sample sheet."""
        self._reload()
        self._save_content(self.rows, self.columns, noun)

    def select_group_column(self, name: str | None) -> None:
        """Take the groups from the column `name`. If there is none, they are from the column with a usual name."""
        self._selected_column_name = name
        self._set_content(self.rows, self.columns, self.unit_column_name)

    def edit(self, images: Sequence[Path], **values: Any) -> None:
        """Set the `animal`, `group` or `mpp` of `images`, and save the sample sheet."""
        check_mpp(values.get("mpp"))
        self._reload()
        values = {name: normalize_name(value) if isinstance(value, str) else value for name, value in values.items()}
        if values.get("animal", "any").casefold() in MISSING_IDENTIFIERS:
            raise HistozooError(
                f"Each image needs a name for its {self.unit_noun}. If all are from different {self.unit_noun}s, use "
                "a different name for each."
            )
        rows = self.rows | {image: replace(self.rows[image], **values) for image in images}
        groups = {image: row.group for image, row in rows.items()}
        self._save_content(rows, {**self.columns, self.group_column_name: groups}, self.unit_column_name)

    def load(self, path: Path) -> list[str]:
        """Merge in the sample sheet at `path`, and save. Return the names in it that match no image."""
        sheet = SampleSheet(path, requires_patients=False)
        header = sheet.table.header
        if sum(map(bool, header)) < 2:
            raise HistozooError(
                f"{path} needs a column such as 'animal', 'patient', 'group' or 'pixel size', in addition to the "
                "image column."
            )
        is_own_file = path == self.path
        role_columns = sheet.image_column, sheet.patient_column, sheet.table.find_column("mpp")
        values_by_column = {
            name: sheet.get_values(index) for index, name in enumerate(header) if name and index not in role_columns
        }
        entries = dict[Path, tuple[Row, dict[str, str]]]()
        unmatched_names = []
        for line, name, images, animal, mpp in sheet.match_rows(self.rows):
            if not images:
                unmatched_names.append(name)
            values = {column_name: column[line] for column_name, column in values_by_column.items()}
            for image in images:
                entry = Row(animal or self.rows[image].animal, mpp=mpp or self.rows[image].mpp), values
                if entries.setdefault(image, entry) == entry:
                    continue
                if not (is_own_file and make_image_key(name) != make_slide_key(image) and list_channel_files(image)):
                    raise HistozooError(
                        f"{path}, line {line} contradicts an earlier line about {name}. Delete one of them."
                    )
                unmatched_names.append(name)  # an earlier version listed each channel file as an image
        if not entries and not is_own_file:
            raise HistozooError(f"{path} names none of the images:{format_bullets(unmatched_names, 3)}")
        columns = {} if is_own_file else {name: dict(column) for name, column in self.columns.items() if column}
        for name in values_by_column:
            stored_name = next((other for other in columns if get_name_key(other) == get_name_key(name)), name)
            columns.setdefault(stored_name, {}).update(
                (image, values[name]) for image, (_, values) in entries.items() if values[name]
            )
        rows = self.rows | {image: row for image, (row, _) in entries.items()}
        unit_column_name = self.unit_column_name if sheet.patient_column is None else header[sheet.patient_column]
        if is_own_file and entries.keys() == self.rows.keys() and not unmatched_names:
            self._set_content(rows, columns, unit_column_name)  # not saved, since Excel may have the file open
        else:
            self._save_content(rows, columns, unit_column_name)
        return unmatched_names

    def save(self) -> None:
        self._save_content(self.rows, self.columns, self.unit_column_name)

    def prepare_for_inference(self, alternative_path: Path) -> Path:
        """Return the sheet's path. If an animal is in two groups, which only `compare` accepts, write one without."""
        try:
            SampleSheet(self.path).get_treatments()
        except HistozooError:
            self._write_file(alternative_path, {})
            return alternative_path
        return self.path

    def _reload(self) -> None:
        if self.path.exists():
            self.load(self.path)  # another program may have changed it

    def _set_content(self, rows: Mapping[Path, Row], columns: Columns, unit_column_name: str) -> None:
        self.unit_column_name = unit_column_name
        self.columns: Columns = {
            self._make_unambiguous(name): {image: value for image, value in column.items() if value}
            for name, column in columns.items()
        }
        """The values of each further column by image, without the empty ones."""
        names = list(self.columns)
        treatment_index = Table(self.path, names, {}).find_column("treatment")
        default_name = DEFAULT_GROUP_COLUMN if treatment_index is None else names[treatment_index]
        candidates = self._selected_column_name, PAIRED_GROUP_COLUMN
        self.group_column_name = next((name for name in candidates if name and name in names), default_name)
        groups = self.columns.get(self.group_column_name, {})
        self.columns = {**self.columns, self.group_column_name: groups}
        self.rows = {image: replace(row, group=groups.get(image, "")) for image, row in rows.items()}

    def _make_unambiguous(self, name: str) -> str:
        """Return `name`, with a prefix if the commands would take it for the column of images, patients or sizes."""
        table = Table(self.path, [IMAGE_COLUMN, self.unit_column_name, MPP_COLUMN, name], {})
        try:
            is_ambiguous = [table.find_column(role) for role in ("image", "patient", "mpp")] != [0, 1, 2]
        except HistozooError:
            is_ambiguous = True
        return f"original {name}" if is_ambiguous else name

    def _save_content(self, rows: Mapping[Path, Row], columns: Columns, unit_column_name: str) -> None:
        previous_content = self.rows, self.columns, self.unit_column_name
        try:
            self._set_content(rows, columns, unit_column_name)
            self._write_file(self.path, self.columns)
        except BaseException:
            self._set_content(*previous_content)
            raise

    def _write_file(self, path: Path, columns: Columns) -> None:
        key_counts = Counter(map(make_slide_key, self.rows))
        table_rows = []
        for image, row in self.rows.items():
            # The prefix keeps a name from being read as a formula, or from matching an image in a subdirectory.
            prefix = f"./{self._image_directory.name}" if key_counts[make_slide_key(image)] > 1 else "."
            values = [column.get(image, "") for column in columns.values()]
            table_rows.append([f"{prefix}/{self._get_relative_name(image)}", row.animal, *values, row.mpp])
        write_table(path, [IMAGE_COLUMN, self.unit_column_name, *columns, MPP_COLUMN], table_rows)

    def _get_relative_name(self, image: Path) -> str:
        return image.relative_to(self._image_directory).as_posix()

    def _guess_animal(self, image: Path) -> str:
        """Guess the animal from the path. It includes the directories, since each may number its animals from 1."""
        file_path, scene = split_scene_path(image)
        *directory_names, name = (file_path if scene else image).relative_to(self._image_directory).parts
        parts = [
            *(directory_name for directory_name in directory_names if directory_name.casefold() != "images"),
            strip_extensions(name),
        ]
        for depth, part in enumerate(parts):
            if patient := parse_patient(part):
                return "/".join([*parts[:depth], patient])
        return "/".join(parts) if parts[-1].casefold() not in MISSING_IDENTIFIERS else name


def _names_patients(text: str) -> bool:
    return bool(PATIENT_COLUMN_PATTERN.search(separate_words(text)))
