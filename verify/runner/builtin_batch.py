"""Call the runtime's builtins through cffi, without running the soul.

Calls are collected first, then made in order by one run of cffi_worker.py. The worker's progress is a step number:
0 while the module loads, N during the Nth call, and one more than the number of calls at the end.
"""

import marshal
import time
from contextlib import suppress
from typing import Self

from verify.base.errors import SandboxError
from verify.base.text import format_exit_status
from verify.datamodel.events import TapEvent
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.hangs import describe_hang
from verify.datamodel.trial import InitialState, Start, Trial
from verify.runner.call_timeout import POLL_SECONDS, CallTimer, compute_call_timeout
from verify.runner.home_directory import HomeDirectory
from verify.runner.launch import LaunchedProgram, launch_program
from verify.runner.mock_services import MockServices
from verify.runner.soul_build import SoulBuild
from verify.runner.tap import ProbeCommand
from verify.runtime.builtins import CREATE_NODE_BUILTIN, FORGET_BUILTIN, LOAD_BUILTIN, SAVE_BUILTIN, find_init_builtins
from verify.store.snapshot import Store

_REQUIRED_BUILTINS = (CREATE_NODE_BUILTIN, FORGET_BUILTIN, LOAD_BUILTIN, SAVE_BUILTIN)
# A whole batch may take the greater of this time and this many timeouts of one call.
_MIN_BATCH_TIMEOUT_SECONDS = 600
_CALL_TIMEOUTS_PER_BATCH = 4
_GRACE_SECONDS = 2
_CLOCK_ADVANCE_SECONDS = 86400  # far enough to pass any timestamp that a builtin waits for
_DOCTOR_REMEDY = "Run `verify-soul-contract doctor`."


class BuiltinBatchError(Exception):
    """The runtime's builtins could not be called directly."""


class BuiltinBatch:
    """A list of calls. Each has an index, by which `results` and later calls refer to its return value."""

    def __init__(self, soul_build: SoulBuild, initial_state: InitialState, mock_store: Store | None = None) -> None:
        """The mock services start from `mock_store`, which defaults to the store of `initial_state`."""
        self._soul_build = soul_build
        self._initial_state = initial_state
        self._mock_store = mock_store or initial_state.store
        self.builtins = soul_build.source_facts.builtins
        if missing_builtins := [name for name in _REQUIRED_BUILTINS if name not in self.builtins]:
            raise BuiltinBatchError(f"the runtime has no {', '.join(missing_builtins)}")
        self.home_directory = HomeDirectory(soul_build, initial_state, "script")
        self.results: list[str] = []
        self.forget_log_lines: list[tuple[str, str]] = []
        self.events: list[TapEvent] = []
        self._batch_path = f"{self.home_directory.workspace.tmp_path}/batch"
        self._calls: list[tuple[str, list[object], bool]] = []  # the name, the arguments and `returns_text`
        self._argument_keys_cache: dict[tuple[str, ...], list[str]] = {}
        self._latest_time = time.time()
        self.freeze_time(initial_state.start_time)
        for name in find_init_builtins(self.builtins, soul_build.source_facts.called_builtins):
            self.add_call(name, {})
        if initial_state.data is not None:
            self.add_call(LOAD_BUILTIN, {"path": self.home_directory.store_path})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.home_directory.release_workspace()

    def add_call(self, name: str, values: dict[str, object], returns_text: bool = False) -> int:
        """Add a call of builtin `name`, and return its index.

        `values` are matched to parameters by name, or else by position. The value `(index,)` stands for the result
        of an earlier call.
        """
        cache_key = (name, *values)
        if cache_key not in self._argument_keys_cache:
            self._argument_keys_cache[cache_key] = self._match_argument_keys(name, values)
        arguments: list[object] = []
        for key, parameter in zip(self._argument_keys_cache[cache_key], self.builtins[name].parameters, strict=True):
            value = values.get(key, 0)
            if parameter.abi_type != "int64_t":  # the worker passes the item of a list as a C double
                value = [value if isinstance(value, float) else 0.0]
            arguments.append(value.encode(errors="surrogateescape") if isinstance(value, str) else value)
        self._calls.append((name, arguments, returns_text))
        return len(self._calls) - 1

    def freeze_time(self, wall_clock_time: float) -> None:
        """Stop the clock at `wall_clock_time` for the following calls, so that their duration affects no result."""
        self._latest_time = max(self._latest_time, wall_clock_time)
        self._calls.append(("gate_freeze_time", [int(wall_clock_time * 1e9)], False))

    def add_save_call(self) -> str:
        """Add a call that saves the store, and return the path of the file in the sandbox."""
        path = f"{self.home_directory.workspace.tmp_path}/saved-{len(self._calls)}.json"
        self.add_call(SAVE_BUILTIN, {"path": path})
        return path

    def run_calls(self, enable_tap: bool = False) -> None:
        """Make the calls, and set `results`, `forget_log_lines` and `events`."""
        soul_build = self._soul_build
        self.home_directory.workspace.get_host_path(self._batch_path).write_bytes(marshal.dumps(self._calls))
        mock_services = MockServices(
            soul_build.contract, self._mock_store, time.time, model_name_candidates=soul_build.model_name_candidates
        )
        with launch_program(
            soul_build,
            Trial("the runtime alone", "ordinary", self._initial_state),
            Start(),
            self.home_directory,
            wall_clock_time=self._initial_state.start_time,
            mode="batch",
            path_argument=self._batch_path,
            connection_factory=mock_services.router.create_connection_handler,
            enable_tap=enable_tap,
        ) as program:
            self._wait_for_calls(program)
            program.process.drain_events()
            if self._read_step() != self._final_step:
                raise self._build_early_exit_error(program)
            if program.process.denials:
                cause, remedy = min(program.process.denials)
                raise SandboxError(cause, remedy)
            assert program.tap
            result_data = self.home_directory.read_file(f"{self._batch_path}.results") or b""
            self.results = result_data.decode(errors="surrogateescape").split("\0")
            self.forget_log_lines = program.output.forget_log_lines
            self.events = program.tap.events

    @property
    def _final_step(self) -> int:
        return len(self._calls) + 1

    def _match_argument_keys(self, name: str, values: dict[str, object]) -> list[str]:
        """Return the key in `values` for each parameter of builtin `name`, or "" where there is none."""
        parameter_names = [
            "node_type" if parameter.name == "type" else parameter.name for parameter in self.builtins[name].parameters
        ]
        if name == CREATE_NODE_BUILTIN and _is_same_type_permutation(parameter_names, values):
            # Souls keep passing these arguments in the documented order, so the gate does too.
            return list(values)
        keys = list(values)
        return [_match_key(keys, parameter_name, index) for index, parameter_name in enumerate(parameter_names)]

    def _read_step(self) -> int | None:
        """Return the worker's current step, or None if it has not started."""
        progress = self.home_directory.read_file(f"{self._batch_path}.progress")
        return int.from_bytes(progress) if progress else None

    def _get_call_name(self, step: int) -> str:
        return self._calls[step - 1][0] if step else "a library constructor"

    def _compute_call_timeout(self) -> float:
        """Return the timeout for each call. The nodes that the batch creates count towards the size of the store."""
        byte_count = len(self._initial_state.data or b"")
        node_count = len(self._initial_state.store.nodes)
        for name, arguments, _ in self._calls:
            if name == CREATE_NODE_BUILTIN:
                byte_count += sum(len(argument) for argument in arguments if isinstance(argument, bytes))
                node_count += 1
        return compute_call_timeout(self._soul_build.contract, byte_count, node_count)

    def _wait_for_calls(self, program: LaunchedProgram) -> None:
        """Return when the process has exited or made every call. Raise if a call or the whole batch times out."""
        process = program.process
        call_timeout = self._compute_call_timeout()
        batch_timeout = max(_MIN_BATCH_TIMEOUT_SECONDS, _CALL_TIMEOUTS_PER_BATCH * call_timeout)
        timer = CallTimer(process)
        previous_step = None
        step_start_seconds = 0.0
        while not process.wait_until(lambda: process.exit_status is not None, POLL_SECONDS):
            elapsed_seconds = timer.poll_elapsed_seconds()
            step = self._read_step()
            if step != previous_step:
                previous_step = step
                step_start_seconds = elapsed_seconds
            step_seconds = elapsed_seconds - step_start_seconds
            if step == self._final_step:
                # An exit handler may wait for the soul's shutdown code, which a batch never runs.
                if step_seconds > _GRACE_SECONDS:
                    return
            elif step_seconds > call_timeout:
                raise self._diagnose_timeout(program, step, call_timeout)
            elif elapsed_seconds > batch_timeout:
                message = f"{len(self._calls):,} calls of the runtime took more than {batch_timeout:.0f} s"
                raise BuiltinBatchError(message)

    def _diagnose_timeout(self, program: LaunchedProgram, step: int | None, timeout: float) -> Exception:
        """Return the error for a timeout in `step`. A hang also cancels the other processes of the build."""
        if step is None:
            return SandboxError(f"Python did not start in the sandbox within {timeout:.0f} s", _DOCTOR_REMEDY)
        name = self._get_call_name(step)
        if step == 0:
            finding = describe_hang(FindingCode.BOOT_HANG, name, timeout, "run while the program was loaded")
            return self._soul_build.cancellation.cancel(finding)
        if self._resume_clock_and_wait(program, step):
            return BuiltinBatchError(
                f"{name} returns only when the clock advances, and the gate stops it for direct calls"
            )
        store_name = "an empty store" if self._initial_state.data is None else f"the {self._initial_state.name} store"
        finding = describe_hang(FindingCode.STORE_HANG, name, timeout, f"called directly on {store_name}")
        return self._soul_build.cancellation.cancel(finding)

    def _resume_clock_and_wait(self, program: LaunchedProgram, step: int) -> bool:
        """Return whether `step` ends once the clock runs.

        A correct builtin may wait for a timestamp later than its last one, which a frozen clock never gives.
        """
        assert program.tap
        resume_time_ns = int((self._latest_time + _CLOCK_ADVANCE_SECONDS) * 1e9)
        with suppress(OSError):
            program.tap.send_command(ProbeCommand.RESUME_WALL_CLOCK, resume_time_ns)
        timer = CallTimer(program.process)
        while self._read_step() == step and timer.poll_elapsed_seconds() < _GRACE_SECONDS:
            time.sleep(POLL_SECONDS)
        return self._read_step() != step

    def _build_early_exit_error(self, program: LaunchedProgram) -> Exception:
        step = self._read_step()
        exit_description = format_exit_status(program.process.exit_status)
        if loader_message := self.home_directory.read_file(f"{self._batch_path}.error"):
            cause = f"the gate cannot load the soul as a shared object: {loader_message.decode()}"
            return SandboxError(cause, "The gate observes a soul through dlopen. Remove what the loader refuses.")
        if step is None:
            output = program.output.retained_output.strip()
            return SandboxError(f"Python {exit_description} in the sandbox: {output}", _DOCTOR_REMEDY)
        return BuiltinBatchError(f"called by the gate, the runtime {exit_description} in {self._get_call_name(step)}")


def _is_same_type_permutation(parameter_names: list[str], values: dict[str, object]) -> bool:
    """Return whether `parameter_names` is the keys of `values`, reordered only among values of the same type."""
    if set(parameter_names) != set(values):
        return False
    return [type(values[name]) for name in parameter_names] == [type(value) for value in values.values()]


def _match_key(keys: list[str], parameter_name: str, index: int) -> str:
    """Return the key that equals `parameter_name`, or is one of its words, or is at `index`. Return "" if none is."""
    if parameter_name in keys:
        return parameter_name
    words = parameter_name.split("_")
    for key in keys:
        if key in words:
            return key
    return keys[index] if index < len(keys) else ""
