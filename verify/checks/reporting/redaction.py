"""Redact private text from reports.

Invariants:
- Redaction uses an allowlist. A text is shown only if it is known to be public; nothing is searched for secrets.
- Public texts are the executable's strings, since it gets published; the gate's synthetic values; and what
  identifies a node without quoting its content.
"""

import errno
import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus

from verify.checks.properties.replies import iter_json_leaves
from verify.contract.values import PLACEHOLDER_PATTERN, SYNTHETIC_VALUE_PREFIX, parse_request
from verify.datamodel.case import Case
from verify.runtime.nodes import IDENTIFIER_PATTERN, Node, get_field_text, has_public_label

REDACTED = "[withheld]"
SHOW_CONTENT_HINT = "--show-content shows what is withheld."
_PRINTF_CONVERSION_PATTERN = re.compile(r"(%[-+ #0-9.*]*[hlzjt]*[a-zA-Z])")
_NUMBER_PATTERN = re.compile(r" *-?[\d.]+(e[-+]\d+)?")
_WORD_PATTERN = re.compile(r"[\w:.-]*\w")
_ROUTE_WORD_PATTERN = re.compile(r"[a-z][a-z_.-]{0,24}|v\d")
_MIN_LITERAL_LENGTH = 3  # shorter strings occur in any executable by chance
_MAX_LITERAL_LENGTH = 400  # bounds the bytes that are read for each candidate
_LIBC_MESSAGES = (
    "free(): invalid pointer",
    "free(): double free",
    "double free or corruption",
    "malloc(): ",
    "Segmentation fault",
    "*** stack smashing detected ***",
    "*** buffer overflow detected ***",
    "error while loading shared libraries",
    *map(os.strerror, errno.errorcode),
)


class _PrefixMatch(NamedTuple):
    """A public prefix of a line. Matches are ordered by `literal_length`, and the greatest is the best."""

    literal_length: int  # the number of characters that matched literally
    redacted_prefix: str
    remainder: str


class Redactor:
    def __init__(self, case: Case) -> None:
        self.is_disabled = case.show_content
        self._case = case
        self._executable = case.subject.executable
        self._literals_by_prefix: dict[str, list[str]] = {}
        self._redacted_lines: dict[tuple[str, bool], str] = {}  # by (line, keep_numbers)

    def is_public(self, text: str) -> bool:
        if self.is_disabled or text.startswith(SYNTHETIC_VALUE_PREFIX):
            return True
        return text.encode(errors="replace") in self._executable or text in self._node_ids

    def redact_text(self, text: str, replacement: str = REDACTED) -> str:
        return text if self.is_public(text) else replacement

    def redact_label(self, node: Node, is_canary: bool = False) -> str:
        label = get_field_text(node, "label")
        return label if has_public_label(node) or is_canary else self.redact_text(label)

    def redact_name(self, text: str) -> str:
        """Redact a field such as a node's type, which holds a memory if the soul swaps its arguments."""
        return text if IDENTIFIER_PATTERN.fullmatch(text) else self.redact_text(text)

    def redact_request(self, request: str, replacement: str = REDACTED, is_route_missing: bool = False) -> str:
        """Redact each path segment and query value of `request`, since any of them can be a token.

        If `is_route_missing`, word-like segments are kept: the executable lacks them, and they name the route.
        """
        method, target = parse_request(request)
        path, query_separator, query = target.partition("?")
        segments = []
        for segment in path.split("/"):
            is_route_word = is_route_missing and _ROUTE_WORD_PATTERN.fullmatch(segment)
            segments.append(segment if is_route_word else self._redact_url_component(segment, replacement))
        parameters = []
        for parameter in query.split("&"):
            name, separator, value = parameter.partition("=")
            if not separator:  # a parameter with no name may itself be a token
                name = self._redact_url_component(name, replacement)
            parameters.append(name + separator + self._redact_url_component(value, replacement))
        return f"{method} {'/'.join(segments)}{query_separator}{'&'.join(parameters)}"

    def redact_route(self, request: str) -> str:
        """Return the explored route that `request` matches, or else the redacted `request`."""
        method, path = parse_request(request.partition("?")[0])
        for route, pattern in self._route_patterns.items():
            if pattern.fullmatch(f"{method} {path}"):
                return route
        return self.redact_request(request)

    def redact_output(self, text: str, keep_numbers: bool = False) -> str:
        """Return `text` with only what the executable's strings and printf formats account for in each line.

        The values of numeric conversions are redacted too, unless `keep_numbers` is true.
        """
        if self.is_disabled:
            return text
        lines = text.split("\n")
        for line in set(lines):
            if (line, keep_numbers) not in self._redacted_lines:
                self._redacted_lines[line, keep_numbers] = self._redact_line(line, keep_numbers)
        return "\n".join(self._redacted_lines[line, keep_numbers] for line in lines)

    @cached_property
    def declared_values(self) -> set[str]:
        """Every value in the contract's requests, URL-decoded. Any of them may be a secret."""
        values: list[str] = []
        for route in self._case.subject.contract.success_routes:
            values += re.split("[ /?&=]", route.request)
            values += (str(leaf) for _, leaf in iter_json_leaves([route.json, route.headers]))
        return {*map(unquote, values), *map(unquote_plus, values)}

    @cached_property
    def _route_patterns(self) -> dict[str, re.Pattern[str]]:
        """The explored routes, most specific first. Keys are redacted: a contract's route may hold a token."""
        requests = {route.request for exploration in self._case.explorations for route in exploration.routes}
        return {
            self.redact_request(request): re.compile(re.escape(request).replace(r"\{\}", "[^/]*"))
            for request in sorted(requests, key=lambda request: (request.count("{}"), -len(request), request))
        }

    @cached_property
    def _node_ids(self) -> set[str]:
        histories = self._case.histories
        initial_states = {id(history.trial.initial_state): history.trial.initial_state for history in histories}
        node_ids = set[str]().union(*(state.node_ids for state in initial_states.values()))
        for history in histories:
            for boot in history.boots:
                node_ids.update(node["id"] for node in boot.created_nodes)
        return node_ids

    def _redact_url_component(self, component: str, replacement: str) -> str:
        if component == "{}" or PLACEHOLDER_PATTERN.fullmatch(component):
            return component
        return self.redact_text(component, replacement)

    def _redact_line(self, line: str, keep_numbers: bool) -> str:
        """Consume the public prefixes of `line`, and redact everything from the first text that is not public."""
        redacted_line = ""
        while line:
            match = self._match_public_prefix(line, keep_numbers)
            if match is None:
                return redacted_line + REDACTED
            redacted_line += match.redacted_prefix
            line = match.remainder
        return redacted_line

    def _match_public_prefix(self, line: str, keep_numbers: bool) -> _PrefixMatch | None:
        """Match a string of the executable, or else a node id, or else one ASCII punctuation or space character."""
        matches = (self._match_format(literal, line, keep_numbers) for literal in self._iter_candidate_literals(line))
        if best_match := max(filter(None, matches), default=None):
            return best_match
        word = _WORD_PATTERN.match(line)
        if word and word[0] in self._node_ids:
            return _PrefixMatch(word.end(), word[0], line[word.end() :])
        if line[0].isascii() and not line[0].isalnum():
            return _PrefixMatch(1, line[0], line[1:])
        return None

    def _iter_candidate_literals(self, line: str) -> Iterator[str]:
        yield from filter(line.startswith, _LIBC_MESSAGES)
        prefix = line[:_MIN_LITERAL_LENGTH]
        if prefix not in self._literals_by_prefix:
            self._literals_by_prefix[prefix] = list(self._find_literals(prefix.encode(errors="replace")))
        yield from self._literals_by_prefix[prefix]

    def _find_literals(self, prefix: bytes) -> Iterator[str]:
        """Yield the first line of each C string in the executable that starts with `prefix`."""
        if len(prefix) < _MIN_LITERAL_LENGTH:
            return
        offset = 0
        while (terminator_offset := self._executable.find(b"\0" + prefix, offset)) >= 0:
            offset = terminator_offset + 1
            literal = self._executable[offset : offset + _MAX_LITERAL_LENGTH].partition(b"\0")[0]
            yield literal.decode(errors="replace").partition("\n")[0]

    def _match_format(self, printf_format: str, line: str, keep_numbers: bool) -> _PrefixMatch | None:
        """Match `printf_format` against the start of `line`, and redact the arguments."""
        redacted_prefix, *parts = _PRINTF_CONVERSION_PATTERN.split(printf_format)
        if not redacted_prefix or not line.startswith(redacted_prefix):
            return None
        literal_length = len(redacted_prefix)
        remainder = line[literal_length:]
        for conversion, literal in zip(parts[::2], parts[1::2], strict=True):
            match = self._match_argument(conversion, literal, remainder, keep_numbers)
            if match is None:
                return None
            literal_length += match.literal_length
            redacted_prefix += match.redacted_prefix
            remainder = match.remainder
        if redacted_prefix[-1].isalnum() and remainder[:1].isalnum():  # the match ends inside a word
            return None
        return _PrefixMatch(literal_length, redacted_prefix, remainder)

    def _match_argument(self, conversion: str, literal: str, text: str, keep_numbers: bool) -> _PrefixMatch | None:
        """Match the argument of one printf `conversion`, and the `literal` that follows it, at the start of `text`."""
        number = None if conversion[-1] in "sc" else _NUMBER_PATTERN.match(text)
        end = number.end() if number else text.find(literal)
        if end < 0 or not text.startswith(literal, end):
            return None
        if not number:
            argument = self._redact_line(text[:end], keep_numbers)
        elif keep_numbers:
            argument = text[:end]
        else:
            argument = REDACTED
        return _PrefixMatch(len(literal), argument + literal, text[end + len(literal) :])
