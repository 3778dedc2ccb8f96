"""Scan a soul's stdout and stderr. Every byte is scanned, and only the amount that is retained has limits."""

import re

from verify.datamodel.coverage import Coverage
from verify.runtime.diagnostics import FORGET_LOG_MARKER

MAX_LOG_LINE_COUNT = 1_000_000
MAX_DIAGNOSTIC_LINE_COUNT = 200
MAX_SANITIZER_LINE_COUNT = 2000
MAX_LINE_BYTES = 1 << 20
RETAINED_OUTPUT_BYTES = 32 << 10  # at the start of the output, and again at its end
_MAX_RETAINED_LINE_LENGTH = 500
# A sanitizer is stuck if it has printed more lines than this, and the last few are all the same error.
_STUCK_SANITIZER_LINE_COUNT = 20
_REPEATED_ERROR_LINE_COUNT = 3
_ANSI_ESCAPE = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
_DIAGNOSTIC_LINE = re.compile(rb"eg[_-]diag|census|\blegs?\b", re.IGNORECASE)
_DIAGNOSTIC_KEYWORDS = (b"eg_diag", b"eg-diag", b"census", b"leg")  # a faster, necessary condition for a match
_SANITIZER_LINE = re.compile(rb"Sanitizer|ASan |runtime error: |^\s+#\d+ 0x|^(freed|previously allocated|allocated) by")


class OutputScanner:
    def __init__(self, forget_log_pattern: str | None, is_sanitized: bool = False) -> None:
        self._forget_log_pattern = re.compile(forget_log_pattern) if forget_log_pattern else None
        self._is_sanitized = is_sanitized
        self._partial_lines = {"stdout": b"", "stderr": b""}
        self._head = b""
        self._tail = b""
        self._byte_count = 0
        self._forget_line_count = 0
        self.forget_log_lines: list[tuple[str, str]] = []  # the stream and text of lines that may report a deletion
        self.diagnostic_lines: list[str] = []
        self.sanitizer_lines: list[str] = []

    @property
    def is_sanitizer_stuck(self) -> bool:
        """Whether AddressSanitizer repeats one line for ever, as it does when it cannot map its shadow memory."""
        if len(self.sanitizer_lines) <= _STUCK_SANITIZER_LINE_COUNT:
            return False
        return all("DEADLYSIGNAL" in line for line in self.sanitizer_lines[-_REPEATED_ERROR_LINE_COUNT:])

    @property
    def retained_output(self) -> str:
        omitted_byte_count = self._byte_count - len(self._head) - len(self._tail)
        omission_notice = b"\n[%d bytes not kept]\n" % omitted_byte_count if omitted_byte_count else b""
        return (self._head + omission_notice + self._tail).decode(errors="backslashreplace")

    def feed_output(self, stream: str, data: bytes) -> None:
        """Scan the next `data` of `stream`. Empty `data` marks the end of the stream."""
        self._byte_count += len(data)
        head_capacity = RETAINED_OUTPUT_BYTES - len(self._head)
        self._head += data[:head_capacity]
        self._tail = (self._tail + data[head_capacity:])[-RETAINED_OUTPUT_BYTES:]
        complete_lines = self._partial_lines[stream] + data
        partial_line = b""
        if data:
            complete_lines, _, partial_line = complete_lines.rpartition(b"\n")
        self._scan_lines(stream, complete_lines)
        if len(partial_line) > MAX_LINE_BYTES:
            # The half that is carried over may be scanned twice, which is harmless: deletions are counted by id.
            self._scan_lines(stream, partial_line)
            partial_line = partial_line[-MAX_LINE_BYTES // 2 :]
        self._partial_lines[stream] = partial_line

    def get_coverage(self, source: str) -> Coverage:
        pattern = self._forget_log_pattern
        query = f"lines matching {pattern.pattern}" if pattern else f"lines holding {FORGET_LOG_MARKER}"
        provenance = f"all {self._byte_count:,} bytes of stdout and stderr, read as they were written"
        retained_count = len(self.forget_log_lines)
        is_truncated = self._forget_line_count > retained_count
        return Coverage(source, query, self._forget_line_count, retained_count, is_truncated, provenance)

    def _scan_lines(self, stream: str, text: bytes) -> None:
        may_have_diagnostics = self._may_have_diagnostics(text)
        may_have_forget_lines = self._forget_log_pattern or FORGET_LOG_MARKER.encode() in text
        if not (may_have_forget_lines or may_have_diagnostics or self._is_sanitized):
            return  # most output needs no scan line by line
        for raw_line in _ANSI_ESCAPE.sub(b"", text).split(b"\n"):
            line = raw_line.rstrip(b"\r").decode(errors="surrogateescape")
            if self._is_forget_line(line):
                self._add_forget_line(stream, line)
            elif self._is_sanitized and _SANITIZER_LINE.search(raw_line):
                self._add_sanitizer_line(line)
            elif may_have_diagnostics:
                self._add_if_diagnostic(raw_line, line)

    def _may_have_diagnostics(self, text: bytes) -> bool:
        if len(self.diagnostic_lines) >= MAX_DIAGNOSTIC_LINE_COUNT:
            return False
        lowercase_text = text.lower()
        return any(keyword in lowercase_text for keyword in _DIAGNOSTIC_KEYWORDS)

    def _is_forget_line(self, line: str) -> bool:
        if self._forget_log_pattern:
            return bool(self._forget_log_pattern.search(line))
        return FORGET_LOG_MARKER in line

    def _add_forget_line(self, stream: str, line: str) -> None:
        self._forget_line_count += 1
        if len(self.forget_log_lines) < MAX_LOG_LINE_COUNT:
            self.forget_log_lines.append((stream, line))

    def _add_sanitizer_line(self, line: str) -> None:
        if len(self.sanitizer_lines) < MAX_SANITIZER_LINE_COUNT or "ERROR" in line:
            self.sanitizer_lines.append(line[:_MAX_RETAINED_LINE_LENGTH])

    def _add_if_diagnostic(self, raw_line: bytes, line: str) -> None:
        if len(self.diagnostic_lines) < MAX_DIAGNOSTIC_LINE_COUNT and _DIAGNOSTIC_LINE.search(raw_line):
            self.diagnostic_lines.append(line[:_MAX_RETAINED_LINE_LENGTH])
