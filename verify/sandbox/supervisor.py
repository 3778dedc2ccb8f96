"""The client of a sandbox's first process (launcher.c), which runs programs one at a time on request."""

import errno
import os
import socket
import struct
import subprocess
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from verify.base.errors import SandboxError
from verify.base.run_resources import RunResources
from verify.sandbox.interface import NOEXEC_REMEDY, SECCOMP_REMEDY, SandboxBackend, Workspace
from verify.sandbox.libc import create_memory_file

START_TIMEOUT_SECONDS = 60
_SOCKET_BATCH_SIZE = 12  # must equal SOCKET_BATCH_SIZE in launcher.c
_MAX_MESSAGE_BYTES = 16
_MAX_STATUS_MESSAGE_BYTES = 4096  # the size of `notified_syscalls` in launcher.c
_MAX_ANCILLARY_BYTES = 256
# A request is one of these bytes and an operand byte.
_REQUEST_RUN = ord("R")
_REQUEST_SIGNAL = ord("K")
_REQUEST_SOCKETS = ord("S")
_SECCOMP_FAILURE_MARKER = "seccomp user notification"  # launcher.c prints this if it cannot install a soul's filter


class StatusMessage(NamedTuple):
    """A message on a program's status socket.

    The first carries `seccomp_listener`, and its `text` names the notified system calls. The `text` of the second is
    the wait status. An empty `text` means that the socket has closed.
    """

    text: bytes
    sender_pid: int
    seccomp_listener: int | None

    def parse_syscall_names(self) -> dict[int, str]:
        pairs = (pair.split("=") for pair in self.text.decode().split())
        return {int(number): name for number, name in pairs}


class Supervisor:
    def __init__(
        self,
        backend: SandboxBackend,
        run_resources: RunResources,
        launcher_path: Path,
        workspace: Workspace,
        readable_paths: tuple[Path, ...],
    ) -> None:
        self.readable_paths = readable_paths
        self.launch_config = backend.build_launch_config(launcher_path, workspace, readable_paths)
        self._lock = threading.Lock()
        self._spare_sockets: dict[int, list[socket.socket]] = defaultdict(list)  # by address family
        with ExitStack() as resources:
            socket_pair = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._control_socket, launcher_end = map(resources.enter_context, socket_pair)
            self._control_socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            resources.enter_context(run_resources.register_cancel_callback(self.request_shutdown))
            process = self._start_launcher(launcher_end, workspace)
            resources.callback(self._stop_launcher, process)
            handshake, self.pid = self._receive_handshake()
            assert process.stderr
            with process.stderr:
                if not handshake:
                    self._stop_launcher(process)
                    stderr_text = process.stderr.read().decode(errors="replace").strip()
                    raise SandboxError(stderr_text or "the sandbox did not start", backend.suggest_remedy(stderr_text))
            self.is_reusable = handshake == b"reusable"
            self._resources = resources.pop_all()

    def run_program(self, command_fields: Sequence[str], descriptors: Sequence[int]) -> None:
        """Start a program. `exec_soul` in launcher.c defines `command_fields` and `descriptors`."""
        encoded_fields = b"".join(os.fsencode(field) + b"\0" for field in command_fields)
        # After a ConnectionError the launcher has exited, and the caller sees that the program did not start.
        with create_memory_file("command", encoded_fields) as command_file, suppress(ConnectionError), self._lock:
            socket.send_fds(self._control_socket, [bytes([_REQUEST_RUN, 0])], [command_file.fileno(), *descriptors])

    def send_signal(self, signal_number: int) -> None:
        with suppress(OSError), self._lock:
            self._control_socket.send(bytes([_REQUEST_SIGNAL, signal_number]))

    def create_socket(self, family: int) -> socket.socket:
        """Return a stream socket that belongs to the sandbox's network namespace."""
        with self._lock:
            spare_sockets = self._spare_sockets[family]
            if not spare_sockets:
                self._control_socket.send(bytes([_REQUEST_SOCKETS, family]))
                _, descriptors, _, _ = socket.recv_fds(
                    self._control_socket, _MAX_MESSAGE_BYTES, _SOCKET_BATCH_SIZE, socket.MSG_CMSG_CLOEXEC
                )
                spare_sockets += (socket.socket(family, socket.SOCK_STREAM, 0, number) for number in descriptors)
            if not spare_sockets:
                raise OSError(errno.EAFNOSUPPORT, "the sandbox could not create a socket")
            return spare_sockets.pop()

    def request_shutdown(self) -> None:
        """Make the launcher kill every process that it started, and exit."""
        self.is_reusable = False
        with suppress(OSError):
            self._control_socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._resources.close()
        for spare_socket in chain(*self._spare_sockets.values()):
            spare_socket.close()

    def _start_launcher(self, launcher_end: socket.socket, workspace: Workspace) -> subprocess.Popen[bytes]:
        try:
            with launcher_end:
                return subprocess.Popen(
                    [*self.launch_config.command_prefix, "soul", str(launcher_end.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=(launcher_end.fileno(),),
                    cwd=workspace.get_host_path(workspace.home_path),
                    env={},
                    start_new_session=True,
                )
        except OSError as error:
            raise SandboxError(f"cannot start {error.filename}: {error.strerror}", NOEXEC_REMEDY) from error

    def _receive_handshake(self) -> tuple[bytes, int]:
        """Return the launcher's first message and its process id, or `(b"", 0)` if it did not start."""
        self._control_socket.settimeout(START_TIMEOUT_SECONDS)
        try:
            message, ancillary_data, _, _ = self._control_socket.recvmsg(_MAX_MESSAGE_BYTES, _MAX_ANCILLARY_BYTES)
        except OSError:
            return b"", 0
        self._control_socket.settimeout(None)
        self._control_socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
        if not message:
            return b"", 0
        _, _, credentials = ancillary_data[0]
        return message, struct.unpack_from("i", credentials)[0]

    def _stop_launcher(self, process: subprocess.Popen[bytes]) -> None:
        self.request_shutdown()
        kill_timer = threading.Timer(START_TIMEOUT_SECONDS, process.kill)  # Popen.wait with a timeout would poll
        with suppress(RuntimeError):  # the host's thread limit is reached
            kill_timer.start()
        process.wait()
        kill_timer.cancel()


def receive_status_message(status_socket: socket.socket) -> StatusMessage:
    text, ancillary_data, _, _ = status_socket.recvmsg(
        _MAX_STATUS_MESSAGE_BYTES, _MAX_ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC
    )
    values_by_type = {message_type: struct.unpack_from("i", data)[0] for _, message_type, data in ancillary_data}
    return StatusMessage(text, values_by_type.get(socket.SCM_CREDENTIALS, 0), values_by_type.get(socket.SCM_RIGHTS))


def build_start_error(startup_output: str, backend: SandboxBackend) -> SandboxError:
    """Return the error for a program that the launcher failed to start, after printing `startup_output`."""
    if _SECCOMP_FAILURE_MARKER not in startup_output:
        return SandboxError(startup_output or "the program did not start", backend.suggest_remedy(startup_output))
    if startup_output.endswith(os.strerror(errno.EBUSY)):
        return SandboxError(
            "another program holds the one seccomp listener that Linux allows, as WSL2's mirrored networking does",
            "Under WSL2, set networkingMode=nat in .wslconfig and run `wsl --shutdown`. Elsewhere, run the gate "
            "outside the sandbox or container that intercepts system calls.",
        )
    return SandboxError(startup_output, SECCOMP_REMEDY)
