"""Parsers for the string values of a contract: durations, versions, addresses, requests and `{name}` placeholders."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple
from urllib.parse import unquote

from packaging.version import InvalidVersion, Version

Duration = str | float
LOOPBACK_HOST = "127.0.0.1"
MAX_PORT = 65535

PLACEHOLDER_PATTERN = re.compile(r"\{([A-Za-z_]\w*)(?::\.\d{1,9})?\}")  # "{id:.8}" is the first 8 characters
# Every scenario defines these: the ids of canaries with edges, and two texts that are hard to store.
LINKED_CANARY_PLACEHOLDERS = ("linked_1", "linked_2", "linked_3")
LONG_TEXT_PLACEHOLDER = "long_text"
AWKWARD_TEXT_PLACEHOLDER = "awkward_text"
CREDENTIAL_FIELD_PATTERN = re.compile(r"(?i)_?(auth|authorization|(\w+_?)?token|secret|password|api_?key)")
SYNTHETIC_VALUE_PREFIX = "probe7"  # starts every value that the gate generates; the probe traces comparisons with it

_SECONDS_PER_UNIT = frozendict(ms=0.001, s=1, m=60, h=3600, d=86400, w=7 * 86400, y=365 * 86400)
_DURATION_PART_PATTERN = re.compile(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|w|y) ?")
_MAX_DURATION_YEARS = 100
# A date in this range is a positive Unix time in every time zone, and fits in 64 bits as nanoseconds.
_MIN_CLOCK_YEAR = 1971
_MAX_CLOCK_YEAR = 2200
_REQUEST_PATTERN = re.compile(r"([A-Z]+) +(/[^\x00-\x1f\x7f]*)")
_ADDRESS_PATTERN = re.compile(r"(?:\w+://)?(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?/?")
_LOOPBACK_ALIASES = ("localhost", "::1", "::", "0.0.0.0")


def parse_duration(duration: Duration) -> float:
    """Return `duration` in seconds. It is a number of seconds, or text such as "90s", "48h" or "1h30m"."""
    if isinstance(duration, str):
        if not duration or _DURATION_PART_PATTERN.sub("", duration):
            raise ValueError(f'{duration!r} is not a duration; write one such as "90s", "10m", "48h" or "30d"')
        parts = _DURATION_PART_PATTERN.findall(duration)
        duration = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)
    if not 0 <= duration <= _MAX_DURATION_YEARS * _SECONDS_PER_UNIT["y"]:
        raise ValueError(f"a duration must be between 0 and {_MAX_DURATION_YEARS} years")
    return duration


def parse_clock(text: str) -> tuple[float, bool]:
    """Return the Unix time and True for a date such as "2028-02-29", or an offset and False for "+1d" or "-2h"."""
    if text.startswith("+"):
        return parse_duration(text[1:]), False
    if text.startswith("-"):
        return -parse_duration(text[1:]), False
    try:
        date = datetime.fromisoformat(text)
    except ValueError as error:
        raise ValueError(f'{text!r} is not a clock; write "+1d", "-2h" or a date such as "2028-02-29"') from error
    if not _MIN_CLOCK_YEAR <= date.year <= _MAX_CLOCK_YEAR:
        raise ValueError(f"a clock's date must be in the years {_MIN_CLOCK_YEAR} to {_MAX_CLOCK_YEAR}, not {date.year}")
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp(), True


def parse_version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion as error:
        raise ValueError(f'{text!r} is not a version; name one release, such as "v1.0.0-20260501"') from error


def parse_request(line: str) -> tuple[str, str]:
    """Return the method and the target of a request `line`."""
    match = _REQUEST_PATTERN.fullmatch(line.strip())
    if not match:
        raise ValueError(f'{line!r} is not a request; write a method and a path, such as "GET /health"')
    return match[1], match[2]


def is_write_request(request: str) -> bool:
    method, _ = parse_request(request)
    return method not in ("GET", "HEAD")


def is_request_match(pattern: str, request: str) -> bool:
    """Return whether `request`, with or without its query string, matches a glob such as "DELETE /api/sessions/*"."""
    pattern_method, pattern_target = parse_request(pattern)
    method, target = parse_request(request)
    if method != pattern_method:
        return False
    glob = pattern_target.replace("?", "[?]")  # `?` starts a query string, and is not a wildcard
    decoded_path = unquote(target.partition("?")[0])
    return fnmatchcase(target, glob) or fnmatchcase(decoded_path, glob)


def extract_credentials(body: Any) -> dict[str, Any]:
    """Return the top-level fields of `body` whose names match CREDENTIAL_FIELD_PATTERN."""
    if not isinstance(body, dict):
        return {}
    return {name: body[name] for name in filter(CREDENTIAL_FIELD_PATTERN.fullmatch, body)}


def count_common_path_segments(first_path: str, second_path: str) -> int:
    """Return the number of leading segments that are equal in both paths."""
    segment_equalities = map(eq, first_path.split("/"), second_path.split("/"), strict=False)
    return len(list(takewhile(bool, segment_equalities)))


class Address(NamedTuple):
    """Port 0 denotes a host name that was only resolved or, in `offline`, every port of the host."""

    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if "::" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host


def normalize_address(host: str, port: int) -> Address:
    """Return the canonical address, so that `localhost:7771` and `127.0.0.1:7771` compare equal."""
    host = host.lower().strip("[]").rstrip(".").removeprefix("::ffff:")
    return Address(LOOPBACK_HOST if host in _LOOPBACK_ALIASES else host, port)


def parse_address(text: str) -> Address:
    if text.startswith("unix:"):
        return Address(text, 0)
    match = _ADDRESS_PATTERN.fullmatch(text)
    if not match or int(match[2] or 0) > MAX_PORT:
        raise ValueError(f'{text!r} is not an address; write one such as "127.0.0.1:7771" or "api.example.com"')
    return normalize_address(match[1], int(match[2] or 0))


def substitute_placeholders(template: Any, values: Mapping[str, Any]) -> Any:
    """Replace each `{name}` that is in `values`, in every string of `template`.

    A string that consists of one placeholder is replaced by the value itself, which keeps its type.
    """
    if isinstance(template, str):
        if placeholder := PLACEHOLDER_PATTERN.fullmatch(template):
            return _resolve_placeholder(placeholder, values)
        return PLACEHOLDER_PATTERN.sub(lambda match: str(_resolve_placeholder(match, values)), template)
    if isinstance(template, dict):
        return {key: substitute_placeholders(item, values) for key, item in template.items()}
    if isinstance(template, list | tuple):
        return type(template)(substitute_placeholders(item, values) for item in template)
    return template


def _resolve_placeholder(placeholder: re.Match[str], values: Mapping[str, Any]) -> Any:
    name = placeholder[1]
    if name not in values:
        return placeholder[0]
    max_length = placeholder[0].removesuffix("}").partition(":.")[2]
    if max_length:
        return str(values[name])[: int(max_length)]
    return values[name]
