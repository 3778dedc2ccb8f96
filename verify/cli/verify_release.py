from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from verify.base.git import resolve_commit
from verify.base.text import escape_for_terminal, format_count
from verify.release.signers import load_expected_signer
from verify.release.verification import ExpectedContract, VerificationPolicy, VerifiedRelease, verify_release

_PATH_TYPE = click.Path(path_type=Path, readable=False)
_SIGNER_PARAMETERS = (
    click.argument("artifact", type=_PATH_TYPE),
    click.option("--key", type=_PATH_TYPE, metavar="PEM", help="The public key that must have signed."),
    click.option("--identity", metavar="I", help="The exact keyless identity that must have signed."),
    click.option("--issuer", metavar="U", help="The OIDC issuer of that identity."),
    click.option("--trust-config", type=_PATH_TYPE, metavar="FILE", help="A Sigstore trust config or trusted root."),
)
_PROVENANCE_PARAMETERS = (
    click.option("--commit", metavar="REV", help="The commit that it must have been built from, with no changes."),
    click.option(
        "--contract", type=_PATH_TYPE, metavar="FILE", help="The contract that it must have been checked against."
    ),
)


def add_signer_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    for parameter in reversed(_SIGNER_PARAMETERS):
        function = parameter(function)
    return function


def add_verification_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    for parameter in reversed(_PROVENANCE_PARAMETERS):
        function = parameter(function)
    return add_signer_parameters(function)


def verify_release_from_options(
    artifact: Path,
    key: Path | None,
    identity: str | None,
    issuer: str | None,
    trust_config: Path | None,
    commit: str | None,
    contract: Path | None,
) -> VerifiedRelease:
    root_context = click.get_current_context().find_root()
    contract_files = [] if contract is None else [contract]
    if root_context.get_parameter_source("contract") is not ParameterSource.DEFAULT:
        contract_files.append(root_context.obj)
    policy = VerificationPolicy(
        load_expected_signer(key, identity, issuer, trust_config),
        None if commit is None else resolve_commit(commit, Path.cwd()),
        tuple(map(ExpectedContract.from_file, contract_files)),
    )
    return verify_release(artifact, policy)


def format_verified_release(release: VerifiedRelease) -> str:
    gate = release.statement.internal_parameters.gate
    source = release.statement.external_parameters.source
    commit = source.commit or f"none ({source.absent})"
    if source.dirty:
        commit += ", with uncommitted changes"
    hazard_count = format_count(len(gate.hazards), "hazard")
    accepted_count = format_count(len(gate.accepted), "accepted finding")
    rollback = f"to {gate.rollback.name}: {gate.rollback.outcome}" if gate.rollback else "not tried"
    lines = [
        f"Verified {release.file}",
        f"  sha256   {gate.booted_sha256}",
        f"  signer   {release.signer}",
        f"  commit   {commit}",
        f"  verdict  PASS, {hazard_count}, {accepted_count}",
        f"  rollback {rollback}",
    ]
    for finding in gate.hazards:
        if finding.accepted is None:
            lines.append(f"  hazard   {finding.code} {' '.join(finding.functions)}")
    for finding in gate.accepted:
        lines.append(f"  accepted {finding.code} {' '.join(finding.functions)}: {finding.accepted}")
    return "\n".join(map(escape_for_terminal, lines))


@click.command("verify-release")
@add_verification_parameters
def command(**options: Any) -> None:
    """Check, offline, that ARTIFACT.sigstore.json attests ARTIFACT.

    Needs the expected signer: --key, or --identity with --issuer.
    """
    click.echo(format_verified_release(verify_release_from_options(**options)))
