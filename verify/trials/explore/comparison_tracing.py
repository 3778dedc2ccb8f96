"""Infer paths, parameters and branch constants from what the soul compares a request's synthetic values with."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from verify.checks.properties.replies import iter_json_leaves
from verify.datamodel.events import ComparisonTraced
from verify.runtime.builtins import (
    ALTERNATE_CREATE_BUILTIN_PATTERN,
    CREATE_NODE_BUILTIN,
    KEYED_READ_BUILTIN_PATTERN,
    SEARCH_BUILTIN_PATTERN,
    STORE_BUILTIN_PREFIX,
)
from verify.trials.explore.endpoint import (
    BODY_MARKER,
    PATH_MARKER,
    PATH_PLACEHOLDER,
    QUERY_MARKER,
    Endpoint,
    ParameterKind,
    RequestParameter,
)

_PATH_PARAMETER = re.compile(r":\w+|\{\w*\}|<[\w:]+>|\*+|%[\d\[\]^/]*[sd]")
_PATH = re.compile(r"[\w/{}.-]*[^\W_][\w/{}.-]*", re.ASCII)
_FIELD_NAME = re.compile(r'[?&"]?([A-Za-z_][\w-]{0,39})"?[=:]?\s?"?', re.ASCII)
_DOTTED_JSON_PATH = re.compile(r"(?:\$\.)?\w+(\.\w+)*", re.ASCII)
_EQUALITY_BUILTIN = re.compile(r"eq|cmp|match")
_NUMBER_BUILTIN = re.compile(r"_(int|float|num|double)")
_MAX_SEGMENT_COUNT = 8  # bounds the search, since each inferred path can suggest a longer one


def expand_route_literal(literal: str, method: str, is_whole_path: bool) -> Iterator[str]:
    """Yield each target, with any query, that `literal` may stand for under `method`."""
    first_word, separator, remainder = literal.partition(" ")
    if separator and first_word != method:
        return
    path, question_mark, query = (remainder or first_word).partition("?")
    path = _PATH_PARAMETER.sub(PATH_PLACEHOLDER, path)
    if not _PATH.fullmatch(path):
        return
    if question_mark:
        yield f"{path}?{query}"
    elif path.endswith("/"):
        yield path + PATH_PLACEHOLDER
    else:
        yield path
        if not (is_whole_path or path.endswith(PATH_PLACEHOLDER)):
            yield f"{path}/{PATH_PLACEHOLDER}"


def infer_paths(comparisons: Iterable[ComparisonTraced], method: str, path: str, executable: bytes) -> Iterator[str]:
    """Yield `path` with each synthetic part replaced by, or followed by, a literal that it was compared with."""
    for comparison in comparisons:
        traced_part = comparison.traced_argument.removeprefix(f"{method} ").partition("?")[0]
        if PATH_MARKER in traced_part and traced_part in path and _is_path_comparison(comparison, executable):
            for target in _iter_candidate_targets(comparison, method, path, traced_part):
                if target.count("/") <= _MAX_SEGMENT_COUNT:
                    yield re.sub(rf"{PATH_MARKER}\d", PATH_PLACEHOLDER, target)


def _is_path_comparison(comparison: ComparisonTraced, executable: bytes) -> bool:
    if comparison.builtin.startswith(STORE_BUILTIN_PREFIX) or "json" in comparison.builtin:
        return False
    literal = comparison.other_argument
    return comparison.is_constant or "/" in literal or literal.encode(errors="replace") in executable


def _iter_candidate_targets(comparison: ComparisonTraced, method: str, path: str, traced_part: str) -> Iterator[str]:
    builtin = comparison.builtin
    literal = comparison.other_argument
    is_equality = bool(_EQUALITY_BUILTIN.search(builtin))
    may_test_suffix = not is_equality and "starts" not in builtin
    for target in expand_route_literal(literal, method, is_equality and "/" in literal):
        if "ends" not in builtin and target.startswith("/") == traced_part.startswith("/"):
            yield path.replace(traced_part, target)
        if may_test_suffix and _is_new_suffix(target, path):
            yield path + target


def _is_new_suffix(suffix: str, path: str) -> bool:
    ends_with_marker = bool(re.search(rf"{PATH_MARKER}\d$", path))
    return ends_with_marker and suffix.startswith("/") and suffix.removesuffix(PATH_PLACEHOLDER) not in path


def infer_parameters(
    endpoint: Endpoint,
    comparisons: Iterable[ComparisonTraced],
    sent_values: Mapping[RequestParameter, Any],
    executable: bytes,
) -> list[tuple[RequestParameter, str]]:
    """Add parameters to `endpoint`, and return each parameter and constant that were compared for equality."""
    parameter_by_value = {value: parameter for parameter, value in sent_values.items() if isinstance(value, str)}
    branch_constants = []
    for comparison in comparisons:
        name = _extract_field_name(comparison, executable)
        if parameter := parameter_by_value.get(comparison.traced_argument):
            if _refine_parameter(endpoint, parameter, comparison, name):
                branch_constants.append((parameter, comparison.other_argument))
        elif new_parameter := _infer_new_parameter(comparison, name, parameter_by_value):
            endpoint.add_parameter(new_parameter, _infer_kind(comparison.builtin))
    return branch_constants


def _extract_field_name(comparison: ComparisonTraced, executable: bytes) -> str | None:
    match = _FIELD_NAME.fullmatch(comparison.other_argument)
    if match and match[1].encode() in executable and not comparison.builtin.startswith(STORE_BUILTIN_PREFIX):
        return match[1]
    return None


def _refine_parameter(
    endpoint: Endpoint, parameter: RequestParameter, comparison: ComparisonTraced, name: str | None
) -> bool:
    """Update `parameter` from a use of its value. Return whether that use selects a branch instead."""
    builtin = comparison.builtin
    kind = _infer_kind(builtin)
    if _is_member_access(parameter, builtin, name):
        endpoint.add_parameter(RequestParameter("body", (*parameter.key_path, name or 0)), kind)
    elif name and comparison.is_constant and _EQUALITY_BUILTIN.search(builtin):
        return True
    elif parameter in endpoint.parameters and kind != "text":
        endpoint.add_parameter(parameter, kind)
    return False


def _is_member_access(parameter: RequestParameter, builtin: str, name: str | None) -> bool:
    return parameter.location == "body" and "json" in builtin and (bool(name) or "array" in builtin)


def _infer_new_parameter(
    comparison: ComparisonTraced, name: str | None, parameter_by_value: Mapping[str, RequestParameter]
) -> RequestParameter | None:
    """Return the parameter that `comparison` looked up in an object of the body or in the query, if any."""
    literal = comparison.other_argument
    container_path = _find_container_path(comparison.traced_argument, parameter_by_value)
    if container_path is None:
        is_query_lookup = QUERY_MARKER in comparison.traced_argument or literal.endswith("=")
        return RequestParameter("query", (name,)) if name and is_query_lookup else None
    if "json" in comparison.builtin and comparison.is_constant and _DOTTED_JSON_PATH.fullmatch(literal):
        return RequestParameter("body", (*container_path, *literal.removeprefix("$.").split(".")))
    return RequestParameter("body", (*container_path, name)) if name else None


def _find_container_path(
    argument: str, parameter_by_value: Mapping[str, RequestParameter]
) -> tuple[str | int, ...] | None:
    """Return the key path of the body's object whose JSON is `argument`, or None if it is not part of the body."""
    if BODY_MARKER in argument:
        return ()
    with suppress(ValueError):
        for keys, leaf in iter_json_leaves(json.loads(argument)):
            parameter = parameter_by_value.get(leaf) if keys else None
            if parameter and parameter.location == "body" and parameter.key_path[-len(keys) :] == keys:
                # The whole body contains BODY_MARKER, so an empty path means that `argument` is a stored node.
                return parameter.key_path[: -len(keys)] or None
    return None


def _infer_kind(builtin: str) -> ParameterKind:
    if builtin.startswith(STORE_BUILTIN_PREFIX):
        takes_text = (
            builtin == CREATE_NODE_BUILTIN
            or ALTERNATE_CREATE_BUILTIN_PATTERN.fullmatch(builtin)
            or SEARCH_BUILTIN_PATTERN.fullmatch(builtin)
        )
        return "text" if takes_text and not KEYED_READ_BUILTIN_PATTERN.fullmatch(builtin) else "key"
    if _NUMBER_BUILTIN.search(builtin):
        return "number"
    return "flag" if "bool" in builtin else "text"
