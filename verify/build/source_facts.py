"""Source analysis before compilation: the runtime's files, the builtins that the soul needs, and the audit."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from verify.base.errors import InputError
from verify.build.cache import BuildCache, compute_cache_key, hash_gate_code
from verify.build.link import get_library_flags, parse_undefined_symbols, read_symbols, run_linker
from verify.build.sources import PreprocessedSource, get_compile_flags, get_contract_relative_path
from verify.build.toolchain import Toolchain, ToolError
from verify.contract.model import Contract
from verify.csource.interface import (
    find_exported_functions,
    find_external_calls,
    find_function_uses,
    find_signature_mismatches,
)
from verify.csource.outline import Signature, extract_identifiers
from verify.datamodel.source import Audit, BuiltinUsage, SignatureMismatch
lazy from verify.csource.find_sites import audit_delete_sites

RUNTIME_SOURCE_FILENAME = "el_runtime.c"
_MISSING_HEADER_PATTERN = re.compile(r"(?:No such file or directory|file not found)\n.*#\s*include\s*<(.+?)>")
_LENIENT_FLAGS = ("-O0", "-w", "-Wno-implicit-function-declaration", "-Wno-int-conversion")


class PreprocessedSources(Struct, frozen=True):
    flags: tuple[str, ...]
    soul: PreprocessedSource
    runtime: tuple[PreprocessedSource, ...]

    @property
    def digest(self) -> str:
        return compute_cache_key([source.digest for source in (self.soul, *self.runtime)])


class SourceFacts(Struct, frozen=True):
    builtins: dict[str, Signature]  # every function that the runtime exports
    called_builtins: tuple[str, ...]  # those that the soul calls
    missing_builtins: tuple[BuiltinUsage, ...]
    static_builtins: tuple[str, ...]  # the missing builtins that the runtime defines as static
    signature_mismatches: tuple[SignatureMismatch, ...]
    audit: Audit
    float_header: str | None  # the pinned header to include for el_from_float


def preprocess_sources(
    contract: Contract, toolchain: Toolchain, cache: BuildCache, extra_flags: tuple[str, ...] = ()
) -> PreprocessedSources:
    """Preprocess the soul, the runtime's main file, and the other runtime files that those need."""
    flags = get_compile_flags(contract, toolchain, extra_flags)
    preprocess_file = partial(_preprocess_file, contract, toolchain, flags)
    runtime_files = sorted((contract.root / contract.runtime.path).rglob("*.c"))
    main_files = [file for file in runtime_files if file.name == RUNTIME_SOURCE_FILENAME][:1]
    with toolchain.run_resources.open_thread_pool() as pool:
        soul, *runtime = pool.map(preprocess_file, [contract.soul.source, *main_files])
    optional_sources = []
    for file in runtime_files:
        if not any(get_contract_relative_path(contract, file) in source.dependency_paths for source in runtime):
            with suppress(ToolError, InputError):  # the file may be for another platform
                optional_sources.append(preprocess_file(file))
    if optional_sources:
        runtime += _select_needed_sources(contract, cache, [soul, *runtime], optional_sources)
    return PreprocessedSources(flags, soul, tuple(runtime))


def _preprocess_file(
    contract: Contract, toolchain: Toolchain, flags: tuple[str, ...], path: str | Path
) -> PreprocessedSource:
    try:
        return PreprocessedSource(contract, toolchain, flags, path)
    except ToolError as error:
        if match := _MISSING_HEADER_PATTERN.search(error.output):
            raise InputError(
                f"{get_contract_relative_path(contract, path)} includes <{match[1]}>, which is not installed; "
                "install that library's development package"
            ) from error
        raise


def _select_needed_sources(
    contract: Contract,
    cache: BuildCache,
    required_sources: list[PreprocessedSource],
    optional_sources: list[PreprocessedSource],
) -> list[PreprocessedSource]:
    digests = [source.digest for source in (*required_sources, *optional_sources)]
    key = compute_cache_key("members", hash_gate_code(), digests, contract.runtime.builtins)
    linked_names = cache.get_or_compute(
        key, list[str], lambda: _resolve_linked_names(contract, required_sources, optional_sources)
    )
    return [source for source in optional_sources if source.name in linked_names]


def _resolve_linked_names(
    contract: Contract, required_sources: list[PreprocessedSource], optional_sources: list[PreprocessedSource]
) -> list[str]:
    """Return the names of the files to link. As in a static library, a file is added only for an undefined symbol."""
    linked_sources = list(required_sources)
    for _ in optional_sources:
        undefined_symbols = {name.encode() for name in contract.runtime.builtins}
        for source in linked_sources:
            undefined_symbols |= extract_identifiers(source.outline.text)
        for source in linked_sources:
            undefined_symbols -= _find_defined_symbols(source)
        providers = [source for source in optional_sources if _find_defined_symbols(source) & undefined_symbols]
        if not providers:
            break
        linked_sources.append(providers[0])
    return [source.name for source in linked_sources]


def _find_defined_symbols(source: PreprocessedSource) -> set[bytes]:
    outline = source.outline
    definitions = [item for item in outline.items if item.kind in ("function", "object")]
    return {item.name.encode() for item in definitions if not outline.is_static(item)}


def analyze_sources(
    contract: Contract, toolchain: Toolchain, cache: BuildCache, sources: PreprocessedSources
) -> SourceFacts:
    key = compute_cache_key("facts", hash_gate_code(), sources.digest, contract.runtime, contract.build)
    if cached_facts := cache.get_entry(key, SourceFacts):
        return cached_facts

    soul_outline = sources.soul.outline
    builtins_key = compute_cache_key("builtins", hash_gate_code(), [source.digest for source in sources.runtime])
    builtins = cache.get_or_compute(
        builtins_key,
        dict[str, Signature],
        lambda: find_exported_functions(source.outline for source in sources.runtime),
    )
    called_names = find_external_calls(soul_outline)
    missing_builtins = _find_missing_builtins(contract, toolchain, sources, called_names - builtins.keys(), builtins)
    facts = SourceFacts(
        builtins=builtins,
        called_builtins=tuple(sorted(called_names & builtins.keys())),
        missing_builtins=missing_builtins,
        static_builtins=tuple(usage.name for usage in missing_builtins if _is_runtime_function(sources, usage.name)),
        signature_mismatches=tuple(find_signature_mismatches(soul_outline, builtins, trust_prototypes=True)),
        audit=audit_delete_sites(soul_outline),
        float_header=_find_float_header(contract, sources.soul),
    )
    if not missing_builtins:  # a missing builtin also depends on the installed libraries, which the key omits
        cache.put_entry(key, facts)
    return facts


def _is_runtime_function(sources: PreprocessedSources, name: str) -> bool:
    return any(name in source.outline.functions for source in sources.runtime)


def _find_missing_builtins(
    contract: Contract,
    toolchain: Toolchain,
    sources: PreprocessedSources,
    unknown_names: set[str],
    builtins: dict[str, Signature],
) -> tuple[BuiltinUsage, ...]:
    """Return the builtins that the contract lists or the soul calls, and that nothing defines.

    `unknown_names` are the soul's external calls that the runtime does not export.
    """
    soul_outline = sources.soul.outline
    required_names = set(contract.runtime.builtins) - builtins.keys()
    if not required_names and not find_function_uses(soul_outline, unknown_names):
        return ()
    unparsed_names = _find_unparsed_definitions(sources)
    usages = find_function_uses(soul_outline, (unknown_names | required_names) - unparsed_names)
    # A name that a runtime header declares must come from the runtime, even if a library also defines it.
    runtime_prefix = _get_runtime_prefix(contract)
    declared_names = {
        item.name
        for item in soul_outline.items
        if item.name in usages and soul_outline.get_location(item.start_offset).file.startswith(runtime_prefix)
    }
    undefined_names = _confirm_undefined_names(toolchain, sources, usages) | required_names
    library_names = _find_library_functions(contract, toolchain, undefined_names - declared_names - required_names)
    missing_names = undefined_names - library_names - unparsed_names
    return tuple(usages.get(name, BuiltinUsage(name)) for name in sorted(missing_names))


def _find_unparsed_definitions(sources: PreprocessedSources) -> set[str]:
    """Return the identifiers in the runtime's variables and unparsed declarations. The linker checks those."""
    identifiers: set[bytes] = set()
    for source in sources.runtime:
        outline = source.outline
        for item in outline.items:
            if not item.is_system and item.kind in ("other", "object") and not outline.is_static(item):
                identifiers |= extract_identifiers(outline.get_declaration_head(item))
    return {identifier.decode(errors="replace") for identifier in identifiers}


def _confirm_undefined_names(
    toolchain: Toolchain, sources: PreprocessedSources, usages: dict[str, BuiltinUsage]
) -> set[str]:
    """Return the names in `usages` that are undefined when their callers are compiled.

    What the outline takes for a call may not be one, or its target may be defined in a form that was not parsed.
    """
    if not usages:
        return set()
    callers: set[str] = set()
    for usage in usages.values():
        callers.update(usage.callers)
    text = sources.soul.outline.strip_bodies_except(callers)
    object_file = toolchain.create_directory("trial") / "trial.o"
    arguments = (*sources.flags, *_LENIENT_FLAGS, "-c", "-x", "cpp-output", "-")
    try:
        toolchain.run_compiler(*arguments, "-o", object_file, source=text)
    except ToolError:
        return set(usages)
    symbols = read_symbols(toolchain, [object_file])
    return usages.keys() & {name for name, symbol_type, *_ in symbols if symbol_type == "U"}


def _find_library_functions(contract: Contract, toolchain: Toolchain, names: set[str]) -> set[str]:
    """Return the `names` that libc or [build] libs define. A hand-patched soul may call one without its header."""
    if not names:
        return set()
    declarations = "".join(f'char use_{name}(void) __asm__("{name}");\n' for name in names)
    calls = "".join(f" + use_{name}()" for name in names)
    program = f"{declarations}int main(void) {{ return 0{calls}; }}"
    executable = toolchain.create_directory("trial") / "trial"
    arguments = [*contract.build.cflags, "-w", "-xc", "-", "-xnone", "-o", str(executable)]
    try:
        run_linker(contract, toolchain, [*arguments, *get_library_flags(contract)], source=program.encode())
    except ToolError as error:
        undefined_names = parse_undefined_symbols(error.output)
        if not undefined_names:  # the link failed for another reason, so no name is confirmed
            return set()
        return names - undefined_names
    return names


def _find_float_header(contract: Contract, soul: PreprocessedSource) -> str | None:
    """Return the first runtime header that `soul` includes, if any of its runtime headers has el_from_float."""
    runtime_prefix = _get_runtime_prefix(contract)
    headers = [path for path in soul.dependency_paths if path.startswith(runtime_prefix)]
    if any(re.search(rb"\bel_from_float\s*\(", (contract.root / path).read_bytes()) for path in headers):
        return headers[0].removeprefix(runtime_prefix)
    return None


def _get_runtime_prefix(contract: Contract) -> str:
    return get_contract_relative_path(contract, contract.runtime.path) + os.sep
