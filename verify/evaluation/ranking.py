"""Extract the ranked ids from a recall reply. An unrecognized reply is an error, never an empty ranking."""

from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import msgspec

from verify.checks.responses import is_error_reply
from verify.contract.json_path import MISSING_FIELD, get_field_at_path
from verify.contract.model import RecallTable
from verify.datamodel.history import HttpExchange

_LIST_KEYS = ("results", "nodes", "hits", "items", "memories", "matches", "ids", "data", "result")
_DIAGNOSTIC_KEYS = ("errors", "warnings")
_ID_PATHS = ("id", "node_id", "node.id", "memory.id")
_ERROR_STATUS_WORDS = ("error", "fail", "failed", "failure")
_MAX_ENVELOPE_DEPTH = 3  # nested objects around the list


class RankingParseError(Exception):
    """The message gives the reason. It never quotes the reply, which may contain memories."""


def extract_ranked_ids(exchange: HttpExchange, recall: RecallTable) -> list[str]:
    if exchange.error:
        raise RankingParseError(exchange.error)
    if not HTTPStatus.OK <= (exchange.status or 0) < HTTPStatus.MULTIPLE_CHOICES:
        raise RankingParseError(f"the status is {exchange.status}, expected 2xx")
    # classify_response would reject valid rankings, such as ["missing-sock"] or {"status": "not_found", "ids": []}.
    if is_error_reply(exchange):
        raise RankingParseError(f"the reply reports an error despite status {exchange.status}")
    _reject_error_envelope(exchange, exchange.json)
    if recall.results:
        items = get_field_at_path(exchange.json, recall.results)
        missing_list_message = f"the reply has no list at `{recall.results}`"
    else:
        items = _unwrap_envelopes(exchange)
        missing_list_message = "the reply is not a list, or an object that contains one; set [recall] results"
    if not isinstance(items, list):
        raise RankingParseError(missing_list_message)
    return [_extract_item_id(item, recall.id) for item in items]


def iter_reply_node_ids(reply: Any) -> Iterator[str]:
    """Yield the id of every node at any depth of `reply`, such as a neighbour nested in a hit."""
    pending = [reply]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield from (str(value[key]) for key in ("id", "node_id") if isinstance(value.get(key), str | int))
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _reject_error_envelope(exchange: HttpExchange, envelope: Any) -> None:
    """Raise RankingParseError if `envelope`, the body of `exchange` or an object inside it, reports an error."""
    if not isinstance(envelope, dict):
        return
    if (
        is_error_reply(msgspec.structs.replace(exchange, json=envelope))
        or envelope.get("errors")
        or envelope.get("success") is False
        or str(envelope.get("status")).lower() in _ERROR_STATUS_WORDS
    ):
        raise RankingParseError("the reply reports an error")


def _unwrap_envelopes(exchange: HttpExchange) -> Any:
    """Return the value inside the objects that wrap the ranking, or MISSING_FIELD if its key is absent or ambiguous."""
    value = exchange.json
    for _ in range(_MAX_ENVELOPE_DEPTH):
        if not isinstance(value, dict):
            break
        _reject_error_envelope(exchange, value)
        keys = _find_candidate_keys(value)
        if len(keys) != 1:
            return MISSING_FIELD
        value = value[keys[0]]
    return value


def _find_candidate_keys(envelope: dict[str, Any]) -> list[str]:
    conventional_keys = [key for key in _LIST_KEYS if key in envelope and not isinstance(envelope[key], int | float)]
    if conventional_keys:
        return conventional_keys
    return [key for key, value in envelope.items() if isinstance(value, list) and key not in _DIAGNOSTIC_KEYS]


def _extract_item_id(item: Any, id_path: str | None) -> str:
    if id_path:
        candidates = [get_field_at_path(item, id_path)]
    else:
        candidates = [item, *(get_field_at_path(item, path) for path in _ID_PATHS)]
    for candidate in candidates:
        if type(candidate) in (str, int) and candidate != "":
            return str(candidate)
    if id_path:
        raise RankingParseError(f"an item of the reply has no `{id_path}`")
    raise RankingParseError("an item of the reply has no id; set [recall] id")
