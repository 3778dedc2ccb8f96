from collections.abc import Iterator
from pathlib import Path

import click

from verify.base.files import read_text
from verify.base.text import escape_for_terminal, format_count
from verify.cli.diff import format_change_counts, format_loss_rows, load_optional_contract
from verify.recovery.difference import build_loss_entry
from verify.recovery.restore import RestoreResult, restore_from_backup

_PATH_TYPE = click.Path(path_type=Path)


@click.command("restore")
@click.argument("backup", type=_PATH_TYPE)
@click.argument("store", type=_PATH_TYPE)
@click.option("--out", type=_PATH_TYPE, required=True, metavar="FILE", help="The new store. It must not exist yet.")
@click.option("--skip", multiple=True, metavar="GLOB", help="Leave out the nodes with this id or label.")
@click.option("--skip-from", multiple=True, type=_PATH_TYPE, metavar="FILE", help="The same for each line of a file.")
@click.option("--revert", multiple=True, metavar="FIELD", help="Restore this field's text even if it was edited.")
@click.pass_context
def command(
    context: click.Context,
    backup: Path,
    store: Path,
    out: Path,
    skip: tuple[str, ...],
    skip_from: tuple[Path, ...],
    revert: tuple[str, ...],
) -> None:
    """Write STORE plus what it lost against BACKUP. Neither input changes."""
    contract, inputs = load_optional_contract(context)
    for file in skip_from:
        skip += tuple(filter(None, map(str.strip, read_text(file).splitlines())))
    result = restore_from_backup(backup, store, out, contract, skip, revert, [*inputs, *skip_from])
    click.echo("\n".join(map(escape_for_terminal, _format_result(result, out, bool(contract)))))


def _format_result(result: RestoreResult, output_file: Path, has_contract: bool) -> Iterator[str]:
    yield "Restored:" if result.restored_changes else "Nothing had to be restored."
    yield from format_loss_rows(list(map(build_loss_entry, result.restored_changes)))
    for old_id, new_id in result.renamed_ids.items():
        yield f"A newer node has the id {old_id}, so the older one was restored as {new_id}, without its edges."
    if result.retained_edits:
        yield "These texts were edited since the backup, and keep their current value. --revert FIELD restores them:"
        yield from format_loss_rows(list(map(build_loss_entry, result.retained_edits)))
    if not has_contract:
        yield "There is no contract here, so nodes that a forget rule covers were restored, except the boot counter."
    if result.allowed_count or result.skipped_count:
        allowed_nodes = format_count(result.allowed_count, "node")
        yield f"Left out: {allowed_nodes} under a rule, {result.skipped_count:,} that you named"
    counts = format_change_counts((change.kind for change in result.restored_changes), "", "repaired", "")
    yield f"Wrote {output_file}, with these restored: {counts}"
