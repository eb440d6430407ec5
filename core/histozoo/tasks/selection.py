"""Selecting the task of a model or a result, which no other module does. A task is imported only if selected."""

from typing import TYPE_CHECKING

from histozoo.utils.errors import UsageError

if TYPE_CHECKING:
    from histozoo.model.card import Card
    from histozoo.results.statistics import RegionStatistics
    from histozoo.tasks.base import Task
    from histozoo.tasks.report import TaskReport


def choose_task(card: Card | None = None, cells: bool = False, pixels: bool = False) -> Task:
    """Return the task of a model's `card`, or for a new model that of the options `cells` and `pixels`."""
    if cells and pixels:
        raise UsageError("--cells and --pixels are mutually exclusive. Give one of them.")
    unit = "cell" if cells else "pixel" if pixels else None
    if card and unit not in (None, card.unit):
        raise UsageError(f"The model classifies {card.unit}s, so --{unit}s does not apply.")
    unit = card.unit if card else unit
    if unit == "cell":
        from histozoo.tasks.cell.task import CellTask

        return CellTask(card)
    if unit == "pixel":
        from histozoo.tasks.pixel.task import PixelTask

        return PixelTask(card)
    from histozoo.tasks.tile.task import TileTask

    return TileTask(card)


def choose_report(summary: RegionStatistics) -> TaskReport:
    """Return the object that formats a result in the terms of its task, for programs that display results.

    Parameters
    ----------
    summary : SlideSummary
        From `infer`, `detect` or `read_result`.

    Returns
    -------
    TaskReport
        With `format_count` and `format_legend`, which take the summary.

    Examples
    --------
    >>> summary, _ = histozoo.read_result("results/slide")
    >>> header, rows = histozoo.choose_report(summary).format_legend(summary)
    >>> header[0], len(rows)
    ('Class', 2)
    """
    if summary.cells is not None:
        from histozoo.tasks.cell.report import CellReport

        return CellReport()
    if summary.has_label_image:
        from histozoo.tasks.pixel.report import PixelReport

        return PixelReport()
    from histozoo.tasks.tile.report import TileReport

    return TileReport()
