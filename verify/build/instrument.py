"""The C sources of the probe and the cffi module, which turn the soul's objects into an instrumented program."""

import io
import re
import sysconfig
from pathlib import Path

lazy import cffi

from verify.base.errors import BuildSetupError
from verify.build.tap_source import format_prototype
from verify.csource.outline import Signature
from verify.runtime.builtins import (
    ALTERNATE_CREATE_BUILTIN_PATTERN,
    CREATE_NODE_BUILTIN,
    FORGET_BUILTIN,
    GET_NODE_BUILTIN,
    LOAD_BUILTIN,
    SAVE_BUILTIN,
    find_edge_builtin,
    find_index_builtins,
    find_init_builtins,
    find_text_search_builtins,
)

CFFI_MODULE_NAME = "observed_soul"
_PROBE_DIRECTORY = Path(__file__).parent / "probe"


def read_probe_source() -> bytes:
    return b"\n".join((_PROBE_DIRECTORY / name).read_bytes() for name in ("probe.h", "channel.c", "exec.c"))


def find_wrapped_symbols(source: bytes) -> set[str]:
    return {name.decode() for name in re.findall(rb"\b__wrap_(\w+)\(", source)}


def generate_module_declarations(
    builtins: dict[str, Signature], called_builtins: tuple[str, ...]
) -> list[tuple[str, str]]:
    """Return the name and prototype of each builtin that Python calls. cffi's parser cannot read real headers."""
    selected_names = (
        CREATE_NODE_BUILTIN,
        FORGET_BUILTIN,
        LOAD_BUILTIN,
        SAVE_BUILTIN,
        GET_NODE_BUILTIN,
        find_edge_builtin(builtins),
        *find_init_builtins(builtins, called_builtins),
        *find_text_search_builtins(builtins),
        *find_index_builtins(builtins, called_builtins),
        *filter(ALTERNATE_CREATE_BUILTIN_PATTERN.fullmatch, builtins),
    )
    return [(name, format_prototype(name, builtins[name])) for name in selected_names if name in builtins]


def generate_module_source(declarations: list[tuple[str, str]]) -> bytes:
    prototypes = "\n".join(f"{prototype};" for _, prototype in declarations)
    prototypes += """
        int __wrap_main(int argc, char **argv);
        void gate_start_script(void);
        void gate_freeze_time(long long wall_time);
        long long gate_float(double f);
    """
    ffi = cffi.FFI()
    ffi.cdef(prototypes)
    ffi.set_source(CFFI_MODULE_NAME, prototypes, compiler_verbose=False)
    module_source = io.StringIO()
    ffi.emit_c_code(module_source)  # type: ignore[arg-type]
    return module_source.getvalue().encode()


def get_python_include_flags() -> tuple[str, ...]:
    directories = list(dict.fromkeys(sysconfig.get_path(name) for name in ("include", "platinclude")))
    if not any(Path(directory, "Python.h").exists() for directory in directories):
        raise BuildSetupError(
            f"{directories[0]}/Python.h is missing, and the cffi module needs it",
            "on Debian or Ubuntu: apt-get install python3.15-dev",
        )
    return tuple(f"-I{directory}" for directory in directories)
