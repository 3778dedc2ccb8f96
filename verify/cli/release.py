import signal
from pathlib import Path
from typing import Any

import click

from verify.base.errors import InputError
from verify.cli.check import add_gate_options, emit_reports, prepare_gate_run
from verify.gate.options import GateOptions
from verify.report.formats import parse_destination
from verify.report.progress import show_progress
from verify.report.terminal_buffer import sanitize_terminal_text
lazy from verify.release.pipeline import run_release
lazy from verify.release.signers import create_signer

DEFAULT_OUTPUT_DIRECTORY = "out"
_PATH_TYPE = click.Path(path_type=Path)


@click.command("release")
@click.option(
    "--out",
    type=_PATH_TYPE,
    default=DEFAULT_OUTPUT_DIRECTORY,
    show_default=True,
    metavar="DIR",
    help="The release's output directory.",
)
@click.option(
    "--key", type=_PATH_TYPE, metavar="PEM", help="Sign with this private key. Default: keyless, with Sigstore."
)
@click.option(
    "--trust-config", type=_PATH_TYPE, metavar="FILE", help="Sign keyless with this private Sigstore instance."
)
@click.option(
    "--no-previous", is_flag=True, help="Try no rollback. Default: to the newest earlier tag with a contract."
)
@add_gate_options
@click.pass_obj
def command(
    contract_file: Path,
    /,
    reports: tuple[str, ...],
    key: Path | None,
    trust_config: Path | None,
    no_previous: bool,
    **option_values: Any,
) -> int:
    """Run the deep gate, build again, and sign the artifact."""
    options = GateOptions(**option_values)
    if no_previous and options.previous is not None:
        raise click.UsageError("Give --previous or --no-previous, not both.")
    signing_files = {file.resolve() for file in (key, trust_config) if file}
    for destination in map(parse_destination, reports):
        if destination.path.resolve() in signing_files:
            raise InputError(f"{destination.path}: the release uses this file, so a report cannot go there")
    contract, destinations = prepare_gate_run(contract_file, reports, options)
    signer = create_signer(key, trust_config)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    with show_progress() as report_progress:
        report_files = tuple(destination.path for destination in destinations)
        result = run_release(contract, options, signer, key, report_progress, report_files, _print_warning, no_previous)
    return emit_reports(result, contract, destinations)


def _print_warning(warning: str) -> None:
    click.echo(f"verify-soul-contract: warning: {sanitize_terminal_text(warning)}", err=True)
