"""Splitting a soul into translation units that compile separately and, once linked, behave as the whole file does.

Invariants:
- The text is already preprocessed, so macros, `__LINE__` and `__COUNTER__` have their final values.
- A unit contains its own functions, every type, and only the declarations that it refers to, all in the file's order
  and without line numbers.
- Functions are grouped by a hash of their names, and a group is halved while it is too large. So an edit, a new
  function or moved lines change only the units that they affect.
- A construct whose meaning could differ between a split and a whole file raises UnsplittableError.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from zlib import crc32

from verify.build.objects import TranslationUnit
from verify.csource.interface import find_external_calls
from verify.csource.outline import Outline, TopLevelItem, extract_identifiers

MAX_UNIT_BYTES = 32_000
_HASH_BIT_COUNT = 32
_SYSTEM_LINE_MARKER = b'# 1 "system" 3'
_SOUL_LINE_MARKER = b'# 1 "soul"'
_UNSPLITTABLE_ATTRIBUTES = {
    *(b"constructor", b"destructor", b"alias", b"ifunc", b"weak", b"weakref", b"section", b"cleanup", b"visibility"),
    *(b"target_clones", b"always_inline", b"gnu_inline", b"noipa", b"optimize"),
}
_INLINE_KEYWORDS = {b"inline", b"__inline", b"__inline__"}
_POSITION_DEPENDENT_PATTERN = re.compile(rb"\b(__builtin_(?:LINE|FILE|COLUMN)|__asm__|__asm|asm)\b\s*(?:\w+\s*)?\(")
_NUL_ESCAPE_PATTERN = re.compile(rb"\\(?:0{1,3}(?![0-7])|000|x0+(?![0-9a-fA-F]))")
_LITERAL_PATTERN = re.compile(rb""""(?:[^"\\\n]++|\\.)*+"|\'(?:[^\'\\\n]++|\\.)*+\'""")  # a string or a character


class UnsplittableError(Exception):
    """The file must be compiled as one unit. The message gives the reason."""


class TooSmallToSplitError(UnsplittableError):
    """A split would not make the build faster, so compiling the file as one unit is not a failure."""


def create_split_units(outline: Outline, flags: tuple[str, ...], is_clang: bool) -> list[TranslationUnit]:
    if not is_clang:
        # Equal string literals share an address within one file. This keeps that true across units at -O0.
        flags = (*flags, "-fmerge-constants")
    return [TranslationUnit(text, flags) for text in split_source(outline)]


def create_cross_unit_check(outline: Outline, whole_unit: TranslationUnit, cflags: tuple[str, ...]) -> TranslationUnit:
    """Return a unit whose syntax check detects conflicting declarations in functions of different units.

    It is the file with only the bodies that may declare something, or the whole file if a warning can fail the build.
    """
    if any(flag.startswith(("-Werror", "-pedantic-errors")) for flag in cflags):
        return whole_unit
    implicitly_declared_names = find_external_calls(outline) - {item.name for item in outline.items}
    declaring_identifiers = {b"extern", *map(str.encode, implicitly_declared_names)}
    declaring_functions = {
        name
        for name, identifiers in outline.identifiers_by_function.items()
        if not declaring_identifiers.isdisjoint(identifiers)
    }
    text = outline.strip_bodies_except(declaring_functions)
    return TranslationUnit(text, (*whole_unit.flags, "-w"), is_cacheable=whole_unit.is_cacheable)


def split_source(outline: Outline) -> list[bytes]:
    _require_splittable(outline)
    soul_items = [item for item in outline.items if not item.is_system]
    functions = [item for item in soul_items if item.kind == "function" and not outline.is_static(item)]
    groups = list(_group_functions(functions, 0))
    if len(groups) < 2:
        raise TooSmallToSplitError("the soul is small")
    writer = _UnitWriter(outline)
    function_units = [writer.write_function_unit(group) for group in groups]
    return [*function_units, writer.write_data_unit()]


def _require_splittable(outline: Outline) -> None:
    for item in outline.items:
        if item.is_system:
            # Every unit repeats the system headers, so each would get its own copy of their state.
            construct = "static state" if _defines_static_state(outline, item) else None
        else:
            construct = _find_unsplittable_syntax(outline, item) or _find_unsplittable_linkage(outline, item)
        if construct:
            location = outline.get_location(item.start_offset)
            raise UnsplittableError(f"{location.file}:{location.line} has {construct}")


def _defines_static_state(outline: Outline, item: TopLevelItem) -> bool:
    source = outline.get_source(item)
    head = outline.get_declaration_head(item)
    if b"static" not in source or b"static" not in extract_identifiers(head):  # the substring test is a fast path
        return False
    has_body = outline.text[item.body_offset : item.body_offset + 1] == b"{"
    if has_body:
        is_constructor_or_destructor = b"structor" in head
        return is_constructor_or_destructor or b"static" in extract_identifiers(source[len(head) :])
    declarator = head.partition(b"=")[0]
    is_prototype = b"(" in declarator and not re.search(rb"\(\s*\*|__attribute", declarator)
    is_constant = b"const" in extract_identifiers(declarator) and b"*" not in declarator
    return not (is_prototype or is_constant)


def _find_unsplittable_syntax(outline: Outline, item: TopLevelItem) -> str | None:
    source = outline.get_source(item)
    if item.kind == "pragma" or b"\n#" in source:
        return "a pragma"
    if item.kind == "other":
        return "a declaration that cannot be shared between units"
    if b"asm" in source or b"__builtin_" in source:  # a fast path around the pattern
        match = _POSITION_DEPENDENT_PATTERN.search(source)
        if match:
            return match[1].decode()
    if _has_string_with_nul(source):
        return "a string with a NUL in it, which the linker cannot share between units"
    return None


def _has_string_with_nul(source: bytes) -> bool:
    if not _NUL_ESCAPE_PATTERN.search(source):
        return False
    literals = _LITERAL_PATTERN.findall(source)
    return any(literal.startswith(b'"') and _NUL_ESCAPE_PATTERN.search(literal) for literal in literals)


def _find_unsplittable_linkage(outline: Outline, item: TopLevelItem) -> str | None:
    head_identifiers = extract_identifiers(outline.get_declaration_head(item))
    if b"__attribute__" in head_identifiers:
        attributes = {identifier.strip(b"_") for identifier in head_identifiers} & _UNSPLITTABLE_ATTRIBUTES
        if attributes:
            return f"the attribute {min(attributes).decode()}"
    if b"static" not in head_identifiers:
        return "an inline function with external linkage" if head_identifiers & _INLINE_KEYWORDS else None
    # Each unit gets its own copy of a static function, which is equivalent only without state or a taken address.
    if item.kind != "function":
        return f"the static {item.name}"
    if b"static" in extract_identifiers(outline.text[item.body_offset : item.end_offset]):
        return f"static state in {item.name}"
    name = item.name.encode()
    # The name as a whole word that is not called. The pattern starts with a literal, which makes the search fast.
    if re.search(rb"%b\b(?<!\w%b)(?!\s*\()" % (name, name), outline.text):
        return f"a pointer to the static {item.name}"
    return None


def _group_functions(functions: list[TopLevelItem], bit_index: int) -> Iterator[list[TopLevelItem]]:
    """Partition `functions` by the bits of their names' hashes, from `bit_index` up, until each group fits a unit."""
    if not functions:
        return
    total_bytes = sum(item.end_offset - item.start_offset for item in functions)
    if len(functions) == 1 or bit_index == _HASH_BIT_COUNT or total_bytes <= MAX_UNIT_BYTES:
        yield functions
        return
    for bit_value in (0, 1):
        half = [item for item in functions if (crc32(item.name.encode()) >> bit_index) & 1 == bit_value]
        yield from _group_functions(half, bit_index + 1)


class _UnitWriter:
    """Assembles units from fragments of text, which are keyed and ordered by their offsets in the file."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._items_by_name: dict[bytes, list[TopLevelItem]] = defaultdict(list)
        self._common_fragments: list[tuple[int, bytes]] = []  # the unnamed items and the line markers
        self._written_offsets: set[int] = set()
        self._declaration_cache: dict[bytes, tuple[dict[int, bytes], set[bytes]]] = {}
        self._index_items()
        line_markers = (_SYSTEM_LINE_MARKER, _SOUL_LINE_MARKER)
        common_text = b" ".join(text for _, text in self._common_fragments if text not in line_markers)
        self._common_names = extract_identifiers(common_text) & self._items_by_name.keys()

    def write_function_unit(self, functions: list[TopLevelItem]) -> bytes:
        identifiers = set().union(*(self._outline.identifiers_by_function[item.name] for item in functions))
        return self._write_unit(functions, identifiers)

    def write_data_unit(self) -> bytes:
        """Return a unit of the variables, the prototypes and the static functions in no other unit. Call it last."""
        remaining_items = []
        for items in self._items_by_name.values():
            remaining_items += [
                item for item in items if item.kind != "function" or item.start_offset not in self._written_offsets
            ]
        identifiers = extract_identifiers(b" ".join(map(self._outline.get_source, remaining_items)))
        return self._write_unit(remaining_items, identifiers)

    def _index_items(self) -> None:
        is_in_system_header = False
        for (is_named, is_system), group in groupby(
            self._outline.items, lambda item: (bool(item.name), item.is_system)
        ):
            items = list(group)
            start_offset = items[0].start_offset
            if is_system != is_in_system_header:
                is_in_system_header = is_system
                line_marker = _SYSTEM_LINE_MARKER if is_system else _SOUL_LINE_MARKER
                self._common_fragments.append((start_offset - 1, line_marker))
            if is_named:
                for item in items:
                    self._items_by_name[item.name.encode()].append(item)
            else:
                self._common_fragments.append((start_offset, b"\n".join(map(self._outline.get_source, items))))

    def _write_unit(self, defined_items: list[TopLevelItem], identifiers: set[bytes]) -> bytes:
        """Return a unit that defines `defined_items`, and declares `identifiers` and all that they depend on."""
        fragments: dict[int, bytes] = {}
        needed_names = (identifiers & self._items_by_name.keys()) | self._common_names
        pending_names = list(needed_names)
        while pending_names:
            declarations, referenced_names = self._get_declarations(pending_names.pop())
            fragments |= declarations
            pending_names += referenced_names - needed_names
            needed_names |= referenced_names
        fragments |= {item.start_offset: self._outline.get_source(item) for item in defined_items}
        self._written_offsets |= fragments.keys()
        texts = [text for _, text in sorted([*self._common_fragments, *fragments.items()])]
        return b"\n".join([_SOUL_LINE_MARKER, *texts, b""])

    def _get_declarations(self, name: bytes) -> tuple[dict[int, bytes], set[bytes]]:
        """Return the declarations of `name` by offset, and the names that they refer to."""
        if name not in self._declaration_cache:
            declarations = {item.start_offset: self._format_declaration(item) for item in self._items_by_name[name]}
            referenced_names = extract_identifiers(b" ".join(declarations.values())) & self._items_by_name.keys()
            self._declaration_cache[name] = (declarations, referenced_names)
        return self._declaration_cache[name]

    def _format_declaration(self, item: TopLevelItem) -> bytes:
        if item.kind == "prototype" or self._outline.is_static(item):
            return self._outline.get_source(item)
        head = self._outline.get_declaration_head(item)
        return b"extern %b;" % head if item.kind == "object" else b"%b;" % head
