"""The sandbox for build tools. A tool can read every host file except one, and write in only one directory.

The soul's sandbox exposes almost no host files. A compiler or generator may be installed anywhere and read anything,
so this sandbox instead denies writes, sockets, and access to other processes' memory and environment.
"""

import subprocess
from pathlib import Path

from verify.base.errors import SandboxError
from verify.base.run_resources import RunResources
from verify.sandbox.backend_selection import create_backend, list_candidate_backends
from verify.sandbox.native_helpers import CompileFunction, build_launcher, create_system_compiler

TOOL_SELF_TEST_TIMEOUT_SECONDS = 60
# The arguments are an unreadable file, a read-only directory and a writable directory.
_SELF_TEST_SCRIPT = '! cat "$0" && ! touch "$1/written" && touch "$2/written"'


class ToolSandbox:
    """Uses `backend_name`, or else the first backend that passes a self-test. Raises SandboxError if none does."""

    def __init__(
        self,
        run_resources: RunResources,
        backend_name: str | None,
        hidden_path: Path | None = None,
        compile_c: CompileFunction | None = None,
    ) -> None:
        self.hidden_path = hidden_path
        self._launcher_path = build_launcher(run_resources, compile_c or create_system_compiler(run_resources))
        failures = []
        for candidate_name in list_candidate_backends(backend_name):
            error_message = self._select_and_test_backend(candidate_name, run_resources)
            if not error_message:
                return
            failures.append(f"{candidate_name}: {error_message}")
        raise SandboxError(
            f"build tools cannot be confined ({'; '.join(failures)})",
            "Install bubblewrap and allow user namespaces, or use a kernel with Landlock: see `doctor`.",
        )

    def build_command_prefix(self, writable_directory: Path) -> tuple[str, ...]:
        config = self._backend.build_tool_launch_config(self._launcher_path, writable_directory, self.hidden_path)
        return (*config.command_prefix, "tool")

    def _select_and_test_backend(self, backend_name: str, run_resources: RunResources) -> str | None:
        """Switch to `backend_name` and run the self-test. Return the error message, or None if it passes."""
        read_only_directory = run_resources.create_directory("read-only")
        writable_directory = run_resources.create_directory("writable")
        unreadable_path = self.hidden_path or read_only_directory / "missing"
        command = ("/bin/sh", "-c", _SELF_TEST_SCRIPT, unreadable_path, read_only_directory, writable_directory)
        try:
            self._backend = create_backend(backend_name)
            result = subprocess.run(
                [*self.build_command_prefix(writable_directory), *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={"PATH": "/usr/bin:/bin"},
                timeout=TOOL_SELF_TEST_TIMEOUT_SECONDS,
                process_group=run_resources.process_group_id,
            )
        except (SandboxError, OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        if result.returncode == 0:
            return None
        stderr_text = result.stderr.decode(errors="replace").strip()
        return stderr_text or f"the confinement self-test exited with status {result.returncode}, expected 0"
