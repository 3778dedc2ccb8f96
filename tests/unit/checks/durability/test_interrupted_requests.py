"""A step's rules and bounds apply to a request during which the soul was killed."""

import pytest

from support.history_builder import (
    JOURNAL_DIGESTS,
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    compute_outcome,
    make_block_outcome,
    make_initial_state,
    make_node,
)
from verify.contract.model import ForgetRule

NOTE_IDS = [f"note-{number}" for number in range(1, 9)]
INITIAL_STATE = make_initial_state([make_node(node_id) for node_id in NOTE_IDS], [])
MAX_ONE_NOTE = (ForgetRule(label="note", max=1),)


def start_request():
    return HistoryBuilder("kill", INITIAL_STATE).start_boot().record_dump()


def kill_during_request(builder, rules=MAX_ONE_NOTE):
    """End the boot without a dump, and boot again with all of the request's changes, as a journal provides them."""
    journal_data = builder.serialize_memory()
    builder.record_dump(memory_dump=None, forget_rules=rules).kill_boot(other_file_digests=JOURNAL_DIGESTS)
    return builder.start_boot(loads=journal_data).stop_boot()


@pytest.mark.parametrize("is_saved", [True, False], ids=["on_disk", "in_next_boot"])
@pytest.mark.parametrize("has_tap_events", [True, False])
@pytest.mark.parametrize(("deleted_count", "verdict"), [(1, "pass"), (5, "block")])
def test_step_max_applies_when_soul_is_killed_during_request(deleted_count, verdict, has_tap_events, is_saved):
    builder = start_request()
    remove_nodes = builder.forget_nodes if has_tap_events else builder.drop_nodes
    remove_nodes(*NOTE_IDS[:deleted_count])
    if is_saved:
        builder.save_store()
    result = check_histories(kill_during_request(builder))
    assert result.verdict == verdict
    reported_ids = {loss.id for finding in result.findings for loss in finding.nodes}
    assert reported_ids == (set(NOTE_IDS[:deleted_count]) if verdict == "block" else set())


def test_step_max_counts_deletions_on_disk_and_in_next_boot_together():
    builder = start_request().drop_nodes("note-1").save_store().drop_nodes("note-2")
    assert check_histories(kill_during_request(builder)).verdict == "block"


@pytest.mark.parametrize(
    ("edited_id", "expected"), [("new", PASS_OUTCOME), ("note-1", make_block_outcome("store.torn_save"))]
)
def test_step_rule_allows_only_matching_edit_saved_before_kill(edited_id, expected):
    builder = HistoryBuilder("kill").start_boot()
    builder.send_request("POST /notes", lambda builder: builder.create_node("new").save_store())
    builder.update_node(edited_id, content="Other.").save_store()
    builder.record_dump(memory_dump=None, forget_rules=(ForgetRule(ids=("new",)),))
    assert compute_outcome(builder.kill_boot().start_boot().stop_boot()) == expected
