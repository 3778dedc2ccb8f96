"""Dispatch each seccomp notification of a sandboxed process to the module that emulates, observes or refuses it.

Invariants:
- Every method runs under the `state_changed` lock of the process.
- Each notification is answered exactly once, unless its process is being killed. The answer to `suspended_call` is
  deferred until `resume_suspended_call`.
- Every refusal is recorded in `all_denials`. One that is not routine is also recorded in `refused_calls`.
"""

import errno
import os
import signal
from contextlib import suppress
from typing import Protocol

from verify.base.host_resources import MIB
from verify.contract.model import LimitsTable
from verify.datamodel.network import RefusedCall, SandboxDenial
from verify.sandbox.denied_syscalls import (
    DENIED_SYSCALLS,
    IPC_SYSCALLS,
    PROCESS_ATTRIBUTE_CALLS,
    RefusedCallError,
    build_process_group_denial,
    build_refusal,
    forward_errors,
    require_confined_truncation,
    require_own_process,
)
from verify.sandbox.file_calls import (
    FILE_CALLS,
    MAX_FILE_OFFSET,
    FileCallHandler,
    KillBeforeCall,
    apply_file_call_action,
    decode_file_call,
)
from verify.sandbox.file_metadata import METADATA_CALLS, change_metadata
from verify.sandbox.interface import SandboxBackend, Workspace
from verify.sandbox.network import NETWORK_SYSCALLS, NetworkBroker
from verify.sandbox.seccomp_notify import SeccompNotification

_FALLOC_FL_PUNCH_HOLE = 2


class DispatchOwner(Protocol):
    """The state and operations that the dispatcher needs from its sandboxed process."""

    pid: int
    network: NetworkBroker
    denials: set[SandboxDenial]
    is_signalled: bool

    def kill_for_exceeded_limit(self, limit_key: str) -> None: ...


class SyscallDispatcher:
    def __init__(
        self,
        owner: DispatchOwner,
        backend: SandboxBackend,
        workspace: Workspace,
        limits: LimitsTable,
        on_file_call: FileCallHandler | None,
    ) -> None:
        self._owner = owner
        self._backend = backend
        self._workspace = workspace
        self._limits = limits
        self._on_file_call = on_file_call
        self.refused_calls: set[RefusedCall] = set()
        self.all_denials: set[SandboxDenial] = set()  # those of `refused_calls`, and the routine ones
        self.has_used_ipc = False
        self.has_created_timerfd = False
        self.operation_to_suspend: str | None = None  # a `FileCall.name`
        self.suspended_call: SeccompNotification | None = None

    @property
    def watches_files(self) -> bool:
        return bool(self._on_file_call)

    def dispatch_next_notification(self, listener: int, syscall_names: dict[int, str]) -> None:
        """Receive one notification from the descriptor `listener`, and handle it."""
        try:
            notification = SeccompNotification(listener, syscall_names)
        except FileNotFoundError:  # a signal has interrupted the call since it was polled
            return
        try:
            self._handle_call(notification)
        except RefusedCallError as refusal:
            denial = refusal.build_denial(notification.syscall_name)
            self.all_denials.add(denial)
            if not refusal.is_routine:
                self.refused_calls.add(RefusedCall(notification.syscall_name, denial))
            notification.return_error(refusal.errno or errno.EPERM)

    def resume_suspended_call(self) -> None:
        """Let `suspended_call` run, if there is one, and suspend no further call."""
        if self.suspended_call:
            self.suspended_call.continue_syscall()
        self.operation_to_suspend = None
        self.suspended_call = None

    def _handle_call(self, notification: SeccompNotification) -> None:
        """Answer `notification` as the kernel would, or raise RefusedCallError."""
        if notification.syscall_name in NETWORK_SYSCALLS:
            with forward_errors(notification):
                self._owner.network.handle_syscall(notification)
        elif notification.syscall_name in METADATA_CALLS:
            with forward_errors(notification):
                change_metadata(notification, self._workspace)
        elif notification.syscall_name in FILE_CALLS:
            if not self._backend.confines_truncation:
                require_confined_truncation(notification)
            self._handle_file_call(notification)
        else:
            self._handle_process_call(notification)

    def _handle_process_call(self, notification: SeccompNotification) -> None:
        syscall_name = notification.syscall_name
        if syscall_name in ("setsid", "setpgid"):
            # The launcher ends a boot by signalling its one process group, so no process may leave that group.
            self.all_denials.add(build_process_group_denial(syscall_name))
            notification.return_value()
            return
        if syscall_name == "fallocate" and self._exceeds_disk_limit(notification):
            self._owner.kill_for_exceeded_limit("disk_mb")
            return
        if syscall_name in IPC_SYSCALLS and self._backend.has_ipc_namespace:
            self.has_used_ipc = True
        elif syscall_name in DENIED_SYSCALLS or not notification.is_reviewed:
            raise build_refusal(syscall_name)
        elif syscall_name in PROCESS_ATTRIBUTE_CALLS:
            require_own_process(notification)
        elif syscall_name == "timerfd_create":
            self.has_created_timerfd = True
        notification.continue_syscall()

    def _exceeds_disk_limit(self, fallocate_call: SeccompNotification) -> bool:
        length = fallocate_call.arguments[3]
        is_negative = length > MAX_FILE_OFFSET
        frees_space = fallocate_call.get_int_argument(1) & _FALLOC_FL_PUNCH_HOLE
        return not (is_negative or frees_space) and length > self._limits.disk_mb * MIB

    def _handle_file_call(self, notification: SeccompNotification) -> None:
        call = decode_file_call(notification)
        if call and (denial := self._backend.find_denial(call, self._workspace)):
            self._owner.denials.add(denial)
        action = None
        if call and self._on_file_call and call.is_under_any(self._workspace.persistent_paths):
            if call.name == self.operation_to_suspend and not call.path.endswith(".log"):
                self.operation_to_suspend = None
                self.suspended_call = notification
                return
            action = self._on_file_call(call)
        if isinstance(action, KillBeforeCall):
            self._kill_caller(notification)
        else:
            apply_file_call_action(notification, action)

    def _kill_caller(self, notification: SeccompNotification) -> None:
        """Kill the program and the calling process directly. Through the supervisor, another write could run first."""
        self._owner.is_signalled = True
        for pid in (self._owner.pid, notification.thread_id):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
