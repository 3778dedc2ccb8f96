"""The builtins that the gate calls or traces, and the order of their arguments."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

CREATE_NODE_BUILTIN = "engram_node_full"
FORGET_BUILTIN = "engram_forget"
LOAD_BUILTIN = "engram_load"
SAVE_BUILTIN = "engram_save"
NODE_COUNT_BUILTIN = "engram_node_count"
GET_NODE_BUILTIN = "engram_get_node_json"
HTTP_DELETE_BUILTIN = "http_delete_json"
FROM_FLOAT_BUILTIN = "el_from_float"
STORE_BUILTIN_PREFIX = "engram_"
DELETE_BUILTINS = (FORGET_BUILTIN, HTTP_DELETE_BUILTIN)
CREATE_PARAMETERS = ("content", "node_type", "label", "salience", "importance", "confidence", "tier", "tags")
EDGE_PARAMETERS = ("from", "to", "weight", "relation")

# Builtins that rank their results, and so may return nodes other than the one that the query names.
SEARCH_BUILTIN_PATTERN = re.compile(r"engram_\w*(search|recall|activate|similar|nearest|query)\w*")
KEYED_READ_BUILTIN_PATTERN = re.compile(r"engram_\w*by_(label|tag|type|key)\w*")
# Builtins, other than the store's, that may access a file or a service.
IO_BUILTIN_PATTERN = re.compile(r"(fs|file|dir|exec|llm)_\w+|\w+_file|http_(get|post|put|patch|request)\w*")
ALTERNATE_CREATE_BUILTIN_PATTERN = re.compile(r"engram_node(_layered|_create|_new)?")
REMOVE_BUILTIN_PATTERN = re.compile(
    r"engram_\w*(forget|remove|delete|prune|clear|purge|drop|unlink|disconnect|wipe)\w*|http_delete\w*"
)
OVERWRITE_BUILTIN_PATTERN = re.compile(
    r"engram_(\w+_)?(set|update|replace|rewrite|merge|upsert|put|edit|rename|retag)(_\w+)?"
)
# Builtins with which a soul parses a request.
STRING_PARSE_BUILTIN_PATTERN = re.compile(
    r"(el_|native_)?(str|string|json|url|uri|query|path|route|regex|to_int)\w*|\w*(param|match)\w*"
)
STRING_TRANSFORM_BUILTIN_PATTERN = re.compile(
    r"\w*(concat|slice|substr|len|quote|escape|code|trim|lower|upper|push|_set|replace|char)\w*"
)
_EDGE_BUILTIN_PATTERN = re.compile(r"engram_(connect|link|relate|(add_|create_|new_)?edge(_add|_create|_full)?)")
_OTHER_WRITE_BUILTIN_PATTERN = re.compile(
    r"engram_(\w+_)?(full|layered|connect|link|strengthen|save|load|add)(_\w+)?"
    r"|(fs|state)_(write|append|remove|delete|del|rename|mkdir|set)\w*|exit_program"
)
_TEXT_SEARCH_BUILTIN_PATTERN = re.compile(r"engram_(search|recall)(_[a-z]+)?_json")
_INDEX_BUILTIN_PATTERN = re.compile(r"engram_\w*(index|rebuild|warm|backfill)\w*")
_INIT_BUILTIN_PATTERN = re.compile(r"(el|engram)_(\w+_)?init")
_MUTATING_BUILTIN_PATTERNS = (
    REMOVE_BUILTIN_PATTERN,
    OVERWRITE_BUILTIN_PATTERN,
    ALTERNATE_CREATE_BUILTIN_PATTERN,
    _EDGE_BUILTIN_PATTERN,
    _OTHER_WRITE_BUILTIN_PATTERN,
)


class _Signature(Protocol):
    @property
    def parameters(self) -> Sequence[object]: ...


def is_mutating_builtin(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in _MUTATING_BUILTIN_PATTERNS)


def find_edge_builtin(builtins: Mapping[str, _Signature]) -> str | None:
    """Return the first builtin that creates an edge and takes at least its two endpoints."""
    for name, signature in builtins.items():
        if _EDGE_BUILTIN_PATTERN.fullmatch(name) and len(signature.parameters) >= 2:
            return name
    return None


def find_init_builtins(builtins: Mapping[str, _Signature], called_names: Sequence[str]) -> list[str]:
    """Return the builtins with which the soul initializes the runtime. The gate must call them before seeding."""
    return [name for name in called_names if _INIT_BUILTIN_PATTERN.fullmatch(name) and not builtins[name].parameters]


def find_text_search_builtins(builtins: Mapping[str, _Signature]) -> list[str]:
    """Return the builtins that take a query and a limit, and return their results as JSON."""
    return [
        name
        for name, signature in builtins.items()
        if _TEXT_SEARCH_BUILTIN_PATTERN.fullmatch(name) and len(signature.parameters) == 2
    ]


def find_index_builtins(builtins: Mapping[str, _Signature], called_names: Sequence[str]) -> list[str]:
    """Return the builtins that the soul calls to make a loaded store searchable."""
    return [name for name in called_names if _INDEX_BUILTIN_PATTERN.fullmatch(name) and not builtins[name].parameters]
