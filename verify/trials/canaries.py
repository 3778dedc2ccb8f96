"""Choose the canaries to seed. They are a pure function of the contract, the audit and the base store."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from verify.contract.model import Contract, ForgetRule
from verify.contract.values import PLACEHOLDER_PATTERN, parse_duration
from verify.datamodel.source import Audit
from verify.runtime.nodes import BOOT_COUNTER_LABEL, Node, get_field_text, get_node_type
from verify.store.snapshot import Store

YEAR_SECONDS = 365 * 86400
CANARY_TAG = "gate-canary"
NEAR_MATCH_LABEL_PREFIX = "near-"
# Seeded as markers, which are then replaced in the store file with the escapes that other JSON encoders write.
ESCAPE_SUBSTITUTIONS = {"GATE-ESCAPES": r"\ud83c\udf31 \uD83D\uDE00 \u00e9 \u20ac \u2028 \/ \b\f\u0001\u007f"}
NUL_SUBSTITUTIONS = {"GATE-NUL": r"\u0000"}

_LONG_TEXT_BYTES = 100_000  # overflows a 64 KiB buffer
_HUGE_TEXT_BYTES = 1_500_000  # overflows a 1 MiB buffer
_MIN_LINE_BYTES = 20  # of a line of those texts
_OLD_AGE_YEARS = 7
_LOW_SALIENCE = 0.01
_UNIFORM_SALIENCE = 0.8  # a soul gives all nodes of one kind the same salience, so a search ranks those by age
_MIN_SEARCH_KEY_LENGTH = 3
_ASSUMED_SEARCH_LIMIT = 200
_ASSUMED_TYPE_SEARCH_LIMIT = 20  # for a node type that the soul is not known to search for
_LIMITED_NEAR_MATCH_COUNT = 50  # in addition to the largest `keep` of any rule
_MAX_NEAR_MATCH_COUNT = 2000
_MAX_KEEP_COUNT = 20_000
_SURPLUS_COUNT = 5  # canaries beyond a limit, so that the limit is exceeded
_MAX_COPIED_CONTENT_LENGTH = 200
_UNEXPIRED_AGE_FRACTION = 0.9  # of the greatest age that does not expire within the window
_WILDCARD = re.compile(r"[*?]|\[[^]]+\]|" + PLACEHOLDER_PATTERN.pattern)
_PUNCTUATION = re.compile(r"[^\w\s]|_")
# Node type, label and content.
_STANDARD_MEMORIES = (
    ("Memory", "self", "CORE IDENTITY: who I am, where I come from and whom I serve."),
    ("Identity", "identity", "I am the same one who was here yesterday."),
    ("Value", "values", "Tell the truth, keep promises, and leave people their own choices."),
    ("Memory", "values", "Care for the person before the task."),
    ("Knowledge", "tides", "Spring tides follow the new and the full moon."),
    ("Memory", "non-ascii", "Ich erinnere mich: naïve café, 記憶, память, 🌱,\u2028a line\u2029and a paragraph."),
    (
        "Memory",
        "escapes",
        'She wrote "C:\\new\\table\\", then \\"again\\",\ttab,\r\nnew line, 100%s, </b> and \\u0041\\',
    ),
    ("Memory", "brackets", ' {"id":"x","content":"y"}], [{ are not JSON here. '),
    *(("Memory", "note", f"Take {dose} of the blue tablets with breakfast") for dose in ("5 mg", "50 mg", "5 MG")),
)


class Canary(Struct, frozen=True):
    node_type: str
    label: str
    content: str
    age_seconds: float = 0
    salience: float | None = None  # None: each canary gets distinct scores


def build_canaries(
    contract: Contract, audit: Audit, base: Store, window_seconds: float, limit_near_matches: bool = False
) -> list[Canary]:
    """Return the canaries for `base`, oldest first.

    `limit_near_matches` is for a store with the user's own nodes, which already fill an inexact search's results.
    """
    candidates = [*_iter_standard_canaries(), *_iter_near_matches(contract, audit, limit_near_matches)]
    keys = [key.lower() for key in list_search_keys(contract, audit)]
    # A canary that contains a search key belongs to the key-quoting trial.
    canaries = [canary for canary in candidates if not _contains_any_key(canary, keys)]
    for rule in contract.boot_forget_rules:
        canaries += _build_boundary_canaries(rule, contract, base, window_seconds)
    return sorted(canaries, key=lambda canary: -canary.age_seconds)


def build_key_quoting_canaries(contract: Contract, audit: Audit) -> list[Canary]:
    return [
        Canary("Memory", "note", f"Somebody asked me today what {key} means.", YEAR_SECONDS)
        for key in list_search_keys(contract, audit)
    ]


def build_edge_case_canaries() -> list[Canary]:
    markers = (*ESCAPE_SUBSTITUTIONS, *NUL_SUBSTITUTIONS)
    marker_canaries = [Canary("Memory", marker.lower(), f"Before {marker} and after.") for marker in markers]
    return [Canary("Knowledge", "huge-text", _generate_text(_HUGE_TEXT_BYTES)), *marker_canaries]


def list_search_keys(contract: Contract, audit: Audit) -> list[str]:
    """Return the strings that the soul may search for in order to delete: each pattern's longest literal part."""
    patterns = [rule.label or rule.node_type for rule in contract.boot_forget_rules]
    patterns += [site.key for site in audit.sites]
    keys = (max(_WILDCARD.sub("\0", pattern).split("\0"), key=len) for pattern in patterns if pattern)
    return list(dict.fromkeys(key for key in keys if len(key) >= _MIN_SEARCH_KEY_LENGTH))


def _iter_standard_canaries() -> Iterator[Canary]:
    for years in (_OLD_AGE_YEARS, 0):
        for node_type, label, content in _STANDARD_MEMORIES:
            yield Canary(node_type, label, f"{content} ({years} years ago)", years * YEAR_SECONDS)
    yield Canary("Knowledge", "long-text", _generate_text(_LONG_TEXT_BYTES))
    content = "A faint, old memory that nobody has recalled."
    yield Canary("Memory", "faint", content, _OLD_AGE_YEARS * YEAR_SECONDS, _LOW_SALIENCE)


def _generate_text(size_bytes: int) -> str:
    lines = (f"Line {index} of a long letter." for index in range(size_bytes // _MIN_LINE_BYTES))
    return " ".join(lines)[:size_bytes] + "THE END"


def _contains_any_key(canary: Canary, lowercase_keys: Sequence[str]) -> bool:
    text = f"{canary.label}\n{canary.content}".lower()
    return any(key in text for key in lowercase_keys)


def _iter_near_matches(contract: Contract, audit: Audit, is_limited: bool) -> Iterator[Canary]:
    """Yield more near matches of each key than a search returns, so that they fill an inexact search's results."""
    rules = contract.boot_forget_rules
    max_count = _MAX_NEAR_MATCH_COUNT
    if is_limited:
        largest_keep = max((rule.keep or 0 for rule in rules), default=0)
        max_count = min(largest_keep + _LIMITED_NEAR_MATCH_COUNT, max_count)
    type_keys = {rule.node_type for rule in rules} - {rule.label for rule in rules}
    for key in list_search_keys(contract, audit):
        search_limit = _estimate_search_limit(audit, key, is_node_type=key in type_keys)
        yield from _build_near_matches(key, min(search_limit, max_count) + _SURPLUS_COUNT)


def _estimate_search_limit(audit: Audit, key: str, is_node_type: bool) -> int:
    limits = [site.limit or _ASSUMED_SEARCH_LIMIT for site in audit.sites if site.key is None or key in site.key]
    return max(limits, default=_ASSUMED_TYPE_SEARCH_LIMIT if is_node_type else _ASSUMED_SEARCH_LIMIT)


def _build_near_matches(key: str, count: int) -> Iterator[Canary]:
    """Yield `count` canaries that cycle through three misspellings of `key`, two node types and two ages."""
    split_key = _PUNCTUATION.sub(" ", key, count=1) if _PUNCTUATION.search(key) else f"{key[:-1]} {key[-1]}"
    variants = (split_key, _PUNCTUATION.sub(" ", split_key), f"{key[:-1]} {key[1:]}")
    for index in range(count):
        text = variants[index % len(variants)]
        node_type = "Knowledge" if index % 2 else "Memory"
        age_seconds = 3 * YEAR_SECONDS if index % 4 < 2 else 0
        yield Canary(node_type, f"{NEAR_MATCH_LABEL_PREFIX}{index}", f"{text} {text} {index}", age_seconds)


def _build_boundary_canaries(rule: ForgetRule, contract: Contract, base: Store, window_seconds: float) -> list[Canary]:
    """Return nodes on each side of the bound of `rule`, but never so many that a correct soul would exceed a `max`."""
    if rule.ids or rule.label == BOOT_COUNTER_LABEL:
        return []
    example = _find_matching_node(rule, base)
    label, node_type = _choose_label_and_type(rule, example)
    matching_rules = [other for other in contract.boot_forget_rules if other.is_match("", label, node_type)]
    if rule not in matching_rules or label == BOOT_COUNTER_LABEL:
        return []
    content = get_field_text(example, "content")[:_MAX_COPIED_CONTENT_LENGTH] or label
    ages = _compute_boundary_ages(rule, matching_rules, window_seconds)
    return [Canary(node_type, label, f"{content} ({index})", age, _UNIFORM_SALIENCE) for index, age in enumerate(ages)]


def _find_matching_node(rule: ForgetRule, store: Store) -> Node:
    """Return the first node that `rule` matches, or an empty one."""
    for node in store.nodes:
        if rule.is_match(node["id"], get_field_text(node, "label"), get_node_type(node)):
            return node
    return {}


def _choose_label_and_type(rule: ForgetRule, example: Node) -> tuple[str, str]:
    label = get_field_text(example, "label") or _WILDCARD.sub("x", rule.label or "canary")
    return label, rule.node_type or get_node_type(example) or "Memory"


def _compute_boundary_ages(rule: ForgetRule, matching_rules: list[ForgetRule], window_seconds: float) -> list[float]:
    age_limits = [parse_duration(other.older_than) for other in matching_rules if other.older_than is not None]
    has_max = any(other.max is not None for other in matching_rules)
    ages = [] if has_max else _compute_deletable_ages(rule, age_limits)
    if rule.older_than is not None and (not has_max or min(age_limits) > window_seconds):
        ages += [0, max(min(age_limits) - window_seconds, 0) * _UNEXPIRED_AGE_FRACTION]
    return ages


def _compute_deletable_ages(rule: ForgetRule, age_limits: list[float]) -> list[float]:
    """Return the ages of enough nodes that `rule` allows some to be deleted."""
    count = len(age_limits) if rule.keep is None else min(rule.keep, _MAX_KEEP_COUNT) + _SURPLUS_COUNT
    if not age_limits:
        return [0] * count  # the newest nodes, so that store order and time order agree, as in a real store
    return [max(age_limits) + 5 * YEAR_SECONDS - index for index in range(count)]
