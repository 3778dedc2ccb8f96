"""The first fault-free boot after an injected fault."""

import pytest

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    compute_outcome,
    make_block_outcome,
    make_inconclusive_outcome,
)
from verify.datamodel.network import SandboxDenial

UNBOOTABLE = make_block_outcome("store.unbootable")
TORN_SAVE = make_block_outcome("store.torn_save")
RECOVERIES = {
    "healthy": (lambda builder: builder.stop_boot(), PASS_OUTCOME),
    "exit": (lambda builder: builder.fail_boot(), UNBOOTABLE),
    "empty_memory": (lambda builder: builder.drop_nodes("note-1", "note-2", "note-3").stop_boot(), TORN_SAVE),
    "deletion": (lambda builder: builder.forget_node("note-1").stop_boot(), make_block_outcome("forget.unexpected")),
    "empty_file": (lambda builder: builder.save_store(b"").fail_boot(), TORN_SAVE),
}


@pytest.mark.parametrize(("recover", "expected"), RECOVERIES.values(), ids=RECOVERIES)
def test_checker_evaluates_boot_after_kill(recover, expected):
    assert compute_outcome(recover(HistoryBuilder("kill").start_boot().kill_boot().start_boot())) == expected


@pytest.mark.parametrize("purpose", ["kill", "disk", "outage", "second_instance"])
def test_checker_allows_refused_boot_only_under_injected_fault(purpose):
    def refuse_under_fault():
        return HistoryBuilder(purpose).start_boot().fail_boot(injected_fault_names="fail")

    assert compute_outcome(refuse_under_fault()) == PASS_OUTCOME
    assert compute_outcome(refuse_under_fault().start_boot().stop_boot()) == PASS_OUTCOME
    assert compute_outcome(refuse_under_fault().start_boot().fail_boot()) == UNBOOTABLE


def test_checker_blocks_boot_that_never_becomes_ready_after_kill():
    builder = HistoryBuilder("kill").start_boot().kill_boot().start_boot()
    assert compute_outcome(builder.stop_boot(ready_at_ns=0, route_probes=[])) == UNBOOTABLE


def test_checker_does_not_report_unbootable_home_after_sandbox_denial():
    builder = HistoryBuilder("kill").start_boot().kill_boot().start_boot()
    builder.fail_boot(sandbox_denials=(SandboxDenial("It was denied.", "Allow it."),))
    assert compute_outcome(builder) == make_inconclusive_outcome("sandbox.cannot_run")
