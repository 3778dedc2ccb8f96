"""Build the `--deep` trials that inject a fault: a failing file call, a kill, a second instance or a service outage.

A trace run records where each fault can be injected. Each fault then gets its own trial, which replays the steps that
lead to it and ends with a fault-free boot. No reply is checked in these trials.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import asdict, replace

from verify.checks.properties.fsync_ordering import NON_STORE_SUFFIXES
from verify.checks.responses import is_acknowledged_write
from verify.contract.model import BootProfile, Contract, ErrnoName, FileCallFailure, Outage, OutageKind, Step
from verify.contract.values import Address
from verify.datamodel.case import SoulUnderTest
from verify.datamodel.history import Boot, History
from verify.datamodel.trial import InitialState, Trial
from verify.datamodel.trial_kinds import TrialPurpose, get_trial_kind
from verify.trials.injection_points import InjectionPoint, find_injection_points, get_step_phase
from verify.trials.scenarios import build_replayable_trial, format_replayable_trial_name
from verify.trials.workload import BOOT_STEP, SHUTDOWN_STEP, Workload, WriteFactory, get_route_pattern, is_write_step

_ERRNOS_BY_CALL: dict[str, tuple[ErrnoName, ...]] = {
    "open": ("EACCES", "EMFILE", "EIO"),
    "open to write": ("EACCES", "EMFILE", "ENOSPC"),
    "write": ("ENOSPC", "EIO"),
    "rename": ("EIO", "EACCES"),
    "unlink": ("EACCES", "EIO"),
}
_DEFAULT_ERRNOS: tuple[ErrnoName, ...] = ("EIO",)
_OUTAGE_KINDS: tuple[OutageKind, ...] = ("down", "error", "hang", "empty", "half")
_SERVING_PHASES = ("request", "timer")
_BOOT_STEP_NUMBER = 1  # in a trace run


def build_trace_trial(workload: Workload, state: InitialState, profile: BootProfile | None) -> Trial:
    steps = [BOOT_STEP, *workload.steps, SHUTDOWN_STEP]
    name = f"trace run of {workload.name}"
    trial = build_replayable_trial(name, "trace_run", state, steps, profile, trace_file_calls=True)
    return replace(trial, injection_point=workload.name, checks_replies=False)


def build_disk_fault_trials(
    subject: SoulUnderTest, trace_runs: Sequence[History], build_write: WriteFactory
) -> Iterator[Trial]:
    """Yield the trials with a failing file call, a kill or a second instance."""
    points = list(find_injection_points(subject, trace_runs))
    for point in points:
        yield from _build_failing_call_trials(point, build_write)
        if point.is_new_disk_state and point.is_new_call_site:
            yield _build_point_trial(point, "kill", "kill", build_write, replace(point.step, kill=point.selector))
    if save := min(filter(_is_store_write, points), key=lambda point: not point.step.restart, default=None):
        step = replace(save.step, second_instance=save.selector)
        yield _build_point_trial(save, "second instance", "second_instance", build_write, step)
    yield from _build_kill_after_reply_trials(trace_runs)


def build_transient_fault_trials(history: History) -> Iterator[Trial]:
    """Yield the trial with a single failure, unless the persistent failure hit only one call and so was the same."""
    trial = history.trial
    if not trial.needs_transient_variant:
        return
    if sum(call.has_injected_failure for call in history.boots[0].file_calls) <= 1:
        return
    errno = next(step.fail.error for step in trial.replay_steps if step.fail)
    steps = [
        replace(step, fail=replace(step.fail, lasting=False)) if step.fail else step for step in trial.replay_steps
    ]
    yield _build_fault_trial(trial, f"{errno} once", trial.injection_point, trial.purpose, steps)


def build_outage_trials(
    contract: Contract, trace_runs: Sequence[History], build_write: WriteFactory
) -> Iterator[Trial]:
    """Yield trials in which a mock service that the soul calls fails, from the start of a boot or after the boot."""
    seen_callers: set[tuple[str | None, str, str]] = set()
    for trace_run in trace_runs:
        trial = trace_run.trial
        profile_name = trial.profile.name if trial.profile else None
        for service, address in contract.services.addresses.items():
            new_step_numbers = []
            for step_number in _find_connecting_steps(trace_run.boots[0], address):
                step = trial.replay_steps[step_number - 1]
                caller = (profile_name, service, get_route_pattern(step) or get_step_phase(step))
                if caller not in seen_callers:
                    seen_callers.add(caller)
                    new_step_numbers.append(step_number)
            yield from _build_service_outage_trials(trace_run, service, new_step_numbers, build_write)


def _find_connecting_steps(boot: Boot, address: Address) -> list[int]:
    """Return the number of each step in which `boot` connected to `address`, in order."""
    step_numbers = set()
    for attempt in boot.connection_attempts:
        if attempt.address == address:
            started = (number for number, start_ns in boot.step_start_ns.items() if start_ns <= attempt.monotonic_ns)
            step_numbers.add(max(started))
    return sorted(step_numbers)


def _build_service_outage_trials(
    trace_run: History, service: str, step_numbers: list[int], build_write: WriteFactory
) -> Iterator[Trial]:
    last_number = max(step_numbers, default=0)
    connects_after_boot = last_number > _BOOT_STEP_NUMBER
    workload_steps = []
    if connects_after_boot:
        prerequisites = _select_prerequisite_steps(trace_run, last_number, step_numbers)
        candidates = [*prerequisites, trace_run.trial.replay_steps[last_number - 1]]
        workload_steps = [step for step in candidates if get_step_phase(step) in _SERVING_PHASES]
    workload_steps += build_write(0)
    for kind in _OUTAGE_KINDS:
        outage = Outage(service, kind)
        fault = f"outage ({kind})"
        if _BOOT_STEP_NUMBER in step_numbers:
            # The second boot loads what was written during the outage.
            steps = [replace(BOOT_STEP, outage=outage), *workload_steps, replace(BOOT_STEP, outage=outage)]
            yield _build_trial_from_trace(trace_run, fault, f"{service} in a boot", "outage", steps)
        if connects_after_boot:
            steps = [Step(outage=outage), *workload_steps]
            yield _build_trial_from_trace(trace_run, fault, f"{service} after a boot", "outage", steps)


def _is_store_write(point: InjectionPoint) -> bool:
    return point.file_call.call == "write" and not point.file_call.path.endswith(NON_STORE_SUFFIXES)


def _build_failing_call_trials(point: InjectionPoint, build_write: WriteFactory) -> Iterator[Trial]:
    call = point.file_call
    errnos = _ERRNOS_BY_CALL.get(f"{call.call} to write" if call.is_write_mode else call.call, _DEFAULT_ERRNOS)
    if not point.is_new_call:
        errnos = errnos[:1]
    for errno in errnos:
        step = replace(point.step, fail=FileCallFailure(**asdict(point.selector), error=errno, lasting=True))
        trial = _build_point_trial(point, f"{errno} persistently", "disk", build_write, step)
        yield replace(trial, needs_transient_variant=point.is_new_call_site)


def _build_kill_after_reply_trials(trace_runs: Sequence[History]) -> Iterator[Trial]:
    """Yield a kill right after the first acknowledged write of each route."""
    first_write_by_route: dict[str, tuple[History, int]] = {}
    for trace_run in trace_runs:
        for request in trace_run.boots[0].sent_requests:
            if is_acknowledged_write(request.exchange):
                route = get_route_pattern(request.declared_route)
                first_write_by_route.setdefault(route, (trace_run, request.step_number))
    for trace_run, step_number in first_write_by_route.values():
        kill_step = replace(trace_run.trial.replay_steps[step_number - 1], kill=True)
        steps = [*_select_prerequisite_steps(trace_run, step_number), kill_step]
        yield _build_trial_from_trace(trace_run, "kill", f"the reply to step {step_number}", "kill", steps)


def _build_point_trial(
    point: InjectionPoint, fault: str, purpose: TrialPurpose, build_write: WriteFactory, faulted_step: Step
) -> Trial:
    """Return the trial that runs `faulted_step` in place of `point.step`. `fault` starts its name."""
    trace_run = point.trace_run
    step_number = point.file_call.step_number
    phase = get_step_phase(point.step)
    steps = [*_select_prerequisite_steps(trace_run, step_number), faulted_step]
    if not get_trial_kind(purpose).kills_soul and phase != "shutdown":
        steps += _build_saving_steps(point, purpose, build_write)
    if any(boot.other_file_digests for boot in trace_run.boots) and build_write(1):
        steps += [BOOT_STEP, *build_write(1)]  # a torn journal may corrupt what is appended to it
    selector = point.selector
    step_name = f"step {step_number}" if phase in _SERVING_PHASES else f"the {phase}"
    location = f"{selector.call} {selector.nth} of {selector.file} in {step_name}"
    return _build_trial_from_trace(trace_run, fault, location, purpose, steps)


def _build_saving_steps(point: InjectionPoint, purpose: TrialPurpose, build_write: WriteFactory) -> list[Step]:
    """Return steps that cause a later save, since a fault's damage to memory may reach the disk only then."""
    write_steps = build_write(0)
    later_steps = point.trace_run.trial.replay_steps[point.file_call.step_number :]
    request_steps = write_steps or [step for step in later_steps if step.request]
    is_read_at_boot = not point.file_call.is_mutating and get_step_phase(point.step) == "boot"
    if is_read_at_boot or not write_steps or get_trial_kind(purpose).starts_second_instance:
        return request_steps + _select_timer_steps_until_save(point)
    return request_steps


def _select_timer_steps_until_save(point: InjectionPoint) -> list[Step]:
    """Return the timer steps after `point`, up to the first that changed a file. Return none if none did."""
    steps = point.trace_run.trial.replay_steps
    step_number = point.file_call.step_number
    for call in point.trace_run.boots[0].file_calls:
        is_later_save = call.is_mutating and call.step_number > step_number
        if is_later_save and get_step_phase(steps[call.step_number - 1]) == "timer":
            return [step for step in steps[step_number : call.step_number] if step.pass_time]
    return []


def _select_prerequisite_steps(trace_run: History, step_number: int, extra_numbers: Sequence[int] = ()) -> list[Step]:
    """Return the earlier steps that step `step_number` may depend on, and those in `extra_numbers` after the boot."""
    steps = trace_run.trial.replay_steps
    is_timer = get_step_phase(steps[step_number - 1]) == "timer"
    prerequisites = []
    for number, step in enumerate(steps[: step_number - 1], 1):
        is_extra = number in extra_numbers and number > _BOOT_STEP_NUMBER
        if is_write_step(step) or step.save or (step.pass_time and is_timer) or is_extra:
            prerequisites.append(step)
    return prerequisites


def _build_trial_from_trace(
    trace_run: History, fault: str, location: str, purpose: TrialPurpose, steps: Sequence[Step]
) -> Trial:
    trial = trace_run.trial
    description = f"{location} of {trial.injection_point}"
    injection_point = format_replayable_trial_name(description, trial.initial_state, trial.profile)
    return _build_fault_trial(trial, fault, injection_point, purpose, steps)


def _build_fault_trial(
    template: Trial, fault: str, injection_point: str, purpose: TrialPurpose, steps: Sequence[Step]
) -> Trial:
    """Return a trial of `steps` with the initial state and the profile of `template`."""
    trial = build_replayable_trial("", purpose, template.initial_state, steps, template.profile)
    return replace(trial, name=f"{fault} at {injection_point}", injection_point=injection_point, checks_replies=False)
