"""Build the trials that run every tick of a fast loop.

Work that a loop schedules by counting ticks needs all of them, and only a small store makes ticks cheap. So a miniature
runs every tick. If it reaches code that the full store did not, the full store runs every tick up to that time.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from verify.contract.model import Contract
from verify.contract.values import parse_duration
from verify.datamodel.history import Boot, History
from verify.datamodel.trial import InitialState, PassTime, Start, Trial
from verify.store.compare import find_written_nodes
from verify.trials.baseline import disable_diagnostics, override_timing

# A day of heartbeats that each add a node would make the miniature large again. The calendar trial runs those.
_WALL_CLOCK_STEP_SECONDS = 1200
_MARGIN_SECONDS = 5  # for the ticks that elapsed in real time
_STARTUP_SECONDS = 1  # code that first runs this early does not depend on a tick count


def has_coalesced_ticks(contract: Contract, histories: Iterable[History]) -> bool:
    """Return whether the gate coalesced ticks that `[boot] tick` did not ask it to."""
    if parse_duration(contract.boot.tick):
        return False
    return any(boot.coalesced_tick_seconds for history in histories for boot in history.boots)


def build_uncoalesced_retries(history: History) -> Iterator[Trial]:
    """Yield a retry with exact ticks if the soul exited after a late tick, which may have triggered its watchdog."""
    trial = history.trial
    if any(boot.has_exited_voluntarily and _had_late_tick(trial, boot) for boot in history.boots):
        retry = override_timing(trial, "with no late tick", exact_wake_count=None, wall_clock_step_seconds=0)
        yield replace(trial, name=retry.name, actions=retry.actions, retry_of=trial.name)


def _had_late_tick(trial: Trial, boot: Boot) -> bool:
    if boot.wall_clock_step_seconds:
        return True
    limits = [action.exact_wake_count for action in trial.actions if isinstance(action, PassTime)]
    return trial.kind.runs_single_window and any(limit and boot.wake_count >= limit for limit in limits)


def find_ids_modified_by_requests(histories: Sequence[History]) -> frozenset[str]:
    """Return the initial nodes that requests changed. Without them, a request would delete another best hit."""
    modified_ids: set[str] = set()
    for history in histories:
        for boot in history.boots:
            for node_id in _iter_ids_modified_in_boot(boot):
                if node_id in history.trial.initial_state.node_ids:
                    modified_ids.add(node_id)
    return frozenset(modified_ids)


def _iter_ids_modified_in_boot(boot: Boot) -> Iterator[str]:
    for previous, current in pairwise(boot.intervals):
        if not (current.sent_requests and previous.memory_dump and current.memory_dump):
            continue
        before = previous.memory_dump.store
        after = current.memory_dump.store
        if before and after:
            # In this order the result is the nodes of `before` that changed or were deleted.
            yield from (node["id"] for node in find_written_nodes(after, before))


def build_miniature_tick_trial(template: Trial, miniature: InitialState) -> Trial:
    trial = _build_every_tick_trial(
        template, "every tick, in miniature", wall_clock_step_seconds=_WALL_CLOCK_STEP_SECONDS
    )
    if template.kind.runs_full_day:
        trial = disable_diagnostics(trial)
    return replace(trial, initial_state=miniature)


def build_full_store_tick_trials(
    template: Trial, miniature_history: History, covered_histories: Iterable[History]
) -> Iterator[Trial]:
    """Yield a trial if `miniature_history` reached a call site that none of `covered_histories` did."""
    covered_sites: set[object] = set()
    for history in covered_histories:
        covered_sites.update(*(boot.call_site_first_times for boot in history.boots))
    latest_seconds = 0.0
    for boot in miniature_history.boots:
        for site, seconds in boot.call_site_first_times.items():
            if site not in covered_sites:
                latest_seconds = max(latest_seconds, seconds)
    if latest_seconds > _STARTUP_SECONDS and not template.kind.runs_full_day:
        yield _build_every_tick_trial(template, "every tick", seconds=latest_seconds + _MARGIN_SECONDS)


def _build_every_tick_trial(template: Trial, qualifier: str, **changes: object) -> Trial:
    trial = override_timing(template, qualifier, exact_wake_count=None, requires_saved_store=False, **changes)
    *actions, last_action = trial.actions
    if isinstance(last_action, Start):  # another trial has shown that the next boot loads what was saved
        last_action = replace(last_action, is_conditional=True)
    return replace(trial, actions=(*actions, last_action), runs_every_tick=True)
