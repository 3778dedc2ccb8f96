"""Boots in which the sandbox refused a system call."""

import pytest

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    compute_outcome,
    get_outcome,
    make_block_outcome,
    make_inconclusive_outcome,
)
from verify.datamodel.network import RefusedCall, SandboxDenial

REFUSED_CALLS = (RefusedCall("io_uring_setup", SandboxDenial("The sandbox refused `io_uring_setup`.", "Use epoll.")),)
CANNOT_RUN = make_inconclusive_outcome("sandbox.cannot_run")


def simulate_silent_loss(refused_calls, trial_name="trial"):
    builder = HistoryBuilder(name=trial_name).start_boot().drop_nodes("note-1").save_store()
    return builder.stop_boot(refused_calls=refused_calls)


def test_checker_attributes_silent_loss_to_refused_call():
    result = check_histories(simulate_silent_loss(REFUSED_CALLS))
    assert get_outcome(result) == CANNOT_RUN
    assert "io_uring_setup" in result.findings[0].message


def test_checker_blocks_silent_loss_that_also_occurs_without_refused_call():
    assert check_histories(simulate_silent_loss(())).verdict == "block"
    assert check_histories(simulate_silent_loss(REFUSED_CALLS), simulate_silent_loss((), "other")).verdict == "block"


def test_checker_blocks_forget_call_despite_refused_call():
    builder = HistoryBuilder().start_boot().forget_node("note-1").stop_boot(refused_calls=REFUSED_CALLS)
    assert compute_outcome(builder) == make_block_outcome("forget.unexpected")


def test_checker_passes_library_with_fallback_and_names_refused_call():
    result = check_histories(HistoryBuilder().start_boot().stop_boot(refused_calls=REFUSED_CALLS))
    assert get_outcome(result) == PASS_OUTCOME
    assert any("io_uring_setup" in line for line in result.scope)


@pytest.mark.parametrize("symbol", [b"syscall", b"io_uring_queue_init"])
def test_checker_is_inconclusive_when_soul_itself_made_refused_call(symbol):
    builder = HistoryBuilder().start_boot().stop_boot(refused_calls=REFUSED_CALLS)
    assert compute_outcome(builder, subject={"executable": b"\0%b\0" % symbol}) == CANNOT_RUN
