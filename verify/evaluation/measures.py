"""Measure one condition under one seed by one measure.

A measurement names queries, scenarios and probes, but never a memory.
"""

import json
import os
import random
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from verify.base.files import compute_sha256
from verify.base.run_resources import RunResources
from verify.base.text import escape_surrogates, format_exit_status, format_list
from verify.checks.properties.scenarios import find_first_step_failure
from verify.contract.gold import GoldQuery
from verify.contract.model import Route, Scenario
from verify.contract.values import substitute_placeholders
from verify.datamodel.history import HttpExchange
from verify.datamodel.trial import PassTime, Trial
from verify.evaluation.embeddings import EmbeddingProxy
from verify.evaluation.harness import EvaluationHarness, EvaluationServices
from verify.evaluation.plan import RECALL_MEASURE, SCENARIOS_MEASURE, Scorer, ScorerProbe
from verify.evaluation.recall import measure_recall
from verify.evaluation.recall_run import DeletionSummary
from verify.runner.runner import run_trial
from verify.trials.scenarios import build_scenario_trial

_SCORER_INPUT_FORMAT = 1
_HASHED_IDENTIFIER_LENGTH = 8  # hexadecimal digits


class Measurement(Struct, frozen=True, kw_only=True):
    condition: str
    seed: int
    measure: str
    scores: dict[str, float]  # by item, from 0 to 1; an item that could not be scored is absent
    failures: dict[str, list[str]]  # the items, by kind of failure
    problems: tuple[str, ...]
    embedder_models: tuple[str, ...] = ()


class MeasurementContext(Struct, frozen=True):
    """The inputs that all measures of one condition and seed share."""

    condition: str
    seed: int
    harness: EvaluationHarness
    trial: Trial
    embedding_proxy: EmbeddingProxy

    def build_measurement(
        self,
        measure: str,
        scores: dict[str, float],
        failures: dict[str, list[str]],
        problems: Sequence[str],
        embedder_models: tuple[str, ...] = (),
    ) -> Measurement:
        return Measurement(
            condition=self.condition,
            seed=self.seed,
            measure=measure,
            scores=dict(sorted(scores.items())),
            failures={kind: sorted(items) for kind, items in sorted(failures.items()) if items},
            problems=tuple(map(escape_surrogates, problems)),
            embedder_models=embedder_models,
        )


def run_recall_measurement(context: MeasurementContext, queries: Sequence[GoldQuery]) -> Measurement:
    """Score `queries` in an order that depends only on the seed, and so is the same for every condition."""
    shuffled_queries = random.Random(context.seed).sample(queries, len(queries))
    run = measure_recall(context.harness, context.trial, context.embedding_proxy, shuffled_queries)
    failures = {"nonsense": run.false_positive_ids, "leaks": [], "deletions": _hash_deletions(run.deleted)}
    scores = {}
    for result in run.queries:
        failures["leaks"] += [f"{result.id}/{_hash_identifier(node_id)}" for node_id in result.leaked]
        if result.miss:
            failures.setdefault(result.miss, []).append(result.id)
        if result.relevant and not result.error:
            scores[result.id] = float(result.is_hit)
    return context.build_measurement(RECALL_MEASURE, scores, failures, run.problems, run.embedder_models)


def run_scenario_measurement(context: MeasurementContext, scenarios: Sequence[Scenario]) -> Measurement:
    harness = context.harness
    histories = []
    service_failures = []
    for scenario in scenarios:
        services = EvaluationServices(harness, context.trial.initial_state, context.embedding_proxy)
        trial = _build_steps_only_trial(context, scenario)
        histories.append(run_trial(harness.soul_build, trial, services.mock_services))
        service_failures += services.failures
    check_context = harness.build_check_context(histories)
    observations = harness.collect_observations(check_context, service_failures)
    scores = {
        history.trial.scenario_name or "": float(not find_first_step_failure(check_context, history))
        for history in histories
        if history.boots[0].is_ready
    }
    failures = {SCENARIOS_MEASURE: _list_zero_scores(scores), "deletions": _hash_deletions(observations.deletions)}
    if observations.service_failure:
        scores = {}
    return context.build_measurement(SCENARIOS_MEASURE, scores, failures, observations.problems)


def run_scorer_measurement(context: MeasurementContext, scorer: Scorer, working_directory: Path) -> Measurement:
    """Send the probes of `scorer`, and pass the replies to its command without naming the condition."""
    routes = [_build_probe_route(probe, context.seed) for probe in scorer.probe]
    measured_boot = context.harness.run_requests(context.trial, context.embedding_proxy, routes)
    exchanges = {
        probe.id: timed_exchange.exchange
        for probe, timed_exchange in zip(scorer.probe, measured_boot.timed_exchanges, strict=True)
    }
    problems = list(measured_boot.observations.problems)
    problems += [f"{probe_id}: {exchange.error}" for probe_id, exchange in exchanges.items() if exchange.error]
    scores: dict[str, float] = {}
    if not problems:
        transcript = _format_transcript(context.seed, exchanges)
        run_resources = context.harness.soul_build.sandbox.run_resources
        try:
            output = _run_scorer_command(scorer, working_directory, transcript, run_resources)
            scores = _parse_scores(output, list(exchanges))
        except _ScorerError as error:
            problems.append(f"the scoring command {error}")
    failures = {
        "deletions": _hash_deletions(measured_boot.observations.deletions),
        f"{scorer.name} at 0": _list_zero_scores(scores),
    }
    return context.build_measurement(scorer.name, scores, failures, problems, measured_boot.embedder_models)


class _ScorerError(Exception):
    """The message completes the sentence "the scoring command ..."."""


def _build_steps_only_trial(context: MeasurementContext, scenario: Scenario) -> Trial:
    """Return the trial of `scenario` without its window and final boot: only the steps' expectations are scored."""
    full_trial = build_scenario_trial(context.harness.soul_build.contract, scenario, context.trial.initial_state)
    actions = tuple(action for action in full_trial.actions[:-1] if not isinstance(action, PassTime))
    return msgspec.structs.replace(context.trial, actions=actions, scenario_name=scenario.name)


def _build_probe_route(probe: ScorerProbe, seed: int) -> Route:
    placeholders = {"seed": seed}
    request = substitute_placeholders(probe.request, placeholders)
    return Route(request, substitute_placeholders(probe.json, placeholders), probe.headers)


def _format_transcript(seed: int, exchanges: dict[str, HttpExchange]) -> str:
    replies = [
        {
            "id": probe_id,
            "request": exchange.route.request,
            "status": exchange.status,
            "body": exchange.body.decode(errors="replace"),
        }
        for probe_id, exchange in exchanges.items()
    ]
    return json.dumps({"format": _SCORER_INPUT_FORMAT, "seed": seed, "replies": replies})


def _run_scorer_command(scorer: Scorer, working_directory: Path, transcript: str, run_resources: RunResources) -> bytes:
    """Return the command's stdout. Its stderr is not captured, since it may quote memories and results are public."""
    try:
        process = subprocess.Popen(
            scorer.command, cwd=working_directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
    except OSError as error:
        raise _ScorerError(f"could not be started: {error.strerror}") from error

    def kill_process_group() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    with process, run_resources.register_cancel_callback(kill_process_group):
        try:
            output, _ = process.communicate(transcript.encode(), scorer.timeout)
        except subprocess.TimeoutExpired as error:
            kill_process_group()
            raise _ScorerError(f"timed out after {scorer.timeout:g} s") from error
    if process.returncode:
        raise _ScorerError(format_exit_status(process.returncode))
    return output


def _parse_scores(output: bytes, probe_ids: Sequence[str]) -> dict[str, float]:
    try:
        scores = msgspec.json.decode(output, type=dict[str, float | bool])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _ScorerError("did not print one JSON object of probe ids and numbers") from error
    if not scores or scores.keys() - set(probe_ids):
        raise _ScorerError(f"must score some of {format_list(probe_ids)}, and nothing else")
    if out_of_range_ids := [probe_id for probe_id, score in scores.items() if not 0 <= score <= 1]:
        raise _ScorerError(f"scored {format_list(out_of_range_ids)} outside 0 to 1")
    return {probe_id: float(score) for probe_id, score in scores.items()}


def _list_zero_scores(scores: dict[str, float]) -> list[str]:
    return [item for item, score in scores.items() if score == 0]


def _hash_deletions(deletions: DeletionSummary) -> list[str]:
    return sorted(set(map(_hash_identifier, deletions.loss_identifiers)))


def _hash_identifier(identifier: str) -> str:
    """Return a short hash, which matches across conditions. A node's id or label itself could disclose a memory."""
    return compute_sha256(identifier.encode(errors="backslashreplace"))[:_HASHED_IDENTIFIER_LENGTH]
