"""Convert scenarios to trials. Each ends with a clean stop and a boot, which shows whether its writes were kept."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from verify.contract.model import BootProfile, Contract, Scenario, Step
from verify.contract.values import parse_clock, parse_duration
from verify.datamodel.trial import (
    BeginStep,
    InitialState,
    Kill,
    MoveClock,
    PassTime,
    ProgramVariant,
    SendRequest,
    Start,
    Stop,
    Trial,
    TrialAction,
)
from verify.datamodel.trial_kinds import TrialPurpose, get_trial_kind
from verify.trials.baseline import build_short_window, build_trial, format_trial_name


def build_scenario_trial(
    contract: Contract,
    scenario: Scenario,
    state: InitialState,
    profile: BootProfile | None = None,
    program: ProgramVariant = "observed",
) -> Trial:
    """Return the trial of `scenario`. With `profile` only losses are checked, since a profile may refuse writes."""
    window = None if has_fault_or_clock_change(scenario.step) else build_short_window(contract)
    actions = convert_steps_to_actions(scenario.step, program, window, run_every_window=bool(profile))
    name = f"scenario {scenario.name!r}"
    if state.snapshot_file:
        name += f" on {state.name}"
    return replace(
        build_trial(state, "", "losses_only" if profile else "ordinary", profile, *actions),
        name=format_trial_name(name, "", profile),
        scenario_name=scenario.name,
        replay_steps=() if window else scenario.step,
    )


def has_fault_or_clock_change(steps: Sequence[Step]) -> bool:
    return any(step.has_fault_or_clock_change for step in steps)


def build_replayable_trial(
    name: str,
    purpose: TrialPurpose,
    state: InitialState,
    steps: Sequence[Step],
    profile: BootProfile | None = None,
    trace_file_calls: bool = False,
    window: PassTime | None = None,
) -> Trial:
    """Return a generated trial that keeps its `steps`, so that a report can print it as a scenario."""
    return Trial(
        format_replayable_trial_name(name, state, profile),
        purpose,
        state,
        tuple(convert_steps_to_actions(steps, window=window, trace_file_calls=trace_file_calls)),
        profile,
        replay_steps=tuple(steps),
        checks_replies=get_trial_kind(purpose).checks_replies,
    )


def format_replayable_trial_name(name: str, state: InitialState, profile: BootProfile | None) -> str:
    return format_trial_name(name, f"on {state.snapshot_file}" if state.snapshot_file else "", profile)


def build_pass_time_action(step: Step) -> PassTime:
    seconds = parse_duration(step.pass_time)
    if tick_seconds := parse_duration(step.tick):
        return PassTime(seconds, exact_wake_count=0, coalesced_wake_count=round(seconds / tick_seconds))
    return PassTime(seconds)


def convert_steps_to_actions(
    steps: Sequence[Step],
    program: ProgramVariant = "observed",
    window: PassTime | None = None,
    run_every_window: bool = False,
    trace_file_calls: bool = False,
) -> Iterator[TrialAction]:
    """Yield the actions that run `steps`, and then one more boot.

    `window` passes before each stop. It is None for steps that control the clock themselves, and then a first step
    with `restart` is the first boot.
    """
    boot_count = 0
    is_traced = False

    def build_start(first_index: int) -> Start:
        name = f"restart {boot_count}" if boot_count else ""
        return Start(name, program, traces_file_calls=trace_file_calls or _needs_file_call_tracing(steps[first_index:]))

    if window or not steps[0].restart:
        first_start = build_start(0)
        yield first_start
        boot_count = 1
        is_traced = first_start.traces_file_calls
    for index, step in enumerate(steps):
        restart = None
        if step.restart:
            restart = build_start(index)
            yield replace(window, requires_saved_store=not run_every_window) if window else Stop()
            boot_count += 1
            is_traced = restart.traces_file_calls
        yield from _convert_step(step, index + 1, restart, is_traced)
    if window:
        yield window
    yield Start("next boot", program, traces_file_calls=trace_file_calls)


def _needs_file_call_tracing(steps: Sequence[Step]) -> bool:
    """Return whether the boot that runs `steps[0]` has a step that intercepts a file call."""
    boot_steps = [steps[0], *takewhile(lambda step: not step.restart, steps[1:])]
    return any(step.has_injected_fault or step.meanwhile for step in boot_steps)


def _convert_step(step: Step, step_number: int, restart: Start | None, is_traced: bool) -> Iterator[TrialAction]:
    clock_actions = [MoveClock(*parse_clock(step.clock))] if step.clock else []
    wait_actions = [build_pass_time_action(step)] if parse_duration(step.pass_time) else []
    yield from clock_actions
    if is_traced:
        yield BeginStep(step, step_number)
    if restart:
        yield restart
    if step.request:
        yield SendRequest(step, step_number)
    yield from wait_actions
    if not step.request:  # the runner repeats a request itself
        for _ in range(step.repeat - 1):
            yield from clock_actions
            yield from wait_actions
    if step.kill is True:
        yield Kill()
