"""Derive further trials from a history, to cover what that history left untested."""

from collections.abc import Iterator

from msgspec.structs import replace

from verify.contract.model import Contract
from verify.datamodel.history import History
from verify.datamodel.trial import Trial
from verify.trials.baseline import override_timing
from verify.trials.fault_injection import build_transient_fault_trials
from verify.trials.long_running import build_clock_jump_trials
from verify.trials.tick_coverage import build_uncoalesced_retries


def derive_trials(contract: Contract, history: History) -> Iterator[Trial]:
    if retries := list(build_uncoalesced_retries(history)):
        yield from retries  # the other trials are derived from the histories of these
        return
    yield from build_transient_fault_trials(history)
    yield from build_clock_jump_trials(history)
    if not _is_observed_window_trial(history):
        return
    trial = replace(history.trial, retry_of="")
    if any(boot.is_window_skipped for boot in history.boots):
        yield override_timing(trial, "with every window", requires_saved_store=False)
    if contract.services.offline and trial.kind.is_reference and _has_unanswered_connection(history):
        yield replace(trial, name=f"{trial.name}, offline addresses answered", purpose="offline", answers_offline=True)


def _is_observed_window_trial(history: History) -> bool:
    """Return whether an observed boot ran the contract's window on a store. Replay steps set their own timing."""
    trial = history.trial
    if trial.initial_state.data is None or not trial.kind.runs_contract_window or trial.replay_steps:
        return False
    return history.boots[0].start.program == "observed"


def _has_unanswered_connection(history: History) -> bool:
    return any(not attempt.is_answered for boot in history.boots for attempt in boot.connection_attempts)
