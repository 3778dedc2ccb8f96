"""Split JSON into its members without decoding them, and serialize them again.

Invariants:
- A member that is not edited keeps its bytes, and a container that is not edited serializes to the same object.
- `set_value` and `insert_members` take effect at serialization, so neither changes the index of a member.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import repeat
from typing import cast

import msgspec
from msgspec import Raw

from verify.store.lenient_json import MAX_NESTING_DEPTH, StoreParseError, encode_json, parse_json

RawJson = bytes | Raw
type RawMember = tuple[str | None, RawJson]  # with its key, if it is in an object

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_NON_BRACKET_TEMPLATE = rb'(?:[^][{}"]++|%b%%b)*+' % _STRING
# Skips to the next bracket. For speed, it also skips whole containers that have no nested container.
_FLAT_CONTENT_PATTERN = re.compile(_NON_BRACKET_TEMPLATE % (rb"|[{\[]%b[]}]" % (_NON_BRACKET_TEMPLATE % b"")), re.S)
_SCALAR_PATTERN = re.compile(rb'%b|[^][{}",:\s]++' % _STRING, re.S)
_KEY_PATTERN = re.compile(rb"(%b)(\s*:\s*)" % _STRING, re.S)
_OPENING_PATTERN = re.compile(rb"\s*([{\[]?)(\s*)")
_SEPARATOR_PATTERN = re.compile(rb"\s*(,?)\s*")
_STRING_OR_BRACKET_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)|[][{}]', re.S)
_CLOSING_BRACKETS = frozendict({b"[": b"]", b"{": b"}"})
_LIST_DECODER = msgspec.json.Decoder(list[Raw])
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, Raw])
_MAX_RECORD_LIST_DEPTH = 3  # as in {"graph": {"nodes": [...]}}
_KEYED_RECORD_DEPTH = 2  # as in {"nodes": {"id": ...}}
_MAX_SUFFIX_LENGTH = 256  # the closing bracket with the whitespace around it


class RawContainer:
    """A list, an object, or a file of JSON Lines."""

    def __init__(
        self,
        raw_json: RawJson,
        values: list[RawJson] | None,
        keys: list[str] | None = None,
        is_json_lines: bool = False,
    ):
        self.raw_json = raw_json
        self.keys = keys
        self.is_json_lines = is_json_lines
        if values is not None:
            self.values = values
        self._children: dict[int, RawContainer | None] = {}
        self._insertions: dict[int, list[RawMember]] = defaultdict(list)
        self._is_edited = False

    @cached_property
    def values(self) -> list[RawJson]:
        """Split a list lazily, since the decoder may already have cached it by the hash of its bytes."""
        with suppress(ValueError, RecursionError):
            return cast(list[RawJson], _LIST_DECODER.decode(self.raw_json))
        return _scan_container(self.raw_json).values

    @property
    def members(self) -> list[RawMember]:
        return list(zip(self.keys or repeat(None), self.values, strict=False))

    def get_child(self, index: int) -> RawContainer | None:
        """Return the member at `index` as a container, whose edits are serialized with this one."""
        if index not in self._children:
            self._children[index] = split_container(self.values[index])
        return self._children[index]

    def preserve_duplicate_keys(self) -> None:
        """Split the object again, since msgspec keeps only the last member of each key."""
        scanned = _scan_container(self.raw_json)
        self.keys = scanned.keys
        self.values = scanned.values
        self._children = {}

    def replace_members(self, members: Iterable[RawMember]) -> None:
        members = list(members)
        if self.keys is not None:
            self.keys = [key or "" for key, _ in members]
        self.values = [value for _, value in members]
        self._children = {}
        self._is_edited = True

    def set_value(self, index: int, value: RawJson) -> None:
        """Replace the member at `index`. An empty `value` removes it."""
        self.values[index] = value
        self._is_edited = True
        self._children.pop(index, None)

    def insert_members(self, index: int, members: Iterable[RawMember]) -> None:
        self._insertions[index] += members
        self._is_edited = True

    def set_member(self, key: str, value: RawJson) -> int:
        """Replace or append the member named `key`, and return its index."""
        assert self.keys is not None
        if key not in self.keys:
            self.keys = [*self.keys, key]
            self.values = [*self.values, value]
        index = self.keys.index(key)
        self.set_value(index, value)
        return index

    def serialize_members(self) -> RawJson:
        child_texts = {index: child.serialize_members() for index, child in self._children.items() if child}
        if not self._is_edited and all(text is self.values[index] for index, text in child_texts.items()):
            return self.raw_json
        members: list[RawMember] = []
        for index, (key, value) in enumerate(self.members):
            members += self._insertions.get(index, ())
            if len(value):
                members.append((key, child_texts.get(index, value)))
        members += self._insertions.get(len(self.values), ())
        return self._join_members(members)

    def _join_members(self, members: list[RawMember]) -> bytes:
        """Use the whitespace of the original first member, since a runtime may read the file line by line."""
        values = [value for _, value in members]
        if self.is_json_lines:
            return b"\n".join([*values, b""])
        view = memoryview(self.raw_json)
        opening = _match_at(_OPENING_PATTERN, view, 0)
        first_key = None
        if self.keys is not None:
            first_key = _KEY_PATTERN.match(view, opening.end())
            colon = first_key[2] if first_key else b":"
            values = [b"".join((encode_json(key), colon, value)) for key, value in members]
        first_value_end = _find_value_end(view, (first_key or opening).end())
        first_separator = _match_at(_SEPARATOR_PATTERN, view, first_value_end or opening.end())
        separator = first_separator[0] if first_separator[1] else b"," + opening[2]
        return b"".join((opening[0], separator.join(values), _get_suffix(view, is_empty=not first_value_end)))


def split_container(text: RawJson) -> RawContainer | None:
    """Return None if `text` is neither a list nor an object."""
    bracket = _match_at(_OPENING_PATTERN, memoryview(text), 0)[1]
    if not bracket:
        return None
    if bracket == b"[":
        return RawContainer(text, None)
    with suppress(ValueError, RecursionError):
        members = _OBJECT_DECODER.decode(text)
        return RawContainer(text, list(members.values()), list(members))
    return _scan_container(text)


def split_json_lines(data: bytes) -> RawContainer | None:
    """Return None unless `data` is a sequence of objects, of which at least the first is complete."""
    view = memoryview(data)
    values: list[RawJson] = []
    offset = _match_at(_SEPARATOR_PATTERN, view, 0).end()
    while data[offset : offset + 1] == b"{":
        end = _find_line_end(data, offset)
        if end:
            values.append(Raw(view[offset:end]))
            offset = _match_at(_SEPARATOR_PATTERN, view, end).end()
        elif values:
            raise StoreParseError(f"it is cut short (in line {len(values) + 1})", is_truncated=True)
        else:
            return None
    if not values or offset < len(data):
        return None
    return RawContainer(data, values, is_json_lines=True)


def close_truncated_json(data: bytes) -> bytes | None:
    """Return truncated JSON, closed after its last complete record. Return None if `data` is not truncated JSON."""
    closing_brackets: list[bytes] = []
    end_by_depth: dict[int, int] = {}  # the offset after the latest bracket that led to each depth
    for token in _STRING_OR_BRACKET_PATTERN.finditer(data):
        character = data[token.start() : token.start() + 1]
        if character == b'"':
            continue
        if character in _CLOSING_BRACKETS:
            closing_brackets.append(_CLOSING_BRACKETS[character])
        elif not closing_brackets or closing_brackets.pop() != character:
            return None
        if len(closing_brackets) > MAX_NESTING_DEPTH:
            return None
        end_by_depth[len(closing_brackets)] = token.end()
    if not closing_brackets:
        return None
    if 0 in end_by_depth:  # JSON Lines
        return data[: end_by_depth[0]]
    depth = _get_record_depth(closing_brackets)
    return data[: end_by_depth[depth]] + b"".join(reversed(closing_brackets[:depth]))


def _get_record_depth(closing_brackets: list[bytes]) -> int:
    """Return the depth of the outermost list or, without one, of an object that is keyed by id."""
    if b"]" in closing_brackets[:_MAX_RECORD_LIST_DEPTH]:
        return closing_brackets.index(b"]") + 1
    return min(len(closing_brackets), _KEYED_RECORD_DEPTH)


def _get_suffix(view: memoryview, is_empty: bool) -> bytes:
    """Return the bytes of a container that follow its last member."""
    tail = bytes(view[-_MAX_SUFFIX_LENGTH:])
    if is_empty:
        return tail.lstrip()[1:].lstrip()
    return tail[len(tail.rstrip()[:-1].rstrip()) :]


def _find_line_end(data: bytes, offset: int) -> int:
    """Return the end offset of the object at `offset`, or 0. The fast path is for valid JSON that fills one line."""
    newline_offset = data.find(b"\n", offset)
    line = data[offset : newline_offset if newline_offset > 0 else None].rstrip()
    try:
        msgspec.json.decode(line, type=Raw)
    except ValueError, RecursionError:
        return _find_value_end(memoryview(data), offset)
    return offset + len(line)


def _scan_container(text: RawJson) -> RawContainer:
    """Split what msgspec rejects, more slowly. Errors inside a member are found when that member is decoded."""
    view = memoryview(text)
    values: list[RawJson] = []
    opening = _match_at(_OPENING_PATTERN, view, 0)
    keys: list[str] | None = [] if opening[1] == b"{" else None
    closing_bracket = _CLOSING_BRACKETS[opening[1]]
    offset = opening.end()
    expects_member = view[offset : offset + 1] != closing_bracket
    while expects_member:
        if keys is not None:
            key = _KEY_PATTERN.match(view, offset)
            if not key:
                break
            keys.append(parse_json(key[1]))
            offset = key.end()
        end = _find_value_end(view, offset)
        if not end:
            break
        values.append(Raw(view[offset:end]))
        separator = _match_at(_SEPARATOR_PATTERN, view, end)
        offset = separator.end()
        expects_member = bool(separator[1])
    if expects_member or bytes(view[offset:]).rstrip() != closing_bracket:
        raise StoreParseError("it is not valid JSON")
    return RawContainer(text, values, keys)


def _find_value_end(view: memoryview, offset: int) -> int:
    """Return the end offset of the value at `offset`, or 0 if there is no complete value."""
    if scalar := _SCALAR_PATTERN.match(view, offset):
        return scalar.end()
    depth = 0
    while offset < len(view) and view[offset] in b"[]{}" and depth <= MAX_NESTING_DEPTH:
        depth += 1 if view[offset] in b"[{" else -1
        if depth <= 0:
            return 0 if depth else offset + 1
        offset = _match_at(_FLAT_CONTENT_PATTERN, view, offset + 1).end()
    return 0


def _match_at(pattern: re.Pattern[bytes], view: memoryview, offset: int) -> re.Match[bytes]:
    match = pattern.match(view, offset)
    assert match, "the pattern must also match the empty string"
    return match
