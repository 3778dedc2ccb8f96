"""An ablation's results: a row for each condition, and the measurements that the rows are computed from."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

from msgspec import Meta, Struct

from verify.base.version import __version__
from verify.evaluation.effect_analysis import (
    ComponentEffect,
    PairedDifference,
    classify_component_effect,
    compute_item_means,
    compute_paired_difference,
)
from verify.evaluation.measures import Measurement
from verify.evaluation.plan import BASELINE_CONDITION_ID, AblationCondition, AblationPlan
from verify.evaluation.sealed_files import load_sealed_document, render_sealed_document
from verify.evaluation.statistics import Estimate, compute_required_wins, estimate_mean_score

_DOCUMENT_KIND = "result of an ablation"
_MAX_EXAMPLE_COUNT = 3


class RunProvenance(Struct, frozen=True):
    commit: str | None
    dirty: bool | None
    fixtures: dict[str, str]  # SHA-256, by name
    executable_sha256: str


class MeasureScore(Struct, frozen=True):
    items: int
    mean: Estimate | None  # None: nothing could be scored
    by_seed: tuple[float | None, ...]
    paired: PairedDifference | None  # None for the baseline, or if the baseline was not run


class FailureSummary(Struct, frozen=True):
    count: int  # distinct, over all seeds
    examples: tuple[str, ...]


class ConditionResult(Struct, frozen=True, kw_only=True):
    condition: str
    component: str
    adds: bool
    change: str
    patch: str | None
    origin: RunProvenance
    model: dict[str, str | int | float | bool]  # as the plan states it
    embedder_models: tuple[str, ...]
    seeds: tuple[int, ...]
    target: str
    scores: dict[str, MeasureScore]
    failures: dict[str, FailureSummary]
    problems: tuple[str, ...]
    reading: ComponentEffect | None  # None for the baseline, or if the baseline was not run
    reason: str
    standing: Literal["release-safe", "benchmark-only"]
    standing_reason: str


class AblationResults(Struct, frozen=True, kw_only=True):
    tool_version: str
    plan: str
    plan_sha256: str
    k: int | None
    alpha: float
    comparisons: int
    alpha_each: float
    floor: int  # the fewest net wins that can be significant at `alpha_each`
    not_run: tuple[str, ...]
    rows: Annotated[tuple[ConditionResult, ...], Meta(min_length=1)]
    trials: tuple[Measurement, ...]

    @property
    def is_complete(self) -> bool:
        return not any(row.problems for row in self.rows)


def build_ablation_results(
    plan: AblationPlan,
    k: int | None,
    provenance_by_condition: dict[str, RunProvenance],
    measurements: Sequence[Measurement],
) -> AblationResults:
    """Return the results, with a row for each condition that is in `provenance_by_condition`."""
    conditions = plan.document.condition
    measurements_by_condition: dict[str, list[Measurement]] = defaultdict(list)
    for measurement in measurements:
        measurements_by_condition[measurement.condition].append(measurement)
    rows = []
    not_run_ids = []
    ordered_measurements = []
    for condition in conditions:
        own_measurements = measurements_by_condition[condition.id]
        ordered_measurements += own_measurements
        if condition.id not in provenance_by_condition:
            not_run_ids.append(condition.id)
            continue
        baseline = [] if condition.id == BASELINE_CONDITION_ID else measurements_by_condition[BASELINE_CONDITION_ID]
        provenance = provenance_by_condition[condition.id]
        rows.append(_build_condition_result(plan, condition, provenance, own_measurements, baseline))
    return AblationResults(
        tool_version=__version__,
        plan=plan.file.name,
        plan_sha256=plan.sha256,
        k=k,
        alpha=plan.document.alpha,
        comparisons=len(conditions) - 1,
        alpha_each=plan.corrected_alpha,
        floor=compute_required_wins(0, plan.corrected_alpha),
        not_run=tuple(not_run_ids),
        rows=tuple(rows),
        trials=tuple(ordered_measurements),
    )


def render_results(results: AblationResults) -> str:
    return render_sealed_document(_DOCUMENT_KIND, results)


def load_results(path: Path) -> AblationResults:
    return load_sealed_document(path, _DOCUMENT_KIND, AblationResults)


def _build_condition_result(
    plan: AblationPlan,
    condition: AblationCondition,
    provenance: RunProvenance,
    measurements: list[Measurement],
    baseline: list[Measurement],
) -> ConditionResult:
    """Return the row of `condition`. `baseline` is empty if there is nothing to compare it with."""
    target = condition.target or plan.document.target
    alpha = plan.corrected_alpha
    scores = {name: _compute_measure_score(name, measurements, baseline, alpha) for name in plan.document.measure_names}
    effect: ComponentEffect | None = None
    reason = ""
    if baseline:
        differences = {name: score.paired for name, score in scores.items()}
        effect, reason = classify_component_effect(baseline, measurements, differences, target, condition.adds, alpha)
    problems = []
    embedder_models: set[str] = set()
    for measurement in measurements:
        problems += [f"{measurement.measure}: {problem}" for problem in measurement.problems]
        embedder_models.update(measurement.embedder_models)
    failures = _summarize_failures(measurements)
    release_blockers = _list_release_blockers(plan, condition, failures, is_incomplete=bool(problems))
    return ConditionResult(
        condition=condition.id,
        component=condition.component,
        adds=condition.adds,
        change=plan.describe_change(condition),
        patch=plan.patches.get(condition.id),
        origin=provenance,
        model=plan.document.model,
        embedder_models=tuple(sorted(embedder_models)),
        seeds=plan.document.seeds,
        target=target,
        scores=scores,
        failures=failures,
        problems=tuple(dict.fromkeys(problems)),
        reading=effect,
        reason=reason,
        standing="benchmark-only" if release_blockers else "release-safe",
        standing_reason=", ".join(release_blockers),
    )


def _summarize_failures(measurements: list[Measurement]) -> dict[str, FailureSummary]:
    items_by_kind: dict[str, set[str]] = defaultdict(set)
    for measurement in measurements:
        for kind, failed_items in measurement.failures.items():
            items_by_kind[kind].update(failed_items)
    return {
        kind: FailureSummary(len(items), tuple(sorted(items)[:_MAX_EXAMPLE_COUNT]))
        for kind, items in sorted(items_by_kind.items())
    }


def _list_release_blockers(
    plan: AblationPlan, condition: AblationCondition, failures: dict[str, FailureSummary], is_incomplete: bool
) -> list[str]:
    """Return the reasons why `condition` is benchmark-only."""
    baseline_condition = plan.document.condition[0]
    applies_by_reason = {
        "patched": bool(condition.patch),
        "unsafe": condition.unsafe or baseline_condition.unsafe,  # every condition derives from the baseline
        "it leaks": "leaks" in failures,
        "it loses memories": "deletions" in failures,
        "incomplete": is_incomplete,
    }
    return [reason for reason, applies in applies_by_reason.items() if applies]


def _compute_measure_score(
    measure: str, measurements: list[Measurement], baseline: list[Measurement], alpha: float
) -> MeasureScore:
    own_measurements = [measurement for measurement in measurements if measurement.measure == measure]
    baseline_measurements = [measurement for measurement in baseline if measurement.measure == measure]
    item_means = list(compute_item_means(own_measurements).values())
    paired = None
    if baseline_measurements:
        paired = compute_paired_difference(baseline_measurements, own_measurements, alpha)
    return MeasureScore(
        items=len(item_means),
        mean=estimate_mean_score(item_means) if item_means else None,
        by_seed=tuple(fmean(own.scores.values()) if own.scores else None for own in own_measurements),
        paired=paired,
    )
