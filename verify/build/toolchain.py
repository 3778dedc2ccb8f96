"""The compiler and binutils. Every tool runs in the contract's directory, with a fixed environment.

Invariant: `Toolchain.identity` changes when the compiler, a tool or a file named by the flags is replaced, and does not
depend on the checkout's location. Cache keys rely on both.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from verify.base.errors import BuildSetupError, InputError
from verify.base.run_resources import RunResources
from verify.build.cache import BuildCache, compute_cache_key, fingerprint_files, hash_gate_code
from verify.contract.model import Contract
from verify.contract.ziglang import find_ziglang_installation
lazy from verify.build import zig
lazy from verify.sandbox.tools import ToolSandbox

TOOL_TIMEOUT_SECONDS = 3600
ZIG_TOOLCHAIN_NAME = "zig"
_NO_LINK_FLAGS = {"-c", "-E", "-fsyntax-only"}
_USE_LINKER_PREFIX = "-fuse-ld="


class ToolError(Exception):
    """A compiler or linker rejected its input."""

    def __init__(self, output: str) -> None:
        super().__init__(output)
        self.output = output


class BuildEnvironment(Struct, frozen=True):
    """The settings that tools run with, regardless of the user's own. Only the independent rebuild varies them."""

    time_zone: str = "UTC"
    locale: str = "C"
    umask: int = 0o022


DEFAULT_BUILD_ENVIRONMENT = BuildEnvironment()


class Toolchain:
    """`name` overrides the contract's toolchain. With a `tool_sandbox`, tools can write only in `create_directory`."""

    def __init__(
        self,
        contract: Contract,
        run_resources: RunResources,
        name: str | None = None,
        *,
        cache: BuildCache | None = None,
        tool_sandbox: ToolSandbox | None = None,
        build_environment: BuildEnvironment = DEFAULT_BUILD_ENVIRONMENT,
    ) -> None:
        self.root = contract.root
        self.run_resources = run_resources
        self._cache = cache or BuildCache(None)
        self._tool_sandbox = tool_sandbox
        self._build_environment = build_environment
        self._cflags = contract.build.cflags
        self._directory = run_resources.create_directory("tools")
        self._zig_executable: Path | None = None
        self._zig_support_directory: Path | None = None
        self._zig_lock = threading.Lock()
        name = name or contract.build.toolchain
        self.is_zig = name == ZIG_TOOLCHAIN_NAME
        try:
            self.command, version_prefix = self._find_compiler(contract, name)
            dry_run_output = self._dry_run_compiler()
        except ToolError as error:
            reason = next((line for line in error.output.splitlines() if "error" in line), error.output)
            raise BuildSetupError(
                f"`{name}` does not work with [build] cflags: {reason}", file=contract.file
            ) from error
        version_line = next((line.strip() for line in dry_run_output.splitlines() if " version " in line), name)
        self.version = version_prefix + version_line
        self.is_clang = "clang" in self.version
        self.identity = self._compute_identity(dry_run_output, contract.build.libs)

    def run_compiler(self, *arguments: str | Path, source: bytes | None = None) -> bytes:
        """Run the compiler with `source` on its standard input, and return its standard output."""
        if self._zig_executable and not _NO_LINK_FLAGS.intersection(arguments):
            support_directory = self._get_zig_support_directory(self._zig_executable)
            arguments = tuple(zig.build_link_arguments(support_directory, arguments))
        return self._run_command([*self.command, *arguments], source).stdout

    def get_linker_version(self) -> str:
        return self.run_compiler(*self._cflags, "-Wl,--version").decode(errors="replace").partition("\n")[0]

    def run_tool(self, name: str, *arguments: str | Path) -> str:
        """Run the binutils program `name`, and return its standard output."""
        if not shutil.which(name):
            raise BuildSetupError(f"`{name}` is not installed", "on Debian or Ubuntu: apt-get install binutils")
        return self._run_command([name, *arguments]).stdout.decode(errors="replace")

    def create_directory(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self._directory))

    def read_output(self, output: Path) -> bytes:
        """Read a file that a tool wrote. Reject a symlink to another directory, which the sandbox may hide from it."""
        if not output.resolve().is_relative_to(self._directory) or not output.is_file():
            raise ToolError(f"{self.command[0]} did not write {output.name} as a regular file")
        return output.read_bytes()

    def _find_compiler(self, contract: Contract, name: str) -> tuple[tuple[str, ...], str]:
        """Return the command that runs the compiler, and a prefix for its version string."""
        if self.is_zig:
            self._zig_executable, version = find_ziglang_installation(contract.file)
            return zig.get_compiler_command(self._zig_executable, self._capture_stderr), f"ziglang {version}, "
        compiler = shutil.which(self.root / name if "/" in name else name)
        if not compiler:
            raise BuildSetupError(
                f"the compiler `{name}` is not installed",
                "install it (on Debian or Ubuntu: apt-get install build-essential), "
                "or name another in [build] toolchain",
                contract.file,
            )
        return (str(Path(compiler).parent.resolve() / Path(compiler).name),), ""

    def _dry_run_compiler(self) -> str:
        """Return the output of -###, which names the compiler behind any wrapper and resolves -march=native."""
        arguments = ("-###", *self._cflags, "-pipe", "-c", "-x", "c", os.devnull, "-o", os.devnull)
        output = self._capture_stderr([*self.command, *arguments], b"")
        if re.search(r"(?m)^[\w.-]+: error: ", output):  # clang's dry run exits with 0 after an error
            raise ToolError(output)
        return output

    def _compute_identity(self, dry_run_output: str, libs: Sequence[str]) -> str:
        stage_programs = [shlex.split(line)[0] for line in dry_run_output.splitlines() if re.match(r' +["/\w]', line)]
        selected_linkers = [
            f"ld.{flag.removeprefix(_USE_LINKER_PREFIX)}"
            for flag in (*self._cflags, *libs)
            if flag.startswith(_USE_LINKER_PREFIX)
        ]
        tool_names = (self.command[0], *stage_programs, *selected_linkers, "ld", "nm", "objcopy")
        tool_paths = filter(None, map(shutil.which, tool_names))
        flag_files = filter(os.path.isfile, extract_flag_paths(self.root, self._cflags))
        normalized_output = dry_run_output.replace(str(self.root.resolve()), ".").replace(str(self._directory), "")
        return compute_cache_key(normalized_output, fingerprint_files([*tool_paths, *flag_files]))

    def _get_zig_support_directory(self, zig_executable: Path) -> Path:
        """Return the directory of zig's start file and libc stubs, installing them on the first call."""
        with self._zig_lock:
            if self._zig_support_directory is None:
                key = compute_cache_key("zig support", hash_gate_code(), fingerprint_files([str(zig_executable)]))
                zig_cache_directory = self._directory / ZIG_TOOLCHAIN_NAME
                files = self._cache.get_or_compute(
                    key,
                    dict[str, bytes],
                    lambda: zig.build_support_files(zig_executable, self._capture_stderr, zig_cache_directory),
                )
                directory = self.create_directory("libc")
                zig.install_support_files(zig_executable, files, directory)
                self._zig_support_directory = directory
            return self._zig_support_directory

    def _capture_stderr(self, command: Sequence[str | Path], source: bytes) -> str:
        return self._run_command(command, source).stderr.decode(errors="replace")

    def _run_command(
        self, command: Sequence[str | Path], source: bytes | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        zig_cache_directory = str(self._directory / ZIG_TOOLCHAIN_NAME)
        environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "LC_ALL": self._build_environment.locale,
            "TZ": self._build_environment.time_zone,
            "SOURCE_DATE_EPOCH": "0",
            "TMPDIR": str(self._directory),
            "CCACHE_DISABLE": "1",
            "ZIG_GLOBAL_CACHE_DIR": zig_cache_directory,
            "ZIG_LOCAL_CACHE_DIR": zig_cache_directory,
        }
        try:
            sandbox_prefix = self._tool_sandbox.build_command_prefix(self._directory) if self._tool_sandbox else ()
            process = subprocess.run(
                [*sandbox_prefix, *command],
                input=source or b"",
                capture_output=True,
                cwd=self.root,
                env=environment,
                umask=self._build_environment.umask,
                timeout=TOOL_TIMEOUT_SECONDS,
                process_group=self.run_resources.process_group_id,
            )
        except subprocess.TimeoutExpired as error:
            raise ToolError(f"{command[0]} did not finish in {TOOL_TIMEOUT_SECONDS} s") from error
        except OSError as error:
            raise InputError(f"{command[0]}: cannot run it: {error.strerror}") from error
        if process.returncode:
            stderr_text = process.stderr.decode(errors="backslashreplace")
            raise ToolError(stderr_text or f"{command[0]} failed: {process.returncode}")
        return process


def extract_flag_paths(root: Path, flags: Iterable[str]) -> list[str]:
    """Return every path that `flags` could name, such as a plugin, a linker script or a library directory."""
    candidates = set()
    for flag in flags:
        for token in (flag, *re.split("[,=@]", flag)):
            candidates.add(re.sub(r"^-[LTB]", "", token))
    return sorted(str(root / candidate) for candidate in candidates if candidate and not candidate.startswith("-"))
