"""A program that runs in a sandbox.

Invariants:
- One event loop thread answers the program's seccomp notifications, reads its output and enforces its limits.
- Events are handled only under the `state_changed` lock. So if a thread holds that lock and no descriptor is ready,
  the program is not waiting for the gate.
- An exception on the event loop thread shuts the sandbox down, and is raised by `wait_until` or `__exit__`.
"""

import errno
import hashlib
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol, Self

from msgspec import Struct

from verify.base.errors import SandboxError
from verify.base.run_resources import RunResources
from verify.contract.model import LimitsTable
from verify.contract.values import LOOPBACK_HOST
from verify.datamodel.network import RefusedCall, SandboxDenial
from verify.sandbox import procfs
from verify.sandbox.certificate_authority import CertificateAuthority
from verify.sandbox.file_calls import FileCallHandler
from verify.sandbox.idle_detection import IdleDetector, IdleThread
from verify.sandbox.interface import SandboxBackend, Workspace
from verify.sandbox.native_helpers import build_redirect_env
from verify.sandbox.network import ConnectionFactory, NetworkBroker
from verify.sandbox.resource_limits import LIMIT_POLL_INTERVAL_SECONDS, ResourceLimitMonitor
from verify.sandbox.seccomp_notify import SeccompNotification, enable_synchronous_wakeup
from verify.sandbox.supervisor import START_TIMEOUT_SECONDS, build_start_error, receive_status_message
from verify.sandbox.syscall_dispatch import SyscallDispatcher
from verify.sandbox.workspace_pool import WorkspacePool

# While the program is active, the interval between idle polls doubles from the minimum to the maximum.
_MIN_IDLE_POLL_INTERVAL_SECONDS = 0.0004
_MAX_IDLE_POLL_INTERVAL_SECONDS = 0.01
# A thread that wakes more often than the gate can sample never gives two equal samples. After this many samples, it is
# enough that every thread sleeps in two consecutive ones.
_MAX_STRICT_SAMPLE_COUNT = 20
_MAX_DRAIN_ROUND_COUNT = 64  # bounds `drain_events` for a program that never stops producing events
_OUTPUT_READ_BYTES = 1 << 16
_MAX_OOM_SCORE_ADJUSTMENT = "1000"


class Sandbox(Struct, frozen=True):
    backend: SandboxBackend
    launcher_path: Path
    redirect_library_path: Path
    certificate_authority: CertificateAuthority
    run_resources: RunResources
    limits: LimitsTable
    workspace_pool: WorkspacePool
    tolerated_denials: set[SandboxDenial] = set()  # a program got these denials and kept running

    def acquire_workspace(self, external_directories: Sequence[str] = (), purpose: str = "") -> Workspace:
        return self.workspace_pool.acquire_workspace(external_directories, purpose)


class SandboxCommand(Struct, frozen=True):
    arguments: tuple[str, ...]
    env: Mapping[str, str]
    readable_paths: tuple[Path, ...] = ()
    inherited_descriptors: tuple[int, ...] = ()
    stdout_is_terminal: bool = False  # makes libc flush each line, so that a kill loses no output


class Pollable(Protocol):
    def fileno(self) -> int: ...
    def close(self) -> None: ...


class SandboxedProcess:
    def __init__(
        self,
        sandbox: Sandbox,
        workspace: Workspace,
        command: SandboxCommand,
        on_output: Callable[[str, bytes], None] = lambda stream, data: None,
        connection_factory: ConnectionFactory = lambda address: None,
        on_file_call: FileCallHandler | None = None,
    ) -> None:
        self._sandbox = sandbox
        self._workspace = workspace
        self._command = command
        self._on_output = on_output
        self._resources = ExitStack()
        self._limit_monitor = ResourceLimitMonitor(sandbox.limits, sandbox.run_resources, workspace.directory)
        self._dispatcher = SyscallDispatcher(self, sandbox.backend, workspace, sandbox.limits, on_file_call)
        self._poller = select.epoll()
        self._readers: dict[int, tuple[Pollable, Callable[[], bool]]] = {}
        self._seccomp_listener: Pollable | None = None
        self._handled_event_count = 0
        self._output_bytes = 0
        self._startup_output = b""
        self._event_loop_error: BaseException | None = None
        self._is_closing = False
        self._has_failed_unsignalled = False
        # The event loop evaluates these itself, which is cheaper than waking each waiting thread to do so.
        self._awaited_conditions: list[Callable[[], object]] = []
        self.state_changed = threading.Condition()
        self.network = NetworkBroker(self, connection_factory, sandbox.certificate_authority, workspace)
        self.pid = 0  # until the program has started
        self.is_signalled = False  # whether the gate has sent it a signal
        self.exit_status: int | None = None  # the exit code, or the negated number of the signal that killed it
        self.exceeded_limit: str | None = None  # the key in [limits] for which it was killed
        self.idle_threads: list[IdleThread] | None = None  # the last sample, or None if a thread was active
        self.denials: set[SandboxDenial] = set()  # their consequences are not attributed to the program

    def __enter__(self) -> Self:
        host_monitor = self._limit_monitor.host_monitor
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._start_program()
            except SandboxError as error:
                raise host_monitor.diagnose_failure(error) or error from None
            has_status = self.wait_until(lambda: self.pid or self.exit_status is not None, START_TIMEOUT_SECONDS)
            if not (has_status and self.pid):
                self.drain_events()
                startup_output = self._startup_output.decode(errors="replace").strip()
                start_error = build_start_error(startup_output, self._sandbox.backend)
                raise host_monitor.diagnose_failure(start_error) or start_error
            on_failure.pop_all()
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        try:
            if not exception_type:
                self._limit_monitor.require_host_resources(self.pid, self._has_failed_unsignalled)
        finally:
            self.close()
        if self._event_loop_error and not exception_type:
            raise self._event_loop_error

    @property
    def refused_calls(self) -> set[RefusedCall]:
        return self._dispatcher.refused_calls

    @property
    def has_created_timerfd(self) -> bool:
        return self._dispatcher.has_created_timerfd

    @property
    def suspended_call(self) -> SeccompNotification | None:
        return self._dispatcher.suspended_call

    @property
    def unrecognized_wait(self) -> str | None:
        """The wait that kept the program from being idle at the last poll, if no thread was running."""
        return self._idle_detector.unrecognized_wait

    def close(self) -> None:
        self._resources.close()
        for source, _ in self._readers.values():
            source.close()
        self._readers.clear()
        self.network.close()
        self._poller.close()

    def wait_until(self, condition: Callable[[], object], timeout_seconds: float) -> bool:
        """Wait until `condition` is true or `timeout_seconds` expires. Return whether it is true."""
        with self.state_changed:
            self._awaited_conditions.append(condition)
            try:
                result = self.state_changed.wait_for(lambda: self._event_loop_error or condition(), timeout_seconds)
            finally:
                self._awaited_conditions.remove(condition)
            if self._event_loop_error:
                raise self._event_loop_error
            return bool(result)

    def drain_events(self) -> bool:
        """Handle every pending event of the program. Return whether there was one."""
        with self.state_changed:
            round_count = 0
            while round_count < _MAX_DRAIN_ROUND_COUNT and self._handle_events(self._poller.poll(0)):
                round_count += 1
            return round_count > 0

    def wait_until_idle(self, timeout_seconds: float) -> bool:
        """Wait until the program exits, or every thread is idle and none waits for the gate.

        Return False if `timeout_seconds` expires first.
        """
        deadline = time.monotonic() + timeout_seconds
        poll_interval = _MIN_IDLE_POLL_INTERVAL_SECONDS
        sample_count = 0
        while time.monotonic() < deadline:
            with self.state_changed:
                sample = self._sample_idle_threads()
                if sample is not None:
                    sample_count += 1
                is_idle = self._record_idle_sample(sample, is_strict=sample_count <= _MAX_STRICT_SAMPLE_COUNT)
                if self.exit_status is not None:
                    return True
                if is_idle:
                    self._sandbox.tolerated_denials.update(self._dispatcher.all_denials)
                    return True
                if self.idle_threads is None:
                    self.state_changed.wait(poll_interval)
                    poll_interval = min(poll_interval * 2, _MAX_IDLE_POLL_INTERVAL_SECONDS)
        return False

    @contextmanager
    def suspend_next_file_call(self, operation_name: str) -> Iterator[None]:
        """Block the next `operation_name` call on a persistent path, as `suspended_call`, until the context exits."""
        self._dispatcher.operation_to_suspend = operation_name
        try:
            yield
        finally:
            with self.state_changed:
                self._dispatcher.resume_suspended_call()

    def send_signal(self, signal_number: int) -> None:
        self.is_signalled = True
        if self.exit_status is None:
            self._supervisor.send_signal(signal_number)

    def kill_for_exceeded_limit(self, limit_key: str) -> None:
        self.exceeded_limit = limit_key
        self.send_signal(signal.SIGKILL)

    def open_connection(self, real_port: int, timeout: float | None) -> socket.socket:
        connection = self.create_socket(socket.AF_INET)
        try:
            connection.settimeout(timeout)
            connection.connect((LOOPBACK_HOST, real_port))
        except OSError:
            connection.close()
            raise
        return connection

    def hash_running_executable(self) -> str | None:
        """Return the SHA-256 digest of the executable that the kernel is running, or None if it cannot be read."""
        for link in Path(f"/proc/{self.pid}/task").glob("*/exe"):  # of any thread, since the main one may have exited
            with suppress(OSError), link.open("rb") as executable:
                return hashlib.file_digest(executable, "sha256").hexdigest()
        return None

    def create_socket(self, family: int) -> socket.socket:
        if self._is_closing:  # the supervisor may already be running another program
            raise OSError(errno.EBADF, "the sandbox is closed")
        return self._supervisor.create_socket(family)

    def list_threads(self) -> list[IdleThread]:
        """Return the program's threads in the last idle sample, or else its current ones without switch counts."""
        supervisor_pid = self._supervisor.pid
        threads = self.idle_threads
        if not threads:
            threads = []
            for pid, thread_directories in procfs.iter_process_tree(supervisor_pid):
                threads += [(pid, directory, b"") for directory in thread_directories]
        return [thread for thread in threads if thread[0] != supervisor_pid]

    def has_open_socket(self, inode: int) -> bool:
        return procfs.has_open_socket(self._supervisor.pid, inode)

    def register_reader(self, source: Pollable, on_ready: Callable[[], bool]) -> None:
        """Call `on_ready` whenever `source` is readable. Close `source` once `on_ready` returns False."""
        with self.state_changed:
            self._readers[source.fileno()] = (source, on_ready)
            self._poller.register(source.fileno(), select.EPOLLIN)

    def set_write_interest(self, source: Pollable, is_enabled: bool) -> None:
        """While `is_enabled`, call the `on_ready` of `source` when it is writable instead of when it is readable."""
        self._poller.modify(source.fileno(), select.EPOLLOUT if is_enabled else select.EPOLLIN)

    def _sample_idle_threads(self) -> list[IdleThread] | None:
        """Return every thread, or None if the program has exited, has an active thread or produced an event."""
        self.drain_events()
        if self.exit_status is not None:
            return None
        sample = self._idle_detector.sample_idle_threads()
        if sample and self.drain_events():
            return None
        return sample

    def _record_idle_sample(self, sample: list[IdleThread] | None, *, is_strict: bool) -> bool:
        """Update `idle_threads`, and return whether `sample` and the previous one show that the program is idle."""
        previous_sample = self.idle_threads
        self.idle_threads = sample
        if not sample or not previous_sample or (is_strict and sample != previous_sample):
            return False
        suspended_thread_id = self.suspended_call.thread_id if self.suspended_call else None
        if self._idle_detector.is_waiting_for_events(sample, suspended_thread_id):
            return True
        self.idle_threads = None
        return False

    def _start_program(self) -> None:
        sandbox = self._sandbox
        event_loop = threading.Thread(target=self._run_event_loop, daemon=True)
        gate_paths = (sandbox.launcher_path, sandbox.redirect_library_path, sandbox.certificate_authority.directory)
        readable_paths = (*gate_paths, *self._command.readable_paths)
        self._supervisor = sandbox.workspace_pool.acquire_supervisor(self._workspace, readable_paths)
        self._idle_detector = IdleDetector(self._supervisor.pid)
        self._resources.callback(self._idle_detector.close)
        self._resources.callback(self._stop_program, event_loop)
        with ExitStack() as child_resources:
            status_socket, child_status_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
            child_resources.enter_context(child_status_socket)
            status_socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self.register_reader(status_socket, lambda: self._read_status(status_socket))
            output_descriptors = [self._open_output(stream, child_resources) for stream in ("stdout", "stderr")]
            descriptors = (child_status_socket.fileno(), *output_descriptors, *self._command.inherited_descriptors)
            self._supervisor.run_program(self._build_command_fields(), descriptors)
        event_loop.start()

    def _build_command_fields(self) -> list[str]:
        """Return the fields that `exec_soul` in launcher.c parses."""
        env = build_redirect_env(
            self._command.env,
            self._sandbox.redirect_library_path,
            self._supervisor.launch_config.path_redirects,
            self._sandbox.certificate_authority.path_redirects,
        )
        target_descriptors = (1, 2, *self._command.inherited_descriptors)  # stdout and stderr come first
        header = (int(self._dispatcher.watches_files), *target_descriptors, len(env))
        variables = [f"{name}={value}" for name, value in env.items()]
        return [*map(str, header), *variables, *self._command.arguments]

    def _stop_program(self, event_loop: threading.Thread) -> None:
        self._is_closing = True
        if self.exit_status is None:
            self._supervisor.request_shutdown()
        if event_loop.ident:
            event_loop.join()
        is_clean = not self._dispatcher.has_used_ipc  # IPC objects would outlive the program
        self._sandbox.workspace_pool.release_supervisor(self._workspace, self._supervisor, is_clean)

    def _open_output(self, stream: str, child_resources: ExitStack) -> int:
        """Create a pipe or terminal for `stream`, and return its write end, which `child_resources` closes."""
        is_terminal = stream == "stdout" and self._command.stdout_is_terminal
        read_end, write_end = _open_terminal() if is_terminal else os.pipe()
        child_resources.callback(os.close, write_end)
        reader = open(read_end, "rb", buffering=0)  # noqa: PTH123, SIM115
        self.register_reader(reader, lambda: self._read_output(stream, read_end))
        return write_end

    def _read_output(self, stream: str, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _OUTPUT_READ_BYTES)
        except OSError:  # a terminal fails with EIO once its other end is closed
            data = b""
        self._output_bytes += len(data)
        if not self.pid:
            self._startup_output += data
        self._on_output(stream, data)
        return bool(data)

    def _read_status(self, status_socket: socket.socket) -> bool:
        message = receive_status_message(status_socket)
        if message.seccomp_listener is not None:
            self._handle_start(message.sender_pid, message.seccomp_listener, message.parse_syscall_names())
        elif self.exit_status is None:
            self._handle_exit(message.text)
        return bool(message.text)

    def _handle_start(self, pid: int, listener: int, syscall_names: dict[int, str]) -> None:
        self.pid = pid
        enable_synchronous_wakeup(listener)
        with suppress(OSError):  # if memory runs out, the gate must survive to report it
            Path(f"/proc/{pid}/oom_score_adj").write_text(_MAX_OOM_SCORE_ADJUSTMENT)

        def dispatch_notification() -> bool:
            self._dispatcher.dispatch_next_notification(listener, syscall_names)
            return True

        self._seccomp_listener = open(listener, "rb", buffering=0)  # noqa: SIM115
        self.register_reader(self._seccomp_listener, dispatch_notification)

    def _handle_exit(self, wait_status_text: bytes) -> None:
        if wait_status_text:
            self.exit_status = os.waitstatus_to_exitcode(int(wait_status_text))
        else:  # the supervisor has died
            self._supervisor.request_shutdown()
            self.exit_status = -signal.SIGKILL
        self._has_failed_unsignalled = bool(self.exit_status and self.pid) and not self.is_signalled
        if self._has_failed_unsignalled:
            self.denials |= self._dispatcher.all_denials - self._sandbox.tolerated_denials

    def _handle_events(self, events: list[tuple[int, int]]) -> bool:
        """Call the reader of each descriptor in `events`. Return whether there was one."""
        for descriptor, event_mask in events:
            source, on_ready = self._readers[descriptor]
            # Reading the listener would block if it has no notification.
            has_listener_hung_up = source is self._seccomp_listener and not event_mask & select.EPOLLIN
            if has_listener_hung_up or not on_ready():
                self._poller.unregister(descriptor)
                del self._readers[descriptor]
                source.close()
        # Incremented last, so that the event loop can detect that the result of a concurrent poll is stale.
        self._handled_event_count += len(events)
        if events and (self.exit_status is not None or any(condition() for condition in self._awaited_conditions)):
            self.state_changed.notify_all()
        return bool(events)

    def _run_event_loop(self) -> None:
        try:
            while not self._is_closing and self.exit_status is None:
                count_before_poll = self._handled_event_count
                events = self._poller.poll(LIMIT_POLL_INTERVAL_SECONDS)
                with self.state_changed:
                    if self._handled_event_count != count_before_poll:
                        events = self._poller.poll(0)
                    self._handle_events(events)
                self._enforce_limits()
            self.drain_events()
        except BaseException as error:
            with self.state_changed:
                self._event_loop_error = error
                self._supervisor.request_shutdown()
                self.state_changed.notify_all()

    def _enforce_limits(self) -> None:
        if self.exit_status is not None or self.exceeded_limit:
            return
        if limit_key := self._limit_monitor.poll_exceeded_limit(self._supervisor.pid, self.pid, self._output_bytes):
            self.kill_for_exceeded_limit(limit_key)


def _open_terminal() -> tuple[int, int]:
    try:
        return os.openpty()
    except OSError as error:
        cause = f"a FORGET log on stdout is read through a terminal, and none can be opened: {error.strerror}"
        raise SandboxError(cause, "Mount one: mount -t devpts devpts /dev/pts") from error
