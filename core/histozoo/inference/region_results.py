"""Matching slides with the results of an earlier run, whose classes `--roi` uses as regions."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pydantic import JsonValue

from histozoo.annotations.matching import AnnotationIndex
from histozoo.annotations.regions import REGION_EXTENSIONS
from histozoo.results.class_regions import REGION_FILE_NAME
from histozoo.results.directories import WORK_DIRECTORY_NAME, read_all_summaries, read_summary
from histozoo.results.summary import RESULT_FORMAT_VERSION, SlideSummary
from histozoo.slides.discovery import make_slide_key
from histozoo.tables.sidecars import compute_file_digest
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.memory_paths import MemoryPath


class RegionResults:
    """A result belongs to a slide if it has the slide's fingerprint, so either may have been moved or renamed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        single_summary = read_summary(directory)
        self._summaries = [single_summary] if single_summary else read_all_summaries(directory)
        self._by_fingerprint = defaultdict[str, list[SlideSummary]](list)
        for summary in sorted(self._summaries, key=lambda summary: str(summary.folder)):
            if summary.run:
                self._by_fingerprint[summary.run.slide_fingerprint].append(summary)
        finished_summaries = [summary for summary in self._summaries if summary.run]
        if finished_summaries and all(summary.cells is not None for summary in finished_summaries):
            raise UsageError(
                f"{directory}, given with --roi, holds results of cells, which have no class regions. Give the results "
                "directory of a tile or pixel model."
            )

    def find_result(self, slide: Path, fingerprint: str) -> Path:
        """Return the result directory of `slide`, whose content has `fingerprint`."""
        summaries = self._by_fingerprint.get(fingerprint)
        if not summaries:
            raise self._make_error(slide, self._describe_missing_result(slide))
        # Copies of one image each have a result, possibly with their own mask or corrections.
        summaries = (
            [summary for summary in summaries if Path(summary.slide) == slide.absolute()]
            or [summary for summary in summaries if _has_same_name(summary, slide)]
            or summaries
        )
        summary = summaries[0]
        assert summary.folder
        if any(other.run != summary.run for other in summaries):
            raise self._make_error(slide, "has several different results. Remove all but one")
        if summary.format_version > RESULT_FORMAT_VERSION:
            raise self._make_error(slide, "has a result of a newer histozoo. Upgrade histozoo")
        if summary.cells is not None:
            raise self._make_error(slide, "has a result of cells. Run a tile or pixel model on it")
        if summary.status == "incomplete" or not (summary.folder / REGION_FILE_NAME).is_file():
            raise self._make_error(slide, "has an incomplete result. Repeat the command that wrote that directory")
        return summary.folder

    def _describe_missing_result(self, slide: Path) -> str:
        summaries = [summary for summary in self._summaries if _has_same_name(summary, slide)]
        if failure := next((summary for summary in summaries if not summary.run), None):
            return f"has no result, because it failed ({failure.message.rstrip('.')}). Run it again there"
        if summaries:
            return (
                f"has no result: {summaries[0].folder} is of a different image of that name, or the file has changed "
                "since. Run the tissue model on this image"
            )
        return "has no finished result. Run the tissue model on it first, or resume that run if it was interrupted"

    def _make_error(self, slide: Path, description: str) -> HistozooError:
        return HistozooError(f"In {self._directory}, given with --roi, {slide} {description}.")


def is_results_directory(path: Path, slides: Sequence[Path]) -> bool:
    """Return whether `path` holds results, and no annotation file that is named after one of `slides`."""
    if isinstance(path, MemoryPath) or not path.is_dir():
        return False
    if read_summary(path):
        return True
    has_results = (path / WORK_DIRECTORY_NAME).is_dir() or any(map(read_summary, path.iterdir()))
    if not has_results:
        return False
    index = AnnotationIndex(slides)
    return not any(file.name.lower().endswith(REGION_EXTENSIONS) and index.match_name(file) for file in path.iterdir())


def check_roi_is_not_output(roi: Path | None, output_directory: Path, slides: Sequence[Path]) -> None:
    if roi and is_results_directory(roi, slides):
        results_directory = roi.resolve().parent if read_summary(roi) else roi.resolve()
        if results_directory == output_directory.resolve():
            raise UsageError(f"The output would replace the results in {roi}, given with --roi. Choose another output.")


def build_roi_settings(roi: Path) -> dict[str, JsonValue]:
    """Return the entries of a result's key for `roi`, which is a file of regions or a slide's result directory."""
    summary = None if isinstance(roi, MemoryPath) else read_summary(roi)
    if not (summary and summary.run):
        return {"roi": compute_file_digest(roi)}
    return {"roi": compute_file_digest(roi / REGION_FILE_NAME), "roi_result": summary.run.shared_settings}


def _has_same_name(summary: SlideSummary, slide: Path) -> bool:
    return make_slide_key(Path(summary.slide)) == make_slide_key(slide)
