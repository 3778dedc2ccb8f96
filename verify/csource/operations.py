"""Transfer functions for C operators and runtime builtins.

An unknown operator or builtin propagates the taint of all its operands, and proves nothing. Only an exact string
comparison of a hit's identifying field creates a proof. In each function, `name` is the name for a new result value.
"""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from verify.csource.values import (
    UNKNOWN_TEXT,
    WHOLE_HIT,
    AbstractValue,
    ValueName,
    combine_taint,
    concatenate_texts,
    conjoin_proofs,
    create_element_name,
    create_number_value,
    erase_identity,
)
from verify.runtime.builtins import DELETE_BUILTINS, SEARCH_BUILTIN_PATTERN

MAX_VALUE_NAME_LENGTH = 24  # in parts; bounds the growth of a name under nested field and element accesses
SEARCH_ROUTE_PATTERN = re.compile(r"/(?:search|recall)")
HTTP_CLIENT_BUILTIN_PATTERN = re.compile(r"http_(?!serve|set_|response|delete)\w+")
NORETURN_FUNCTION_PATTERN = re.compile(r"_?exit|_Exit|abort|exit_program|__assert_fail")
WRITES_FIRST_ARGUMENT_PATTERN = re.compile(
    r"\w*(?:list|array|map|dict|vec|buf|queue|channel)\w*_(?:push|append|add|insert|set|put|send)\w*"
    r"|(?:__builtin_+)?(?:st[rp][nl]?(?:cpy|cat)|mem(?:cpy|move)|v?a?sn?printf)(?:_chk)?"
)
# Many nodes have the same value in these fields, so a match on one does not identify a node.
_NON_IDENTIFYING_FIELD_PATTERN = re.compile(
    r"(?:\w+_)?(?:type|kind|tier|layer|tags?|status|state|category|role|source|score|count|strength)"
    r"|layer_id|salience|importance|confidence|weight|hops|metadata|protected|pinned|deleted"
)
# These return a length, an index or a boolean, which cannot be a node id.
_UNTAINTED_RESULT_PATTERN = re.compile(
    r"\w*_(?:len|length|count|size|contains|starts_with|ends_with|index_of|has|has_key|eq)|\w+_is_\w+"
    r"|strn?len|strn?(?:case)?cmp|memcmp"
)
_ELEMENT_GETTER_PATTERN = re.compile(r"\w*(?:array|list)_(?:get|at)\w*|subscript_expression")
_FIELD_GETTER_PATTERN = re.compile(r"json_get(?:_string|_raw|_int)?|el_get_field|(?:el_)?map_get")
_NODE_LOOKUP_PATTERN = re.compile(r"engram_get_node(?:_json)?")
_IDENTITY_BUILTIN_PATTERN = re.compile(r"strdup|el_strdup\w*|el_wrap_str|json_parse|json_stringify|__builtin_expect")
_COLLECTION_BUILTIN_PATTERN = re.compile(r"engram_\w+|http_\w+|\w*(?:list|array)\w*")
_CONCATENATION_BUILTINS = ("el_str_concat", "str_concat", "concatenated_string")
_STRING_COMPARISON_BUILTINS = ("str_eq", "strcmp", "__builtin_strcmp")
# The contents of a pointer or a struct are unknown, so the result of these may be any hit.
_INDIRECT_OPERATORS = ("()", ".", "*", "initializer_list")
_QUERY_PARAMETER_PATTERN = re.compile(r'[?&](?:q|query)=([^&]*)|"(?:q|query)"\s*:\s*"([^"]*)')
_LIMIT_PARAMETER_PATTERN = re.compile(r'(?:[?&]limit=|"limit"\s*:\s*)(\d++)(?!\0)')


def is_search_or_delete_builtin(name: str) -> bool:
    return name in DELETE_BUILTINS or bool(SEARCH_BUILTIN_PATTERN.fullmatch(name))


def create_string_value(text: str, name: ValueName) -> AbstractValue:
    return AbstractValue(
        name,
        concatenate_texts([text]),
        may_be_empty=not text,
        may_be_search_route=bool(SEARCH_ROUTE_PATTERN.search(text)),
    )


def extract_search_arguments(builtin: str, arguments: Sequence[AbstractValue]) -> tuple[str, int | None] | None:
    """Return the key and the limit of a search, or None if the call of `builtin` is not a search."""
    if SEARCH_BUILTIN_PATTERN.fullmatch(builtin):
        key = arguments[0].text if arguments else UNKNOWN_TEXT
        limit = arguments[1].number if len(arguments) > 1 else None
        return key, limit
    if not HTTP_CLIENT_BUILTIN_PATTERN.fullmatch(builtin):
        return None
    # A builtin such as `http_request` may take the method before the URL.
    possible_urls = arguments[:2] if "request" in builtin else arguments[:1]
    if not any(url.may_be_search_route for url in possible_urls):
        return None
    return _parse_search_request("&".join(argument.text for argument in arguments))


def _parse_search_request(request: str) -> tuple[str, int | None]:
    key = UNKNOWN_TEXT
    if key_match := _QUERY_PARAMETER_PATTERN.search(request):
        key = key_match[1] or key_match[2] or UNKNOWN_TEXT
    limit_match = _LIMIT_PARAMETER_PATTERN.search(request)
    return key, int(limit_match[1]) if limit_match else None


def evaluate_operator(operator: str, operands: Sequence[AbstractValue], name: ValueName) -> AbstractValue:
    match operator:
        case "!":
            return _negate_value(operands[0], name)
        case "==":
            return _evaluate_equality(operands[0], operands[1], name)
        case "!=":
            return _negate_value(_evaluate_equality(operands[0], operands[1], name), name)
        case "<" | ">" | "<=" | ">=":
            return AbstractValue(name)
        case "&":
            proof = conjoin_proofs(operands[0].proof_if_true, operands[-1].proof_if_true)
            return replace(combine_taint(operands, name), proof_if_true=proof)
        case "-" if len(operands) == 1 and operands[0].number is not None:
            return create_number_value(-operands[0].number)
        case "subscript_expression" | "concatenated_string":
            return evaluate_builtin(operator, operands, name)
    result = combine_taint(operands, name)
    return replace(result, hit_name=()) if operator in _INDIRECT_OPERATORS else result


def _negate_value(value: AbstractValue, name: ValueName) -> AbstractValue:
    return AbstractValue(name, proof_if_true=value.proof_if_false, proof_if_false=value.proof_if_true)


def _evaluate_equality(left: AbstractValue, right: AbstractValue, name: ValueName) -> AbstractValue:
    """Return the value of `left == right`, which keeps a proof only if one operand is constant."""
    # A constant has an unreachable truth value. A global does not: its `number` is only its usual value.
    if right.proof_if_true is not None and right.proof_if_false is not None:
        return _compare_with_constant(right, left, name)
    return _compare_with_constant(left, right, name)


def _compare_with_constant(value: AbstractValue, constant: AbstractValue, name: ValueName) -> AbstractValue:
    if constant.proof_if_true is None:  # zero
        return _negate_value(value, name)
    if constant.proof_if_false is None:  # nonzero
        return AbstractValue(name, proof_if_true=value.proof_if_true)
    return AbstractValue(name)


def evaluate_builtin(builtin: str, arguments: Sequence[AbstractValue], name: ValueName) -> AbstractValue:
    if builtin in _STRING_COMPARISON_BUILTINS and len(arguments) == 2:
        return _evaluate_string_comparison(builtin, arguments[0], arguments[1], name)
    if not arguments or _UNTAINTED_RESULT_PATTERN.fullmatch(builtin):
        return AbstractValue(name)
    if builtin in _CONCATENATION_BUILTINS:
        return _evaluate_concatenation(arguments, name)
    first = arguments[0]
    if builtin == "int_to_str":
        text = UNKNOWN_TEXT if first.number is None else str(first.number)
        return replace(combine_taint(arguments, name), text=text, is_caller_dependent=first.is_caller_dependent)
    if _IDENTITY_BUILTIN_PATTERN.fullmatch(builtin):
        return first
    if hit_value := _evaluate_hit_access(builtin, arguments, name):
        return hit_value
    return _evaluate_other_builtin(builtin, arguments, name)


def _evaluate_string_comparison(
    builtin: str, left: AbstractValue, right: AbstractValue, name: ValueName
) -> AbstractValue:
    proof = _prove_exact_match(left, right) | _prove_exact_match(right, left)
    if builtin == "str_eq":
        return AbstractValue(name, proof_if_true=proof)
    return AbstractValue(name, proof_if_false=proof)  # `strcmp` returns 0 for equal strings


def _prove_exact_match(field: AbstractValue, expected: AbstractValue) -> frozenset[ValueName]:
    """Return the hit that `field` belongs to if equality with `expected` identifies it, or else the empty set."""
    if not field.hit_name or not field.hit_field or _NON_IDENTIFYING_FIELD_PATTERN.fullmatch(field.hit_field):
        return frozenset()
    if expected.is_tainted or expected.may_be_empty or expected.number == 0:
        return frozenset()
    if not all(_may_contain_key(expected.text, origin.key) for origin in field.unmatched_origins):
        return frozenset()
    return frozenset([field.hit_name])


def _may_contain_key(text: str, key: str) -> bool:
    """Return False for a constant `text` without `key`: other hits share it, as all sessions may share one label."""
    return UNKNOWN_TEXT in text or key in text


def _evaluate_concatenation(parts: Sequence[AbstractValue], name: ValueName) -> AbstractValue:
    return replace(
        combine_taint(parts, name),
        text=concatenate_texts(part.text for part in parts),
        is_caller_dependent=any(part.is_caller_dependent for part in parts),
        may_be_empty=all(part.may_be_empty for part in parts),
    )


def _evaluate_hit_access(builtin: str, arguments: Sequence[AbstractValue], name: ValueName) -> AbstractValue | None:
    """Return the hit or field that `builtin` selects from a tainted container, or None for any other call."""
    if len(arguments) != 2:
        return None
    container, selector = arguments
    if not container.is_tainted or selector.is_tainted:
        return None
    if _ELEMENT_GETTER_PATTERN.fullmatch(builtin) and not container.hit_name:
        return _select_element(container, selector, name)
    if _FIELD_GETTER_PATTERN.fullmatch(builtin) and selector.text and UNKNOWN_TEXT not in selector.text:
        return _select_field(container, selector, name)
    return None


def _select_element(container: AbstractValue, index: AbstractValue, name: ValueName) -> AbstractValue:
    if container.name and index.name:
        name = _limit_name_length(create_element_name(container.name, index.name), name)
    return replace(combine_taint([container, index], name), hit_name=name, hit_field=WHOLE_HIT)


def _select_field(container: AbstractValue, field: AbstractValue, name: ValueName) -> AbstractValue:
    if container.name:
        name = _limit_name_length((*container.name, "." + field.text), name)
    hit_field = None if container.hit_field is None else field.text
    return replace(combine_taint([container, field], name), hit_name=container.hit_name, hit_field=hit_field)


def _limit_name_length(name: ValueName, fallback_name: ValueName) -> ValueName:
    return name if len(name) <= MAX_VALUE_NAME_LENGTH else fallback_name


def _evaluate_other_builtin(builtin: str, arguments: Sequence[AbstractValue], name: ValueName) -> AbstractValue:
    if _NODE_LOOKUP_PATTERN.fullmatch(builtin) and arguments[0].hit_field in ("id", WHOLE_HIT):
        return replace(arguments[0], name=name, hit_field=WHOLE_HIT)  # the same hit, loaded again
    result = combine_taint(arguments, name)
    if _COLLECTION_BUILTIN_PATTERN.fullmatch(builtin) and not _ELEMENT_GETTER_PATTERN.fullmatch(builtin):
        may_be_search_route = result.may_be_search_route and not builtin.startswith(("http_", "engram_"))
        return replace(erase_identity(result), name=name, may_be_search_route=may_be_search_route)
    return result
