"""Describe the deep trials that ran. A trial whose fault was never triggered does not count."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from verify.base.text import format_count, format_list
from verify.checks.context import CheckContext
from verify.datamodel.history import Boot, History, InjectedFault
from verify.datamodel.trial_kinds import TrialPurpose

_MEGABYTE = 1 << 20
_TRIAL_NOUNS: dict[TrialPurpose, tuple[str, ...]] = {  # the singular, and the plural if it is irregular
    "long": ("long day",),
    "disk": ("disk fault",),
    "kill": ("kill",),
    "outage": ("outage",),
    "second_instance": ("second instance",),
    "damaged": ("damaged store",),
    "generations": ("run of many boots", "runs of many boots"),
    "calendar": ("calendar run",),
    "clock_back": ("clock set back", "clocks set back"),
    "large": ("large store",),
    "sanitized": ("run under sanitizers", "runs under sanitizers"),
}


def list_triggered_faults(history: History) -> list[tuple[Boot, InjectedFault]]:
    """Return each fault that a step of `history` triggered, with its boot."""
    return [(boot, fault) for boot in history.boots for fault in boot.injected_faults if fault.step_number]


def summarize_deep_trials(context: CheckContext) -> str:
    counts = Counter(history.trial.purpose for history in context.case.histories if _is_effective(history))
    return ", ".join(
        format_count(counts[purpose], *nouns) for purpose, nouns in _TRIAL_NOUNS.items() if counts[purpose]
    )


def describe_fault_scope(context: CheckContext) -> Iterator[str]:
    histories: dict[TrialPurpose, list[History]] = defaultdict(list)
    for history in context.case.histories:
        histories[history.trial.purpose].append(history)
    if not histories["trace_run"]:
        return
    yield _describe_file_faults(histories["disk"], histories["kill"]) + _describe_outages(histories["outage"])
    fault_histories = histories["disk"] + histories["kill"] + histories["outage"]
    if untriggered_count := sum(not _is_effective(history) for history in fault_histories):
        yield f"Not triggered, since the soul's calls vary between runs: {format_count(untriggered_count, 'fault')}."
    max_boot_count = max((len(history.boots) for history in histories["generations"]), default=0)
    calendar = _describe_calendar_run(histories["calendar"])
    large_stores = "".join(map(_describe_large_store, histories["large"]))
    yield f"Up to {format_count(max_boot_count, 'boot')} in one home{calendar}{large_stores}."
    if not any(map(_has_requests, histories["generations"])):
        yield "Those boots had no writes: no request was found that adds a memory each time."


def _is_effective(history: History) -> bool:
    """Return whether the trial triggered a fault, or has none to trigger."""
    if list_triggered_faults(history):
        return True
    return not any(step.has_injected_fault for step in history.trial.replay_steps)


def _has_requests(history: History) -> bool:
    return any(step.request for step in history.trial.replay_steps)


def _describe_file_faults(disk_histories: Sequence[History], kill_histories: Sequence[History]) -> str:
    disk_trials = [history.trial for history in disk_histories if _is_effective(history)]
    failure_point_count = len({trial.injection_point for trial in disk_trials})
    kill_count = sum(map(_is_effective, kill_histories))
    return (
        f"On a miniature of the store, file calls failed at {format_count(failure_point_count, 'injection point')} "
        f"({format_count(len(disk_trials), 'trial')}), "
        f"and the soul was killed at {format_count(kill_count, 'injection point')}."
    )


def _describe_outages(histories: Sequence[History]) -> str:
    trials = [history.trial for history in histories if _is_effective(history)]
    services = {step.outage.service for trial in trials for step in trial.replay_steps if step.outage}
    if not services:
        return ""
    return f" Failed in {format_count(len(trials), 'trial')}: {format_list(sorted(services))}."


def _describe_calendar_run(histories: Sequence[History]) -> str:
    """Return a clause for the first of `histories` that covered its whole window, or an empty string."""
    for history in histories:
        boot = history.boots[0]
        if boot.covered_window_seconds >= boot.requested_window_seconds > 0:
            method = "a jump to each day" if history.trial.retry_of else "ticks coalesced"
            return f"; a year and a leap day, with {method}, in {format_count(boot.wake_count, 'wake')}"
    return ""


def _describe_large_store(history: History) -> str:
    initial_state = history.trial.initial_state
    megabytes = len(initial_state.data or b"") // _MEGABYTE
    clause = f"; a store of {format_count(len(initial_state.store.nodes), 'node')} in {megabytes} MB"
    if not history.boots[0].is_ready:
        clause += ", on which it did not start"
    return clause
