"""The one evaluator of forget rules, for `check`, `diff` and `restore`.

- The boot counter's rule, which every contract has, replaces every other rule for the counter.
- A step's rules replace the contract's for the losses that they match.
- Where several rules match a loss, all of them must hold.
- A bound counts the losses that its rule matches in one scope: a step, a boot, or the time between two boots.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum, auto
from typing import Protocol

from msgspec import Struct

from verify.checks.durability.observed_losses import BETWEEN_BOOTS_SCOPE, BOOT_SCOPE, ObservedLoss
from verify.contract.model import BOOT_COUNTER_RULE, ForgetRule
from verify.contract.values import Duration, parse_duration
from verify.runtime.nodes import get_creation_time

_AGE_TOLERANCE_SECONDS = 1  # a store may keep whole seconds


class Bound(StrEnum):
    """The values are the rule's keys."""

    MAX = auto()
    KEEP = auto()
    OLDER_THAN = auto()


class RuleGroup(Struct, frozen=True, eq=False):
    """The losses that one rule matches in one scope."""

    rule: ForgetRule
    scope: int
    losses: list[ObservedLoss]


class BoundViolation(Struct, frozen=True):
    group: RuleGroup
    bound: Bound
    deleted_count: int


class RuleEvaluation(Struct, frozen=True):
    loss: ObservedLoss
    matching_rules: tuple[ForgetRule, ...]
    bound_violations: tuple[BoundViolation, ...] = ()

    @property
    def is_allowed(self) -> bool:
        return bool(self.matching_rules) and not self.bound_violations

    @property
    def violated_rule(self) -> ForgetRule | None:
        return self.bound_violations[0].group.rule if self.bound_violations else None


class RuleWindow(Protocol):
    """The facts about a span of time against which bounds are evaluated."""

    @property
    def clock_setback_seconds(self) -> float:
        """How far the clock was set back. That makes no node younger."""

    def count_deleted_nodes(self, group: RuleGroup) -> int: ...

    def get_max_count(self, rule: ForgetRule) -> float | None:
        """Return how many nodes `rule.max` allows in this span, or None for any number."""

    def find_newest_ids(self, group: RuleGroup, count: int) -> Collection[str]:
        """Return the ids of the `count` newest nodes that `group.rule` matches."""


def select_rules(loss: ObservedLoss, contract_rules: Sequence[ForgetRule]) -> tuple[int, tuple[ForgetRule, ...]]:
    """Return the scope in which `loss` counts, and the rules that apply to it."""
    scope = BETWEEN_BOOTS_SCOPE if loss.is_from_earlier_boot else BOOT_SCOPE
    if loss.is_matched_by(BOOT_COUNTER_RULE) and BOOT_COUNTER_RULE in contract_rules:
        return scope, (BOOT_COUNTER_RULE,)
    if step_rules := tuple(filter(loss.is_matched_by, loss.step_rules)):
        return loss.step_scope, step_rules
    return scope, tuple(filter(loss.is_matched_by, contract_rules))


def evaluate_forget_rules(
    losses: Sequence[ObservedLoss], contract_rules: Sequence[ForgetRule], window: RuleWindow
) -> list[RuleEvaluation]:
    """Return one evaluation for each of `losses`, in order."""
    selections = [select_rules(loss, contract_rules) for loss in losses]
    indexes_by_group: dict[tuple[int, ForgetRule], list[int]] = defaultdict(list)
    for index, (scope, rules) in enumerate(selections):
        for rule in rules:
            indexes_by_group[scope, rule].append(index)

    violations_by_index: dict[int, list[BoundViolation]] = defaultdict(list)
    for (scope, rule), indexes in indexes_by_group.items():
        group = RuleGroup(rule, scope, [losses[index] for index in indexes])
        for position, violation in _find_bound_violations(group, window):
            violations_by_index[indexes[position]].append(violation)

    return [
        RuleEvaluation(loss, selections[index][1], tuple(violations_by_index.get(index, ())))
        for index, loss in enumerate(losses)
    ]


def _find_bound_violations(group: RuleGroup, window: RuleWindow) -> Iterator[tuple[int, BoundViolation]]:
    """Yield each violated bound with the position of its loss in `group.losses`."""
    rule = group.rule
    deleted_count = window.count_deleted_nodes(group)
    max_count = window.get_max_count(rule)
    exceeds_max = max_count is not None and deleted_count > max_count
    newest_ids = window.find_newest_ids(group, rule.keep) if rule.keep else ()
    for position, loss in enumerate(group.losses):
        if exceeds_max:
            yield position, BoundViolation(group, Bound.MAX, deleted_count)
        if loss.id in newest_ids:
            yield position, BoundViolation(group, Bound.KEEP, deleted_count)
        if rule.older_than is not None and _is_too_young(loss, rule.older_than, window):
            yield position, BoundViolation(group, Bound.OLDER_THAN, deleted_count)


def _is_too_young(loss: ObservedLoss, older_than: Duration, window: RuleWindow) -> bool:
    """A node with no creation time was created in this boot, or cannot be shown to be old."""
    creation_time = get_creation_time(loss.node)
    age_seconds = 0 if creation_time is None else loss.virtual_time + window.clock_setback_seconds - creation_time
    return age_seconds < parse_duration(older_than) - _AGE_TOLERANCE_SECONDS
