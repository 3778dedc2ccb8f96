"""Text that all report formats share."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from verify.base.text import escape_for_terminal, format_count, format_list
from verify.datamodel.coverage import Coverage
from verify.datamodel.result import Compared, Finding, Location, Loss, PreviousRelease, Result

# Character limits for the formats whose consumers limit a report's size.
MAX_CELL_LENGTH = 160
MAX_TEXT_LENGTH = 2000
_MAX_SNIPPET_BYTES = 6000
# Item limits that keep an inline list readable.
_MAX_BOOT_COUNT = 4
_MAX_CHANGED_NAME_COUNT = 12
_MAX_PREVIOUS_FINDING_COUNT = 3
_MAX_FUNCTION_COUNT = 3

_ELLIPSIS = "..."
# For each kind of `Compared`, the headings for the names that this build added and removed.
_CHANGE_HEADINGS = {
    "field": ("Now saved", "No longer saved"),
    "builtin": ("New builtins", "Builtins removed"),
    "call": ("The soul now calls", "The soul no longer calls"),
}
# For each kind of `Compared` whose values are counts, the text before its name.
_COUNT_PREFIXES = {"search": "Hits of", "deletions": "Deleted in a boot by"}
_IDENTITY_PATTERN = re.compile(r"identity|value|\bself\b", re.IGNORECASE)
_LOSS_NOUNS = {
    "deleted": ("memory deleted", "memories deleted"),
    "changed": ("memory changed", "memories changed"),
    "edge": ("edge lost", "edges lost"),
}


class FindingGroups(NamedTuple):
    decisive: list[Finding]
    hazards: list[Finding]
    accepted: list[Finding]


def group_findings(result: Result) -> FindingGroups:
    groups = FindingGroups([], [], [])
    for finding in result.findings:
        match get_effective_outcome(finding, result.strict):
            case "hazard":
                groups.hazards.append(finding)
            case "accepted":
                groups.accepted.append(finding)
            case _:
                groups.decisive.append(finding)
    return groups


def describe_verdict(result: Result) -> str:
    if result.verdict == "block":
        return "The gate found a violation. Do not publish this soul."
    if result.verdict == "inconclusive":
        return "The gate could not observe enough to pass this soul. Do not publish it."
    description = "Every check passed, within the scope below."
    return f"{description} A release needs a full run." if result.smoke else description


def format_verdict_line(result: Result) -> str:
    line = f"GATE {result.verdict.upper()}"
    return f"{line} (smoke run: not for release)" if result.smoke else line


def get_effective_outcome(finding: Finding, strict: bool) -> str:
    """Return "block" or "inconclusive" if `finding` affects the verdict, otherwise "hazard" or "accepted"."""
    if finding.is_decisive(strict):
        return finding.outcome
    return "hazard" if finding.accepted is None else "accepted"


def format_location(location: Location) -> str:
    return f"{location.file}:{location.line}" if location.line else location.file


def format_location_with_note(location: Location) -> str:
    text = format_location(location)
    return f"{text} ({location.note})" if location.note else text


def format_release_comparison(previous: PreviousRelease, include_unchanged: bool = True) -> list[str]:
    """Return a line for each search and for each other difference between the two builds, changed counts first."""
    lines = _format_count_comparisons(previous.compared, include_unchanged)
    for kind, (added_heading, removed_heading) in _CHANGE_HEADINGS.items():
        rows = [row for row in previous.compared if row.kind == kind]
        lines += _format_name_changes(rows, added_heading, removed_heading)
    if previous_findings := format_list(previous.own_faults, _MAX_PREVIOUS_FINDING_COUNT, "; "):
        lines.append(f"The previous release's own violations, which do not affect this verdict: {previous_findings}")
    return lines


def _format_count_comparisons(rows: Iterable[Compared], include_unchanged: bool) -> list[str]:
    lines = []
    for row in sorted(rows, key=lambda row: not row.has_changed):
        if row.kind in _COUNT_PREFIXES and (include_unchanged or row.has_changed):
            previous_count = "not run" if row.before is None else row.before
            current_count = "not run" if row.now is None else row.now
            lines.append(f"{_COUNT_PREFIXES[row.kind]} {row.name}: {previous_count} before, {current_count} now")
    return lines


def _format_name_changes(rows: Collection[Compared], added_heading: str, removed_heading: str) -> list[str]:
    names_by_heading = {
        added_heading: [row.name for row in rows if row.before is None],
        removed_heading: [row.name for row in rows if row.now is None],
        "Other parameters": _format_signature_changes(rows),
    }
    return [
        f"{heading}: {format_list(names, _MAX_CHANGED_NAME_COUNT)}"
        for heading, names in names_by_heading.items()
        if names
    ]


def _format_signature_changes(rows: Iterable[Compared]) -> list[str]:
    return [f"{row.name}{row.now}, was {row.before}" for row in rows if row.before and row.now]


def format_comparison_heading(previous: PreviousRelease) -> str:
    if previous.sha256 is None:
        return f"Not compared with {previous.name}, which could not be built"
    heading = f"Compared with {previous.name}"
    if previous.own_faults or any(row.has_changed for row in previous.compared):
        return heading
    return f"{heading}: no change seen in builtins, deletions, fields or searches"


def format_store_lines(result: Result) -> list[str]:
    """Return a line for each snapshot of a run with several, those with findings first."""
    return [
        f"{store.file} ({format_count(store.nodes, 'node')}): {', '.join(store.findings) or 'no finding'}"
        for store in sorted(result.stores, key=lambda store: not store.findings)
    ]


def format_store_summary(result: Result) -> str:
    failed_count = sum(bool(store.findings) for store in result.stores)
    return f"Stores: {failed_count:,} of {len(result.stores):,} failed"


def format_notes(result: Result) -> list[str]:
    """Return the release comparison and the store results as a flat list, for a format that has no headings."""
    notes = []
    if result.previous:
        notes.append(format_comparison_heading(result.previous))
        notes += format_release_comparison(result.previous)
    if result.stores:
        notes.append(format_store_summary(result))
        notes += format_store_lines(result)
    return notes


def format_loss_label(loss: Loss) -> str:
    if loss.label is None:
        return "(label unknown)"
    return loss.label or "(no label)"


def format_loss_node_type(loss: Loss) -> str:
    if loss.node_type is None:
        return "(type unknown)"
    return loss.node_type or "(no type)"


def format_loss_details(loss: Loss) -> str:
    """Describe how `loss` differs from a plain deletion of a user's node. Return an empty string if it does not."""
    is_kind_implied = loss.kind == "deleted" or (loss.kind == "edge" and loss.detail.startswith("edge"))
    description = loss.detail if is_kind_implied else _join_nonempty(": ", loss.kind, loss.detail)
    return _join_nonempty(", ", description, "canary") if loss.canary else description


def _join_nonempty(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))


def format_loss_counts(losses: Collection[Loss], listed_elsewhere_count: int = 0) -> str:
    """Count the user's losses by kind, then the gate's canaries, then the losses that other findings list."""
    counts_by_kind = Counter(loss.kind for loss in losses if not loss.canary)
    parts = [", ".join(format_count(count, *_LOSS_NOUNS[kind]) for kind, count in counts_by_kind.most_common())]
    if canary_count := sum(loss.canary for loss in losses):
        parts.append(f"{format_count(canary_count, 'canary', 'canaries')} that the gate seeded")
    if listed_elsewhere_count:
        parts.append(f"{listed_elsewhere_count:,} more that other findings list")
    return _join_nonempty(", and ", *parts)


def get_responsible_functions(finding: Finding) -> list[str]:
    """Return `finding.functions`, then every other function at the top of the stack of one of its losses."""
    callers = [loss.stack[0] for loss in finding.nodes if loss.stack]
    return list(dict.fromkeys([*finding.functions, *callers]))


def format_loss_summary(finding: Finding) -> str:
    """Return the loss counts, with the responsible functions unless `finding.message` names the first of them."""
    summary = format_loss_total(finding)
    functions = get_responsible_functions(finding)
    if functions and functions[0] not in finding.message:
        summary += f"; by {format_list(functions, _MAX_FUNCTION_COUNT)}"
    return summary


def format_loss_total(finding: Finding) -> str:
    """Return the loss counts over all boots, labelled as such, because `finding.message` counts only the worst boot."""
    counts = format_loss_counts(finding.nodes, finding.nodes_elsewhere)
    if len(finding.boots) > 1:
        return f"Over {format_count(len(finding.boots), 'boot')}: {counts}"
    return counts


def split_remedy(finding: Finding) -> tuple[str, str]:
    """Return the remedy's first line, and the snippet to paste that follows it.

    A partial snippet would be worse than none, so one that is too long is omitted instead of truncated.
    """
    advice, _, snippet = finding.remedy.strip().partition("\n")
    advice = truncate_text(advice, MAX_TEXT_LENGTH)
    if len(escape_for_terminal(snippet, multiline=True).encode()) > _MAX_SNIPPET_BYTES:
        line_count = snippet.count("\n") + 1
        return f"{advice} ({format_count(line_count, 'line')}, in the JSON and HTML reports)", ""
    return advice, snippet


def select_top_losses(losses: Iterable[Loss], max_count: int) -> list[Loss]:
    """Return the first `max_count` losses by priority: the user's nodes before canaries, then identity nodes first."""
    return sorted(losses, key=lambda loss: (loss.canary, not _is_identity_node(loss)))[:max_count]


def _is_identity_node(loss: Loss) -> bool:
    return bool(_IDENTITY_PATTERN.search(f"{loss.node_type} {loss.label}"))


def format_finding_details(finding: Finding, max_item_count: int | None) -> list[tuple[str, str]]:
    """Return a heading and a value for each non-empty list of `finding`, truncated to `max_item_count` items."""
    sections = (
        ("Functions", get_responsible_functions(finding)),
        ("At", [format_location_with_note(location) for location in finding.locations]),
        ("Names", finding.names),
        ("Boots", [format_list(finding.boots, _MAX_BOOT_COUNT, "; ")] if finding.boots else []),
        ("Accepted", [finding.accepted] if finding.accepted else []),
    )
    return [(heading, format_list(items, max_item_count or len(items))) for heading, items in sections if items]


def format_finding_text(finding: Finding, max_item_count: int) -> str:
    """Return `finding` as escaped lines of bounded length, with `max_item_count` items of each list.

    The text never contains the content of a memory.
    """
    lines = [finding.message]
    lines += [f"{heading}: {value}" for heading, value in format_finding_details(finding, max_item_count)]
    if finding.nodes:
        lines.append(f"{format_loss_total(finding)}:")
        lines += [f"  {_format_loss_row(loss)}" for loss in select_top_losses(finding.nodes, max_item_count)]
        if len(finding.nodes) > max_item_count:
            lines.append(f"  {format_omitted_count(len(finding.nodes) - max_item_count)}")
    lines = [truncate_text(escape_for_terminal(line, multiline=True), MAX_TEXT_LENGTH) for line in lines]
    advice, snippet = split_remedy(finding)
    lines.append(escape_for_terminal(f"Remedy: {advice}\n{snippet}".rstrip(), multiline=True))
    return "\n".join(lines)


def _format_loss_row(loss: Loss) -> str:
    cells = (loss.id, format_loss_label(loss), format_loss_node_type(loss), format_loss_details(loss))
    return "  ".join(truncate_text(escape_for_terminal(cell), MAX_CELL_LENGTH) for cell in cells if cell)


def format_omitted_count(count: int) -> str:
    return f"and {count:,} more, in the JSON and HTML reports"


def truncate_output(output: str) -> str:
    """Keep both ends of a long `output`: a compiler's first error is at the start, a soul's exit reason at the end."""
    if len(output) <= MAX_TEXT_LENGTH:
        return output
    half_length = MAX_TEXT_LENGTH // 2
    omitted_length = len(output) - 2 * half_length
    return f"{output[:half_length]}\n... {omitted_length:,} characters omitted ...\n{output[-half_length:]}"


def format_coverage_count(coverage: Coverage) -> str:
    if coverage.matched_before_limit is None:
        return "unknown"
    text = f"{coverage.returned:,} of {coverage.matched_before_limit:,}"
    return f"{text}, truncated" if coverage.truncated else text


def truncate_text(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    return text[: max_length - len(_ELLIPSIS)] + _ELLIPSIS
