"""String and integer literals in preprocessed C."""

import re
from collections.abc import Iterator

from verify.csource.outline import Outline

# Also matches a character literal, without group 1, so that a `"` inside one does not start a string.
STRING_LITERAL_PATTERN = re.compile(rb""""((?:[^"\\\n]++|\\.)*+)"|'(?:[^'\\\n]++|\\.)*+\'""")
_PATH_PATTERN = re.compile(r"(?:[A-Z]{3,7} )?/[\w/:{}<>*%.-]*(?:\?\w+=)?", re.ASCII)
_FIELD_PATTERN = re.compile(r'(?:\\"|[?&]|\$\.)?([a-z]\w{0,23})(?:\\":?(?:\\")?|=)?', re.ASCII)
_INTEGER_PATTERN = re.compile(r"(-?)(0[xX][\da-fA-F]+|0[0-7]*|[1-9]\d*)[uUlL]*")
_ESCAPE_PATTERN = re.compile(rb"\\(?:[0-7]{1,3}|x[\da-fA-F]{2}|[abfnrtv\\'\"])")


def iter_string_literals(outline: Outline) -> Iterator[tuple[int, str]]:
    """Yield the end offset and the contents, still escaped, of each non-empty string outside system headers."""
    for item in outline.items:
        if item.is_system:
            continue
        for match in STRING_LITERAL_PATTERN.finditer(outline.text, item.start_offset, item.end_offset):
            if match[1]:
                yield match.end(), match[1].decode(errors="replace")


def extract_paths_and_fields(outline: Outline) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the literals that may be routes, and the words that may be request fields, the most likely first."""
    literals = dict.fromkeys(text for _, text in iter_string_literals(outline))
    paths = tuple(filter(_PATH_PATTERN.fullmatch, literals))
    field_matches = list(filter(None, map(_FIELD_PATTERN.fullmatch, literals)))
    # A word with JSON or query string punctuation is more likely to be a field than a bare word.
    field_matches.sort(key=lambda match: match[0] == match[1])
    return paths, tuple(dict.fromkeys(match[1] for match in field_matches))


def unescape_c_string(contents: bytes) -> str:
    """Decode the `contents` between a string literal's quotes, up to the first NUL."""
    data = _ESCAPE_PATTERN.sub(lambda escape: escape[0].decode("unicode_escape").encode("latin-1", "replace"), contents)
    return data.partition(b"\0")[0].decode(errors="backslashreplace")


def parse_c_integer(literal: str) -> int | None:
    match = _INTEGER_PATTERN.fullmatch(literal)
    if not match:
        return None
    sign, digits = match.groups()
    if "x" in digits.lower():
        return int(sign + digits, 16)
    if digits.startswith("0"):
        return int(sign + digits, 8)
    return int(sign + digits)
