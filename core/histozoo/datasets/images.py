"""Opening the images of a dataset, and mapping a function over them."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

from histozoo.datasets.dataset import Sample
from histozoo.options.shared import ImageInputOptions
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.calibration_record import CalibrationRecord
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.read_options import ReadOptions
from histozoo.slides.training_set import describe_training_images
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.geometry import PatchSpec, Size
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor

CALIBRATION_FIELDS = "calibrated", "white_point", "fluorescence"
MIN_THREADED_PIXEL_COUNT = 200**2  # a smaller image is mostly Python overhead, where threads contend for the GIL


@dataclass
class DatasetImages:
    samples: Sequence[Sample]
    mpp: float | None
    monitor: Monitor
    read_options: ReadOptions
    _workers: int | None = None
    _calibrations: dict[int, CalibrationRecord] = field(default_factory=dict)

    @classmethod
    def from_samples(
        cls, samples: Sequence[Sample], options: ImageInputOptions, spec: PatchSpec | None, calibrated: bool = True
    ) -> Self:
        """Open images as the model with `spec` does. For a new model, pass None and call `add_calibration` later."""
        read_options = options.build_read_options()
        if spec:
            read_options = read_options.apply_patch_spec(spec).with_modality_detection()
            return cls(samples, options.mpp, options.monitor, read_options)
        calibration_fields = describe_training_images((sample.path for sample in samples), read_options)
        read_options = read_options.apply_patch_spec(
            PatchSpec(height=1, width=1, calibrated=calibrated, **calibration_fields)
        )
        # Checking each of many small images is slow, so it is done only if the first few are fluorescence.
        read_options = read_options.with_modality_detection("fluorescence" in calibration_fields)
        return cls(samples, options.mpp, options.monitor, read_options)

    def add_calibration(self, spec: PatchSpec) -> PatchSpec:
        """Add to a new model's `spec` how these images are calibrated, and read them for that model from now on."""
        assert self.read_options.patch
        spec = spec.model_copy(update={name: getattr(self.read_options.patch, name) for name in CALIBRATION_FIELDS})
        self.read_options = self.read_options.apply_patch_spec(spec)
        self._calibrations.clear()
        return spec

    @contextmanager
    def open_image(self, index: int) -> Iterator[CalibratedSlide]:
        """Open the image at `index`. Its calibration is cached, since each image is opened several times."""
        sample = self.samples[index]
        read_options = replace(self.read_options, cached_calibration=self._calibrations.get(index))
        with open_calibrated_slide(sample.path, self.mpp or sample.mpp, read_options) as slide:
            slide.calibration.workers = 1
            yield slide
            if slide.calibration.has_white_point:
                self._calibrations[index] = slide.calibration.to_record(with_stain=False, with_valid_area=False)

    def read_sizes_and_mpps(self) -> tuple[list[Size], list[float | None]]:
        """Return each image's size and um/px. Later stages use threads only if the images are large enough."""
        self._workers = 1
        sizes, mpps = zip(*self.map_images("Opening images", lambda _, slide: (slide.size, slide.mpp)), strict=True)
        if statistics.mean(map(math.prod, sizes)) >= MIN_THREADED_PIXEL_COUNT:
            self._workers = None
        return list(sizes), list(mpps)

    def map_images[Result](self, stage: str, function: Callable[[int, CalibratedSlide], Result]) -> list[Result]:
        """Return `function(index, slide)` for every image. Errors are collected, so that one message lists them all."""

        def try_image(index: int) -> Result | HistozooError:
            try:
                with self.open_image(index) as slide:
                    return function(index, slide)
            except HistozooError as error:
                return error

        results = []
        error_messages = []
        with self.monitor.stage(stage, len(self.samples), "image") as advance:
            for result in ordered_map(try_image, range(len(self.samples)), self._workers):
                if isinstance(result, HistozooError):
                    error_messages.append(str(result))
                else:
                    results.append(result)
                advance(1)
        if error_messages:
            raise HistozooError(
                f"{len(error_messages)} of {len(self.samples)} images cannot be used:{format_bullets(error_messages)}"
            )
        return results
