"""Counting frames one at a time in a viewer. This holds the state and the files, and does not import Qt."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from histozoo.annotations.shapes import Drawn
from histozoo.annotations.writing import write_annotations
from histozoo.cohorts.validation import manual_counts
from histozoo.cohorts.validation.manual_counts import COUNTING_LOG, CountingLog
from histozoo.cohorts.validation.record import FRAME_TABLE, SAMPLING_FILE, Frame, Sampling
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import StrPath, write_all_atomically, write_atomically

EARLIER_COUNTS_DIRECTORY = "earlier-counts"

type ClassPoints = dict[str, NDArray[np.float64]]
"""The `[N, 2]` x and y of each class, in the pixels of a frame's image."""


class FrameCounter:
    """The frames that `sample_frames` wrote in `directory`, for a program in which people count them.

    Nothing that it returns shows a frame's slide or group. A frame is identified by its index in `names`.
    """

    def __init__(self, directory: StrPath) -> None:
        self.directory = Path(directory)
        self._sampling = Sampling.read(self.directory / SAMPLING_FILE, "sample-frames")
        self.names = [frame.name for frame in self._sampling.frames]
        self.class_names = self._sampling.class_names
        self.is_point_counting = self._sampling.is_point_counting

    @staticmethod
    def has_frames(directory: StrPath) -> bool:
        return Path(directory, SAMPLING_FILE).is_file()

    def list_statuses(self) -> list[str]:
        """Return "counted", "typed" (in `frames.csv`), "skipped" or "open" for each frame."""
        typed_rows = manual_counts.read_typed_rows(self.directory, self._sampling)
        point_files = manual_counts.find_point_files(self.directory, self._sampling)
        skip_reasons = CountingLog.from_directory(self.directory).skip_reasons
        statuses = []
        for name in self.names:
            if typed_rows[name].skip_reason or name in skip_reasons:
                statuses.append("skipped")
            elif name in point_files:
                statuses.append("counted")
            else:
                statuses.append("open" if typed_rows[name].counts is None else "typed")
        return statuses

    def get_image_path(self, index: int) -> Path:
        return self.directory / self._sampling.frames[index].image_name

    def list_test_points(self, index: int) -> NDArray[np.float64]:
        """Return the x and y of the crosses, without their predicted classes. A frame of cells has none."""
        frame = self._sampling.frames[index]
        return frame.to_image(frame.detection_array[:, :2]) if self.is_point_counting else np.empty((0, 2))

    def read_points(self, index: int) -> ClassPoints:
        """Return the saved manual points."""
        frame = self._sampling.frames[index]
        path = manual_counts.find_point_files(self.directory, self._sampling).get(frame.name)
        return self._read_point_file(frame, path)

    def reveal_detections(self, index: int) -> ClassPoints:
        """Return the automatic detections, and record for the report that they were shown."""
        frame = self._sampling.frames[index]
        log = CountingLog.from_directory(self.directory)
        log.saw_detections[frame.name] = True
        log.write(self.directory / COUNTING_LOG)
        detections = frame.detection_array[:, [0, 1, 4]]
        return self._split_by_class(frame, detections[frame.contains(detections[:, :2], -frame.margin)])

    def save_points(self, index: int, points: Mapping[str, ArrayLike]) -> None:
        """Save the frame's count. A different earlier file of points is moved to `earlier-counts`."""
        frame = self._sampling.frames[index]
        typed_row = manual_counts.read_typed_rows(self.directory, self._sampling)[frame.name]
        if typed_row.counts is not None or typed_row.skip_reason:
            raise HistozooError(f"{frame.name} is filled in in {FRAME_TABLE}. Clear its row there to count it again.")
        arrays = {name: np.asarray(points.get(name, ()), float).reshape(-1, 2) for name in self.class_names}
        rows = np.concatenate(
            [np.c_[frame.to_slide(array), np.full(len(array), label)] for label, array in enumerate(arrays.values())]
        )
        manual_counts.check_points(rows, frame, self._sampling, frame.name)
        path = self.directory / f"{frame.name}.geojson"
        earlier_path = manual_counts.find_point_files(self.directory, self._sampling).get(frame.name)
        earlier_points = self._read_point_file(frame, earlier_path)
        is_unchanged = earlier_path and all(
            earlier_points[name].shape == array.shape and np.allclose(earlier_points[name], array, atol=0.01)
            for name, array in arrays.items()
        )
        log = CountingLog.from_directory(self.directory)
        log.skip_reasons.pop(frame.name, None)
        if earlier_path and not is_unchanged:
            copies = (
                self.directory / EARLIER_COUNTS_DIRECTORY / f"{number}-{earlier_path.name}" for number in count(1)
            )
            with write_atomically(next(copy for copy in copies if not copy.exists())) as temporary_path:
                earlier_path.copy(temporary_path)
        with write_all_atomically([earlier_path] if earlier_path and not is_unchanged else []):
            if not is_unchanged:
                write_annotations(path, [Drawn(shapely.Point(xy), name) for name in arrays for xy in arrays[name]])
            log.write(self.directory / COUNTING_LOG)

    def skip_frame(self, index: int, reason: str) -> None:
        """Record that the frame cannot be counted. Any points that it has are kept, but are not used."""
        log = CountingLog.from_directory(self.directory)
        log.skip_reasons[self.names[index]] = reason.strip() or "no reason given"
        log.write(self.directory / COUNTING_LOG)

    def _read_point_file(self, frame: Frame, path: Path | None) -> ClassPoints:
        points = manual_counts.read_frame_points(path, frame, self._sampling) if path else None
        return self._split_by_class(frame, np.empty((0, 3)) if points is None else points)

    def _split_by_class(self, frame: Frame, rows: NDArray[np.float64]) -> ClassPoints:
        return {name: frame.to_image(rows[rows[:, 2] == label, :2]) for label, name in enumerate(self.class_names)}
