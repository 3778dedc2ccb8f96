"""The syntax tree of one function, parsed on demand."""

from collections.abc import Iterator
from functools import cache

import tree_sitter_c
from msgspec import Struct
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from verify.csource.outline import Outline, TopLevelItem
from verify.datamodel.result import Location

_C_LANGUAGE = Language(tree_sitter_c.language())


class CallExpression(Struct, frozen=True):
    callee: str
    caller: str
    arguments: tuple[Node, ...]
    location: Location


def parse_function(outline: Outline, function: TopLevelItem) -> Node:
    """Return the syntax tree of `function`. Its byte offsets are relative to `function.start_offset`."""
    return Parser(_C_LANGUAGE).parse(outline.get_source(function)).root_node


def find_direct_calls(outline: Outline, names: set[str], callers: set[str] | None = None) -> Iterator[CallExpression]:
    """Yield each direct call of one of `names`, in the functions `callers` or by default in all.

    A name in a string, or a local pointer of that name, is not a call.
    """
    encoded_names = {name.encode() for name in names}
    for caller, function in outline.functions.items():
        if callers is not None and caller not in callers:
            continue
        if encoded_names.isdisjoint(outline.get_identifiers(caller)):
            continue
        captures = QueryCursor(_compile_call_query()).captures(parse_function(outline, function))
        unshadowed_names = encoded_names - {node.text for node in captures.get("local", ())}
        for call in sorted(captures.get("call", ()), key=lambda node: node.start_byte):
            callee = call.children[0].text
            if callee and callee in unshadowed_names:
                location = outline.get_location(function.start_offset + call.start_byte)
                yield CallExpression(callee.decode(), caller, tuple(call.children[-1].named_children), location)


@cache
def _compile_call_query() -> Query:
    """Return a query that captures direct calls as `call`, and the names of local variables as `local`."""
    return Query(
        _C_LANGUAGE,
        """
        (call_expression function: (identifier)) @call
        (init_declarator declarator: (identifier) @local)
        (declaration declarator: (identifier) @local)
        (parameter_declaration declarator: (identifier) @local)
        (pointer_declarator declarator: (identifier) @local)
        """,
    )
