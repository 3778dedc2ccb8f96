"""Add to a finding the fault that triggered it and a scenario that replays it. Report faults that never triggered."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from verify.base.text import format_count
from verify.checks.context import CheckContext
from verify.checks.reporting.fault_coverage import list_triggered_faults
from verify.checks.reporting.redaction import REDACTED, SHOW_CONTENT_HINT
from verify.checks.reporting.scenario_toml import format_scenario
from verify.checks.violations import Violation
from verify.contract.model import FileCallFailure, Outage, Step
from verify.contract.values import PLACEHOLDER_PATTERN
from verify.datamodel.events import BuiltinEntered
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot, History, InjectedFault
from verify.datamodel.result import Finding
from verify.datamodel.trial import Trial

_OUTAGE_DESCRIPTIONS = {
    "down": "was down",
    "error": "answered 500",
    "hang": "hung",
    "empty": "answered with empty lists",
    "half": "sent half of each reply",
}
_MAX_NAMED_FAULT_COUNT = 40  # one defect can appear at hundreds of injection points
_URL_COMPONENT_PATTERN = re.compile(r"[^/?&=]+")


def add_reproduction(context: CheckContext, finding: Finding) -> Finding:
    """Return `finding` with the trigger and the replay scenario of the simplest trial that showed it."""
    histories = _list_histories(context, finding)
    if not histories or finding.outcome != "block" or not all(history.trial.replay_steps for history in histories):
        return finding
    simplest = min(
        histories, key=lambda history: (bool(list_triggered_faults(history)), len(history.trial.replay_steps))
    )
    if faults := list_triggered_faults(simplest):
        finding = _add_trigger(finding, *faults[0], histories)
    if simplest.trial.scenario_name:  # the contract already has the scenario
        return finding
    return replace(finding, remedy=_format_replay_remedy(context, finding, simplest.trial))


def get_trigger_stack(history: History) -> tuple[str, ...]:
    """Return the soul's call stack at the first fault that was injected in `history`."""
    faults = list_triggered_faults(history)
    active_call = _find_active_call(*faults[0]) if faults else None
    return active_call.stack if active_call else ()


def find_injection_violations(context: CheckContext) -> Iterator[Violation]:
    """Yield a violation for each fault injection that tested nothing."""
    yield from _find_untriggered_scenario_faults(context)
    yield from _find_untraced_save(context)


def find_untriggered_faults(steps: Sequence[Step], boots: Sequence[Boot]) -> Iterator[tuple[int, str]]:
    """Yield the step number and the key of each fault in `steps` that none of `boots` triggered."""
    triggered_faults = {(fault.step_number, fault.step_key) for boot in boots for fault in boot.injected_faults}
    for step_number, step in enumerate(steps, 1):
        for step_key in _list_fault_keys(step):
            if (step_number, step_key) not in triggered_faults:
                yield step_number, step_key


def build_untriggered_fault_finding(step_name: str, step_key: str) -> Finding:
    message = f"{step_name}: the soul never triggered its `{step_key}`."
    remedy = "Select a call that the soul makes in that boot, or remove the fault."
    return Finding(FindingCode.WITNESS_FAULT_NOT_MET, message, remedy, outcome="inconclusive")


def _list_fault_keys(step: Step) -> list[str]:
    keys = [key for key in ("fail", "kill", "second_instance") if getattr(step, key)]
    if step.outage and step.outage.kind != "over":
        keys.append("outage")
    return keys


def _find_untriggered_scenario_faults(context: CheckContext) -> Iterator[Violation]:
    faults_by_scenario: dict[str, set[tuple[int, str]]] = {}
    for history in context.case.histories:
        if scenario_name := history.trial.scenario_name:
            faults = set(find_untriggered_faults(history.trial.replay_steps, history.boots))
            # It is enough that one profile triggers the fault.
            faults_by_scenario[scenario_name] = faults_by_scenario.get(scenario_name, faults) & faults
    for scenario_name, faults in faults_by_scenario.items():
        for step_number, step_key in sorted(faults):
            finding = build_untriggered_fault_finding(f"Scenario {scenario_name!r}, step {step_number}", step_key)
            yield Violation("ordinary", "blind", finding, (scenario_name, step_number, step_key))


def _find_untraced_save(context: CheckContext) -> Iterator[Violation]:
    """Yield a violation if the store changed in a trace run, and no trace run recorded a write or a rename."""
    has_store_changed = False
    for history in context.case.histories:
        if history.trial.purpose != "trace_run" or not history.boots[0].start.traces_file_calls:
            continue
        boot = history.boots[0]
        if any(record.call in ("write", "rename") for record in boot.file_calls):
            return
        if boot.disk_dump.digest != history.trial.initial_state.digest:
            has_store_changed = True
    if has_store_changed:
        message = "The soul saved its store, but not by writes or renames that the gate could interrupt."
        remedy = "Save to a temporary file with a name of its own, then rename it over the store."
        yield Violation("trace_run", "blind", Finding(FindingCode.WITNESS_SAVE_UNSEEN, message, remedy))


def _list_histories(context: CheckContext, finding: Finding) -> list[History]:
    """Return the distinct histories that contain a boot of `finding`."""
    histories = filter(None, map(context.history_by_boot_name.get, finding.boots))
    return list({id(history): history for history in histories}.values())


def _add_trigger(finding: Finding, boot: Boot, fault: InjectedFault, histories: Sequence[History]) -> Finding:
    """Return `finding` with `fault` in its message, and the faults of all `histories` in its names."""
    trigger = _describe_fault(fault)
    functions = finding.functions
    active_call = _find_active_call(boot, fault)
    if active_call:
        trigger += f", in {' < '.join((active_call.builtin, *active_call.stack))}"
        functions = tuple(dict.fromkeys((*functions, *active_call.stack)))
    message = f"{finding.message} The trigger: {trigger}."
    if len(histories) > 1:
        message += f" {format_count(len(histories) - 1, 'other trial')} showed it too."
    descriptions = [_describe_fault(other) for history in histories for _, other in list_triggered_faults(history)]
    fault_names = list(dict.fromkeys(descriptions))[:_MAX_NAMED_FAULT_COUNT]
    return replace(finding, message=message, functions=functions, names=(*finding.names, *fault_names))


def _find_active_call(boot: Boot, fault: InjectedFault) -> BuiltinEntered | None:
    return next(boot.iter_active_builtins([fault.monotonic_ns])) if fault.fault else None


def _describe_fault(injected_fault: InjectedFault) -> str:
    fault = injected_fault.fault
    if fault is None:
        return f"SIGKILL after step {injected_fault.step_number}"
    if isinstance(fault, Outage):
        return f"{fault.service} {_OUTAGE_DESCRIPTIONS[fault.kind]}"
    call = f"{fault.call} {fault.nth} of {fault.file}"
    if isinstance(fault, FileCallFailure):
        return f"{call} failed with {fault.error}, {'persistently' if fault.lasting else 'once'}"
    if injected_fault.step_key == "kill":
        return f"SIGKILL at {call}"
    return f"a second instance started at {call}"


def _format_replay_remedy(context: CheckContext, finding: Finding, trial: Trial) -> str:
    """Return the remedy of `finding` with a scenario appended. A remedy is one line of advice, then lines to paste."""
    step_redactor = _StepRedactor(context)
    steps = [step_redactor.redact_step(step) for step in trial.replay_steps if step != Step()]
    scenario = format_scenario(f"{finding.code}: {trial.name}", steps, trial.initial_state.size)
    advice, _, pasted_lines = finding.remedy.partition("\n")
    if step_redactor.has_redacted and SHOW_CONTENT_HINT not in finding.remedy:
        advice += f" {SHOW_CONTENT_HINT}"
    return "\n".join(filter(None, (f"{advice} This scenario replays it:", pasted_lines, scenario)))


class _StepRedactor:
    """Redacts steps. Distinct texts get distinct replacements, since a soul may treat a repeated text differently."""

    def __init__(self, context: CheckContext) -> None:
        self.has_redacted = False
        self._context = context

    def redact_step(self, step: Step) -> Step:
        method, _, target = step.request.partition(" ")
        request = method
        if target:
            request += " " + _URL_COMPONENT_PATTERN.sub(lambda match: self._redact_text(match[0], step), target.strip())
        fields = {key: self._redact_value(getattr(step, key), step) for key in ("json", "headers", "names", "stores")}
        meanwhile = self.redact_step(step.meanwhile) if step.meanwhile else None
        return replace(step, request=request, meanwhile=meanwhile, **fields)

    def _redact_value(self, value: Any, step: Step) -> Any:
        if isinstance(value, dict):
            return {self._redact_value(key, step): self._redact_value(item, step) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._redact_value(item, step) for item in value)
        if isinstance(value, str):
            return self._redact_text(value, step)
        return value

    def _redact_text(self, text: str, step: Step) -> str:
        redactor = self._context.redactor
        if not re.search(r"\w", PLACEHOLDER_PATTERN.sub("", text)):
            return text
        if step.explore and unquote(text) not in redactor.declared_values:  # a synthetic value
            return text
        indexes = self._context.redaction_indexes
        index = indexes.setdefault(text, len(indexes) + 1)
        if redactor.is_public(text):
            return text
        self.has_redacted = True
        return f"{REDACTED}{index}"
