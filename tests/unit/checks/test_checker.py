"""The checker's handling of its own errors, and its suppression counts."""

import pytest

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    compute_outcome,
    format_accept_entry,
    get_outcome,
    make_block_outcome,
    make_case,
    make_inconclusive_outcome,
    make_node,
    make_previous_release,
)
from verify.checks import checker, context
from verify.checks.checker import check_case
from verify.datamodel.result import SuppressionCount

INTERNAL_ERROR = "witness.internal_error"
PRIVATE_TEXT = "the text of a private memory"


def raise_error(*arguments):
    raise RuntimeError(PRIVATE_TEXT)


def break_first_finder(monkeypatch):
    monkeypatch.setattr(checker, "_VIOLATION_FINDERS", (raise_error, *checker._VIOLATION_FINDERS))


def break_last_finder(monkeypatch):
    monkeypatch.setattr(checker, "_VIOLATION_FINDERS", (*checker._VIOLATION_FINDERS, raise_error))


def break_finder_after_its_violations(monkeypatch):
    def find_then_raise(check_context):
        for find_violations in finders:
            yield from find_violations(check_context)
        raise_error()

    finders = checker._VIOLATION_FINDERS
    monkeypatch.setattr(checker, "_VIOLATION_FINDERS", (find_then_raise,))


def break_other_history(monkeypatch):
    evaluate_history = context.evaluate_history

    def evaluate_or_raise(history, *arguments):
        if history.trial.name == "other":
            raise_error()
        return evaluate_history(history, *arguments)

    monkeypatch.setattr(context, "evaluate_history", evaluate_or_raise)


def break_rollback_analysis(monkeypatch):
    monkeypatch.setattr(checker, "RollbackAnalysis", raise_error)


def break_summaries(monkeypatch):
    monkeypatch.setattr(checker, "build_pass_summaries", raise_error)


ERROR_INJECTORS = [
    break_first_finder,
    break_last_finder,
    break_finder_after_its_violations,
    break_other_history,
    break_rollback_analysis,
    break_summaries,
]


def check_with_other_history(builder):
    other_builder = HistoryBuilder(name="other").start_boot().stop_boot()
    return check_histories(other_builder, builder, previous=make_previous_release())


@pytest.mark.parametrize("inject_error", ERROR_INJECTORS)
def test_check_case_blocks_loss_despite_internal_error(inject_error, monkeypatch):
    inject_error(monkeypatch)
    result = check_with_other_history(HistoryBuilder().start_boot().forget_node("note-3").stop_boot())
    assert get_outcome(result) == make_block_outcome("forget.unexpected", INTERNAL_ERROR)


@pytest.mark.parametrize("inject_error", ERROR_INJECTORS)
def test_check_case_never_passes_after_internal_error(inject_error, monkeypatch):
    builder = HistoryBuilder().start_boot().stop_boot()
    assert get_outcome(check_with_other_history(builder)) == PASS_OUTCOME
    inject_error(monkeypatch)
    result = check_with_other_history(builder)
    assert get_outcome(result) == make_inconclusive_outcome(INTERNAL_ERROR)
    assert "RuntimeError" in result.findings[0].message
    assert PRIVATE_TEXT not in repr(result)


def test_check_case_does_not_let_accept_cover_internal_error(monkeypatch):
    break_first_finder(monkeypatch)
    outcome = compute_outcome(contract_lines=format_accept_entry(INTERNAL_ERROR))
    assert outcome == make_inconclusive_outcome(INTERNAL_ERROR)


def test_count_suppressions_returns_counts_sorted_by_reason():
    builder = HistoryBuilder().start_boot().create_node("unsaved-1").create_node("unsaved-2").restart()
    builder.log_deletion(make_node("2")).stop_boot()
    assert check_case(make_case(builder)).count_suppressions() == (
        SuppressionCount("implausible_log_id", 1),
        SuppressionCount("never_persisted", 2),
    )


def test_count_suppressions_is_empty_without_differences():
    builder = HistoryBuilder().start_boot().create_node("new").save_store().restart().stop_boot()
    assert check_case(make_case(builder)).count_suppressions() == ()
