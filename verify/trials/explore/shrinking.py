"""Shrink the requests of an exploration trial to the fewest that still reproduce a finding."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from verify.base.run_resources import get_boot_concurrency
from verify.base.text import format_count
from verify.checks.checker import collect_findings
from verify.checks.context import CheckContext
from verify.contract.model import Step
from verify.contract.values import PLACEHOLDER_PATTERN
from verify.datamodel.case import Case
from verify.datamodel.history import History
from verify.datamodel.result import Finding
from verify.runner.runner import run_trial
from verify.runner.soul_build import SoulBuild
from verify.trials.explore.discovery_session import build_exploration_trial

# Each attempt costs a trial, and shrinking only improves the report.
_MAX_ATTEMPT_COUNT = 80
_MAX_FINDING_COUNT = 12


def run_minimal_replays(soul: SoulBuild, case: Case, findings: Iterable[Finding]) -> list[History]:
    """Return a shrunk history for each blocking finding that only exploration showed."""
    history_by_boot = {boot.name: history for history in case.histories for boot in history.boots}
    selected = [finding for finding in findings if _is_shrinkable(finding, history_by_boot)]
    with soul.sandbox.run_resources.open_thread_pool(get_boot_concurrency()) as executor:
        return list(executor.map(partial(_shrink_finding, soul, case, history_by_boot), selected[:_MAX_FINDING_COUNT]))


def _is_shrinkable(finding: Finding, history_by_boot: dict[str, History]) -> bool:
    if finding.outcome != "block" or finding.accepted or not finding.boots:
        return False
    histories = map(history_by_boot.get, finding.boots)
    return all(history and history.trial.kind.has_generated_requests for history in histories)


def _shrink_finding(soul: SoulBuild, case: Case, history_by_boot: dict[str, History], finding: Finding) -> History:
    histories = {id(history): history for history in map(history_by_boot.__getitem__, finding.boots)}.values()
    trial = min((history.trial for history in histories), key=lambda trial: len(trial.replay_steps))
    expected_routes = _find_routes(finding, _build_context(case, list(histories)))

    def run_steps(steps: Sequence[Step]) -> History:
        replay = build_exploration_trial(soul.contract, "", trial.initial_state, trial.profile, steps)
        name = f"{trial.name}, shrunk to {format_count(len(steps), 'request')} for {finding.code}"
        return run_trial(soul, replace(replay, name=name))

    def is_reproduced(steps: Sequence[Step]) -> bool:
        context = _build_context(case, [run_steps(steps)])
        for candidate in collect_findings(context).get("deep", ()):
            has_same_cause = (candidate.code, candidate.functions) == (finding.code, finding.functions)
            if has_same_cause and (not expected_routes or expected_routes & _find_routes(candidate, context)):
                return True
        return False

    return run_steps(shrink_steps(trial.replay_steps, is_reproduced))


def _build_context(case: Case, histories: list[History]) -> CheckContext:
    """Return a context in which only `histories` can produce findings."""
    return CheckContext(
        replace(case, histories=histories, seed_results=[], search_coverage=[], snapshots=[], previous=None)
    )


def _find_routes(finding: Finding, context: CheckContext) -> set[str]:
    """Return the routes whose requests caused the losses of `finding`. Without losses, return what it names."""
    if not finding.nodes:
        return set(finding.names)
    loss_keys = {(loss.id, loss.kind) for loss in finding.nodes}
    routes = set()
    for evaluated_boot in context.boots:
        for evaluation in evaluated_boot.evaluations:
            loss = evaluation.loss
            request = loss.acknowledged_request or loss.active_request
            if request and not evaluation.is_allowed and (loss.id, loss.kind) in loss_keys:
                routes.add(context.redactor.redact_route(request.request))
    return routes


def shrink_steps(steps: Sequence[Step], is_reproduced: Callable[[Sequence[Step]], bool]) -> list[Step]:
    """Remove halves of `steps`, then quarters and so on, last chunk first, whenever `is_reproduced` stays true."""
    remaining = list(steps)
    chunk_size = len(steps)
    attempt_count = 0
    while chunk_size > 1 or (chunk_size == 1 and attempt_count == 0):
        chunk_size = (min(chunk_size, len(remaining)) + 1) // 2
        end = len(remaining)
        while end > 0 and attempt_count < _MAX_ATTEMPT_COUNT:
            start = max(end - chunk_size, 0)
            candidate = _remove_with_dependents(remaining, start, end)
            attempt_count += 1
            if candidate and is_reproduced(candidate):
                remaining = candidate
            end = start
    return remaining


def _remove_with_dependents(steps: Sequence[Step], start: int, end: int) -> list[Step]:
    """Return `steps` without `steps[start:end]`, and without each later step that uses a value that they saved."""
    remaining = list(steps[:start])
    undefined_names = {name for step in steps[start:end] for name in step.save}
    undefined_names -= {name for step in remaining for name in step.save}
    for step in steps[end:]:
        if undefined_names.isdisjoint(PLACEHOLDER_PATTERN.findall(msgspec.json.encode(step).decode())):
            remaining.append(step)
        else:
            undefined_names |= step.save.keys()
    return remaining
