"""What all boots of a build share: its programs, the sandbox, and the contract's environment and fixtures."""

import re
import shutil
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from verify.base.files import read_bytes
from verify.build.artifacts import EXECUTABLE_FILENAME, BuildArtifacts, find_cffi_backend
from verify.build.source_facts import SourceFacts
from verify.build.sources import PreprocessedSource
from verify.contract.model import Contract
from verify.contract.values import LOOPBACK_HOST, substitute_placeholders
from verify.datamodel.case import SoulUnderTest
from verify.datamodel.result import SandboxRecord
from verify.datamodel.trial import Start, Trial
from verify.runner.cancellation import Cancellation
from verify.runner.interpreter import get_interpreter, list_interpreter_files
from verify.runtime.builtins import find_edge_builtin
from verify.runtime.diagnostics import DIAGNOSTICS_ENV_VAR, TRACED_NODE_ENV_VAR
from verify.sandbox.interface import DEVPTS_PATH, SYSTEM_PATHS, Workspace
lazy from verify.sandbox.process import Sandbox

_WORKER_FILENAME = "cffi_worker.py"
_PSEUDOTERMINAL_MARKERS = (b"openpt", b"forkpty", b"/dev/ptmx")  # an executable that contains one needs /dev/pts
_STRING_LITERAL = re.compile(rb"[ -~]{4,200}(?=\0)")
_SANITIZER_ENV = {
    "ASAN_OPTIONS": "detect_leaks=0:symbolize=0:allocator_may_return_null=1",
    "UBSAN_OPTIONS": "print_stacktrace=1:symbolize=0",
}


def read_fixtures(contract: Contract) -> dict[str, bytes]:
    """Return the content of each file in `[boot.files]`, by its declared path in the sandbox."""
    return {declared_path: read_bytes(contract.root / file) for declared_path, file in contract.boot.files.items()}


class SoulBuild:
    def __init__(
        self,
        contract: Contract,
        sandbox: Sandbox,
        artifacts: BuildArtifacts,
        source_facts: SourceFacts,
        source: PreprocessedSource,
        *,
        traced_node_id: str | None = None,
        keep_directories: bool = False,
    ) -> None:
        self.contract = contract
        self.sandbox = sandbox
        self.artifacts = artifacts
        self.source_facts = source_facts
        self.source = source
        self.traced_node_id = traced_node_id
        self.keeps_directories = keep_directories
        self.variants: dict[str, SoulBuild] = {}  # other builds, by `Start.program`
        self.cancellation = Cancellation()
        self.port = contract.port
        # Unexpected responses on the ready path that waiting did not change: the initial state, profile and body.
        self.final_readiness_responses: set[tuple[str, str | None, bytes]] = set()
        self.directory = sandbox.run_resources.create_directory("programs")
        self.executable_path = self.directory / EXECUTABLE_FILENAME
        self.fixtures = read_fixtures(contract)
        artifacts.install_files(self.directory)
        self.readable_paths = (self.directory, *_exclude_system_paths(artifacts.shared_libraries))
        if any(marker in artifacts.files[EXECUTABLE_FILENAME] for marker in _PSEUDOTERMINAL_MARKERS):
            self.readable_paths += (DEVPTS_PATH,)

        shutil.copy(Path(__file__).with_name(_WORKER_FILENAME), self.directory)
        interpreter = get_interpreter()
        cffi_backend = Path(find_cffi_backend()).resolve()
        (self.directory / cffi_backend.name).symlink_to(cffi_backend)
        self.worker_command = (
            str(interpreter),
            "-I",
            "-S",
            str(self.directory / _WORKER_FILENAME),
            str(self.directory),
        )
        interpreter_files = _exclude_system_paths(list_interpreter_files(interpreter, cffi_backend))
        self.worker_readable_paths = (*self.readable_paths, *interpreter_files)

    @cached_property
    def model_name_candidates(self) -> list[str]:
        """The strings in which the mock embedder searches for the name of the soul's model."""
        candidates = list(self.contract.boot.env.values())
        for profile in self.contract.boot.profile:
            candidates.extend(profile.env.values())
        if self.contract.services.embedder:
            candidates.extend(map(bytes.decode, _STRING_LITERAL.findall(self.artifacts.files[EXECUTABLE_FILENAME])))
        return candidates

    @property
    def subject(self) -> SoulUnderTest:
        sanitized_build = self.variants.get("sanitized")
        return SoulUnderTest(
            contract=self.contract,
            build=self.artifacts.record,
            sandbox=SandboxRecord(self.sandbox.backend.name, self.sandbox.backend.isolation_gaps),
            audit=self.source_facts.audit,
            executable=self.artifacts.files[EXECUTABLE_FILENAME],
            fixtures=self.fixtures,
            function_names=frozenset(self.artifacts.functions.names),
            imported_symbols=self.artifacts.soul_imports,
            can_create_edges=bool(find_edge_builtin(self.source_facts.builtins)),
            sanitized_symbols=sanitized_build.artifacts.functions if sanitized_build else None,
            has_split_failed=self.artifacts.has_split_failed,
        )

    def build_environment(self, trial: Trial, start: Start, workspace: Workspace, store_path: str) -> dict[str, str]:
        placeholder_values = self._build_env_placeholders(workspace, store_path)
        env = {"HOME": workspace.home_path}
        env |= substitute_placeholders(trial.get_declared_env(self.contract), placeholder_values)
        if workspace.tmp_path != "/tmp":
            env.setdefault("TMPDIR", workspace.tmp_path)
        if search_path := self.artifacts.library_search_path:
            env["LD_LIBRARY_PATH"] = ":".join(filter(None, (env.get("LD_LIBRARY_PATH"), *search_path)))
        if start.eg_diag:
            env[DIAGNOSTICS_ENV_VAR] = env.get(DIAGNOSTICS_ENV_VAR) or "1"
            if self.traced_node_id:
                env[TRACED_NODE_ENV_VAR] = self.traced_node_id
        else:
            env = {name: value for name, value in env.items() if not name.startswith(DIAGNOSTICS_ENV_VAR)}
        if start.program == "sanitized":
            env |= _SANITIZER_ENV
        return env

    def _build_env_placeholders(self, workspace: Workspace, store_path: str) -> dict[str, str]:
        values = {"store": store_path, "port": str(self.port), "home": workspace.home_path}
        services = self.contract.services
        for name, service in (("embedder", services.embedder), ("engram", services.engram)):
            if service:
                values[name] = f"http://{LOOPBACK_HOST}:{service.port}"
        return values


def _exclude_system_paths(paths: Iterable[Path]) -> list[Path]:
    """Return the existing `paths` that are not under a system directory, which every sandbox can already read."""
    return [path for path in paths if path.exists() and not any(map(path.is_relative_to, SYSTEM_PATHS))]
