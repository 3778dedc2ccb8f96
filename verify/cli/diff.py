from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from verify.base.text import escape_for_terminal, format_count
from verify.contract.load import load_contract
from verify.contract.model import Contract
from verify.gate.outputs import list_input_files
from verify.recovery.difference import Difference, LossEntry, compare_snapshot_files, export_lost_nodes
from verify.report.cleanup import remove_stale_reports_on_error
from verify.report.formats import parse_destination, prepare_destinations
from verify.report.formatting import MAX_CELL_LENGTH, MAX_TEXT_LENGTH, truncate_text
from verify.report.json import format_safe_json

_PATH_TYPE = click.Path(path_type=Path)
_MAX_ROW_COUNT = 50


@click.command("diff")
@click.argument("before", type=_PATH_TYPE)
@click.argument("after", type=_PATH_TYPE)
@click.option("--export", type=_PATH_TYPE, metavar="FILE", help="Write the lost nodes and their edges as a snapshot.")
@click.option("--report", "reports", multiple=True, metavar="json=PATH", help="Write every loss as JSON.")
@click.option("--show-content", is_flag=True, help="Show the lost memories' text.")
@click.pass_context
def command(
    context: click.Context, before: Path, after: Path, export: Path | None, reports: tuple[str, ...], show_content: bool
) -> int:
    """Report what the snapshot AFTER lost against BEFORE. Exits 1 if it lost anything."""
    with remove_stale_reports_on_error(reports):
        destinations = [parse_destination(report, ("json",)) for report in reports]
        contract, inputs = load_optional_contract(context)
        inputs += [before, after]
        prepare_destinations(destinations, filter(None, [*inputs, export]))
    comparison = compare_snapshot_files(before, after, contract, show_content)
    lines = list(_format_difference(comparison.difference))
    if export:
        exported_count = export_lost_nodes(comparison, export, inputs)
        lines.insert(-1, f"Exported {format_count(exported_count, 'node')} to {export}")
    for destination in destinations:
        destination.write_text(format_safe_json(comparison.difference))
    click.echo(
        "\n".join(map(escape_for_terminal, lines)), err=any(destination.is_stdout for destination in destinations)
    )
    return int(comparison.difference.lost)


def load_optional_contract(context: click.Context) -> tuple[Contract | None, list[Path]]:
    """Return the contract, if there is one, and its input files. It must exist only if `--contract` was given."""
    file: Path = context.obj
    is_explicit = context.find_root().get_parameter_source("contract") is not ParameterSource.DEFAULT
    contract = load_contract(file) if is_explicit or file.exists() else None
    return contract, [file, *(list_input_files(contract) if contract else ())]


def format_loss_rows(losses: Sequence[LossEntry], overflow_hint: str = "") -> Iterator[str]:
    """Yield an aligned row for each of the first losses, then a count of the others followed by `overflow_hint`."""
    shown_losses = losses[:_MAX_ROW_COUNT]
    rows = list(map(_format_cells, shown_losses))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for loss, row in zip(shown_losses, rows, strict=True):
        cells = [*map(str.ljust, row, widths, strict=False), _format_remarks(loss)]
        yield f"  {'  '.join(cells)}".rstrip()
        if loss.content:
            yield f"    | {truncate_text(loss.content, MAX_TEXT_LENGTH)}"
    if len(losses) > len(shown_losses):
        yield f"  and {len(losses) - len(shown_losses):,} more{overflow_hint}"


def _format_cells(loss: LossEntry) -> list[str]:
    cells = (loss.kind, loss.id, loss.node_type, loss.label)
    return [truncate_text(escape_for_terminal(cell), MAX_CELL_LENGTH) for cell in cells]


def _format_remarks(loss: LossEntry) -> str:
    remarks = "; ".join(filter(None, (loss.detail, *(f"exceeds rule: {rule}" for rule in loss.rules))))
    return f"({truncate_text(remarks, MAX_CELL_LENGTH)})" if remarks else ""


def format_change_counts(kinds: Iterable[str], node_suffix: str, change_verb: str, edge_suffix: str) -> str:
    counts = Counter(kinds)
    parts = [
        format_count(counts["deleted"], "node") + node_suffix,
        f"{counts['changed']:,} {change_verb}",
        format_count(counts["edge"], "edge") + edge_suffix,
    ]
    if counts["table"]:
        parts.append(f"top-level values {change_verb}")
    return ", ".join(parts)


def _format_difference(difference: Difference) -> Iterator[str]:
    for name, summary in (("before", difference.before), ("after", difference.after)):
        yield f"{name:<7}{summary.file}: {format_count(summary.nodes, 'node')}, {format_count(summary.edges, 'edge')}"
    if difference.after.damage:
        yield f"AFTER cannot be loaded: {difference.after.damage}. Only its complete records were compared."
        yield "A soul that boots on it may start empty and save over it. Stop the soul, copy AFTER, and restore BEFORE."
    if difference.volatile:
        yield f"Not compared, as the contract says: {', '.join(difference.volatile)}"
    for rules, count in Counter(loss.rules for loss in difference.covered).items():
        reason = f"rule: {'; '.join(rules)}" if rules else "already marked as deleted"
        yield f"Allowed: {format_count(count, 'node')} ({reason})"
    losses = sorted(difference.losses, key=lambda loss: bool(loss.rules))
    yield from format_loss_rows(losses, " (--report json=FILE has all)")
    yield _format_summary(difference)


def _format_summary(difference: Difference) -> str:
    if difference.lost:
        counts = format_change_counts((loss.kind for loss in difference.losses), " deleted", "changed", " lost")
        return f"LOST: {counts}; {format_count(difference.added, 'node')} added"
    return f"Nothing lost of {format_count(difference.before.nodes, 'node')} in these files; {difference.added:,} added"
