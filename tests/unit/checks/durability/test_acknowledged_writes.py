"""Whatever an acknowledged request changed must survive a restart."""

import pytest

from support.history_builder import (
    EDGES,
    NODES,
    PASS_OUTCOME,
    HistoryBuilder,
    compute_outcome,
    make_block_outcome,
    make_initial_state,
)
from verify.contract.model import ForgetRule, Step

WRITE_LOST = make_block_outcome("store.write_lost")
LAYERS = [{"layer_id": 1, "name": "core"}]
POST_NOTE = Step("POST /notes", json={"id": "note-1"})
POST_NOTE_WITH_RULE = Step("POST /notes", json={"id": "note-1"}, forget=(ForgetRule(ids=("note-1",)),))
WRITES = {
    "salience": (POST_NOTE, lambda builder: builder.update_node("note-1", salience=0.51)),
    "sent_number": (Step("POST /notes/note-1?stars=4"), lambda builder: builder.update_node("note-1", stars=4)),
    "flag": (POST_NOTE, lambda builder: builder.update_node("note-1", pinned=True)),
    "new_field": (POST_NOTE, lambda builder: builder.update_node("note-1", due="soon")),
    "new_edge": (POST_NOTE, lambda builder: builder.memory["edges"].append({"from_id": "note-1", "to_id": "note-3"})),
    "edge_weight": (POST_NOTE, lambda builder: builder.memory["edges"][0].update(weight=0.6)),
    "table_row": (POST_NOTE, lambda builder: builder.set_table("layers", [*LAYERS, {"layer_id": 3, "name": "custom"}])),
    "edge_removal": (POST_NOTE_WITH_RULE, lambda builder: builder.memory["edges"].clear()),
    "node_removal": (POST_NOTE_WITH_RULE, lambda builder: builder.forget_node("note-1")),
    "deletion_mark": (POST_NOTE_WITH_RULE, lambda builder: builder.update_node("note-1", deleted=True)),
}
QUEUED_TEXT = "The user moved to Lisbon."
POST_QUEUED_TEXT = Step("POST /notes", json={"text": QUEUED_TEXT})


def check_after_restart(builder, is_saved):
    if is_saved:
        builder.save_store()
    return compute_outcome(builder.restart().stop_boot())


@pytest.mark.parametrize("write_name", WRITES)
@pytest.mark.parametrize(("is_saved", "expected"), [(True, PASS_OUTCOME), (False, WRITE_LOST)])
def test_checker_requires_acknowledged_change_after_restart(write_name, is_saved, expected):
    nodes = [node | {"stars": 1, "pinned": False} for node in NODES]
    initial_state = make_initial_state(nodes, [EDGES[0] | {"weight": 0.5}], tables={"layers": LAYERS})
    builder = HistoryBuilder(initial_state=initial_state).start_boot().send_request(*WRITES[write_name])
    assert check_after_restart(builder, is_saved) == expected


def test_checker_does_not_require_numbers_that_request_changed_as_side_effect():
    builder = HistoryBuilder().start_boot()
    builder.send_request("POST /search", lambda builder: builder.update_node("note-1", salience=0.6, reads=0))
    assert check_after_restart(builder, is_saved=False) == PASS_OUTCOME


@pytest.mark.parametrize(("is_saved", "expected"), [(True, PASS_OUTCOME), (False, WRITE_LOST)])
def test_checker_requires_upsert_whose_response_has_false_flag(is_saved, expected):
    body = {"ok": True, "created": True, "updated": False}
    builder = HistoryBuilder().start_boot()
    builder.send_request("POST /notes", lambda builder: builder.create_node("new"), body=body)
    assert check_after_restart(builder, is_saved) == expected


@pytest.mark.parametrize(
    ("status", "content", "is_saved", "expected"),
    [
        (202, QUEUED_TEXT, False, WRITE_LOST),
        (200, f"user: {QUEUED_TEXT}", False, WRITE_LOST),
        (202, QUEUED_TEXT, True, PASS_OUTCOME),
        (503, QUEUED_TEXT, False, PASS_OUTCOME),
        (202, "An unrelated heartbeat.", False, PASS_OUTCOME),
    ],
)
def test_checker_requires_acknowledged_write_created_on_next_tick(status, content, is_saved, expected):
    builder = HistoryBuilder().start_boot().send_request(POST_QUEUED_TEXT, status=status)
    builder.advance_clock(1).create_node("new", by="drain_queue", content=content)
    assert check_after_restart(builder, is_saved) == expected
