"""No report contains private text, from any source, unless --show-content is given."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.history_builder import (
    NODES,
    HistoryBuilder,
    check_histories,
    make_case,
    make_exchange,
    make_initial_state,
    make_node,
)
from verify.checks.reporting.redaction import REDACTED, Redactor
from verify.contract.model import ForgetRule, Route, Step
from verify.contract.values import Address
from verify.datamodel.events import CommandNotFound, EnvironmentVariableRead, SearchCompleted
from verify.datamodel.history import SentRequest
from verify.datamodel.network import UnansweredRequest
from verify.report.formats import REPORT_FORMATS, render_report

SECRET = "quokka4711"
PRIVATE_CONTENT = f"{SECRET} is the code of the safe, and nobody else may ever know it or guess it."
EXECUTABLE = b"\0EG_DIAG: leg hit=%s score=%g\n\0cannot parse %s\n\0/api/notes\0soul:boot_count\0"
SERVICE_ADDRESS = Address("127.0.0.1", 7771)


def make_history(*nodes, purpose="ordinary", **trial_fields):
    return HistoryBuilder(
        purpose, make_initial_state([*NODES, make_node("private", PRIVATE_CONTENT), *nodes]), **trial_fields
    )


def make_deletion_history(content=PRIVATE_CONTENT, **fields):
    return make_history(make_node("lost", content, **fields)).start_boot().forget_node("lost").stop_boot()


def make_step_history(step, **reply_fields):
    return make_history(scenario_name="one").start_boot().send_request(step, **reply_fields).stop_boot()


HISTORY_FACTORIES = {
    "a diagnostic": lambda: (
        make_history().start_boot().stop_boot(diagnostics=[f"EG_DIAG: leg hit={PRIVATE_CONTENT[:30]} score=0.5"])
    ),
    "a crash's output": lambda: (
        make_history().start_boot().fail_boot(output=f"cannot parse {json.dumps(PRIVATE_CONTENT)}")
    ),
    "an error reply": lambda: (
        make_history().start_boot().record_probe("GET /api/notes", {"error": PRIVATE_CONTENT}).stop_boot()
    ),
    "a failed route's reply": lambda: (
        make_history().start_boot().record_probe("GET /api/notes", [PRIVATE_CONTENT], 500).stop_boot()
    ),
    "a field that differs": lambda: make_step_history(
        Step("GET /api/notes", equals={"a": 1}), body={"a": PRIVATE_CONTENT}
    ),
    "a saved value that is missed": lambda: make_step_history(Step("GET /api/notes", contains=PRIVATE_CONTENT)),
    "a saved value that is not kept": lambda: make_step_history(Step("POST /api/notes", keeps=(SECRET,))),
    "a token in a query": lambda: (
        make_history().start_boot().record_probe(Route(f"GET /api/notes?key={SECRET}"), status=500).stop_boot()
    ),
    "a token in a path": lambda: make_step_history(f"GET /api/notes/{SECRET}", status=500),
    "a token in a call": lambda: (
        make_history()
        .start_boot()
        .stop_boot(unanswered_requests=[UnansweredRequest(SERVICE_ADDRESS, f"GET /bot{SECRET}/send", 1)])
    ),
    "a token in a call to a proxy": lambda: (
        make_history()
        .start_boot()
        .stop_boot(unanswered_requests=[UnansweredRequest(SERVICE_ADDRESS, f"GET http://me:{SECRET}@a.invalid/", 1)])
    ),
    "a command": lambda: (
        make_history().start_boot().record_event(CommandNotFound, f"KEY={SECRET} curl http://a.invalid").stop_boot()
    ),
    "a variable's name": lambda: make_history().start_boot().record_event(EnvironmentVariableRead, SECRET).stop_boot(),
    "a search": lambda: (
        make_history()
        .start_boot()
        .record_event(SearchCompleted, "engram_search_json", PRIVATE_CONTENT, ("note-1",), by="tidy")
        .forget_node("note-1")
        .stop_boot()
    ),
    "a changed field": lambda: (
        make_history(make_node("lost", tags=SECRET)).start_boot().update_node("lost", tags="").stop_boot()
    ),
    "a lost memory": make_deletion_history,
    "a label of first words": lambda: make_deletion_history(label=f"{PRIVATE_CONTENT[:30]}..."),
    "a label that is the whole text": lambda: make_deletion_history(SECRET, label=SECRET),
    "a label in a script with no spaces": lambda: make_deletion_history(
        f"金庫の番号は{SECRET}です", label=f"金庫の番号は{SECRET}"
    ),
    "a label cut inside a character": lambda: make_deletion_history(f"Code {SECRET} é", label=f"Code {SECRET} \udcc3"),
    "a label on one line": lambda: make_deletion_history(f"Code:\n{SECRET} opens it", label=f"Code: {SECRET} opens"),
    "a label behind a prefix": lambda: make_deletion_history(label=f"note: {PRIVATE_CONTENT[:30]}"),
    "a label that is a link": lambda: make_deletion_history(
        f"https://a.invalid/{SECRET}/x", label=f"https://a.invalid/{SECRET}"
    ),
    "a text in the place of the type": lambda: make_deletion_history("Memory", node_type=PRIVATE_CONTENT),
}


def render_reports(history, **options):
    result = check_histories(history, subject={"executable": EXECUTABLE}, **options)
    return {name: render_report(result, name) for name in REPORT_FORMATS}


@pytest.mark.parametrize("leak_source", HISTORY_FACTORIES)
def test_report_omits_private_text_unless_show_content_is_set(leak_source):
    assert [name for name, text in render_reports(HISTORY_FACTORIES[leak_source]()).items() if SECRET in text] == []
    assert SECRET in render_reports(HISTORY_FACTORIES[leak_source](), show_content=True)["json"]


@pytest.mark.parametrize(
    ("label", "content"),
    [("soul:boot_count", "soul:boot_count:7"), ("session:41", "session:41 began"), ("My first dog", "He was brown.")],
)
def test_redact_label_keeps_label_that_is_a_name(label, content):
    assert Redactor(make_case()).redact_label(make_node("a", content, label)) == label


def test_checker_quotes_rule_with_its_placeholders():
    declared_step = Step("DELETE /api/notes", forget=(ForgetRule(label="session:{name}", max=0),))
    history = make_history(make_node("lost", label="session:x")).start_boot().forget_node("lost")
    history.record_dump(
        sent_requests=[SentRequest(1, declared_step, make_exchange(declared_step))],
        forget_rules=(ForgetRule(label="session:x", max=0),),
    )
    (finding,) = check_histories(history.stop_boot()).findings
    assert 'label = "session:{name}"' in finding.message


def test_redact_output_keeps_strings_of_executable():
    redactor = Redactor(make_case(make_history(), subject={"executable": EXECUTABLE}))
    assert (
        redactor.redact_output(f"EG_DIAG: leg hit={PRIVATE_CONTENT} score=0.5", keep_numbers=True)
        == f"EG_DIAG: leg hit={REDACTED} score=0.5"
    )
    assert (
        redactor.redact_output("cannot parse private\nSegmentation fault") == "cannot parse private\nSegmentation fault"
    )


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    text=st.text('qzjé漢😀47 \n"', min_size=1),
    encode=st.sampled_from([str, json.dumps, ascii, str.upper, lambda text: text.encode().hex()]),
    line_format=st.sampled_from(["{}", "cannot parse {}", "EG_DIAG: leg hit={} score=1", "[{}] note-1"]),
)
def test_redact_output_removes_every_encoding_of_private_text(text, encode, line_format):
    redacted_output = Redactor(make_case(subject={"executable": EXECUTABLE})).redact_output(
        line_format.format(encode(text))
    )
    assert set(redacted_output.lower()).isdisjoint("qzjé漢😀47")


@pytest.mark.parametrize(
    "report_line", ["==7==ERROR: AddressSanitizer: heap-use-after-free on 0x1", "safe.c:4:2: runtime error: " + SECRET]
)
def test_checker_ignores_sanitizer_report_quoted_in_memory(report_line):
    quoting_node = make_node("pasted", f'It said:\n{report_line}\nand "stopped".')
    history = make_history(quoting_node, purpose="sanitized").start_boot(program="sanitized")
    assert check_histories(history.stop_boot(sanitizer_lines=[report_line, json.dumps(quoting_node)])).findings == []
