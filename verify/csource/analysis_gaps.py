"""Code that the audit cannot analyze: unsupported syntax, and searches or deletes called through a pointer."""

import re
from collections.abc import Iterator, Sequence

from verify.csource.index import FunctionIndex
from verify.csource.instructions import Instruction
from verify.csource.operations import is_search_or_delete_builtin
from verify.csource.outline import extract_identifiers
from verify.csource.solver import Solver
from verify.csource.summary import CallContext, create_argument_name
from verify.csource.values import AbstractValue, ArgumentOrigin
from verify.runtime.builtins import DELETE_BUILTINS

FILE_SCOPE = "(file scope)"
# The runtime calls a handler with a request or a signal, never with a search result.
_HANDLER_REGISTRATION_PATTERN = re.compile(r"http_\w*(?:serve|handler)\w*|signal|atexit")
# These take the name of a function as a string.
_DYNAMIC_CALL_PATTERN = re.compile(r"dlv?sym|\w*(?:spawn|thread|invoke|call_by|call_fn)\w*")
_QUOTED_LITERAL_PATTERN = re.compile(rb""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")


def find_analysis_gaps(index: FunctionIndex, solver: Solver) -> Iterator[tuple[str, str]]:
    """Yield the function, global variable or FILE_SCOPE that contains each gap, and the reason."""
    builtins = set(filter(is_search_or_delete_builtin, index.builtins))
    callers = index.find_transitive_callers(builtins)
    for scope, name in _find_address_references(index, builtins | callers | solver.exporting_functions):
        if name in DELETE_BUILTINS or (name in callers and _may_delete_argument(index, solver, name)):
            yield scope, f"{name} deletes, and is used as a pointer"
        elif name in builtins or _returns_search_result(solver, name):
            yield scope, f"{name} searches, and is used as a pointer"
    yield from _find_unparsed_definitions(index, builtins | callers)
    yield from _find_unsupported_functions(index, solver, callers)


def _find_unparsed_definitions(index: FunctionIndex, names: set[str]) -> Iterator[tuple[str, str]]:
    """Yield a gap for each of `names` in a body that was not recognized as a function, such as a K&R definition."""
    outline = index.outline
    encoded_names = {name.encode() for name in names}
    for item in outline.items:
        if item.kind != "other" or item.is_system or not outline.text.startswith(b"{", item.body_offset):
            continue
        identifiers = extract_identifiers(_QUOTED_LITERAL_PATTERN.sub(b"", outline.get_source(item)))
        for name in sorted(encoded_names & identifiers):
            line = outline.get_location(item.start_offset).line
            yield FILE_SCOPE, f"a definition that the audit cannot parse, at line {line}, uses {name.decode()}"


def _find_unsupported_functions(index: FunctionIndex, solver: Solver, callers: set[str]) -> Iterator[tuple[str, str]]:
    unparsed_callers = {function for function in callers if index.get_syntax_tree(function).has_error}
    for function in solver.get_analyzed_functions() | unparsed_callers:
        if reason := index.get_lowered_body(function).unsupported_reason:
            yield function, reason


def _find_address_references(index: FunctionIndex, names: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the enclosing scope and the name for each reference that takes the address of one of `names`."""
    encoded_names = {name.encode() for name in names}
    for function, identifiers in index.outline.identifiers_by_function.items():
        if identifiers.isdisjoint(encoded_names) or not _may_take_address(index.get_source(function), encoded_names):
            continue
        for name in _find_non_call_references(index.get_lowered_body(function).instructions):
            if name in names:
                yield function, name
    for item in index.global_items:
        initializer = index.outline.get_source(item).partition(b"=")[2]
        for identifier in encoded_names & _extract_non_call_identifiers(initializer):
            yield item.name or FILE_SCOPE, identifier.decode()


def _may_take_address(source: bytes, names: set[bytes]) -> bool:
    """Return whether one of `names` is a whole string or a non-call identifier in `source`. It needs no parsing."""
    strings = {literal[1:-1] for literal in _QUOTED_LITERAL_PATTERN.findall(source)}
    return not names.isdisjoint(strings | _extract_non_call_identifiers(source))


def _find_non_call_references(instructions: Sequence[Instruction]) -> Iterator[str]:
    """Yield each name that is read, other than to register a handler, or passed as a string to a dynamic call."""
    handler_indexes = _find_argument_indexes(instructions, _HANDLER_REGISTRATION_PATTERN)
    handler_indexes |= {
        instructions[index].input_indexes[0] for index in handler_indexes if instructions[index].opcode == "address"
    }
    symbol_name_indexes = _find_argument_indexes(instructions, _DYNAMIC_CALL_PATTERN)
    for index, instruction in enumerate(instructions):
        is_pointer_read = instruction.opcode == "read" and index not in handler_indexes
        is_symbol_name = instruction.opcode == "text" and index in symbol_name_indexes
        if is_pointer_read or is_symbol_name:
            yield instruction.name


def _find_argument_indexes(instructions: Sequence[Instruction], callee_pattern: re.Pattern[str]) -> set[int]:
    """Return the indexes of the instructions that are arguments of a call that matches `callee_pattern`."""
    indexes: set[int] = set()
    for instruction in instructions:
        if instruction.opcode == "call" and callee_pattern.fullmatch(instruction.name):
            indexes.update(instruction.input_indexes)
    return indexes


def _extract_non_call_identifiers(source: bytes) -> set[bytes]:
    # In reversed text the `(` precedes the name, so the regex engine can scan for a literal first byte.
    reversed_code = _QUOTED_LITERAL_PATTERN.sub(b"", source)[::-1]
    return extract_identifiers(re.sub(rb"\(\w+", b" ", reversed_code)[::-1])


def _may_delete_argument(index: FunctionIndex, solver: Solver, function: str) -> bool:
    """Return whether a search result passed to `function` reaches a delete or is stored."""
    parameter_count = len(index.get_lowered_body(function).parameters)
    arguments = tuple(map(_create_tainted_argument, range(parameter_count)))
    summary = solver.compute_summary(CallContext(function, arguments))
    origins = [flow.origin for flow in summary.delete_flows]
    for _, value in summary.writes:
        origins += value.unmatched_origins
    return any(isinstance(origin, ArgumentOrigin) for origin in origins)


def _create_tainted_argument(argument_index: int) -> AbstractValue:
    origin = ArgumentOrigin(argument_index, is_matched=False)
    return AbstractValue(create_argument_name(argument_index), unmatched_origins=frozenset([origin]))


def _returns_search_result(solver: Solver, function: str) -> bool:
    return_value = solver.compute_summary(CallContext(function)).return_value
    return return_value is not None and return_value.is_tainted
