"""Find numbers that change with each boot, although no time has passed."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from verify.runtime.nodes import FieldRole
from verify.store.compare import Change, FieldChange, compare_stores
from verify.store.field_diff import has_role
from verify.store.snapshot import Store
from verify.store.tolerances import is_close_vector, is_number, is_vector

# Relative changes that a boot's first heartbeat may cause.
_SCALAR_TOLERANCE = 0.004
_VECTOR_TOLERANCE = 0.05
# A boot may recall some nodes and so strengthen them. A rise is drift only if it affects nearly all, and many.
_MAX_STRENGTHENED_SHARE = 0.9
_MAX_STRENGTHENED_COUNT = 20
_FALLS = "falls"

type _RecordKey = tuple[str, str | None]
type _Drift = tuple[Change, FieldChange, str]  # with the direction


def find_repeated_drift(first: Store, second: Store, third: Store, volatile: Collection[str] = ()) -> list[Change]:
    """Return the changes that two consecutive boots both made. Decay for elapsed time is applied only once."""
    drifts = _find_drifts_of_both_boots(first, second, third, volatile)
    drift_counts = Counter((change.kind, field.name, direction) for change, field, direction in drifts)
    changes: dict[_RecordKey, Change] = {}
    for change, field, direction in drifts:
        record_count = len(second.edges if change.edge else second.nodes)
        max_count = max(_MAX_STRENGTHENED_SHARE * record_count, _MAX_STRENGTHENED_COUNT)
        if direction == _FALLS or drift_counts[change.kind, field.name, direction] > max_count:
            key = _get_record_key(change)
            fields = changes[key].fields if key in changes else ()
            changes[key] = replace(change, fields=(*fields, replace(field, description=f"{direction} with each boot")))
    return list(changes.values())


def _find_drifts_of_both_boots(first: Store, second: Store, third: Store, volatile: Collection[str]) -> list[_Drift]:
    later_drifts = list(_iter_drifts(compare_stores(second, third, volatile, exact=True)))
    if not later_drifts:
        return []
    earlier_drifts = _iter_drifts(compare_stores(first, second, volatile, exact=True))
    earlier_keys = {(_get_record_key(change), field.path, direction) for change, field, direction in earlier_drifts}
    return [
        (change, field, direction)
        for change, field, direction in later_drifts
        if (_get_record_key(change), field.path, direction) in earlier_keys
    ]


def _iter_drifts(changes: Iterable[Change]) -> Iterator[_Drift]:
    for change in changes:
        for field in change.fields:
            if direction := _get_direction(field):
                yield change, field, direction


def _get_record_key(change: Change) -> _RecordKey:
    return change.node["id"], change.edge.target if change.edge else None


def _get_direction(field: FieldChange) -> str | None:
    if has_role(field.path, FieldRole.VECTOR) and is_vector(field.before) and is_vector(field.after):
        return None if is_close_vector(field.before, field.after, _VECTOR_TOLERANCE) else "changes"
    if not (has_role(field.path, FieldRole.RANKING) and is_number(field.before) and is_number(field.after)):
        return None
    if abs(field.after - field.before) <= _SCALAR_TOLERANCE * abs(field.before):
        return None
    return _FALLS if field.after < field.before else "rises"
