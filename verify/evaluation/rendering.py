"""Render measurements as Markdown and HTML, with the escaping, style and security policy of the gate's reports."""

import math

from jinja2 import ChoiceLoader, PackageLoader
from msgspec import Struct

from verify.evaluation import formatting
from verify.evaluation.compare import RecallComparison
from verify.evaluation.results import AblationResults, ConditionResult
from verify.evaluation.statistics import Estimate
from verify.report.templating import get_html_environment, get_markdown_environment

_AXIS_LEFT_X = 270  # in SVG units; condition titles are to the left
_AXIS_RIGHT_X = 690  # the numeric values are to the right
_MIN_AXIS_EXTENT = 0.02  # on each side of zero
_TICK_INTERVALS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5)
_MAX_TICK_INTERVAL_COUNT = 7


class EffectPlot(Struct, frozen=True):
    """Each condition's change from the baseline in one measure. Positions are x coordinates in SVG units."""

    measure: str
    ticks: list[tuple[float, str]]  # the position and the label
    zero_x: float
    bars: list[tuple[ConditionResult, float, float, float]]  # the lower bound, the estimate and the upper bound


def render_comparison(result: RecallComparison) -> str:
    return _render_template("comparison.md", result=result)


def render_ablation(results: AblationResults, output_format: str) -> str:
    if output_format == "markdown":
        return _render_template("ablation.md", results=results)
    plots = [plot for measure in results.rows[0].scores if (plot := _build_effect_plot(results, measure))]
    return _render_template("ablation.html", results=results, plots=plots)


def _build_effect_plot(results: AblationResults, measure: str) -> EffectPlot | None:
    changes = [(row, paired.change) for row in results.rows if (paired := row.scores[measure].paired)]
    if not changes:
        return None
    tick_interval, tick_indices = _choose_ticks([change for _, change in changes])

    def compute_x(value: float) -> float:
        axis_fraction = (value / tick_interval - tick_indices[0]) / (tick_indices[-1] - tick_indices[0])
        return round(_AXIS_LEFT_X + axis_fraction * (_AXIS_RIGHT_X - _AXIS_LEFT_X), 1)

    ticks = []
    for index in tick_indices:
        label = f"{index * tick_interval * 100:+.0f}" if index else "0"
        ticks.append((compute_x(index * tick_interval), label))
    bars = [(row, compute_x(change.low), compute_x(change.value), compute_x(change.high)) for row, change in changes]
    return EffectPlot(measure, ticks, compute_x(0), bars)


def _choose_ticks(changes: list[Estimate]) -> tuple[float, range]:
    """Return the tick interval, and the multiples of it that span zero and all of `changes`."""
    low = min(-_MIN_AXIS_EXTENT, *(change.low for change in changes))
    high = max(_MIN_AXIS_EXTENT, *(change.high for change in changes))
    interval = next(interval for interval in _TICK_INTERVALS if (high - low) / interval <= _MAX_TICK_INTERVAL_COUNT)
    return interval, range(math.floor(low / interval), math.ceil(high / interval) + 1)


def _render_template(name: str, **values: object) -> str:
    report_environment = get_html_environment() if name.endswith(".html") else get_markdown_environment()
    loader = ChoiceLoader([PackageLoader("verify.evaluation"), PackageLoader("verify.report")])
    template = report_environment.overlay(loader=loader).get_template(name)
    # The global `formatting` is the report package's module.
    return template.render(values, evaluation_formatting=formatting)
