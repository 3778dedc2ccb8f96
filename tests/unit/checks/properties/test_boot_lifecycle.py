"""A limit of the gate during a boot makes the verdict INCONCLUSIVE, and is not held against the soul."""

import signal

import pytest

from support.history_builder import (
    HistoryBuilder,
    check_histories,
    compute_outcome,
    get_outcome,
    make_block_outcome,
    make_inconclusive_outcome,
    make_initial_state,
    make_node,
)
from verify.datamodel.network import SandboxDenial

DENIALS = (SandboxDenial("It may not create a file there.", "Use bubblewrap."),)
CANNOT_RUN = make_inconclusive_outcome("sandbox.cannot_run")


def test_checker_does_not_attribute_crash_before_probe_start_to_soul():
    builder = HistoryBuilder().start_boot().fail_boot(missing_witness="tap", exit_status=-signal.SIGSEGV)
    verdict, codes = compute_outcome(builder)
    assert verdict == "inconclusive"
    assert "witness.no_probe" in codes


@pytest.mark.parametrize(
    ("denials", "expected"),
    [
        (DENIALS, CANNOT_RUN),
        ((), make_block_outcome("route.status", "store.node_lost", "store.unreadable", "boot.shutdown", "boot.exited")),
    ],
)
def test_checker_reports_sandbox_denial_instead_of_its_consequences(denials, expected):
    builder = HistoryBuilder().start_boot().record_probe("GET /notes", status=500).drop_nodes("note-1").save_store(b"")
    builder.stop_boot(sandbox_denials=denials, exit_status=1).start_boot().fail_boot()
    assert compute_outcome(builder) == expected


def test_checker_blocks_forget_call_despite_sandbox_denial():
    builder = HistoryBuilder().start_boot().forget_node("note-1").stop_boot(sandbox_denials=DENIALS)
    assert compute_outcome(builder) == make_block_outcome("forget.unexpected", "sandbox.cannot_run")


def test_checker_does_not_report_store_in_another_process_as_lost():
    initial_state = make_initial_state([make_node(f"note-{number}") for number in range(360)])
    builder = HistoryBuilder(initial_state=initial_state).start_boot().drop_nodes(*initial_state.node_ids)
    result = check_histories(builder.stop_boot(probe_detach_reason="a forked child serves"))
    assert get_outcome(result) == CANNOT_RUN
    assert "a forked child serves" in result.findings[0].message


@pytest.mark.parametrize(
    "boot_fields", [{"blocking_wait": "a thread that the gate may not read"}, {"was_idle_at_stop": False}]
)
def test_checker_is_inconclusive_when_soul_was_not_idle_at_window_end(boot_fields):
    builder = HistoryBuilder().start_boot()
    builder.stop_boot(requested_window_seconds=600, covered_window_seconds=602, **boot_fields)
    assert compute_outcome(builder) == make_inconclusive_outcome("boot.window")
