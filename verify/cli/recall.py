from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from verify.base.text import escape_for_terminal
from verify.contract.load import load_contract
from verify.datamodel.result import EXIT_CODES
from verify.gate.options import GateOptions
from verify.report.cleanup import remove_stale_reports_on_error
from verify.report.formats import ReportDestination, parse_destination, prepare_destinations
from verify.report.progress import show_progress
lazy from verify.base.errors import SandboxError
lazy from verify.evaluation.recall import run_recall
lazy from verify.evaluation.recall_run import render_recall_run, render_trec
lazy from verify.evaluation.terminal import format_recall_lines
lazy from verify.gate.outputs import list_input_files
lazy from verify.gate.prepare import PreflightError

_FORMATS = ("json", "trec")


def create_report_option[F: Callable[..., Any]](formats: Sequence[str]) -> Callable[[F], F]:
    return click.option("--report", "reports", multiple=True, metavar="FORMAT=PATH", help=f"{', '.join(formats)}.")


def add_boot_options[F: Callable[..., Any]](function: F) -> F:
    """Add the options that every measurement which boots a soul accepts."""
    for option in (
        click.option("--cache/--no-cache", default=True, help="Reuse compiled objects."),
        click.option("--sandbox", type=click.Choice(["bubblewrap", "landlock"]), help="Default: the first that works."),
        click.option(
            "--snapshot",
            "snapshots",
            multiple=True,
            type=click.Path(path_type=Path),
            metavar="FILE",
            help="Use a copy of this store.",
        ),
        click.option("--record", is_flag=True, help="Ask the embedding server for what has not been recorded."),
    ):
        function = option(function)
    return function


@contextmanager
def guard_measurement() -> Iterator[Callable[[str], None]]:
    """Show progress. If the soul cannot be built or sandboxed, exit with the status that the gate gives for that."""
    try:
        with show_progress() as report_progress:
            yield report_progress
    except PreflightError as error:
        outputs = [finding.output for finding in error.check.findings if finding.output]
        reason = "\n".join([str(error), *outputs])
        is_blocked = error.check.outcome == "block"
    except SandboxError as error:
        reason = f"{error.cause}. {error.remedy}"
        is_blocked = False
    else:
        return
    click.echo(escape_for_terminal(f"verify-soul-contract: nothing was measured: {reason}", multiline=True), err=True)
    raise click.exceptions.Exit(EXIT_CODES["block" if is_blocked else "inconclusive"])


def print_summary_lines(lines: Iterable[str], destinations: Sequence[ReportDestination]) -> None:
    click.echo("\n".join(lines), err=any(destination.is_stdout for destination in destinations))


@click.command("recall")
@create_report_option(_FORMATS)
@add_boot_options
@click.pass_obj
def command(contract_file: Path, /, reports: tuple[str, ...], record: bool, **option_values: Any) -> int:
    """Score the soul's recall against the contract's gold set."""
    with remove_stale_reports_on_error(reports):
        destinations = [parse_destination(report, _FORMATS) for report in reports]
        contract = load_contract(contract_file)
        options = GateOptions(**option_values)
        prepare_destinations(destinations, list_input_files(contract, options.snapshots))
    with guard_measurement() as report_progress:
        run = run_recall(contract, options, record, report_progress)
    for destination in destinations:
        destination.write_text(render_recall_run(run) if destination.format == "json" else render_trec(run.queries))
    print_summary_lines(format_recall_lines(run), destinations)
    return EXIT_CODES["pass" if run.is_complete else "inconclusive"]
