"""Compare the builtins of a new runtime with those of the old one, and with the soul's requirements."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from verify.base.errors import RefusedError
from verify.base.files import read_bytes, wrap_file_errors
from verify.base.run_resources import RunResources
from verify.base.text import format_list
from verify.build.cache import BuildCache
from verify.build.source_facts import SourceFacts, analyze_sources, preprocess_sources
from verify.build.sources import get_contract_relative_path
from verify.build.toolchain import Toolchain, ToolError
from verify.checks.preflight.builtins import check_builtins
from verify.contract.model import Contract
from verify.csource.outline import Parameter, Signature, extract_identifiers, strip_string_literals

_LINE_MARKER_PATTERN = re.compile(rb"(?m)^# \d+ .*")
_TOKEN_PATTERN = re.compile(rb""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\w+|\S""")
_MAX_LISTED_DEPENDENCY_COUNT = 3  # keeps the description of a change to one line
_DEFAULT_ABI_TYPE = "int64_t"  # the type of nearly every parameter and result, so it is not shown


class BuiltinChanges(Struct, frozen=True):
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: dict[str, str]  # from a builtin to a description of its change
    unmet_requirements: tuple[str, ...]  # what the soul needs and the new runtime does not provide
    has_baseline: bool  # False if the old runtime is missing or cannot be analyzed


class _RuntimeAnalysis(Struct, frozen=True):
    facts: SourceFacts
    tokens: dict[str, list[bytes]]  # of each function and global variable
    references: dict[str, set[str]]  # the identifiers in each function and global variable


def compare_builtins(
    contract: Contract, old_files: Mapping[str, bytes], new_files: Mapping[str, bytes]
) -> BuiltinChanges:
    read_bytes(contract.root / contract.soul.source)  # an unreadable soul is an input error, not a compile error
    with RunResources() as run_resources:
        toolchain = Toolchain(contract, run_resources)
        try:
            after = _analyze_runtime(contract, toolchain, new_files)
        except ToolError as error:
            raise RefusedError(f"the soul and the new runtime do not compile together:\n{error.output}") from error
        try:
            before = _analyze_runtime(contract, toolchain, old_files) if old_files else None
        except ToolError:
            before = None
    facts = after.facts
    old_builtins = before.facts.builtins if before else {}
    check = check_builtins(
        facts.called_builtins, facts.builtins, facts.missing_builtins, facts.signature_mismatches, facts.static_builtins
    )
    return BuiltinChanges(
        added=tuple(sorted(facts.builtins.keys() - old_builtins.keys())),
        removed=tuple(sorted(old_builtins.keys() - facts.builtins.keys())),
        changed=_describe_changed_builtins(before, after) if before else {},
        unmet_requirements=tuple(finding.message for finding in check.findings),
        has_baseline=before is not None,
    )


def write_runtime_files(files: Mapping[str, bytes], directory: Path) -> None:
    for name, data in files.items():
        file = directory / name
        with wrap_file_errors(file, "write"):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)


def _analyze_runtime(contract: Contract, toolchain: Toolchain, files: Mapping[str, bytes]) -> _RuntimeAnalysis:
    """Analyze the soul of `contract` together with a temporary copy of the runtime `files`."""
    directory = toolchain.run_resources.create_directory("runtime")
    write_runtime_files(files, directory)
    temporary_contract = msgspec.structs.replace(
        contract,
        runtime=msgspec.structs.replace(contract.runtime, path=str(directory)),
        # Resolved, because the relative path to the copy leaves the contract's directory through `..`.
        file=contract.root.resolve() / contract.file.name,
    )
    cache = BuildCache(None)
    sources = preprocess_sources(temporary_contract, toolchain, cache)
    # `__FILE__` expands to a path with this prefix, which differs for each copy.
    path_prefix = get_contract_relative_path(temporary_contract, directory).encode(errors="surrogateescape")
    tokens: dict[str, list[bytes]] = defaultdict(list)
    references: dict[str, set[str]] = defaultdict(set)
    for source in sources.runtime:
        outline = source.outline
        for item in outline.items:
            if item.kind in ("function", "object") and not item.is_system:
                text = _LINE_MARKER_PATTERN.sub(b"", outline.get_source(item)).replace(path_prefix, b"")
                tokens[item.name] += _TOKEN_PATTERN.findall(text)
                identifiers = extract_identifiers(strip_string_literals(text))
                references[item.name] |= {identifier.decode(errors="replace") for identifier in identifiers}
    facts = analyze_sources(temporary_contract, toolchain, cache, sources)
    return _RuntimeAnalysis(facts, dict(tokens), dict(references))


def _describe_changed_builtins(before: _RuntimeAnalysis, after: _RuntimeAnalysis) -> dict[str, str]:
    """Describe each builtin whose signature, code or dependencies changed; any of these can change its behavior."""
    edited_names = {name for name, tokens in after.tokens.items() if before.tokens.get(name) != tokens}
    descriptions = {}
    for name in sorted(before.facts.builtins.keys() & after.facts.builtins.keys()):
        old_signature = before.facts.builtins[name]
        new_signature = after.facts.builtins[name]
        if _get_abi(old_signature) != _get_abi(new_signature):
            descriptions[name] = (
                f"signature {_format_signature(old_signature)} became {_format_signature(new_signature)}"
            )
        elif name in edited_names:
            descriptions[name] = "its code"
        elif edited_dependencies := sorted(edited_names & _find_reachable_names(after, name)):
            descriptions[name] = f"through {format_list(edited_dependencies, _MAX_LISTED_DEPENDENCY_COUNT)}"
    return descriptions


def _get_abi(signature: Signature) -> tuple[str, tuple[str, ...], bool]:
    return signature.return_type, signature.parameter_abi_types, signature.is_variadic


def _find_reachable_names(analysis: _RuntimeAnalysis, name: str) -> set[str]:
    """Return `name`, and the functions and global variables that it references directly or indirectly."""
    reachable_names = {name}
    pending_names = [name]
    while pending_names:
        references = analysis.references.get(pending_names.pop(), set())
        new_names = (references & analysis.tokens.keys()) - reachable_names
        reachable_names |= new_names
        pending_names += new_names
    return reachable_names


def _format_signature(signature: Signature) -> str:
    parameters = list(map(_format_parameter, signature.parameters))
    if signature.is_variadic:
        parameters.append("...")
    return_suffix = "" if signature.return_type == _DEFAULT_ABI_TYPE else f" -> {signature.return_type}"
    return f"({', '.join(parameters)}){return_suffix}"


def _format_parameter(parameter: Parameter) -> str:
    if parameter.abi_type == _DEFAULT_ABI_TYPE:
        return parameter.name
    return f"{parameter.abi_type} {parameter.name}"
