"""Collect what the witnesses of one boot observed into intervals and a `Boot` record.

Invariants:
- Each log line, tap event, engram change and sent request belongs to exactly one interval.
- Once the memory witness's coverage is unknown, no later dump makes it known.
- A record holds no memory dump of a process that the store has left.
"""

import time
from collections.abc import Iterable

from msgspec.structs import asdict, replace

from verify.contract.model import ForgetRule
from verify.datamodel.coverage import Coverage
from verify.datamodel.events import StoreLoaded
from verify.datamodel.hangs import HungCall
from verify.datamodel.history import Boot, EngramUsage, Interval, SentRequest, StoreDump
from verify.datamodel.result import Witness
from verify.runner.boot_state import BootConfig, BootState
from verify.runner.fault_injector import FaultInjector
from verify.runner.launch import LaunchedProgram
from verify.runner.virtual_clock import VirtualClock

_WHOLE_STORE_QUERY = "every node, field and edge"


class BootRecorder:
    def __init__(
        self,
        config: BootConfig,
        state: BootState,
        program: LaunchedProgram,
        virtual_clock: VirtualClock,
        fault_injector: FaultInjector,
    ) -> None:
        self._config = config
        self._state = state
        self._program = program
        self._virtual_clock = virtual_clock
        self._fault_injector = fault_injector
        self._next_log_line_index = 0
        self._next_event_index = 0
        self._pending_requests: list[SentRequest] = []  # sent in the current interval
        self._memory_coverage: Coverage | None = None
        self.intervals: list[Interval] = []

    @property
    def wall_clock_time(self) -> float:
        """The time on the soul's wall clock. The release executable has no virtual clock."""
        if self._config.start.program == "release":
            return time.time()
        tap = self._program.tap
        if tap and tap.wall_clock_time:
            return tap.wall_clock_time
        return self._config.initial_wall_clock_time

    def record_sent_requests(self, sent_requests: Iterable[SentRequest]) -> None:
        self._pending_requests.extend(sent_requests)

    def mark_memory_unknown(self, reason: str) -> None:
        self._memory_coverage = self._build_unknown_memory_coverage(reason)

    def end_interval(
        self,
        dump_path: str | None,
        forget_rules: tuple[ForgetRule, ...] = (),
        mutable_file_patterns: tuple[str, ...] = (),
    ) -> Interval:
        """Append and return the current interval. `dump_path` is the memory dump at its end, if there is one."""
        engram = self._config.mock_services.engram
        process = self._program.process
        tap = self._program.tap
        with process.state_changed:
            process.drain_events()
            log_lines = [line for _, line in self._program.output.forget_log_lines[self._next_log_line_index :]]
            events = tap.events[self._next_event_index :] if tap else []
            remote_changes = engram.drain_changes() if engram else []
        self._next_log_line_index += len(log_lines)
        self._next_event_index += len(events)
        sent_requests = self._pending_requests
        self._pending_requests = []
        interval = Interval(
            end_time=self.wall_clock_time,
            memory_dump=self._read_memory_dump(dump_path) if dump_path else None,
            dumped_at_ns=tap.dump_started_at_ns if tap else 0,
            sent_requests=sent_requests,
            forget_rules=forget_rules,
            mutable_file_patterns=mutable_file_patterns,
            log_lines=log_lines,
            events=events,
            remote_changes=remote_changes,
            fixtures=self._config.home_directory.read_fixtures(),
        )
        self.intervals.append(interval)
        return interval

    def merge_last_intervals(self) -> None:
        """Replace the last two intervals by one. Lists are concatenated, and other fields are those of the last."""
        earlier, later = self.intervals[-2:]
        list_fields = {
            name: value + getattr(later, name) for name, value in asdict(earlier).items() if isinstance(value, list)
        }
        self.intervals[-2:] = [replace(later, **list_fields)]

    def build_boot_record(self, exit_status: int | None, has_exited_early: bool, hung_call: HungCall | None) -> Boot:
        config = self._config
        state = self._state
        clock = self._virtual_clock
        process = self._program.process
        output = self._program.output
        tap = self._program.tap
        home_directory = config.home_directory
        mock_services = config.mock_services
        engram_usage = self._build_engram_usage()
        disk_dump = self._read_store_dump(home_directory.store_path)
        coverage = self._build_witness_coverage(disk_dump, engram_usage)
        intervals = list(self.intervals)
        if detach_reason := clock.probe_detach_reason:
            # The probe dumped its own process, whose store is empty or stale. Such a dump is not evidence.
            intervals = [replace(interval, memory_dump=None) for interval in intervals]
            coverage["memory"] = self._build_unknown_memory_coverage(detach_reason)
        return Boot(
            name=config.name,
            start=config.start,
            end_time=self.wall_clock_time,
            intervals=intervals,
            disk_dump=disk_dump,
            coverage=coverage,
            network_coverage=self._build_network_coverage(),
            store_path=home_directory.store_path,
            other_file_digests=home_directory.hash_other_files(),
            ready_at_ns=state.ready_at_ns,
            not_ready_reason=state.not_ready_reason,
            exit_status=exit_status,
            has_exited_early=has_exited_early,
            injected_fault_names=self._fault_injector.injected_fault_names,
            injected_faults=self._fault_injector.injected_faults,
            file_calls=self._fault_injector.file_calls,
            step_start_ns=self._fault_injector.step_start_ns,
            clock_setback_seconds=state.clock_setback_seconds,
            exceeded_limit=process.exceeded_limit,
            hung_call=hung_call,
            sandbox_denials=tuple(sorted(process.denials)),
            refused_calls=tuple(sorted(process.refused_calls)),
            probe_detach_reason=detach_reason,
            was_idle_at_stop=clock.is_idle,
            running_sha256=state.running_sha256,
            duration_seconds=time.monotonic() - state.launch_time,
            requested_window_seconds=state.requested_window_seconds,
            covered_window_seconds=clock.elapsed_seconds - state.window_start_seconds,
            wake_count=clock.wake_count,
            wall_clock_step_seconds=state.wall_clock_step_seconds,
            is_window_skipped=state.is_window_skipped,
            coalesced_tick_seconds=clock.coalesced_tick_seconds,
            tick_delay_seconds=clock.tick_delay_seconds,
            call_site_first_times=dict(tap.call_site_first_times) if tap else {},
            blocking_wait=clock.blocking_wait or clock.unrecognized_wait,
            has_probed_routes=state.has_probed_routes,
            route_probes=state.route_probes,
            unknown_path_probes=state.unknown_path_probes,
            connection_attempts=process.network.attempts,
            unanswered_requests=mock_services.router.unanswered_requests[state.first_unanswered_request_index :],
            engram_usage=engram_usage,
            has_queried_embedder=mock_services.has_queried_embedder,
            served_vector_count=mock_services.served_vector_count,
            diagnostics=output.diagnostic_lines,
            sanitizer_lines=output.sanitizer_lines,
            output=output.retained_output,
            home_directory=home_directory.workspace.directory if config.soul_build.keeps_directories else None,
        )

    def _read_store_dump(self, sandbox_path: str) -> StoreDump:
        is_genesis = self._config.trial.initial_state.data is None
        return self._config.home_directory.read_store_dump(sandbox_path, keep_data=is_genesis)

    def _read_memory_dump(self, dump_path: str) -> StoreDump | None:
        dump = self._read_store_dump(dump_path)
        if dump.digest is None:
            self.mark_memory_unknown("engram_save wrote nothing to the path that the gate gave it")
            return None
        self._config.home_directory.workspace.get_host_path(dump_path).unlink(missing_ok=True)
        if self._memory_coverage is None or self._memory_coverage.is_known:
            source = f"{self._config.name}: memory"
            self._memory_coverage = _build_dump_coverage(source, dump, "engram_save to a fresh path")
        return dump

    def _build_unknown_memory_coverage(self, reason: str) -> Coverage:
        return Coverage.create_unknown(f"{self._config.name}: memory", _WHOLE_STORE_QUERY, reason)

    def _build_witness_coverage(
        self, disk_dump: StoreDump, engram_usage: EngramUsage | None
    ) -> dict[Witness, Coverage]:
        name = self._config.name
        coverage: dict[Witness, Coverage] = {}
        if self._memory_coverage is not None:
            coverage["memory"] = self._memory_coverage
        coverage["disk"] = _build_dump_coverage(f"{name}: disk", disk_dump, "the store's file only")
        if self._config.start.eg_diag:
            coverage["log"] = self._program.output.get_coverage(f"{name}: FORGET log")
        if self._program.tap:
            coverage["tap"] = self._program.tap.get_coverage(f"{name}: tap")
        engram = self._config.mock_services.engram
        if engram and engram_usage and (engram.request_count or engram_usage.is_configured):
            provenance = "the gate's mock service, seeded with the same store"
            coverage["engram"] = Coverage.create_complete(
                f"{name}: engram server", "every request", engram.request_count, provenance
            )
        return coverage

    def _build_network_coverage(self) -> Coverage:
        network = self._program.process.network
        attempt_count = network.attempt_count
        recorded_count = len(network.attempts)
        is_truncated = attempt_count > recorded_count
        source = f"{self._config.name}: network"
        return Coverage(source, "every connection and lookup", attempt_count, recorded_count, is_truncated, "seccomp")

    def _build_engram_usage(self) -> EngramUsage | None:
        engram = self._config.mock_services.engram
        if not engram:
            return None
        startup_events = self.intervals[0].events if self.intervals else []
        loads = [event for event in startup_events if isinstance(event, StoreLoaded)]
        listed_nodes = {}
        if loads:
            listed_nodes = engram.get_nodes_listed_between(self._state.launch_time, loads[-1].monotonic_ns / 1e9)
        declared_env = self._config.trial.get_declared_env(self._config.soul_build.contract)
        return EngramUsage(
            is_configured=any("{engram}" in value for value in declared_env.values()),
            has_requested_nodes=engram.has_requested_nodes,
            listed_nodes=listed_nodes,
            created_nodes=engram.created_nodes[self._state.first_created_node_index :],
            final_store=engram.store,
        )


def _build_dump_coverage(source: str, dump: StoreDump, provenance: str) -> Coverage:
    """Return the coverage of `dump`. A truncated file is fully observed: it is known to hold no store."""
    if dump.store is None and not dump.is_corrupt:
        reason = f"the gate cannot read what was saved: {dump.error}"
        return Coverage.create_unknown(source, _WHOLE_STORE_QUERY, reason)
    node_count = len(dump.store.nodes) if dump.store else 0
    return Coverage.create_complete(source, _WHOLE_STORE_QUERY, node_count, provenance)
