"""A witness that did not work makes the verdict INCONCLUSIVE: the soul neither passes nor is blocked for it."""

import pytest

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    compute_outcome,
    get_outcome,
    make_block_outcome,
    make_inconclusive_outcome,
    make_positive_control,
)
from verify.datamodel.events import NodesDropped
from verify.datamodel.history import FileCallRecord
from verify.datamodel.runtime_conformance import PositiveControl

HEALTHY_CONTROL = make_positive_control()


@pytest.mark.parametrize(
    ("control", "code"),
    [
        (PositiveControl("engram_node_full returned no id"), "witness.no_control"),
        (make_positive_control(log_lines=()), "witness.log_dead"),
        (make_positive_control(log_lines=HEALTHY_CONTROL.log_lines[:1]), "witness.log_dead"),
        (make_positive_control(events=HEALTHY_CONTROL.events[:1]), "witness.tap_dead"),
        (make_positive_control(saved_ids_before=None), "witness.store_dead"),
        (make_positive_control(saved_ids_before=frozenset({"bystander"})), "witness.store_dead"),
        (make_positive_control(saved_ids_after=HEALTHY_CONTROL.saved_ids_before), "witness.store_dead"),
    ],
)
def test_checker_distrusts_witness_that_missed_control_and_still_blocks_loss(control, code):
    assert compute_outcome(positive_control=control) == make_inconclusive_outcome(code)
    builder = HistoryBuilder().start_boot().forget_node("note-1").save_store().stop_boot()
    assert compute_outcome(builder, positive_control=control) == make_block_outcome(code, "forget.unexpected")


@pytest.mark.parametrize("witness", ["memory", "disk", "log"])
def test_checker_is_inconclusive_when_one_coverage_is_unknown(witness):
    result = check_histories(HistoryBuilder().start_boot().stop_boot(missing_witness=witness))
    assert get_outcome(result) == make_inconclusive_outcome("witness.blind", "witness.no_coverage")
    assert next(check.outcome for check in result.checks if check.id == "forgets") == "inconclusive"


@pytest.mark.parametrize(
    ("is_logged", "expected"), [(True, PASS_OUTCOME), (False, make_inconclusive_outcome("witness.disagree"))]
)
def test_checker_is_inconclusive_when_log_misses_allowed_deletion(is_logged, expected):
    builder = HistoryBuilder().start_boot().forget_node("note-3", logged=is_logged).stop_boot()
    assert compute_outcome(builder, contract_lines='[[forget]]\nlabel = "note"\nmax = 1') == expected


@pytest.mark.parametrize(
    ("builtin", "expected"),
    [("engram_load", PASS_OUTCOME), ("engram_prune", make_inconclusive_outcome("witness.unnamed_loss"))],
)
def test_checker_is_inconclusive_when_node_count_decreases_without_identified_loss(builtin, expected):
    assert compute_outcome(HistoryBuilder().start_boot().record_event(NodesDropped, builtin, 1).stop_boot()) == expected


@pytest.mark.parametrize(
    ("file_calls", "expected"),
    [([FileCallRecord("write", "/home/store")], PASS_OUTCOME), ([], make_inconclusive_outcome("witness.save_unseen"))],
)
def test_checker_is_inconclusive_when_save_has_no_traced_file_call(file_calls, expected):
    builder = HistoryBuilder("trace_run").start_boot(traces_file_calls=True).create_node("new").save_store()
    assert compute_outcome(builder.stop_boot(file_calls=file_calls).start_boot().stop_boot()) == expected
