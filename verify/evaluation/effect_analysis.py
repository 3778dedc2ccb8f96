"""Classify the effect of a condition's component, by comparing the condition's measurements with the baseline's (A0).

Seeds repeat the same items, so they are not independent: an item's scores are averaged over the seeds, and the item is
the unit of every test and interval.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct

from verify.evaluation.measures import Measurement
from verify.evaluation.plan import SCENARIOS_MEASURE
from verify.evaluation.statistics import Estimate, compute_p_value, estimate_mean_change

ComponentEffect = Literal["helps", "hurts", "trade-off", "not shown"]
_GUARD_NAMES = ("nonsense", "leaks", "deletions", SCENARIOS_MEASURE)
_ROUNDING_DIGITS = 9  # sums of the same scores in another order must not count as a win


class PairedDifference(Struct, frozen=True, kw_only=True):
    """A condition's scores minus the baseline's."""

    change: Estimate
    wins: tuple[str, ...]
    losses: tuple[str, ...]
    p_value: float
    by_seed: tuple[float, ...]

    @property
    def net_win_count(self) -> int:
        return len(self.wins) - len(self.losses)


def compute_item_means(measurements: Sequence[Measurement]) -> dict[str, float]:
    """Return the mean score of each item that is scored under every seed."""
    means = {}
    for item in measurements[0].scores:
        if all(item in measurement.scores for measurement in measurements):
            means[item] = fmean(measurement.scores[item] for measurement in measurements)
    return means


def compute_paired_difference(
    baseline: Sequence[Measurement], measurements: Sequence[Measurement], alpha: float
) -> PairedDifference | None:
    """Return None if no item is scored in both sequences. Each has one measure's measurements, in seed order."""
    baseline_means = compute_item_means(baseline)
    condition_means = compute_item_means(measurements)
    changes = {
        item: round(condition_means[item] - baseline_mean, _ROUNDING_DIGITS)
        for item, baseline_mean in baseline_means.items()
        if item in condition_means
    }
    if not changes:
        return None
    wins = tuple(item for item, change in changes.items() if change > 0)
    losses = tuple(item for item, change in changes.items() if change < 0)
    changes_by_seed = []
    for before, after in zip(baseline, measurements, strict=True):
        mean_change = fmean(after.scores[item] - before.scores[item] for item in changes)
        changes_by_seed.append(round(mean_change, _ROUNDING_DIGITS))
    return PairedDifference(
        change=estimate_mean_change(list(changes.values()), alpha),
        wins=wins,
        losses=losses,
        p_value=compute_p_value(len(wins), len(losses)),
        by_seed=tuple(changes_by_seed),
    )


def classify_component_effect(
    baseline: Sequence[Measurement],
    measurements: Sequence[Measurement],
    differences: dict[str, PairedDifference | None],
    target: str,
    adds_component: bool,
    alpha: float,
) -> tuple[ComponentEffect, str]:
    """Return the effect of the component on the measure `target`, and the reason.

    The effect is the component's, not the condition's: a component whose removal loses hits helps. `differences` has
    an entry for each measure.
    """
    target_difference = differences[target]
    all_measurements = (*baseline, *measurements)
    if target_difference is None or any(measurement.problems for measurement in all_measurements):
        return "not shown", "a trial is incomplete"
    if len({(measurement.measure, *measurement.scores) for measurement in all_measurements}) > len(differences):
        return "not shown", "the trials did not all score the same items"
    regressions = _count_new_guard_failures(measurements, baseline, target)
    improvements = _count_new_guard_failures(baseline, measurements, target)
    for measure, net_win_count in _find_significant_side_effects(differences, target, alpha).items():
        side_effects = improvements if net_win_count > 0 else regressions
        side_effects[measure] = abs(net_win_count)
    if adds_component:
        evidence = _ComponentEvidence(target, target_difference.net_win_count, regressions, improvements)
    else:
        # The condition removes the component, so what the condition improves, the component worsens.
        evidence = _ComponentEvidence(target, -target_difference.net_win_count, improvements, regressions)
    return _classify_by_side_effects(evidence) or _classify_by_target(evidence, target_difference, alpha)


class _ComponentEvidence(Struct, frozen=True):
    """The soul with the component, relative to the soul without it."""

    target: str
    net_win_count: int  # in `target`
    regressions: dict[str, int]  # the number of cases, by guard or other measure
    improvements: dict[str, int]


def _classify_by_side_effects(evidence: _ComponentEvidence) -> tuple[ComponentEffect, str] | None:
    """Return None if the guards and the other measures do not decide the effect."""
    target = evidence.target
    worse_text = f"worse on {', '.join(evidence.regressions)}"
    better_text = f"better on {', '.join(evidence.improvements)}"
    if not evidence.regressions:
        if evidence.improvements and evidence.net_win_count < 0:
            return "trade-off", f"with it, the soul is {better_text}, but {target} is lower"
        return None
    if evidence.net_win_count > 0:
        return "trade-off", f"with it, {target} is higher, but the soul is {worse_text}"
    if evidence.improvements:
        return "trade-off", f"with it, the soul is {better_text}, but {worse_text}"
    if max(evidence.regressions.values()) > 1:
        return "hurts", f"with it, the soul is {worse_text} repeatedly, and {target} is no higher"
    return "trade-off", f"with it, the soul was {worse_text} once"


def _classify_by_target(
    evidence: _ComponentEvidence, difference: PairedDifference, alpha: float
) -> tuple[ComponentEffect, str]:
    target = evidence.target
    if difference.p_value <= alpha:
        # Many small wins can hide a few large losses, and one seed can outweigh the others.
        if not all(change * difference.net_win_count > 0 for change in difference.by_seed):
            return "trade-off", f"most items move one way, but the mean of {target} does not in every seed"
        if evidence.net_win_count > 0:
            return "helps", f"with it, {target} is higher"
        return "hurts", f"with it, {target} is lower"
    reason = f"chance could explain the change in {target}" if evidence.net_win_count else f"no net change in {target}"
    if evidence.improvements:
        reason += f"; with it, the soul is better on {', '.join(evidence.improvements)}"
    return "not shown", reason


def _find_significant_side_effects(
    differences: dict[str, PairedDifference | None], target: str, alpha: float
) -> dict[str, int]:
    """Return the net win count of each other measure that changed significantly. Scenarios count as a guard instead."""
    return {
        measure: difference.net_win_count
        for measure, difference in differences.items()
        if difference and measure not in (target, SCENARIOS_MEASURE) and difference.p_value <= alpha
    }


def _count_new_guard_failures(
    measurements: Sequence[Measurement], references: Sequence[Measurement], target: str
) -> dict[str, int]:
    """Count by guard, over all seeds, the failures that are in `measurements` but not in `references`."""
    guard_names = [name for name in _GUARD_NAMES if name != target]
    failures_by_guard: dict[str, set[tuple[int, str]]] = defaultdict(set)
    for measurement, reference in zip(measurements, references, strict=True):
        for name in guard_names:
            new_items = set(measurement.failures.get(name, ())) - set(reference.failures.get(name, ()))
            failures_by_guard[name].update((measurement.seed, item) for item in new_items)
    return {name: len(failures) for name, failures in failures_by_guard.items() if failures}
