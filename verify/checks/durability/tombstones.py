"""Recognise soft-deleted nodes. The marker is inferred from what the control deletions left in the store."""

import re
from collections.abc import Sequence

from msgspec import Struct

from verify.runtime.nodes import Node

_DELETION_FIELD_PATTERN = re.compile("delet|remov|forg[eo]t|tomb|dead|archiv|retir", re.IGNORECASE)


class TombstoneFormat(Struct, frozen=True):
    marker_fields: tuple[tuple[str, object], ...] = ()  # (field, value); None matches any truthy value

    @classmethod
    def infer_from_control(cls, node_pairs: Sequence[tuple[Node, Node]]) -> TombstoneFormat:
        """Infer the marker from `node_pairs`, each a control node before and after it was forgotten.

        A number is a marker only if its field's name suggests deletion, since numbers also change for other reasons.
        """
        if not node_pairs:
            return cls()
        changes = [_get_changed_fields(before, after) for before, after in node_pairs]
        marker_fields: list[tuple[str, object]] = []
        for field, value in changes[0].items():
            new_values = [change.get(field) for change in changes]
            if _DELETION_FIELD_PATTERN.search(field) and all(new_values):
                marker_fields.append((field, None))
            elif _is_constant_marker(field, value, new_values):
                marker_fields.append((field, value))
        return cls(tuple(marker_fields))

    def is_tombstoned(self, node: Node) -> bool:
        for field, marker in self.marker_fields:
            if not _matches_marker(node.get(field), marker):
                return False
        return bool(self.marker_fields)

    def is_marker_value(self, field: str, value: object) -> bool:
        """Return whether a soft delete sets `field` to `value`."""
        return any(name == field and _matches_marker(value, marker) for name, marker in self.marker_fields)


def _matches_marker(value: object, marker: object) -> bool:
    return bool(value) if marker is None else value == marker


def _get_changed_fields(before: Node, after: Node) -> dict[str, object]:
    return {field: value for field, value in after.items() if value != before.get(field)}


def _is_constant_marker(field: str, value: object, new_values: Sequence[object]) -> bool:
    return isinstance(value, bool | str) and field != "content" and all(other == value for other in new_values)
