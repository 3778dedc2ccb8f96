"""SARIF 2.1.0, within the limits of GitHub code scanning."""

import posixpath
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from verify.base.text import escape_for_terminal
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Finding, Location, Result
from verify.report import formatting
from verify.report.json import format_safe_json
from verify.report.rules import get_rule_text

MAX_RESULT_COUNT = 5000  # GitHub displays no more than this
MAX_REPORT_BYTES = 9_000_000  # GitHub accepts 10 MB after compression
MAX_ITEM_COUNT = 20  # in each of a finding's lists
_MAX_NOTE_COUNT = 100  # lines about the previous release and the stores
_SHRINK_MARGIN = 0.95  # results vary in size, so each shrinking step aims below the size limit
_SCHEMA_URL = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_LEVELS_BY_OUTCOME = {"block": "error", "inconclusive": "error", "hazard": "warning"}
_NOT_RUN_FINDING = Finding(
    FindingCode.WITNESS_NOT_RUN,
    "The gate could not run every check, so there is no verdict on this soul.",
    "Read the job's log, fix the cause, and run the gate again.",
    outcome="inconclusive",
)

type _JsonObject = dict[str, Any]


def render_result(result: Result, contract_directory: PurePath) -> str:
    findings = _select_findings(result)
    sarif_results = [_build_result(finding, result, contract_directory) for finding in findings[:MAX_RESULT_COUNT]]
    while True:
        text = format_safe_json(_build_log(result, sarif_results, len(findings)))
        if len(text) <= MAX_REPORT_BYTES or len(sarif_results) <= 1:
            return text
        retained_count = int(len(sarif_results) * _SHRINK_MARGIN * MAX_REPORT_BYTES / len(text))
        del sarif_results[max(1, retained_count) :]


def _select_findings(result: Result) -> list[Finding]:
    """Return the findings that become SARIF results.

    GitHub rejects a run that is marked unsuccessful, so an inconclusive run always has a result. GitHub ignores SARIF
    suppressions, so an accepted finding has none.
    """
    groups = formatting.group_findings(result)
    if result.verdict == "inconclusive" and not groups.decisive:
        return [_NOT_RUN_FINDING, *groups.hazards]
    return [*groups.decisive, *groups.hazards]


def _build_log(result: Result, sarif_results: list[_JsonObject], finding_count: int) -> _JsonObject:
    accepted_findings = formatting.group_findings(result).accepted
    notifications = list(_list_notifications(result, accepted_findings))
    if omitted_count := finding_count - len(sarif_results):
        omission = f"The worst {len(sarif_results):,} findings, {formatting.format_omitted_count(omitted_count)}"
        notifications.append(("warning", omission))
    codes = dict.fromkeys(sarif_result["ruleId"] for sarif_result in sarif_results)
    rules = [_build_rule(code) for code in codes]
    invocation = {
        "executionSuccessful": True,
        "exitCode": result.exit_code,
        "toolExecutionNotifications": [
            {"level": level, "message": _build_message(text)} for level, text in notifications
        ],
    }
    run = {
        "tool": {"driver": {"name": "verify-soul-contract", "version": result.tool_version, "rules": rules}},
        "invocations": [invocation],
        "results": sarif_results,
        "properties": {
            "verdict": result.verdict,
            "smoke": result.smoke,
            "findings": finding_count,
            "accepted": len(accepted_findings),
        },
    }
    return {"$schema": _SCHEMA_URL, "version": "2.1.0", "runs": [run]}


def _list_notifications(result: Result, accepted_findings: list[Finding]) -> Iterator[tuple[str, str]]:
    """Yield the level and the text of each notification."""
    verdict_level = "error" if result.verdict == "inconclusive" else "note"
    yield verdict_level, formatting.format_verdict_line(result)
    for change in result.loosened[:MAX_ITEM_COUNT]:
        yield "warning", f"Loosened since {result.base}: {change}"
    for check in result.checks:
        if check.outcome == "skipped":
            yield "warning", f"Skipped {check.id}: {check.summary}"
    for note in formatting.format_notes(result)[:_MAX_NOTE_COUNT]:
        yield "note", formatting.truncate_text(note, formatting.MAX_TEXT_LENGTH)
    for finding in accepted_findings[:MAX_ITEM_COUNT]:
        yield "note", f"Accepted {finding.code}: {formatting.format_finding_text(finding, max_item_count=1)}"


def _build_rule(code: str) -> _JsonObject:
    rule_text = get_rule_text(code)
    return {
        "id": code,
        "shortDescription": _build_message(code.replace(".", ": ").replace("_", " ")),
        "fullDescription": _build_message(rule_text.description),
        "help": _build_message(rule_text.help),
    }


def _build_result(finding: Finding, result: Result, contract_directory: PurePath) -> _JsonObject:
    outcome = formatting.get_effective_outcome(finding, result.strict)
    primary_location, *related_locations = _select_locations(finding, result)
    sarif_result: _JsonObject = {
        "ruleId": finding.code,
        "level": _LEVELS_BY_OUTCOME[outcome],
        "message": _build_message(formatting.format_finding_text(finding, MAX_ITEM_COUNT)),
        "locations": [_build_location(primary_location, contract_directory)],
        "properties": {"standing": outcome, "nodes": finding.node_count},
    }
    if not related_locations:
        return sarif_result
    # Code scanning displays only the first location of a result, and those that its message links to.
    sarif_locations = []
    links = []
    for location_id, location in enumerate(related_locations, 1):
        sarif_locations.append(_build_location(location, contract_directory) | {"id": location_id})
        link_text = f"line {location.line}" if location.line else "a file"
        links.append(f"[{link_text}]({location_id})")
    sarif_result["relatedLocations"] = sarif_locations
    sarif_result["message"]["text"] += f"\nSee also {', '.join(links)}."
    return sarif_result


def _select_locations(finding: Finding, result: Result) -> list[Location]:
    """Return the distinct locations of `finding`, or else the source or the contract: code scanning requires one."""
    if finding.locations:
        return list(dict.fromkeys(finding.locations))[:MAX_ITEM_COUNT]
    if finding.functions or finding.nodes:
        return [Location(result.inputs.source)]
    return [Location(PurePath(result.inputs.contract).name)]


def _build_location(location: Location, contract_directory: PurePath) -> _JsonObject:
    path = posixpath.normpath(contract_directory / location.file)
    uri = quote(path, errors="surrogateescape")
    if posixpath.isabs(path):
        uri = f"file://{uri}"
    sarif_location: _JsonObject = {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": location.line or 1}}
    }
    if location.note:
        sarif_location["message"] = _build_message(formatting.truncate_text(location.note, formatting.MAX_TEXT_LENGTH))
    return sarif_location


def _build_message(text: str) -> dict[str, str]:
    """Return a SARIF message with `text` escaped: SARIF treats `{0}` as a placeholder, `[text](target)` as a link."""
    escaped_text = escape_for_terminal(text, multiline=True)
    return {"text": escaped_text.replace("{", "{{").replace("}", "}}").replace("](", "]\\x28")}
