"""The jobs that the panels send to a worker process. The worker imports this module, so it must not import Qt."""

from pathlib import Path
from typing import Any

import histozoo
from histozoo import Drawn, Findings, Monitor, SlideSummary


def run_on_slide(
    model: str | Path,
    slide: Path,
    output_directory: Path,
    regions: list[Drawn],
    options: dict[str, Any],
    monitor: Monitor,
) -> tuple[Path, SlideSummary, Findings]:
    roi = None
    if regions:
        roi = output_directory / "regions.geojson"
        histozoo.write_annotations(roi, regions)
    (summary,) = histozoo.infer(model, slide, output_directory, roi=roi, monitor=monitor, **options)
    result_directory = output_directory / summary.name
    return result_directory, *histozoo.read_result(result_directory)


def open_study(source: Any, job_name: str | None, _: Monitor) -> tuple[histozoo.Study, list[dict[str, Any]]]:
    return histozoo.Study(source, job_name), histozoo.methods()


def run_without_streaming(job: Any, monitor: Monitor) -> Any:
    """Run `job` without sending its partial predictions to the GUI process."""
    monitor.on_findings = None
    return job(monitor)


def call_without_monitor(function: Any, arguments: tuple[Any, ...], _: Monitor) -> Any:
    return function(*arguments)


def read_annotations(path: Path, image: Path, mpp: float | None, _: Monitor) -> list[Drawn]:
    annotations = list(histozoo.stream_annotations(path, image, mpp))
    if not annotations:
        raise histozoo.HistozooError(f"{path} contains no annotations.")
    return annotations
