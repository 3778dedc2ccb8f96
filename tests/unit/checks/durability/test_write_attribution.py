"""Acknowledged writes that id reuse, a failed neighbour or an intervening fault must not hide."""

import pytest

from support.history_builder import PASS_OUTCOME, HistoryBuilder, check_histories, get_outcome, make_exchange
from verify.contract.model import ForgetRule, Step
from verify.datamodel.history import SentRequest

ONE_NOTE = (ForgetRule(label="note", max=1),)
KILLED = {"injected_fault_names": "kill", "has_exited_early": True, "exit_status": -9}
WRITE_LOST = ("block", {"store.write_lost"})


def check_after_restart(builder, is_saved, *, with_killed_boot=False):
    if is_saved:
        builder.save_store()
    builder.stop_boot()
    if with_killed_boot:
        builder.start_boot().record_dump().stop_boot(**KILLED)
    return get_outcome(check_histories(builder.start_boot().stop_boot()))


@pytest.mark.parametrize("is_saved", [True, False])
def test_checker_requires_a_node_that_an_upsert_recreated_under_its_id(is_saved):
    def upsert_note(builder):
        builder.forget_node("note-3").save_store().create_node("note-3", content="New text")

    builder = HistoryBuilder().start_boot().send_request(Step("PUT /notes/note-3", forget=ONE_NOTE), upsert_note)
    assert check_after_restart(builder, is_saved)[0] == ("pass" if is_saved else "block")


@pytest.mark.parametrize(("unsaved_text", "expected"), [("Acknowledged.", WRITE_LOST), ("Refused.", PASS_OUTCOME)])
def test_checker_requires_an_acknowledged_write_beside_a_failed_one(unsaved_text, expected):
    steps = {200: Step("POST /notes", {"content": "Acknowledged."}), 503: Step("POST /notes", {"content": "Refused."})}
    requests = [SentRequest(1, step, make_exchange(step, status=status)) for status, step in steps.items()]
    builder = HistoryBuilder().start_boot().record_dump().create_node("new", content=unsaved_text)
    assert check_after_restart(builder.record_dump(sent_requests=requests), is_saved=False) == expected


@pytest.mark.parametrize(("is_saved", "expected"), [(True, PASS_OUTCOME), (False, WRITE_LOST)])
@pytest.mark.parametrize(
    "write",
    [
        lambda builder: builder.update_node("note-3", salience=0.9),
        lambda builder: builder.update_node("note-3", tags=["pinned"]),
        lambda builder: builder.memory["edges"][0].update(reason="The user's text."),
    ],
    ids=["number", "field", "edge field"],
)
def test_checker_requires_an_acknowledged_change_across_a_killed_boot(write, is_saved, expected):
    builder = HistoryBuilder().start_boot().send_request("POST /notes/note-3/update", write)
    assert check_after_restart(builder, is_saved, with_killed_boot=True) == expected


@pytest.mark.parametrize(("is_saved", "expected"), [(True, PASS_OUTCOME), (False, WRITE_LOST)])
def test_checker_requires_an_acknowledged_deletion_after_an_earlier_save(is_saved, expected):
    builder = HistoryBuilder().start_boot().create_node("new").save_store()
    builder.send_request(Step("DELETE /notes/note-3", forget=ONE_NOTE), lambda builder: builder.forget_node("note-3"))
    assert check_after_restart(builder, is_saved) == expected


@pytest.mark.parametrize(("is_loaded", "expected_verdict"), [(False, "pass"), (True, "block")])
def test_interrupted_request_rules_cover_only_what_the_next_boot_does_not_load(is_loaded, expected_verdict):
    builder = HistoryBuilder("kill").start_boot().record_dump().record_dump(memory_dump=None, forget_rules=ONE_NOTE)
    builder.stop_boot(**KILLED).start_boot()
    if is_loaded:
        builder.record_dump()
    assert check_histories(builder.drop_nodes("note-3").save_store().stop_boot()).verdict == expected_verdict


def test_checker_passes_a_request_that_reuses_the_id_of_an_unsaved_node():
    builder = HistoryBuilder().start_boot().create_node("new", by="heartbeat").stop_boot().start_boot()
    builder.send_request("POST /notes", lambda builder: builder.create_node("new", content="Other").save_store())
    assert get_outcome(check_histories(builder.stop_boot())) == PASS_OUTCOME
