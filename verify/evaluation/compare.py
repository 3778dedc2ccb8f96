"""Pair two recall runs by query, and decide whether the second is better."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from msgspec import Struct

from verify.base.errors import InputError
from verify.datamodel.result import EXIT_CODES
from verify.evaluation.recall_run import QueryResult, RecallMetrics, RecallRun, load_recall_run
from verify.evaluation.statistics import (
    DEFAULT_ALPHA,
    Estimate,
    compute_p_value,
    compute_required_wins,
    estimate_mean_change,
    require_scipy,
)

ComparisonVerdict = Literal["improved", "not-shown", "regressed", "tradeoff"]
type _QueryPair = tuple[QueryResult, QueryResult]  # one query in the base run and in the new run


class GuardDelta(Struct, frozen=True):
    """A guard's failures are compared by name, not by count, so fixing one leak does not offset a new one."""

    added: tuple[str, ...]
    cured: tuple[str, ...]


class RecallComparison(Struct, frozen=True, kw_only=True):
    verdict: ComparisonVerdict
    reason: str
    wins: tuple[str, ...]
    losses: tuple[str, ...]
    p_value: float
    alpha: float
    floor: int  # the fewest net wins that can be significant
    wins_needed: int  # for significance, given the number of losses
    k: int
    pairs: int
    unpaired: tuple[str, ...]  # queries that failed in either run
    base_hit_at_k: float | None  # over the pairs
    new_hit_at_k: float | None
    change: Estimate | None
    latency_ratio: float | None
    guards: dict[str, GuardDelta]
    base_deletions: int
    new_deletions: int
    base: RecallMetrics
    new: RecallMetrics
    gold_sha256: str
    store_sha256: str
    problems: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def exit_code(self) -> int:
        if self.verdict in ("regressed", "tradeoff"):
            return EXIT_CODES["block"]
        return EXIT_CODES["inconclusive" if self.problems else "pass"]


def compare_recall_files(base_file: Path, new_file: Path) -> RecallComparison:
    require_scipy()
    base_run = load_recall_run(base_file)
    new_run = load_recall_run(new_file)
    for description, field in (("gold sets", "gold_sha256"), ("stores", "store_sha256"), ("values of k", "k")):
        if getattr(base_run, field) != getattr(new_run, field):
            raise InputError(
                f"{base_file} and {new_file} were measured on different {description}, so they cannot be paired"
            )
    return compare_recall_runs(base_run, new_run)


def collect_guard_failures(run: RecallRun) -> dict[str, list[str]]:
    """Return the failures of `run` by guard name."""
    return {
        "nonsense": run.false_positive_ids,
        "leaks": run.leak_identifiers,
        "deletions": run.deleted.loss_identifiers,
        "errors": [result.id for result in run.queries if result.error],
    }


def compare_recall_runs(base_run: RecallRun, new_run: RecallRun) -> RecallComparison:
    error_free_pairs, unpaired_ids = _pair_queries(base_run, new_run)
    answerable_pairs = [(base, new) for base, new in error_free_pairs if base.relevant]
    wins, losses = _find_wins_and_losses(answerable_pairs)
    guards = _compare_guards(base_run, new_run)
    problems = [f"base: {problem}" for problem in base_run.problems]
    problems += [f"new: {problem}" for problem in new_run.problems]
    p_value = compute_p_value(len(wins), len(losses))
    verdict, reason = _decide_verdict(len(wins) - len(losses), p_value <= DEFAULT_ALPHA, guards, bool(problems))
    return RecallComparison(
        verdict=verdict,
        reason=reason,
        wins=wins,
        losses=losses,
        p_value=p_value,
        alpha=DEFAULT_ALPHA,
        floor=compute_required_wins(0, DEFAULT_ALPHA),
        wins_needed=compute_required_wins(len(losses), DEFAULT_ALPHA),
        k=base_run.k,
        pairs=len(answerable_pairs),
        unpaired=unpaired_ids,
        base_hit_at_k=_compute_hit_rate([base for base, _ in answerable_pairs]),
        new_hit_at_k=_compute_hit_rate([new for _, new in answerable_pairs]),
        change=_estimate_hit_rate_change(answerable_pairs),
        latency_ratio=_compute_latency_ratio(error_free_pairs),
        guards=guards,
        base_deletions=len(base_run.deleted.loss_identifiers),
        new_deletions=len(new_run.deleted.loss_identifiers),
        base=base_run.metrics,
        new=new_run.metrics,
        gold_sha256=base_run.gold_sha256,
        store_sha256=base_run.store_sha256,
        problems=tuple(problems),
        notes=tuple(_collect_notes(base_run, new_run)),
    )


def _pair_queries(base_run: RecallRun, new_run: RecallRun) -> tuple[list[_QueryPair], tuple[str, ...]]:
    """Return the pairs that have no error, and the ids of the queries that failed in either run."""
    pairs = []
    unpaired_ids = []
    for base, new in zip(base_run.queries, new_run.queries, strict=True):
        if base.error or new.error:
            unpaired_ids.append(new.id)
        else:
            pairs.append((base, new))
    return pairs, tuple(unpaired_ids)


def _find_wins_and_losses(pairs: Sequence[_QueryPair]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    wins = tuple(new.id for base, new in pairs if new.is_hit and not base.is_hit)
    losses = tuple(new.id for base, new in pairs if base.is_hit and not new.is_hit)
    return wins, losses


def _compute_hit_rate(results: Sequence[QueryResult]) -> float | None:
    return fmean(result.is_hit for result in results) if results else None


def _estimate_hit_rate_change(pairs: Sequence[_QueryPair]) -> Estimate | None:
    if not pairs:
        return None
    return estimate_mean_change([new.is_hit - base.is_hit for base, new in pairs], DEFAULT_ALPHA)


def _compute_latency_ratio(pairs: Sequence[_QueryPair]) -> float | None:
    ratios = [new.seconds / base.seconds for base, new in pairs if base.seconds]
    return median(ratios) if ratios else None


def _compare_guards(base_run: RecallRun, new_run: RecallRun) -> dict[str, GuardDelta]:
    new_failures_by_guard = collect_guard_failures(new_run)
    guards = {}
    for guard_name, base_failures in collect_guard_failures(base_run).items():
        new_failures = new_failures_by_guard[guard_name]
        # An incomplete run may have missed a failure, so it cannot show that one is fixed.
        fixed_failures = _exclude_names(base_failures, new_failures) if new_run.is_complete else ()
        guards[guard_name] = GuardDelta(added=_exclude_names(new_failures, base_failures), cured=fixed_failures)
    return guards


def _exclude_names(names: Sequence[str], excluded_names: Sequence[str]) -> tuple[str, ...]:
    excluded_set = set(excluded_names)
    return tuple(name for name in names if name not in excluded_set)


def _decide_verdict(
    net_win_count: int, is_significant: bool, guards: dict[str, GuardDelta], is_incomplete: bool
) -> tuple[ComparisonVerdict, str]:
    """Return the verdict and its reason."""
    if worse_guards := ", ".join(name for name, guard in guards.items() if guard.added):
        if net_win_count > 0:
            return "tradeoff", f"more hits, but worse on {worse_guards}"
        return "regressed", f"no more hits, and worse on {worse_guards}"
    if is_significant and net_win_count < 0:
        return _classify_significant_loss(guards)
    if is_incomplete:
        return "not-shown", "a run is incomplete"
    if is_significant:
        return "improved", "more hits, and no guard is worse"
    if net_win_count:
        return "not-shown", "chance could explain the difference"
    return "not-shown", "no net change in hits"


def _classify_significant_loss(guards: dict[str, GuardDelta]) -> tuple[ComparisonVerdict, str]:
    if better_guards := ", ".join(name for name, guard in guards.items() if guard.cured and name != "errors"):
        return "tradeoff", f"fewer hits, but better on {better_guards}"
    return "regressed", "fewer hits"


def _collect_notes(base_run: RecallRun, new_run: RecallRun) -> list[str]:
    notes = list(dict.fromkeys(base_run.notes + new_run.notes))
    if base_run.recording_sha256 != new_run.recording_sha256:
        notes.append("The runs used different recordings of embeddings.")
    if base_run.relayed or new_run.relayed:
        notes.append("A run was recording, so its latency includes the embedding server's; replay it to compare.")
    return notes
