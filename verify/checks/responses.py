"""Classify an HTTP response as a success, a failure, or neither. Every check of an acknowledgement uses this."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from http import HTTPStatus
from typing import Any

from verify.contract.values import is_write_request
from verify.datamodel.history import HttpExchange

# Flags that state the outcome of the whole request.
_SUCCESS_FLAGS = ("ok", "success")
# Flags that state whether the data was taken. False beside a true success flag contradicts it.
_PERSISTENCE_FLAGS = ("stored", "saved", "accepted")
# Flags that state which branch of an upsert ran. One of them is false in every successful upsert.
_BRANCH_FLAGS = ("created", "updated")
_FAILURE_TEXT = re.compile(
    r"\W*(error|reject|refus|fail|invalid|denied|too[ _-]|not[ _-]|bad[ _-]|missing)", re.IGNORECASE
)
_SUCCESS_WORDS = ("ok", "success")
_FAILURE_TEXT_BYTES = 20  # enough for any word in _FAILURE_TEXT


class ResponseClass(Enum):
    OK = auto()
    FAILED = auto()
    INDETERMINATE = auto()  # no complete response arrived, or it contradicts itself


def classify_response(exchange: HttpExchange) -> ResponseClass:
    """Return what the response in `exchange` tells a client. Souls also refuse requests with status 200."""
    if exchange.status is None:
        return ResponseClass.INDETERMINATE
    if not HTTPStatus.OK <= exchange.status < HTTPStatus.MULTIPLE_CHOICES:
        return ResponseClass.FAILED
    if isinstance(exchange.json, dict) and exchange.json:
        return _classify_json_object(exchange.json)
    prefix = exchange.body[:_FAILURE_TEXT_BYTES].decode(errors="replace")
    return ResponseClass.FAILED if _FAILURE_TEXT.match(prefix) else ResponseClass.OK


def is_acknowledged_write(exchange: HttpExchange) -> bool:
    """Return whether the request may write and its response is OK."""
    return is_write_request(exchange.route.request) and classify_response(exchange) is ResponseClass.OK


def is_error_reply(exchange: HttpExchange) -> bool:
    """Return whether the response states an error explicitly, which is what the contract's expectations test.

    This is narrower than FAILED, since a read may correctly answer `{"saved": false}` or `{"status": "missing"}`.
    """
    body = exchange.json if isinstance(exchange.json, dict) else {}
    return (exchange.status or 0) >= HTTPStatus.BAD_REQUEST or _has_error_field(body)


def _classify_json_object(body: Mapping[str, Any]) -> ResponseClass:
    if _states_failure(body):
        return ResponseClass.FAILED
    has_positive_flag = _states_success(body) or _has_flag(body, _PERSISTENCE_FLAGS + _BRANCH_FLAGS, True)
    if _has_flag(body, _PERSISTENCE_FLAGS, False):
        return ResponseClass.INDETERMINATE if has_positive_flag else ResponseClass.FAILED
    if has_positive_flag:
        return ResponseClass.OK
    return ResponseClass.FAILED if _implies_failure(body) else ResponseClass.OK


def _states_failure(body: Mapping[str, Any]) -> bool:
    if _has_error_field(body) or body.get("errors") or body.get("success") is False:
        return True
    return bool(_FAILURE_TEXT.match(str(body.get("status"))))


def _implies_failure(body: Mapping[str, Any]) -> bool:
    """Return whether `body`, which has no true flag, is a refusal. With one, `result` may be the user's text."""
    if _FAILURE_TEXT.match(str(body.get("result"))):
        return True
    return _has_flag(body, _BRANCH_FLAGS, False) and not body.get("id")


def _has_error_field(body: Mapping[str, Any]) -> bool:
    return bool(body.get("error")) or body.get("ok") is False


def _states_success(body: Mapping[str, Any]) -> bool:
    return _has_flag(body, _SUCCESS_FLAGS, True) or str(body.get("status")).lower() in _SUCCESS_WORDS


def _has_flag(body: Mapping[str, Any], keys: tuple[str, ...], value: bool) -> bool:
    return any(body.get(key) is value for key in keys)
