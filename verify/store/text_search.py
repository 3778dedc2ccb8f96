"""Search a store for a text, in each form in which a soul may store one."""

import json
from collections.abc import Iterable

from verify.runtime.nodes import Node, get_field_text
from verify.store.snapshot import Store

_MIN_CHUNKED_LENGTH = 1000  # a soul does not split a shorter text across nodes


def has_stored_text(store: Store, text: str) -> bool:
    if any(has_node_text(node, text) for node in reversed(store.nodes)):
        return True
    if len(text) < _MIN_CHUNKED_LENGTH:
        return False
    return _is_stored_in_chunks(text, (get_field_text(node, "content") for node in store.nodes))


def has_node_text(node: Node, text: str) -> bool:
    """Return whether a field contains `text`, or the content is JSON with a string that contains it."""
    content = get_field_text(node, "content")
    if text in content or any(text in string for value in node.values() for string in _get_strings(value)):
        return True
    if "\\" not in content or len(content) < len(text):
        return False
    try:
        return text in json.loads(f'"{_escape_bare_quotes(content)}"', strict=False)
    except ValueError:
        return json.dumps(text, ensure_ascii=False)[1:-1] in content


def _get_strings(value: object) -> list[str]:
    if isinstance(value, list) and value and isinstance(value[0], str):
        return list(map(str, value))
    return [value] if isinstance(value, str) else []


def _escape_bare_quotes(content: str) -> str:
    """Return `content` as the body of one JSON string, with its existing escapes intact."""
    return "\\\\".join(part.replace('\\"', '"').replace('"', '\\"') for part in content.split("\\\\"))


def _is_stored_in_chunks(text: str, contents: Iterable[str]) -> bool:
    """Allow for chunks that overlap, and for chunks that end at any character."""
    words = set(text.split())
    chunks = [content for content in contents if not words.isdisjoint(content[:_MIN_CHUNKED_LENGTH].split())]
    return len(chunks) > 1 and words <= {*"".join(chunks).split(), *" ".join(chunks).split()}
