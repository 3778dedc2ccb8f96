"""Select the file calls of trace runs at which faults are injected.

Equivalent calls are one injection point. Two calls are equivalent if they have the same phase, builtin, operation,
file name pattern and position in a run of such calls. A builtin's call from a new caller adds one more point.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby, product
from typing import Literal, NamedTuple

from msgspec import Struct

from verify.contract.model import FileCallSelector, Step
from verify.datamodel.case import SoulUnderTest
from verify.datamodel.history import FileCallRecord, History
from verify.trials.workload import get_route_pattern

StepPhase = Literal["request", "boot", "timer", "shutdown"]
# In order of preference. A fault in a request shows most, since the response acknowledges the write.
_PHASES: tuple[StepPhase, ...] = ("request", "boot", "timer", "shutdown")
_MAX_EQUIVALENT_RUN_COUNT = 3  # further runs of the same call are iterations of a loop


class InjectionPoint(Struct, frozen=True):
    trace_run: History
    file_call: FileCallRecord
    selector: FileCallSelector
    is_new_call: bool  # no earlier point is this call of this builtin, so each errno still has to be tried
    is_new_call_site: bool  # if False only the caller is new, and the question is whether it checks the result
    is_new_disk_state: bool  # the preceding call changed a file, so a kill here leaves a state that no other does

    @property
    def step(self) -> Step:
        return self.trace_run.trial.replay_steps[self.file_call.step_number - 1]


class _CallGroup(NamedTuple):
    """Consecutive file calls in one step and one call of a builtin."""

    step: Step
    builtin: str
    stack: tuple[str, ...]
    calls: list[FileCallRecord]


def get_step_phase(step: Step) -> StepPhase:
    if step.restart:
        return "boot"
    if step.request:
        return "request"
    return "timer" if step.pass_time else "shutdown"


def find_injection_points(subject: SoulUnderTest, trace_runs: Sequence[History]) -> Iterator[InjectionPoint]:
    selector = _InjectionPointSelector(_FileNameGeneralizer(subject, trace_runs))
    for phase, trace_run in product(_PHASES, trace_runs):
        for group in _group_file_calls(trace_run):
            if get_step_phase(group.step) == phase:
                yield from selector.select_points(trace_run, group)


def _group_file_calls(trace_run: History) -> Iterator[_CallGroup]:
    boot = trace_run.boots[0]
    fallible_calls = [call for call in boot.file_calls if call.call != "sync"]
    active_builtins = boot.iter_active_builtins(call.monotonic_ns for call in fallible_calls)
    pairs = zip(fallible_calls, active_builtins, strict=True)
    for (step_number, entered), group in groupby(pairs, key=lambda pair: (pair[0].step_number, pair[1])):
        step = trace_run.trial.replay_steps[step_number - 1]
        calls = [call for call, _ in group]
        if entered:
            yield _CallGroup(step, entered.builtin, entered.stack, calls)
        else:
            yield _CallGroup(step, "", (), calls)


class _FileNameGeneralizer:
    """Replaces each part of a file name that may differ in the next run, or may be private text, with `*`."""

    def __init__(self, subject: SoulUnderTest, trace_runs: Sequence[History]) -> None:
        self._executable = subject.executable
        self._declared_words = set(re.findall(r"[^\W_]+", " ".join((subject.contract.store.path, *subject.fixtures))))
        self._boot_count_by_name: Counter[str] = Counter()
        for trace_run in trace_runs:
            for boot in trace_run.boots:
                self._boot_count_by_name.update({name for call in boot.file_calls for name in call.file_names})

    def build_glob(self, file_name: str) -> str:
        is_stable_name = self._boot_count_by_name[file_name] > 1

        def generalize_word(match: re.Match[str]) -> str:
            word = match[0]
            is_soul_literal = is_stable_name and word.isalpha() and word.encode() in self._executable
            return word if is_soul_literal or word in self._declared_words else "*"

        return re.sub(r"\*[*._-]*\*", "*", re.sub(r"[^._-]+", generalize_word, file_name))


class _InjectionPointSelector:
    def __init__(self, generalizer: _FileNameGeneralizer) -> None:
        self._build_glob = generalizer.build_glob
        self._seen_keys: set[Hashable] = set()

    def select_points(self, trace_run: History, group: _CallGroup) -> Iterator[InjectionPoint]:
        phase = get_step_phase(group.step)
        calls = group.calls
        is_new_caller = self._register_key(phase, group.builtin, group.stack, _get_trigger(trace_run, group.step))
        representative = next((call for call in calls if call.call == "write"), calls[0])
        for index, call_key in self._select_distinct_calls(calls):
            call = calls[index]
            is_new_call_site = self._register_key(phase, group.builtin, call_key)
            if is_new_call_site or (is_new_caller and call is representative):
                yield InjectionPoint(
                    trace_run,
                    call,
                    _build_selector(call, self._build_glob(call.file_names[0]), trace_run.boots[0].file_calls),
                    is_new_call=self._register_key(group.builtin, call_key),
                    is_new_call_site=is_new_call_site,
                    is_new_disk_state=index == 0 or calls[index - 1].is_mutating,
                )

    def _register_key(self, *key: Hashable) -> bool:
        """Record `key`, and return whether it is new."""
        is_new = key not in self._seen_keys
        self._seen_keys.add(key)
        return is_new

    def _select_distinct_calls(self, calls: list[FileCallRecord]) -> Iterator[tuple[int, Hashable]]:
        """Yield the index and the equivalence key of up to two calls of each run of identical calls.

        Of reads these are the first two: nothing read, and a partial read. Of others, the first and the last, which
        for writes is the flush.
        """
        run_counts: Counter[Hashable] = Counter()
        signatures = [(call.call, call.is_write_mode, *map(self._build_glob, call.file_names)) for call in calls]
        for signature, run in groupby(range(len(calls)), signatures.__getitem__):
            run_counts[signature] += 1
            if run_counts[signature] > _MAX_EQUIVALENT_RUN_COUNT:
                continue
            indexes = list(run)
            selected = indexes[:2] if calls[indexes[0]].call == "read" else [indexes[0], indexes[-1]]
            for position, index in enumerate(dict.fromkeys(selected)):
                yield index, (signature, run_counts[signature], position)


def _get_trigger(trace_run: History, step: Step) -> str | None:
    """Return what else distinguishes a caller in `step`: its route, or for a boot, the profile's name."""
    if route := get_route_pattern(step):
        return route
    profile = trace_run.trial.profile
    return profile.name if profile and get_step_phase(step) == "boot" else None


def _build_selector(target: FileCallRecord, file_glob: str, calls: list[FileCallRecord]) -> FileCallSelector:
    ordinal = sum(
        (call.step_number, call.call) == (target.step_number, target.call)
        and any(fnmatchcase(name, file_glob) for name in call.file_names)
        for call in calls
        if call.monotonic_ns <= target.monotonic_ns
    )
    return FileCallSelector(target.call, file_glob, ordinal)  # type: ignore[arg-type]
