"""JUnit XML: a test case for each check, and one for the verdict, so that only a PASS has no failure or error."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from verify.base.text import escape_for_terminal
from verify.datamodel.result import Check, Result
from verify.report import formatting

MAX_FINDING_COUNT = 50  # in each check
MAX_ITEM_COUNT = 50  # in each of a finding's lists
_SUITE_NAME = "verify-soul-contract"
_TAGS_BY_OUTCOME = {"block": "failure", "inconclusive": "error"}
# Jenkins and GitLab interpret `[[ATTACHMENT|path]]` in a test's output as a directive to attach that file.
_ATTACHMENT_DIRECTIVE = re.compile(r"(\[\[[A-Z]+)\|")


def render_result(result: Result, contract_directory: PurePath) -> str:
    test_cases = [
        _build_test_case(check.id, check.outcome, check.summary, _format_check_details(check, result.strict))
        for check in result.checks
    ]
    verdict_line = formatting.format_verdict_line(result)
    test_cases.append(_build_test_case("verdict", result.verdict, verdict_line, _format_verdict_details(result)))
    attributes = {
        "tests": str(len(test_cases)),
        "failures": str(_count_cases_with_tag(test_cases, "failure")),
        "errors": str(_count_cases_with_tag(test_cases, "error")),
        "name": _SUITE_NAME,
        "time": f"{result.seconds:.3f}",
    }
    skipped_count = _count_cases_with_tag(test_cases, "skipped")
    root = Element("testsuites", attributes)
    timestamp = _escape_text(result.started)
    suite = SubElement(root, "testsuite", attributes, skipped=str(skipped_count), timestamp=timestamp)
    suite.extend(test_cases)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _count_cases_with_tag(test_cases: list[Element], tag: str) -> int:
    return sum(test_case.find(tag) is not None for test_case in test_cases)


def _build_test_case(name: str, outcome: str, summary: str, details: Iterable[str]) -> Element:
    test_case = Element("testcase", classname=_SUITE_NAME, name=_escape_text(name))
    message = _escape_text(formatting.truncate_text(summary, formatting.MAX_TEXT_LENGTH))
    body = _escape_text("\n\n".join(details))
    if outcome == "pass":
        SubElement(test_case, "system-out").text = f"{message}\n\n{body}".rstrip()
    elif outcome == "skipped":
        SubElement(test_case, "skipped", message=message)
    else:
        SubElement(test_case, _TAGS_BY_OUTCOME[outcome], message=message, type=outcome).text = body
    return test_case


def _format_check_details(check: Check, strict: bool) -> Iterable[str]:
    findings = sorted(check.findings, key=lambda finding: (not finding.is_decisive(strict), -finding.node_count))
    for finding in findings[:MAX_FINDING_COUNT]:
        outcome = formatting.get_effective_outcome(finding, strict)
        yield f"{finding.code} ({outcome}): {formatting.format_finding_text(finding, MAX_ITEM_COUNT)}"
        if finding.output:
            yield formatting.truncate_output(finding.output)
    if len(findings) > MAX_FINDING_COUNT:
        yield formatting.format_omitted_count(len(findings) - MAX_FINDING_COUNT)


def _format_verdict_details(result: Result) -> Iterable[str]:
    yield formatting.describe_verdict(result)
    for change in result.loosened:
        yield f"Loosened since {result.base}: {change}"
    for note in formatting.format_notes(result):
        yield formatting.truncate_text(note, formatting.MAX_TEXT_LENGTH)
    for scope_line in result.scope:
        yield f"Scope: {scope_line}"


def _escape_text(text: str) -> str:
    return _ATTACHMENT_DIRECTIVE.sub(r"\1\\x7c", escape_for_terminal(text, multiline=True))
