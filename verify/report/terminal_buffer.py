"""A buffer of terminal lines. Text from a soul is escaped, and cannot imitate the verdict line."""

import os
import re
import textwrap

import click

from verify.base.text import escape_for_terminal

_VERDICT_PREFIX = re.compile("GATE (?=PASS|BLOCK|INCONCLUSIVE)")
OUTCOME_COLORS = {"pass": "green", "block": "red", "inconclusive": "yellow", "hazard": "yellow", "accepted": "cyan"}


def sanitize_terminal_text(text: str) -> str:
    return _VERDICT_PREFIX.sub(r"GATE\\x20", escape_for_terminal(text))


def is_color_disabled() -> bool:
    return bool(os.environ.get("NO_COLOR")) or os.environ.get("TERM") == "dumb"


def _apply_style(text: str, style: str) -> str:
    if style == "skipped":
        return click.style(text, bold=False, dim=True)
    return click.style(text, fg=OUTCOME_COLORS.get(style), bold=True)


class TerminalBuffer:
    def __init__(self, width: int, encoding: str) -> None:
        self.width = width
        self.encoding = encoding
        self.lines: list[str] = []

    def add_paragraph(
        self,
        text: str,
        indent: str,
        max_line_count: int | None,
        style: str = "",
        styled_length: int = 0,
        hanging_indent: int = 2,
    ) -> None:
        """Wrap `text` to the buffer's width and add it, truncated to `max_line_count` lines unless that is None."""
        if max_line_count is not None:
            text = text[: self.width * (max_line_count + 1)]  # avoids wrapping text that is not displayed
        lines = textwrap.wrap(
            self.sanitize_text(text.replace("\n", " ")),
            self.width,
            initial_indent=indent,
            subsequent_indent=indent + " " * hanging_indent,
            max_lines=max_line_count,
            placeholder=" ...",
            break_on_hyphens=False,
        )
        for index, line in enumerate(lines):
            self.add_line(line, style if index == 0 else "", styled_length)

    def add_line(self, line: str, style: str = "", styled_length: int | None = None) -> None:
        """Add `line`, with `style` applied to its first `styled_length` characters, or to all if that is None.

        Each line is sanitized here even if its paragraph was, because wrapping can move a `::` to the start of a line.
        """
        line = self.sanitize_text(line).rstrip()
        if style:
            end = len(line) if styled_length is None else styled_length
            line = _apply_style(line[:end], style) + line[end:]
        self.lines.append(line)

    def sanitize_text(self, text: str) -> str:
        return sanitize_terminal_text(text).encode(self.encoding, "backslashreplace").decode(self.encoding)
