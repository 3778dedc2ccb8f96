"""Extract hints from the source: environment variables, string literals and routes. Only trial boots confirm them."""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from verify.csource.literals import STRING_LITERAL_PATTERN, iter_string_literals
from verify.csource.outline import Outline, extract_identifiers, parse_signature, strip_string_literals
from verify.csource.syntax import find_direct_calls

_VARIABLE_NAME_PATTERN = re.compile(r"[A-Z][A-Z0-9_]*")
_ROUTE_PATTERN = re.compile(r"(?:GET )?((?:/[a-z][\w-]*)+(?:\?\w+=)?)")
_URL_PATTERN = re.compile(r"https?://[\w.:/-]+")
_BRACE_DEPTH_CHANGES = {b"{": 1, b"}": -1, b";": 0}
_MAX_WRAPPER_DEPTH = 4  # each level costs a pass over the source
_MAX_BRANCH_BYTES = 1 << 16  # bounds the work for each route literal
_MAX_DEFAULT_DISTANCE_BYTES = 600  # a literal further from the variable's name is unlikely to be its default


class SourceHints(Struct, frozen=True):
    env_variables: dict[str, str]  # each with the URL that follows it, which is most likely its default, or ""
    string_literals: tuple[str, ...]  # the soul's, then the runtime's
    # Each path that may answer GET, with the identifiers that are reachable from its branch.
    reachable_names_by_route: dict[str, set[str]]


def extract_source_hints(soul: Outline, runtime: Sequence[Outline]) -> SourceHints:
    outlines = (soul, *runtime)
    literals = (text for outline in outlines for _, text in iter_string_literals(outline))
    return SourceHints(_find_env_variables(outlines), tuple(dict.fromkeys(literals)), _find_routes(soul))


def _find_env_variables(outlines: Sequence[Outline]) -> dict[str, str]:
    """Return the variables that are read through `env`, `getenv`, or a function that passes its parameter to one."""
    default_urls: dict[str, str] = {}
    known_readers = {"env", "getenv"}
    pending_readers = set(known_readers)
    for _ in range(_MAX_WRAPPER_DEPTH):
        wrappers: set[str] = set()
        for outline in outlines:
            wrappers |= _scan_reader_calls(outline, pending_readers, default_urls)
        pending_readers = wrappers - known_readers
        known_readers |= pending_readers
    return default_urls


def _scan_reader_calls(outline: Outline, readers: set[str], default_urls: dict[str, str]) -> set[str]:
    """Add to `default_urls` each variable that is passed to one of `readers`. Return the functions that wrap one."""
    wrappers = set()
    for call in find_direct_calls(outline, readers):
        if not call.arguments:
            continue
        argument = call.arguments[0]
        argument_text = argument.text or b""
        function = outline.functions[call.caller]
        if name := _parse_variable_name(argument_text):
            if not default_urls.get(name):
                default_urls[name] = _find_following_url(outline.get_source(function), argument.end_byte)
            continue
        parameters = parse_signature(outline, function).parameters
        if parameters and parameters[0].name.encode() in extract_identifiers(argument_text):
            wrappers.add(call.caller)
    return wrappers


def _parse_variable_name(argument_text: bytes) -> str | None:
    literal = STRING_LITERAL_PATTERN.search(argument_text)
    if not literal:
        return None
    name = (literal[1] or b"").decode(errors="replace")
    return name if _VARIABLE_NAME_PATTERN.fullmatch(name) else None


def _find_following_url(source: bytes, offset: int) -> str:
    """Return the first non-empty string literal after `offset` if it is a URL, or else an empty string."""
    matches = STRING_LITERAL_PATTERN.finditer(source, offset, offset + _MAX_DEFAULT_DISTANCE_BYTES)
    text = next((match[1] for match in matches if match[1]), b"").decode(errors="replace")
    return text if _URL_PATTERN.fullmatch(text) else ""


def _find_routes(soul: Outline) -> dict[str, set[str]]:
    names_by_route: dict[str, set[str]] = defaultdict(set)
    for end_offset, text in iter_string_literals(soul):
        if match := _ROUTE_PATTERN.fullmatch(text):
            branch = _extract_branch(soul.text[end_offset : end_offset + _MAX_BRANCH_BYTES])
            names_by_route[match[1]] |= _collect_reachable_names(soul, extract_identifiers(branch))
    return dict(names_by_route)


def _extract_branch(following_source: bytes) -> bytes:
    """Return the rest of the statement in which `following_source` starts, including its block."""
    code = strip_string_literals(following_source)
    depth = 0
    for delimiter in re.finditer(rb"[{};]", code):
        depth += _BRACE_DEPTH_CHANGES[delimiter[0]]
        if depth <= 0:
            return code[: delimiter.start()]
    return code


def _collect_reachable_names(soul: Outline, root_names: set[bytes]) -> set[str]:
    reached_names = set(root_names)
    pending_names = list(root_names)
    while pending_names:
        function_name = pending_names.pop().decode(errors="replace")
        new_names = soul.identifiers_by_function.get(function_name, set()) - reached_names
        reached_names |= new_names
        pending_names += new_names
    return {name.decode(errors="replace") for name in reached_names}
