from pathlib import Path

import click

from verify.base.text import escape_for_terminal
from verify.contract import CONTRACT_FILENAME
from verify.datamodel.result import EXIT_CODES
lazy from verify.onboard.doctor import can_run_gate, run_host_diagnostics

_OUTCOME_WIDTH = 9
_NAME_WIDTH = 12
_LINE_CONTINUATION = "\n" + " " * (_OUTCOME_WIDTH + _NAME_WIDTH)


@click.command("doctor")
@click.pass_obj
def command(contract_file: Path) -> int:
    """Report whether this machine can run the gate, and the remedy if it cannot."""
    diagnostics = []
    for diagnostic in run_host_diagnostics(contract_file, require_contract=contract_file != Path(CONTRACT_FILENAME)):
        diagnostics.append(diagnostic)
        text = diagnostic.detail
        if diagnostic.remedy:
            text += f"\nremedy: {diagnostic.remedy}"
        text = escape_for_terminal(text, multiline=True).replace("\n", _LINE_CONTINUATION)
        click.echo(f"{diagnostic.outcome:<{_OUTCOME_WIDTH}}{diagnostic.name:<{_NAME_WIDTH}}{text}")
    can_run = can_run_gate(diagnostics)
    click.echo(f"The gate {'can' if can_run else 'cannot'} run here.")
    return EXIT_CODES["pass" if can_run else "inconclusive"]
