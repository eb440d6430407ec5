"""An HTML page with every slide's overview. It links to the images, so it is quick to write for many slides."""

from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path
from urllib.parse import quote

from histozoo.results.summary import SlideSummary
from histozoo.utils.files import write_atomically

HTML_SIGNATURE = '<!doctype html><meta name="generator" content="histozoo">'
HTML_HEAD = """<html lang="en"><meta charset="utf-8"><title>Contact sheet</title><style>
body { font: 15px system-ui, sans-serif; margin: 24px; color: #1e1e1e }
main { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(440px, 1fr)) }
figure { margin: 0; padding: 10px; border: 1px solid #ccc; border-radius: 6px; overflow-wrap: anywhere }
figure.attention { border: 2px solid #c44e00 }
img { width: 100%; aspect-ratio: 2; object-fit: contain }
p { margin: 6px 0 }
</style>
"""


def write_contact_sheet(path: Path, summaries: Sequence[SlideSummary]) -> None:
    counts = ", ".join(
        f"{count} {status}" for status, count in Counter(summary.status for summary in summaries).most_common()
    )
    page = (
        f"{HTML_SIGNATURE}{HTML_HEAD}<h1>Contact sheet</h1><p>{counts}. For research, not for diagnosis.</p>\n<main>\n"
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            page + "".join(map(_format_figure, summaries)) + "</main>\n", "utf-8", "backslashreplace"
        )


def _format_figure(summary: SlideSummary) -> str:
    warnings = summary.warnings
    link = quote(
        f"{summary.name}/{'deciding-tiles' if summary.slide_prediction_text else 'overview'}.png",
        errors="surrogateescape",
    )
    image_link = f'<a href="./{link}"><img src="./{link}" loading="lazy" alt="Overview"></a>' if summary.run else ""
    class_attribute = ' class="attention"' if summary.status != "done" or warnings else ""
    text = "".join(f"<p>{escape(warning)}</p>" for warning in warnings)
    if summary.slide_prediction_text:
        text = f", {escape(summary.slide_prediction_text)}{text}"
    caption = f"<figcaption><b>{escape(summary.name)}</b>: {summary.status}{text}</figcaption>"
    return f"<figure{class_attribute}>{caption}{image_link}</figure>\n"
