"""Build the `--deep` trials of time: many boots in one home directory, a calendar year, and a clock that steps back."""

import calendar
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count, pairwise

from msgspec.structs import replace

from verify.contract.model import BootProfile, Contract, Step
from verify.contract.values import parse_duration
from verify.datamodel.events import BuiltinEntered
from verify.datamodel.history import Boot, History
from verify.datamodel.trial import InitialState, Trial
from verify.trials.baseline import disable_diagnostics
from verify.trials.scenarios import build_replayable_trial
from verify.trials.workload import BOOT_STEP, WriteFactory, get_timer_steps

GENERATION_COUNT = 13
# Two consecutive generations start this far apart, so that both fall within one second of the wall clock.
_SAME_SECOND_GENERATION_SECONDS = 0.45
_SAME_SECOND_OFFSET_SECONDS = 120  # after the initial state's start time, and so after the first generation
# From 28 February of a leap year. One heartbeat per hour for this many days is more than the minutes in a week.
_CALENDAR_DAY_COUNT = 425
_PROFILE_TICK = "23h"
_MAX_TICKS_PER_HEARTBEAT = 600
# Work that ran in fewer than one in this many coalesced wakes is scheduled by counting ticks.
_MIN_WAKES_PER_COUNTED_CALL = 10
_MINUTES_PER_DAY = 1440
# The fallbacks of the calendar trial, in order. Each runs some minutes of every day and skips the rest.
_CLOCK_JUMP_STEPS = tuple(
    Step(clock=f"+{_MINUTES_PER_DAY - minutes}m", pass_time=f"{minutes}m", tick="1m", repeat=_CALENDAR_DAY_COUNT)
    for minutes in (25, 2)
)
# Years after a leap year, month and day.
_NOTABLE_DATES = ((0, 2, 29), (0, 3, 1), (0, 3, 31), (0, 7, 1), (0, 12, 31), (1, 1, 1), (1, 2, 28), (1, 3, 1))
_AFTER_INT32_OVERFLOW = datetime(2038, 1, 20, 12, tzinfo=UTC)


def build_generations_trial(state: InitialState, profile: BootProfile | None, build_write: WriteFactory) -> Trial:
    """Return many boots with a write in each. The second and third, with their writes, share one wall clock second."""
    steps = [step for generation in range(GENERATION_COUNT) for step in (BOOT_STEP, *build_write(generation))]
    steps_per_generation = len(steps) // GENERATION_COUNT
    shared_second = datetime.fromtimestamp(int(state.start_time) + _SAME_SECOND_OFFSET_SECONDS, UTC)
    for offset in range(2 * steps_per_generation):
        index = steps_per_generation + offset
        delay = timedelta(seconds=_SAME_SECOND_GENERATION_SECONDS * offset / steps_per_generation)
        steps[index] = replace(steps[index], clock=_format_timestamp(shared_second + delay))
    return build_replayable_trial("generations", "generations", state, steps, profile)


def build_calendar_trials(trace_run: History, state: InitialState, profile: BootProfile | None) -> Iterator[Trial]:
    """Yield a year in one boot, and a boot on each notable date. `trace_run` is the one with the timer steps."""
    start_year = datetime.fromtimestamp(state.start_time, UTC).year
    leap_year = next(filter(calendar.isleap, count(start_year + 1)))
    if any(step.pass_time for step in trace_run.trial.replay_steps):
        yield _build_year_trial(trace_run, state, profile, leap_year)
    steps = [replace(BOOT_STEP, clock=_format_timestamp(date)) for date in _list_notable_dates(leap_year)]
    yield build_replayable_trial("notable days", "calendar", state, steps, profile)


def _build_year_trial(trace_run: History, state: InitialState, profile: BootProfile | None, leap_year: int) -> Trial:
    boot_step = replace(BOOT_STEP, clock=_format_timestamp(datetime(leap_year, 2, 28, tzinfo=UTC)))
    ticks_per_heartbeat = min(_estimate_ticks_per_heartbeat(trace_run), _MAX_TICKS_PER_HEARTBEAT)
    tick = _PROFILE_TICK if profile else f"{3600 // ticks_per_heartbeat}s"
    year_step = Step(pass_time=f"{_CALENDAR_DAY_COUNT}d", tick=tick)
    trial = build_replayable_trial("a year", "calendar", state, [boot_step, year_step], profile)
    return disable_diagnostics(trial) if ticks_per_heartbeat > 1 and not profile else trial


def _list_notable_dates(leap_year: int) -> list[datetime]:
    """Return the notable dates, a date for each weekday that they lack, and one that overflows a 32-bit time."""
    dates = [datetime(leap_year + years, month, day, 0, 1, tzinfo=UTC) for years, month, day in _NOTABLE_DATES]
    covered_weekdays = {date.weekday() for date in dates}
    following_week = [dates[-1] + timedelta(days=days) for days in range(1, 7)]
    dates += [date for date in following_week if date.weekday() not in covered_weekdays]
    if dates[-1] < _AFTER_INT32_OVERFLOW:
        dates.append(_AFTER_INT32_OVERFLOW)
    return dates


def build_clock_jump_trials(history: History) -> Iterator[Trial]:
    """Yield a cheaper retry of an unfinished year, for a soul that replays missed ticks, or grows with each tick."""
    trial = history.trial
    boot = history.boots[0]
    if not trial.kind.advances_calendar or boot.covered_window_seconds >= boot.requested_window_seconds:
        return
    if boot.has_exited_early and not boot.exceeded_limit:
        return
    *earlier_steps, last_step = trial.replay_steps
    next_index = _CLOCK_JUMP_STEPS.index(last_step) + 1 if last_step in _CLOCK_JUMP_STEPS else 0
    if next_index < len(_CLOCK_JUMP_STEPS):
        jump_step = _CLOCK_JUMP_STEPS[next_index]
        name = f"{jump_step.pass_time} of each day of a year"
        steps = [*earlier_steps, jump_step]
        retry = build_replayable_trial(name, "calendar", trial.initial_state, steps, trial.profile)
        yield replace(disable_diagnostics(retry), retry_of=trial.name)


def _estimate_ticks_per_heartbeat(trace_run: History) -> int:
    """Return 1, unless work that ran in both exact minutes almost stopped with coalesced ticks: that counts ticks."""
    boot = trace_run.boots[0]
    steps = trace_run.trial.replay_steps
    first_timer_number = next(number for number, step in enumerate(steps, 1) if step.pass_time)
    boundaries_ns = [boot.step_start_ns.get(first_timer_number + offset, 0) for offset in range(4)]
    first_minute, second_minute, coalesced = (_count_builtin_calls(boot, *span) for span in pairwise(boundaries_ns))
    coalesced_wake_count = sum(
        round(parse_duration(step.pass_time) / parse_duration(step.tick)) for step in steps if step.tick
    )
    periodic_calls = first_minute & second_minute
    if any(coalesced[call] * _MIN_WAKES_PER_COUNTED_CALL < coalesced_wake_count for call in periodic_calls):
        return max((boot.wake_count - coalesced_wake_count) // 2, 1)
    return 1


def _count_builtin_calls(boot: Boot, start_ns: int, end_ns: int) -> Counter[tuple[str, tuple[str, ...]]]:
    events = boot.get_events(BuiltinEntered)
    return Counter((event.builtin, event.stack) for event in events if start_ns <= event.monotonic_ns < end_ns)


def build_clock_setback_trial(
    contract: Contract, state: InitialState, profile: BootProfile | None, build_write: WriteFactory
) -> Trial:
    """Step the clock back during a boot, as a correction does, and between boots, as a wrong hardware clock does."""
    heartbeat = get_timer_steps(contract)[:1]
    transitions = (Step(clock="-1h"), Step(clock="-3d"), BOOT_STEP, replace(BOOT_STEP, clock="-10y"))
    steps = [*build_write(0), *heartbeat]
    for write_number, transition in enumerate(transitions, 1):
        steps += [transition, *build_write(write_number), *heartbeat]
    steps += [Step(clock="+10y3d2h"), *heartbeat]  # forward again, past the start
    return build_replayable_trial("the clock steps back", "clock_back", state, steps, profile)


def _format_timestamp(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds" if moment.microsecond else "seconds").replace("+00:00", "Z")
