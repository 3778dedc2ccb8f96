"""The effect of a refused system call on the verdict.

A call that the soul's own code may have made is INCONCLUSIVE, because the code behind it never ran. A call that only a
shared library or a child program made, with a fallback, lets the soul pass, but never lets it be blamed for a
violation that the refusal could have caused.
"""

from collections.abc import Iterable, Iterator

from verify.checks.context import CheckContext
from verify.checks.policy import POLICY
from verify.checks.violations import Violation
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.network import SandboxDenial
from verify.datamodel.result import Finding

# A refused call does not make a soul call a deleting builtin or corrupt its own memory.
_INDEPENDENT_KINDS = ("deleted", "memory_error")


def find_refused_call_violations(context: CheckContext) -> Iterator[Violation]:
    """Yield a violation for each refused call that the soul's executable can make directly."""
    executable = context.case.subject.executable
    for evaluated_boot in context.boots:
        for name, denial in evaluated_boot.boot.refused_calls:
            if _can_make_call(executable, name):
                finding = Finding(
                    FindingCode.SANDBOX_CANNOT_RUN, denial.cause, denial.remedy, boots=(evaluated_boot.boot.name,)
                )
                yield Violation(evaluated_boot.purpose, "machine", finding, detail=denial)


def _can_make_call(executable: bytes, call_name: str) -> bool:
    """Return whether `executable` names the call's wrapper, or libc's generic `syscall`."""
    wrapper_prefix = b"io_uring_" if call_name == "io_uring_setup" else call_name.removesuffix("64").encode()
    return b"syscall\0" in executable or b"\0" + wrapper_prefix in executable


def attribute_to_refused_calls(context: CheckContext, violations: Iterable[Violation]) -> list[Violation]:
    """Replace each blocking violation that occurred only alongside refused calls with those refusals."""
    attributed = []
    for violation in violations:
        is_blocking = POLICY[violation.purpose][violation.kind].severity == "block"
        refusals = _find_refusals(context, violation) if is_blocking else []
        if not refusals or violation.kind in _INDEPENDENT_KINDS:
            attributed.append(violation)
            continue
        for refusal in refusals:
            message = f"{refusal.cause} That may be the cause of {violation.finding.code}."
            finding = Finding(FindingCode.SANDBOX_CANNOT_RUN, message, refusal.remedy, boots=violation.finding.boots)
            attributed.append(Violation(violation.purpose, "machine", finding, (refusal, violation.finding.code)))
    return attributed


def _find_refusals(context: CheckContext, violation: Violation) -> list[SandboxDenial]:
    """Return the refusals in the histories that show `violation`, or none if one of those histories had none."""
    if not violation.finding.boots:  # found by calling the runtime directly, whose code every boot shares
        return sorted(
            {refusal.denial for evaluated_boot in context.boots for refusal in evaluated_boot.boot.refused_calls}
        )
    refusals: set[SandboxDenial] = set()
    for boot_name in violation.finding.boots:
        history = context.history_by_boot_name.get(boot_name)
        boots = history.boots if history else []
        in_history = {refusal.denial for boot in boots for refusal in boot.refused_calls}
        if not in_history:
            return []
        refusals |= in_history
    return sorted(refusals)
