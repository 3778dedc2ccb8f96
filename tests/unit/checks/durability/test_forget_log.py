import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.soul_variants import make_memory_node
from verify.checks.durability.forget_log import infer_log_format
from verify.datamodel.runtime_conformance import PositiveControl
from verify.runner.output import OutputScanner

CONTROL_NODES = (
    make_memory_node("9f2c-41aa", "Apple 0a1b2c3d4e5f6a one.", "first0badcafe"),
    make_memory_node("07be-c3d9", "Zebras 0badcafe graze far away", "second0a1b2c3d4e5f6a", "Knowledge"),
)
LINE_FORMATS = [
    "[EG_DIAG] FORGET id={id} type={node_type} label={label}",
    "FORGET {id}",
    "{id} FORGET",
    "FORGET {label} {id}",
    "FORGET {label} {content:.16} {id}",
    "12:{count:02}:59.{count} WARN engram: FORGET node '{id}' ({node_type}) \"{content:.20}\", {count} left",
    "\033[31mFORGET\033[0m \033[1m{id}\033[0m\r",
    "FORGET\t{count}\t{id}\t{content}",
    "JSON",
]
FIELD_TEXTS = st.text("abcXYZ é:-", max_size=30)


def scan_log_lines(line_format, *nodes):
    """Return the log lines that the scanner finds when each of `nodes` is printed in two chunks."""
    scanner = OutputScanner(None)
    for count, node in enumerate(nodes, 7):
        json_line = json.dumps({"event": "FORGET", "text": node["content"], "n": count, "id": node["id"]})
        line = (json_line if line_format == "JSON" else line_format.format(**node, count=count)).encode() + b"\n"
        scanner.feed_output("stderr", line[:9])
        scanner.feed_output("stderr", line[9:])
    return tuple(scanner.forget_log_lines)


@pytest.mark.parametrize("line_format", LINE_FORMATS)
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(node_id=st.from_regex(r"[a-z0-9][a-z0-9:_-]{0,20}", fullmatch=True), label=FIELD_TEXTS, content=FIELD_TEXTS)
def test_infer_log_format_recovers_id_of_any_node(line_format, node_id, label, content):
    log_format = infer_log_format(
        PositiveControl(
            nodes=CONTROL_NODES, unknown_id="nobody", log_lines=scan_log_lines(line_format, *CONTROL_NODES)
        ),
        None,
    )
    ((_, line),) = scan_log_lines(line_format, make_memory_node(node_id, content, label, "Value"))
    assert [deletion.id for deletion in log_format.parse_line(line)] == [node_id]


def test_infer_log_format_distinguishes_call_log_from_deletion_log():
    for nodes, logs_calls in ((CONTROL_NODES, False), ((*CONTROL_NODES, make_memory_node("nobody", "")), True)):
        log_format = infer_log_format(
            PositiveControl(nodes=CONTROL_NODES, unknown_id="nobody", log_lines=scan_log_lines("FORGET {id}", *nodes)),
            None,
        )
        assert [deletion.is_plausible for deletion in log_format.parse_line("FORGET 55aa-0b1c")] == [not logs_calls]
        assert not any(
            deletion.is_plausible
            for line in ("FORGET total=2", "FORGET on")
            for deletion in log_format.parse_line(line)
        )


def test_infer_log_format_returns_none_unless_both_controls_are_logged():
    for log_lines in (
        (),
        scan_log_lines("FORGET {id}", CONTROL_NODES[0]),
        scan_log_lines("FORGET a node", *CONTROL_NODES),
    ):
        assert infer_log_format(PositiveControl(nodes=CONTROL_NODES, log_lines=log_lines), None) is None


def test_infer_log_format_validates_declared_pattern_against_controls():
    control = PositiveControl(
        nodes=CONTROL_NODES, log_lines=tuple(("stdout", f"dropped <{node['id']}>") for node in CONTROL_NODES)
    )
    assert infer_log_format(control, r"dropped <(.*)>").parse_line("dropped <x>")[0].id == "x"
    assert infer_log_format(control, r"(dropped) <") is None
