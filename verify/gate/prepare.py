"""Check the pins and the builtins, build the soul and open the sandbox. Any of these can stop the run."""

from copy import copy
from datetime import UTC, datetime
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from msgspec.structs import replace

from verify.base.errors import InputError, SandboxError
from verify.base.files import compute_sha256, read_bytes
from verify.base.host_resources import MIN_STARTUP_RESOURCES
from verify.base.run_resources import RunResources
from verify.build.artifacts import BUILD_MODE_FLAGS, BuildArtifacts, BuildMode
from verify.build.builder import Builder
from verify.build.cache import BuildCache, compute_cache_key, get_default_cache_directory
from verify.build.link import parse_undefined_symbols
from verify.build.source_facts import PreprocessedSources, SourceFacts, analyze_sources, preprocess_sources
from verify.build.sources import get_contract_relative_path
from verify.build.toolchain import Toolchain, ToolError
from verify.build.unpinned_runtimes import find_unpinned_runtimes
from verify.checks.accept import apply_accept_entries
from verify.checks.internal_errors import build_internal_error_check
from verify.checks.preflight.build import check_build, report_build_failure
from verify.checks.preflight.builtins import check_builtins
from verify.checks.preflight.pin import check_pin
from verify.contract.lock import get_ziglang_version, load_lock, read_runtime_files
from verify.contract.model import Contract
from verify.csource.interface import find_function_uses, find_signature_mismatches
from verify.datamodel.coverage import Coverage
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Check, Finding, Inputs, SandboxRecord, build_check
from verify.datamodel.source import BuiltinUsage
from verify.gate.debug_log import print_debug_traceback
from verify.gate.options import GateOptions
from verify.runner.cancellation import HangError
from verify.runner.soul_build import SoulBuild, read_fixtures
from verify.sandbox.native_helpers import CompileFunction, create_compile_error, create_system_compiler
lazy from verify.build.regenerate import regenerate_source
lazy from verify.checks.preflight.generated_source import check_generated_source
lazy from verify.sandbox.backend_selection import open_sandbox
lazy from verify.sandbox.process import Sandbox
lazy from verify.sandbox.tools import ToolSandbox

# The next stage needs these, so they are imported while the compiler runs.
_PRELOADED_MODULES = ("verify.trials.schedule", "verify.runner.http_client", "verify.checks.checker")
_SANITIZER_REMEDY = (
    "Install the compiler's sanitizer libraries: libasan and libubsan for gcc, libclang-rt-dev for clang."
)


class PreflightError(Exception):
    """A check did not pass, and nothing after it can run."""

    def __init__(self, check: Check) -> None:
        super().__init__("\n".join(f"{finding.message} {finding.remedy}" for finding in check.findings))
        self.check = check


def create_cached_compiler(toolchain: Toolchain, cache: BuildCache) -> CompileFunction:
    """Return a function that compiles the sandbox's helper programs through `cache`."""

    def compile_program(source: bytes, arguments: tuple[str, ...]) -> bytes:
        output_path = toolchain.create_directory("sandbox") / "built"
        try:
            toolchain.run_compiler(*arguments, "-o", output_path, source=source)
        except ToolError as error:
            raise create_compile_error(error.output) from error
        return output_path.read_bytes()

    def compile_with_cache(source: bytes, arguments: tuple[str, ...]) -> bytes:
        key = compute_cache_key("sandbox", toolchain.identity, (source, arguments))
        return cache.get_or_compute(key, bytes, lambda: compile_program(source, arguments))

    return compile_with_cache


class Preflight:
    """Its public attributes are set as each stage completes, so that a stopped run can report what it had found.

    With `has_signing_secret`, this process can sign, so every build tool runs in a sandbox that hides both the process
    and `hidden_file`.
    """

    def __init__(
        self,
        contract: Contract,
        resources: RunResources,
        options: GateOptions,
        *,
        has_signing_secret: bool = False,
        hidden_file: Path | None = None,
    ) -> None:
        self.contract = contract
        self.checks: dict[str, Check] = {}
        self.inputs = Inputs(contract.file.name, contract.sha256, contract.soul.source, contract.runtime.version)
        self.programs: BuildArtifacts | None = None
        self.sandbox_record: SandboxRecord | None = None
        self.sources: PreprocessedSources | None = None
        self.tool_sandbox: ToolSandbox | None = None
        self._resources = resources
        self._options = options
        self._has_signing_secret = has_signing_secret
        self._hidden_file = hidden_file
        # The launcher starts outside the sandbox, so with a secret neither the contract nor the cache may supply it.
        self._trusted_compiler = create_system_compiler(resources) if has_signing_secret else None
        self._cache = BuildCache(get_default_cache_directory() if options.cache else None)
        self._sandbox: Sandbox | None = None
        self._is_previous_release = False

    def copy_for_previous_release(self, contract: Contract) -> Preflight:
        """Return a Preflight for an earlier release. Only its pins and build matter, since it gets no verdict."""
        previous = copy(self)
        previous.contract = contract
        previous.checks = {}
        previous._is_previous_release = True
        previous._options = replace(self._options, strict=False)
        return previous

    def build_soul(self, mode: BuildMode) -> SoulBuild:
        """Return the soul, ready to boot. Raise PreflightError if a check does not pass."""
        contract = self.contract
        read_fixtures(contract)  # raises InputError for a missing fixture before any build
        source = read_bytes(contract.root / contract.soul.source)
        self.inputs = replace(self.inputs, source_sha256=compute_sha256(source))
        self._check_pin(None)
        try:
            facts, artifacts, sandbox = self._build_and_open_sandbox(source, mode)
        except (SandboxError, PreflightError) as error:
            raise PreflightError(self.convert_error_to_check(error)) from error
        finally:
            self._cache.evict_entries()
        if read_bytes(contract.root / contract.soul.source) != source:
            raise InputError(f"{contract.soul.source} changed while it was being built; run the gate again")
        backend = sandbox.backend
        self.sandbox_record = SandboxRecord(backend.name, backend.isolation_gaps)
        coverage = Coverage.create_complete(backend.name, "a test program", 1, "started and ended in this run")
        self._require_pass(build_check("sandbox", backend.name, [coverage], []))
        assert self.sources
        return SoulBuild(
            contract,
            sandbox,
            artifacts,
            facts,
            self.sources.soul,
            traced_node_id=self._options.trace,
            keep_directories=bool(self._options.keep),
        )

    def build_sanitized_soul(self, soul: SoulBuild) -> SoulBuild:
        """Build `soul` with the sanitizers. This uses the system's compiler, since zig lacks their libraries."""
        contract = self.contract
        toolchain = self._create_toolchain("cc" if contract.build.toolchain == "zig" else None)
        try:
            sources = preprocess_sources(contract, toolchain, self._cache, BUILD_MODE_FLAGS["sanitized"])
            builder = Builder(contract, toolchain, self._cache, sources, lambda: soul.source_facts)
            sanitized_soul = SoulBuild(
                contract,
                soul.sandbox,
                builder.build_artifacts("sanitized"),
                soul.source_facts,
                soul.source,
                keep_directories=soul.keeps_directories,
            )
        except (ToolError, InputError) as error:
            finding = Finding(
                FindingCode.BUILD_NO_SANITIZERS,
                "The sanitized build failed.",
                _SANITIZER_REMEDY,
                outcome="inconclusive",
                output=str(error),
            )
            raise PreflightError(build_check("deep", "", [], [finding])) from error
        sanitized_soul.cancellation = soul.cancellation
        return sanitized_soul

    def convert_error_to_check(self, error: Exception) -> Check:
        """Return the check that reports `error`. Re-raise an InputError."""
        if isinstance(error, HangError):
            return build_check("boot", "", [], [error.finding])
        if shortage := self._resources.host_monitor.diagnose_failure(error, _get_tool_output(error)):
            self._discard_failed_checks()  # the shortage may have caused them
            return _build_sandbox_failure(f"The machine ran short: {shortage.cause}.", shortage.remedy)
        if isinstance(error, PreflightError):
            return error.check
        if isinstance(error, SandboxError):
            return _build_sandbox_failure(f"The soul was not run: {error.cause}.", error.remedy)
        if isinstance(error, InputError):
            raise error
        print_debug_traceback(error)
        return build_internal_error_check([error])

    def _discard_failed_checks(self) -> None:
        self.checks = {check_id: check for check_id, check in self.checks.items() if check.outcome == "pass"}

    def _build_and_open_sandbox(self, source: bytes, mode: BuildMode) -> tuple[SourceFacts, BuildArtifacts, Sandbox]:
        if shortage := self._resources.host_monitor.find_shortage(MIN_STARTUP_RESOURCES):
            raise shortage
        if self.contract.soul.regenerate is not None and not self._is_previous_release:
            self._check_generated_source(source)
        toolchain = self._create_toolchain()
        with self._resources.open_thread_pool(1) as executor:
            sandbox_future = executor.submit(self._open_sandbox, toolchain)
            for module in _PRELOADED_MODULES:
                executor.submit(import_module, module)
            facts, self.programs = self._build_programs(toolchain, mode)
        self._require_pass(check_build(self.programs.record))
        self._sandbox = sandbox_future.result()
        return facts, self.programs, self._sandbox

    def _create_toolchain(self, name: str | None = None) -> Toolchain:
        tool_sandbox = self._open_tool_sandbox() if self._has_signing_secret else None
        return Toolchain(self.contract, self._resources, name, cache=self._cache, tool_sandbox=tool_sandbox)

    def _open_tool_sandbox(self) -> ToolSandbox:
        if not self.tool_sandbox:
            compile_c = self._trusted_compiler or create_cached_compiler(self._create_toolchain(), self._cache)
            self.tool_sandbox = ToolSandbox(self._resources, self._options.sandbox, self._hidden_file, compile_c)
        return self.tool_sandbox

    def _open_sandbox(self, toolchain: Toolchain) -> Sandbox:
        if self._sandbox:  # two releases share a home directory, and so a sandbox
            return self._sandbox
        compile_c = self._trusted_compiler or create_cached_compiler(toolchain, self._cache)
        return open_sandbox(self._options.sandbox, self._resources, compile_c, self.contract.limits)

    def _check_generated_source(self, source: bytes) -> None:
        if not self.contract.soul.regenerate:
            raise InputError(f"{self.contract.file}: in soul: `regenerate` is empty; give a command, or remove the key")
        regenerated = regenerate_source(self.contract, self._resources, self._open_tool_sandbox())
        self._require_pass(check_generated_source(self.contract.soul.source, source, regenerated))

    def _build_programs(self, toolchain: Toolchain, mode: BuildMode) -> tuple[SourceFacts, BuildArtifacts]:
        contract = self.contract
        try:
            sources = preprocess_sources(contract, toolchain, self._cache, BUILD_MODE_FLAGS[mode])
            self.sources = sources
            self._check_pin(sources)  # again, in case a file changed between hashing and preprocessing
        except ToolError as error:
            raise _convert_tool_error(error) from error
        get_facts = cache(partial(self._analyze_sources, toolchain, sources))
        try:
            artifacts = Builder(contract, toolchain, self._cache, sources, get_facts).build_artifacts(mode)
        except ToolError as error:
            self._check_builtins_after_failure(get_facts(), sources, error)
            raise _convert_tool_error(error) from error
        facts = get_facts()
        unexported_names = sorted(set(contract.runtime.builtins) - artifacts.runtime_exports)
        unexported = [BuiltinUsage(name) for name in unexported_names]
        self._require_pass(check_builtins(self._get_required_builtins(facts), facts.builtins, unexported, []))
        return facts, artifacts

    def _analyze_sources(self, toolchain: Toolchain, sources: PreprocessedSources) -> SourceFacts:
        try:
            facts = analyze_sources(self.contract, toolchain, self._cache, sources)
        except ToolError as error:
            raise _convert_tool_error(error) from error
        required = self._get_required_builtins(facts)
        self._require_pass(
            check_builtins(
                required, facts.builtins, facts.missing_builtins, facts.signature_mismatches, facts.static_builtins
            )
        )
        return facts

    def _check_builtins_after_failure(self, facts: SourceFacts, sources: PreprocessedSources, error: ToolError) -> None:
        """Report `error` in terms of builtins if the source analysis missed one, or the header misdeclared it."""
        outline = sources.soul.outline
        undefined = list(find_function_uses(outline, parse_undefined_symbols(error.output)).values())
        mismatches = find_signature_mismatches(outline, facts.builtins, False)
        self._require_pass(check_builtins(self._get_required_builtins(facts), facts.builtins, undefined, mismatches))

    def _get_required_builtins(self, facts: SourceFacts) -> set[str]:
        return {*facts.called_builtins, *self.contract.runtime.builtins}

    def _check_pin(self, sources: PreprocessedSources | None) -> None:
        """Check the runtime against the lock file. With `sources`, also check which files the build reads."""
        contract = self.contract
        directory = get_contract_relative_path(contract, contract.runtime.path)
        lock = load_lock(contract.lock_file)
        files = read_runtime_files(contract.root / directory)
        if not files and lock is None:
            path = contract.root / directory
            raise InputError(f"{path}: no runtime here; check [runtime] path in {contract.file.name}")
        self.inputs = replace(
            self.inputs,
            lock_sha256=compute_sha256(read_bytes(contract.lock_file)) if lock else None,
            runtime_files={name: compute_sha256(data) for name, data in files.items()},
        )
        soul_reads, runtime_reads = _list_dependency_paths(sources)
        zig_version = get_ziglang_version(contract)
        is_scanned = sources and not self._is_previous_release
        unpinned = find_unpinned_runtimes(contract, directory, files) if is_scanned else {}
        strict = self._options.strict
        check = check_pin(contract, directory, lock, files, soul_reads, runtime_reads, zig_version, unpinned, strict)
        self._require_pass(apply_accept_entries(check, contract.accept, datetime.now(UTC).date(), strict))

    def _require_pass(self, check: Check) -> None:
        self.checks[check.id] = check
        if check.outcome != "pass":
            raise PreflightError(check)


def _list_dependency_paths(sources: PreprocessedSources | None) -> tuple[list[str], list[str]]:
    """Return the files that the soul reads, with every local file included as a system header, and the runtime's."""
    if not sources:
        return [], []
    soul_paths = list(sources.soul.dependency_paths)
    for source in (sources.soul, *sources.runtime):
        soul_paths += source.local_system_header_paths
    return soul_paths, [path for source in sources.runtime for path in source.dependency_paths]


def _convert_tool_error(error: ToolError) -> PreflightError:
    return PreflightError(report_build_failure(error.output, parse_undefined_symbols(error.output)))


def _get_tool_output(error: Exception) -> str:
    findings = error.check.findings if isinstance(error, PreflightError) else ()
    return "\n".join(finding.output for finding in findings)


def _build_sandbox_failure(message: str, remedy: str) -> Check:
    finding = Finding(FindingCode.SANDBOX_UNAVAILABLE, message, remedy, outcome="inconclusive")
    return build_check("sandbox", "", [], [finding])
