"""Which histories are checked when an error has stopped the other trials."""

import pytest

from support.history_builder import HistoryBuilder, make_contract
from verify.trials.partial_run import select_checkable_histories


def build_history(name, program="observed", **exit_fields):
    return HistoryBuilder(name=name).start_boot(program=program).stop_boot(**exit_fields).history


def select_names(completed, missing=()):
    submitted = [history.trial for history in (*completed, *missing)]
    return [history.trial.name for history in select_checkable_histories(make_contract(), completed, submitted)]


@pytest.mark.parametrize(("exit_status", "expected"), [(3, []), (-11, ["exits"])])
def test_selection_omits_voluntary_exit_and_keeps_crash(exit_status, expected):
    assert select_names([build_history("exits", has_exited_early=True, exit_status=exit_status)]) == expected


def test_selection_keeps_production_boot_only_with_all_observed_trials_of_its_setting():
    production = build_history("production", "release")
    observed = build_history("observed")
    assert select_names([production, observed]) == ["production", "observed"]
    assert select_names([production]) == []
    assert select_names([production, observed], missing=[build_history("scenario")]) == ["observed"]
