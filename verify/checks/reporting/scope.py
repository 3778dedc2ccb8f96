"""Describe what a verdict covers, and what it does not. The scope is signed and may be published."""

from collections.abc import Iterator, Sequence

from verify.base.text import format_count, format_duration, format_list
from verify.checks.accept import is_covered_by_entry
from verify.checks.context import CheckContext, EvaluatedBoot
from verify.checks.properties.services import list_attempted_offline_addresses
from verify.checks.reporting.exploration_coverage import describe_exploration_coverage
from verify.checks.reporting.fault_coverage import describe_fault_scope
from verify.contract.values import parse_duration
from verify.datamodel.events import EnvironmentVariableRead
from verify.datamodel.history import Boot
from verify.datamodel.result import Check
from verify.datamodel.trial import InitialState
from verify.runtime.diagnostics import DIAGNOSTICS_ENV_VAR

_MAX_LISTED_VARIABLE_COUNT = 8
_SANDBOX_VARIABLES = ("HOME", "TMPDIR")  # set in every boot


def describe_scope(context: CheckContext, checks: Sequence[Check]) -> Iterator[str]:
    boots = [evaluated_boot.boot for evaluated_boot in context.boots]
    untriggered_boots = [boot for boot in context.boots if not boot.durability.history.trial.replay_steps]
    yield _describe_inputs(context, untriggered_boots)
    yield from _describe_tick_coalescing(context, untriggered_boots)
    yield from _describe_clock_limits(context, boots)
    yield from describe_fault_scope(context)
    if offline_addresses := list_attempted_offline_addresses(context.contract, boots):
        yield f"Offline, so the code behind them never ran: {', '.join(offline_addresses)}."
    yield from describe_exploration_coverage(context)
    yield from _describe_skipped_work(context)
    yield from _describe_unset_variables(context, boots)
    yield from _describe_unused_accepts(context, checks)
    yield from _describe_sandbox_limits(context, boots)


def _describe_inputs(context: CheckContext, untriggered_boots: Sequence[EvaluatedBoot]) -> str:
    windows = [
        evaluated_boot.boot.covered_window_seconds
        for evaluated_boot in untriggered_boots
        if evaluated_boot.durability.history.trial.kind.runs_contract_window
    ]
    window = format_duration(max(windows, default=0))
    return f"Genesis, canaries and {_describe_snapshots(context.case.snapshots)}; {window} of the soul's clock."


def _describe_snapshots(snapshots: Sequence[InitialState]) -> str:
    """Return the number and size of `snapshots`. Their file names may identify a customer, so they are omitted."""
    if not snapshots:
        return "no snapshot of yours"
    max_size = format_count(max(len(snapshot.store.nodes) for snapshot in snapshots), "node")
    if len(snapshots) == 1:
        return f"a snapshot of {max_size}"
    return f"{len(snapshots):,} snapshots of up to {max_size}"


def _describe_tick_coalescing(context: CheckContext, untriggered_boots: Sequence[EvaluatedBoot]) -> Iterator[str]:
    if declared_tick := parse_duration(context.contract.boot.tick):
        yield (
            f"Ticks were coalesced to {format_duration(declared_tick)}, "
            "so work that is scheduled by counting them may not have run."
        )
        return
    coalesced_tick = max((boot.boot.coalesced_tick_seconds for boot in untriggered_boots), default=0)
    if not coalesced_tick:
        return
    description = (
        "Every tick ran on a miniature of the store; on the whole store, ticks were coalesced to "
        f"{format_duration(coalesced_tick)}."
    )
    trials = (evaluated_boot.durability.history.trial for evaluated_boot in untriggered_boots)
    if any(trial.runs_every_tick and trial.initial_state.size == "whole" for trial in trials):
        description += " For work that counts them, its first ticks also ran on the whole store."
    yield description


def _describe_clock_limits(context: CheckContext, boots: Sequence[Boot]) -> Iterator[str]:
    if context.watchdog_exit_statuses:
        yield "The soul ends itself when a tick is late. Such boots were checked for losses, and were run again."
    if step_seconds := max((boot.wall_clock_step_seconds for boot in boots), default=0):
        yield (
            "While every tick of the long-running trial ran, "
            f"the wall clock advanced {format_duration(step_seconds)} at a time."
        )


def _describe_skipped_work(context: CheckContext) -> Iterator[str]:
    subject = context.case.subject
    if not context.case.is_deep:
        yield "Not tried without --deep: requests that the contract lacks, faults, many boots, dates, a large store."
    if not context.contract.soul.regenerate:
        yield f"Whether {context.contract.soul.source} is fresh was not checked: the contract has no `regenerate`."
    if subject.build.kind != "whole":
        yield f"A {subject.build.kind} build was checked; --out builds and checks the file as written."
    elif subject.has_split_failed:
        yield f"Compiled whole; {subject.build.reason}."
    if not subject.can_create_edges and any(boot.initial_state.store.edges for boot in context.boots):
        yield "No edge was seeded: no builtin that creates one was recognised."


def _describe_unset_variables(context: CheckContext, boots: Sequence[Boot]) -> Iterator[str]:
    unset_names = {event.name for boot in boots for event in boot.get_events(EnvironmentVariableRead)}
    unset_names.difference_update(_SANDBOX_VARIABLES)
    for history in context.case.histories:
        unset_names.difference_update(history.trial.get_declared_env(context.contract))
    public_names = {
        context.redactor.redact_text(name) for name in unset_names if name and not name.startswith(DIAGNOSTICS_ENV_VAR)
    }
    if public_names:
        yield f"Read by the soul and never set: {format_list(sorted(public_names), _MAX_LISTED_VARIABLE_COUNT)}."


def _describe_unused_accepts(context: CheckContext, checks: Sequence[Check]) -> Iterator[str]:
    findings = [finding for check in checks for finding in check.findings]
    unused_codes = []
    for entry in context.contract.accept:
        if not any(is_covered_by_entry(entry, finding) for finding in findings):
            unused_codes.append(entry.code)
    if unused_codes:
        yield f"[[accept]] matched nothing in this run: {format_list(unused_codes)}."


def _describe_sandbox_limits(context: CheckContext, boots: Sequence[Boot]) -> Iterator[str]:
    for cause in sorted({call.denial.cause for boot in boots for call in boot.refused_calls}):
        yield f"{cause} Library code that needs it did not run."
    sandbox = context.case.subject.sandbox
    for limitation in sandbox.not_confined:
        yield f"Under {sandbox.name}, {limitation}."
