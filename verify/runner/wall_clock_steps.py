"""Decide whether a soul's wall clock may advance in large steps, which saves work without skipping a tick."""

from typing import NamedTuple

from verify.datamodel.events import NodeCreated
from verify.runner.tap import TapChannel
from verify.runner.virtual_clock import VirtualClock

_SIGNIFICANT_RATIO = 2  # a count that falls by a smaller factor is treated as unchanged
_NODE_COUNT_MARGIN = 2  # a difference of so few nodes may only reflect where the sample began


class _ActivitySample(NamedTuple):
    created_node_count: int
    wake_count: int


def try_wall_clock_steps(clock: VirtualClock, tap: TapChannel, step_seconds: float) -> float:
    """Advance `clock` by `step_seconds`, half without steps and half with them. Return the step left on, or 0.

    Steps stay on only if the soul wakes as often as before and creates far fewer nodes, which shows that the wall
    clock alone schedules its writes.
    """
    _, continuous = _sample_activity(clock, tap, 0, step_seconds / 2)
    is_step_set, stepped = _sample_activity(clock, tap, step_seconds, step_seconds / 2)
    saves_work = continuous.created_node_count > _SIGNIFICANT_RATIO * stepped.created_node_count + _NODE_COUNT_MARGIN
    keeps_ticks = _SIGNIFICANT_RATIO * stepped.wake_count > continuous.wake_count
    if not (saves_work and keeps_ticks):
        is_step_cleared = clock.set_wall_clock_step(0)
        if is_step_cleared:
            return 0
    return step_seconds if is_step_set else 0


def _sample_activity(
    clock: VirtualClock, tap: TapChannel, step_seconds: float, duration_seconds: float
) -> tuple[bool, _ActivitySample]:
    """Return whether the probe accepted `step_seconds`, and the soul's activity in the next `duration_seconds`."""
    first_event_index = len(tap.events)
    initial_wake_count = clock.wake_count
    is_step_set = clock.set_wall_clock_step(step_seconds)
    clock.advance_time(duration_seconds)
    created_node_count = sum(isinstance(event, NodeCreated) for event in tap.events[first_event_index:])
    return is_step_set, _ActivitySample(created_node_count, clock.wake_count - initial_wake_count)
