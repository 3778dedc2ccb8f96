"""Check that the soul's C source equals what its El sources generate."""

import codecs
import re
from itertools import zip_longest

from verify.base.text import format_exit_status
from verify.datamodel.coverage import Coverage
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Check, Finding, Location, build_check
from verify.datamodel.source import RegenerationResult

_MAX_QUOTED_LINE_LENGTH = 120  # generated lines can be very long
_DENIED_WRITE_PATTERN = re.compile("Read-only file system|Permission denied")


def check_generated_source(file_name: str, source: bytes, regeneration: RegenerationResult) -> Check:
    actual_lines = _split_lines(source)
    expected_lines = _split_lines(regeneration.output)
    coverage = Coverage.create_complete(
        file_name, "every line, against the output of `regenerate`", len(actual_lines), "run in this run"
    )
    findings = []
    # A command that failed to overwrite the source, and then printed it, would confirm any source.
    if regeneration.exit_status != 0 or _DENIED_WRITE_PATTERN.search(regeneration.stderr_text):
        findings.append(_build_command_failure_finding(file_name, regeneration))
    elif actual_lines != expected_lines:
        findings.append(_build_stale_finding(file_name, actual_lines, expected_lines))
    return build_check("fresh", f"{file_name} is what `regenerate` prints", [coverage], findings)


def _build_command_failure_finding(file_name: str, regeneration: RegenerationResult) -> Finding:
    exit_status = regeneration.exit_status
    failure = "was denied access to a file" if exit_status == 0 else format_exit_status(exit_status)
    return Finding(
        FindingCode.BUILD_REGENERATE,
        f"`regenerate` {failure}, so whether {file_name} is fresh is not known.",
        "It must print the C source and exit 0. It has no network, and may write only under $TMPDIR.",
        outcome="inconclusive",
        output=regeneration.stderr_text,
    )


def _build_stale_finding(file_name: str, actual_lines: list[bytes], expected_lines: list[bytes]) -> Finding:
    line_pairs = list(zip_longest(actual_lines, expected_lines))
    line_number = next(number for number, (actual, expected) in enumerate(line_pairs, 1) if actual != expected)
    actual_text, expected_text = map(_format_line, line_pairs[line_number - 1])
    return Finding(
        FindingCode.BUILD_STALE,
        f"{file_name} is stale: line {line_number} is {actual_text}, and `regenerate` gives {expected_text}.",
        f"Write the output of `regenerate` to {file_name}, and commit it.",
        locations=(Location(file_name, min(line_number, len(actual_lines))),),
    )


def _split_lines(source: bytes) -> list[bytes]:
    """Return the lines of `source` as the compiler reads them, ignoring a BOM and the style of line endings."""
    return source.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").removesuffix(b"\n").split(b"\n")


def _format_line(line: bytes | None) -> str:
    if line is None:
        return "past the end"
    return f"`{line.decode(errors='backslashreplace')[:_MAX_QUOTED_LINE_LENGTH]}`"
