"""Tell the values that describe a store file from the data in its tables.

Only a scalar can be file metadata. A list is data whatever its name, and an object is classified leaf by leaf.
"""

import re
from typing import Any

from verify.runtime.nodes import FieldRole, classify_field, normalize_key, parse_timestamp

_GRAPH_SECTION_KEYS = ("nodes", "edges")
_HEADER_KEY_PATTERN = re.compile(r"_?(file_|snapshot_|store_)?(meta(data)?|header|footer|trailer|info)")
# Objects that describe one property of the file, such as "checksum": {"algorithm": "crc32", "value": "9f"}.
_DESCRIPTOR_KEY_PATTERN = re.compile(
    r"stats|version|format|schema|generator|runtime|writer|checksum|digest|hash|(emb|vec)\w*_model"
)
_DESCRIPTOR_TEXT_KEYS = ("name", "id", "value", "algo", "algorithm", "provider")


def is_file_metadata(path: tuple[str, ...], value: Any) -> bool:
    """Return whether `value` describes the file. `path` holds its keys from the top level, through objects only."""
    keys = [normalize_key(key) for key in (path[0].rpartition(".")[2], *path[1:])]
    if keys[0] in _GRAPH_SECTION_KEYS:
        return True  # a count, or the malformed entries that remain when the nodes and edges have been decoded
    if not _is_scalar(value):
        return False
    if any(map(_DESCRIPTOR_KEY_PATTERN.fullmatch, keys[:-1])) and _is_descriptor_member(keys, value):
        return True
    if classify_field(keys[-1], is_file_scalar=True) is not FieldRole.FILE_METADATA:
        return False
    if len(keys) == 1 or _is_header_key(keys[0]):
        return True
    return len(keys) == 2 and not _is_named_text(keys[-1], value)


def _is_scalar(value: Any) -> bool:
    """Return False for a list or an object, including one that is encoded as JSON in a string."""
    if isinstance(value, str):
        return not value.lstrip().startswith(("[", "{"))
    return not isinstance(value, list | dict)


def _is_header_key(key: str) -> bool:
    return bool(_HEADER_KEY_PATTERN.fullmatch(key) or _DESCRIPTOR_KEY_PATTERN.fullmatch(key))


def _is_descriptor_member(keys: list[str], value: Any) -> bool:
    return _is_header_key(keys[0]) and (not isinstance(value, str) or keys[-1] in _DESCRIPTOR_TEXT_KEYS)


def _is_named_text(key: str, value: Any) -> bool:
    """Return whether this is a text such as `last_name`, whose key only resembles `last_save` or `next_id`."""
    if not key.startswith(("last", "next")) or key.endswith("_id"):
        return False
    return isinstance(value, str) and parse_timestamp(value) is None
