"""The report of a comparison, as one self-contained HTML page."""

import base64
from collections.abc import Mapping, Sequence

import jinja2

from histozoo.cohorts import report_text
from histozoo.cohorts.analysis import Analysis

HTML_PREFIX = '<!DOCTYPE html>\n<html lang="en" class="histozoo-comparison">'


def render_template(name: str, **values: object) -> str:
    """Render the template `name` of this package. All values are escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("histozoo.cohorts", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"number": report_text.format_number, "p_value": report_text.format_p_value}
    return environment.get_template(name).render(**values)


def render_report(analysis: Analysis, warnings: Sequence[str], svgs: Mapping[str, bytes]) -> str:
    """Return the HTML of the report. `svgs` has the figure of each measure, by measure name."""
    design = analysis.design
    groups = dict.fromkeys([*design.groups, *(slide.group for slide in design.slides)])
    measures = [
        {
            "name": measure.name,
            "label": measure.label,
            "scale": measure.scale,
            "is_fraction": measure.is_fraction,
            "svg_base64": base64.b64encode(svgs[measure.name]).decode(),
        }
        for measure in analysis.measures
    ]
    return render_template(
        "report.html.jinja",
        analysis=analysis,
        design=design,
        warnings=warnings,
        slides_by_group={group: [slide for slide in design.slides if slide.group == group] for group in groups},
        measures=measures,
        format_result=report_text.format_result,
        methods=report_text.format_methods(analysis),
        citations=report_text.list_citations(design),
    )
