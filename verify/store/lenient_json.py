"""Parse JSON as C runtimes write it: with invalid UTF-8, raw control characters and the `nan` of printf's %g."""

import codecs
import json
import re
from contextlib import suppress
from typing import Any

import msgspec

MAX_NESTING_DEPTH = 200
NESTING_ERROR_MESSAGE = f"it is nested more than {MAX_NESTING_DEPTH} deep"
_PRINTF_CONSTANT_PATTERN = re.compile(r'("(?:[^"\\]++|\\.)*+")|-?\b(?:nan|inf)\b', re.S)
_LONE_SURROGATE_PATTERN = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # except those that stand for invalid bytes


class StoreParseError(Exception):
    """The bytes are not a store. The message gives the reason, and quotes none of them."""

    def __init__(self, reason: str, is_truncated: bool = False) -> None:
        super().__init__(reason)
        self.is_truncated = is_truncated  # empty or incomplete, as opposed to in an unsupported layout


def parse_json(data: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(data)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise StoreParseError("it is UTF-16 text; save it as UTF-8")
    text = data.decode("utf-8-sig", "surrogateescape")
    try:
        return _parse_with_printf_constants(text)
    except json.JSONDecodeError as error:
        raise _convert_decode_error(text, error) from error
    except RecursionError as error:
        raise StoreParseError(NESTING_ERROR_MESSAGE) from error
    except ValueError as error:
        raise StoreParseError(str(error)) from error


def _parse_with_printf_constants(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        if not _PRINTF_CONSTANT_PATTERN.match(text, error.pos):
            raise
        return json.loads(_PRINTF_CONSTANT_PATTERN.sub(lambda match: match[1] or "NaN", text), strict=False)


def _convert_decode_error(text: str, error: json.JSONDecodeError) -> StoreParseError:
    if not text or text.isspace():
        return StoreParseError("it is empty", is_truncated=True)
    is_truncated = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
    summary = "it is cut short" if is_truncated else "it is not valid JSON"
    detail = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    return StoreParseError(f"{summary} ({detail})", is_truncated)


def encode_json(value: Any) -> bytes:
    """Encode `value` compactly. Bytes that were invalid UTF-8 are written back unchanged."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    text = _LONE_SURROGATE_PATTERN.sub(lambda match: f"\\u{ord(match[0]):x}", text)
    return text.encode(errors="surrogateescape")


def validate_nesting_depth(values: list[Any]) -> None:
    containers = [value for value in values if type(value) in (dict, list)]
    for _ in range(MAX_NESTING_DEPTH):
        containers = [child for container in containers for child in _list_child_containers(container)]
        if not containers:
            return
    raise StoreParseError(NESTING_ERROR_MESSAGE)


def _list_child_containers(container: Any) -> list[Any]:
    """Leave out a list that starts with a float: it is a vector, and too long to be worth traversing."""
    members = container.values() if type(container) is dict else container
    return [
        member
        for member in members
        if type(member) is dict or (type(member) is list and member and type(member[0]) is not float)
    ]
