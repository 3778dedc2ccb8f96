"""Inject the faults of one boot into its file calls and connections, and record both the calls and the faults.

Invariants:
- Every trigger counts every matching call, even when another trigger decides that call's outcome.
- A fault is recorded once for each step and key, when the soul first encounters it.
- The gate's own memory dumps are neither recorded nor failed.
"""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

from msgspec import Struct

from verify.contract.model import Contract, FileCallFailure, FileCallSelector, Outage, Step
from verify.contract.values import Address
from verify.datamodel.history import FileCallRecord, InjectedFault
from verify.datamodel.network import ConnectionHandler
from verify.sandbox.file_calls import FailCall, FileCall, KillBeforeCall, ShortWrite
from verify.services.router import ServiceRouter

type _FileCallOutcome = FailCall | ShortWrite | KillBeforeCall | None

_MAX_RECORDED_CALL_COUNT = 200_000
_MAX_FAILED_CALL_COUNT = 2000  # a soul that retries for ever is killed, as its service manager would kill it
# A full disk or descriptor table fails this call on every file. Other errors affect only the selected files.
_GLOBAL_ERROR_CALLS = {"ENOSPC": "write", "EMFILE": "open"}


class _FaultTrigger(Struct):
    step_key: str
    selector: FileCallSelector
    step_number: int
    match_count: int = 0
    short_write_path: str = ""  # the file whose next write finds the disk full


class FaultInjector:
    def __init__(
        self,
        contract: Contract,
        router: ServiceRouter,
        dump_path_prefix: str,
        launch_second_instance: Callable[[], None],
    ) -> None:
        self._contract = contract
        self._router = router
        self._dump_path_prefix = dump_path_prefix
        self._launch_second_instance = launch_second_instance
        self._triggers: list[_FaultTrigger] = []
        self._outages: dict[Address, tuple[Outage, int]] = {}  # each with its step number
        self._step_number = 0
        self._failed_call_count = 0
        self._is_paused = False
        self.file_calls: list[FileCallRecord] = []
        self.step_start_ns: dict[int, int] = {}
        self.injected_faults: list[InjectedFault] = []

    @property
    def has_faults(self) -> bool:
        """Whether any fault is armed or has been injected."""
        return bool(self._triggers or self._outages or self.injected_faults)

    @property
    def has_hang_outage(self) -> bool:
        return any(outage.kind == "hang" for outage, _ in self._outages.values())

    @property
    def injected_fault_names(self) -> str:
        return ", ".join(fault.step_key for fault in self.injected_faults)

    @contextmanager
    def pause_injection(self) -> Iterator[None]:
        """Let all file calls through, unrecorded, until the block ends."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def arm_step_faults(self, step: Step, step_number: int) -> None:
        self._step_number = step_number
        self.step_start_ns[step_number] = time.monotonic_ns()
        selectors = {"fail": step.fail, "kill": step.kill, "second_instance": step.second_instance}
        self._triggers += [
            _FaultTrigger(step_key, selector, step_number)
            for step_key, selector in selectors.items()
            if isinstance(selector, FileCallSelector)
        ]
        if outage := step.outage:
            address = self._contract.services.addresses[outage.service]
            self._router.set_outage(address, None if outage.kind == "over" else outage.kind)
            self._outages[address] = (outage, step_number)

    def clear_outages(self) -> None:
        for address in self._outages:
            self._router.set_outage(address, None)

    def record_injected_fault(
        self, step_key: str, fault: FileCallSelector | Outage | None, step_number: int | None = None
    ) -> None:
        """Record `fault` for `step_number`, which defaults to the current step."""
        if step_number is None:
            step_number = self._step_number
        if not any(known.step_key == step_key and known.step_number == step_number for known in self.injected_faults):
            self.injected_faults.append(InjectedFault(step_key, fault, step_number, time.monotonic_ns()))

    def create_connection_handler(self, address: Address) -> ConnectionHandler | None:
        for outage_address, (outage, step_number) in self._outages.items():
            if _is_same_service(outage_address, address):
                self.record_injected_fault("outage", outage, step_number)
        return self._router.create_connection_handler(address)

    def handle_file_call(self, call: FileCall) -> _FileCallOutcome:
        """Record `call`, and return the fault to apply to it, if any."""
        if self._is_paused or call.path.startswith(self._dump_path_prefix):
            return None
        record = FileCallRecord(
            call=call.name,
            path=call.path,
            new_path=call.new_path,
            is_write_mode=call.is_write_mode,
            is_truncating=call.is_truncating,
            is_synchronous=call.is_synchronous,
            step_number=self._step_number,
            monotonic_ns=time.monotonic_ns(),
            syncs_filesystem=call.syncs_filesystem,
        )
        outcomes = [self._evaluate_trigger(trigger, call, record) for trigger in self._triggers]
        outcome = next(filter(None, outcomes), None)
        if isinstance(outcome, FailCall):
            self._failed_call_count += 1
        if len(self.file_calls) < _MAX_RECORDED_CALL_COUNT:
            record.has_injected_failure = isinstance(outcome, FailCall | KillBeforeCall)
            self.file_calls.append(record)
        return KillBeforeCall() if self._failed_call_count > _MAX_FAILED_CALL_COUNT else outcome

    def _evaluate_trigger(self, trigger: _FaultTrigger, call: FileCall, record: FileCallRecord) -> _FileCallOutcome:
        selector = trigger.selector
        is_match = record.call == selector.call and any(fnmatchcase(name, selector.file) for name in record.file_names)
        if is_match:
            trigger.match_count += 1
            if trigger.match_count == selector.nth:
                return self._fire_trigger(trigger, call)
        if isinstance(selector, FileCallFailure) and trigger.match_count >= selector.nth:
            return _continue_failure(trigger, selector, call, is_match)
        return None

    def _fire_trigger(self, trigger: _FaultTrigger, call: FileCall) -> _FileCallOutcome:
        selector = trigger.selector
        self.record_injected_fault(trigger.step_key, selector, trigger.step_number)
        if trigger.step_key == "second_instance":
            self._launch_second_instance()
            return None
        if not isinstance(selector, FileCallFailure):
            return KillBeforeCall()
        if selector.error == "ENOSPC" and call.byte_count > 1:
            trigger.short_write_path = call.path
            return ShortWrite(call.byte_count // 2)
        return FailCall(getattr(errno, selector.error))


def _continue_failure(
    trigger: _FaultTrigger, failure: FileCallFailure, call: FileCall, is_match: bool
) -> FailCall | None:
    """After `trigger` has fired, fail `call` if it continues a short write or if a lasting `failure` affects it."""
    continues_short_write = False
    if call.path == trigger.short_write_path:
        continues_short_write = call.name == "write"
        trigger.short_write_path = ""
    is_affected = is_match or call.name == _GLOBAL_ERROR_CALLS.get(failure.error)
    if continues_short_write or (failure.lasting and is_affected):
        return FailCall(getattr(errno, failure.error))
    return None


def _is_same_service(first: Address, second: Address) -> bool:
    """Return whether the addresses are equal, where port 0 matches every port of its host."""
    return first.host == second.host and (first.port == second.port or 0 in (first.port, second.port))
