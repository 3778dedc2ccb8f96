"""Building and preloading the virtual clock library, and building the host executable that loads the cffi module."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from verify.build.cache import BuildCache, compute_cache_key
from verify.build.toolchain import Toolchain

CLOCK_LIBRARY_FILENAME = "gate-clock.so"
HOST_FILENAME = "gate-host"
ALLOCATORS_FILENAME = "allocators"
# Concatenated in this order, and compiled as one translation unit.
_CLOCK_SOURCES = ("clock.h", "readings.c", "timers.c", "peers.c", "skipping.c", "waits.c", "locks.c", "processes.c")
_ELF_MAGIC = b"\x7fELF"
_CLOCK_FLAGS = (
    "-std=gnu11",
    "-O1",
    "-w",
    "-fPIC",
    "-shared",
    f"-Wl,-soname,{CLOCK_LIBRARY_FILENAME},-Bsymbolic,-z,now",
)


def build_clock_library(
    toolchain: Toolchain, cache: BuildCache, directory: Path, *, executable_stack: bool = False
) -> Path:
    """Build the clock library in `directory`, and return its path.

    From glibc 2.41, only an object that is loaded at startup can make the stack executable, and dlopen of one fails.
    Both hosts preload this library, so with `executable_stack` it makes that request for the soul's module.
    """
    flags = (*_CLOCK_FLAGS, "-Wl,-z,execstack") if executable_stack else _CLOCK_FLAGS
    source = b"\n".join((Path(__file__).with_name("clock") / name).read_bytes() for name in _CLOCK_SOURCES)
    return _build_cached(toolchain, cache, directory / CLOCK_LIBRARY_FILENAME, flags, source)


def needs_executable_stack(toolchain: Toolchain, files: Iterable[Path]) -> bool:
    """Return whether a shared object among `files` has the execute flag in its PT_GNU_STACK header."""
    shared_objects = [file for file in files if ".so" in file.suffixes and _is_elf(file)]
    if not shared_objects:
        return False
    headers = toolchain.run_tool("readelf", "--wide", "--program-headers", *shared_objects)
    return bool(re.search(r"GNU_STACK .* RWE ", headers))


def _is_elf(file: Path) -> bool:
    """Return whether `file` is ELF. A file such as libc.so is a linker script."""
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(len(_ELF_MAGIC)) == _ELF_MAGIC
    return False


def build_host_executable(toolchain: Toolchain, cache: BuildCache, directory: Path) -> Path:
    source = (Path(__file__).with_name("probe") / "host.c").read_bytes()
    return _build_cached(toolchain, cache, directory / HOST_FILENAME, ("-std=gnu11", "-w"), source)


def _build_cached(toolchain: Toolchain, cache: BuildCache, file: Path, flags: tuple[str, ...], source: bytes) -> Path:
    def compile_source() -> bytes:
        toolchain.run_compiler(*flags, "-xc", "-", "-xnone", "-o", file, "-ldl", "-lpthread", "-lrt", source=source)
        return toolchain.read_output(file)

    key = compute_cache_key(file.name, toolchain.identity, flags, source)
    content = cache.get_or_compute(key, bytes, compile_source)
    file.unlink(missing_ok=True)
    file.write_bytes(content)
    return file


def format_allocator_preloads(libraries: Iterable[str]) -> bytes:
    """Return an LD_PRELOAD suffix. A library such as jemalloc replaces libc's allocator, so it loads at startup."""
    return "".join(f":{name}" for name in libraries if "malloc" in name).encode()


def build_clock_env(env: Mapping[str, str], directory: Path) -> dict[str, str]:
    """Return a copy of `env` that preloads the clock library and the allocators installed in `directory`."""
    if " " in str(directory):
        # The loader splits LD_PRELOAD at spaces, but not LD_LIBRARY_PATH.
        additions = {"LD_PRELOAD": CLOCK_LIBRARY_FILENAME, "LD_LIBRARY_PATH": str(directory)}
    else:
        additions = {"LD_PRELOAD": str(directory / CLOCK_LIBRARY_FILENAME)}
    additions["LD_PRELOAD"] += (directory / ALLOCATORS_FILENAME).read_text()
    clock_env = dict(env)
    for name, value in additions.items():
        clock_env[name] = f"{env[name]}:{value}" if env.get(name) else value
    return clock_env
