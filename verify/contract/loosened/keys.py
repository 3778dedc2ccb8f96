"""Compare and format contract values for loosening messages. Reports are shared, so no possible secret is shown."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from msgspec import Struct


def redact_query_string(request: str) -> str:
    path, separator, _ = request.partition("?")
    return f"{path}?..." if separator else path


def format_canonical_json(value: Any) -> str:
    """Return a JSON encoding of `value` that distinguishes `true` from `1` and ignores the order of keys."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)


def find_other_changes(before: Struct, after: Struct, handled_keys: Collection[str], prefix: str = "") -> Iterator[str]:
    """Yield every change to a key that is not in `handled_keys`, since nothing determines whether it loosens."""
    for field_name in before.__struct_fields__:
        key = prefix + field_name
        if key in handled_keys:
            continue
        old_value = getattr(before, field_name)
        new_value = getattr(after, field_name)
        if isinstance(old_value, Struct) and isinstance(new_value, Struct):
            yield from find_other_changes(old_value, new_value, handled_keys, f"{key}.")
        elif old_value != new_value:
            yield f"{key} changed"
