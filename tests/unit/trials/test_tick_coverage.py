"""Retries of a trial in which the soul's watchdog exited."""

from support.history_builder import HistoryBuilder
from verify.datamodel.trial import PassTime
from verify.trials.tick_coverage import build_uncoalesced_retries

WATCHDOG_EXIT = {"has_exited_early": True, "exit_status": 3}


def test_build_uncoalesced_retries_removes_wall_clock_step_once():
    builder = HistoryBuilder("long", actions=(PassTime(90_000, wall_clock_step_seconds=1200),))
    builder.start_boot().stop_boot(**WATCHDOG_EXIT, wall_clock_step_seconds=1200)
    (retry,) = build_uncoalesced_retries(builder.history)
    assert retry.retry_of == builder.trial.name
    assert retry.actions[0] == PassTime(90_000)

    retry_builder = HistoryBuilder("long", actions=retry.actions).start_boot().stop_boot(**WATCHDOG_EXIT)
    assert not list(build_uncoalesced_retries(retry_builder.history))
