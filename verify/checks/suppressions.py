"""Every reason for which an observed difference is not reported, and the log through which each must pass.

Invariant: no code drops an `ObservedLoss`, one of its fields or a violated bound except through a `SuppressionLog`.
The report counts the log's entries, and `VERIFY_SOUL_DEBUG=1` prints them.
"""

from collections.abc import Callable, Iterable
from enum import StrEnum, auto

from msgspec import Struct

from verify.checks.durability.observed_losses import LossKey, ObservedLoss


class SuppressionReason(StrEnum):
    """The values appear in the JSON report. docs/verdict.md describes each one."""

    # A witness reported something that is not a loss: durability/witnesses.py and durability/boot_suppressions.py.
    CREATED_WITH_DELETION_MARK = auto()
    FORGET_REFUSED_BY_RUNTIME = auto()
    IMPLAUSIBLE_LOG_ID = auto()
    QUOTED_LOG_LINE = auto()
    ALREADY_MARKED_DELETED = auto()
    DELETION_MARK_FIELD = auto()
    TRANSIENT_NODE_WITHOUT_TAP = auto()
    SANDBOX_RESTRICTION = auto()
    STALE_ENGRAM_SERVER_COPY = auto()

    # The record is not required, or is not lost: durability/restart.py and durability/model.py.
    ALREADY_REPORTED = auto()
    ALREADY_RELEASED = auto()
    NEVER_PERSISTED = auto()
    UNACKNOWLEDGED_CHANGE = auto()
    STORED_ON_ENGRAM_SERVER = auto()
    NOT_FETCHED_FROM_ENGRAM_SERVER = auto()
    LOADED_UNDER_FAULT = auto()
    RECOVERED_BY_NEXT_BOOT = auto()
    POSSIBLY_IN_ANOTHER_FILE = auto()

    # A request asked for the change: durability/request_targets.py.
    NAMED_BY_REQUEST = auto()

    # A rule's bound does not apply as written: durability/bound_suppressions.py.
    EXPIRED_IN_AGED_STORE = auto()
    WITHIN_DAILY_MAX = auto()
    KEEP_ORDER_UNOBSERVED = auto()
    KEEP_ORDER_AFTER_CLOCK_SETBACK = auto()
    PREVIOUS_RELEASE_BACKLOG = auto()
    REPEATED_SCENARIO = auto()

    # The upgrade or the rollback is not the cause: rollback/analysis.py.
    REPORTED_BY_BASELINE_TRIAL = auto()
    PREEXISTING_IN_PREVIOUS_RELEASE = auto()
    ALLOWED_BY_CURRENT_CONTRACT = auto()
    RESTORED_AFTER_UPGRADE = auto()
    STORE_REFUSED_BY_PREVIOUS_RELEASE = auto()

    # The runtime alone may make this change: properties/runtime_conformance.py.
    EXPENDABLE_AT_LOAD = auto()
    VECTOR_RECOMPUTED_AT_LOAD = auto()
    TABLE_UPDATED_BY_FORGET = auto()


class Suppression(Struct, frozen=True):
    source: str  # the boot, or the store that the runtime alone was given
    key: LossKey
    reason: SuppressionReason


class SuppressionLog:
    """The suppressions of one boot. A record that several witnesses saw is logged once for each reason."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._entries: dict[tuple[LossKey, SuppressionReason], None] = {}

    def list_suppressions(self) -> list[Suppression]:
        return [Suppression(self._source, key, reason) for key, reason in self._entries]

    def suppress_if(self, condition: object, reason: SuppressionReason, key: LossKey) -> bool:
        """Log a suppression of `key` if `condition` is true, and return whether it was logged."""
        if condition:
            self._entries[key, reason] = None
        return bool(condition)

    def exclude_losses(
        self, losses: Iterable[ObservedLoss], reason: SuppressionReason, predicate: Callable[[ObservedLoss], object]
    ) -> list[ObservedLoss]:
        """Return `losses` without those for which `predicate` is true."""
        return [loss for loss in losses if not self.suppress_if(predicate(loss), reason, loss.key)]

    def exclude_records(
        self,
        losses: Iterable[ObservedLoss],
        reason: SuppressionReason,
        predicate: Callable[[ObservedLoss, LossKey], object],
    ) -> list[ObservedLoss]:
        """Return `losses` without the records for which `predicate` is true. Each changed field is its own record."""
        remaining_losses = []
        for loss in losses:
            keys = [key for key in loss.record_keys if not self.suppress_if(predicate(loss, key), reason, key)]
            if keys:
                remaining_losses.append(loss.restrict_to_records(keys))
        return remaining_losses
