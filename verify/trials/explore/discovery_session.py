"""Run trials in which each request depends on the last reply. Their histories are checked like any other."""

import re
from collections.abc import Sequence
from operator import itemgetter
from typing import Self

from msgspec import Struct

from verify.checks.properties.replies import is_unknown_path_reply
from verify.checks.responses import ResponseClass, classify_response
from verify.contract.model import BootProfile, Contract, Step
from verify.datamodel.events import ComparisonTraced
from verify.datamodel.history import History, HttpExchange, Interval
from verify.datamodel.trial import InitialState, SendRequest, Start, Stop, Trial
from verify.runner.placeholders import select_linked_canary_ids
from verify.runner.runner import TrialRunner
from verify.runner.soul_build import SoulBuild
from verify.runtime.nodes import Node
from verify.store.compare import find_written_nodes
from verify.trials.baseline import build_window
from verify.trials.scenarios import build_replayable_trial, has_fault_or_clock_change
from verify.trials.workload import get_memory_store

# A request that may make the soul refuse later ones.
_LOCKOUT_REQUEST = re.compile(
    r"log.?out|sign.?out|revoke|(?<!un)lock|pause|freeze|disable|maintenance|read.?only|close|/end\b"
)


class RequestOutcome(Struct, frozen=True):
    exchange: HttpExchange
    is_unknown_path: bool = True  # the reply is the one that an unknown path gets
    comparisons: Sequence[ComparisonTraced] = ()
    written_nodes: Sequence[Node] = ()
    has_changed_memory: bool = False
    has_saved_store: bool = False

    @property
    def is_answered(self) -> bool:
        return self.has_changed_memory or not self.is_unknown_path

    @property
    def has_succeeded(self) -> bool:
        return classify_response(self.exchange) is ResponseClass.OK and self.is_answered


def build_setup_steps(contract: Contract) -> list[Step]:
    """Return the contract's steps that other requests may depend on, such as a login, without repeats."""
    return [
        Step(route.request, route.json, route.headers, save=route.save, explore=True)
        for route in contract.success_routes
        if isinstance(route, Step) and _is_setup_step(route)
    ]


def _is_setup_step(step: Step) -> bool:
    if step.forget or step.may_change or step.names or _LOCKOUT_REQUEST.search(step.request):
        return False
    return bool(step.save) or not step.request.startswith("GET ")


def build_exploration_trial(
    contract: Contract, name: str, state: InitialState, profile: BootProfile | None, steps: Sequence[Step]
) -> Trial:
    """Return a trial of `steps` that ends as a scenario does: with the window, a clean stop and a boot."""
    window = None if has_fault_or_clock_change(steps) else build_window(contract)
    return build_replayable_trial(name, "explored", state, steps, profile, window=window)


class DiscoverySession:
    """Sends requests to a running soul. After a lockout, or the deletion of a linked canary, it starts a new trial."""

    def __init__(
        self, soul: SoulBuild, state: InitialState, profile: BootProfile | None, reply_timeout_seconds: float
    ) -> None:
        self.soul = soul
        self.contract = soul.contract
        self.histories: list[History] = []
        self._state = state
        self._profile = profile
        self._reply_timeout_seconds = reply_timeout_seconds
        self._linked_canary_ids = set(select_linked_canary_ids(soul.contract, state))
        self._runner: TrialRunner | None = None
        self._sent_steps: list[Step] = []
        self._needs_new_trial = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if not error_type:
            self._finish_trial()
        elif self._runner:
            self._runner.__exit__()

    def send_steps(self, *steps: Step) -> RequestOutcome:
        """Send `steps`, and return the outcome of the last."""
        runner = self._runner
        if self._needs_new_trial or not runner:
            runner = self._start_trial()
            steps = (*build_setup_steps(self.contract), *steps)
        for step in steps:
            self._sent_steps.append(step)
            fingerprint_before = runner.home_directory.get_store_fingerprint()
            runner.run_steps(SendRequest(step, len(self._sent_steps)))
        outcome = self._read_outcome(runner, steps[-1], fingerprint_before)
        if outcome.has_succeeded and _LOCKOUT_REQUEST.search(steps[-1].request):
            self._needs_new_trial = True
        return outcome

    def _read_outcome(self, runner: TrialRunner, step: Step, fingerprint_before: object) -> RequestOutcome:
        session = runner.session
        if not (session and _ends_with_step(session.intervals, step)):
            return RequestOutcome(HttpExchange(step))
        previous_interval, interval = session.intervals[-2:]
        before = get_memory_store(previous_interval)
        after = get_memory_store(interval)
        exchange = interval.sent_requests[-1].exchange
        has_changed_memory = before is not after or bool(interval.remote_changes)  # an unchanged dump is one object
        if has_changed_memory and after and not self._linked_canary_ids.issubset(map(itemgetter("id"), after.nodes)):
            self._needs_new_trial = True
        return RequestOutcome(
            exchange,
            is_unknown_path_reply(exchange, session.unknown_path_probes),
            comparisons=_list_comparisons(interval),
            written_nodes=find_written_nodes(before, after) if before and after else [],
            has_changed_memory=has_changed_memory,
            has_saved_store=fingerprint_before != runner.home_directory.get_store_fingerprint(),
        )

    def _start_trial(self) -> TrialRunner:
        self._finish_trial()
        self._runner = TrialRunner(self.soul, self._build_trial()).run_steps(Start(traces_comparisons=True))
        if session := self._runner.session:
            session.set_base_timeout(min(session.base_timeout_seconds, self._reply_timeout_seconds))
        return self._runner

    def _finish_trial(self) -> None:
        if self._runner:
            with self._runner as runner:
                trial = self._build_trial()
                window_and_next_boot = trial.actions[-2:]
                runner.run_steps(*window_and_next_boot, Stop())
                self.histories.append(History(trial, runner.get_history().boots))
        self._runner = None
        self._sent_steps = []
        self._needs_new_trial = False

    def _build_trial(self) -> Trial:
        name = f"route discovery, part {len(self.histories) + 1}"
        return build_exploration_trial(self.contract, name, self._state, self._profile, self._sent_steps or [Step()])


def _ends_with_step(intervals: Sequence[Interval], step: Step) -> bool:
    """Return whether `step` was the last request sent, with an earlier interval to compare against."""
    if len(intervals) < 2 or not intervals[-1].sent_requests:
        return False
    return intervals[-1].sent_requests[-1].declared_route is step


def _list_comparisons(interval: Interval) -> list[ComparisonTraced]:
    return [event for event in interval.events if isinstance(event, ComparisonTraced)]
