"""The interface between the soul and the runtime: the functions that one calls and the other defines."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec.structs import replace

from verify.csource.outline import Outline, Signature, extract_identifiers, parse_signature
from verify.datamodel.result import Location
from verify.datamodel.source import BuiltinUsage, SignatureMismatch
lazy from verify.csource.syntax import find_direct_calls

MAX_LOCATION_COUNT = 50  # for each builtin, which a generated soul may call thousands of times
# For reversed text, where the `(` precedes the name, so the regex engine can scan for a literal first byte.
_REVERSED_CALL_PATTERN = re.compile(rb"\( ?(\w+)")
_KEYWORDS = set(b"if while for switch return sizeof else do case typeof asm void int char long double float".split())
_RESERVED_PREFIXES = (b"__", b"_G", b"_S", b"_A")  # compiler builtins, `_Generic`, `_Static_assert`, `_Alignof`

type _CallSite = tuple[str, Location]  # the calling function, and the location of the call


def find_exported_functions(runtime: Iterable[Outline]) -> dict[str, Signature]:
    """Return the signature of each function of `runtime` that has external linkage."""
    signatures: dict[str, Signature] = {}
    for outline in runtime:
        signatures |= _find_file_exports(outline)
    return signatures


def _find_file_exports(outline: Outline) -> dict[str, Signature]:
    static_names = _find_static_names(outline)
    prototypes = [item for item in outline.items if item.kind == "prototype" and item.name not in static_names]
    aliases = [item for item in prototypes if b"alias" in outline.get_declaration_head(item)]
    signatures = {}
    for item in (*outline.functions.values(), *aliases):
        if item.name not in static_names:
            signatures[item.name] = parse_signature(outline, item)
    for item in prototypes:
        if item.name in outline.functions:
            signatures[item.name] = _apply_declared_order(signatures[item.name], parse_signature(outline, item))
    return signatures


def _find_static_names(outline: Outline) -> set[str]:
    return {item.name for item in outline.items if item.name and outline.is_static(item)}


def _apply_declared_order(definition: Signature, declaration: Signature) -> Signature:
    """Return `definition` with the parameter order of `declaration`, if both have the same parameters.

    Callers follow the header, so a definition that lists the same names in another order confuses their arguments.
    """
    has_same_parameters = set(definition.parameters) == set(declaration.parameters)
    if has_same_parameters and definition.parameter_abi_types == declaration.parameter_abi_types:
        return replace(definition, parameters=declaration.parameters)
    return definition


@lru_cache(1)
def find_external_calls(soul: Outline) -> set[str]:
    """Return a superset of the functions that `soul` calls and that neither it nor a system header provides."""
    bodies = b" ".join(soul.text[item.body_offset : item.end_offset] for item in soul.functions.values())
    system_names = extract_identifiers(b" ".join(soul.get_source(item) for item in soul.items if item.is_system))
    called_names = {name[::-1] for name in set(_REVERSED_CALL_PATTERN.findall(bodies[::-1]))} - system_names - _KEYWORDS
    defined_names = {item.name for item in soul.items if item.kind in ("function", "object")}
    return {name.decode() for name in called_names if not name.startswith(_RESERVED_PREFIXES)} - defined_names


def find_function_uses(soul: Outline, names: set[str]) -> dict[str, BuiltinUsage]:
    """Return the callers and call locations of each of `names`. A name that is never called is omitted."""
    if not names:
        return {}
    call_sites: dict[str, list[_CallSite]] = defaultdict(list)
    for call in find_direct_calls(soul, names):
        call_sites[call.callee].append((call.caller, call.location))
    return {name: _create_usage(name, sites) for name, sites in call_sites.items()}


def find_signature_mismatches(
    soul: Outline, builtins: dict[str, Signature], trust_prototypes: bool
) -> list[SignatureMismatch]:
    """Return the calls whose arguments do not match the definition in `builtins`.

    The compiler checks calls against their prototype. With `trust_prototypes`, the calls of a builtin whose prototype
    matches its definition are therefore not parsed.
    """
    declarations = {
        item.name: parse_signature(soul, item)
        for item in soul.items
        if item.kind == "prototype" and item.name in builtins
    }
    unverified_names = _find_unverified_builtins(soul, builtins, declarations if trust_prototypes else {})
    if not unverified_names:
        return []
    call_sites: dict[tuple[str, str], list[_CallSite]] = defaultdict(list)
    for call in find_direct_calls(soul, unverified_names):
        if description := _describe_mismatch(len(call.arguments), declarations.get(call.callee), builtins[call.callee]):
            call_sites[call.callee, description].append((call.caller, call.location))
    return [
        SignatureMismatch(_create_usage(name, sites), description) for (name, description), sites in call_sites.items()
    ]


def _find_unverified_builtins(
    soul: Outline, builtins: dict[str, Signature], declarations: dict[str, Signature]
) -> set[str]:
    """Return the `builtins` that `soul` references without a matching prototype in `declarations`."""
    identifiers = set().union(*soul.identifiers_by_function.values())
    names = set()
    for name, definition in builtins.items():
        is_verified = name in declarations and _has_same_abi(declarations[name], definition)
        if not is_verified and name.encode() in identifiers and name not in soul.functions:
            names.add(name)
    return names


def _has_same_abi(declaration: Signature, definition: Signature) -> bool:
    return (
        declaration.parameter_abi_types == definition.parameter_abi_types
        and declaration.is_variadic == definition.is_variadic
    )


def _describe_mismatch(argument_count: int, declaration: Signature | None, definition: Signature) -> str | None:
    parameter_count = len(definition.parameters)
    if argument_count < parameter_count or (argument_count > parameter_count and not definition.is_variadic):
        names = ", ".join(parameter.name for parameter in definition.parameters) or "void"
        return f"the soul passes {argument_count}, the runtime takes {parameter_count} ({names})"
    if declaration is None or len(declaration.parameters) != parameter_count:
        return None
    if declaration.parameter_abi_types == definition.parameter_abi_types:
        return None
    actual_types = ", ".join(declaration.parameter_abi_types)
    expected_types = ", ".join(definition.parameter_abi_types)
    return f"the soul passes ({actual_types}), the runtime takes ({expected_types})"


def _create_usage(name: str, call_sites: Sequence[_CallSite]) -> BuiltinUsage:
    callers, locations = zip(*call_sites, strict=True)
    return BuiltinUsage(name, tuple(dict.fromkeys(callers)), locations[:MAX_LOCATION_COUNT])
