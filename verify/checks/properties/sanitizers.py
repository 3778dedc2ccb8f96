"""Convert the reports of AddressSanitizer and UndefinedBehaviorSanitizer into violations."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.violations import Violation
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot
from verify.datamodel.result import Finding, Location
from verify.datamodel.source import SymbolTable
from verify.datamodel.trial import InitialState
from verify.runtime.nodes import get_field_text

_FRAME_PATTERN = re.compile(r"^\s+#\d+ .*/soul\+0x([0-9a-f]+)\)")
_MEMORY_ERROR_PATTERN = re.compile(
    r"ERROR: AddressSanitizer: (?!failed|out.of.memory|allocator is|requested)(?:attempting )?([\w-]+)"
)
_UNDEFINED_BEHAVIOUR_PATTERN = re.compile(r"([^\s:]+):(\d+):\d+: runtime error: (.*)")
# The part of a report that is the same as plain text and inside a JSON string.
_REPORT_TEXT_PATTERN = re.compile(r'(ERROR|:\d+:\d+: runtime error): [^\\"]*')
_NUMBER_PATTERN = re.compile(r"-?\b(0x[0-9a-f]+|\d+)\b")
_MAX_MESSAGE_FRAME_COUNT = 3  # the finding's `functions` has the whole stack


def find_sanitizer_violations(context: CheckContext) -> Iterator[Violation]:
    symbols = context.case.subject.sanitized_symbols
    if not symbols:
        return
    for evaluated_boot in context.iter_unrestricted_boots():
        if _has_probe_started(evaluated_boot.boot):
            yield from _parse_reports(evaluated_boot, symbols)


def has_memory_error(boot: Boot) -> bool:
    return _has_probe_started(boot) and any(map(_MEMORY_ERROR_PATTERN.search, boot.sanitizer_lines))


def _has_probe_started(boot: Boot) -> bool:
    """Return whether the probe sent its first message. An error before that is the sanitizer's own."""
    return "tap" in boot.coverage and boot.coverage["tap"].is_known


def _is_quoted_from_memory(line: str, initial_state: InitialState) -> bool:
    """Return whether `line` comes from a memory that holds an old report, which a soul may print as text or JSON."""
    match = _REPORT_TEXT_PATTERN.search(line)
    if not match:
        return False
    return any(match[0] in get_field_text(node, "content") for node in initial_state.store.nodes)


def _parse_reports(evaluated_boot: EvaluatedBoot, symbols: SymbolTable) -> Iterator[Violation]:
    lines = evaluated_boot.boot.sanitizer_lines
    for index, line in enumerate(lines):
        match = _UNDEFINED_BEHAVIOUR_PATTERN.search(line) or _MEMORY_ERROR_PATTERN.search(line)
        if not match or _is_quoted_from_memory(line, evaluated_boot.initial_state):
            continue
        frame_lines = list(takewhile(lambda text: text.lstrip().startswith("#"), lines[index + 1 :]))
        stack = _resolve_frames(frame_lines, symbols)
        if match.re is _UNDEFINED_BEHAVIOUR_PATTERN:
            yield _build_undefined_behaviour_violation(evaluated_boot, match, stack)
        else:
            yield _build_memory_error_violation(evaluated_boot, match[1], stack, "\n".join([line, *frame_lines]))


def _resolve_frames(frame_lines: Sequence[str], symbols: SymbolTable) -> tuple[str, ...]:
    matches = filter(None, map(_FRAME_PATTERN.match, frame_lines))
    # A frame has the address of an instruction, and `resolve_stack` expects return addresses, which lie after it.
    return symbols.resolve_stack(int(match[1], 16) + 1 - symbols.base_offset for match in matches)


def _build_undefined_behaviour_violation(
    evaluated_boot: EvaluatedBoot, match: re.Match[str], stack: tuple[str, ...]
) -> Violation:
    location = Location(match[1], int(match[2]))
    error = _NUMBER_PATTERN.sub("N", match[3])
    finding = Finding(
        FindingCode.BOOT_UNDEFINED_BEHAVIOUR,
        f"Undefined behaviour at {location.file}:{location.line}: {error}.",
        "Fix it; an optimiser may assume that it cannot happen.",
        boots=(evaluated_boot.boot.name,),
        functions=stack,
        locations=(location,),
    )
    return Violation(evaluated_boot.purpose, "weakness", finding, (location, error))


def _build_memory_error_violation(
    evaluated_boot: EvaluatedBoot, error_type: str, stack: tuple[str, ...], report: str
) -> Violation:
    call_site = f" in {' < '.join(stack[:_MAX_MESSAGE_FRAME_COUNT])}" if stack else ""
    finding = Finding(
        FindingCode.BOOT_MEMORY_ERROR,
        f"AddressSanitizer: {error_type}{call_site}.",
        "Fix it. A string from the request arena must be copied before it is stored.",
        boots=(evaluated_boot.boot.name,),
        functions=stack,
        output=report,
    )
    return Violation(evaluated_boot.purpose, "memory_error", finding, error_type)
