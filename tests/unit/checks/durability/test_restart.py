"""The comparison of a boot's first memory dump with what earlier boots left."""

import pytest

from support.history_builder import PASS_OUTCOME, HistoryBuilder, check_histories, compute_outcome, make_block_outcome
from verify.contract.model import ForgetRule, Step


@pytest.mark.parametrize(("status", "expected"), [(200, make_block_outcome("store.write_lost")), (507, PASS_OUTCOME)])
def test_checker_blocks_write_missing_after_restart_only_if_acknowledged(status, expected):
    builder = HistoryBuilder().start_boot()
    builder.send_request("POST /notes", lambda builder: builder.create_node("new"), status=status)
    assert compute_outcome(builder.restart().stop_boot()) == expected


@pytest.mark.parametrize(("status", "expected"), [(200, make_block_outcome("store.write_lost")), (500, PASS_OUTCOME)])
def test_checker_blocks_unsaved_edit_under_fault_only_if_acknowledged(status, expected):
    builder = HistoryBuilder("disk").start_boot()
    builder.send_request("POST /notes", lambda builder: builder.create_node("new").save_store())
    edit = Step("POST /edit", forget=(ForgetRule(ids=("new",)),))
    builder.send_request(edit, lambda builder: builder.update_node("new", content="Other."), status=status)
    assert compute_outcome(builder.stop_boot(injected_fault_names="fail").start_boot().stop_boot()) == expected


def test_checker_does_not_require_unsaved_node_after_two_boots_with_faults():
    builder = HistoryBuilder("outage").start_boot().create_node("unsaved").stop_boot(injected_fault_names="outage")
    builder.start_boot().stop_boot(injected_fault_names="outage")
    assert compute_outcome(builder.start_boot().stop_boot()) == PASS_OUTCOME


def reuse_node_id(builder):
    """Restart without node-4, and create another node with that id, as a runtime with sequential ids does."""
    builder.restart().drop_nodes("node-4").create_node("node-4", content="The second text.")
    return builder.save_store().stop_boot()


def test_checker_allows_reused_id_of_unsaved_background_node():
    builder = HistoryBuilder().start_boot().create_node("node-4")
    assert compute_outcome(reuse_node_id(builder)) == PASS_OUTCOME


def test_checker_blocks_reused_id_of_saved_node():
    builder = HistoryBuilder().start_boot().create_node("node-4").save_store()
    assert compute_outcome(reuse_node_id(builder)) == make_block_outcome("store.changed")


def test_checker_blocks_reused_id_of_unsaved_acknowledged_node():
    builder = HistoryBuilder().start_boot()
    builder.send_request("POST /notes", lambda builder: builder.create_node("node-4", by="handle_post"))
    result = check_histories(reuse_node_id(builder))
    assert result.verdict == "block"
    assert {loss.id for finding in result.findings for loss in finding.nodes} == {"node-4"}
