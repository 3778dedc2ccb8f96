"""One boot as the span of time over which a rule's bounds are evaluated."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, repeat

from msgspec import Struct

from verify.checks.durability.boot_durability import BootDurability
from verify.checks.durability.forget_rules import RuleGroup
from verify.checks.durability.observed_losses import INTERRUPTED_REQUEST_SCOPE, ObservedLoss
from verify.contract.model import ForgetRule
from verify.datamodel.events import NodeCreated
from verify.runtime.nodes import Node, get_creation_time, get_field_text, get_node_type

# `%g` keeps six digits of an epoch time, so it can round a creation time up by this much.
_MAX_ROUNDING_SECONDS = 10_000


class BootWindow(Struct, frozen=True):
    durability: BootDurability
    interrupted_request_losses: Sequence[ObservedLoss] = ()  # those that an earlier boot already showed

    @property
    def clock_setback_seconds(self) -> float:
        return self.durability.boot.clock_setback_seconds

    def get_max_count(self, rule: ForgetRule) -> int | None:
        return rule.max

    def count_deleted_nodes(self, group: RuleGroup) -> int:
        """Nodes that share an id in the store count separately. One that is changed and then deleted counts once."""
        losses = group.losses
        if group.scope == INTERRUPTED_REQUEST_SCOPE:
            losses = losses + [loss for loss in self.interrupted_request_losses if loss.is_matched_by(group.rule)]
        version_counts = Counter(node_id for node_id, *_ in {loss.identity for loss in losses})
        if max(version_counts.values()) == 1:
            return len(version_counts)
        copy_counts = Counter(node["id"] for node in self.durability.initial_nodes)
        return sum(min(count, max(copy_counts[node_id], 1)) for node_id, count in version_counts.items())

    def find_newest_ids(self, group: RuleGroup, count: int) -> set[str]:
        return set(self._sort_oldest_first(group)[-count:])

    def list_alternative_orders(self, group: RuleGroup) -> list[list[str]]:
        """Return the ids that `group.rule` matches in each order that a soul can take for oldest first.

        After the clock steps back, the order of creation, of `created_at` and of the store's file all differ.
        """
        durability = self.durability
        node_ids = self._sort_oldest_first(group)
        all_nodes = [node for nodes in self._list_node_sources() for node in nodes]
        creation_times = {node["id"]: time for node in all_nodes if (time := get_creation_time(node)) is not None}
        created_nodes = [node for boot in durability.history.boots for node in boot.created_nodes]
        creation_ranks = _rank_nodes(created_nodes) | dict.fromkeys(durability.history.trial.initial_state.node_ids, -1)
        # A node that is not in the store's file, as with a journal, is loaded after those that are.
        load_ranks = _rank_nodes([*durability.initial_disk.nodes, *all_nodes])
        return [
            sorted(node_ids, key=lambda node_id: creation_ranks.get(node_id, math.inf)),
            sorted(node_ids, key=lambda node_id: creation_times.get(node_id, durability.boot.end_time)),
            sorted(node_ids, key=load_ranks.__getitem__),
        ]

    def _list_node_sources(self) -> list[Sequence[Node]]:
        """Return the nodes that the boot started with, created, lost and ended with."""
        durability = self.durability
        final_nodes = durability.final_store.nodes if durability.final_store else []
        lost_nodes = [loss.node for loss in durability.losses]
        return [durability.initial_nodes, durability.boot.created_nodes, lost_nodes, final_nodes]

    def _sort_oldest_first(self, group: RuleGroup) -> list[str]:
        """Return the ids that `group.rule` matches, by creation time. What the boot created follows what it loaded."""
        initial_nodes, *later_sources = self._list_node_sources()
        excluded_ids = self._find_ids_created_after(group.scope)
        times: dict[str, float] = {}
        for node in _filter_matching_nodes(group.rule, initial_nodes):
            times.setdefault(node["id"], get_creation_time(node) or 0)
        latest_plausible_time = self.durability.boot.end_time + _MAX_ROUNDING_SECONDS
        newest_initial_time = max([0, *(time for time in times.values() if time <= latest_plausible_time)])
        newest_time = newest_initial_time
        for nodes in later_sources:
            for node in _filter_matching_nodes(group.rule, nodes):
                if node["id"] in times or node["id"] in excluded_ids:
                    continue
                creation_time = get_creation_time(node)
                # A node that only the log saw has no time. It was created after all that came before it.
                times[node["id"]] = newest_time if creation_time is None else max(creation_time, newest_initial_time)
                newest_time = max(newest_time, times[node["id"]])
        return sorted((node_id for node_id in times if node_id not in excluded_ids), key=times.__getitem__)

    def _find_ids_created_after(self, scope: int) -> set[str]:
        """Return the ids of the nodes created after the step whose interval has the index `scope`."""
        if scope < 0:
            return set()
        later_intervals = self.durability.boot.intervals[scope + 1 :]
        return {event.id for interval in later_intervals for event in interval.events if isinstance(event, NodeCreated)}


def _rank_nodes(nodes: Sequence[Node]) -> dict[str, int]:
    """Return the position at which each id first occurs."""
    return {node_id: rank for rank, node_id in enumerate(dict.fromkeys(node["id"] for node in nodes))}


def _filter_matching_nodes(rule: ForgetRule, nodes: Sequence[Node]) -> Iterator[Node]:
    # The store may be large, so the label's literal prefix is tested first, without a Python-level loop.
    prefix = re.split(r"[*?[]", rule.label or "")[0]
    labels = map(str, map(dict.get, nodes, repeat("label"), strict=False))
    for node in compress(nodes, map(str.startswith, labels, repeat(prefix), strict=False)):
        if rule.is_match(node["id"], get_field_text(node, "label"), get_node_type(node)):
            yield node
