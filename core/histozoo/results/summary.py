"""The summary of a run on one slide: its statistics, and what it was run with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, JsonValue

from histozoo.model.card import Card, Scores
from histozoo.model.terms import format_stain_warning
from histozoo.results.statistics import RegionStatistics, build_statistics_table
from histozoo.slides.calibration_record import CalibrationRecord
from histozoo.utils.colours import Colour
from histozoo.utils.notebook import DisplayMixin, TableData

# It increases whenever the same run gives other numbers. Format 1 omits out-of-distribution cells from the counts,
# and format 2 has no calibration.
RESULT_FORMAT_VERSION = 3
SLIDE_COLUMNS = ("name", "slide", "status", "message", "model", "mpp", "mpp_source")
MAX_DISPLAYED_OVERVIEWS = 4
# These settings hold the hash of a file that differs between slides.
PER_SLIDE_FILE_SETTINGS = ("mask", "roi", "detections", "corrections")


class ResultKey(BaseModel):
    """Everything that a result depends on. A result is reused only if its key is equal."""

    model_sha256: str
    slide_fingerprint: str
    settings: dict[str, JsonValue]

    @property
    def shared_settings(self) -> dict[str, JsonValue]:
        """The settings that must agree for results to be pooled: all but each slide's pixel size and files."""
        file_keys = (key for key in PER_SLIDE_FILE_SETTINGS if self.settings.get(key) not in (None, "auto", "none"))
        return {**self.settings, **dict.fromkeys(file_keys, "from a file"), "mpp": None, "model": self.model_sha256}


class ModelMetadata(BaseModel):
    """The fields of the card that a methods paragraph needs, since the model file may be unavailable by then."""

    method: str
    mpp: float | None
    detector: dict[str, JsonValue] | None
    scores: Scores | None
    citation: str
    aggregator: str | None = None
    stain: str = Field("", exclude_if=lambda stain: not stain)

    @classmethod
    def from_card(cls, card: Card) -> Self:
        aggregator_settings = card.settings.get("aggregator")
        aggregator = str(aggregator_settings.get("name")) if isinstance(aggregator_settings, dict) else None
        card_fields = {name: getattr(card, name) for name in ("method", "detector", "scores", "citation", "stain")}
        return cls(mpp=card.patch.mpp, aggregator=aggregator, **card_fields)


class SlideMetadata(BaseModel):
    format_version: int = RESULT_FORMAT_VERSION
    status: Literal["done", "empty", "incomplete", "unfinished", "failed"]
    """`empty`: no tissue. `incomplete`: some tiles could not be read. The last two have no result."""
    message: str = ""
    name: str
    """The name of the slide's result directory."""
    slide: str
    width: int | None = None
    height: int | None = None
    mpp: float | None = None
    mpp_source: str | None = None
    calibration: CalibrationRecord | None = None
    model: str | None = None
    model_facts: ModelMetadata | None = None
    was_trained_on: bool = Field(False, exclude_if=lambda value: not value)
    """Whether the model was trained on this slide's slide-level label."""
    class_colours: dict[str, Colour] = {}
    run: ResultKey | None = None
    level: int | None = None
    resampled: bool | None = None
    tile_width: int | None = None
    tile_height: int | None = None
    provider: str | None = None
    device: str | None = None
    """`cpu` or `cuda`, or both if the chunks ran on both."""
    precision: str | None = None
    histozoo_version: str | None = None
    seconds: dict[str, float] = {}


class SlideSummary(RegionStatistics, SlideMetadata, DisplayMixin):
    """The content of `summary.json`. As a DataFrame it has a row for each class, of the slide and of each region."""

    regions: dict[str, RegionStatistics] = {}
    has_ood_regions: bool = Field(False, exclude_if=lambda value: not value)
    """Whether the regions are the classes of a result that is mostly out of distribution."""
    folder: Path | None = Field(None, exclude=True, repr=False)
    """The result directory."""

    @property
    def warnings(self) -> list[str]:
        """The warnings that must accompany the statistics."""
        messages = [self.message, self.ood_warning, self.stain_warning, self.region_warning]
        if self.format_version == 1 and self.unfamiliar_cells:
            messages.append(
                f"An earlier histozoo left {self.unfamiliar_cells:,} out-of-distribution cells uncounted. Run it again."
            )
        return list(filter(None, messages))

    @property
    def stain_warning(self) -> str:
        """A warning if the image's colours do not suit the model or the measurement of DAB, or else empty."""
        if self.stain_text and self.calibration and self.calibration.stain == "other":
            return "Its colours are not those of haematoxylin and DAB. Check the stain and the overview."
        if self.mostly_unfamiliar and self.model_facts and self.model_facts.stain:
            return self.model_stain_warning or f"The model was made for {self.model_facts.stain}."
        return self.model_stain_warning

    @property
    def model_stain_warning(self) -> str:
        """A warning if the image clearly has another stain than the model's card names, or else empty."""
        if not (self.model_facts and self.calibration):
            return ""
        return format_stain_warning(self.model_facts.stain, self.calibration.hue)

    @property
    def region_warning(self) -> str:
        return "Its regions come from a result that is mostly out-of-distribution." if self.has_ood_regions else ""

    def read_overviews(self) -> list[bytes]:
        """Read `overview.png`, if there is one."""
        return [path.read_bytes() for path in (self.folder.glob("overview.png") if self.folder else [])]

    def _render_plots(self) -> list[bytes]:
        return self.read_overviews()

    def _get_table(self) -> TableData:
        rows = [
            {"region": region, "class": name, **class_statistics.model_dump()}
            for region, statistics in {"": self, **self.regions}.items()
            for name, class_statistics in statistics.classes.items()
        ]
        return list(rows[0] if rows else ()), [list(row.values()) for row in rows]


class SlideSummaries(list[SlideSummary], DisplayMixin):
    """The summary of each slide. As a DataFrame it has the columns of `summary.csv`."""

    def _get_table(self) -> TableData:
        return build_slide_table(self)

    def _render_plots(self) -> list[bytes]:
        return [png for summary in self[:MAX_DISPLAYED_OVERVIEWS] for png in summary.read_overviews()]


def build_slide_table(summaries: Sequence[SlideSummary]) -> TableData:
    rows = [
        (
            [
                summary.name,
                summary.slide,
                summary.status,
                " ".join(summary.warnings),
                summary.model,
                summary.mpp,
                summary.mpp_source,
            ],
            summary,
        )
        for summary in summaries
    ]
    header, lines = build_statistics_table(SLIDE_COLUMNS, rows)
    calibrations = [summary.calibration.to_columns() if summary.calibration else {} for summary in summaries]
    names = [name for name in CalibrationRecord.model_fields if any(row.get(name) is not None for row in calibrations)]
    return [*header, *names], ([*line, *map(row.get, names)] for line, row in zip(lines, calibrations, strict=True))
