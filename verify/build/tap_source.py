"""Generating the tap: a C wrapper around each builtin that the gate observes, on top of probe/tap.c.

Invariants:
- A wrapper calls the real builtin exactly once, with the same arguments, and returns its result.
- In a wrapper, `a0`, `a1`, ... are the arguments and `result` is the return value.
"""

from pathlib import Path

from msgspec import Struct

from verify.csource.outline import Signature
from verify.runtime.builtins import (
    ALTERNATE_CREATE_BUILTIN_PATTERN,
    CREATE_NODE_BUILTIN,
    FORGET_BUILTIN,
    FROM_FLOAT_BUILTIN,
    GET_NODE_BUILTIN,
    HTTP_DELETE_BUILTIN,
    IO_BUILTIN_PATTERN,
    KEYED_READ_BUILTIN_PATTERN,
    LOAD_BUILTIN,
    NODE_COUNT_BUILTIN,
    OVERWRITE_BUILTIN_PATTERN,
    REMOVE_BUILTIN_PATTERN,
    SAVE_BUILTIN,
    SEARCH_BUILTIN_PATTERN,
    STORE_BUILTIN_PREFIX,
    STRING_PARSE_BUILTIN_PATTERN,
    STRING_TRANSFORM_BUILTIN_PATTERN,
)

_TAP_SOURCE_FILE = Path(__file__).parent / "probe" / "tap.c"
_EMPTY_C_STRING = '""'
_CALLER_ADDRESS = "__builtin_return_address(0)"
_CREATE_EVENT_FIELDS = ("content", "node_type", "label")  # also the first parameters of CREATE_NODE_BUILTIN


class _Accessor(Struct, frozen=True):
    """A C function through which the probe calls a builtin without passing through its wrapper."""

    declaration: str
    builtin: str
    argument: str  # empty if the builtin takes none
    body_template: str
    fallback_value: str  # returned if the runtime has no such builtin


_ACCESSORS = (
    _Accessor("long long gate_count(void)", NODE_COUNT_BUILTIN, "", "return (int){call}", "0"),
    _Accessor("const char *gate_node(long long id)", GET_NODE_BUILTIN, "id", "return gate_text({call})", '""'),
    _Accessor("void gate_save(const char *path)", SAVE_BUILTIN, "(long long)path", "{call}", ""),
)


def generate_tap_source(
    builtins: dict[str, Signature], called_builtins: tuple[str, ...], float_header: str | None
) -> bytes:
    reporting_names = _select_reporting_builtins(builtins, called_builtins)
    reader_candidates = set(filter(_is_reader, called_builtins)) - reporting_names
    reader_names = {name for name in reader_candidates if builtins[name].is_wrappable}
    tapped_names = reporting_names | reader_names
    if float_header:
        include_directive = f'#include "{float_header}"'
        float_value = f"{FROM_FLOAT_BUILTIN}(f)"
    else:
        include_directive = ""
        float_value = "((union { double f; long long v; }){f}).v"
    lines = [
        include_directive,
        _TAP_SOURCE_FILE.read_text(),
        f"long long gate_float(double f) {{ return (long long){float_value}; }}",
    ]
    for accessor in _ACCESSORS:
        lines.append(_generate_accessor(accessor, builtins, tapped_names))
    for name in sorted(tapped_names & builtins.keys()):
        if not builtins[name].is_variadic:
            lines.append(_generate_wrapper(name, builtins[name], is_reader=name in reader_names))
    return "\n".join([*lines, ""]).encode()


def format_prototype(name: str, signature: Signature) -> str:
    parameters = [f"{_to_c_type(abi_type)} a{index}" for index, abi_type in enumerate(signature.parameter_abi_types)]
    return f"{_to_c_type(signature.return_type)} {name}({', '.join(parameters) or 'void'})"


def _to_c_type(abi_type: str) -> str:
    return "long long" if abi_type == "int64_t" else abi_type


def _can_change_node_count(name: str) -> bool:
    return name.startswith(STORE_BUILTIN_PREFIX) or name == HTTP_DELETE_BUILTIN


def _is_reader(name: str) -> bool:
    """Return whether the builtin only inspects a value. Its wrapper records call sites and comparisons."""
    if name in (NODE_COUNT_BUILTIN, GET_NODE_BUILTIN) or "array_len" in name:
        return True
    return bool(STRING_PARSE_BUILTIN_PATTERN.fullmatch(name)) and not STRING_TRANSFORM_BUILTIN_PATTERN.fullmatch(name)


def _select_reporting_builtins(builtins: dict[str, Signature], called_builtins: tuple[str, ...]) -> set[str]:
    """Return the store and I/O builtins whose wrappers emit events around the call."""
    names = {CREATE_NODE_BUILTIN, FORGET_BUILTIN, *filter(_can_change_node_count, called_builtins)}
    names -= {NODE_COUNT_BUILTIN, GET_NODE_BUILTIN}
    for name in builtins.keys() & called_builtins:
        signature = builtins[name]
        has_only_integers = {*signature.parameter_abi_types, signature.return_type} <= {"int64_t", "void"}
        if has_only_integers and IO_BUILTIN_PATTERN.fullmatch(name):
            names.add(name)
    return names


def _generate_accessor(accessor: _Accessor, builtins: dict[str, Signature], tapped_names: set[str]) -> str:
    builtin = accessor.builtin
    expected_parameter_count = 1 if accessor.argument else 0
    if builtin not in builtins or len(builtins[builtin].parameters) != expected_parameter_count:
        return f"{accessor.declaration} {{ return {accessor.fallback_value}; }}"
    symbol = f"__real_{builtin}" if builtin in tapped_names else builtin
    parameter_type = "long long" if accessor.argument else "void"
    body = accessor.body_template.format(call=f"gate_{builtin}({accessor.argument})")
    return f'long long gate_{builtin}({parameter_type}) __asm__("{symbol}");\n{accessor.declaration} {{ {body}; }}'


def _is_integer_parameter(signature: Signature, index: int) -> bool:
    return signature.parameter_abi_types[index : index + 1] == ("int64_t",)


def _generate_wrapper(name: str, signature: Signature, *, is_reader: bool) -> str:
    statements = [f"gate_record_call_site({_CALLER_ADDRESS});"]
    if name.startswith(STORE_BUILTIN_PREFIX):
        statements.append(f'__attribute__((cleanup(gate_leave_call))) int slot = gate_enter_call("{name}");')
    if _is_integer_parameter(signature, 0):
        second_argument = "a1" if _is_integer_parameter(signature, 1) else "0"
        statements.append(f'if (gate_is_tracing_comparisons) gate_trace_comparison("{name}", a0, {second_argument});')
    arguments = ", ".join(f"a{index}" for index in range(len(signature.parameters)))
    call = f"__real_{name}({arguments});"
    if is_reader:
        statements.append(f"return {call}")
    else:
        statements += _generate_reported_call(name, signature, call)
    real_prototype = format_prototype(f"__real_{name}", signature)
    wrapper_prototype = format_prototype(f"__wrap_{name}", signature)
    return f"{real_prototype};\n{wrapper_prototype} {{ {' '.join(statements)} }}"


def _generate_reported_call(name: str, signature: Signature, call: str) -> list[str]:
    """Return the statements that make `call`, emit its events and return its result."""
    before_call = []
    after_call = []
    if REMOVE_BUILTIN_PATTERN.fullmatch(name) or OVERWRITE_BUILTIN_PATTERN.fullmatch(name):
        before_call.append(f'gate_reached("{name}", {_CALLER_ADDRESS});')
    if _can_change_node_count(name):
        before_call.append("long long ended = GATE_ADD(gate_forgets_ended, 0), count = gate_count();")
        if name != FORGET_BUILTIN:  # its own event reports the decrease
            after_call.append(f'gate_check_count("{name}", count, ended);')
    events_before, events_after = _generate_event_statements(name, signature)
    before_call += events_before
    after_call += events_after
    if not SEARCH_BUILTIN_PATTERN.fullmatch(name):  # a loop may search on every tick
        before_call.append(f"""gate_trace_call('(', "{name}");""")
        after_call.insert(0, f"""gate_trace_call(')', "{name}");""")
    if signature.return_type == "void":
        return [*before_call, call, *after_call]
    return [*before_call, f"{_to_c_type(signature.return_type)} result = {call}", *after_call, "return result;"]


def _generate_event_statements(name: str, signature: Signature) -> tuple[list[str], list[str]]:
    """Return the statements before and after the call that emit the events specific to the builtin `name`."""
    first_text = "gate_text(a0)" if _is_integer_parameter(signature, 0) else _EMPTY_C_STRING
    result_text = "gate_text(result)" if signature.return_type == "int64_t" else _EMPTY_C_STRING
    if name == FORGET_BUILTIN:
        copy_arguments = f"char *id = gate_copy({first_text}), *node = gate_copy(gate_node(a0));"
        return ["GATE_ADD(gate_forgets_begun, 1);", copy_arguments], ["gate_forgot(id, node, count);"]
    created_fields = _find_created_fields(name, signature, first_text)
    if created_fields:
        return [], [f"GATE_EMIT('C', {result_text}, {', '.join(created_fields)});"]
    if name == HTTP_DELETE_BUILTIN:
        return [f"GATE_EMIT('H', {first_text});"], []
    if name == LOAD_BUILTIN:
        return [f"GATE_EMIT('L', {first_text});"], []
    if SEARCH_BUILTIN_PATTERN.fullmatch(name) or KEYED_READ_BUILTIN_PATTERN.fullmatch(name):
        hits_text = result_text if name.endswith("_json") else _EMPTY_C_STRING
        return (
            [f'GateSearch *last = gate_searching("{name}", {first_text}, {_CALLER_ADDRESS});'],
            [f'gate_searched(last, "{name}", {first_text}, {hits_text});'],
        )
    return [], []


def _find_created_fields(name: str, signature: Signature, first_text: str) -> list[str]:
    """Return a C expression for each of _CREATE_EVENT_FIELDS, or an empty list if `name` does not create a node."""
    parameter_names = [parameter.name for parameter in signature.parameters]
    if name == CREATE_NODE_BUILTIN and len(parameter_names) >= len(_CREATE_EVENT_FIELDS):
        return [first_text, "gate_text(a1)", "gate_text(a2)"]
    if ALTERNATE_CREATE_BUILTIN_PATTERN.fullmatch(name) and {"content", "node_type"} <= set(parameter_names):
        return [
            f"gate_text(a{parameter_names.index(field)})" if field in parameter_names else _EMPTY_C_STRING
            for field in _CREATE_EVENT_FIELDS
        ]
    return []
