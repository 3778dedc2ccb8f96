"""For each SuppressionReason, a case in which it applies and a minimally different case in which it does not."""

import json
from collections.abc import Callable
from typing import NamedTuple

import pytest

from support.history_builder import (
    DAY_SECONDS,
    JOURNAL_DIGESTS,
    NODES,
    PASS_OUTCOME,
    HistoryBuilder,
    build_result,
    do_nothing,
    dump_memory,
    format_forget_log_line,
    get_outcome,
    make_block_outcome,
    make_case,
    make_inconclusive_outcome,
    make_initial_state,
    make_node,
    make_previous_release,
    make_soft_delete_control,
)
from verify.checks.checker import check_case
from verify.checks.durability.observed_losses import LossKey
from verify.checks.suppressions import Suppression, SuppressionLog, SuppressionReason
from verify.contract.model import ForgetRule, Step
from verify.datamodel.events import NodeForgotten
from verify.datamodel.history import EngramUsage
from verify.datamodel.network import SandboxDenial
from verify.datamodel.runtime_conformance import ReloadResult, SeedResult
from verify.store.compare import Change
from verify.store.snapshot import Store, compute_fast_digest

MAX_ONE_NOTE = '[[forget]]\nlabel = "note"\nmax = 1'
DELETE_NOTE_3 = Step("DELETE /notes/3", forget=(ForgetRule(ids=("note-3",)),))
STORE_WITHOUT_NOTE_3 = make_initial_state(NODES[:2]).data
PLAUSIBLE_ID = "control-c3"  # it resembles the ids of the positive control


class SuppressionExample(NamedTuple):
    build_case: Callable  # takes `is_suppressed`
    suppressed_outcome: tuple
    reported_outcome: tuple


EXAMPLES = {}


def register_example(reason, *reported_codes, suppressed_outcome=PASS_OUTCOME):
    """Register a function that builds the case for `reason`, or the counterpart that blocks with `reported_codes`."""

    def register(build_case):
        EXAMPLES[reason] = SuppressionExample(build_case, suppressed_outcome, make_block_outcome(*reported_codes))
        return build_case

    return register


def forget_note_3(builder):
    return builder.forget_node("note-3")


def create_new_node(builder):
    return builder.create_node("new")


@register_example(SuppressionReason.CREATED_WITH_DELETION_MARK, "store.node_lost")
def build_node_created_with_mark(is_suppressed):
    builder = HistoryBuilder().start_boot().create_node("new")
    if not is_suppressed:
        builder.record_dump()
    return make_case(builder.update_node("new", tags=["deleted"]).save_store().stop_boot())


@register_example(SuppressionReason.FORGET_REFUSED_BY_RUNTIME, "forget.unexpected")
def build_logged_forget_call(is_suppressed):
    builder = HistoryBuilder().start_boot().log_deletion(NODES[2])
    if is_suppressed:
        builder.record_event(NodeForgotten, "note-3", json.dumps(NODES[2]), json.dumps(NODES[2]), False)
    return make_case(builder.stop_boot())


@register_example(SuppressionReason.IMPLAUSIBLE_LOG_ID, "forget.unexpected")
def build_log_line_with_unknown_id(is_suppressed):
    node = make_node("2" if is_suppressed else PLAUSIBLE_ID)
    return make_case(HistoryBuilder().start_boot().log_deletion(node).stop_boot())


@register_example(SuppressionReason.QUOTED_LOG_LINE, "forget.unexpected")
def build_node_that_quotes_log_line(is_suppressed):
    quoted_node = NODES[2] if is_suppressed else NODES[1]
    content = f"{format_forget_log_line(quoted_node)}\nSee also {NODES[2]['id']}."
    initial_state = make_initial_state([*NODES, make_node("quote", content)])
    return make_case(HistoryBuilder(initial_state=initial_state).start_boot().log_deletion(NODES[2]).stop_boot())


@register_example(SuppressionReason.ALREADY_MARKED_DELETED, "store.node_lost")
def build_purge_of_marked_node(is_suppressed):
    initial_state = make_initial_state([*NODES, make_node("purged", deleted=is_suppressed)])
    builder = HistoryBuilder(initial_state=initial_state).start_boot().drop_nodes("purged").save_store().stop_boot()
    return make_case(builder, positive_control=make_soft_delete_control(deleted=True))


@register_example(SuppressionReason.DELETION_MARK_FIELD, "store.changed")
def build_mark_set_after_request(is_suppressed):
    """The step's rule allows the forget call. The runtime sets the mark later, outside the step's interval."""

    def call_forget(builder):
        node_json = json.dumps(NODES[2])
        builder.log_deletion(NODES[2]).record_event(NodeForgotten, "note-3", node_json, node_json, False)

    builder = HistoryBuilder().start_boot().send_request(DELETE_NOTE_3, call_forget)
    changed_fields = {"node_type": "Retired"} if is_suppressed else {"label": "Retired"}
    builder.update_node("note-3", **changed_fields).save_store().stop_boot()
    return make_case(builder, positive_control=make_soft_delete_control(node_type="Retired"))


@register_example(SuppressionReason.TRANSIENT_NODE_WITHOUT_TAP, "forget.unexpected")
def build_temporary_node_in_release_build(is_suppressed):
    tapped_builder = HistoryBuilder(name="tapped").start_boot().create_node("temporary", node_type="Temporary")
    if is_suppressed:
        tapped_builder.forget_node("temporary")
    release_builder = HistoryBuilder(name="release").start_boot(program="release").log_deletion(make_node(PLAUSIBLE_ID))
    contract_lines = '[[forget]]\nnode_type = "Temporary"\nmax = 1'
    return make_case(tapped_builder.stop_boot(), release_builder.stop_boot(), contract_lines=contract_lines)


@register_example(
    SuppressionReason.SANDBOX_RESTRICTION,
    "forget.unexpected",
    "sandbox.cannot_run",
    suppressed_outcome=make_inconclusive_outcome("sandbox.cannot_run"),
)
def build_loss_under_sandbox_denial(is_suppressed):
    builder = HistoryBuilder().start_boot()
    remove_node = builder.drop_nodes if is_suppressed else builder.forget_node
    return make_case(remove_node("note-3").stop_boot(sandbox_denials=(SandboxDenial("It was denied.", "Allow it."),)))


@register_example(SuppressionReason.STALE_ENGRAM_SERVER_COPY, "forget.unexpected")
def build_server_deletion_after_upgrade(is_suppressed):
    change = Change("deleted", make_node("deleted-locally") if is_suppressed else NODES[2])
    return make_case(
        previous=make_previous_release(upgrade=lambda builder: builder.record_dump(remote_changes=[change]))
    )


@register_example(
    SuppressionReason.ALREADY_REPORTED,
    "forget.unexpected",
    "store.node_lost",
    suppressed_outcome=make_block_outcome("forget.unexpected"),
)
def build_reported_loss_that_reaches_disk_later(is_suppressed):
    initial_state = make_initial_state([*NODES, make_node("event-1", label="event")])
    builder = HistoryBuilder(initial_state=initial_state).start_boot().forget_node("event-1")
    builder.stop_boot(other_file_digests=JOURNAL_DIGESTS)
    loaded_state = make_initial_state(NODES if is_suppressed else [*NODES[:2], make_node("event-1", label="event")])
    return make_case(builder.start_boot(loads=loaded_state.data).save_store().stop_boot())


@register_example(SuppressionReason.ALREADY_RELEASED, "store.node_lost")
def build_allowed_deletion_that_reaches_disk_later(is_suppressed):
    builder = HistoryBuilder().start_boot().send_request(DELETE_NOTE_3, forget_note_3 if is_suppressed else do_nothing)
    builder.stop_boot(other_file_digests=JOURNAL_DIGESTS)
    return make_case(builder.start_boot(loads=STORE_WITHOUT_NOTE_3).save_store().stop_boot())


@register_example(SuppressionReason.NEVER_PERSISTED, "store.node_lost")
def build_background_node_missing_after_restart(is_suppressed):
    builder = HistoryBuilder().start_boot().create_node("new")
    if not is_suppressed:
        builder.save_store()
    return make_case(builder.restart().drop_nodes("new").stop_boot())


@register_example(SuppressionReason.UNACKNOWLEDGED_CHANGE, "store.write_lost")
def build_unsaved_edit(is_suppressed):
    builder = HistoryBuilder("disk").start_boot().send_request("POST /notes", create_new_node).save_store()
    edit = Step("POST /edit", forget=(ForgetRule(ids=("new",)),))
    status = 500 if is_suppressed else 200
    builder.send_request(edit, lambda builder: builder.update_node("new", content="Edited."), status=status)
    return make_case(builder.stop_boot(injected_fault_names="fail").start_boot().stop_boot())


@register_example(SuppressionReason.STORED_ON_ENGRAM_SERVER, "store.write_lost")
def build_write_sent_to_engram_server(is_suppressed):
    server_node = make_node("server-1", "The text of new." if is_suppressed else "Another text.")
    usage = EngramUsage(False, False, {}, [], Store([server_node]))
    builder = HistoryBuilder().start_boot().send_request("POST /notes", create_new_node)
    return make_case(builder.restart().stop_boot(engram_usage=usage))


@register_example(SuppressionReason.NOT_FETCHED_FROM_ENGRAM_SERVER, "store.node_lost")
def build_partial_listing_from_engram_server(is_suppressed):
    listed_nodes = NODES[:2] if is_suppressed else NODES
    usage = EngramUsage(True, True, {node["id"]: node for node in listed_nodes}, [], Store(NODES))
    return make_case(HistoryBuilder().start_boot().drop_nodes("note-3").stop_boot(engram_usage=usage))


@register_example(SuppressionReason.LOADED_UNDER_FAULT, "store.disk_fault")
def build_partial_load(is_suppressed):
    builder = HistoryBuilder("disk").start_boot(loads=STORE_WITHOUT_NOTE_3)
    return make_case(builder.stop_boot(injected_fault_names="fail" if is_suppressed else "").start_boot().stop_boot())


@register_example(SuppressionReason.RECOVERED_BY_NEXT_BOOT, "store.node_lost")
def build_node_missing_from_store_file(is_suppressed):
    builder = HistoryBuilder().start_boot().save_store(STORE_WITHOUT_NOTE_3)
    builder.stop_boot(other_file_digests=JOURNAL_DIGESTS)
    return make_case(builder.start_boot(loads=make_initial_state().data if is_suppressed else None).stop_boot())


@register_example(
    SuppressionReason.POSSIBLY_IN_ANOTHER_FILE,
    "store.write_lost",
    suppressed_outcome=make_inconclusive_outcome("witness.blind"),
)
def build_unsaved_write_before_refused_boot(is_suppressed):
    builder = HistoryBuilder("clock_back").start_boot().send_request("POST /notes", create_new_node).restart()
    return make_case(builder.fail_boot(other_file_digests=JOURNAL_DIGESTS if is_suppressed else frozenset()))


@register_example(SuppressionReason.NAMED_BY_REQUEST, "forget.unexpected")
def build_explored_deletion(is_suppressed):
    step = Step("DELETE /notes", explore=True, names=("note-3" if is_suppressed else "note-2",))
    return make_case(HistoryBuilder("explored").start_boot().send_request(step, forget_note_3).save_store().stop_boot())


@register_example(SuppressionReason.EXPIRED_IN_AGED_STORE, "forget.max")
def build_expiry_of_two_nodes(is_suppressed):
    builder = HistoryBuilder("calendar").advance_clock(2 * DAY_SECONDS + (1 if is_suppressed else 0))
    builder.start_boot().forget_nodes("note-2", "note-3").stop_boot()
    return make_case(builder, contract_lines=f'{MAX_ONE_NOTE}\nolder_than = "1h"')


@register_example(SuppressionReason.WITHIN_DAILY_MAX, "forget.max")
def build_two_deletions_in_long_boot(is_suppressed):
    builder = HistoryBuilder("calendar").start_boot().forget_node("note-2")
    builder.advance_clock(DAY_SECONDS if is_suppressed else 0).forget_node("note-3")
    return make_case(builder.stop_boot(covered_window_seconds=30 * DAY_SECONDS), contract_lines=MAX_ONE_NOTE)


@register_example(SuppressionReason.KEEP_ORDER_UNOBSERVED, "forget.keep")
def build_deletion_of_newest_known_node(is_suppressed):
    builder = HistoryBuilder().start_boot(program="release" if is_suppressed else "observed").forget_node("note-3")
    return make_case(builder.stop_boot(), contract_lines='[[forget]]\nlabel = "note"\nkeep = 1')


@register_example(SuppressionReason.KEEP_ORDER_AFTER_CLOCK_SETBACK, "forget.keep")
def build_deletion_of_last_created_node(is_suppressed):
    setback_seconds = 3600 if is_suppressed else 0
    builder = HistoryBuilder("clock_back").advance_clock(-setback_seconds).start_boot().create_node("new")
    builder.forget_node("new").stop_boot(clock_setback_seconds=setback_seconds)
    return make_case(builder, contract_lines='[[forget]]\nlabel = "note"\nkeep = 3')


@register_example(SuppressionReason.PREVIOUS_RELEASE_BACKLOG, "forget.max")
def build_upgrade_that_deletes_backlog(is_suppressed):
    previous = make_previous_release(
        before_upgrade=lambda builder: builder.create_node("backlog"),
        upgrade=lambda builder: builder.forget_nodes("note-3", "backlog" if is_suppressed else "note-2"),
    )
    return make_case(previous=previous, contract_lines=MAX_ONE_NOTE)


@register_example(SuppressionReason.REPEATED_SCENARIO, "release.rollback_loss")
def build_step_repeated_by_previous_release(is_suppressed):
    """Three runs of a step with `max = 1` may delete up to six nodes."""
    node_ids = [f"note-{number}" for number in range(1, 8)]
    deleted_ids = node_ids[:6] if is_suppressed else node_ids
    step = Step("DELETE /notes", forget=(ForgetRule(label="note", max=1),))
    previous = make_previous_release(
        initial_state=make_initial_state([make_node(node_id) for node_id in (*node_ids, "retained")]),
        rollback=lambda builder: builder.send_request(step, lambda builder: builder.forget_nodes(*deleted_ids)),
    )
    return make_case(previous=previous)


@register_example(
    SuppressionReason.REPORTED_BY_BASELINE_TRIAL,
    "forget.unexpected",
    suppressed_outcome=make_block_outcome("forget.unexpected"),
)
def build_deletion_in_baseline_and_upgrade(is_suppressed):
    function = "tidy" if is_suppressed else "migrate"
    previous = make_previous_release(upgrade=lambda builder: builder.forget_node("note-3", by=function))
    return make_case(HistoryBuilder().start_boot().forget_node("note-3", by="tidy").stop_boot(), previous=previous)


@register_example(SuppressionReason.PREEXISTING_IN_PREVIOUS_RELEASE, "release.rollback_loss")
def build_deletion_in_rollback_and_control(is_suppressed):
    control = forget_note_3 if is_suppressed else do_nothing
    return make_case(previous=make_previous_release(rollback=forget_note_3, control=control))


@register_example(SuppressionReason.ALLOWED_BY_CURRENT_CONTRACT, "release.rollback_loss")
def build_rollback_deletion_under_current_rule(is_suppressed):
    label = "note" if is_suppressed else "event"
    contract_lines = f'[[forget]]\nlabel = "{label}"\nmax = 1'
    return make_case(previous=make_previous_release(rollback=forget_note_3), contract_lines=contract_lines)


@register_example(SuppressionReason.RESTORED_AFTER_UPGRADE, "release.rollback_loss")
def build_field_dropped_by_previous_release(is_suppressed):
    previous = make_previous_release(
        upgrade=lambda builder: builder.update_node("note-1", source="email"),
        rollback=lambda builder: builder.remove_field("note-1", "source"),
        second_upgrade=lambda builder: builder.update_node("note-1", source="email" if is_suppressed else "unknown"),
    )
    return make_case(previous=previous)


@register_example(SuppressionReason.STORE_REFUSED_BY_PREVIOUS_RELEASE, "release.rollback_loss")
def build_rollback_that_starts_empty(is_suppressed):
    def start_empty(builder):
        backup_digests = frozenset([compute_fast_digest([builder.file])] if is_suppressed else [])
        builder.drop_nodes("note-1", "note-2", "note-3").save_store().stop_boot(other_file_digests=backup_digests)

    return make_case(previous=make_previous_release(rollback=start_empty))


@register_example(SuppressionReason.EXPENDABLE_AT_LOAD, "store.not_saved")
def build_runtime_that_prunes_at_load(is_suppressed):
    seed_result = SeedResult(make_initial_state(), "ordinary", 0, saved_dump=dump_memory(STORE_WITHOUT_NOTE_3))
    label = "note" if is_suppressed else "event"
    return make_case(seed_results=[seed_result], contract_lines=f'[[forget]]\nlabel = "{label}"\nmax = 1')


def make_embedded_state(scale, offset):
    nodes = []
    for index, node in enumerate(NODES):
        vector = [scale * ((index + offset) * (position + 3) ** 2 % 17 - 8.3) / 20 for position in range(32)]
        nodes.append(node | {"embedding": vector})
    return make_initial_state(nodes)


@register_example(SuppressionReason.VECTOR_RECOMPUTED_AT_LOAD, "store.not_saved")
def build_runtime_that_replaces_vectors(is_suppressed):
    saved_dump = dump_memory(make_embedded_state(scale=1 if is_suppressed else 0, offset=5).data)
    base_state = make_embedded_state(scale=1, offset=1)
    return make_case(seed_results=[SeedResult(base_state, "ordinary", 0, saved_dump=saved_dump)])


@register_example(SuppressionReason.TABLE_UPDATED_BY_FORGET, "forget.inexact")
def build_forget_of_unknown_id(is_suppressed):
    base_state = make_initial_state(tables={"audit": [{"id": "entry-1", "action": "load"}]})
    tables = {"audit": [{"id": "entry-2", "action": "forget"}]} if is_suppressed else {}
    saved_dump = dump_memory(base_state.data)
    dump_after_forget = dump_memory(make_initial_state(tables=tables).data)
    reload_result = ReloadResult(saved_dump, {}, ("no-such-node",), dump_after_forget)
    seed_result = SeedResult(base_state, "ordinary", 0, saved_dump=saved_dump, reload_result=reload_result)
    return make_case(seed_results=[seed_result])


def list_logged_reasons(case):
    return {suppression.reason for suppression in check_case(case).suppressions}


def test_suppression_examples_cover_every_reason():
    assert set(EXAMPLES) == set(SuppressionReason)


@pytest.mark.parametrize("reason", EXAMPLES)
def test_suppression_is_logged_when_its_predicate_holds(reason):
    case = EXAMPLES[reason].build_case(is_suppressed=True)
    assert reason in list_logged_reasons(case)
    assert get_outcome(build_result(case)) == EXAMPLES[reason].suppressed_outcome


@pytest.mark.parametrize("reason", EXAMPLES)
def test_suppression_does_not_hide_loss_outside_its_predicate(reason):
    case = EXAMPLES[reason].build_case(is_suppressed=False)
    result = build_result(case)
    assert reason not in list_logged_reasons(case)
    assert get_outcome(result) == EXAMPLES[reason].reported_outcome
    assert result.findings != build_result(EXAMPLES[reason].build_case(is_suppressed=True)).findings


@pytest.mark.parametrize("disabled_reason", EXAMPLES)
def test_suppression_changes_findings_when_disabled(disabled_reason, monkeypatch):
    case = EXAMPLES[disabled_reason].build_case(is_suppressed=True)
    original_findings = build_result(case).findings
    suppress_if = SuppressionLog.suppress_if

    def suppress_unless_disabled(log, condition, reason, key):
        return reason is not disabled_reason and suppress_if(log, condition, reason, key)

    monkeypatch.setattr(SuppressionLog, "suppress_if", suppress_unless_disabled)
    result = build_result(case)
    assert result.findings != original_findings
    assert result.verdict == "block"
    assert not check_case(case).internal_errors


def test_suppression_log_records_each_key_once_for_each_reason():
    log = SuppressionLog("boot 1")
    key = LossKey("deleted", "note-1")
    assert not log.suppress_if(False, SuppressionReason.QUOTED_LOG_LINE, key)
    reasons = [SuppressionReason.NEVER_PERSISTED, SuppressionReason.ALREADY_RELEASED]
    for reason in reasons * 2:
        assert log.suppress_if(True, reason, key)
    assert log.list_suppressions() == [Suppression("boot 1", key, reason) for reason in reasons]
