"""The report for a terminal or a log.

Decisive findings get most of the space. Only the last line can contain a verdict such as `GATE PASS`.
"""

import shutil
import sys
from collections.abc import Sequence

import click

from verify.base.text import format_count, format_list
from verify.datamodel.result import Finding, Loss, PreviousRelease, Result
from verify.report import formatting
from verify.report.formatting import truncate_text
from verify.report.terminal_buffer import OUTCOME_COLORS, TerminalBuffer, is_color_disabled

# The first decisive finding is always printed in full. Later ones are, while the total fits in this many lines.
MAX_FINDING_LINE_COUNT = 60

# Widths, in characters.
_MIN_WIDTH = 80
_MAX_WIDTH = 120
_MAX_ID_WIDTH = 48
_MAX_TYPE_WIDTH = 20
_MIN_LABEL_WIDTH = 20
_MAX_LOCATION_LENGTH = 2 * formatting.MAX_CELL_LENGTH  # a path and a note
_TAB_WIDTH = 4

# Limits on wrapped lines and on list items, which keep the report short. The HTML report has the rest.
_MAX_TEXT_LINE_COUNT = 8  # of a message, or of a program's output
_MAX_LOOSENED_LINE_COUNT = 4
_MAX_SUMMARY_LINE_COUNT = 3
_MAX_SHORT_LINE_COUNT = 2
_MAX_LOSS_COUNT = 5
_MAX_NAME_COUNT = 6
_MAX_LOCATION_COUNT = 12
_MAX_SUMMARY_COUNT = 6
_MAX_LOOSENED_COUNT = 20
_MAX_STORE_COUNT = 20
_MAX_COMPARISON_COUNT = 12
_MAX_CODE_COUNT = 3
_MAX_FUNCTION_COUNT = 2

_STATUS_LABELS = {"pass": "ok", "block": "BLOCK", "inconclusive": "INCONCLUSIVE", "skipped": "-"}
_MIN_STATUS_WIDTH = 6  # the column widens only in a report that has a longer label
_FULL_REPORT_OPTION = "--report html=FILE"
_INDENT = "  "


def print_result(result: Result, *, use_stderr: bool = False) -> None:
    """Print `result`. Set `use_stderr` when another report is written to standard output."""
    stream = sys.stderr if use_stderr else sys.stdout
    width = min(max(shutil.get_terminal_size().columns, _MIN_WIDTH), _MAX_WIDTH)
    buffer = TerminalBuffer(width, stream.encoding or "utf-8")
    groups = formatting.group_findings(result)
    _add_loosened_settings(buffer, result)
    _add_check_table(buffer, result)
    _add_decisive_findings(buffer, groups.decisive)
    if result.stores:
        buffer.add_line(formatting.format_store_summary(result))
        _add_list(buffer, formatting.format_store_lines(result), _MAX_STORE_COUNT, _MAX_SHORT_LINE_COUNT)
    if result.previous:
        _add_release_comparison(buffer, result.previous)
    is_pass = result.verdict == "pass"
    hazard_heading = f"{format_count(len(groups.hazards), 'hazard')} (--strict blocks)"
    _add_nondecisive_findings(buffer, groups.hazards, "hazard", hazard_heading, is_pass)
    accepted_heading = format_count(len(groups.accepted), "accepted finding")
    _add_nondecisive_findings(buffer, groups.accepted, "accepted", accepted_heading, is_pass)
    if is_pass and result.scope:
        buffer.add_line("Scope of this pass")
        _add_list(buffer, result.scope, len(result.scope), max_line_count=None)
    _add_output_paths(buffer, result)
    verdict_line = click.style(formatting.format_verdict_line(result), fg=OUTCOME_COLORS[result.verdict], bold=True)
    click.echo("\n".join([*buffer.lines, verdict_line]), err=use_stderr, color=False if is_color_disabled() else None)


def _add_loosened_settings(buffer: TerminalBuffer, result: Result) -> None:
    if result.base is None:
        return
    if result.loosened:
        buffer.add_line(truncate_text(f"Loosened since {result.base}", buffer.width), "hazard")
        _add_list(buffer, result.loosened, _MAX_LOOSENED_COUNT, _MAX_LOOSENED_LINE_COUNT)
    else:
        buffer.add_line(truncate_text(f"Nothing loosened since {result.base}", buffer.width))


def _add_check_table(buffer: TerminalBuffer, result: Result) -> None:
    """Add a row for each check. In a pass, a summary states the limits of its claim, so it is never truncated."""
    status_width = max([_MIN_STATUS_WIDTH, *(len(_STATUS_LABELS[check.outcome]) for check in result.checks)])
    id_width = max((len(check.id) for check in result.checks), default=0)
    for check in result.checks:
        prefix = f"{_STATUS_LABELS[check.outcome]:<{status_width}} {check.id:<{id_width}}  "
        row = prefix + check.summary
        if result.verdict == "pass":
            buffer.add_paragraph(row, "", None, check.outcome, styled_length=status_width, hanging_indent=len(prefix))
        else:
            buffer.add_line(_fit_to_width(buffer, row), check.outcome, styled_length=status_width)
    buffer.add_line("")


def _add_release_comparison(buffer: TerminalBuffer, previous: PreviousRelease) -> None:
    buffer.add_paragraph(formatting.format_comparison_heading(previous), "", _MAX_SHORT_LINE_COUNT)
    changes = formatting.format_release_comparison(previous, include_unchanged=False)
    _add_list(buffer, changes, _MAX_COMPARISON_COUNT, _MAX_SUMMARY_LINE_COUNT)


def _add_output_paths(buffer: TerminalBuffer, result: Result) -> None:
    if result.artifact:
        buffer.add_line(f"Artifact: {result.artifact}")
    if result.kept:
        buffer.add_line(f"Stores and logs kept in: {result.kept}")


def _add_decisive_findings(buffer: TerminalBuffer, findings: Sequence[Finding]) -> None:
    section_start = len(buffer.lines)
    for index, finding in enumerate(findings):
        finding_start = len(buffer.lines)
        _add_finding(buffer, finding)
        if index > 0 and len(buffer.lines) - section_start > MAX_FINDING_LINE_COUNT:
            del buffer.lines[finding_start:]
            summaries = [_summarize_finding(remaining_finding) for remaining_finding in findings[index:]]
            heading = f"{format_count(len(summaries), 'more finding')} ({_FULL_REPORT_OPTION} has all)"
            buffer.add_line(heading, finding.outcome)
            _add_list(buffer, summaries, _MAX_SUMMARY_COUNT, _MAX_SHORT_LINE_COUNT)
            return


def _add_finding(buffer: TerminalBuffer, finding: Finding) -> None:
    heading = f"{finding.code}: {finding.message}"
    buffer.add_paragraph(heading, "", _MAX_TEXT_LINE_COUNT, finding.outcome, styled_length=len(finding.code))
    locations = list(dict.fromkeys(map(formatting.format_location_with_note, finding.locations)))
    if len(locations) > _MAX_LOCATION_COUNT:
        locations = [f"{format_count(len(locations), 'location')} ({_FULL_REPORT_OPTION} lists them)"]
    for location in locations:
        buffer.add_line(f"  at {truncate_text(location, _MAX_LOCATION_LENGTH)}")
    if finding.nodes:
        buffer.add_paragraph(formatting.format_loss_summary(finding), _INDENT, _MAX_SUMMARY_LINE_COUNT)
        _add_loss_table(buffer, finding.nodes, finding.node_count)
    else:
        buffer.add_paragraph(_format_remaining_details(finding, locations), _INDENT, _MAX_TEXT_LINE_COUNT)
    for line in _select_output_lines(finding.output):
        buffer.add_line(_fit_to_width(buffer, f"  | {line}"))
    _add_remedy(buffer, finding)
    buffer.add_line("")


def _format_remaining_details(finding: Finding, printed_locations: Sequence[str]) -> str:
    """Return the details of `finding` that neither its message nor `printed_locations` already show."""
    details = []
    for heading, value in formatting.format_finding_details(finding, _MAX_NAME_COUNT):
        is_printed = all(item in finding.message or item in printed_locations for item in value.split(", "))
        if heading != "At" and not is_printed:
            details.append(f"{heading}: {value}")
    return "; ".join(details)


def _add_remedy(buffer: TerminalBuffer, finding: Finding) -> None:
    advice, snippet = formatting.split_remedy(finding)
    buffer.add_paragraph(f"Remedy: {advice}", _INDENT, None, "remedy", styled_length=len(f"{_INDENT}Remedy:"))
    if snippet:
        for line in snippet.split("\n"):  # not wrapped, so that the lines can be pasted
            buffer.add_line(f"    {line.expandtabs(_TAB_WIDTH)}")


def _add_loss_table(buffer: TerminalBuffer, losses: Sequence[Loss], total_count: int) -> None:
    top_losses = formatting.select_top_losses(losses, _MAX_LOSS_COUNT)
    node_ids = [truncate_text(buffer.sanitize_text(loss.id), _MAX_ID_WIDTH) for loss in top_losses]
    node_types = [
        truncate_text(buffer.sanitize_text(formatting.format_loss_node_type(loss)), _MAX_TYPE_WIDTH)
        for loss in top_losses
    ]
    id_width = max(map(len, node_ids))
    type_width = max(map(len, node_types))
    for loss, node_id, node_type in zip(top_losses, node_ids, node_types, strict=True):
        prefix = f"    {node_id:<{id_width}} {node_type:<{type_width}} "
        label = formatting.format_loss_label(loss)
        if details := formatting.format_loss_details(loss):
            label += f" ({details})"
        label_width = max(buffer.width - len(prefix), _MIN_LABEL_WIDTH)
        buffer.add_line(prefix + truncate_text(buffer.sanitize_text(label), label_width))
    if total_count > len(top_losses):
        buffer.add_line(f"    and {total_count - len(top_losses):,} more")


def _add_nondecisive_findings(
    buffer: TerminalBuffer, findings: Sequence[Finding], style: str, heading: str, is_pass: bool
) -> None:
    """Add hazards or accepted findings: as a list in a pass, otherwise as one line of codes."""
    if not findings:
        return
    if is_pass:
        buffer.add_line(heading, style)
        summaries = [_summarize_finding(finding) for finding in findings]
        _add_list(buffer, summaries, _MAX_SUMMARY_COUNT, _MAX_SUMMARY_LINE_COUNT)
    else:
        codes = format_list(list(dict.fromkeys(finding.code for finding in findings)), _MAX_CODE_COUNT)
        buffer.add_line(_fit_to_width(buffer, f"{heading}: {codes}"), style, len(heading))


def _add_list(buffer: TerminalBuffer, items: Sequence[str], max_item_count: int, max_line_count: int | None) -> None:
    """Add `items`, each wrapped to `max_line_count` lines. The line that counts omitted items is itself an item."""
    visible_items = items if len(items) <= max_item_count else items[: max_item_count - 1]
    for item in visible_items:
        buffer.add_paragraph(f"- {item}", _INDENT, max_line_count)
    if len(visible_items) < len(items):
        buffer.add_line(f"  and {len(items) - len(visible_items):,} more")


def _fit_to_width(buffer: TerminalBuffer, line: str) -> str:
    return truncate_text(buffer.sanitize_text(line), buffer.width)


def _summarize_finding(finding: Finding) -> str:
    prefix: str = finding.code
    functions = formatting.get_responsible_functions(finding)
    if functions and functions[0] not in finding.message:
        prefix += f" in {format_list(functions, _MAX_FUNCTION_COUNT)}"
    if finding.accepted:
        prefix += f" (accepted: {finding.accepted})"
    return f"{prefix}: {finding.message}"


def _select_output_lines(output: str) -> list[str]:
    """Return the lines from a compiler's first error on, or else the last lines, which show why a soul exited."""
    lines = [line.expandtabs(_TAB_WIDTH).removesuffix("\r") for line in output.split("\n") if line.strip()]
    error_index = next((index for index, line in enumerate(lines) if "error:" in line.lower()), len(lines))
    tail_index = max(0, len(lines) - _MAX_TEXT_LINE_COUNT)
    start_index = min(error_index, tail_index)
    return lines[start_index : start_index + _MAX_TEXT_LINE_COUNT]
