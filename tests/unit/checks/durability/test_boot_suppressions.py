"""A change to a runtime's marker field is suppressed only if it sets the deletion mark."""

import pytest

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    compute_outcome,
    make_block_outcome,
    make_soft_delete_control,
)

SOFT_DELETE_CONTROL = make_soft_delete_control(node_type="Retired")


@pytest.mark.parametrize("fields", [{"node_type": "Other"}, {"node_type": "Other", "content": "The"}])
def test_checker_blocks_change_of_marker_field_to_another_value(fields):
    builder = HistoryBuilder().start_boot().update_node("note-3", **fields).save_store().stop_boot()
    assert compute_outcome(builder, positive_control=SOFT_DELETE_CONTROL) == make_block_outcome("store.changed")


def test_checker_reports_deletion_mark_only_as_deletion():
    builder = HistoryBuilder().start_boot().update_node("note-3", node_type="Retired").save_store().stop_boot()
    assert compute_outcome(builder, positive_control=SOFT_DELETE_CONTROL) == make_block_outcome("store.node_lost")
    contract_lines = '[[forget]]\nlabel = "note"\nmax = 1'
    assert compute_outcome(builder, positive_control=SOFT_DELETE_CONTROL, contract_lines=contract_lines) == PASS_OUTCOME
