"""Build the steps that run while faults are injected: the contract's own requests, without their expectations."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from verify.checks.responses import is_acknowledged_write
from verify.contract.model import Contract, Route, Step
from verify.contract.values import PLACEHOLDER_PATTERN, is_write_request, parse_duration
from verify.datamodel.history import Interval
from verify.datamodel.trial import InitialState, SendRequest, Start, Trial
from verify.runner.runner import TrialRunner
from verify.runner.soul_build import SoulBuild
from verify.store.compare import compare_stores
from verify.store.snapshot import Store

BOOT_STEP = Step(restart=True)
SHUTDOWN_STEP = Step()
# Two heartbeats, then the work that follows an hour of heartbeats, then daily work.
_TIMER_STEPS = (
    Step(pass_time="61s"),
    Step(pass_time="61s"),
    Step(pass_time="2h", tick="1m"),
    Step(pass_time="25h", tick="1h"),
)
_MAX_REPEAT_COUNT = 2  # further repeats reach no new file call
_WORDS = "amber birch cedar dune ember fjord grove heath isle juniper kelp larch moss nettle oak pine".split()  # noqa: SIM905

# Returns the steps of a write whose text is unique to the given number, or no steps if the soul has no usable write.
type WriteFactory = Callable[[int], list[Step]]


class Workload(NamedTuple):
    name: str
    steps: list[Step]  # of one boot


def get_timer_steps(contract: Contract) -> tuple[Step, ...]:
    return _TIMER_STEPS if parse_duration(contract.boot.window) else ()


def strip_expectations(route: Route) -> Step:
    step = Step(route.request, route.json, route.headers)
    if not isinstance(route, Step):
        return step
    return replace(
        step,
        save=route.save,
        forget=route.forget,
        may_change=route.may_change,
        explore=route.explore,
        names=route.names,
        repeat=min(route.repeat, _MAX_REPEAT_COUNT),
    )


def is_write_step(step: Step) -> bool:
    return bool(step.request) and is_write_request(step.request)


def build_declared_workloads(contract: Contract) -> Iterator[Workload]:
    """Yield the routes with the timer steps, then each scenario that writes and injects no fault of its own."""
    yield Workload("the routes", [*map(strip_expectations, contract.route), *get_timer_steps(contract)])
    for scenario in contract.scenario:
        has_trigger = any(step.has_fault_or_clock_change or step.meanwhile for step in scenario.step)
        if any(map(is_write_step, scenario.step)) and not has_trigger:
            steps = [strip_expectations(step) for step in scenario.step if step.request]
            yield Workload(f"scenario {scenario.name!r}", steps)


def build_inferred_workloads(contract: Contract, inferred_writes: Sequence[list[Step]]) -> Iterator[Workload]:
    """Yield each write that exploration found and that no declared workload sends."""
    declared_routes = {get_route_pattern(step) for _, steps in build_declared_workloads(contract) for step in steps}
    undeclared_writes = [steps for steps in inferred_writes if get_route_pattern(steps[-1]) not in declared_routes]
    for number, steps in enumerate(undeclared_writes, 1):
        yield Workload(f"explored write {number}", [*_find_login_steps(contract), *map(strip_expectations, steps)])


def get_route_pattern(route: Route) -> str:
    return PLACEHOLDER_PATTERN.sub("{}", route.request.partition("?")[0])


def find_repeatable_write(soul: SoulBuild, state: InitialState, inferred_writes: Sequence[list[Step]]) -> WriteFactory:
    """Return a factory for the first write that adds a node each time and changes nothing else.

    The calibration boot is not checked, since a second write may correctly replace the first.
    """
    login_steps = _find_login_steps(soul.contract)
    candidates = _list_write_candidates(soul.contract, login_steps, inferred_writes)
    with TrialRunner(soul, Trial("calibration run", "losses_only", state)) as runner:
        runner.run_steps(Start(), *map(SendRequest, login_steps))
        for step in candidates:
            if all(_is_additive_write(soul.contract, runner, variant) for variant in (step, _vary_text(step, 1))):
                return partial(_build_write_steps, login_steps, step)
    return lambda _number: []


def _build_write_steps(login_steps: list[Step], write_step: Step, number: int) -> list[Step]:
    return [*login_steps, _vary_text(write_step, number + 1)]


def _list_write_candidates(
    contract: Contract, login_steps: list[Step], inferred_writes: Sequence[list[Step]]
) -> list[Step]:
    """Return one step for each write request that needs no placeholder beyond those of `login_steps`."""
    known_placeholders = {"n"}.union(*(step.save for step in login_steps))
    routes = (*contract.success_routes, *(steps[0] for steps in inferred_writes))
    step_by_request: dict[str, Step] = {}
    for step in map(strip_expectations, routes):
        if is_write_step(step) and step.placeholders <= known_placeholders and step not in login_steps:
            step_by_request.setdefault(step.request, replace(step, save={}, repeat=1, forget=(), may_change=()))
    return list(step_by_request.values())


def _is_additive_write(contract: Contract, runner: TrialRunner, step: Step) -> bool:
    """Send `step`, and return whether it was acknowledged, added a node and changed nothing else."""
    if not (runner.session and runner.session.is_serving):
        return False
    interval_before = runner.session.dump_store()
    remote_count_before = _count_remote_nodes(runner)
    runner.run_steps(SendRequest(step, 1))
    interval = runner.session.intervals[-1]
    before = get_memory_store(interval_before)
    after = get_memory_store(interval)
    if not (before and after and _ends_with_acknowledged_write(interval)):
        return False
    if compare_stores(before, after, contract.store.volatile) or interval.remote_changes:
        return False
    has_new_node = len(after.nodes) > len(before.nodes) or _count_remote_nodes(runner) > remote_count_before
    return has_new_node and interval_before.fixtures == interval.fixtures


def get_memory_store(interval: Interval) -> Store | None:
    return interval.memory_dump.store if interval.memory_dump else None


def _ends_with_acknowledged_write(interval: Interval) -> bool:
    return bool(interval.sent_requests) and is_acknowledged_write(interval.sent_requests[-1].exchange)


def _count_remote_nodes(runner: TrialRunner) -> int:
    engram = runner.mock_services.engram
    return len(engram.created_nodes) if engram else 0


def _find_login_steps(contract: Contract) -> list[Step]:
    """Return, for each placeholder in a header, the first step that saves it."""
    steps = [strip_expectations(route) for route in contract.success_routes]
    names = dict.fromkeys(name for step in steps for name in PLACEHOLDER_PATTERN.findall(str(step.headers)))
    login_steps = []
    for name in names:
        if login_step := next((step for step in steps if name in step.save), None):
            login_steps.append(login_step)
    return login_steps


def _vary_text(step: Step, number: int) -> Step:
    """Prefix the longest string in the body with words unique to `number`, so that no soul deduplicates the write."""
    body = step.json if isinstance(step.json, dict) else {}
    text_by_key = {key: value for key, value in body.items() if isinstance(value, str)}
    if not (number and text_by_key):
        return step
    longest_key = max(text_by_key, key=lambda key: len(text_by_key[key]))
    high_digit, low_digit = divmod(number, len(_WORDS))
    text = f"{_WORDS[low_digit]} {_WORDS[high_digit]} {text_by_key[longest_key]}"
    return replace(step, json=body | {longest_key: text})
