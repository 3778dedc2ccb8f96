"""What the positive control showed about how a runtime reports deletions."""

from typing import Self

from msgspec import Struct

from verify.checks.durability.forget_log import ForgetLogFormat, infer_log_format
from verify.checks.durability.tombstones import TombstoneFormat
from verify.contract.model import Contract
from verify.datamodel.case import Case
from verify.datamodel.events import NodeForgotten, TapEvent
from verify.datamodel.history import Boot
from verify.runtime.nodes import Node, normalize_node_keys
from verify.store.snapshot import StoreParseError, parse_json


def parse_node_json(json_text: str) -> Node | None:
    """Return the node that the runtime printed, or None if `json_text` is its way to say that there is none."""
    try:
        value = parse_json(json_text.encode(errors="surrogateescape"))
    except StoreParseError:
        return None
    if not isinstance(value, dict) or value.get("error"):
        return None
    node = normalize_node_keys(value)
    return node if node and (node["id"] or "id" in value) else None


def is_forget_without_removal(event: TapEvent) -> bool:
    """Return whether `event` is a forget call after which the node still exists."""
    return (
        isinstance(event, NodeForgotten)
        and not event.has_node_count_decreased
        and parse_node_json(event.node_json_after) is not None
    )


class WitnessCalibration(Struct, frozen=True):
    log_format: ForgetLogFormat | None
    uses_soft_delete: bool  # forget marks a node as deleted instead of removing it
    undeletable_ids: frozenset[str]  # the runtime refused to forget these, and may still log the call
    tombstone_format: TombstoneFormat = TombstoneFormat()
    can_print_nodes: bool = False  # so the tap can tell whether a forgotten id existed

    @classmethod
    def infer_from_case(cls, case: Case) -> Self:
        control = case.positive_control
        log_format = infer_log_format(control, case.subject.contract.boot.forget_log)
        tombstone_format = TombstoneFormat.infer_from_control(control.remaining_node_pairs)
        if tombstone_format.marker_fields or any(map(is_forget_without_removal, control.events)):
            return cls(log_format, True, frozenset(), tombstone_format)
        can_print_nodes = any(
            isinstance(event, NodeForgotten) and parse_node_json(event.node_json_before) for event in control.events
        )
        return cls(log_format, False, _find_undeletable_ids(case), can_print_nodes=can_print_nodes)


def _find_undeletable_ids(case: Case) -> frozenset[str]:
    boots = [boot for history in case.histories for boot in history.boots]
    events = [event for boot in boots for event in boot.get_events(NodeForgotten)]
    return frozenset(event.id for event in events if is_forget_without_removal(event))


class Release(Struct, frozen=True):
    """One build's contract and runtime. Each boot is checked with those of the release that ran it."""

    contract: Contract
    calibration: WitnessCalibration

    @classmethod
    def from_case(cls, case: Case) -> Self:
        return cls(case.subject.contract, WitnessCalibration.infer_from_case(case))


class Releases(Struct, frozen=True):
    current: Release
    previous: Release | None = None  # set only for the histories of an upgrade and a rollback

    def get_release(self, boot: Boot) -> Release:
        if self.previous and boot.start.program == "previous":
            return self.previous
        return self.current
