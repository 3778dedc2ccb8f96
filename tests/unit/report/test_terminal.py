import io
import os
import pty
import re
import sys

import pytest

from support import report_samples
from verify.datamodel.result import Finding, Location, build_check
from verify.report.progress import show_progress
from verify.report.terminal import MAX_FINDING_LINE_COUNT, print_result


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def default_terminal_environment(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture
def render_terminal(capsys):
    def render_result(result):
        print_result(result)
        return capsys.readouterr().out

    return render_result


@pytest.mark.parametrize(
    ("result", "expected_last_line"),
    [
        (report_samples.make_result(), "GATE PASS"),
        (report_samples.make_result(smoke=True), "GATE PASS (smoke run: not for release)"),
        (report_samples.make_result(report_samples.make_hazard_finding(), strict=True), "GATE BLOCK"),
        (report_samples.make_result(report_samples.make_inconclusive_finding()), "GATE INCONCLUSIVE"),
        (report_samples.make_hostile_result(), "GATE BLOCK"),
    ],
)
def test_print_result_prints_verdict_once_as_last_line(render_terminal, result, expected_last_line):
    text = render_terminal(result)
    assert text.endswith(f"\n{expected_last_line}\n")
    assert len(re.findall("GATE (PASS|BLOCK|INCONCLUSIVE)", text)) == 1


def test_print_result_labels_inconclusive_check_and_aligns_columns(render_terminal):
    result = report_samples.make_result(
        report_samples.make_forget_finding(1), report_samples.make_inconclusive_finding(), skip=["routes"]
    )
    rows = render_terminal(result).splitlines()[: len(result.checks)]
    columns = [re.match(r"(\S+) +(\S+) +(\S)", row) for row in rows]
    statuses = {match[2]: match[1] for match in columns}
    assert statuses == dict.fromkeys(report_samples.PASS_SUMMARIES, "ok") | {
        "forgets": "BLOCK",
        "witnesses": "INCONCLUSIVE",
        "routes": "-",
    }
    assert len({(match.start(2), match.start(3)) for match in columns}) == 1


def test_print_result_names_memories_function_and_remedy_of_block(render_terminal):
    text = render_terminal(report_samples.make_result(report_samples.make_forget_finding(234), kept="kept/boots"))
    unwrapped_text = " ".join(text.split())
    assert "201 memories deleted, and 33 canaries that the gate seeded; by mem_boot_count_inc" in unwrapped_text
    assert "  at dist/soul.c:412\n" in text
    assert f"{report_samples.make_loss(0).id} Identity self:identity:0" in text
    listed_count = sum(report_samples.make_loss(number).id in text for number in range(234))
    assert f"and {234 - listed_count} more" in text
    assert '    [[forget]]\n    label = "note:*"\n    max = 1\n' in text
    assert "kept/boots" in text


def test_print_result_shows_scope_hazards_and_artifact_of_pass(render_terminal):
    accepted = report_samples.make_hazard_finding("prune", accepted="reviewed, until 2027-01-01")
    text = render_terminal(
        report_samples.make_result(report_samples.make_hazard_finding(), accepted, artifact="out/soul")
    )
    for expected in ("No snapshot of yours", "session_close", "2027-01-01", "Artifact: out/soul"):
        assert expected in text


def test_print_result_shows_missing_builtins_and_first_compiler_error(render_terminal):
    output = "note\n" * 50 + "soul.c:3: error: expected ';'\n" + "note\n" * 50
    finding = Finding("build.failed", "It does not build.", "Fix it.", names=("http_delete_json",), output=output)
    text = render_terminal(report_samples.make_result(finding))
    assert "http_delete_json" in text
    assert "soul.c:3: error" in text


def test_print_result_expands_decisive_findings_and_collapses_hazards(render_terminal):
    findings = [
        report_samples.make_forget_finding(30, first_number=100 * index, message=f"Violation {index}.")
        for index in range(50)
    ]
    lines = render_terminal(
        report_samples.make_result(
            *findings,
            *[report_samples.make_hazard_finding(), report_samples.make_hazard_finding(accepted="known")] * 500,
        )
    ).splitlines()
    expanded_count = sum(line.startswith("  Remedy:") for line in lines)
    assert expanded_count >= 3
    assert any(line.startswith(f"{50 - expanded_count} more findings") for line in lines)
    assert [line.split(":")[0] for line in lines[-3:-1]] == ["500 hazards (--strict blocks)", "500 accepted findings"]
    assert len(lines) <= MAX_FINDING_LINE_COUNT + len(report_samples.PASS_SUMMARIES) + 20
    assert max(map(len, lines)) <= 80


def test_print_result_orders_user_memories_before_canaries(render_terminal):
    canary_finding = report_samples.make_forget_finding(
        0, message="Canaries.", nodes=tuple(report_samples.make_loss(index, canary=True) for index in range(9))
    )
    text = render_terminal(
        report_samples.make_result(canary_finding, report_samples.make_forget_finding(1, message="Own."))
    )
    assert text.index("Own.") < text.index("Canaries.")


def test_print_result_truncates_nothing_in_pass(render_terminal):
    claims = [f"claim {number} {'holds only so far ' * 30}" for number in range(30)]
    checks = (
        build_check("forgets", claims[0], [report_samples.FULL_COVERAGE], [report_samples.make_hazard_finding()] * 99),
    )
    text = " ".join(render_terminal(report_samples.make_result(checks=checks, scope=tuple(claims[1:]))).split())
    assert all(claim.strip() in text for claim in claims)


@pytest.mark.parametrize(("count", "is_shown"), [(10, True), (200, False)])
def test_print_result_shows_locations_and_snippet_completely_or_not_at_all(render_terminal, count, is_shown):
    snippet_lines = [f'request = "GET /{"long/" * 20}{number}"' for number in range(3 * count)]
    locations = tuple(Location(f"{'deep/' * 20}soul.c", line + 1) for line in range(count))
    text = render_terminal(
        report_samples.make_result(
            *[report_samples.make_forget_finding(9, remedy="\n".join(["Add:", *snippet_lines]), locations=locations)]
            * 2
        )
    )
    assert {text.count(f"    {line}\n") for line in snippet_lines} == {int(is_shown)}
    assert {f"  at {location.file}:{location.line}\n" in text for location in locations} == {is_shown}


def test_print_result_never_wraps_workflow_command_to_line_start(render_terminal):
    text = render_terminal(
        report_samples.make_result(report_samples.make_forget_finding(1, message="::error::x " * 30))
    )
    assert not re.search(r"(?m)^\s*::", text)


def test_print_result_escapes_text_for_ascii_stream(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    print_result(report_samples.make_hostile_result("é記"))
    assert rb"\xe9\u8a18" in stream.buffer.getvalue()


@pytest.mark.parametrize("no_color", ["", "1"])
def test_print_result_uses_colour_on_terminal_unless_no_color_is_set(monkeypatch, no_color):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys, "stdout", FakeTerminal())
    print_result(report_samples.make_result())
    assert ("\x1b[" in sys.stdout.getvalue()) == (not no_color)


def test_show_progress_escapes_step_name_on_terminal(monkeypatch):
    pty_master, pty_slave = pty.openpty()
    with (
        os.fdopen(pty_slave, "w") as terminal,
        os.fdopen(pty_master, "rb", buffering=0) as terminal_reader,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stderr", terminal)
        with show_progress() as set_step:
            set_step("boot [bold]two\x1b[2J")
        print("done", file=terminal, flush=True)
        output = b""
        while b"done" not in output:
            output += terminal_reader.read(4096)
    assert rb"boot [bold]two\x1b[2J" in output


def test_show_progress_is_silent_for_short_run_in_pipe(capsys):
    with show_progress() as set_step:
        set_step("building")
    assert capsys.readouterr() == ("", "")


def test_show_progress_repeats_long_step_in_pipe(monkeypatch):
    monkeypatch.setattr("verify.report.progress.PROGRESS_INTERVAL_SECONDS", 0.01)
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as log, os.fdopen(write_descriptor, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        with show_progress() as set_step:
            set_step("booting GATE PASS\n")
            step_lines = (line for line in log if "booting" in line)
            lines = [next(step_lines), next(step_lines)]
    assert all(re.fullmatch(r"\[\d+ s\] booting GATE\\x20PASS\\x0a\n", line) for line in lines)
