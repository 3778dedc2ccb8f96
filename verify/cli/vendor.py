from collections.abc import Iterator
from pathlib import Path

import click

from verify.base.errors import InputError
from verify.base.text import escape_for_terminal, format_count
from verify.contract.load import load_contract
lazy from verify.vendoring.builtins import BuiltinChanges
lazy from verify.vendoring.install import find_stale_runtime_references, install_runtime, plan_install

_MINIMAL_CONTRACT_TEMPLATE = '[runtime]\npath = "vendor/el-runtime/{0}"\nversion = "{0}"'


@click.command("vendor")
@click.argument("source")
@click.option("--version", required=True, metavar="V", help="The runtime's version, such as v1.0.0-20260501.")
@click.option("--sha256", "digest", metavar="HEX", help="The archive's digest. A URL needs it.")
@click.option("--replace", is_flag=True, help="Accept new content under a version that is already pinned.")
@click.option("--allow-missing", is_flag=True, help="Accept a runtime that lacks a builtin that the soul needs.")
@click.option("--dry-run", is_flag=True, help="Show the changes, and write nothing.")
@click.pass_obj
def command(
    contract_file: Path,
    source: str,
    version: str,
    digest: str | None,
    replace: bool,
    allow_missing: bool,
    dry_run: bool,
) -> None:
    """Install a runtime from a directory, an archive or a URL, and pin it.

    A URL is fetched with the bearer token in VERIFY_SOUL_TOKEN, if that is set.
    """
    if not contract_file.exists():
        raise InputError(
            f"{contract_file}: no such contract; this is enough:\n{_MINIMAL_CONTRACT_TEMPLATE.format(version)}"
        )
    contract = load_contract(contract_file)
    plan = plan_install(contract, source, version, digest, replace=replace, allow_missing=allow_missing)
    for line in _format_builtin_changes(plan.builtin_changes, contract.runtime.version):
        click.echo(escape_for_terminal(line))
    for location, stale_path in find_stale_runtime_references(plan).items():
        click.echo(
            escape_for_terminal(f"{location.file}:{location.line} still names {stale_path}; point it at {plan.path}")
        )
    summary = f"{format_count(len(plan.files), 'file')} of {plan.version} in {plan.path}"
    if dry_run:
        plan.raise_if_blocked()
        click.echo(escape_for_terminal(f"Would pin {summary}"))
        return
    install_runtime(plan)
    for requirement in plan.builtin_changes.unmet_requirements:
        click.echo(escape_for_terminal(f"The gate will block until the soul changes: {requirement}"))
    click.echo(escape_for_terminal(f"Pinned {summary}"))
    if plan.path != contract.runtime.path and (contract.root / contract.runtime.path).exists():
        click.echo(escape_for_terminal(f"{contract.runtime.path} is untouched; delete it once `check` passes"))


def _format_builtin_changes(changes: BuiltinChanges, previous_version: str) -> Iterator[str]:
    if not changes.has_baseline:
        yield f"{format_count(len(changes.added), 'builtin')}; no earlier runtime could be read to compare with"
        return
    counts = f"{len(changes.added)} added, {len(changes.removed)} removed, {len(changes.changed)} changed"
    yield f"Builtins since {previous_version}: {counts}"
    yield from (f"  added    {name}" for name in changes.added)
    yield from (f"  removed  {name}" for name in changes.removed)
    yield from (f"  changed  {name}: {description}" for name, description in changes.changed.items())
