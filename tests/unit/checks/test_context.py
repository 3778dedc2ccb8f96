"""A soul whose watchdog exits when the gate delays a tick."""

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
from verify.datamodel.events import NodesDropped

WATCHDOG_EXIT = {"has_exited_early": True, "exit_status": 3}


def start_coalesced_trial():
    return HistoryBuilder(name="coalesced").start_boot()


def start_retry():
    return HistoryBuilder(retry_of="coalesced").start_boot()


@pytest.mark.parametrize(
    ("boot_fields", "expected"),
    [
        (WATCHDOG_EXIT | {"tick_delay_seconds": 600}, make_inconclusive_outcome("boot.window")),
        (WATCHDOG_EXIT, make_block_outcome("boot.exited")),
        (WATCHDOG_EXIT | {"tick_delay_seconds": 600, "exit_status": -11}, make_block_outcome("boot.crashed")),
    ],
)
def test_checker_attributes_only_voluntary_exit_on_delayed_tick_to_gate(boot_fields, expected):
    assert compute_outcome(HistoryBuilder("long").start_boot().stop_boot(**boot_fields)) == expected


@pytest.mark.parametrize(
    ("deleted_ids", "expected"), [([], PASS_OUTCOME), (["note-1"], make_block_outcome("forget.unexpected"))]
)
def test_checker_counts_losses_of_retried_trial(deleted_ids, expected):
    builder = start_coalesced_trial().forget_nodes(*deleted_ids).stop_boot(**WATCHDOG_EXIT, tick_delay_seconds=15)
    assert compute_outcome(builder, start_retry().stop_boot()) == expected


@pytest.mark.parametrize(
    ("exit_status", "expected"), [(3, make_inconclusive_outcome("boot.window")), (1, make_block_outcome("boot.exited"))]
)
def test_checker_recognizes_watchdog_exit_status_in_other_trials(exit_status, expected):
    result = check_histories(
        start_coalesced_trial().stop_boot(**WATCHDOG_EXIT),
        start_retry().stop_boot(),
        HistoryBuilder("explored").start_boot().stop_boot(has_exited_early=True, exit_status=exit_status),
    )
    assert get_outcome(result) == expected
    assert any("ends itself" in line for line in result.scope)


def test_checker_blocks_exit_that_recurs_without_delayed_tick():
    builder = start_coalesced_trial().stop_boot(**WATCHDOG_EXIT, tick_delay_seconds=15)
    assert compute_outcome(builder, start_retry().stop_boot(**WATCHDOG_EXIT)) == make_block_outcome("boot.exited")


def test_checker_evaluates_builtin_interrupted_by_watchdog_in_retry():
    def prune(builder):
        return builder.record_event(NodesDropped, "engram_prune_telemetry", 1)

    builder = prune(start_coalesced_trial()).stop_boot(**WATCHDOG_EXIT)
    assert compute_outcome(builder, start_retry().stop_boot()) == PASS_OUTCOME
    outcome = compute_outcome(builder, prune(start_retry()).stop_boot())
    assert outcome == make_inconclusive_outcome("witness.unnamed_loss")
