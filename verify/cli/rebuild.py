from pathlib import Path
from typing import Any

import click

from verify.base.text import escape_for_terminal
from verify.cli.verify_release import add_signer_parameters, format_verified_release
from verify.contract.load import load_contract
from verify.release.signers import load_expected_signer
from verify.release.verification import VerificationPolicy, verify_release
from verify.report.progress import show_progress
lazy from verify.release.reproducibility import check_reproducibility


@click.command("rebuild")
@add_signer_parameters
@click.pass_obj
def command(contract_file: Path, /, artifact: Path, **signer_options: Any) -> int:
    """Verify ARTIFACT, then build this checkout and compare. Nothing is booted.

    Exits 0 for the same bytes, and 1 for others. Needs the expected signer: --key, or --identity with --issuer.
    """
    release = verify_release(artifact, VerificationPolicy(load_expected_signer(**signer_options)))
    contract = load_contract(contract_file)
    click.echo(format_verified_release(release))
    with show_progress() as report_progress:
        report_progress("building")
        reproducibility = check_reproducibility(release, contract)
    if reproducibility.differences:
        click.echo(
            "Different here, with no effect on the bytes:" if reproducibility.is_identical else "Different here:"
        )
        click.echo("\n".join(escape_for_terminal(f"  - {difference}") for difference in reproducibility.differences))
    click.echo(escape_for_terminal(reproducibility.summary, multiline=True))
    return int(not reproducibility.is_identical)
