"""Queries about a soul's functions, answered from their identifiers so that few functions need to be parsed."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from tree_sitter import Node

from verify.csource import operations
from verify.csource.instructions import LoweredBody
from verify.csource.literals import parse_c_integer, unescape_c_string
from verify.csource.lowering import lower_function
from verify.csource.outline import Outline, TopLevelItem, extract_identifiers, strip_string_literals
from verify.csource.syntax import parse_function
from verify.csource.values import UNKNOWN_TEXT, UNKNOWN_VALUE, AbstractValue

MAX_CONSTANT_HELPER_BYTES = 500  # a helper that only builds a key is short; analyzing longer ones costs time
_CASTS_REGEX = rb"(?:[\s(]|\([A-Za-z_][\w\s*]*\))*"
# Group 1 is the contents of a string literal, and group 2 is a number.
_LITERAL_ASSIGNMENT_PATTERN = re.compile(rb'\s*=%b(?:"((?:[^"\\]|\\.)*)"|(\d\w*))[\s)]*[;,]' % _CASTS_REGEX)
_MUTATION_PATTERN = re.compile(rb"[\s)]*(?:[-+*/|&^%]?=(?!=)|\+\+|--)")
_COMPUTED_STATE_KEY_PATTERN = re.compile(rb'state_get\w*\s*\((?!%b"(?:[^"\\]|\\.)*"\s*[),])' % _CASTS_REGEX)


class FunctionIndex:
    def __init__(self, soul: Outline) -> None:
        self.outline = soul
        self._syntax_trees: dict[str, Node] = {}
        self._lowered_bodies: dict[str, LoweredBody] = {}
        self._referencing_functions: dict[str, list[str]] = {}
        self._referenced_functions: dict[str, set[str]] = {}
        self._constant_values: dict[str, AbstractValue] = {}
        self._declared_names = {item.name for item in soul.items}

    @cached_property
    def builtins(self) -> set[str]:
        """A superset of the engram and HTTP builtins that the soul references."""
        names = re.findall(rb"engram_\w+", self.outline.text) + re.findall(rb"http_\w+", self.outline.text)
        return {name.decode() for name in set(names)} - self.outline.functions.keys()

    @cached_property
    def global_items(self) -> list[TopLevelItem]:
        """The items outside system headers that may define a global variable."""
        return [item for item in self.outline.items if item.kind in ("object", "other") and not item.is_system]

    @cached_property
    def _global_sources(self) -> list[tuple[bytes, set[bytes]]]:
        """The source and the identifiers of each of `global_items`."""
        return [(source, extract_identifiers(source)) for source in map(self.outline.get_source, self.global_items)]

    def get_source(self, function: str) -> bytes:
        return self.outline.get_source(self.outline.functions[function])

    def get_syntax_tree(self, function: str) -> Node:
        if function not in self._syntax_trees:
            self._syntax_trees[function] = parse_function(self.outline, self.outline.functions[function])
        return self._syntax_trees[function]

    def get_lowered_body(self, function: str) -> LoweredBody:
        if function not in self._lowered_bodies:
            self._lowered_bodies[function] = lower_function(self.get_syntax_tree(function), function, self._is_value)
        return self._lowered_bodies[function]

    def _is_value(self, name: str) -> bool:
        return name in self._declared_names or operations.is_search_or_delete_builtin(name)

    def find_referencing_functions(self, name: str) -> list[str]:
        """Return a superset of the functions that reference `name`. Each function references its own name."""
        if name not in self._referencing_functions:
            identifier = name.encode()
            self._referencing_functions[name] = [
                function
                for function, identifiers in self.outline.identifiers_by_function.items()
                if identifier in identifiers
            ]
        return self._referencing_functions[name]

    def find_transitive_callers(self, names: Iterable[str]) -> set[str]:
        """Return the functions that reference one of `names`, directly or through other functions."""
        callers: set[str] = set()
        frontier = {name.encode() for name in names}
        while frontier:
            candidates = {
                function
                for function, identifiers in self.outline.identifiers_by_function.items()
                if not identifiers.isdisjoint(frontier)
            }
            new_callers = {function for function in candidates - callers if self._references_any(function, frontier)}
            callers |= new_callers
            frontier = {function.encode() for function in new_callers - {"main"}}
        return callers

    def _references_any(self, function: str, names: set[bytes]) -> bool:
        """Return whether one of `names` occurs in the code of `function`, or as a whole string, which `dlsym` takes.

        A word within a longer string is not a reference.
        """
        source = self.get_source(function)
        candidates = self.outline.identifiers_by_function[function] & names
        if any(b'"%b"' % name in source for name in candidates):
            return True
        return not candidates.isdisjoint(extract_identifiers(strip_string_literals(source)))

    def find_direct_only_callers(self, function: str) -> list[str]:
        """Return the callers whose analysis covers `function` with its actual arguments.

        The list is empty if `function` is also referenced other than by a direct call, since any code may then call it.
        It excludes the callers that `function` itself can reach.
        """
        callers = set()
        for caller in self.find_referencing_functions(function):
            for instruction in self.get_lowered_body(caller).instructions:
                if instruction.name != function:
                    continue
                if instruction.opcode != "call":
                    return []
                callers.add(caller)
        if not callers:
            return []
        return sorted(callers - self._find_reachable_functions(function))

    def _find_reachable_functions(self, function: str) -> set[str]:
        reachable: set[str] = set()
        frontier = {function}
        while frontier:
            reachable |= frontier
            frontier = set().union(*map(self._get_referenced_functions, frontier)) - reachable
        return reachable

    def _get_referenced_functions(self, function: str) -> set[str]:
        if function not in self._referenced_functions:
            names = {name.decode(errors="replace") for name in self.outline.identifiers_by_function[function]}
            self._referenced_functions[function] = names & self.outline.functions.keys()
        return self._referenced_functions[function]

    def find_search_route_users(self) -> list[str]:
        """Return the functions that contain the path of an HTTP search, or reference a global that does."""
        client_builtins = filter(operations.HTTP_CLIENT_BUILTIN_PATTERN.fullmatch, self.builtins)
        if not any(map(self.find_referencing_functions, client_builtins)):
            return []
        route_pattern = re.compile(operations.SEARCH_ROUTE_PATTERN.pattern.encode())
        functions = []
        for item in self.outline.items:
            if not item.name or not route_pattern.search(self.outline.get_source(item)):
                continue
            if item.name in self.outline.functions:
                functions.append(item.name)
            else:
                functions += self.find_referencing_functions(item.name)
        return functions

    def find_state_readers(self, key: str) -> list[str]:
        """Return a superset of the functions that read the state under `key`."""
        is_literal_key = UNKNOWN_TEXT not in key and key.isprintable()
        key_words = extract_identifiers(key.encode()) if is_literal_key else set()
        getters = {name.decode() for name in re.findall(rb"state_get\w*", self.outline.text)}
        readers = []
        for getter in sorted(getters):
            for function in self.find_referencing_functions(getter):
                contains_key = key_words <= self.outline.identifiers_by_function[function]
                if contains_key or _COMPUTED_STATE_KEY_PATTERN.search(self.get_source(function)):
                    readers.append(function)
        return readers

    def can_return_constant(self, function: str) -> bool:
        """Return whether `function` is a short leaf function, such as one that builds a search key."""
        item = self.outline.functions[function]
        return (
            item.end_offset - item.body_offset <= MAX_CONSTANT_HELPER_BYTES
            and self._get_referenced_functions(function) == {function}
            and not self.get_lowered_body(function).unsupported_reason
        )

    def get_constant_value(self, variable: str) -> AbstractValue:
        """Return the literal of the global `variable` if that is its only assignment, or else an unknown value."""
        if variable not in self._constant_values:
            self._constant_values[variable] = self._compute_constant_value(variable)
        return self._constant_values[variable]

    def _compute_constant_value(self, variable: str) -> AbstractValue:
        global_sources = [source for source, identifiers in self._global_sources if variable.encode() in identifiers]
        if not global_sources:
            return UNKNOWN_VALUE
        function_sources = map(self.get_source, self.find_referencing_functions(variable))
        assignments = _find_assignments(variable, [*global_sources, *function_sources])
        if len(assignments) == 1 and assignments[0]:
            string_contents, number = assignments[0].groups()
            if number:
                return AbstractValue(number=parse_c_integer(number.decode()))
            return operations.create_string_value(unescape_c_string(string_contents), ())
        return AbstractValue(
            may_be_search_route=any(map(_contains_search_route, global_sources)),
            may_be_empty=any(assignment[1] == b"" for assignment in assignments if assignment),
        )


def _find_assignments(variable: str, sources: Sequence[bytes]) -> list[re.Match[bytes] | None]:
    """Return an entry for each possible mutation of `variable`: the match if it assigns a literal, or else None."""
    variable_pattern = re.compile(rb"\b%b\b(?:\[\w*\])?" % re.escape(variable.encode()))
    assignments = []
    for source in sources:
        for reference in variable_pattern.finditer(source):
            has_mutating_prefix = source.endswith((b"&", b"++", b"--"), 0, reference.start())
            if has_mutating_prefix or _MUTATION_PATTERN.match(source, reference.end()):
                assignments.append(_LITERAL_ASSIGNMENT_PATTERN.match(source, reference.end()))
    return assignments


def _contains_search_route(source: bytes) -> bool:
    return bool(operations.SEARCH_ROUTE_PATTERN.search(source.decode(errors="replace")))
