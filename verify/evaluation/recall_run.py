"""The result of a recall run, and its scoring. The structs are also the JSON report, field for field."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import Literal
from urllib.parse import quote

from msgspec import Struct

from verify.contract.gold import GoldQuery
from verify.datamodel.coverage import Coverage
from verify.datamodel.result import Inputs, Loss
from verify.evaluation.sealed_files import load_sealed_document, render_sealed_document

MissReason = Literal["never-in-store", "deleted", "ranked-too-low", "empty-reply", "error"]
_DOCUMENT_KIND = "recall run"
_P95_QUANTILE_COUNT = 20  # the last of the cut points between 20 quantiles is the 95th percentile


class QueryResult(Struct, frozen=True, kw_only=True):
    id: str
    relevant: tuple[str, ...]
    returned: tuple[str, ...] | None  # best first; None after an error
    error: str | None = None
    rank: int | None = None  # of the first relevant node, from 1
    miss: MissReason | None = None
    leaked: tuple[str, ...] = ()
    seconds: float = 0

    @property
    def is_hit(self) -> bool:
        return bool(self.relevant) and self.miss is None

    @property
    def is_false_positive(self) -> bool:
        """Whether this is a nonsense query that returned a node."""
        return not self.relevant and bool(self.returned)


class RecallMetrics(Struct, frozen=True, kw_only=True):
    answerable: int
    hits: int
    hit_at_k: float
    mrr: float
    recall_at_k: float
    precision_at_k: float
    nonsense: int
    nonsense_empty: int
    leaks: int
    errors: int
    misses: dict[MissReason, int]
    median_seconds: float | None
    p95_seconds: float | None


class DeletionSummary(Struct, frozen=True):
    """The losses that the witnesses observed."""

    by_rule: int = 0  # the number that a rule allows
    from_snapshot: tuple[Loss, ...] = ()  # losses of snapshot nodes and of edges that no rule allows
    made_in_run: tuple[Loss, ...] = ()  # the same for created nodes, whose ids differ from run to run

    @property
    def loss_identifiers(self) -> list[str]:
        """An identifier for each loss, which is the same in every run that has that loss."""
        identifiers = [
            loss.id if loss.kind == "deleted" else f"{loss.id} ({loss.detail})" for loss in self.from_snapshot
        ]
        label_counts = Counter(loss.label or "unlabelled" for loss in self.made_in_run)
        for label, count in label_counts.items():
            identifiers += [f"new {label} #{number}" for number in range(1, count + 1)]
        return identifiers


class RecallRun(Struct, frozen=True, kw_only=True):
    tool_version: str
    started: str
    inputs: Inputs
    executable_sha256: str
    gold_sha256: str
    store_sha256: str
    embedder_models: tuple[str, ...]  # those that the soul requested
    recording_sha256: str | None
    relayed: bool  # the latency includes the embedding server's
    k: int
    metrics: RecallMetrics
    deleted: DeletionSummary
    problems: tuple[str, ...]  # why the run is incomplete
    notes: tuple[str, ...]
    coverage: tuple[Coverage, ...]
    queries: tuple[QueryResult, ...]

    @property
    def is_complete(self) -> bool:
        return not self.problems

    @property
    def false_positive_ids(self) -> list[str]:
        return [result.id for result in self.queries if result.is_false_positive]

    @property
    def leak_identifiers(self) -> list[str]:
        return [f"{result.id}: {node_id}" for result in self.queries for node_id in result.leaked]


def score_query(
    query: GoldQuery, ranked_ids: Sequence[str], k: int, snapshot_ids: Collection[str], deleted_ids: Collection[str]
) -> tuple[int | None, MissReason | None]:
    """Return the rank of the first relevant node, and the reason if the query is a miss."""
    if not query.relevant:
        return None, None
    for rank, node_id in enumerate(ranked_ids, 1):
        if node_id in query.relevant:
            return rank, None if rank <= k else "ranked-too-low"
    if not any(node_id in snapshot_ids for node_id in query.relevant):
        return None, "never-in-store"
    if any(node_id in deleted_ids for node_id in query.relevant):
        return None, "deleted"
    return None, "ranked-too-low" if ranked_ids else "empty-reply"


def compute_recall_metrics(results: Sequence[QueryResult], k: int) -> RecallMetrics:
    answerable = [result for result in results if result.relevant]
    hit_flags = []
    reciprocal_ranks = []
    retrieved_counts = []  # of relevant nodes among the first k
    recall_values = []
    for result in answerable:
        retrieved_count = len(set(result.relevant).intersection((result.returned or ())[:k]))
        hit_flags.append(result.is_hit)
        reciprocal_ranks.append(1 / result.rank if result.rank else 0)
        retrieved_counts.append(retrieved_count)
        recall_values.append(retrieved_count / len(result.relevant))
    median_seconds, p95_seconds = _compute_latency_percentiles(results)
    return RecallMetrics(
        answerable=len(answerable),
        hits=sum(hit_flags),
        hit_at_k=fmean(hit_flags),
        mrr=fmean(reciprocal_ranks),
        recall_at_k=fmean(recall_values),
        precision_at_k=fmean(retrieved_counts) / k,
        nonsense=len(results) - len(answerable),
        nonsense_empty=_count_empty_nonsense_replies(results),
        leaks=sum(len(result.leaked) for result in results),
        errors=sum(bool(result.error) for result in results),
        misses=dict(Counter(result.miss for result in answerable if result.miss)),
        median_seconds=median_seconds,
        p95_seconds=p95_seconds,
    )


def _count_empty_nonsense_replies(results: Sequence[QueryResult]) -> int:
    return sum(not result.relevant and result.returned == () for result in results)


def _compute_latency_percentiles(results: Sequence[QueryResult]) -> tuple[float | None, float | None]:
    """Return the median and the 95th percentile in seconds. Each is None if too few queries succeeded."""
    durations = [result.seconds for result in results if not result.error]
    if not durations:
        return None, None
    if len(durations) == 1:
        return durations[0], None
    return median(durations), quantiles(durations, n=_P95_QUANTILE_COUNT, method="inclusive")[-1]


def render_recall_run(run: RecallRun) -> str:
    return render_sealed_document(_DOCUMENT_KIND, run)


def load_recall_run(path: Path) -> RecallRun:
    return load_sealed_document(path, _DOCUMENT_KIND, RecallRun)


def render_trec(results: Iterable[QueryResult]) -> str:
    """Return a TREC run. TREC tools sort by score and need unique ids, so a repeated id gets a suffix."""
    lines = []
    for result in results:
        ranked_ids = result.returned or ()
        occurrence_counts = Counter[str]()
        for rank, node_id in enumerate(ranked_ids, 1):
            occurrence_counts[node_id] += 1
            unique_id = node_id if occurrence_counts[node_id] == 1 else f"{node_id}#{occurrence_counts[node_id]}"
            score = len(ranked_ids) - rank + 1
            lines.append(f"{_escape_trec_field(result.id)} Q0 {_escape_trec_field(unique_id)} {rank} {score} soul\n")
    return "".join(lines)


def _escape_trec_field(text: str) -> str:
    return "".join(char if char.isprintable() and char != " " else quote(char, errors="surrogatepass") for char in text)
