"""Check that each boot became ready, ran through its window, and shut down cleanly.

A boot gets at most one lifecycle failure: that of the first function in `_FAILURE_FINDERS` that returns one.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from verify.base.text import format_duration, format_exit_status
from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.properties.sanitizers import has_memory_error
from verify.checks.reporting.redaction import SHOW_CONTENT_HINT
from verify.checks.violations import Violation, ViolationKind
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.hangs import describe_boot_hang
from verify.datamodel.history import TerminationReason
from verify.datamodel.result import Finding

_MAX_OUTPUT_LENGTH = 2000  # taken from the end, where the cause of an exit is
_KEEP_REMEDY = "Run with --keep DIR to keep this boot's home directory and log."


class _LifecycleFailure(NamedTuple):
    kind: ViolationKind
    code: FindingCode
    message: str
    remedy: str
    detail: Hashable = ()


def find_boot_violations(context: CheckContext) -> Iterator[Violation]:
    if context.probe_detach_reason:
        finding = Finding(
            FindingCode.SANDBOX_CANNOT_RUN,
            f"The gate cannot follow this soul: {context.probe_detach_reason}.",
            "Start it in the foreground and in one process, with whatever variable in [boot.env] does that.",
        )
        yield Violation("ordinary", "machine", finding, context.probe_detach_reason)
    for evaluated_boot in context.boots:
        yield from _find_gate_limitations(context, evaluated_boot)
        yield from _find_lifecycle_violation(context, evaluated_boot)


def _find_gate_limitations(context: CheckContext, evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    boot = evaluated_boot.boot
    for denial in boot.sandbox_denials:
        finding = Finding(FindingCode.SANDBOX_CANNOT_RUN, denial.cause, denial.remedy, boots=(boot.name,))
        yield Violation(evaluated_boot.purpose, "machine", finding, denial)
    if (
        context.is_watchdog_exit(boot)
        and evaluated_boot.durability.history.trial.name not in context.retried_trial_names
    ):
        finding = Finding(
            FindingCode.BOOT_WINDOW,
            "The soul's clock could not be run, as it exits when the gate delays a tick.",
            f"If that is a watchdog, turn it off for the gate with a variable in [boot.env]. {_KEEP_REMEDY}",
            boots=(boot.name,),
        )
        yield Violation(evaluated_boot.purpose, "window", finding)


def _find_lifecycle_violation(context: CheckContext, evaluated_boot: EvaluatedBoot) -> Iterator[Violation]:
    boot = evaluated_boot.boot
    # A boot with an injected fault may end in any way. The next boot shows whether data was lost.
    if boot.termination_reason is TerminationReason.FAULT_INJECTED:
        return
    if not context.has_run_normally(evaluated_boot.durability.history) or has_memory_error(boot):
        return
    if boot.hung_call:
        finding = replace(describe_boot_hang(boot.hung_call), boots=(boot.name,))
        yield Violation(evaluated_boot.purpose, _classify_timeout(evaluated_boot, "crash"), finding, boot.hung_call)
        return
    if boot.is_terminated_by_exploration:
        return
    for find_failure in _FAILURE_FINDERS:
        if failure := find_failure(context, evaluated_boot):
            yield _build_violation(context, evaluated_boot, failure)
            return


def _classify_timeout(evaluated_boot: EvaluatedBoot, default_kind: ViolationKind) -> ViolationKind:
    """Return `default_kind`, unless the gate's own load can explain a timeout, which then proves nothing."""
    return "window" if evaluated_boot.durability.history.trial.kind.may_be_slow else default_kind


def _build_violation(context: CheckContext, evaluated_boot: EvaluatedBoot, failure: _LifecycleFailure) -> Violation:
    boot = evaluated_boot.boot
    raw_output = boot.output[-_MAX_OUTPUT_LENGTH:]
    output = context.redactor.redact_output(raw_output)
    remedy = failure.remedy if output == raw_output else f"{SHOW_CONTENT_HINT} {failure.remedy}"
    finding = Finding(failure.code, failure.message, remedy, boots=(boot.name,), output=output)
    return Violation(evaluated_boot.purpose, failure.kind, finding, failure.detail)


def _find_sanitizer_start_failure(_context: CheckContext, evaluated_boot: EvaluatedBoot) -> _LifecycleFailure | None:
    boot = evaluated_boot.boot
    if boot.start.program != "sanitized" or boot.is_ready or not boot.sanitizer_lines:
        return None
    is_looping = any("DEADLYSIGNAL" in line for line in boot.sanitizer_lines)
    reason = "it loops on DEADLYSIGNAL" if is_looping else "it could not set up its memory"
    message = f"AddressSanitizer did not start: {reason}."
    return _LifecycleFailure("refusal", FindingCode.BOOT_CRASHED, message, "", ("sanitizer", is_looping))


def _find_probe_failure(_context: CheckContext, evaluated_boot: EvaluatedBoot) -> _LifecycleFailure | None:
    boot = evaluated_boot.boot
    if "tap" not in boot.coverage or boot.coverage["tap"].is_known:
        return None
    message = (
        f"The gate's probe did not start, or lost its channel; the program {format_exit_status(boot.exit_status)}."
    )
    remedy = "Run `verify-soul-contract doctor`."
    return _LifecycleFailure("machine", FindingCode.WITNESS_NO_PROBE, message, remedy, boot.exit_status)


def _find_exceeded_limit(context: CheckContext, evaluated_boot: EvaluatedBoot) -> _LifecycleFailure | None:
    limit_name = evaluated_boot.boot.exceeded_limit
    if not limit_name:
        return None
    limit = getattr(context.contract.limits, limit_name)
    message = f"The soul exceeded its limit of {limit_name} = {limit:,} and was killed."
    remedy = f"If that much is intended, raise {limit_name} under [limits]."
    return _LifecycleFailure("crash", FindingCode.BOOT_LIMIT, message, remedy, (limit_name, limit))


def _find_early_exit(_context: CheckContext, evaluated_boot: EvaluatedBoot) -> _LifecycleFailure | None:
    boot = evaluated_boot.boot
    if not boot.termination_reason.is_spontaneous:
        return None
    phase = "while it was serving" if boot.is_ready else "before it was ready"
    message = f"The soul {format_exit_status(boot.exit_status)} {phase}."
    detail = (boot.exit_status, boot.is_ready)
    if boot.termination_reason is TerminationReason.EXITED:
        kind: ViolationKind = "crash" if boot.is_ready else "refusal"
        return _LifecycleFailure(kind, FindingCode.BOOT_EXITED, message, _KEEP_REMEDY, detail)
    return _LifecycleFailure("crash", FindingCode.BOOT_CRASHED, message, _KEEP_REMEDY, detail)


def _find_readiness_timeout(context: CheckContext, evaluated_boot: EvaluatedBoot) -> _LifecycleFailure | None:
    boot = evaluated_boot.boot
    if boot.is_ready:
        return None
    return _LifecycleFailure(
        _classify_timeout(evaluated_boot, "refusal"),
        FindingCode.BOOT_NOT_READY,
        f"The soul was not ready in {context.contract.boot.timeout:g} s: {boot.not_ready_reason}.",
        f"Check {{port}} in [boot.env], or [boot] port, ready and timeout. {_KEEP_REMEDY}",
        boot.not_ready_reason,
    )


def _find_shutdown_failure(context: CheckContext, evaluated_boot: EvaluatedBoot) -> _LifecycleFailure | None:
    boot = evaluated_boot.boot
    if boot.termination_reason is not TerminationReason.SHUTDOWN_FAILED:
        return None
    actual = format_exit_status(boot.exit_status)
    if boot.exit_status is None:
        actual += f" within {context.contract.boot.timeout:g} s"
    message = f"After SIGTERM the soul {actual}; expected status 0, or death by SIGTERM."
    remedy = "On SIGTERM it must exit with status 0, or die of the signal."
    return _LifecycleFailure("crash", FindingCode.BOOT_SHUTDOWN, message, remedy, boot.exit_status)


def _find_incomplete_window(context: CheckContext, evaluated_boot: EvaluatedBoot) -> _LifecycleFailure | None:
    boot = evaluated_boot.boot
    if not boot.requested_window_seconds:
        return None
    remedy = (
        'Make its loop sleep through libc, or raise [boot] timeout. To go without heartbeats, set window = "0s" there.'
    )
    if boot.blocking_wait:
        reason = f"it waits in real time for {boot.blocking_wait}"
    elif not boot.was_idle_at_stop:
        reason = f"it was never idle in {context.contract.boot.timeout:g} s"
    elif boot.covered_window_seconds < boot.requested_window_seconds:
        reason = "its timed work took too long"
        remedy = 'Raise [boot] timeout. If no work is scheduled by counting ticks, set tick = "30s" there instead.'
    else:
        return None
    window = format_duration(boot.requested_window_seconds)
    message = f"The soul's clock could not be run through {window}, as {reason}."
    detail = (window, boot.blocking_wait or boot.was_idle_at_stop)
    return _LifecycleFailure("window", FindingCode.BOOT_WINDOW, message, remedy, detail)


def _find_empty_genesis(_context: CheckContext, evaluated_boot: EvaluatedBoot) -> _LifecycleFailure | None:
    boot = evaluated_boot.boot
    if boot is not evaluated_boot.durability.history.boots[0] or evaluated_boot.initial_state.data is not None:
        return None
    if boot.engram_usage and (boot.engram_usage.is_configured or boot.engram_usage.has_requested_nodes):
        return None
    if not boot.dumps or boot.dumps[-1].nodes:
        return None
    message = "Genesis on an empty store created 0 nodes; expected at least 1."
    remedy = "Check that [boot.env] asks for genesis, as SOUL_CGI_ID does, and that genesis seeds the store."
    return _LifecycleFailure("crash", FindingCode.BOOT_EMPTY_GENESIS, message, remedy)


_FAILURE_FINDERS = (
    _find_sanitizer_start_failure,
    _find_probe_failure,
    _find_exceeded_limit,
    _find_early_exit,
    _find_readiness_timeout,
    _find_shutdown_failure,
    _find_incomplete_window,
    _find_empty_genesis,
)
