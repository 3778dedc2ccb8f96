"""Running the contract's `regenerate` command, with the user's files read-only."""

import os
import subprocess

from verify.base.run_resources import RunResources
from verify.contract.model import Contract
from verify.datamodel.source import RegenerationResult
from verify.sandbox.tools import ToolSandbox

REGENERATE_TIMEOUT_SECONDS = 900
MAX_OUTPUT_BYTES = 1 << 29
_MAX_STDERR_BYTES = 20_000  # the end is kept
_ULIMIT_BLOCK_BYTES = 512


def regenerate_source(contract: Contract, run_resources: RunResources, tool_sandbox: ToolSandbox) -> RegenerationResult:
    command = contract.soul.regenerate or ()
    if isinstance(command, str):
        command = ("/bin/sh", "-ec", command)
    limit_script = f'ulimit -f {MAX_OUTPUT_BYTES // _ULIMIT_BLOCK_BYTES}; exec "$@"'
    limited_command = ("/bin/sh", "-c", limit_script, "regenerate", *command)
    directory = run_resources.create_directory("regenerate")
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    environment |= {
        "LC_ALL": "C.UTF-8",
        "TZ": "UTC",
        "SOURCE_DATE_EPOCH": "0",
        "TMPDIR": str(directory),
        "XDG_CACHE_HOME": str(directory),
    }
    # Append mode keeps a command that reopens /dev/stdout from overwriting its own output.
    with (directory / ".stdout").open("a+b") as stdout_file, (directory / ".stderr").open("a+b") as stderr_file:
        exit_status: int | None
        try:
            exit_status = subprocess.run(
                [*tool_sandbox.build_command_prefix(directory), *limited_command],
                stdin=subprocess.DEVNULL,
                stdout=stdout_file,
                stderr=stderr_file,
                cwd=contract.root,
                env=environment,
                timeout=REGENERATE_TIMEOUT_SECONDS,
                process_group=run_resources.process_group_id,
            ).returncode
        except subprocess.TimeoutExpired:
            exit_status = None
        stdout_file.seek(0)
        stderr_file.seek(0)
        stderr_text = stderr_file.read()[-_MAX_STDERR_BYTES:].decode(errors="backslashreplace")
        return RegenerationResult(exit_status, stdout_file.read(), stderr_text)
