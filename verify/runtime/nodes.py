"""The keys of a node and of an edge, their roles, and how to read their values."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from functools import lru_cache
from itertools import compress
from operator import itemgetter
from typing import Any

BOOT_COUNTER_LABEL = "soul:boot_count"
CATEGORY_KEYS = ("layer_id", "layer", "tier", "node_type", "type")
NODE_KEYS = frozenset(("content", "text", "node_type"))
ADJACENCY_KEYS = ("edges", "links", "neighbors", "neighbours", "adjacency", "out")
EDGE_ENDPOINT_KEYS = (
    ("from_id", "to_id"),
    ("from", "to"),
    ("source", "target"),
    ("source_id", "target_id"),
    ("src", "dst"),
)
IDENTIFIER_PATTERN = re.compile(r"[\w:.-]{0,80}", re.ASCII)
_MIN_QUOTATION_LENGTH = 10  # consecutive characters that a label shares with the content
_KEY_ALIAS_PATTERNS = frozendict(
    id=re.compile(r"(node|mem(ory)?)?_?id|u?uid|key", re.I),
    content=re.compile(r"((node|mem(ory)?)_?)?(content|text|body)", re.I),
    label=re.compile(r"((node|mem(ory)?)_?)?(label|name|title)", re.I),
    node_type=re.compile(r"(node|mem(ory)?)_?(type|kind)|kind", re.I),
    created_at=re.compile(r"(created|creation|born)(_?(at|on|time))?(_?(ms|ts))?|ctime", re.I),
)
_TIME_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_MAX_EPOCH_SECONDS = 1e11  # in the year 5138; a larger value is in a finer unit

_DELETED_WORDS = ("deleted", "removed", "forgotten", "tombstone", "tombstoned", "purged", "dead", "erased")
_HIDDEN_WORDS = ("archived", "retired", "hidden", "trashed")
TOMBSTONE_KEYS = frozenset(
    template % word for word in _DELETED_WORDS for template in ("%s", "_%s", "is_%s", "%s_at", "%sAt", "%s_ids", "%ss")
)
_HIDDEN_KEYS = frozenset(template % word for word in _HIDDEN_WORDS for template in ("%s", "is_%s", "%s_at"))
_STATE_KEYS = frozenset(("status", "state", "op", "tags"))
_LIVENESS_KEYS = frozenset(("alive", "live"))
_PERMANENT_MARKER_KEYS = TOMBSTONE_KEYS | _STATE_KEYS
_MARKER_KEYS = _PERMANENT_MARKER_KEYS | _HIDDEN_KEYS | _LIVENESS_KEYS
_UNCOMMON_MARKER_KEYS = _MARKER_KEYS - {"tags"}
_DELETED_STATES = (*_DELETED_WORDS, "delete", "forget")
_DELETED_OR_HIDDEN_STATES = (*_DELETED_STATES, *_HIDDEN_WORDS)

Node = dict[str, Any]


class FieldRole(Enum):
    """The kind of value that a field holds, according to its name."""

    FILE_METADATA = auto()  # describes the store file, not a memory
    DERIVED = auto()  # computed from the rest of the store
    TRANSIENT = auto()  # runtime state, which a boot may reset
    VECTOR = auto()
    TIMESTAMP = auto()
    RANKING = auto()
    CATEGORY = auto()  # names or classifies something, even if it is a number
    COUNTER = auto()
    OTHER = auto()


# Each pattern must match the whole normalized key. The first match decides, so each key has exactly one role.
_ROLE_PATTERNS = frozendict(
    {
        FieldRole.FILE_METADATA: re.compile(
            r"(?!(user|self|world|mental)_model)"
            r"(\w+_)?(version|format|schema|magic|generator|runtime|writer|checksum|crc\d*|digest|hash|sha\d*|model"
            r"|index|cache|stats|generation|revision|seq|pid|timestamp)"
            r"|(saved|written|generated|exported|updated|last|next)(_\w+)?|nodes|edges|count|total|size|bytes|end|eof|v"
        ),
        FieldRole.DERIVED: re.compile(
            r"(emb|vec)\w*_(model|version|dims?|dimensions?|norm)|dims?|dimensions?|norm|(in_|out_)?degree|age(_\w+)?"
            r"|(node|edge)s?_?count|(n|num|total)_(nodes|edges)"
        ),
        FieldRole.TRANSIENT: re.compile(
            r"(?!last_\w+ed$)"  # last_activated is a timestamp
            r"(\w+_)?(activation|activated|dirty|stale|pending|new|fresh|cached|indexed|embedded|ttl|cooldown|wm)"
            r"|(in_)?(wm|working_memory|suppression|needs)(_\w+)?|activation_level"
        ),
        FieldRole.VECTOR: re.compile(r"(\w+_)?(emb(ed(ding)?)?|vec(tor)?)s?(_b(ase)?64|_hex|_f32)?"),
        FieldRole.TIMESTAMP: re.compile(
            r"\w+_(at|on|ms|ts|time|until)|last_\w+|ts|time(stamp)?|[acm]time|created|updated|accessed|modified"
            r"|(created|updated|accessed|modified|creation)_(at_)?(s|sec|us|ns|unix|epoch|date|timestamp)"
        ),
        FieldRole.RANKING: re.compile(r"(\w+_)?(salience|importance|confidence|weight|strength|priority)s?|w"),
        FieldRole.CATEGORY: re.compile(
            r"(\w+_)?(id|type|kind|layer|tier|status|state|category|class|owner|scope|flags|visibility)"
        ),
        FieldRole.COUNTER: re.compile(
            r"(\w+_)?(count|hits|uses|accesses|reads|total|size|bytes|length|len)|(n|num)_\w+"
        ),
    }
)


@lru_cache(maxsize=4096)
def classify_field(key: str, is_file_scalar: bool = False) -> FieldRole:
    """Return the role of the field named `key`.

    `is_file_scalar` says that the value is a scalar outside every node, edge and table row. Nothing else can be
    FILE_METADATA.
    """
    normalized_key = normalize_key(key)
    for role, pattern in _ROLE_PATTERNS.items():
        if (is_file_scalar or role is not FieldRole.FILE_METADATA) and pattern.fullmatch(normalized_key):
            return role
    return FieldRole.OTHER


def normalize_key(key: str) -> str:
    """Return `key` in snake case."""
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower()


def iter_node_ids(nodes: Iterable[Node]) -> Iterator[str]:
    return map(itemgetter("id"), nodes)


def filter_nodes_by_id(nodes: Sequence[Node], ids: Collection[str]) -> list[Node]:
    """Return the nodes whose id is in `ids`. The loop runs in C, as any pass over a whole store should."""
    if not ids:
        return []
    return list(compress(nodes, map(ids.__contains__, iter_node_ids(nodes))))


def is_node(record: Node) -> bool:
    return ("id" in record or "node_id" in record) and not NODE_KEYS.isdisjoint(record)


def normalize_node_keys(node: Node) -> Node:
    """Return `node` with the canonical keys that rules and findings use, and with its id as a string."""
    if not _KEY_ALIAS_PATTERNS.keys() <= node.keys() and (canonical_keys := get_canonical_key_map(tuple(node))):
        node = {canonical_keys.get(key, key): value for key, value in node.items()}
    if type(node.get("id")) is str:
        return node
    return node | {"id": get_field_text(node, "id")}


@lru_cache(maxsize=256)
def get_canonical_key_map(keys: tuple[str, ...]) -> dict[str, str]:
    """Map the first alias in `keys` of each missing canonical key to that canonical key."""
    canonical_keys = {}
    for canonical_key, alias_pattern in _KEY_ALIAS_PATTERNS.items():
        if canonical_key not in keys and (alias := next(filter(alias_pattern.fullmatch, keys), None)):
            canonical_keys[alias] = canonical_key
    return canonical_keys


def find_tombstone_key(node: Node, permanent_only: bool = False) -> str | None:
    """Return the key that marks `node` as deleted or, unless `permanent_only`, as archived or hidden."""
    if _UNCOMMON_MARKER_KEYS.isdisjoint(node) and type(node.get("tags")) is not list:
        return None  # the fast path, which nearly every node takes
    marker_keys = _PERMANENT_MARKER_KEYS if permanent_only else _MARKER_KEYS
    states = _DELETED_STATES if permanent_only else _DELETED_OR_HIDDEN_STATES
    for key in sorted(node.keys() & marker_keys):
        if _is_marker_set(key, node[key], states):
            return key
    return None


def _is_marker_set(key: str, value: Any, states: Collection[str]) -> bool:
    if key in _STATE_KEYS:
        words = value if isinstance(value, list) else [value]
        return any(isinstance(word, str) and word.lower() in states for word in words)
    if key in _LIVENESS_KEYS:
        return value is False
    return bool(value) and value not in ("false", "0", -1)


def get_field_text(node: Node, key: str) -> str:
    value = node.get(key)
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value)


def get_node_type(node: Node) -> str:
    return get_field_text(node, "node_type") or get_field_text(node, "type")


def has_public_label(node: Node) -> bool:
    """Return whether the label is known not to quote the content, from which a runtime may derive it."""
    label = get_field_text(node, "label")
    content = get_field_text(node, "content")
    if IDENTIFIER_PATTERN.fullmatch(label):
        return label != content.strip()
    if not content:
        return False  # there is no content to compare the label with
    label = _normalize_text(label)
    content = _normalize_text(content)
    offsets = range(max(len(label) - _MIN_QUOTATION_LENGTH, 0) + 1)
    return not any(label[offset : offset + _MIN_QUOTATION_LENGTH] in content for offset in offsets)


def _normalize_text(text: str) -> str:
    return " ".join(text.lower().split()).rstrip(".…")


def is_telemetry(node: Node) -> bool:
    return get_node_type(node) in ("Telemetry", "InternalStateEvent")


def get_creation_time(node: Node) -> float | None:
    return parse_timestamp(node.get("created_at"))


def parse_timestamp(value: Any) -> float | None:
    """Return seconds since 1970 for a number of seconds, ms, µs or ns, or for ISO 8601 text. Otherwise return None."""
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        try:
            parsed = datetime.fromisoformat(str(value))
        except ValueError:
            return None
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    for scale in _TIME_UNITS_PER_SECOND:
        if 0 <= number / scale < _MAX_EPOCH_SECONDS:
            return number / scale
    return None
