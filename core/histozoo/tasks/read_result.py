"""`read_result`: one slide's stored result, as arrays."""

from pathlib import Path

from histozoo.results.directories import SUMMARY_FILE_NAME, read_summary
from histozoo.results.predictions import Findings
from histozoo.results.summary import RESULT_FORMAT_VERSION, SlideSummary
from histozoo.tasks.selection import choose_report
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import StrPath


def read_result(folder: StrPath, outlines: bool = False) -> tuple[SlideSummary, Findings]:
    """Read the directory that `infer` wrote for one slide.

    Parameters
    ----------
    folder : path
        Such as `results/slide`.
    outlines : bool
        Also read the contours of cells, which takes longer.

    Returns
    -------
    summary : SlideSummary
        The statistics of the slide and of each region.
    findings : Findings
        The coordinates, class and probabilities of each tile or cell.

    Examples
    --------
    >>> summary, findings = histozoo.read_result("results/slide")
    >>> list(findings.to_frame().columns[:3])
    ['x', 'y', 'class']
    """
    folder = Path(folder)
    summary = read_summary(folder)
    if not summary:
        raise HistozooError(f"{folder} holds no finished result: its {SUMMARY_FILE_NAME} is missing or damaged.")
    if summary.format_version > RESULT_FORMAT_VERSION:
        raise HistozooError(f"{folder} was written by a newer histozoo. Upgrade it.")
    return summary, choose_report(summary).read_predictions(folder, summary, outlines)
