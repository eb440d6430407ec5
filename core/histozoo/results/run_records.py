"""What a results directory retains of a run's other inputs, which validation needs later."""

import csv
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from histozoo.model.card import Box, Card
from histozoo.results.directories import WORK_DIRECTORY_NAME
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import write_atomically

SAMPLE_SHEET_NAME = "sample-sheet"  # with no extension, since its text is not escaped for spreadsheets


class TrainingImages(BaseModel):
    """The fields of a card that identify its training images, since the model file may be unavailable later."""

    image_hashes: list[str] = []
    image_sketches: list[str] = []
    slide_fingerprints: list[str] = []
    annotated_boxes: dict[str, list[Box]] = {}

    @classmethod
    def save(cls, card: Card | None, results_directory: Path, model_digest: str) -> None:
        path = _get_training_path(results_directory, model_digest)
        if not path.exists():
            with write_atomically(path) as temporary_path:
                fields = {name: getattr(card, name) for name in Card.HASH_FIELDS if card}
                temporary_path.write_text(cls(**fields).model_dump_json(), encoding="utf-8")

    @classmethod
    def read(cls, results_directory: Path, model_digest: str) -> Self:
        try:
            return cls.model_validate_json(_get_training_path(results_directory, model_digest).read_bytes())
        except OSError, ValidationError:
            raise HistozooError(
                f"{results_directory} does not record which images its model was trained on. Repeat the command that "
                "wrote it."
            ) from None


def save_sample_sheet(results_directory: Path, sample_sheet: SampleSheet) -> None:
    """Store the columns of slides, animals and treatments, and no other."""
    candidates = sample_sheet.image_column, sample_sheet.patient_column, sample_sheet.treatment_column
    columns = [column for column in candidates if column is not None]
    table = sample_sheet.table
    with (
        write_atomically(results_directory / WORK_DIRECTORY_NAME / SAMPLE_SHEET_NAME) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file).writerows([row[column] for column in columns] for row in (table.header, *table.rows.values()))


def find_sample_sheet(results_directory: Path) -> SampleSheet | None:
    """Return the sample sheet that was last given with `--samples` for these results."""
    path = results_directory / WORK_DIRECTORY_NAME / SAMPLE_SHEET_NAME
    return SampleSheet(path) if path.is_file() else None


def _get_training_path(results_directory: Path, model_digest: str) -> Path:
    return results_directory / WORK_DIRECTORY_NAME / f"{model_digest[:24]}.training.json"
