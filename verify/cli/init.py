from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from verify.base.text import escape_for_terminal, format_count, format_list
lazy from verify.onboard.draft import ContractDraft
lazy from verify.onboard.initialise import InitOptions, initialize_contract
lazy from verify.report.progress import show_progress

_EXISTING_FILE_TYPE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _parse_assignments(_: click.Context, option: click.Parameter, arguments: tuple[str, ...]) -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument[1:]:
            raise click.BadParameter(f"{argument!r} is not {option.metavar}")
    values: dict[str, str] = {}
    for argument in arguments:
        name, value = argument.split("=", 1)
        if values.setdefault(name, value) != value:
            raise click.BadParameter(f"{name} was given two values")
    return values


@click.command("init")
@click.option("--soul", type=_EXISTING_FILE_TYPE, metavar="FILE", help="The soul's C file.")
@click.option(
    "--runtime", type=click.Path(exists=True, file_okay=False, path_type=Path), metavar="DIR", help="Its runtime."
)
@click.option("--runtime-version", "version", metavar="V", help="Default: from the directory's name or the header.")
@click.option("--snapshot", type=_EXISTING_FILE_TYPE, metavar="FILE", help="A store to boot on copies of.")
@click.option("--cflag", "cflags", multiple=True, metavar="FLAG", help="One more compiler flag.")
@click.option("--lib", "libs", multiple=True, metavar="NAME", help="One more library.")
@click.option(
    "--env", multiple=True, metavar="NAME=VALUE", callback=_parse_assignments, help="A variable that the soul needs."
)
@click.option(
    "--file", "files", multiple=True, metavar="PATH=FILE", callback=_parse_assignments, help="A file that it needs."
)
@click.option("--sandbox", type=click.Choice(["bubblewrap", "landlock"]), help="Default: the first that works.")
@click.pass_obj
def command(contract_file: Path, /, **option_values: Any) -> None:
    """Draft a contract and a lock for this repository. Nothing is overwritten."""
    with show_progress() as report_progress:
        result = initialize_contract(contract_file, InitOptions(**option_values), report_progress)
    for heading, text in _iter_summary_rows(result.draft):
        if text:
            click.echo(f"{heading:<11}{escape_for_terminal(text)}")
    click.echo(escape_for_terminal(f"Wrote {' and '.join(map(str, result.written_files))}."))
    next_steps = ["Review the contract"]
    if suggestions := result.draft.rule_suggestions:
        next_steps.append(f"decide on the {format_count(len(suggestions), 'commented-out [[forget]] rule')}")
    click.echo(f"{', '.join(next_steps)}, then run `verify-soul-contract check`.")


def _iter_summary_rows(draft: ContractDraft) -> Iterator[tuple[str, str]]:
    yield "soul", draft.source
    yield "runtime", f"{draft.runtime} ({draft.version})"
    yield "build", " ".join((*draft.cflags, *map("-l{}".format, draft.libs)))
    yield "snapshot", draft.snapshot or "none"
    yield "routes", format_list([route.request for route in draft.routes]) or "none"
    yield "scenarios", format_list([scenario.name for scenario in draft.scenarios])
    if draft.excluded_routes:
        yield "left out", f"{format_list(list(draft.excluded_routes))}; the contract says why"
    yield "mocks", format_list(_list_mock_services(draft))
    yield "offline", format_list(draft.offline_addresses)
    for suggestion in draft.rule_suggestions:
        yield "decide", f"{suggestion.rule}: {suggestion.evidence}"
    for warning in draft.warnings:
        yield "WARNING", warning


def _list_mock_services(draft: ContractDraft) -> list[str]:
    return [name for name, port in (("embedder", draft.embedder_port), ("engram", draft.engram_port)) if port]
