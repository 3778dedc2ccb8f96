from pathlib import Path

import click

from verify.base.text import escape_for_terminal
from verify.contract.load import load_contract
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import EXIT_CODES, compute_verdict
from verify.gate.audit import run_audit


@click.command("audit")
@click.option("--strict", is_flag=True, help="Exit 1 if there is a hazard.")
@click.pass_obj
def command(contract_file: Path, strict: bool) -> int:
    """List the call sites that delete what a search returned. Nothing is run."""
    check, sites = run_audit(load_contract(contract_file), strict)
    for site in sites:
        location = f"{site.location.file}:{site.location.line}"
        key = "a computed key" if site.key is None else repr(site.key)
        data_flow = f"{site.search}({key}, limit {site.limit or '?'}) -> {site.sink}"
        status = "guarded" if site.guarded else "UNGUARDED"
        click.echo(escape_for_terminal(f"{location}: {site.function}: {data_flow}: {status}"))
    for finding in check.findings:
        if finding.code != FindingCode.AUDIT_UNGUARDED:
            click.echo(escape_for_terminal(f"{finding.code}: {finding.message}"))
    click.echo(
        escape_for_terminal(f"{check.summary}. Only the source was read; `check` says which sites a boot exercises.")
    )
    return EXIT_CODES[compute_verdict([check])]
