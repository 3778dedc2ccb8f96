from pathlib import Path

import click

from verify.cli.recall import create_report_option, print_summary_lines
from verify.report.cleanup import remove_stale_reports_on_error
from verify.report.formats import parse_destination, prepare_destinations
lazy from verify.evaluation.compare import compare_recall_files
lazy from verify.evaluation.rendering import render_comparison
lazy from verify.evaluation.sealed_files import render_sealed_document
lazy from verify.evaluation.terminal import format_comparison_lines

_FORMATS = ("json", "markdown")


@click.command("compare")
@click.argument("base", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@create_report_option(_FORMATS)
def command(base: Path, new: Path, reports: tuple[str, ...]) -> int:
    """Pair two JSON reports of `recall` by query. Exits 1 for a regression or a trade-off."""
    with remove_stale_reports_on_error(reports, preserved_paths=[base, new]):
        destinations = [parse_destination(report, _FORMATS) for report in reports]
        prepare_destinations(destinations, [base, new])
    result = compare_recall_files(base, new)
    for destination in destinations:
        is_json = destination.format == "json"
        destination.write_text(render_sealed_document("comparison", result) if is_json else render_comparison(result))
    print_summary_lines(format_comparison_lines(result), destinations)
    return result.exit_code
