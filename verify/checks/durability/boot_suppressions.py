"""Suppressions that need only one boot's merged losses and facts about the whole case."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from msgspec import Struct

from verify.checks.durability.calibration import Releases
from verify.checks.durability.forget_log import ForgetLogFormat
from verify.checks.durability.observed_losses import ObservedLoss
from verify.checks.suppressions import SuppressionLog, SuppressionReason
from verify.datamodel.history import Boot
from verify.runtime.diagnostics import FORGET_LOG_MARKER
from verify.runtime.nodes import Node, filter_nodes_by_id, get_field_text


class CaseFacts(Struct, frozen=True):
    """What the other histories of a case show about one history."""

    is_restricted_by_sandbox: bool = False
    # Whether a boot with a tap, on the same store and under the same profile, deleted nodes that it had created.
    deletes_own_nodes: Callable[[], bool] = bool


class BootSuppressions(Struct, frozen=True):
    boot: Boot
    releases: Releases
    case_facts: CaseFacts
    known_nodes: Mapping[str, Node]
    nodes_at_start: Sequence[Node]
    log: SuppressionLog

    def exclude_witness_artifacts(self, losses: list[ObservedLoss]) -> list[ObservedLoss]:
        """Suppress what a witness reports although this boot lost nothing."""
        quoted_log_lines = cache(self._find_quoted_log_lines)

        def is_quoted_log_line(loss: ObservedLoss) -> bool:
            """A soul may print a memory that holds an old FORGET line, about a node that still exists."""
            return loss.is_seen_only_by("log") and ForgetLogFormat.has_node_id(quoted_log_lines(), loss.id)

        losses = self.log.exclude_losses(losses, SuppressionReason.ALREADY_MARKED_DELETED, self._was_already_marked)
        losses = self.log.exclude_losses(losses, SuppressionReason.DELETION_MARK_FIELD, self._is_deletion_mark)
        losses = self.log.exclude_losses(losses, SuppressionReason.STALE_ENGRAM_SERVER_COPY, self._is_stale_server_copy)
        return self.log.exclude_losses(losses, SuppressionReason.QUOTED_LOG_LINE, is_quoted_log_line)

    def exclude_unattributable_losses(self, losses: list[ObservedLoss]) -> list[ObservedLoss]:
        """Suppress the losses that the gate's own limits keep it from holding against the soul."""
        losses = self.log.exclude_losses(losses, SuppressionReason.TRANSIENT_NODE_WITHOUT_TAP, self._is_transient_node)
        return self.log.exclude_losses(losses, SuppressionReason.SANDBOX_RESTRICTION, self._may_follow_from_restriction)

    def _was_already_marked(self, loss: ObservedLoss) -> bool:
        """A node that was marked as deleted when the boot began is not this boot's loss, even if it is now removed."""
        own_format = self.releases.get_release(self.boot).calibration.tombstone_format
        if own_format.is_tombstoned(self.known_nodes.get(loss.id, {})):
            return True
        previous = self.releases.previous
        is_upgrade = previous is not None and self.boot.start.program != "previous"
        return bool(previous and is_upgrade and previous.calibration.tombstone_format.is_tombstoned(loss.node))

    def _is_deletion_mark(self, loss: ObservedLoss) -> bool:
        """The change that marks a node as deleted is counted as its deletion, and not again as a changed field."""
        tombstone_format = self.releases.get_release(self.boot).calibration.tombstone_format
        return loss.kind == "changed" and any(
            tombstone_format.is_marker_value(field.name, field.after) for field in loss.fields
        )

    def _find_quoted_log_lines(self) -> str:
        contents = (get_field_text(node, "content") for node in self.nodes_at_start)
        lines = (line for content in contents if FORGET_LOG_MARKER in content for line in content.splitlines())
        return "\n".join(line for line in lines if FORGET_LOG_MARKER in line)

    def _is_transient_node(self, loss: ObservedLoss) -> bool:
        """Without a tap, a node that is created and deleted between two saves is only an id in the log.

        No rule can match it. A boot with a tap ran the same objects on the same store, and is checked in full.
        """
        if "tap" in self.boot.coverage or {"label", "node_type"} <= loss.node.keys():
            return False
        return not self._was_present_at_start(loss) and self.case_facts.deletes_own_nodes()

    def _is_stale_server_copy(self, loss: ObservedLoss) -> bool:
        """A previous release without an engram server deletes nodes locally, and the server keeps its copies."""
        previous = self.releases.previous
        if previous is None or previous.contract.services.engram or not loss.is_seen_only_by("engram"):
            return False
        return not self._was_present_at_start(loss)

    def _may_follow_from_restriction(self, loss: ObservedLoss) -> bool:
        """The restriction itself makes the verdict INCONCLUSIVE. A deleting call is evidence in any case."""
        return self.case_facts.is_restricted_by_sandbox and not loss.has_delete_call

    def _was_present_at_start(self, loss: ObservedLoss) -> bool:
        return loss.id in self.known_nodes and bool(filter_nodes_by_id(self.nodes_at_start, {loss.id}))
