"""What the runner observed during a trial. Nothing here is filtered or suppressed."""

import signal
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from verify.base.spill import ByteSource
from verify.contract.model import FileCallSelector, ForgetRule, Outage, Route, Step
from verify.datamodel.coverage import Coverage
from verify.datamodel.events import BuiltinEntered, BuiltinReturned, NodeCreated, TapEvent
from verify.datamodel.hangs import HungCall
from verify.datamodel.network import ConnectionAttempt, RefusedCall, SandboxDenial, UnansweredRequest
from verify.datamodel.result import Witness
from verify.datamodel.trial import Start, Trial
from verify.runtime.nodes import Node
from verify.store.compare import Change
from verify.store.snapshot import Store

REPLY_TIMEOUT_MESSAGE = "no reply came within [boot] timeout"  # a value of `HttpExchange.error`
_CRASH_EXIT_STATUSES = (-4, -7, -8, -11)  # SIGILL, SIGBUS, SIGFPE and SIGSEGV, by Linux's numbers
_SHELL_SIGNAL_OFFSET = 128  # a shell reports death by signal N as status 128 + N
_CLEAN_EXIT_STATUSES = (0, -signal.SIGTERM, _SHELL_SIGNAL_OFFSET + signal.SIGTERM)


class TerminationReason(Enum):
    """Why a boot ended. Where several members apply, the first one is the reason."""

    FAULT_INJECTED = auto()  # the gate injected a fault into the boot, so any exit status is acceptable
    LIMIT_EXCEEDED = auto()  # the gate killed it for exceeding a key of [limits]
    CRASHED = auto()  # it was killed by SIGILL, SIGBUS, SIGFPE or SIGSEGV before the gate stopped it
    SIGNALED = auto()  # it was killed by another signal, such as SIGABRT, before the gate stopped it
    EXITED = auto()  # it exited, with any status, before the gate stopped it
    SHUTDOWN_FAILED = auto()  # after SIGTERM it kept running, or ended with an unexpected status
    STOPPED = auto()  # it ended cleanly after SIGTERM

    @property
    def is_spontaneous(self) -> bool:
        """Whether the process ended without any action of the gate."""
        return self in (TerminationReason.CRASHED, TerminationReason.SIGNALED, TerminationReason.EXITED)


class StoreDump(Struct, frozen=True):
    """A store file, as the gate read it."""

    store: Store | None  # None: the file exists and cannot be parsed
    digest: str | None = None  # None: there is no file
    error: str = ""
    is_corrupt: bool = False  # the file is empty or truncated, and not merely in an unknown format
    data: ByteSource | None = None  # retained only if another initial state is built from it


class HttpExchange(Struct, frozen=True):
    route: Route  # with its placeholders substituted
    status: int | None = None  # None: no complete response arrived
    body: bytes = b""
    json: Any = None
    error: str | None = None  # why the response is incomplete
    duration_seconds: float = 0


class SentRequest(Struct, frozen=True):
    """One request that was sent for a step."""

    step_number: int
    declared_route: Route  # with its placeholders
    exchange: HttpExchange
    missing_save_fields: tuple[str, ...] = ()  # fields that `save` named and the reply lacks
    required_node_ids: tuple[str, ...] = ()


class Interval(Struct, frozen=True, kw_only=True):
    """A part of a boot that ends with a memory dump. Each request that may write has its own interval."""

    end_time: float  # on the soul's clock
    memory_dump: StoreDump | None = None  # None: the program has no probe, or had died
    dumped_at_ns: int = 0  # a node created after this may be absent from `memory_dump`
    sent_requests: list[SentRequest] = []
    forget_rules: tuple[ForgetRule, ...] = ()  # they apply to this interval only
    mutable_file_patterns: tuple[str, ...] = ()
    log_lines: list[str] = []
    events: list[TapEvent] = []
    remote_changes: list[Change] = []  # on the engram server
    fixtures: dict[str, bytes | None] = {}


class EngramUsage(Struct, frozen=True):
    """A boot's interaction with the mock engram server."""

    is_configured: bool  # its environment names the server
    has_requested_nodes: bool  # as a soul does that stores its memories there
    listed_nodes: dict[str, Node]  # the nodes that it had received when it last loaded a file
    created_nodes: list[Node]
    final_store: Store  # at the boot's end


class FileCallRecord(Struct):
    """One system call on a file in the home directory."""

    call: str
    path: str
    new_path: str = ""  # a rename's new path
    is_write_mode: bool = False  # this flag and the next two describe an `open`
    is_truncating: bool = False
    is_synchronous: bool = False
    step_number: int = 0
    monotonic_ns: int = 0
    has_injected_failure: bool = False
    syncs_filesystem: bool = False  # syncfs or sync, which flush every file

    @property
    def file_names(self) -> list[str]:
        return [path.rpartition("/")[2] for path in (self.path, self.new_path) if path]

    @property
    def is_mutating(self) -> bool:
        return self.is_write_mode or self.call in ("write", "rename", "unlink", "truncate")


class InjectedFault(Struct, frozen=True):
    """The first time that one of a step's faults was triggered."""

    step_key: str  # the key of the step that declares the fault, such as `fail`
    fault: FileCallSelector | Outage | None  # None: a kill between calls
    step_number: int
    monotonic_ns: int


class Boot(Struct, frozen=True, kw_only=True, dict=True):
    name: str
    start: Start
    end_time: float  # on the soul's clock
    intervals: list[Interval]
    disk_dump: StoreDump
    coverage: dict[Witness, Coverage]  # for each enabled witness
    network_coverage: Coverage
    store_path: str = ""
    other_file_digests: frozenset[str] = frozenset()  # of the home directory's other files, except fixtures
    ready_at_ns: int = 0  # 0: it never became ready
    not_ready_reason: str = ""
    exit_status: int | None = 0  # negative for a signal; None if it was still running after SIGTERM
    has_exited_early: bool = False
    injected_fault_names: str = ""  # empty if the gate injected no fault
    injected_faults: list[InjectedFault] = []
    file_calls: list[FileCallRecord] = []
    step_start_ns: dict[int, int] = {}
    clock_setback_seconds: float = 0  # how far its wall clock was behind an earlier reading
    exceeded_limit: str | None = None  # the key in [limits]
    hung_call: HungCall | None = None  # the gate killed the process because of it
    sandbox_denials: tuple[SandboxDenial, ...] = ()
    refused_calls: tuple[RefusedCall, ...] = ()
    probe_detach_reason: str | None = None  # why the store is in a process other than the probe's
    was_idle_at_stop: bool = True  # it had finished its work when it was stopped
    running_sha256: str | None = None
    duration_seconds: float = 0
    requested_window_seconds: float = 0
    covered_window_seconds: float = 0  # on the soul's clock
    wake_count: int = 0  # during the covered window
    wall_clock_step_seconds: float = 0
    is_window_skipped: bool = False
    coalesced_tick_seconds: float = 0  # the longest duration to which a short wait was extended
    tick_delay_seconds: float = 0  # it exited on one of the first ticks that were extended to this duration
    # For each call site of a builtin, the virtual time that had been skipped before its first call.
    call_site_first_times: dict[int, float] = {}
    blocking_wait: str | None = None  # a wait on the real clock, which therefore outlasted the window
    has_probed_routes: bool = False
    route_probes: list[HttpExchange] = []  # the ready path, then each route if `has_probed_routes`
    unknown_path_probes: list[HttpExchange] = []
    connection_attempts: list[ConnectionAttempt] = []
    unanswered_requests: list[UnansweredRequest] = []
    engram_usage: EngramUsage | None = None
    has_queried_embedder: bool = False
    served_vector_count: int = 0
    diagnostics: list[str] = []
    sanitizer_lines: list[str] = []
    output: str = ""  # the start and the end of the process's output
    home_directory: Path | None = None  # set only if the directory is retained

    @property
    def is_ready(self) -> bool:
        return bool(self.ready_at_ns)

    @property
    def sent_requests(self) -> list[SentRequest]:
        return [request for interval in self.intervals for request in interval.sent_requests]

    @property
    def termination_reason(self) -> TerminationReason:
        if self.injected_fault_names:
            return TerminationReason.FAULT_INJECTED
        if self.exceeded_limit:
            return TerminationReason.LIMIT_EXCEEDED
        if not self.has_exited_early:
            is_clean = self.exit_status in _CLEAN_EXIT_STATUSES
            return TerminationReason.STOPPED if is_clean else TerminationReason.SHUTDOWN_FAILED
        if self.exit_status in _CRASH_EXIT_STATUSES:
            return TerminationReason.CRASHED
        if self.exit_status is not None and self.exit_status < 0:
            return TerminationReason.SIGNALED
        return TerminationReason.EXITED

    @property
    def has_exited_voluntarily(self) -> bool:
        """Whether the soul terminated itself, as a watchdog does with `exit` or `abort`."""
        if self.sanitizer_lines:
            return False
        return self.termination_reason in (TerminationReason.EXITED, TerminationReason.SIGNALED)

    @property
    def is_terminated_by_exploration(self) -> bool:
        """Whether an explored request may have shut the soul down. A failure in a later window does not count."""
        if not self.termination_reason.is_spontaneous:
            return False
        if self.requested_window_seconds and self.exit_status:
            return False
        routes = (request.declared_route for request in self.sent_requests)
        return any(isinstance(route, Step) and route.explore for route in routes)

    @cached_property
    def dumps(self) -> list[Store]:
        """The readable memory dumps. Empty if the boot never became ready, since it may not have loaded its store."""
        if not self.is_ready:
            return []
        dumps = (interval.memory_dump for interval in self.intervals)
        return [dump.store for dump in dumps if dump and dump.store]

    @cached_property
    def created_nodes(self) -> list[Node]:
        """The nodes created through the runtime, in order, then those created on the engram server."""
        nodes = [convert_event_to_node(event) for event in self.get_events(NodeCreated) if event.id]
        if self.engram_usage:
            nodes += self.engram_usage.created_nodes
        return nodes

    def iter_active_builtins(self, timestamps_ns: Iterable[int]) -> Iterator[BuiltinEntered | None]:
        """Yield the builtin call that was running at each of the ascending `timestamps_ns`, or None."""
        events = (event for event in self.get_events(TapEvent) if isinstance(event, BuiltinEntered | BuiltinReturned))
        pending_events = sorted(events, key=lambda event: -event.monotonic_ns)
        active_calls: list[BuiltinEntered] = []
        for timestamp_ns in timestamps_ns:
            while pending_events and pending_events[-1].monotonic_ns <= timestamp_ns:
                event = pending_events.pop()
                if isinstance(event, BuiltinEntered):
                    active_calls.append(event)
                else:
                    _remove_returned_call(active_calls, event)
            yield active_calls[-1] if active_calls else None

    def get_events[E: TapEvent](self, event_type: type[E]) -> list[E]:
        return [event for interval in self.intervals for event in interval.events if isinstance(event, event_type)]


class History(Struct, frozen=True):
    trial: Trial
    boots: list[Boot]


def convert_event_to_node(event: NodeCreated) -> Node:
    return {
        "id": event.id,
        "content": event.content,
        "node_type": event.node_type,
        "label": event.label,
        "created_at": event.virtual_time,
    }


def _remove_returned_call(active_calls: list[BuiltinEntered], event: BuiltinReturned) -> None:
    """Remove the call that `event` ends: the one with the same stack, or else the latest of that builtin."""
    candidates = [call for call in active_calls if call.builtin == event.builtin]
    if candidates:
        active_calls.remove(next((call for call in candidates if call.stack == event.stack), candidates[-1]))
