"""Select the histories that can be checked when an error has stopped the other trials.

The checker suppresses some observations with evidence from another trial. A history that may need such evidence from a
missing trial is left out, because checking it alone could block a healthy soul.
"""

from collections.abc import Sequence

from verify.contract.model import Contract
from verify.datamodel.history import History
from verify.datamodel.trial import Trial
from verify.trials.derived_trials import derive_trials


def select_checkable_histories(
    contract: Contract, completed: Sequence[History], submitted: Sequence[Trial]
) -> list[History]:
    """Return those of `completed` whose findings no missing trial could suppress."""
    retried_names = {history.trial.retry_of for history in completed}
    histories = [
        history
        for history in completed
        if not _may_be_watchdog_exit(history)
        and (history.trial.name in retried_names or not _needs_retry(contract, history))
    ]
    # A boot without the tap cannot identify a node that it creates and deletes. Observed boots in its setting do.
    observed_settings = _find_observed_settings(histories, submitted)
    return [
        history for history in histories if _is_observed(history) or _get_setting(history.trial) in observed_settings
    ]


def _may_be_watchdog_exit(history: History) -> bool:
    """Return whether a ready soul exited by itself. The retry of any trial can show that a late tick caused that."""
    return any(
        boot.is_ready and boot.has_exited_voluntarily and not boot.is_terminated_by_exploration
        for boot in history.boots
    )


def _needs_retry(contract: Contract, history: History) -> bool:
    return any(trial.retry_of == history.trial.name for trial in derive_trials(contract, history))


def _find_observed_settings(histories: Sequence[History], submitted: Sequence[Trial]) -> set[tuple[str, str | None]]:
    """Return each setting that has an observed history and lacks no baseline trial."""
    included = {id(history.trial) for history in histories}
    missing = [trial for trial in submitted if trial.kind.is_baseline and id(trial) not in included]
    observed_settings = {_get_setting(history.trial) for history in histories if _is_observed(history)}
    return observed_settings - set(map(_get_setting, missing))


def _is_observed(history: History) -> bool:
    return all(boot.start.program != "release" for boot in history.boots)


def _get_setting(trial: Trial) -> tuple[str, str | None]:
    return trial.initial_state.name, trial.profile.name if trial.profile else None
