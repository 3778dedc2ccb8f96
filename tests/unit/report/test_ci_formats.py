"""JUnit, SARIF and Markdown, each parsed by a library that consumes it."""

import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt
from sarif.loader import load_sarif_file

from support import report_samples
from verify.datamodel.result import Finding, Location
from verify.report import markdown, sarif
from verify.report.formats import REPORT_FORMATS, render_report

TEXT_FRAGMENTS = [
    *report_samples.HOSTILE_TEXT.split(" "),
    *"`|\\\n\r\t *_#>-+=~<[]!&@:",
    "1.",
    "2)",
    "```",
    "    ",
    "word",
    "::x::",
]
TEXT_STRATEGY = st.lists(st.sampled_from(TEXT_FRAGMENTS) | st.characters(codec="utf-8"), max_size=8).map("".join)


def parse_junit_cases(result):
    (suite,) = JUnitXml.fromstring(render_report(result, "junit").encode())
    declared_counts = (suite.tests, suite.failures, suite.errors, suite.skipped)
    suite.update_statistics()
    assert declared_counts == (suite.tests, suite.failures, suite.errors, suite.skipped)
    return {case.name: case for case in suite}


def parse_sarif_run(result, contract_directory=""):
    return json.loads(render_report(result, "sarif", contract_directory))["runs"][0]


def parse_markdown_tokens(result):
    return MarkdownIt().enable(["table", "strikethrough"]).parse(render_report(result, "markdown"))


@pytest.mark.parametrize("format", REPORT_FORMATS)
def test_report_contains_no_ci_command_or_control_character(format):
    text = render_report(report_samples.make_hostile_result(), format)
    assert "forged" in text
    assert not re.search(r"(?m)^\s*::|##(vso)?\[|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u202e]", text)


@pytest.mark.parametrize("format", REPORT_FORMATS)
def test_report_includes_memory_content_only_in_json_and_html(format):
    result = report_samples.make_result(
        report_samples.make_forget_finding(0, nodes=(report_samples.make_loss(1, content="a secret"),))
    )
    assert ("a secret" in render_report(result, format)) == (format in ("json", "html"))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (report_samples.make_result(report_samples.make_hazard_finding()), {}),
        (
            report_samples.make_result(report_samples.make_hazard_finding(), strict=True),
            {"audit": Failure, "verdict": Failure},
        ),
        (
            report_samples.make_result(report_samples.make_inconclusive_finding()),
            {"witnesses": Error, "verdict": Error},
        ),
        (report_samples.make_result(skip=["routes"]), {"routes": Skipped, "verdict": Error}),
        (report_samples.make_hostile_result(), {"forgets": Failure, "routes": Skipped, "verdict": Failure}),
    ],
)
def test_junit_has_no_failure_or_error_only_for_pass(result, expected):
    assert {name: type(case.result[0]) for name, case in parse_junit_cases(result).items() if case.result} == expected


def test_junit_lists_losses_and_hazards_and_counts_omitted_items():
    cases = parse_junit_cases(
        report_samples.make_result(report_samples.make_forget_finding(234), report_samples.make_hazard_finding())
    )
    assert report_samples.make_loss(0).id in cases["forgets"].result[0].text
    assert "and 184 more" in cases["forgets"].result[0].text
    assert "audit.unguarded (hazard)" in cases["audit"].system_out
    assert "and 9,950 more" in parse_junit_cases(report_samples.make_many_findings_result())["forgets"].result[0].text


def test_junit_escapes_attachment_directive():
    assert "[[ATTACHMENT|" not in render_report(report_samples.make_hostile_result(), "junit")


def test_sarif_consumer_reads_level_and_location(tmp_path):
    finding_without_location = Finding("pin.changed", "A file changed.", "Pin again.")
    result = report_samples.make_result(
        report_samples.make_forget_finding(3),
        finding_without_location,
        report_samples.make_hazard_finding(),
        report_samples.make_hazard_finding(accepted="known"),
    )
    (tmp_path / "gate.sarif").write_text(render_report(result, "sarif", "my souls/a"))
    records = load_sarif_file(str(tmp_path / "gate.sarif")).get_records()
    assert [(record["Code"], record["Severity"], record["Location"], record["Line"]) for record in records] == [
        ("forget.unexpected", "error", "my%20souls/a/dist/soul.c", 412),
        ("pin.changed", "error", "my%20souls/a/soul-contract.toml", 1),
        ("audit.unguarded", "warning", "my%20souls/a/dist/soul.c", 977),
    ]


@pytest.mark.parametrize(("file", "uri"), [("../é#.c", "souls/%C3%A9%23.c"), ("/usr/x.h", "file:///usr/x.h")])
def test_sarif_paths_are_uris_relative_to_repository_root(file, uri):
    run = parse_sarif_run(
        report_samples.make_result(report_samples.make_hazard_finding(locations=(Location(file),))), "souls/a"
    )
    assert run["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == uri


@pytest.mark.parametrize(
    ("result", "codes"),
    [
        (report_samples.make_result(), []),
        (report_samples.make_result(report_samples.make_inconclusive_finding()), ["witness.dead"]),
        (report_samples.make_result(skip=["boot"]), ["witness.not_run"]),
    ],
)
def test_sarif_reports_inconclusive_run_as_successful_with_error_result(result, codes):
    run = parse_sarif_run(result)
    assert run["invocations"][0]["executionSuccessful"]
    assert [(item["ruleId"], item["level"]) for item in run["results"]] == [(code, "error") for code in codes]


def test_sarif_reports_accepted_finding_as_notification_only():
    run = parse_sarif_run(report_samples.make_result(report_samples.make_hazard_finding(accepted="known")))
    assert (run["results"], run["properties"]["accepted"]) == ([], 1)
    assert "Accepted: known" in run["invocations"][0]["toolExecutionNotifications"][-1]["message"]["text"]


def test_sarif_locates_call_and_links_to_search():
    locations = (Location("dist/soul.c", 412), Location("dist/soul.c", 405))
    (item,) = parse_sarif_run(report_samples.make_result(report_samples.make_forget_finding(1, locations=locations)))[
        "results"
    ]
    (call,) = item["locations"]
    (search,) = item["relatedLocations"]
    assert [location["physicalLocation"]["region"]["startLine"] for location in (call, search)] == [412, 405]
    assert f"[line 405]({search['id']})" in item["message"]["text"]


@pytest.mark.parametrize("format", ["markdown", "junit", "sarif"])
@pytest.mark.parametrize(("line_count", "expected_count"), [(40, 40), (400, 0)])
def test_report_includes_remedy_snippet_completely_or_not_at_all(format, line_count, expected_count):
    remedy = "Add:" + f"\npasted = {'1' * 70}" * line_count
    result = report_samples.make_result(report_samples.make_forget_finding(1, remedy=remedy))
    assert render_report(result, format).count("pasted") == expected_count


def test_sarif_escapes_links_and_placeholders():
    run = parse_sarif_run(report_samples.make_hostile_result("[a](https://example.com) {0}"))
    text = run["results"][0]["message"]["text"]
    assert text.startswith(r"[a]\x28https://example.com) {{0}}")


def test_sarif_stays_within_upload_limits_and_counts_omitted_findings(monkeypatch):
    run = parse_sarif_run(report_samples.make_many_findings_result())
    assert (len(run["results"]), run["properties"]["findings"]) == (5000, 10_000)
    assert "5,000 more" in run["invocations"][0]["toolExecutionNotifications"][-1]["message"]["text"]
    monkeypatch.setattr(sarif, "MAX_REPORT_BYTES", 100_000)
    assert len(render_report(report_samples.make_long_text_result(6), "sarif")) <= 100_000


def test_markdown_lists_loosened_settings_first_and_names_losses():
    text = render_report(
        report_samples.make_result(report_samples.make_forget_finding(234), base="main", loosened=("a new rule",)),
        "markdown",
    )
    assert text.index("GATE BLOCK") < text.index("a new rule") < text.index("| Check")
    for expected in (report_samples.make_loss(0).id, "mem_boot_count_inc", "and 214 more", 'label = "note:*"\nmax = 1'):
        assert expected in text


def test_markdown_fits_comment_limit_and_counts_omitted_findings():
    assert "and 9,980 more" in render_report(report_samples.make_many_findings_result(), "markdown")
    assert len(render_report(report_samples.make_long_text_result(5), "markdown").encode()) <= markdown.MAX_REPORT_BYTES


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(TEXT_STRATEGY)
@example(report_samples.HOSTILE_TEXT)
@example("1. item")
def test_markdown_structure_is_independent_of_text(text):
    def get_token_types(tokens):
        inline_tokens = [child for token in tokens for child in token.children or ()]
        return [token.type for token in tokens + inline_tokens if token.type not in ("text", "code_inline", "fence")]

    tokens = parse_markdown_tokens(report_samples.make_hostile_result(f"{text} end"))
    assert get_token_types(tokens) == get_token_types(
        parse_markdown_tokens(report_samples.make_hostile_result("plain"))
    )
    prose = " ".join(child.content for token in tokens for child in token.children or () if child.type == "text")
    assert not re.search(r"[@#$]|www\.|://|:\w+:", prose)
