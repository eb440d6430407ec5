"""The sample sheet: each image's patient or animal, treatment and pixel size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from histozoo.slides.channel_sets.detection import find_channel_sets
from histozoo.slides.discovery import scenes_in
from histozoo.slides.formats.registry import IMAGE_EXTENSIONS
from histozoo.tables.image_index import ImageIndex
from histozoo.tables.table import MISSING_IDENTIFIERS, MISSING_VALUES, Table, read_table
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.names import canonicalize_names, get_name_key


class SampleRow(NamedTuple):
    line: int
    image_name: str
    """As typed in the sheet."""
    images: list[Path]
    """The images that `image_name` matches: none, one, or the scenes of one file."""
    patient: str
    """As typed in the sheet, or empty if it is blank."""
    mpp: float | None


@dataclass(frozen=True)
class SampleAssignments:
    """What a sample sheet states about a set of images."""

    patients: dict[Path, str] = field(default_factory=dict)
    mpps: dict[Path, float] = field(default_factory=dict)
    unmatched_patients: dict[str, str] = field(default_factory=dict)
    """The patient of each image name that matches none of the images."""


@dataclass(frozen=True)
class SampleSheet:
    """A sample sheet, which is parsed once, on first use."""

    path: Path
    patient_column_name: str | None = None
    """By default the column is found by its usual names."""
    requires_patients: bool = True

    def with_patient_column(self, column_name: str | None) -> Self:
        """Return the sheet with `column_name` as the column of patients. The header row is found by that name."""
        return self if column_name == self.patient_column_name else replace(self, patient_column_name=column_name)

    @cached_property
    def table(self) -> Table:
        required_columns: dict[str, str | None] = {"image": None}
        if self.requires_patients:
            required_columns["patient"] = self.patient_column_name
        return read_table(self.path, [required_columns])

    @cached_property
    def image_column(self) -> int:
        column = self.table.find_column("image")
        assert column is not None
        return column

    @cached_property
    def patient_column(self) -> int | None:
        return self.table.find_column("patient", self.patient_column_name)

    @cached_property
    def treatment_column(self) -> int | None:
        return self.table.find_column("treatment")

    @property
    def treatment_column_name(self) -> str | None:
        return None if self.treatment_column is None else self.table.header[self.treatment_column]

    @cached_property
    def mpps_by_line(self) -> dict[int, float]:
        return self.table.parse_mpps()

    @cached_property
    def _raw_patients_by_line(self) -> dict[int, str]:
        """Each patient as typed. A blank value is empty."""
        return self.get_values(self.patient_column, MISSING_IDENTIFIERS)

    @cached_property
    def patients_by_line(self) -> dict[int, str]:
        """Each patient has one spelling. A blank value is empty."""
        return unify_spelling(self._raw_patients_by_line)

    def get_values(self, column: int | None, blanks: Sequence[str] = MISSING_VALUES) -> dict[int, str]:
        """Return the value of `column` by line number. It is empty if it is in `blanks`, or if `column` is None."""
        if column is None:
            return dict.fromkeys(self.table.rows, "")
        return {line: "" if row[column].casefold() in blanks else row[column] for line, row in self.table.rows.items()}

    def match_rows(self, images: Iterable[Path]) -> Iterator[SampleRow]:
        """Yield each row with those of `images` that it names."""
        mpps = self.mpps_by_line
        patients = self._raw_patients_by_line
        index = ImageIndex(images)
        for line, name in self.table.get_required_values(self.image_column).items():
            matches = index.find(name)
            if len({image.absolute().parent for image in matches}) > 1:
                raise HistozooError(
                    f"{self.path}, line {line}: '{name}' fits {matches[0]} and {matches[-1]}. Add its directory."
                )
            yield SampleRow(line, name, matches, patients[line], mpps.get(line))

    def assign_images(self, images: Iterable[Path]) -> SampleAssignments:
        """Return the patients and pixel sizes of `images`. Raise if rows conflict, or if none names one of them."""
        assignments = SampleAssignments()
        for row in self.match_rows(images):
            patient = self.patients_by_line[row.line]
            if not patient:
                continue
            if not row.images:
                assignments.unmatched_patients[row.image_name] = patient
            prefix = f"{self.path}, line {row.line} gives {row.image_name}"
            for image in row.images:
                earlier_patient = assignments.patients.setdefault(image, patient)
                if earlier_patient != patient:
                    raise HistozooError(f"{prefix} to {patient}, and an earlier line to {earlier_patient}.")
                if row.mpp is not None and assignments.mpps.setdefault(image, row.mpp) != row.mpp:
                    raise HistozooError(f"{prefix} another pixel size than an earlier line.")
        if not assignments.patients:
            column_name = self.table.header[self.image_column]
            raise HistozooError(
                f"{self.path} names none of the images. Its column '{column_name}' must hold file names."
            )
        return assignments

    def assign_all_images(self, images: Sequence[Path]) -> SampleAssignments:
        """Like `assign_images`, but raise if an image has no patient, since pooling would omit it."""
        assignments = self.assign_images(images)
        if missing := [image.name for image in images if image not in assignments.patients]:
            raise HistozooError(f"{self.path} gives no patient for {len(missing)} images:{format_bullets(missing, 5)}")
        return assignments

    def get_treatments(self) -> dict[str, str]:
        """Return each animal's treatment by its normalised name. Raise if an animal has two."""
        if self.treatment_column is None:
            return {}
        animals = self._raw_patients_by_line
        values = self.get_values(self.treatment_column)
        stated_treatments = {line: value for line, value in values.items() if value and animals[line]}
        treatments = dict[str, str]()
        for line, treatment in unify_spelling(stated_treatments).items():
            earlier_treatment = treatments.setdefault(get_name_key(animals[line]), treatment)
            if earlier_treatment != treatment:
                raise HistozooError(
                    f"{self.path}, line {line} gives {animals[line]} the treatment {treatment}, after "
                    f"{earlier_treatment}. Correct it, or if one animal had both, leave out --samples here and give "
                    "the sheet to `histozoo compare`."
                )
        return treatments

    def find_missing_images(self, image_names: Iterable[str], images: Iterable[Path]) -> dict[str, str]:
        """Return an error message for each of `image_names` that matches no file in the directories of `images`.

        The other names are of images that exist and were not selected.
        """
        image_names = list(image_names)
        if not image_names:
            return {}
        files = [
            path
            for directory in {image.absolute().parent for image in images}
            for path in directory.glob("*")
            if path.name.lower().endswith(IMAGE_EXTENSIONS)
        ]
        channel_sets = find_channel_sets(files)
        index = ImageIndex({scene for path in files for scene in scenes_in(channel_sets.get(path, path))})
        return {
            name: f"{name} is listed in {self.path}, but is not among the slides. Add the file, or remove its line."
            for name in image_names
            if not index.find(name)
        }


def unify_spelling(values: dict[int, str]) -> dict[int, str]:
    """Give values that differ only in letter case or spaces one spelling."""
    spellings = canonicalize_names(values.values())
    return {line: spellings[value] for line, value in values.items()}
