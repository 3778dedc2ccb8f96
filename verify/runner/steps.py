"""Send a scenario's step, with its placeholders replaced by the values that earlier steps saved."""

import glob
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from verify.contract.json_path import get_field_at_path, is_empty_value
from verify.contract.model import Contract, ForgetRule, Route, Step
from verify.contract.values import (
    PLACEHOLDER_PATTERN,
    count_common_path_segments,
    extract_credentials,
    is_write_request,
    parse_request,
    substitute_placeholders,
)
from verify.datamodel.history import HttpExchange, SentRequest
from verify.datamodel.trial import SendRequest
from verify.runner.session import BootSession

_UNSAFE_PATH_CHARACTER = re.compile(r"[#\x00-\x1f\x7f]")
_POLL_SECONDS = 0.002
_SMALL_STORE_BYTES = 2 << 20  # a smaller store is so cheap to dump that each explored read gets its own interval
_JSON_FIELDS = ("json", "equals")  # the fields of a step in which a placeholder keeps its value's type
_TEXT_FIELDS = ("headers", "contains", "excludes", "names", "stores")


def send_step(session: BootSession, action: SendRequest, saved_values: dict[str, Any]) -> bool:
    """Send `action.step` and add what it saves to `saved_values`. Return whether the next step can be sent."""
    step = action.step
    contract = session.soul_build.contract
    resolved_steps = _resolve_steps(contract, step, saved_values, repetition=1)
    session.sample_unknown_paths(
        resolved for resolved in resolved_steps if session.start.traces_comparisons or not resolved.explore
    )
    request_rules = _collect_request_rules(contract, resolved_steps)
    needs_own_interval = bool(request_rules) or _needs_own_interval(session, step)
    if needs_own_interval and not session.is_dump_current:
        session.dump_store()
    sent_requests, has_failed = _send_repetitions(session, action, resolved_steps, saved_values)
    saved_texts = _convert_to_texts(saved_values)
    sent_requests[-1] = replace(sent_requests[-1], required_node_ids=substitute_placeholders(step.keeps, saved_texts))
    session.record_sent_requests(sent_requests)
    if needs_own_interval:
        session.dump_store((*_resolve_step_rules(step, saved_texts), *request_rules), step.may_change)
    return step.explore or not has_failed


def _list_concurrent_steps(step: Step) -> list[Step]:
    return [step, step.meanwhile] if step.meanwhile else [step]


def _convert_to_texts(values: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items()}


def _collect_request_rules(contract: Contract, steps: list[Step]) -> list[ForgetRule]:
    return [rule for step in steps for rule in contract.get_request_forget_rules(step.request)]


def _needs_own_interval(session: BootSession, step: Step) -> bool:
    """Return whether memory must be dumped before and after `step`, so that a change can be attributed to it."""
    if is_write_request(step.request) or step.forget or step.keeps or step.may_change or step.meanwhile:
        return True
    return step.explore and len(session.trial.initial_state.data or b"") < _SMALL_STORE_BYTES


def _send_repetitions(
    session: BootSession, action: SendRequest, resolved_steps: list[Step], saved_values: dict[str, Any]
) -> tuple[list[SentRequest], bool]:
    """Send the step `repeat` times, starting with `resolved_steps`. Return the requests, and whether one failed."""
    step = action.step
    sent_requests: list[SentRequest] = []
    for repetition in range(1, step.repeat + 1):
        if repetition > 1:
            resolved_steps = _resolve_steps(session.soul_build.contract, step, saved_values, repetition)
        if step.meanwhile:
            exchanges = _send_concurrently(session, *resolved_steps)
        else:
            exchanges = [session.send_request(resolved_steps[0])]
        has_failed = False
        for declared_step, exchange in zip(_list_concurrent_steps(step), exchanges, strict=True):
            missing_fields = _save_response_fields(declared_step, exchange, saved_values)
            sent_requests.append(SentRequest(action.step_number, declared_step, exchange, missing_fields))
            if exchange.error or missing_fields:
                has_failed = True
        if has_failed:
            return sent_requests, True
    return sent_requests, False


def _save_response_fields(step: Step, exchange: HttpExchange, saved_values: dict[str, Any]) -> tuple[str, ...]:
    """Add the fields that `step.save` names to `saved_values`. Return the paths of those that are missing or empty."""
    missing_paths = []
    for name, path in step.save.items():
        value = get_field_at_path(exchange.json, path)
        if is_empty_value(value):
            missing_paths.append(path)
        else:
            saved_values[name] = value
    return tuple(missing_paths)


def _send_concurrently(session: BootSession, first_step: Step, second_step: Step) -> list[HttpExchange]:
    """Suspend `first_step` at a file call while `second_step` runs until it ends or correctly blocks on a lock."""
    process = session.process
    second_request_sent = threading.Event()
    with ThreadPoolExecutor(2) as executor:
        with process.suspend_next_file_call(first_step.held_at):
            first_future = executor.submit(session.send_request, first_step)
            while not (process.wait_until(lambda: process.suspended_call, _POLL_SECONDS) or first_future.done()):
                pass
            second_future = executor.submit(session.send_request, second_step, second_request_sent.set)
            while not (second_request_sent.wait(_POLL_SECONDS) or second_future.done()):
                pass
            session.virtual_clock.wait_until_idle()
        return [first_future.result(), second_future.result()]


def _resolve_steps(contract: Contract, step: Step, saved_values: dict[str, Any], repetition: int) -> list[Step]:
    """Return `step` and its `meanwhile` step with placeholders replaced. `{n}` is `repetition`."""
    values = saved_values | {"n": str(repetition)}
    return [_resolve_step(contract, declared_step, values) for declared_step in _list_concurrent_steps(step)]


def _resolve_step(contract: Contract, step: Step, values: dict[str, Any]) -> Step:
    texts = _convert_to_texts(values)
    if step.explore:
        step = _add_credentials(contract, step, texts)
    path_texts = {
        name: _escape_for_path(texts[name]) for name in PLACEHOLDER_PATTERN.findall(step.request) if name in texts
    }
    return replace(
        step,
        request=substitute_placeholders(step.request, path_texts),
        **{field: substitute_placeholders(getattr(step, field), values) for field in _JSON_FIELDS},
        **{field: substitute_placeholders(getattr(step, field), texts) for field in _TEXT_FIELDS},
    )


def _escape_for_path(text: str) -> str:
    return _UNSAFE_PATH_CHARACTER.sub(lambda match: quote(match[0]), text)


def _add_credentials(contract: Contract, step: Step, texts: dict[str, str]) -> Step:
    """Add the contract's headers and tokens to `step`. For each name, the route with the closest path wins."""
    target = parse_request(step.request)[1]
    headers: dict[str, Any] = {}
    query: dict[str, Any] = {}
    body: dict[str, Any] = {}
    routes = sorted(
        filter(_may_have_credentials, contract.success_routes),
        key=lambda route: count_common_path_segments(parse_request(route.request)[1], target),
    )
    for route in routes:
        headers |= _filter_resolvable(route.headers, texts)
        query |= _filter_resolvable(extract_credentials(_parse_raw_query(route.request)), texts)
        body |= _filter_resolvable(extract_credentials(route.json), texts)
    query_suffix = "".join(f"&{name}={value}" for name, value in query.items() if f"{name}=" not in target)
    if "?" not in target:
        query_suffix = query_suffix.replace("&", "?", 1)
    return replace(
        step,
        request=step.request + query_suffix,
        headers=headers | step.headers,
        json=body | step.json if isinstance(step.json, dict) else step.json,
    )


def _may_have_credentials(route: Route) -> bool:
    return bool(route.headers or "=" in route.request or extract_credentials(route.json))


def _parse_raw_query(request: str) -> dict[str, str]:
    """Return the query parameters of `request`, without decoding them."""
    parameters = (parameter.partition("=") for parameter in request.partition("?")[2].split("&"))
    return {name: value for name, _, value in parameters}


def _filter_resolvable(values: dict[str, Any], texts: dict[str, str]) -> dict[str, Any]:
    """Return the entries of `values` whose placeholders are all in `texts`."""
    return {
        name: value for name, value in values.items() if texts.keys() >= set(PLACEHOLDER_PATTERN.findall(str(value)))
    }


def _resolve_step_rules(step: Step, texts: dict[str, str]) -> list[ForgetRule]:
    rules: list[ForgetRule] = []
    for declared_step in _list_concurrent_steps(step):
        rules.extend(_resolve_rule(rule, texts) for rule in declared_step.forget)
    return rules


def _resolve_rule(rule: ForgetRule, texts: dict[str, str]) -> ForgetRule:
    glob_literals = {name: glob.escape(text) for name, text in texts.items()}
    return replace(
        rule,
        label=substitute_placeholders(rule.label, glob_literals),
        node_type=substitute_placeholders(rule.node_type, texts),
        ids=substitute_placeholders(rule.ids, texts),
    )
