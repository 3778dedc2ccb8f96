"""Find the losses between two store files that the forget rules allow. Any number of boots may lie between them."""

import re
from collections.abc import Sequence

from msgspec import Struct

from verify.checks.durability.forget_rules import RuleGroup, evaluate_forget_rules, select_rules
from verify.checks.durability.observed_losses import ObservedLoss
from verify.contract.model import BOOT_COUNTER_RULE, ForgetRule
from verify.runtime.nodes import BOOT_COUNTER_LABEL, Node, find_tombstone_key, get_creation_time, get_field_text
from verify.store.compare import Change
from verify.store.snapshot import Store

_COUNTER_CONTENT = re.compile(rf"(?:{BOOT_COUNTER_LABEL}:)?(\d{{1,9}})")


def find_matching_rules(node: Node, rules: Sequence[ForgetRule]) -> list[ForgetRule]:
    _, matching_rules = select_rules(ObservedLoss(node, "deleted", ("disk",)), rules)
    return list(matching_rules)


def find_allowed_change_indexes(
    changes: Sequence[Change], before: Store, after: Store, rules: Sequence[ForgetRule], now: float
) -> set[int]:
    """Return the indexes of the allowed `changes`. `now` is the time at which `after` was saved."""
    indexes = [index for index, change in enumerate(changes) if change.kind in ("deleted", "changed")]
    losses = [ObservedLoss.from_change(changes[index], "disk", now) for index in indexes]
    evaluations = evaluate_forget_rules(losses, rules, _FileWindow(before, after))
    return {
        index
        for index, evaluation in zip(indexes, evaluations, strict=True)
        if evaluation.is_allowed or _is_purge(evaluation.loss)
    }


class _FileWindow(Struct, frozen=True):
    """The time between two saves, as the span over which bounds are evaluated."""

    before: Store
    after: Store
    clock_setback_seconds: float = 0

    def count_deleted_nodes(self, group: RuleGroup) -> int:
        return len(group.losses)

    def get_max_count(self, rule: ForgetRule) -> int | None:
        if rule == BOOT_COUNTER_RULE:  # one counter replaces any number of them
            return None if self._list_remaining_nodes(rule) else 0
        return None if rule.max is None else rule.max * self._count_boots()

    def find_newest_ids(self, group: RuleGroup, count: int) -> set[str]:
        earlier_nodes = [node for node in self.before.nodes if _is_governed_by(node, group.rule)]
        nodes = {node["id"]: node for node in (*earlier_nodes, *self._list_remaining_nodes(group.rule))}
        return set(sorted(nodes, key=lambda node_id: get_creation_time(nodes[node_id]) or 0)[-count:])

    def _list_remaining_nodes(self, rule: ForgetRule) -> list[Node]:
        return [node for node in self.after.nodes if _is_governed_by(node, rule) and not find_tombstone_key(node)]

    def _count_boots(self) -> int:
        count_before = _read_boot_count(self.before)
        return max(_read_boot_count(self.after) - count_before, 1) if count_before else 1


def _is_governed_by(node: Node, rule: ForgetRule) -> bool:
    """A boot counter counts under its own rule and no other."""
    return rule in find_matching_rules(node, [BOOT_COUNTER_RULE, rule])


def _is_purge(loss: ObservedLoss) -> bool:
    """A node that was marked as deleted may be removed."""
    return loss.kind == "deleted" and bool(find_tombstone_key(loss.node, permanent_only=True))


def _read_boot_count(store: Store) -> int:
    contents = [get_field_text(node, "content") for node in store.nodes if node.get("label") == BOOT_COUNTER_LABEL]
    return max((int(match[1]) for match in map(_COUNTER_CONTENT.fullmatch, contents) if match), default=0)
