"""The cases in which a violated bound is caused by how the gate ran the soul, and not by the soul."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from msgspec.structs import replace

from verify.checks.durability.boot_window import BootWindow
from verify.checks.durability.forget_rules import Bound, BoundViolation, RuleEvaluation, RuleGroup
from verify.checks.durability.observed_losses import BOOT_SCOPE, ObservedLoss
from verify.checks.suppressions import SuppressionReason
from verify.contract.model import BOOT_COUNTER_RULE

_DAY_SECONDS = 86_400
# Beyond this distance from the store's own time, the number of expired nodes says nothing about the soul.
_AGED_SECONDS = 2 * _DAY_SECONDS
_SCENARIO_RUN_COUNT = 3  # a rollback history runs each scenario this often on one home

type _Predicate = Callable[[ObservedLoss, BoundViolation], bool]


class BoundSuppressions:
    def __init__(self, window: BootWindow, *, is_rollback_history: bool) -> None:
        self._window = window
        self._durability = window.durability
        self._boot = window.durability.boot
        self._is_rollback_history = is_rollback_history
        # Each of these is the same for every loss of a group.
        self._count_worst_day = cache(self._count_worst_day_uncached)
        self._count_without_backlog = cache(self._count_without_backlog_uncached)
        self._find_newest_in_every_order = cache(self._find_newest_in_every_order_uncached)

    def exclude_suppressed_violations(self, evaluations: Sequence[RuleEvaluation]) -> list[RuleEvaluation]:
        return [self._exclude_from(evaluation) for evaluation in evaluations]

    def _exclude_from(self, evaluation: RuleEvaluation) -> RuleEvaluation:
        if not evaluation.bound_violations:
            return evaluation
        loss = evaluation.loss
        remaining = [violation for violation in evaluation.bound_violations if not self._suppress(loss, violation)]
        return replace(evaluation, bound_violations=tuple(remaining))

    def _suppress(self, loss: ObservedLoss, violation: BoundViolation) -> bool:
        predicates: dict[SuppressionReason, _Predicate] = {
            SuppressionReason.EXPIRED_IN_AGED_STORE: self._is_expired_in_aged_store,
            SuppressionReason.WITHIN_DAILY_MAX: self._is_within_daily_max,
            SuppressionReason.KEEP_ORDER_UNOBSERVED: self._is_keep_order_unobserved,
            SuppressionReason.KEEP_ORDER_AFTER_CLOCK_SETBACK: self._is_old_in_another_order,
            SuppressionReason.PREVIOUS_RELEASE_BACKLOG: self._is_previous_release_backlog,
            SuppressionReason.REPEATED_SCENARIO: self._is_repeated_scenario,
        }
        log = self._durability.suppression_log
        return any(log.suppress_if(test(loss, violation), reason, loss.key) for reason, test in predicates.items())

    def _is_expired_in_aged_store(self, _: ObservedLoss, violation: BoundViolation) -> bool:
        """Far from the store's own time, any number of nodes may have expired. `older_than` still applies."""
        if violation.bound is not Bound.MAX or violation.group.rule.older_than is None:
            return False
        start_time = self._durability.history.trial.initial_state.start_time
        distance_seconds = abs(self._boot.end_time - start_time) + self._boot.clock_setback_seconds
        return self._boot.start.program == "release" or distance_seconds > _AGED_SECONDS

    def _is_within_daily_max(self, _: ObservedLoss, violation: BoundViolation) -> bool:
        """`max` is for one boot, and the gate ran this one for longer than any is meant to last."""
        group = violation.group
        if violation.bound is not Bound.MAX or group.scope != BOOT_SCOPE or group.rule == BOOT_COUNTER_RULE:
            return False
        is_long_boot = self._boot.covered_window_seconds > _AGED_SECONDS
        return is_long_boot and self._count_worst_day(group) <= (group.rule.max or 0)

    def _count_worst_day_uncached(self, group: RuleGroup) -> int:
        """Only the tap gives the day of a deletion. The others are spread evenly."""
        daily_counts = Counter(loss.virtual_time // _DAY_SECONDS for loss in group.losses if "tap" in loss.witnesses)
        undated_count = len(group.losses) - daily_counts.total()
        undated_per_day = math.ceil(undated_count * _DAY_SECONDS / self._boot.covered_window_seconds)
        return max(daily_counts.values(), default=0) + undated_per_day

    def _is_keep_order_unobserved(self, loss: ObservedLoss, violation: BoundViolation) -> bool:
        """The gate did not see all the nodes that the rule matches, so it cannot tell which are the newest."""
        if violation.bound is not Bound.KEEP:
            return False
        may_have_unseen_nodes = "tap" not in self._boot.coverage and "disk" not in loss.witnesses
        is_later_boot = self._boot is not self._durability.history.boots[0]
        return may_have_unseen_nodes or (is_later_boot and self._durability.final_store is None)

    def _is_old_in_another_order(self, loss: ObservedLoss, violation: BoundViolation) -> bool:
        if violation.bound is not Bound.KEEP:
            return False
        has_setback = any(boot.clock_setback_seconds for boot in self._durability.history.boots)
        return has_setback and loss.id not in self._find_newest_in_every_order(violation.group)

    def _find_newest_in_every_order_uncached(self, group: RuleGroup) -> set[str]:
        keep_count = group.rule.keep or 0
        orders = self._window.list_alternative_orders(group)
        return set.intersection(*(set(node_ids[-keep_count:]) for node_ids in orders))

    def _is_previous_release_backlog(self, _: ObservedLoss, violation: BoundViolation) -> bool:
        """What the previous release let accumulate, such as boot counters, does not count towards `max`."""
        if violation.bound is not Bound.MAX or not self._is_rollback_history or self._is_previous_release():
            return False
        return self._count_without_backlog(violation.group) <= (violation.group.rule.max or 0)

    def _count_without_backlog_uncached(self, group: RuleGroup) -> int:
        previous_boots = [boot for boot in self._durability.history.boots if boot.start.program == "previous"]
        backlog_ids = {node["id"] for boot in previous_boots for node in boot.created_nodes}
        return sum(loss.id not in backlog_ids for loss in group.losses)

    def _is_repeated_scenario(self, loss: ObservedLoss, violation: BoundViolation) -> bool:
        """A step's bounds are for a home on which its scenario runs once. Here it meets what earlier runs left.

        This build's steps are checked in their own trials. The previous release's get a proportional allowance.
        """
        rule = violation.group.rule
        if not self._is_rollback_history or rule not in loss.step_rules:
            return False
        if not self._is_previous_release():
            return True
        return violation.bound is Bound.MAX and violation.deleted_count <= _SCENARIO_RUN_COUNT * ((rule.max or 0) + 1)

    def _is_previous_release(self) -> bool:
        return self._boot.start.program == "previous"
