"""Results as DataFrames, and in Jupyter as plots and a table. pandas and matplotlib are imported on first use."""

import base64
import io
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from histozoo.utils.colours import Colour, generate_class_colours

if TYPE_CHECKING:
    from pandas import DataFrame

TableData = tuple[Sequence[str], Iterable[Sequence[Any]]]
"""Column names and rows."""


class DisplayMixin:
    """Adds `to_frame` and a Jupyter representation to a result class."""

    @abstractmethod
    def _get_table(self) -> TableData: ...

    @abstractmethod
    def _render_plots(self) -> list[bytes]:
        """Return the plots as PNG data."""

    def to_frame(self) -> DataFrame:
        """Return this result as a pandas DataFrame."""
        from pandas import DataFrame

        header, rows = self._get_table()
        return DataFrame(list(rows), columns=list(header))

    def _repr_html_(self) -> str:
        image_template = '<img style="max-width:100%" src="data:image/png;base64,{}">'
        images_html = "".join(image_template.format(base64.b64encode(png).decode()) for png in self._render_plots())
        return images_html + self.to_frame().to_html(max_rows=40, index=False, na_rep="")


def render_bar_chart(
    title: str, bars: dict[str, Any], colours: Sequence[Colour] = (), intervals: Sequence[Sequence[float]] = ()
) -> list[bytes]:
    """Return a list of one PNG with a horizontal bar for each item of `bars`, or an empty list if there are none."""
    import matplotlib
    from matplotlib.figure import Figure

    if not bars:
        return []
    hex_colours = [f"#{bytes(colour).hex()}" for colour in colours or generate_class_colours(len(bars))]
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(6, 0.9 + 0.3 * len(bars)), layout="constrained")
        axes = figure.subplots()
        axes.barh(list(bars), list(bars.values()), color=hex_colours)
        for row, (low, high) in enumerate(intervals):
            axes.hlines(row, low, high, "black")
        axes.set(xlabel=title, ylim=(len(bars) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
        png_buffer = io.BytesIO()
        figure.savefig(png_buffer, format="png")
    return [png_buffer.getvalue()]
