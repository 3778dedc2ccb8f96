"""The scope and the bounds of forget rules."""

import pytest

from support.history_builder import (
    DAY_SECONDS,
    NOW,
    PASS_OUTCOME,
    HistoryBuilder,
    compute_outcome,
    make_block_outcome,
    make_initial_state,
    make_node,
)
from verify.contract.model import ForgetRule, Step


@pytest.mark.parametrize(
    ("deleted_id", "expected"), [("old", PASS_OUTCOME), ("young", make_block_outcome("forget.keep"))]
)
def test_keep_rule_orders_nodes_by_creation_time_and_not_by_file_position(deleted_id, expected):
    nodes = [make_node("young", label="start", created_at=NOW - 5), make_node("old", label="start", created_at=NOW - 9)]
    builder = HistoryBuilder(initial_state=make_initial_state(nodes, [])).start_boot()
    builder.create_node("new", label="start").forget_node(deleted_id).save_store().stop_boot()
    assert compute_outcome(builder, contract_lines='[[forget]]\nlabel = "start"\nkeep = 2') == expected


def test_step_rule_applies_only_during_its_request():
    step = Step("DELETE /notes/3", forget=(ForgetRule(ids=("note-3",)),))
    during_request = HistoryBuilder().start_boot().send_request(step, lambda builder: builder.forget_node("note-3"))
    assert compute_outcome(during_request.save_store().stop_boot()) == PASS_OUTCOME
    after_request = HistoryBuilder().start_boot().send_request(step).forget_node("note-3")
    assert compute_outcome(after_request.save_store().stop_boot()) == make_block_outcome("forget.unexpected")


@pytest.mark.parametrize(
    ("age_seconds", "expected"), [(7200, PASS_OUTCOME), (60, make_block_outcome("forget.older_than"))]
)
def test_older_than_rule_uses_age_before_clock_setback(age_seconds, expected):
    initial_state = make_initial_state([make_node("old", label="event", created_at=NOW - age_seconds)], [])
    builder = HistoryBuilder("clock_back", initial_state).advance_clock(-DAY_SECONDS).start_boot()
    builder.forget_node("old").stop_boot(clock_setback_seconds=DAY_SECONDS)
    assert compute_outcome(builder, contract_lines='[[forget]]\nlabel = "event"\nolder_than = "1h"') == expected


@pytest.mark.parametrize(
    ("deleted_id", "expected"), [("old", PASS_OUTCOME), ("young", make_block_outcome("forget.keep"))]
)
def test_keep_rule_orders_node_restored_after_unsaved_deletion_by_creation_time(deleted_id, expected):
    builder = HistoryBuilder().start_boot().create_node("old", label="event").advance_clock(60)
    builder.create_node("young", label="event").save_store().restart()
    builder.create_node("unsaved", label="event").forget_node("old").restart()
    builder.create_node("new", label="event").forget_node(deleted_id).save_store().stop_boot()
    assert compute_outcome(builder, contract_lines='[[forget]]\nlabel = "event"\nkeep = 2') == expected
