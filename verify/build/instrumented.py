"""The instrumented program: the soul's and the runtime's objects, linked with the probe and the tap."""

import sys
from collections.abc import Sequence
from pathlib import Path

from verify.base.errors import SandboxError
from verify.build import instrument
from verify.build.artifacts import BuildMode, find_cffi_backend
from verify.build.cache import BuildCache, compute_cache_key, fingerprint_files, hash_gate_code
from verify.build.link import Linker, read_symbols
from verify.build.objects import TranslationUnit
from verify.build.source_facts import PreprocessedSources, SourceFacts
from verify.build.sources import get_include_flags
from verify.build.tap_source import generate_tap_source
from verify.build.toolchain import Toolchain
from verify.contract.model import Contract
from verify.datamodel.source import SymbolTable

_PROBE_FLAGS = ("-std=gnu11", "-fPIC", "-w", "-fasynchronous-unwind-tables")
_EXECUTABLE_TYPE_FLAGS = ("-static", "-static-pie", "-no-pie", "-pie")
_FUNCTION_SYMBOL_TYPES = "TtWw"  # as nm prints them
# Python's symbols are weak, so that a host executable without Python can load the module.
_WEAK_PYTHON_API = b"#define PyAPI_FUNC(T) __attribute__((weak)) T\n#define PyAPI_DATA(T) extern PyAPI_FUNC(T)\n"


def create_probe_units(
    contract: Contract, cache: BuildCache, sources: PreprocessedSources, facts: SourceFacts, mode: BuildMode
) -> list[TranslationUnit]:
    """Return the units of the probe, the tap and, unless `mode` is "sanitized", the cffi module, in that order."""
    tap_source = generate_tap_source(facts.builtins, facts.called_builtins, facts.float_header)
    tap_flags = (*get_include_flags(contract), *contract.build.cflags, *_PROBE_FLAGS, "-O0", "-fno-lto")
    # The tap includes the runtime's header, so the runtime's digest must be part of the tap's cache key.
    tap_source += b"/* %b */\n" % compute_cache_key([source.digest for source in sources.runtime]).encode()
    units = [
        TranslationUnit(instrument.read_probe_source(), _PROBE_FLAGS, is_preprocessed=False),
        TranslationUnit(tap_source, tap_flags, is_preprocessed=False),
    ]
    if mode != "sanitized":
        units.append(_create_module_unit(cache, facts))
    return units


def _create_module_unit(cache: BuildCache, facts: SourceFacts) -> TranslationUnit:
    declarations = instrument.generate_module_declarations(facts.builtins, facts.called_builtins)
    key = compute_cache_key("module", hash_gate_code(), declarations, fingerprint_files([find_cffi_backend()]))
    module_source = cache.get_or_compute(key, bytes, lambda: instrument.generate_module_source(declarations))
    version_comment = b"/* %b */\n" % sys.version.encode()  # so that the object's cache key covers Python's headers
    flags = (*_PROBE_FLAGS, *instrument.get_python_include_flags())
    return TranslationUnit(_WEAK_PYTHON_API + version_comment + module_source, flags, is_preprocessed=False)


def link_instrumented_program(
    linker: Linker, objects: Sequence[Path], wrapped_names: set[str], output: Path, soul_names: set[str]
) -> SymbolTable:
    """Link `objects` to `output`, a module or an executable. Return the address ranges of the soul's functions."""
    is_module = output.suffix == ".so"
    # Without -Bsymbolic, a function of libc or Python would override the soul's function of the same name.
    type_options = ("-shared", "-Wl,-Bsymbolic") if is_module else ("-rdynamic", "-pie")
    wrap_options = [f"-Wl,--wrap={name}" for name in sorted(wrapped_names)]
    linker.link_objects(
        objects, output, *type_options, *wrap_options, "-lpthread", "-lrt", excluded_flags=_EXECUTABLE_TYPE_FLAGS
    )
    functions = [
        (name, address, size)
        for name, symbol_type, address, size in read_symbols(linker.toolchain, [output])
        if symbol_type in _FUNCTION_SYMBOL_TYPES
    ]
    if is_module and any(name == "malloc" for name, *_ in functions):
        raise SandboxError(
            "the gate cannot observe a soul that has its own `malloc` linked in",
            'Link the allocator as a shared library, as with libs = ["jemalloc"].',
        )
    return _build_symbol_table(functions, soul_names)


def _build_symbol_table(functions: list[tuple[str, int, int]], soul_names: set[str]) -> SymbolTable:
    """Tabulate `soul_names` by their offsets from gate_start, which is how the probe reports stack frames."""
    origin = next(address for name, address, _ in functions if name == "gate_start")
    ranges = sorted(
        (address - origin, address - origin + size, name) for name, address, size in functions if name in soul_names
    )
    start_offsets = [start for start, _, _ in ranges]
    end_offsets = [end for _, end, _ in ranges]
    source_names = [name.partition(".")[0] for _, _, name in ranges]  # without a suffix such as .cold
    return SymbolTable(origin, start_offsets, end_offsets, source_names)


def create_instrumentation_error(tool_output: str) -> SandboxError:
    """Return the error for an instrumented program that fails to build although the release executable builds."""
    if "-fPIC" in tool_output:
        return SandboxError(
            "the gate observes a soul as a shared object, and a library in [build] libs is not position-independent",
            "Compile that library with -fPIC, or link its shared version.",
        )
    reason = next((line for line in tool_output.splitlines() if "error" in line), tool_output.strip())
    return SandboxError(
        f"the gate's probe, which needs glibc and so not musl, does not build with this toolchain: {reason}",
        "Name a compiler for glibc 2.30 or later in [build] toolchain, and install linux-libc-dev.",
    )


def rename_tapped_symbols(toolchain: Toolchain, caller_objects: Sequence[Path], tapped_names: set[str]) -> list[Path]:
    """Return copies of `caller_objects` that call the wrappers of `tapped_names`.

    This replaces --wrap for lld, which would also redirect the runtime's internal calls, as if they were the soul's.
    """
    directory = toolchain.create_directory("tapped")
    renames_file = directory / "names"
    renames_file.write_text("".join(f"{name} __wrap_{name}\n__real_{name} {name}\n" for name in tapped_names))
    for file in caller_objects:
        toolchain.run_tool("objcopy", f"--redefine-syms={renames_file}", file, directory / file.name)
    return [directory / file.name for file in caller_objects]
