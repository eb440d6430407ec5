"""The record that `embed` returns for each slide. The feature file stores it too, for later runs."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue, ValidationError

from histozoo.results.directories import ResultLayout, describe_key_mismatch
from histozoo.results.feature_writers.registry import FeatureFormat
from histozoo.results.summary import RESULT_FORMAT_VERSION, ResultKey, SlideMetadata
from histozoo.utils.errors import HistozooError
from histozoo.utils.geometry import PatchSpec
from histozoo.utils.notebook import DisplayMixin, TableData

COLUMNS = ("name", "slide", "status", "message", "file", "rows", "features", "model", "mpp", "mpp_source")
MAGNIFICATION_TIMES_MPP = 10  # TRIDENT's convention


class Embedding(SlideMetadata):
    """The record of one slide's features."""

    rows: int = 0
    """The number of tiles or cells in the file."""
    features: int = 0
    patch: PatchSpec | None = None
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    image_digest: str | None = Field(None, repr=False)
    image_sketch: list[float] = Field(default_factory=list, repr=False)
    """The slide's perceptual hash, by which a model that is trained on this file recognises copies of the slide."""
    file: Path | None = Field(None, exclude=True)

    def build_clam_attributes(self) -> dict[str, dict[str, Any]]:
        """Describe the patches at full resolution, the one way in which CLAM and TRIDENT both cut the same tissue.

        CLAM reads `patch_size` px of `patch_level`, and TRIDENT that many at `target_magnification`.
        """
        assert self.patch
        size = (self.width, self.height)
        overlap = self.run and self.run.settings.get("overlap")
        magnification = self.mpp and max(round(MAGNIFICATION_TIMES_MPP / self.mpp), 1)
        coords = {
            "name": self.name,
            "patch_size": self.tile_width,
            "patch_level": 0,
            "downsample": (1.0, 1.0),
            "level_dim": size,
            "downsampled_level_dim": size,
            "patch_size_level0": self.tile_width,
            "patch_height_level0": self.tile_height,
            "level0_magnification": magnification,
            "target_magnification": magnification,
            "level0_width": self.width,
            "level0_height": self.height,
            "level0_mpp": self.mpp,
            "overlap": _compute_overlap_px(self.tile_width or 0, overlap if isinstance(overlap, float) else 0),
        }
        features = {
            "name": self.name,
            "encoder": self.model,
            "input_size": self.patch.size,
            "mpp": self._compute_input_mpp(),
        }
        attributes_by_dataset: dict[str, Mapping[str, object]] = {"coords": coords, "features": features}
        return {
            name: {key: value for key, value in attributes.items() if value is not None}
            for name, attributes in attributes_by_dataset.items()
        }

    def _compute_input_mpp(self) -> float | None:
        return self.mpp * self.tile_height / self.patch.height if self.mpp and self.tile_height and self.patch else None


class Embeddings(list[Embedding], DisplayMixin):
    """The record of each slide."""

    def _get_table(self) -> TableData:
        return COLUMNS, [[getattr(embedding, name) for name in COLUMNS] for embedding in self]

    def _render_plots(self) -> list[bytes]:
        return []


def read_embedding(file_format: FeatureFormat, file: Path) -> Embedding | None:
    with suppress(ValidationError):
        return Embedding.model_validate_json(file_format.read_record(file) or "").model_copy(
            update={"file": file.absolute()}
        )
    return None


def get_layout(file_format: FeatureFormat) -> ResultLayout:
    return ResultLayout(file_format.suffix, partial(read_embedding, file_format))


def read_finished_embedding(file_format: FeatureFormat, file: Path, key: ResultKey) -> Embedding | None:
    """Return the record in `file` if it has `key` and is complete. Raise for a file with other content."""
    if not file.exists():
        return None
    stored_record = read_embedding(file_format, file)
    if not (stored_record and stored_record.run):
        description = "no features that histozoo wrote, or is damaged"
    elif stored_record.format_version != RESULT_FORMAT_VERSION:
        description = "a result of another version of histozoo"
    elif stored_record.run != key:
        description = describe_key_mismatch(stored_record.run, key)
    else:
        return None if stored_record.status == "incomplete" else stored_record
    raise HistozooError(f"{file} holds {description}. Choose another output directory, or replace it with --overwrite.")


def _compute_overlap_px(tile_size_px: int, overlap_fraction: float) -> int:
    return tile_size_px - max(round(tile_size_px * (1 - overlap_fraction)), 1)
