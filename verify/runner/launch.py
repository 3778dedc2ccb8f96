"""Start a built program in the sandbox, with a scanner on its output and, if it has a probe, a reader on its tap."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

from msgspec import Struct

from verify.build.artifacts import MODULE_FILENAME
from verify.build.clock_library import HOST_FILENAME, build_clock_env
from verify.datamodel.trial import Start, Trial
from verify.runner.home_directory import HomeDirectory
from verify.runner.output import OutputScanner
from verify.runner.soul_build import SoulBuild
from verify.runner.tap import TapChannel
from verify.sandbox.file_calls import FileCallHandler
from verify.sandbox.network import ConnectionFactory
from verify.sandbox.process import SandboxCommand, SandboxedProcess

type LaunchMode = Literal["soul", "batch"]

_MAX_TRACED_CALL_EVENT_COUNT = 40_000  # BuiltinEntered and BuiltinReturned events in one boot


class LaunchedProgram(Struct, frozen=True):
    process: SandboxedProcess
    output: OutputScanner
    tap: TapChannel | None


@contextmanager
def launch_program(
    soul_build: SoulBuild,
    trial: Trial,
    start: Start,
    home_directory: HomeDirectory,
    *,
    wall_clock_time: float,
    mode: LaunchMode,
    path_argument: str,
    connection_factory: ConnectionFactory,
    on_file_call: FileCallHandler | None = None,
    enable_tap: bool = True,
) -> Iterator[LaunchedProgram]:
    """Run the soul or a batch of builtin calls. `path_argument` is the soul's exit dump, or the batch's file."""
    soul_build.cancellation.raise_if_cancelled()
    workspace = home_directory.workspace
    env = soul_build.build_environment(trial, start, workspace, home_directory.store_path)
    output = OutputScanner(soul_build.contract.boot.forget_log, start.program == "sanitized")
    with ExitStack() as resources:
        tap = None
        if start.program == "release":
            command = _build_release_command(soul_build, start, env)
        else:
            gate_socket, probe_socket = map(resources.enter_context, socket.socketpair())
            tap = TapChannel(gate_socket, soul_build.artifacts.functions)
            if not enable_tap:
                gate_socket.shutdown(socket.SHUT_RD)
            env["GATE_PROBE"] = _format_probe_settings(start, env, probe_socket.fileno(), wall_clock_time)
            command = SandboxCommand(
                (*_get_probed_arguments(soul_build, start, mode), path_argument),
                build_clock_env(env, soul_build.directory),
                soul_build.worker_readable_paths if mode == "batch" else soul_build.readable_paths,
                (probe_socket.fileno(),),
            )
        process = resources.enter_context(
            SandboxedProcess(
                soul_build.sandbox, workspace, command, output.feed_output, connection_factory, on_file_call
            )
        )
        resources.enter_context(soul_build.cancellation.register_process(process))
        if tap:
            probe_socket.close()
            if enable_tap:  # otherwise a reader would close the socket, which still carries commands
                process.register_reader(gate_socket, tap.read_events)
        yield LaunchedProgram(process, output, tap)


def _build_release_command(soul_build: SoulBuild, start: Start, env: dict[str, str]) -> SandboxCommand:
    stdout_is_terminal = start.eg_diag and start.is_log_on_stdout
    return SandboxCommand((str(soul_build.executable_path),), env, soul_build.readable_paths, (), stdout_is_terminal)


def _get_probed_arguments(soul_build: SoulBuild, start: Start, mode: LaunchMode) -> tuple[str, ...]:
    if mode == "batch":
        return soul_build.worker_command
    if start.program == "sanitized":
        return (str(soul_build.executable_path),)
    return (str(soul_build.directory / HOST_FILENAME), str(soul_build.directory / MODULE_FILENAME))


def _format_probe_settings(start: Start, env: dict[str, str], descriptor: int, wall_clock_time: float) -> str:
    """Return the value of GATE_PROBE, which `gate_start` in build/probe/channel.c parses."""
    settings = [descriptor, int(wall_clock_time * 1e9), int("LC_CTYPE" in env)]
    if start.traces_file_calls:
        settings.append(_MAX_TRACED_CALL_EVENT_COUNT)
    return " ".join(map(str, settings))
