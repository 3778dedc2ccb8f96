"""Run a gold set through a soul's recall route, and score it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from urllib.parse import quote

import msgspec

from verify.base.errors import InputError
from verify.base.files import compute_sha256
from verify.base.run_resources import RunResources
from verify.base.text import format_list
from verify.base.version import __version__
from verify.checks.properties.replies import has_echoed_path, is_unknown_path_reply
from verify.checks.responses import is_error_reply
from verify.contract.gold import GoldQuery, compute_gold_digest, load_gold_set, require_known_ids
from verify.contract.model import Contract, RecallTable, Route
from verify.contract.values import substitute_placeholders
from verify.datamodel.coverage import Coverage
from verify.datamodel.events import NodeForgotten
from verify.datamodel.history import HttpExchange
from verify.datamodel.trial import InitialState, Trial
from verify.evaluation.embeddings import EmbeddingProxy
from verify.evaluation.harness import (
    EvaluationHarness,
    MeasuredBoot,
    ServiceFailure,
    TimedExchange,
    build_measurement_env,
)
from verify.evaluation.ranking import RankingParseError, extract_ranked_ids, iter_reply_node_ids
from verify.evaluation.recall_run import QueryResult, RecallRun, compute_recall_metrics, score_query
from verify.gate.options import GateOptions
from verify.trials.initial_states import load_snapshot_states


def run_recall(
    contract: Contract, options: GateOptions, record: bool = False, progress: Callable[[str], None] = lambda step: None
) -> RecallRun:
    """Build the soul and score its gold set.

    Raise InputError before anything runs, or PreflightError if the soul cannot be built or sandboxed.
    """
    initial_state = load_measurement_state(contract, options)
    queries = load_measurement_queries(contract, initial_state)
    build_measurement_env(contract)  # rejects an unknown profile before the build
    with EmbeddingProxy(contract, record) as embedding_proxy, RunResources() as run_resources:
        progress("building")
        harness = EvaluationHarness.from_contract(contract, run_resources, options, "fast")
        progress("querying")
        return measure_recall(harness, harness.build_trial("recall", {}, initial_state), embedding_proxy, queries)


def load_measurement_state(contract: Contract, options: GateOptions) -> InitialState:
    initial_states = load_snapshot_states(contract, options.snapshots)
    if len(initial_states) != 1:
        raise InputError(
            f"{contract.file}: a measurement needs a store, and only one; set [store] snapshot, or give --snapshot"
        )
    return initial_states[0]


def compute_store_digest(initial_state: InitialState) -> str:
    return compute_sha256(bytes(initial_state.data or b"").replace(b"\r\n", b"\n"))


def load_measurement_queries(contract: Contract, initial_state: InitialState) -> tuple[GoldQuery, ...]:
    recall = contract.recall
    if not recall or not recall.gold:
        raise InputError(f"{contract.file}: there is nothing to measure without `request` and `gold` in [recall]")
    if "{query}" not in f"{recall.request} {recall.json}":
        raise InputError(f"{contract.file}: in recall: neither `request` nor `json` has a {{query}} to fill")
    queries = load_gold_set(contract)
    if recall.unknown_ids == "refuse":
        require_known_ids(queries, {node["id"] for node in initial_state.store.nodes}, contract.root / recall.gold)
    return queries


def measure_recall(
    harness: EvaluationHarness, trial: Trial, embedding_proxy: EmbeddingProxy, queries: Sequence[GoldQuery]
) -> RecallRun:
    recall = harness.soul_build.contract.recall
    assert recall
    start_time = datetime.now(UTC)
    routes = [_build_query_route(recall, query) for query in queries]
    measured_boot = harness.run_requests(trial, embedding_proxy, routes)
    observations = measured_boot.observations
    results = _ReplyScorer(recall, queries, measured_boot).score_replies()
    metrics = compute_recall_metrics(results, recall.k)
    notes = observations.notes
    if not metrics.errors and not any(result.returned for result in results):
        notes += ("Every reply was empty, so the nonsense guard shows nothing.",)
    parsed_count = len(results) - metrics.errors
    coverage = Coverage(recall.request, "every gold query", len(results), parsed_count, bool(metrics.errors), "HTTP")
    return RecallRun(
        tool_version=__version__,
        started=start_time.isoformat(timespec="seconds"),
        inputs=msgspec.structs.replace(harness.inputs, snapshot_sha256=compute_sha256(trial.initial_state.data or b"")),
        executable_sha256=harness.executable_sha256,
        gold_sha256=compute_gold_digest(queries),
        store_sha256=compute_store_digest(trial.initial_state),
        embedder_models=measured_boot.embedder_models,
        recording_sha256=embedding_proxy.recording_digest,
        relayed=embedding_proxy.is_recording,
        k=recall.k,
        metrics=metrics,
        deleted=observations.deletions,
        problems=(*observations.problems, *_describe_query_errors(results, observations.service_failure)),
        notes=notes,
        coverage=(coverage, *measured_boot.boot.coverage.values(), measured_boot.boot.network_coverage),
        queries=results,
    )


def _build_query_route(recall: RecallTable, query: GoldQuery) -> Route:
    request = substitute_placeholders(recall.request, {"query": quote(query.query, safe=":@,"), "k": recall.k})
    return Route(request, substitute_placeholders(recall.json, {"query": query.query, "k": recall.k}), recall.headers)


def _describe_query_errors(results: Sequence[QueryResult], service_failure: ServiceFailure | None) -> list[str]:
    """Return one message for each distinct error, except `service_failure`, which the boot's problems include."""
    query_ids_by_error: dict[str, list[str]] = defaultdict(list)
    for result in results:
        if result.error and not (service_failure and result.error == service_failure.reason):
            query_ids_by_error[result.error].append(result.id)
    return [f"{format_list(query_ids)}: {error}" for error, query_ids in query_ids_by_error.items()]


class _ReplyScorer:
    """Scores the replies of one boot, which has one exchange for each query."""

    def __init__(self, recall: RecallTable, queries: Sequence[GoldQuery], measured_boot: MeasuredBoot) -> None:
        boot = measured_boot.boot
        self._recall = recall
        self._queries = queries
        self._timed_exchanges = measured_boot.timed_exchanges
        self._observations = measured_boot.observations
        self._snapshot_ids = set(measured_boot.initial_state.node_ids)
        self._known_ids = self._snapshot_ids | {node["id"] for node in boot.created_nodes}
        if boot.dumps:
            self._known_ids.update(node["id"] for node in boot.dumps[-1].nodes)
        # A node created in this run has a random id, which would make equal runs differ, so it gets an alias.
        self._aliased_ids = self._known_ids - self._snapshot_ids
        for query in queries:
            self._aliased_ids.difference_update(query.relevant, query.forbidden)
        self._aliases: dict[str, str] = {}
        self._first_deletion_ns = {event.id: event.monotonic_ns for event in reversed(boot.get_events(NodeForgotten))}
        self._unknown_path_probes = boot.unknown_path_probes
        # If an unknown path also gets `[]`, only a different reply to another query shows that the route exists.
        self._route_exists = any(
            not self._matches_unknown_path(timed.exchange) and not timed.exchange.error
            for timed in self._timed_exchanges
        )

    def score_replies(self) -> tuple[QueryResult, ...]:
        return tuple(map(self._score_reply, self._queries, self._timed_exchanges, strict=True))

    def _score_reply(self, query: GoldQuery, timed_exchange: TimedExchange) -> QueryResult:
        exchange = timed_exchange.exchange
        ranked_ids: list[str] = []
        try:
            self._require_scorable_reply(timed_exchange)
            ranked_ids = extract_ranked_ids(exchange, self._recall)
            if ranked_ids and self._known_ids.isdisjoint(ranked_ids):
                raise RankingParseError("the reply names no node of the store; check [recall] results and id")
        except RankingParseError as error:
            result = QueryResult(id=query.id, relevant=query.relevant, returned=None, error=str(error), miss="error")
        else:
            deleted_ids = self._list_deleted_ids(query.relevant, timed_exchange.ended_ns)
            rank, miss = score_query(query, ranked_ids, self._recall.k, self._snapshot_ids, deleted_ids)
            stable_ids = tuple(map(self._get_stable_id, ranked_ids))
            result = QueryResult(id=query.id, relevant=query.relevant, returned=stable_ids, rank=rank, miss=miss)
        return msgspec.structs.replace(
            result, leaked=_find_leaked_ids(query, exchange, ranked_ids), seconds=round(exchange.duration_seconds, 6)
        )

    def _require_scorable_reply(self, timed_exchange: TimedExchange) -> None:
        """Raise RankingParseError if a service failed before the reply, or if the recall route does not exist."""
        service_failure = self._observations.service_failure
        if service_failure and service_failure.at_ns <= timed_exchange.ended_ns:
            raise RankingParseError(service_failure.reason)
        exchange = timed_exchange.exchange
        if exchange.error or not self._matches_unknown_path(exchange):
            return
        if not self._route_exists or (is_error_reply(exchange) and has_echoed_path(exchange)):
            raise RankingParseError("the route is missing: it gets the same response as an unknown path")

    def _matches_unknown_path(self, exchange: HttpExchange) -> bool:
        return is_unknown_path_reply(exchange, self._unknown_path_probes)

    def _list_deleted_ids(self, node_ids: Sequence[str], until_ns: int) -> list[str]:
        """Return the `node_ids` deleted by `until_ns`. A deletion with no event counts as earlier than any reply."""
        return [
            node_id
            for node_id in node_ids
            if node_id in self._observations.deleted_ids and self._first_deletion_ns.get(node_id, 0) <= until_ns
        ]

    def _get_stable_id(self, node_id: str) -> str:
        if node_id not in self._aliased_ids:
            return node_id
        return self._aliases.setdefault(node_id, f"made-in-run-{len(self._aliases) + 1}")


def _find_leaked_ids(query: GoldQuery, exchange: HttpExchange, ranked_ids: Sequence[str]) -> tuple[str, ...]:
    """Return the forbidden ids that occur anywhere in the reply, even if it is an error."""
    if not query.forbidden:
        return ()
    reply_ids = {*ranked_ids, *iter_reply_node_ids(exchange.json)}
    return tuple(node_id for node_id in query.forbidden if node_id in reply_ids)
