"""A function that already loses data in the previous release does not excuse the loss of this build's writes."""

import pytest

from support.history_builder import (
    PASS_OUTCOME,
    check_histories,
    get_outcome,
    make_block_outcome,
    make_previous_release,
)


def write_note(builder):
    builder.send_request("POST /notes", lambda builder: builder.create_node("new", by="handle_post").save_store())


def check_faulty_previous_release(*deleted_ids):
    previous = make_previous_release(
        control=lambda builder: builder.forget_node("note-3"),
        upgrade=write_note,
        rollback=lambda builder: builder.forget_nodes(*deleted_ids),
    )
    return check_histories(previous=previous, is_strict=True)


def test_preexisting_losses_exclude_acknowledged_write_of_this_build():
    result = check_faulty_previous_release("note-3", "new")
    assert get_outcome(result) == make_block_outcome("release.rollback_loss")
    assert [loss.id for finding in result.findings for loss in finding.nodes] == ["new"]


@pytest.mark.parametrize("deleted_id", ["note-3", "note-2"])
def test_preexisting_losses_include_initial_node_deleted_by_same_function(deleted_id):
    assert get_outcome(check_faulty_previous_release(deleted_id)) == PASS_OUTCOME
