from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from verify.contract.load import load_contract
from verify.contract.model import Contract
from verify.datamodel.result import Result
from verify.gate.options import GateOptions
from verify.report.cleanup import remove_stale_reports_on_error
from verify.report.formats import (
    REPORT_FORMATS,
    ReportDestination,
    parse_destination,
    prepare_destinations,
    write_reports,
)
from verify.report.progress import show_progress
from verify.report.terminal import print_result
lazy from verify.gate.outputs import list_artifact_files, list_input_files, prepare_output_directory
lazy from verify.gate.pipeline import run_gate_since

_PATH_TYPE = click.Path(path_type=Path)
_GATE_OPTIONS = (
    click.option("--report", "reports", multiple=True, metavar="FORMAT=PATH", help=f"{', '.join(REPORT_FORMATS)}."),
    click.option(
        "--snapshot",
        "snapshots",
        multiple=True,
        type=_PATH_TYPE,
        metavar="FILE",
        help="Boot on a copy of this store, or of each in this directory. May be repeated.",
    ),
    click.option("--previous", metavar="REF", help="Also upgrade from this git revision and roll back to it."),
    click.option("--strict", is_flag=True, help="Hazards block too."),
    click.option("--sandbox", type=click.Choice(["bubblewrap", "landlock"]), help="Default: the first that works."),
    click.option("--trace", metavar="ID", envvar="EG_DIAG_ID", help="Set EG_DIAG_ID to trace this node."),
    click.option("--show-content", is_flag=True, help="Put memories' text and the soul's output in reports."),
    click.option(
        "--keep",
        type=_PATH_TYPE,
        metavar="DIR",
        help="Keep the home directory and log of each failed boot; after a pass, of each baseline boot.",
    ),
)


def add_gate_options[F: Callable[..., Any]](function: F) -> F:
    """Add the options that every command which runs the gate accepts."""
    for option in reversed(_GATE_OPTIONS):
        function = option(function)
    return function


def prepare_gate_run(
    contract_file: Path, reports: tuple[str, ...], options: GateOptions
) -> tuple[Contract, list[ReportDestination]]:
    """Load the contract and prepare the reports. Remove any earlier artifact first, so that no failure leaves it."""
    if options.out:
        prepare_output_directory(options.out)
    with remove_stale_reports_on_error(reports):
        destinations = [parse_destination(report) for report in reports]
        contract = load_contract(contract_file)
        if destinations:
            artifact_files = list_artifact_files(options.out) if options.out else []
            prepare_destinations(destinations, list_input_files(contract, options.snapshots), artifact_files)
    return contract, destinations


def emit_reports(result: Result, contract: Contract, destinations: list[ReportDestination]) -> int:
    directories = (contract.root, *contract.root.parents)
    repository_root = next((directory for directory in directories if (directory / ".git").exists()), contract.root)
    write_reports(result, destinations, contract.root.relative_to(repository_root))
    print_result(result, use_stderr=any(destination.is_stdout for destination in destinations))
    return result.exit_code


@click.command("check")
@click.option(
    "--out",
    type=_PATH_TYPE,
    metavar="DIR",
    help="After a full pass, and only then, DIR/soul is the verified executable.",
)
@click.option("--smoke", is_flag=True, help="A fast build and every boot; no artifact, and not for release.")
@click.option("--deep", is_flag=True, help="Also explore the routes, fail disks and services, and run a year.")
@click.option("--base", metavar="REF", help="Lead the report with what was loosened since this git revision.")
@click.option("--cache/--no-cache", default=True, help="Reuse compiled objects. Boots are never cached.")
@add_gate_options
@click.pass_obj
def command(contract_file: Path, /, reports: tuple[str, ...], base: str | None, **option_values: Any) -> int:
    """Run the gate."""
    options = GateOptions(**option_values)
    contract, destinations = prepare_gate_run(contract_file, reports, options)
    with show_progress() as report_progress:
        result = run_gate_since(base, contract, options, report_progress)
    return emit_reports(result, contract, destinations)
