"""Collect what the tap, the FORGET log, the memory dump and the engram server saw in one interval."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from verify.checks.durability.calibration import WitnessCalibration, is_forget_without_removal, parse_node_json
from verify.checks.durability.forget_log import LoggedDeletion
from verify.checks.durability.observed_losses import LossKey, ObservedLoss
from verify.checks.suppressions import SuppressionLog, SuppressionReason
from verify.datamodel.events import HttpDeleteSent, NodeForgotten, NodesDropped, SearchCompleted, TapEvent
from verify.datamodel.history import Interval
from verify.runtime.nodes import Node, get_field_text

_TAPPED_FIELD_COUNT = 2  # a node that no dump has shown yet has only the id and content that the tap saw


class WitnessReader(Struct, frozen=True):
    """Reads the witnesses of one boot."""

    calibration: WitnessCalibration
    known_nodes: Mapping[str, Node]  # every node that this boot or an earlier one held
    duplicate_ids: Collection[str]
    log: SuppressionLog

    def collect_losses(self, interval: Interval, memory_losses: Sequence[ObservedLoss]) -> list[ObservedLoss]:
        """Return one loss for each witness of each record, with the caller where that is known."""
        memory_losses = [self._fill_in_node(loss) for loss in memory_losses]
        losses = [
            *self._read_tap(interval),
            *self.log.exclude_losses(memory_losses, SuppressionReason.CREATED_WITH_DELETION_MARK, _is_created_marked),
            *(ObservedLoss.from_change(change, "engram", interval.end_time) for change in interval.remote_changes),
            *self._read_forget_log(interval),
        ]
        losses = _attribute_to_http_deletes(losses, interval.events)
        return _attribute_to_builtins(losses, interval.events)

    def _fill_in_node(self, loss: ObservedLoss) -> ObservedLoss:
        if len(loss.node) > _TAPPED_FIELD_COUNT:
            return loss
        return replace(loss, node=self.known_nodes.get(loss.id, loss.node))

    def _read_tap(self, interval: Interval) -> Iterator[ObservedLoss]:
        search_by_hit_id: dict[str, SearchCompleted] = {}
        for event in interval.events:
            if isinstance(event, SearchCompleted):
                search_by_hit_id |= dict.fromkeys(event.hit_ids, event)
            elif isinstance(event, NodeForgotten) and (node := self._find_forgotten_node(event)):
                search = search_by_hit_id.get(node["id"])
                if search and not _has_common_caller(search, event):
                    search = None
                yield ObservedLoss(
                    node, "deleted", ("tap",), event.virtual_time, stack=event.stack, source_search=search
                )

    def _find_forgotten_node(self, event: NodeForgotten) -> Node | None:
        """Return the node that the call deleted, or None if the call had no effect."""
        if is_forget_without_removal(event) and not self.calibration.uses_soft_delete:
            return None
        node = parse_node_json(event.node_json_before)
        if node is None:
            # Without a builtin that prints a node, only the count shows a deletion. Another thread can lower it too.
            may_have_existed = event.id in self.known_nodes or not self.calibration.can_print_nodes
            if not (event.has_node_count_decreased and may_have_existed):
                return None
            node = {"id": event.id}
        known_node = self.known_nodes.get(node["id"])
        if known_node is None or node["id"] in self.duplicate_ids:
            return node
        # A runtime assigns a label to a node that was created without one.
        return known_node | {"label": get_field_text(known_node, "label") or get_field_text(node, "label")}

    def _read_forget_log(self, interval: Interval) -> Iterator[ObservedLoss]:
        log_format = self.calibration.log_format
        if log_format is None:
            return
        for line in interval.log_lines:
            for deletion in log_format.parse_line(line):
                if not self._suppress_log_entry(deletion):
                    yield ObservedLoss(self._get_logged_node(deletion), "deleted", ("log",), interval.end_time)

    def _suppress_log_entry(self, deletion: LoggedDeletion) -> bool:
        key = LossKey("deleted", deletion.id)
        is_refused = deletion.id in self.calibration.undeletable_ids
        if self.log.suppress_if(is_refused, SuppressionReason.FORGET_REFUSED_BY_RUNTIME, key):
            return True
        is_implausible = deletion.id not in self.known_nodes and not deletion.is_plausible
        return self.log.suppress_if(is_implausible, SuppressionReason.IMPLAUSIBLE_LOG_ID, key)

    def _get_logged_node(self, deletion: LoggedDeletion) -> Node:
        if deletion.id in self.duplicate_ids:
            return {"id": deletion.id}
        logged_fields = {"id": deletion.id, "label": deletion.label, "node_type": deletion.node_type}
        logged_node = {name: value for name, value in logged_fields.items() if value is not None}
        return self.known_nodes.get(deletion.id, logged_node)


def _is_created_marked(loss: ObservedLoss) -> bool:
    """Return whether the first dump that holds a new node shows it with a deletion mark."""
    change = loss.change
    return bool(change and change.kind == "deleted" and change.after and len(loss.node) > len(change.node))


def _has_common_caller(search: SearchCompleted, deletion: NodeForgotten) -> bool:
    """Return whether the two calls share a function other than the outermost, which is a thread's entry point."""
    return not set(search.stack[:-1] or search.stack).isdisjoint(deletion.stack)


def _attribute_to_http_deletes(losses: list[ObservedLoss], events: Sequence[TapEvent]) -> list[ObservedLoss]:
    """Give each deletion on the engram server the stack of the call that requested it."""
    request_by_node_id = {
        event.url.rpartition("/")[2].partition("?")[0]: event for event in events if isinstance(event, HttpDeleteSent)
    }
    tapped_ids = _get_ids_seen_by(losses, "tap")
    attributed = []
    for loss in losses:
        request = request_by_node_id.get(loss.id)
        if request and loss.kind == "deleted" and loss.is_seen_only_by("engram") and loss.id not in tapped_ids:
            loss = replace(loss, stack=request.stack, virtual_time=request.virtual_time)
        attributed.append(loss)
    return attributed


def _attribute_to_builtins(losses: list[ObservedLoss], events: Sequence[TapEvent]) -> list[ObservedLoss]:
    """Give each deletion that the tap did not see individually the builtin during which the node count fell."""
    drops = [event for event in events if isinstance(event, NodesDropped)]
    if not drops:
        return losses
    tapped_ids = _get_ids_seen_by(losses, "tap")
    untapped_ids = {loss.id for loss in losses if _is_local_deletion(loss)} - tapped_ids
    # If more nodes are missing than the count fell by, the rest may never have been loaded.
    is_count_explained = len(untapped_ids) <= sum(drop.node_count for drop in drops)
    attributable_ids = untapped_ids if is_count_explained else _get_ids_seen_by(losses, "log")
    attributed = []
    for loss in losses:
        if _is_local_deletion(loss) and loss.id in untapped_ids:
            loss = _attribute_to_drops(loss, drops, loss.id in attributable_ids)
        attributed.append(loss)
    return attributed


def _attribute_to_drops(loss: ObservedLoss, drops: Sequence[NodesDropped], is_attributable: bool) -> ObservedLoss:
    loss = replace(loss, virtual_time=drops[-1].virtual_time)
    if not is_attributable:
        return loss
    callers = {(drop.builtin, drop.stack) for drop in drops}
    builtins = " or ".join(dict.fromkeys(drop.builtin for drop in drops))
    return replace(loss, stack=drops[0].stack if len(callers) == 1 else (), enclosing_builtins=builtins)


def _is_local_deletion(loss: ObservedLoss) -> bool:
    return loss.kind == "deleted" and not loss.is_seen_only_by("engram")


def _get_ids_seen_by(losses: Sequence[ObservedLoss], witness: str) -> set[str]:
    return {loss.id for loss in losses if witness in loss.witnesses}
