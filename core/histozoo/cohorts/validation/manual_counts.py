"""People's counts: the numbers in `frames.csv`, and the points that are saved beside each frame's image."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from histozoo.annotations.formats.registry import EXTENSIONS
from histozoo.annotations.matching import AnnotationIndex
from histozoo.annotations.reading import read_annotations
from histozoo.annotations.shapes import Drawn
from histozoo.cells.matching import match_points
from histozoo.cohorts.validation.record import FRAME_TABLE, Frame, Sampling, StoredRecord
from histozoo.tables.table import MISSING_VALUES, Table, read_table
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.files import write_table
from histozoo.utils.names import get_name_key

POSITION_COLUMNS = ("x", "y", "width", "height")
SKIP_COLUMN = "skipped"
NOT_SKIPPED_VALUES = (*MISSING_VALUES, "no", "n", "false", "0")
NOT_COUNTED = "not counted"
COUNTING_LOG = "counting.json"
COUNT_PATTERN = re.compile(r"([0-9]{1,6})([.,]0{0,2})?")
COUNTER_PATTERN = re.compile(r"(counter|type) ([0-9]{1,3})")
MAX_STRAY_FRACTION = 0.03


class ManualCount(BaseModel):
    counts: list[int] | None = None
    """For each class. None if the frame was skipped."""
    points: list[tuple[float, float, int]] | None = None
    """The x and y on the slide and the class index of each marked cell or test point, unless numbers were typed."""
    ignored_point_count: int = 0
    """The number of further points, which are outside the frame or the region."""
    skip_reason: str = ""
    saw_detections: bool = False
    """Whether napari showed the automatic detections, which the frame's image never does."""


class CountingLog(StoredRecord):
    """What napari records beside the points, by frame name."""

    saw_detections: dict[str, bool] = Field(default_factory=dict)
    skip_reasons: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def from_directory(cls, directory: Path) -> CountingLog:
        return cls.read(directory / COUNTING_LOG, "sample-frames") if (directory / COUNTING_LOG).exists() else cls()


@dataclass(frozen=True)
class TypedRow:
    counts: list[int] | None
    skip_reason: str


def append_to_frame_table(directory: Path, sampling: Sampling, start: int) -> None:
    """Add rows for the frames from the index `start` on. Every existing row and column is kept."""
    point_columns = ["points"] if sampling.is_point_counting else []
    header = ["frame", "slide", *POSITION_COLUMNS, *sampling.manual_columns, *point_columns, SKIP_COLUMN]
    table = _read_frame_table(directory, sampling) if start else Table(directory / FRAME_TABLE, header, {})
    rows = [*table.rows.values()]
    for frame in sampling.frames[start:]:
        values = {"frame": frame.name, "slide": sampling.slides[frame.slide].path, "points": len(frame.detections)}
        values |= {name: getattr(frame, name) for name in POSITION_COLUMNS}
        rows.append([str(values.get(get_name_key(name), "")) for name in table.header])
    write_table(directory / FRAME_TABLE, table.header, rows)


def read_manual_counts(directory: Path, sampling: Sampling) -> dict[str, ManualCount]:
    """Return the count of each frame, by its name."""
    typed_rows = read_typed_rows(directory, sampling)
    point_files = find_point_files(directory, sampling)
    log = CountingLog.from_directory(directory)
    skip_reasons = {name: row.skip_reason or log.skip_reasons.get(name, "") for name, row in typed_rows.items()}
    frame_points = {
        frame.name: points
        for frame in sampling.frames
        if frame.name in point_files
        and not skip_reasons[frame.name]
        and (points := read_frame_points(point_files[frame.name], frame, sampling)) is not None
    }
    marked_frames = [frame for frame in sampling.frames if frame.name in frame_points]
    # Points beyond the exclusion lines show that every visible cell was marked, so that its position decides.
    stray_count = sum(int(_find_strays(frame_points[frame.name], frame).sum()) for frame in marked_frames)
    has_marked_all = stray_count > MAX_STRAY_FRACTION * sum(map(len, frame_points.values()))
    manual_counts = {}
    for frame in sampling.frames:
        count = ManualCount(saw_detections=log.saw_detections.get(frame.name, False))
        typed_counts = typed_rows[frame.name].counts
        if skip_reasons[frame.name]:
            count.skip_reason = skip_reasons[frame.name]
        elif (points := frame_points.get(frame.name)) is not None:
            check_points(points, frame, sampling, point_files[frame.name])
            if sampling.is_point_counting:
                points[:, :2] = frame.detection_array[_match_test_points(points, frame), :2]
            else:
                points = _select_cells(points, frame, has_marked_all)
            count.ignored_point_count = len(frame_points[frame.name]) - len(points)
            count.points = [(x, y, int(label)) for x, y, label in points.tolist()]
            count.counts = np.bincount(points[:, 2].astype(int), minlength=len(sampling.class_names)).tolist()
            if typed_counts not in (None, count.counts):
                raise HistozooError(
                    f"{directory / FRAME_TABLE} gives {frame.name} the counts {typed_counts}, but "
                    f"{point_files[frame.name]} gives it {count.counts}. Remove the one that is wrong."
                )
        elif typed_counts is not None:
            count.counts = typed_counts
        elif sampling.is_point_counting and not frame.detections:
            count.counts = [0] * len(sampling.class_names)
        else:
            count.skip_reason = NOT_COUNTED
        manual_counts[frame.name] = count
    return manual_counts


def read_typed_rows(directory: Path, sampling: Sampling) -> dict[str, TypedRow]:
    """Read `frames.csv`, which must have one row for each frame, at its sampled position."""
    table = _read_frame_table(directory, sampling)
    names = ["frame", *POSITION_COLUMNS, *sampling.manual_columns, SKIP_COLUMN]
    columns = {name: column for name in names if (column := table.find_column(name, name)) is not None}
    frames = {frame.name: frame for frame in sampling.frames}
    typed_rows = {}
    for line, row in table.rows.items():
        values = {name: row[column] for name, column in columns.items()}
        name = get_name_key(values["frame"])
        location = f"{table.path}, line {line}"
        if name in ("total", "sum") or not (name or any(values.get(key) for key in POSITION_COLUMNS)):
            continue
        if name not in frames:
            raise HistozooError(f"{location}: '{values['frame']}' is not one of the sampled frames. Restore its name.")
        if name in typed_rows:
            raise HistozooError(f"{location} repeats {name}. Keep one row for each frame.")
        for key in POSITION_COLUMNS:
            if key in values and _parse_count(values[key]) != getattr(frames[name], key):
                raise HistozooError(
                    f"{location}: the {key} of {name} is '{values[key]}', but it was sampled as "
                    f"{getattr(frames[name], key)}. Restore it, and check that the columns were not sorted separately."
                )
        skip_text = values.get(SKIP_COLUMN, "")
        if skip_text.casefold() in NOT_SKIPPED_VALUES:
            typed_rows[name] = TypedRow(_parse_counts(values, frames[name], sampling, location), "")
        else:
            typed_rows[name] = TypedRow(None, skip_text)
    if missing_names := [name for name in frames if name not in typed_rows]:
        raise HistozooError(
            f"{table.path} has no row for these frames. Restore them, and to skip one, write why in the column "
            f"'{SKIP_COLUMN}':{format_bullets(missing_names, 5)}"
        )
    return typed_rows


def find_point_files(directory: Path, sampling: Sampling) -> dict[str, Path]:
    """Return the annotation file that is named after each frame's image, by frame name."""
    index = AnnotationIndex(directory / frame.image_name for frame in sampling.frames)
    files: dict[str, Path] = {}
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or not path.name.lower().endswith(EXTENSIONS):
            continue
        for image in index.match_name(path):
            if files.setdefault(image.stem, path) != path:
                raise HistozooError(f"{files[image.stem]} and {path} both have the points of {image.stem}. Move one.")
    return files


def read_frame_points(path: Path, frame: Frame, sampling: Sampling) -> NDArray[np.float64] | None:
    """Return the x and y on the slide and the class index of each point in `path`, or None for a blank file."""
    annotations = read_annotations(path, path.with_name(frame.image_name))
    if annotations is None:
        return None
    rows = [
        (x, y, _find_class(annotation.label, sampling.class_names, path))
        for annotation in annotations
        if not (annotation.is_fully_annotated or (annotation.label or "").endswith("*"))
        for x, y in _iter_positions(annotation)
    ]
    points = np.array(rows, float).reshape(-1, 3)
    return np.c_[frame.to_slide(points[:, :2]), points[:, 2]]


def check_points(points: NDArray[np.float64], frame: Frame, sampling: Sampling, source: object) -> None:
    """Raise an error for `points` that cannot be a count of `frame`. The message names their `source`."""
    if not frame.contains(points[:, :2], -frame.margin - 2 * frame.downsample).all():
        raise HistozooError(f"{source} has points outside {frame.image_name}. Mark the points on that image, unscaled.")
    if sampling.is_point_counting and (_match_test_points(points, frame) < 0).any():
        raise HistozooError(f"{source} has a point that is on no cross, or two on one cross. Mark each cross once.")


def _read_frame_table(directory: Path, sampling: Sampling) -> Table:
    return read_table(directory / FRAME_TABLE, [{name: name for name in ("frame", *sampling.manual_columns)}])


def _parse_count(text: str) -> int | None:
    match = COUNT_PATTERN.fullmatch(text)
    return int(match[1]) if match else None


def _parse_counts(values: dict[str, str], frame: Frame, sampling: Sampling, location: str) -> list[int] | None:
    if all(values[column].casefold() in MISSING_VALUES for column in sampling.manual_columns):
        return None
    counts = []
    for column in sampling.manual_columns:
        count = _parse_count(values[column])
        if count is None:
            raise HistozooError(
                f"{location}: {column} of {frame.name} is '{values[column]}', which is not a count. Write a whole "
                f"number, with 0 for none, or write in the column '{SKIP_COLUMN}' why the frame cannot be counted."
            )
        counts.append(count)
    if sampling.is_point_counting and sum(counts) > len(frame.detections):
        raise HistozooError(
            f"{location}: the counts of {frame.name} add up to {sum(counts)}, but its image has only "
            f"{len(frame.detections)} crosses. Count the crosses that lie on each class."
        )
    return counts


def _iter_positions(annotation: Drawn) -> Iterator[list[float]]:
    geometry = annotation.geometry
    is_points = geometry.geom_type in ("Point", "MultiPoint")
    shapes = [geometry] if is_points else [part.geometry.centroid for part in annotation.split_parts()]
    yield from shapely.get_coordinates(shapes).tolist()


def _find_class(label: str | None, class_names: Sequence[str], path: Path) -> int:
    """Return the index of `label`. Fiji's counters start at 0 and its Cell Counter's types at 1."""
    keys = list(map(get_name_key, class_names))
    key = get_name_key(label or "")
    if key in keys:
        return keys.index(key)
    if len(keys) == 1:
        return 0
    if (match := COUNTER_PATTERN.fullmatch(key)) and (index := int(match[2]) - (match[1] == "type")) in range(
        len(keys)
    ):
        return index
    description = f"the class '{label}'" if label else "no class"
    raise HistozooError(f"{path} has a point with {description}. Give each one of: {', '.join(class_names)}.")


def _find_strays(points: NDArray[np.float64], frame: Frame) -> NDArray[np.bool_]:
    """Return which `points` are beyond an exclusion line."""
    return (points[:, 0] < frame.x) | (points[:, 1] >= frame.y + frame.height)


def _select_cells(points: NDArray[np.float64], frame: Frame, has_marked_all: bool) -> NDArray[np.float64]:
    is_counted = frame.contains(points[:, :2]) if has_marked_all else ~_find_strays(points, frame)
    if frame.counted_area:
        is_counted &= shapely.intersects_xy(shapely.from_wkt(frame.counted_area), points[:, 0], points[:, 1])
    return points[is_counted]


def _match_test_points(points: NDArray[np.float64], frame: Frame) -> NDArray[np.intp]:
    test_points = frame.detection_array
    return match_points(points[:, :2], test_points[:, :2], test_points[:, 2:4].min(initial=np.inf) / 2)
