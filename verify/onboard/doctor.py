"""The `doctor` command: test each requirement of the host, in the way that the gate uses it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from verify.base.errors import BuildSetupError, InputError, SandboxError
from verify.base.host_resources import MIN_STARTUP_RESOURCES, classify_resource_error
from verify.base.run_resources import RunResources
from verify.build.cache import BuildCache, get_default_cache_directory
from verify.build.instrument import get_python_include_flags
from verify.build.link import get_library_flags, run_linker
from verify.build.sources import get_compile_flags
from verify.build.toolchain import Toolchain, ToolError
from verify.checks.context import CheckContext
from verify.checks.properties.witness_health import find_control_violations
from verify.contract.load import load_contract
from verify.contract.model import Contract, RuntimeTable
from verify.datamodel.case import Case
from verify.gate.options import GateOptions
from verify.gate.prepare import Preflight, PreflightError, create_cached_compiler
from verify.runner.cancellation import HangError
from verify.sandbox.backend_selection import BACKEND_NAMES, NoBackendError, open_sandbox
from verify.trials.positive_control import run_positive_control

_TEST_PROGRAM = b"#include <stdio.h>\nint main(void) { return EOF == 0; }\n"
_FORGET_LOG = "FORGET log"
_COMPILER_REMEDY = "On Debian or Ubuntu: apt-get install build-essential. Then check [build] cflags."
_PYTHON_HEADER_REMEDY = "On Debian or Ubuntu: apt-get install python3.15-dev"
_LIBRARIES_REMEDY = "Install each one's development package, or change [build] libs."


class DiagnosticResult(Struct, frozen=True):
    name: str
    outcome: Literal["ok", "failed", "skipped"]
    detail: str
    remedy: str = ""


def can_run_gate(results: Sequence[DiagnosticResult]) -> bool:
    """Return whether at least one sandbox works, and nothing else failed."""
    has_sandbox = any(result.outcome == "ok" for result in results if result.name in BACKEND_NAMES)
    return has_sandbox and all(result.outcome != "failed" for result in results if result.name not in BACKEND_NAMES)


def run_host_diagnostics(contract_file: Path, require_contract: bool = False) -> Iterator[DiagnosticResult]:
    """Yield each result as it is known. Without a contract, the default flags are tested and the runtime is not."""
    has_contract = require_contract or contract_file.exists()
    if has_contract:
        contract = load_contract(contract_file)
    else:
        contract = Contract(RuntimeTable(".", "0"), file=contract_file.absolute(), sha256="")
    with RunResources() as resources:
        if shortage := resources.host_monitor.find_shortage(MIN_STARTUP_RESOURCES):
            yield DiagnosticResult("machine", "failed", shortage.cause, shortage.remedy)
            return
        compiler = _run_diagnostic("compiler", partial(_check_compiler, contract, resources), _COMPILER_REMEDY)
        yield compiler
        if compiler.outcome != "ok":
            for name in ("Python.h", "libraries", *BACKEND_NAMES, _FORGET_LOG):
                yield DiagnosticResult(name, "skipped", "needs the compiler")
            return
        results = []
        for result in _run_toolchain_diagnostics(contract, Toolchain(contract, resources)):
            results.append(result)
            yield result
        if not has_contract:
            yield DiagnosticResult(
                _FORGET_LOG, "skipped", "no contract names a runtime; run `verify-soul-contract init`"
            )
        elif not can_run_gate(results):
            yield DiagnosticResult(_FORGET_LOG, "skipped", "needs all of the above, and one sandbox")
        else:
            yield _check_forget_log(contract, resources)


def _run_toolchain_diagnostics(contract: Contract, toolchain: Toolchain) -> Iterator[DiagnosticResult]:
    yield _run_diagnostic("Python.h", partial(_check_python_header, toolchain), _PYTHON_HEADER_REMEDY)
    yield _run_diagnostic("libraries", partial(_check_libraries, contract, toolchain), _LIBRARIES_REMEDY)
    for backend_name in BACKEND_NAMES:
        yield _run_diagnostic(backend_name, partial(_check_sandbox, backend_name, contract, toolchain))


def _run_diagnostic(name: str, run_check: Callable[[], str], default_remedy: str = "") -> DiagnosticResult:
    """Return the result of `run_check`, which returns a description on success and raises on failure."""
    try:
        return DiagnosticResult(name, "ok", run_check())
    except NoBackendError as error:
        return DiagnosticResult(name, "failed", error.errors_by_backend[name].cause, error.remedy)
    except (SandboxError, BuildSetupError) as error:
        return DiagnosticResult(name, "failed", error.cause, error.remedy or default_remedy)
    except ToolError as error:
        if shortage := classify_resource_error(error):
            return DiagnosticResult(name, "failed", shortage.cause, shortage.remedy)
        lines = error.output.strip().splitlines() or ["it failed"]
        error_line = next((line for line in lines if "error" in line), lines[0])
        return DiagnosticResult(name, "failed", error_line, default_remedy)
    except InputError as error:
        return DiagnosticResult(name, "failed", str(error), default_remedy)


def _check_compiler(contract: Contract, resources: RunResources) -> str:
    toolchain = Toolchain(contract, resources)
    program = _link_test_program(replace(contract, build=replace(contract.build, libs=())), toolchain)
    for tool, *arguments in (("nm",), ("readelf", "--dynamic"), ("objcopy", "--strip-all")):
        toolchain.run_tool(tool, *arguments, program)
    return f"{toolchain.version}, with {' '.join(contract.build.cflags) or 'no flags'}"


def _check_python_header(toolchain: Toolchain) -> str:
    flags = get_python_include_flags()
    toolchain.run_compiler(*flags, "-fsyntax-only", "-xc", "-", source=b"#include <Python.h>\n")
    return flags[0].removeprefix("-I")


def _check_libraries(contract: Contract, toolchain: Toolchain) -> str:
    _link_test_program(contract, toolchain)
    return " ".join(get_library_flags(contract)) or "none are named"


def _link_test_program(contract: Contract, toolchain: Toolchain) -> Path:
    program = toolchain.run_resources.create_directory("trial") / "trial"
    arguments = [*get_compile_flags(contract, toolchain), "-xc", "-", "-xnone", "-o", str(program)]
    run_linker(contract, toolchain, [*arguments, *get_library_flags(contract)], source=_TEST_PROGRAM)
    return program


def _check_sandbox(backend_name: str, contract: Contract, toolchain: Toolchain) -> str:
    compile_c = create_cached_compiler(toolchain, BuildCache(get_default_cache_directory()))
    sandbox = open_sandbox(backend_name, toolchain.run_resources, compile_c, contract.limits)
    gap_lines = [f"not confined: {gap}" for gap in sandbox.backend.isolation_gaps]
    return "\n".join(["a trial program ran in it and listened on a port", *gap_lines])


def _check_forget_log(contract: Contract, resources: RunResources) -> DiagnosticResult:
    try:
        soul_build = Preflight(contract, resources, GateOptions()).build_soul("fast")
        control = run_positive_control(soul_build)
    except PreflightError as error:
        finding = error.check.findings[0]
        cause = f"the runtime could not be built: {finding.message}"
        return DiagnosticResult(_FORGET_LOG, "failed", cause, finding.remedy)
    except HangError as error:
        return DiagnosticResult(_FORGET_LOG, "failed", error.finding.message, error.finding.remedy)
    except SandboxError as error:
        return DiagnosticResult(_FORGET_LOG, "failed", error.cause, error.remedy)
    except InputError as error:
        return DiagnosticResult(_FORGET_LOG, "failed", "the runtime could not be built", str(error))
    context = CheckContext(Case(subject=soul_build.subject, positive_control=control, histories=[]))
    if violation := next(find_control_violations(context), None):
        return DiagnosticResult(_FORGET_LOG, "failed", violation.finding.message, violation.finding.remedy)
    return DiagnosticResult(_FORGET_LOG, "ok", "it showed a control deletion, as did the tap and the store")
