"""Check one response: whether it comes from a route that exists, and whether it meets the route's expectations."""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from verify.checks.responses import is_error_reply
from verify.contract.json_path import MISSING_FIELD, get_field_at_path, is_empty_value
from verify.contract.model import Route
from verify.contract.values import parse_request
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import HttpExchange

_MAX_QUOTED_VALUE_LENGTH = 80
_PATH_MARKER = "\0"  # replaces the request's path where a response echoes it
_MAX_UNKNOWN_PATH_BODY_BYTES = 1 << 16  # a larger response is real data

type _PublicPredicate = Callable[[str], bool]
type _JsonPath = tuple[str | int, ...]


class FailedExpectation(NamedTuple):
    code: FindingCode
    description: str
    detail: Hashable = ()  # the values that `description` shows


def is_unknown_path_reply(exchange: HttpExchange, unknown_path_probes: Sequence[HttpExchange]) -> bool:
    """Return whether `exchange` got the response of the `unknown_path_probes` that have the same method."""
    method = parse_request(exchange.route.request)[0]
    probes = [probe for probe in unknown_path_probes if parse_request(probe.route.request)[0] == method]
    if not probes or len(exchange.body) > _MAX_UNKNOWN_PATH_BODY_BYTES:
        return False
    if any(probe.status != exchange.status for probe in probes):
        return False
    return _matches_sample_bodies(_mask_path(exchange), _mask_path(probes[0]), _mask_path(probes[-1]))


def has_echoed_path(exchange: HttpExchange) -> bool:
    _, target = parse_request(exchange.route.request)
    return target.partition("?")[0].encode() in exchange.body


def is_error_expected(route: Route) -> bool:
    return route.refused or (route.status or 0) >= HTTPStatus.BAD_REQUEST


def has_body_expectations(route: Route) -> bool:
    return bool(route.fields or route.equals or route.contains)


def has_explicit_expectations(route: Route) -> bool:
    return bool(route.status or route.refused or route.excludes) or has_body_expectations(route)


def find_failed_expectations(
    exchange: HttpExchange, previous_exchange: HttpExchange | None, is_public: _PublicPredicate = lambda text: False
) -> Iterator[FailedExpectation]:
    """Yield each expectation of the route that `exchange` fails. A value is quoted only if `is_public` accepts it."""
    yield from _find_status_failure(exchange, is_public)
    yield from _find_field_failures(exchange, is_public)
    yield from _find_substring_failures(exchange, is_public)
    if exchange.route.differs and previous_exchange and _strip_echo(exchange) == _strip_echo(previous_exchange):
        yield FailedExpectation(FindingCode.ROUTE_SAME_ANSWER, "the reply equals the previous one, and must differ")


def iter_json_leaves(value: Any, path: _JsonPath = ()) -> Iterator[tuple[_JsonPath, Any]]:
    """Yield the path and the value of each string, number and boolean in the JSON `value`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iter_json_leaves(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from iter_json_leaves(item, (*path, index))
    elif value is not None:
        yield path, value


def _find_status_failure(exchange: HttpExchange, is_public: _PublicPredicate) -> Iterator[FailedExpectation]:
    route = exchange.route
    status = exchange.status or 0
    if route.refused and not _is_refusal(exchange):
        yield FailedExpectation(FindingCode.ROUTE_NOT_REFUSED, f"expected a refusal, got status {status}", status)
    elif not _is_expected_status(route, status):
        expected = route.status or "2xx"
        yield FailedExpectation(
            FindingCode.ROUTE_STATUS, f"expected status {expected}, got {status}", (expected, status)
        )
    elif is_error_reply(exchange) and not (is_error_expected(route) or has_body_expectations(route)):
        yield _describe_error_reply(exchange.json.get("error"), is_public)


def _is_refusal(exchange: HttpExchange) -> bool:
    return is_error_reply(exchange) and (exchange.status or 0) < HTTPStatus.INTERNAL_SERVER_ERROR


def _is_expected_status(route: Route, status: int) -> bool:
    if route.status:
        return status == route.status
    return route.refused or HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES


def _describe_error_reply(error: object, is_public: _PublicPredicate) -> FailedExpectation:
    if isinstance(error, str) and is_public(error):
        return FailedExpectation(FindingCode.ROUTE_ERROR, f"the reply reports an error: {error}", error)
    return FailedExpectation(FindingCode.ROUTE_ERROR, "the reply reports an error")


def _find_field_failures(exchange: HttpExchange, is_public: _PublicPredicate) -> Iterator[FailedExpectation]:
    for path in exchange.route.fields:
        if is_empty_value(get_field_at_path(exchange.json, path)):
            yield FailedExpectation(FindingCode.ROUTE_FIELD, f"the field {path} is missing or empty", path)
    for path, expected in exchange.route.equals.items():
        actual = get_field_at_path(exchange.json, path)
        if _matches_value(expected, actual):
            continue
        expected_text = _quote_value(expected, is_public, "the value in `equals`")
        actual_text = "no such field" if actual is MISSING_FIELD else _quote_value(actual, is_public, "another value")
        description = f"{path}: expected {expected_text}, got {actual_text}"
        yield FailedExpectation(FindingCode.ROUTE_EQUALS, description, (path, expected_text, actual_text))


def _find_substring_failures(exchange: HttpExchange, is_public: _PublicPredicate) -> Iterator[FailedExpectation]:
    route = exchange.route
    body_texts = _list_body_encodings(exchange) if route.contains or route.excludes else []
    for substring in _convert_to_tuple(route.contains):
        if not any(substring in text for text in body_texts):
            quoted_text = _quote_value(substring, is_public, "the text in `contains`")
            yield FailedExpectation(
                FindingCode.ROUTE_CONTAINS, f"the reply does not contain {quoted_text}", quoted_text
            )
    for substring in _convert_to_tuple(route.excludes):
        if any(substring in text for text in body_texts):
            quoted_text = _quote_value(substring, is_public, "the text in `excludes`")
            yield FailedExpectation(FindingCode.ROUTE_EXCLUDES, f"the reply contains {quoted_text}", quoted_text)


def _list_body_encodings(exchange: HttpExchange) -> list[str]:
    """Return the body as sent, re-encoded, and as decoded leaves, since a soul may escape any character."""
    return [
        exchange.body.decode(errors="replace"),
        json.dumps(exchange.json, ensure_ascii=False),
        *(str(leaf) for _, leaf in iter_json_leaves(exchange.json)),
    ]


def _convert_to_tuple(texts: str | tuple[str, ...]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else texts


def _quote_value(value: Any, is_public: _PublicPredicate, replacement: str) -> str:
    """Return `value` as shortened JSON, or `replacement` if it is private."""
    encoded = json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, bool | None) and not is_public(value if isinstance(value, str) else encoded):
        return replacement
    if len(encoded) > _MAX_QUOTED_VALUE_LENGTH:
        return encoded[:_MAX_QUOTED_VALUE_LENGTH] + "..."
    return encoded


def _matches_value(expected: Any, actual: Any) -> bool:
    """Return whether `actual` equals `expected`. An object may have extra fields, and a boolean is not a number."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return all(_matches_value(value, get_field_at_path(actual, key)) for key, value in expected.items())
    return bool(expected == actual) and isinstance(expected, bool) == isinstance(actual, bool)


def _matches_sample_bodies(body: Any, first_sample: Any, second_sample: Any) -> bool:
    """Return whether `body` equals the samples, except for what varies between them."""
    if isinstance(first_sample, dict) and isinstance(second_sample, dict) and isinstance(body, dict):
        if body.keys() != first_sample.keys():
            return False
        return all(body[key] == first_sample[key] for key in _list_constant_keys(first_sample, second_sample))
    if body == first_sample:
        return True
    return first_sample != second_sample and _mask_numbers(body) == _mask_numbers(first_sample)


def _list_constant_keys(first_sample: dict[str, Any], second_sample: dict[str, Any]) -> list[str]:
    """Return the keys whose value is the same in both samples, and does not echo the path."""
    constant_keys = []
    for key, value in first_sample.items():
        has_path = _PATH_MARKER in str(value).replace("\\x00", _PATH_MARKER)  # `str` escapes it in a nested value
        if value == second_sample.get(key) and not has_path:
            constant_keys.append(key)
    return constant_keys


def _mask_numbers(value: Any) -> str:
    return re.sub(r"\w*\d\w*", "0", str(value))


def _mask_path(exchange: HttpExchange) -> Any:
    """Return the JSON object or the text of the response, with each echo of the request's path masked."""
    _, target = parse_request(exchange.route.request)
    encodings = []
    for path in (target, target.partition("?")[0]):
        encodings += [path, quote(path, "/?=&%+"), unquote(path)]
    body = exchange.json if isinstance(exchange.json, dict) else exchange.body.decode(errors="replace")
    return _mask_substrings(body, encodings)


def _mask_substrings(value: Any, substrings: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {key: _mask_substrings(item, substrings) for key, item in value.items()}
    if isinstance(value, str):
        for substring in substrings:
            value = value.replace(substring, _PATH_MARKER)
    return value


def _strip_echo(exchange: HttpExchange) -> Any:
    """Return the response without the fields that echo the request, which do not make two results differ."""
    if not isinstance(exchange.json, dict):
        return exchange.body
    query = unquote(exchange.route.request.partition("?")[2].replace("+", " "))
    request_text = query + json.dumps(exchange.route.json, default=str)
    return {
        key: value
        for key, value in exchange.json.items()
        if isinstance(value, dict | list) or str(value) not in request_text
    }
