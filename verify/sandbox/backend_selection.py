"""Select a sandbox backend by running a self-test in it."""

import os
import threading
from pathlib import Path

from verify.base.errors import SandboxError, require_linux
from verify.base.run_resources import RunResources
from verify.contract.model import LimitsTable
from verify.sandbox.certificate_authority import CertificateAuthority
from verify.sandbox.interface import NOEXEC_REMEDY, SECCOMP_REMEDY, SandboxBackend
from verify.sandbox.native_helpers import CompileFunction, build_launcher, build_redirect_library
from verify.sandbox.process import Sandbox, SandboxCommand, SandboxedProcess
from verify.sandbox.workspace_pool import WorkspacePool
lazy from verify.sandbox.bubblewrap import BubblewrapBackend
lazy from verify.sandbox.landlock import LandlockBackend

BACKEND_NAMES = ("bubblewrap", "landlock")
SELF_TEST_TIMEOUT_SECONDS = 30


class NoBackendError(SandboxError):
    """Every candidate backend failed."""

    def __init__(self, errors_by_backend: dict[str, SandboxError]) -> None:
        super().__init__(
            "; ".join(f"{name}: {error.cause}" for name, error in errors_by_backend.items()),
            "\n".join(dict.fromkeys(error.remedy for error in errors_by_backend.values())),
        )
        self.errors_by_backend = errors_by_backend


def open_sandbox(
    backend_name: str | None, run_resources: RunResources, compile_c: CompileFunction, limits: LimitsTable
) -> Sandbox:
    """Return a sandbox on `backend_name` or, if that is None, on the first backend that passes the self-test."""
    require_linux()
    _require_host_support(run_resources.directory)
    launcher_path = build_launcher(run_resources, compile_c)
    redirect_library_path = build_redirect_library(run_resources, compile_c)
    authority = CertificateAuthority(run_resources.create_directory("authority"))
    errors_by_backend = {}
    for candidate_name in list_candidate_backends(backend_name):
        try:
            backend = create_backend(candidate_name)
            pool = WorkspacePool(backend, run_resources, launcher_path)
            sandbox = Sandbox(backend, launcher_path, redirect_library_path, authority, run_resources, limits, pool)
            _run_self_test(sandbox)
            return sandbox
        except SandboxError as error:
            if resource_error := run_resources.host_monitor.diagnose_failure(error):
                raise resource_error from None
            errors_by_backend[candidate_name] = error
    raise NoBackendError(errors_by_backend)


def list_candidate_backends(backend_name: str | None) -> tuple[str, ...]:
    """Return the names of the backends to try, in order: only `backend_name`, or all if it is None."""
    return (backend_name,) if backend_name else BACKEND_NAMES


def create_backend(name: str) -> SandboxBackend:
    if name == "landlock":
        return LandlockBackend()
    return BubblewrapBackend()


def _require_host_support(run_directory: Path) -> None:
    if os.statvfs(run_directory).f_flag & os.ST_NOEXEC:
        raise SandboxError(f"{run_directory.parent} is mounted noexec", NOEXEC_REMEDY)
    # Without the `children` files, the resource limit monitor would find none of the soul's processes.
    if not Path(f"/proc/self/task/{threading.get_native_id()}/children").exists():
        raise SandboxError(
            "/proc does not list a process's children", "Mount /proc, on a kernel built with CONFIG_PROC_CHILDREN."
        )


def _run_self_test(sandbox: Sandbox) -> None:
    """Raise SandboxError unless a sandboxed program can listen on a port.

    Otherwise, a host on which the gate cannot emulate `listen` would look like a failure of the soul.
    """
    command = SandboxCommand((str(sandbox.launcher_path), "self-test"), {})
    with SandboxedProcess(sandbox, sandbox.acquire_workspace(), command) as process:
        process.wait_until(lambda: process.exit_status is not None, SELF_TEST_TIMEOUT_SECONDS)
        if process.exit_status != 0 or not process.network.listening_ports:
            raise SandboxError("the self-test program could not listen on a port in the sandbox", SECCOMP_REMEDY)
