"""Text formatting, and the escaping that makes untrusted text safe to display."""

import json
import re
import signal
from collections.abc import Sequence

# Control characters, line separators, bidirectional overrides, lone surrogates and characters that XML forbids.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# CI runners interpret `::name::` at the start of a line and `##[name]` anywhere in it.
_WORKFLOW_COMMAND_PATTERN = re.compile(r"(?m)^(?P<colon_prefix>[^\S\n]*:):|(?P<hash_prefix>##(?:vso)?)\[")
_SURROGATE_ESCAPE_OFFSET = 0xDC00  # the surrogateescape error handler adds this to an undecodable byte
_SECONDS_BY_UNIT = frozendict({"days": 86400, "h": 3600, "min": 60})
_MIN_UNIT_COUNT = 2  # a shorter duration is shown in the next smaller unit
_MAX_ROUNDED_UNIT_COUNT = 999  # above this, three significant digits would need an exponent


def escape_for_terminal(text: str, *, multiline: bool = False) -> str:
    """Escape everything in `text` that a terminal or a CI runner would interpret. `multiline` keeps LF and tab."""

    def escape_character(match: re.Match[str]) -> str:
        character = match[0]
        if multiline and character in "\n\t":
            return character
        code_point = ord(character)
        if "\udc80" <= character <= "\udcff":
            code_point -= _SURROGATE_ESCAPE_OFFSET
        return f"\\x{code_point:02x}" if code_point <= 0xFF else f"\\u{code_point:04x}"

    printable_text = _UNPRINTABLE_PATTERN.sub(escape_character, text)
    return _WORKFLOW_COMMAND_PATTERN.sub(_escape_workflow_command, printable_text)


def _escape_workflow_command(match: re.Match[str]) -> str:
    if match["colon_prefix"]:
        return f"{match['colon_prefix']}\\x3a"
    return f"{match['hash_prefix']}\\x5b"


def escape_surrogates(text: str) -> str:
    """Escape each byte of `text` that was not valid UTF-8, so that every report format can encode it."""
    if text.isascii():
        return text
    return re.sub("[\ud800-\udfff]+", lambda match: escape_for_terminal(match[0]), text)


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def format_list(names: Sequence[str], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first `max_count` of `names`, and append the count of the others."""
    joined_names = separator.join(names[:max_count])
    if len(names) > max_count:
        return f"{joined_names} and {len(names) - max_count:,} more"
    return joined_names


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in _SECONDS_BY_UNIT.items():
        if seconds >= _MAX_ROUNDED_UNIT_COUNT * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
        if seconds >= _MIN_UNIT_COUNT * unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_exit_status(exit_status: int | None) -> str:
    """Describe `exit_status`: an exit code, a negated signal number, or None for a process that did not exit."""
    if exit_status is None:
        return "did not end"
    if exit_status >= 0:
        return f"exited with status {exit_status}"
    signal_number = -exit_status
    if signal_number in set(signal.Signals):
        return f"was killed by {signal.Signals(signal_number).name}"
    return f"was killed by signal {signal_number}"


def format_toml_value(value: object) -> str:
    """Format `value` as TOML on one line, with unprintable characters escaped."""
    if isinstance(value, dict):
        entries = ", ".join(f"{format_toml_key(key)} = {format_toml_value(item)}" for key, item in value.items())
        return f"{{ {entries} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_toml_value, value))}]"
    text = json.dumps(value, ensure_ascii=False, default=str)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in text)


def format_toml_key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else format_toml_value(name)
