"""The `ziglang` package as a toolchain that can be pinned: its clang, its lld, and its own glibc headers and stubs.

`zig cc` builds for the host's CPU, defines NDEBUG, rejects __TIME__ and preprocessed input, cannot trace a link, and
leaves its paths in the debug file. So it supplies only the headers and start files. `zig clang` compiles and links.
"""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

TARGET_GLIBC_VERSION = "2.34"  # the first in which libpthread, libdl and librt are part of libc
_TARGET_TRIPLE = f"{os.uname().machine}-linux-gnu"
_START_FILENAME = "Scrt1.o"
_STATIC_LIBRARY_FILENAMES = ("libc_nonshared.a", "libcompiler_rt.a")
_SUPPORT_FILE_PATTERN = re.compile(r"S?crt1\.o|lib\w+\.so\.\d+|lib\w+\.a")
_LIBRARIES_MERGED_INTO_LIBC = ("pthread", "dl", "rt", "util")
# These are explicit, because clang's defaults depend on the host's distribution.
_LINK_OPTIONS = "-Wl,--hash-style=gnu,--build-id=none,--enable-new-dtags,-z,relro,-z,now,--allow-shlib-undefined"

# Runs a command with the given standard input, and returns its standard error.
type CommandRunner = Callable[[Sequence[str | Path], bytes], str]


def get_compiler_command(zig_executable: Path, run_command: CommandRunner) -> tuple[str, ...]:
    """Return the `zig clang` command. The host's headers are searched last, for libraries such as OpenSSL."""
    dry_run_command = [*_get_zig_cc_command(zig_executable), "-###", "-c", "-xc", os.devnull, "-o", os.devnull]
    zig_include_directories = []
    for line in run_command(dry_run_command, b"").splitlines():
        if '"-cc1"' in line:
            zig_include_directories += _get_option_values(line, "-isystem")
    host_include_directories = ("/usr/local/include", f"/usr/include/{_TARGET_TRIPLE}", "/usr/include")
    return (
        str(zig_executable),
        "clang",
        f"--target={_TARGET_TRIPLE}",
        "-Qunused-arguments",
        "-nostdinc",
        f"-D__GLIBC_MINOR__={TARGET_GLIBC_VERSION.partition('.')[2]}",
        f"-ffile-prefix-map={zig_executable.parent}=/zig",
        *(f"-isystem{directory}" for directory in zig_include_directories),
        *(f"-idirafter{directory}" for directory in host_include_directories),
    )


def build_support_files(zig_executable: Path, run_command: CommandRunner, cache_directory: Path) -> dict[str, bytes]:
    """Return the start file and libc's stubs by name. zig builds them into `cache_directory` on its first link."""
    link_command = [*_get_zig_cc_command(zig_executable), "-O2", "-s", "-fPIC", "-pie", "-xc", "-"]
    run_command([*link_command, "-o", cache_directory / "trial"], b"int main(void){}")
    files = {
        file.name: file.read_bytes()
        for file in sorted(cache_directory.glob("o/*/*"))
        if _SUPPORT_FILE_PATTERN.fullmatch(file.name)
    }
    return {re.sub(r"\.so\.\d+$", ".so", name.replace("Scrt1", "crt1")): data for name, data in files.items()}


def install_support_files(zig_executable: Path, support_files: dict[str, bytes], directory: Path) -> None:
    empty_linker_scripts = {f"lib{name}.so": b"/* in libc */\n" for name in _LIBRARIES_MERGED_INTO_LIBC}
    for name, data in (empty_linker_scripts | support_files).items():
        (directory / name.replace("crt1.o", _START_FILENAME)).write_bytes(data)
    linker_wrapper = directory / "ld.lld"
    linker_wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(str(zig_executable))} ld.lld "$@"\n')
    linker_wrapper.chmod(0o755)


def build_link_arguments(support_directory: Path, arguments: Sequence[str | Path]) -> list[str | Path]:
    link_arguments: list[str | Path] = [
        "-fuse-ld=lld",
        f"--ld-path={support_directory / 'ld.lld'}",
        "-nostdlib",
        f"-L{support_directory}",
        _LINK_OPTIONS,
    ]
    if "-shared" not in arguments:
        link_arguments += ["-pie", support_directory / _START_FILENAME]
    link_arguments += arguments
    link_arguments += ["-xnone", "-Wl,--as-needed", "-lm", "-lc", "-lld"]
    link_arguments += [support_directory / name for name in _STATIC_LIBRARY_FILENAMES]
    return link_arguments


def _get_zig_cc_command(zig_executable: Path) -> tuple[str, ...]:
    return (str(zig_executable), "cc", "-target", f"{_TARGET_TRIPLE}.{TARGET_GLIBC_VERSION}")


def _get_option_values(command_line: str, option: str) -> list[str]:
    return [value for name, value in pairwise(shlex.split(command_line)) if name == option]
