"""Dotted paths into a JSON response, as written in `fields`, `equals` and `save`."""

from typing import Any

MISSING_FIELD = sentinel("MISSING_FIELD")


def get_field_at_path(value: Any, path: str) -> Any:
    """Return the field at a `path` such as "nodes.0.id", or MISSING_FIELD. A key that contains dots has precedence."""
    if isinstance(value, dict) and path in value:
        return value[path]
    key, _, remaining_path = path.partition(".")
    if isinstance(value, dict) and key in value:
        child = value[key]
    elif isinstance(value, list) and key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value):
        child = value[int(key)]
    else:
        return MISSING_FIELD
    return get_field_at_path(child, remaining_path) if remaining_path else child


def is_empty_value(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is MISSING_FIELD or value in (None, [], {})
