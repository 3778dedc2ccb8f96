"""Rule bounds after a clock setback, and in very long boots."""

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

KEEP_TWO_EVENTS = '[[forget]]\nlabel = "event"\nkeep = 2'
KEEP_VIOLATED = make_block_outcome("forget.keep")


def make_event_state(**age_seconds_by_id):
    nodes = [make_node(node_id, label="event", created_at=NOW - age) for node_id, age in age_seconds_by_id.items()]
    return make_initial_state(nodes, [])


@pytest.mark.parametrize(
    ("deleted_id", "expected"), [("first", PASS_OUTCOME), ("third", PASS_OUTCOME), ("second", KEEP_VIOLATED)]
)
def test_keep_rule_accepts_creation_order_or_timestamp_order_after_clock_setback(deleted_id, expected):
    builder = HistoryBuilder("clock_back", make_event_state(first=20, second=10)).advance_clock(-3600).start_boot()
    builder.create_node("third", label="event").forget_node(deleted_id).stop_boot(clock_setback_seconds=3600)
    assert compute_outcome(builder, contract_lines=KEEP_TWO_EVENTS) == expected


@pytest.mark.parametrize(("is_file_reversed", "expected"), [(True, PASS_OUTCOME), (False, KEEP_VIOLATED)])
def test_keep_rule_accepts_load_order_after_clock_setback(is_file_reversed, expected):
    """`second` is among the two newest by creation and by timestamp. It is the oldest only in the reversed file."""
    builder = HistoryBuilder("clock_back", make_event_state(first=20)).start_boot().create_node("second", label="event")
    if is_file_reversed:
        builder.memory["nodes"].reverse()
    builder.save_store().stop_boot().advance_clock(-3600).start_boot()
    builder.create_node("third", label="event").forget_node("second").save_store().stop_boot(clock_setback_seconds=3600)
    assert compute_outcome(builder, contract_lines=KEEP_TWO_EVENTS) == expected


@pytest.mark.parametrize(
    ("gap_seconds", "expected"), [(DAY_SECONDS, PASS_OUTCOME), (0, make_block_outcome("forget.max"))]
)
def test_max_rule_applies_per_day_in_long_boot(gap_seconds, expected):
    builder = HistoryBuilder("calendar").start_boot().forget_node("note-1").advance_clock(gap_seconds)
    builder.forget_node("note-2").stop_boot(covered_window_seconds=30 * DAY_SECONDS)
    assert compute_outcome(builder, contract_lines='[[forget]]\nlabel = "note"\nmax = 1') == expected
