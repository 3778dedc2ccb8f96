"""Build the sandbox's two C programs: the launcher, and the library that redirects paths."""

import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
lazy import fcntl

from verify.base.errors import SandboxError
from verify.base.run_resources import RunResources

# Takes C source and compiler arguments, and returns the linked binary. Raises the error of `create_compile_error`.
CompileFunction = Callable[[bytes, tuple[str, ...]], bytes]
_STDIN_SOURCE_FLAGS = ("-std=gnu11", "-w", "-x", "c", "-")


def create_compile_error(output: str) -> SandboxError:
    return SandboxError(
        f"the sandbox's own code does not compile: {output.strip()}",
        "Install a compiler and the system's headers: apt-get install build-essential linux-libc-dev",
    )


def create_system_compiler(run_resources: RunResources) -> CompileFunction:
    """Return a function that runs the system's `cc`, independent of the contract, PATH and the build cache."""

    @cache
    def compile_c(source: bytes, arguments: tuple[str, ...]) -> bytes:
        compiler = shutil.which("cc", path=os.defpath)
        if not compiler:
            raise create_compile_error("there is no /usr/bin/cc")
        build_directory = run_resources.create_directory("cc")
        result = subprocess.run(
            [compiler, *arguments, "-o", build_directory / "output"],
            input=source,
            capture_output=True,
            cwd=build_directory,
            env={"PATH": "/usr/bin:/bin", "TMPDIR": str(build_directory)},
            process_group=run_resources.process_group_id,
        )
        if result.returncode:
            raise create_compile_error(result.stderr.decode(errors="replace"))
        return (build_directory / "output").read_bytes()

    return compile_c


def build_launcher(run_resources: RunResources, compile_c: CompileFunction) -> Path:
    return _build_program(run_resources, compile_c, "launcher.c", "launcher", _STDIN_SOURCE_FLAGS)


def build_redirect_library(run_resources: RunResources, compile_c: CompileFunction) -> Path:
    return _build_program(
        run_resources, compile_c, "redirect.c", "gate-redirect.so", ("-shared", "-fPIC", *_STDIN_SOURCE_FLAGS, "-ldl")
    )


def _build_program(
    run_resources: RunResources,
    compile_c: CompileFunction,
    source_name: str,
    output_name: str,
    arguments: tuple[str, ...],
) -> Path:
    output_path = run_resources.create_directory("sandbox") / output_name
    write_executable(output_path, compile_c(Path(__file__).with_name(source_name).read_bytes(), arguments))
    return output_path


def build_redirect_env(
    env: Mapping[str, str],
    library_path: Path,
    directory_redirects: Mapping[str, str],
    trust_store_redirects: Mapping[str, str],
) -> dict[str, str]:
    """Return `env` with `library_path` as the last preloaded library, and with its rules in GATE_REDIRECTS."""
    loader_variables = {"LD_PRELOAD": str(library_path)}
    if " " in str(library_path):  # the loader splits LD_PRELOAD at spaces
        loader_variables = {"LD_PRELOAD": library_path.name, "LD_LIBRARY_PATH": str(library_path.parent)}
    redirect_env = dict(env)
    for name, value in loader_variables.items():
        redirect_env[name] = f"{env[name]}:{value}" if env.get(name) else value
    rules = [f"{source}\n{target}\n" for source, target in directory_redirects.items()]
    rules += [f"!{source}\n{target}\n" for source, target in trust_store_redirects.items()]
    redirect_env["GATE_REDIRECTS"] = "".join(rules)
    return redirect_env


def write_executable(path: Path, data: bytes) -> None:
    """Write `data` to `path`, and return once it can be executed.

    A child that another thread forks meanwhile keeps the file open for writing until it execs, and that makes an exec
    of the file fail with ETXTBSY. Such a child shares the first lock, so the second waits for it.
    """
    with path.open("wb") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        writer.write(data)
    path.chmod(0o755)
    with path.open("rb") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
