"""The state of each record of a store: whether a later boot must still have it.

    Event                                                           State of the record
    --------------------------------------------------------------  -------------------
    It is in the initial store, on disk, or was loaded by a boot    REQUIRED
    An acknowledged request wrote it                                REQUIRED
    It exists in memory only                                        INDETERMINATE
    A timer, or a request that was not acknowledged, changed it     INDETERMINATE
    An acknowledged request removed it, or a rule allowed its loss  RELEASED
    It was lost, and no rule allows that                            LOST

Invariants:

- Only a record that changed has an entry, so the cost follows the changes and not the store's size. The first and
  third rows need none: `StoreViews.is_persisted_record_lost` decides between them when a record is missing.
- An acknowledged record that becomes INDETERMINATE may have any value that it held since the acknowledgement, and no
  earlier one.
- Memory and disk can show one loss in different boots. `stale_views` names those that have yet to show it, so that it
  is counted once.
- The first dump of a fault-free boot is the truth about the home. It ends every state that it has verified.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from verify.checks.durability.observed_losses import LossKey
from verify.contract.model import Route
from verify.store.compare import Change, FieldChange
from verify.store.snapshot import Store

type View = Literal["memory", "disk"]


class RecordState(Enum):
    REQUIRED = auto()
    INDETERMINATE = auto()
    RELEASED = auto()
    LOST = auto()


class Record(Struct, frozen=True):
    state: RecordState
    request: Route | None = None  # the acknowledged request that last wrote or removed it
    acceptable_stores: tuple[Store, ...] = ()  # INDETERMINATE: the dumps whose value it may return to
    removal: Change | None = None  # the acknowledged removal, which a restart must not undo
    numeric_changes: tuple[FieldChange, ...] = ()  # acknowledged changes, which a restart must not undo
    stale_views: frozenset[View] = frozenset()


_UNPERSISTED = Record(RecordState.INDETERMINATE)


class RecordTable:
    def __init__(self) -> None:
        self._records: dict[LossKey, Record] = {}
        self.has_acknowledged_writes = False

    def get_record(self, key: LossKey) -> Record:
        """Return the entry for `key`. The fields and edges of an acknowledged new node are required with it.

        Without an entry the record is INDETERMINATE here, and REQUIRED only if `StoreViews` finds it persisted.
        """
        record = self._records.get(key)
        if record and record.request:
            return record
        for node_id in (key.node_id, key.edge_target):
            node_record = self._records.get(LossKey("deleted", node_id))
            if node_record and node_record.request:
                return replace(record or _UNPERSISTED, state=RecordState.REQUIRED, request=node_record.request)
        return record or _UNPERSISTED

    def iter_acknowledged_records(self) -> Iterator[tuple[LossKey, Route, Record]]:
        for key, record in self._records.items():
            if record.request:
                yield key, record.request, record

    def acknowledge_write(self, key: LossKey, request: Route, numeric_changes: Iterable[FieldChange] = ()) -> None:
        self._records[key] = Record(RecordState.REQUIRED, request, numeric_changes=tuple(numeric_changes))
        self.has_acknowledged_writes = True

    def acknowledge_removal(self, key: LossKey, request: Route, removal: Change | None) -> None:
        self._records[key] = Record(RecordState.RELEASED, request, removal=removal)
        self.has_acknowledged_writes = True

    def mark_indeterminate(self, key: LossKey, previous_memory: Store) -> None:
        """Record that `key` changed without an acknowledgement from the value that it has in `previous_memory`."""
        record = self.get_record(key)
        if record.request:
            acceptable_stores = (*record.acceptable_stores, previous_memory)
            self._records[key] = replace(record, state=RecordState.INDETERMINATE, acceptable_stores=acceptable_stores)

    def count_loss(self, key: LossKey, is_allowed: bool, stale_views: Iterable[View]) -> None:
        """Record that the loss of the value that `key` had was evaluated, and has yet to show in `stale_views`."""
        record = self._records.get(key, _UNPERSISTED)
        state = RecordState.RELEASED if is_allowed else RecordState.LOST
        if record.request and record.state is not RecordState.RELEASED and key.field:
            state = record.state  # the old value is gone, and the acknowledged new one is still required
        self._records[key] = replace(record, state=state, stale_views=record.stale_views.union(stale_views))

    def is_required_by_request(self, key: LossKey) -> bool:
        record = self._records.get(key, _UNPERSISTED)
        return record.state is RecordState.REQUIRED

    def reset_after_clean_load(self, is_still_on_disk: Callable[[LossKey], bool]) -> None:
        """Drop every entry, except the losses that the store's file does not show yet, as when it has a journal."""
        self.has_acknowledged_writes = False
        self._records = {
            key: Record(_get_counted_state(record), stale_views=record.stale_views)
            for key, record in self._records.items()
            if "disk" in record.stale_views and is_still_on_disk(key)
        }


def _get_counted_state(record: Record) -> RecordState:
    return RecordState.LOST if record.state is RecordState.LOST else RecordState.RELEASED
