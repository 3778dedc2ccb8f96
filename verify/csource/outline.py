"""Split a preprocessed file into its top-level items, without parsing any function body.

Invariants:
- Any byte string has an outline. Its items are in source order and do not overlap.
- An item that is not recognized has the kind "other"; it is never omitted.
- Offsets refer to `Outline.text`, which has no line markers.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Literal

from msgspec import Struct

from verify.datamodel.result import Location

type TopLevelItemKind = Literal["function", "prototype", "object", "type", "pragma", "other"]

# The groups are the line number, the file name and the flags.
_LINE_MARKER_PATTERN = re.compile(rb'\n# (\d+) "((?:[^"\\\n]|\\.)*)"([ \d]*)(?=\n)')
_SYSTEM_HEADER_FLAGS = b" 1 3"  # 1: a file starts; 3: it is a system header
_LITERAL_REGEX = rb""""(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'"""
_PARENTHESES_REGEX = rb"\((?:[^()]++|\((?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+\))*+\)"
_BRACE_DEPTH_PER_MATCH = 6  # the regex engine skips this many levels at C speed; a Python loop counts deeper ones
_BRACE_DEPTH_CHANGES = frozendict({ord("{"): 1, ord("}"): -1})


def _compile_block_contents_pattern() -> re.Pattern[bytes]:
    regex = rb"""(?:[^{}"']++|%b)*+""" % _LITERAL_REGEX
    for _ in range(_BRACE_DEPTH_PER_MATCH):
        regex = rb"""(?:[^{}"']++|%b|\{%b\})*+""" % (_LITERAL_REGEX, regex)
    return re.compile(regex)


_BLOCK_CONTENTS_PATTERN = _compile_block_contents_pattern()
_UNTIL_BRACE_OR_SEMICOLON_PATTERN = re.compile(rb"""(?:[^{;"']++|%b)*+""" % _LITERAL_REGEX)
_ITEM_START_PATTERN = re.compile(rb"[^\s;]")
_ATTRIBUTE_PATTERN = re.compile(rb"__(?:attribute|asm)__\s*%b|__extension__" % _PARENTHESES_REGEX)
# As in `int (name)(void)`, a form that prevents macro expansion.
_PARENTHESIZED_NAME_PATTERN = re.compile(rb"^([\w\s*]+)\(\s*(\w+)\s*\)(?=\s*\()")
# The groups are the return type, the name and the parameter list.
_FUNCTION_HEAD_PATTERN = re.compile(rb"([\w\s*]*?[\s*]|)(\w+)\s*(%b)\s*" % _PARENTHESES_REGEX)
_OBJECT_HEAD_PATTERN = re.compile(rb"[\w\s*]*[\s*](\w+)\s*(?:\[[^\]]*\]\s*)*")
_TYPE_DECLARATION_PATTERN = re.compile(
    rb"\s*(?:(?:typedef|extern|_Static_assert)\b|(?:struct|union|enum)\s*\w*\s*(?:\{.*\})?\s*$)", re.S
)
_WRAPPABLE_TYPE_PATTERN = re.compile(
    rb"\s*(?:extern )?(?:const )?(?:el_val_t|int64_t|long long|long|int|char\s*\*)\s*\w*\s*"
)
# A table for `bytes.translate` that replaces each byte that cannot be part of an identifier with a space.
_IDENTIFIER_TRANSLATION = bytes(
    byte if chr(byte).isalnum() or byte in b"_$" or not chr(byte).isascii() else ord(" ") for byte in range(256)
)


class TopLevelItem(Struct, frozen=True):
    kind: TopLevelItemKind
    name: str  # empty unless it is a function, a prototype or an object
    start_offset: int
    body_offset: int  # of a function's `{`, or of an object's `=` or `;`
    end_offset: int
    is_system: bool  # from a system header; such an item has no name


def extract_identifiers(text: bytes) -> set[bytes]:
    """Return every identifier in `text`, including the words in its string literals."""
    return set(text.translate(_IDENTIFIER_TRANSLATION).split())


def strip_string_literals(text: bytes) -> bytes:
    return re.sub(_LITERAL_REGEX, b" ", text)


class Outline:
    """`text` is the preprocessor's output without line markers. `get_location` maps an offset in it to the source."""

    def __init__(self, preprocessed: bytes) -> None:
        self._identifier_cache: dict[str, set[bytes]] = {}
        # A segment is the text between two line markers. Each marker contributes its three groups and a segment.
        first_segment, *parts = _LINE_MARKER_PATTERN.split(b"\n" + preprocessed)
        segments = parts[3::4]
        self.text = b"".join([first_segment, *segments])
        self._segment_offsets = [0]
        self._segment_origins = [(b"", 0)]  # a file, and the line before the segment's first line
        self._system_files: set[bytes] = set()
        offset = len(first_segment)
        for line, file, flags, segment in zip(parts[0::4], parts[1::4], parts[2::4], segments, strict=True):
            if flags.startswith(_SYSTEM_HEADER_FLAGS):
                self._system_files.add(file)
            self._segment_offsets.append(offset)
            self._segment_origins.append((file, int(line) - 1))
            offset += len(segment)
        self.items = list(self._scan_items())

    @cached_property
    def functions(self) -> dict[str, TopLevelItem]:
        """The function definitions outside system headers."""
        return {item.name: item for item in self.items if item.kind == "function" and item.name}

    @cached_property
    def identifiers_by_function(self) -> dict[str, set[bytes]]:
        """A superset of the names that each function references: a cheap way to select the functions to parse."""
        return {name: self.get_identifiers(name) for name in self.functions}

    def get_identifiers(self, function_name: str) -> set[bytes]:
        """Return one entry of `identifiers_by_function`, without computing the others."""
        if function_name not in self._identifier_cache:
            function = self.functions.get(function_name)
            source = self.get_source(function) if function else b""
            self._identifier_cache[function_name] = extract_identifiers(source)
        return self._identifier_cache[function_name]

    def get_source(self, item: TopLevelItem) -> bytes:
        return self.text[item.start_offset : item.end_offset]

    def get_declaration_head(self, item: TopLevelItem) -> bytes:
        return self.text[item.start_offset : item.body_offset]

    def strip_bodies_except(self, functions: set[str]) -> bytes:
        """Return `text` with an empty body for each function that is not in `functions`, which compiles quickly."""
        retained_parts = []
        offset = 0
        for item in self.functions.values():
            if item.name not in functions:
                retained_parts.append(self.text[offset : item.body_offset])
                offset = item.end_offset
        retained_parts.append(self.text[offset:])
        return b"{}".join(retained_parts)

    def is_static(self, item: TopLevelItem) -> bool:
        head = self.get_declaration_head(item)
        return b"static" in head and b"static" in extract_identifiers(head)  # the substring test is the fast path

    def get_location(self, offset: int) -> Location:
        segment_index = bisect_right(self._segment_offsets, offset) - 1
        escaped_file, line = self._segment_origins[segment_index]
        file = escaped_file.decode("unicode_escape").encode("latin-1").decode(errors="backslashreplace")
        return Location(file, line + self.text.count(b"\n", self._segment_offsets[segment_index], offset))

    def _scan_items(self) -> Iterator[TopLevelItem]:
        text = self.text
        end = 0
        while match := _ITEM_START_PATTERN.search(text, end):
            start = match.start()
            file, _ = self._segment_origins[bisect_right(self._segment_offsets, start) - 1]
            is_system = file in self._system_files
            if text[start] == ord("#"):
                newline_offset = text.find(b"\n", start)
                end = len(text) if newline_offset < 0 else newline_offset + 1
                yield TopLevelItem("pragma", "", start, end, end, is_system)
                continue
            body_offset, end = self._find_item_extent(start)
            if is_system:
                yield TopLevelItem("other", "", start, body_offset, end, is_system=True)
            else:
                yield self._classify_item(start, body_offset, end)

    def _find_item_extent(self, start: int) -> tuple[int, int]:
        """Return the offset of the function body or closing `;` of the item at `start`, and the item's end offset."""
        text = self.text
        offset = start
        while True:
            offset = _skip_pattern(_UNTIL_BRACE_OR_SEMICOLON_PATTERN, text, offset)
            if offset >= len(text) or text[offset] == ord(";"):
                return offset, offset + 1
            if text[offset] != ord("{"):  # an unterminated quote
                offset += 1
                continue
            head = _ATTRIBUTE_PATTERN.sub(b"", text[start:offset]).rstrip()
            block_end = self._find_block_end(offset)
            if not head or (head.endswith(b")") and b"=" not in head):
                return offset, block_end
            offset = block_end  # the block was an initializer, or the members of a type

    def _find_block_end(self, offset: int) -> int:
        """Return the offset after the `}` that matches the `{` at `offset`."""
        depth = 0
        while offset < len(self.text):
            depth += _BRACE_DEPTH_CHANGES.get(self.text[offset], 0)
            if depth == 0:
                break
            offset = _skip_pattern(_BLOCK_CONTENTS_PATTERN, self.text, offset + 1)
        return offset + 1

    def _classify_item(self, start: int, body_offset: int, end: int) -> TopLevelItem:
        head = _normalize_head(self.text[start:body_offset])
        function_match = _FUNCTION_HEAD_PATTERN.fullmatch(head)
        kind: TopLevelItemKind = "other"
        name = ""
        if self.text.startswith(b"{", body_offset):
            if function_match:
                kind = "function"
                name = function_match[2].decode()
        elif function_match and function_match[1] and not head.lstrip().startswith(b"typedef"):
            kind = "prototype"
            name = function_match[2].decode()
        elif _TYPE_DECLARATION_PATTERN.match(head):
            kind = "type"
        elif name := _parse_object_name(head):
            kind = "object"
            if b"=" in head:
                body_offset = self.text.index(b"=", start)
        return TopLevelItem(kind, name, start, body_offset, end, is_system=False)


def _parse_object_name(head: bytes) -> str:
    """Return the name of the variable that `head` defines, or "" unless it defines exactly one."""
    declarator, _, initializer = head.partition(b"=")
    top_level_text = re.sub(rb"%b|%b|\{.*\}" % (_LITERAL_REGEX, _PARENTHESES_REGEX), b"", initializer, flags=re.S)
    if b"," in top_level_text:
        return ""
    match = _OBJECT_HEAD_PATTERN.fullmatch(declarator)
    return match[1].decode() if match else ""


class Parameter(Struct, frozen=True):
    name: str
    abi_type: Literal["int64_t", "double", "float"]  # a pointer is passed like an integer


class Signature(Struct, frozen=True):
    return_type: Literal["void", "int64_t", "double", "float"]
    parameters: tuple[Parameter, ...]
    is_variadic: bool  # `...`, or a prototype with unspecified parameters: `()`
    is_wrappable: bool = False  # it takes and returns only El values, integers and strings, so it is safe to wrap

    @property
    def parameter_abi_types(self) -> tuple[str, ...]:
        return tuple(parameter.abi_type for parameter in self.parameters)


def parse_signature(outline: Outline, item: TopLevelItem) -> Signature:
    match = _FUNCTION_HEAD_PATTERN.fullmatch(_normalize_head(outline.get_declaration_head(item)))
    assert match, "only functions and prototypes have signatures"
    return_type, _, parameter_list = match.groups()
    # Nested parentheses belong to a function pointer, which is passed like any other pointer.
    entries = [entry.strip() for entry in re.sub(_PARENTHESES_REGEX, b"*", parameter_list[1:-1]).split(b",")]
    declarations = [entry for entry in entries if entry not in (b"", b"void", b"...")]
    returns_void = b"void" in extract_identifiers(return_type) and b"*" not in return_type
    return Signature(
        return_type="void" if returns_void else _get_abi_type(return_type),
        parameters=tuple(map(_parse_parameter, declarations)),
        is_variadic=b"..." in entries or (entries == [b""] and item.kind == "prototype"),
        is_wrappable=all(map(_WRAPPABLE_TYPE_PATTERN.fullmatch, (return_type, *declarations))),
    )


def _parse_parameter(declaration: bytes) -> Parameter:
    name = declaration.translate(_IDENTIFIER_TRANSLATION).split()[-1].decode()
    return Parameter(name, _get_abi_type(declaration))


def _normalize_head(head: bytes) -> bytes:
    """Remove the attributes from `head`, and the parentheses around a function's name."""
    return _PARENTHESIZED_NAME_PATTERN.sub(rb"\1 \2", _ATTRIBUTE_PATTERN.sub(b" ", head))


def _get_abi_type(declaration: bytes) -> Literal["int64_t", "double", "float"]:
    if b"*" in declaration or b"[" in declaration:
        return "int64_t"
    identifiers = extract_identifiers(declaration)
    if b"double" in identifiers:
        return "double"
    if b"float" in identifiers:
        return "float"
    return "int64_t"


def _skip_pattern(pattern: re.Pattern[bytes], text: bytes, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset
