"""Loosenings of routes and scenarios: removed requests, and weakened expectations of their responses."""

from collections.abc import Callable, Iterator, Sequence
from operator import eq

from verify.contract.json_path import is_empty_value
from verify.contract.loosened.keys import find_other_changes, format_canonical_json, redact_query_string
from verify.contract.loosened.rules import find_rule_loosenings
from verify.contract.model import ContractDocument, ForgetRule, Route, Scenario, Step
from verify.contract.values import parse_request

# The keys of a route or step that this module compares. Any change to another key is listed.
_HANDLED_KEYS = (
    *("request", "json", "headers", "status", "fields", "equals", "contains", "excludes", "differs", "refused"),
    *("needs_snapshot", "save", "forget", "restart", "repeat", "keeps", "may_change"),
)
_SUCCESS_STATUSES = range(200, 300)


def find_route_loosenings(before: Sequence[Route], after: Sequence[Route]) -> Iterator[str]:
    for old_index, new_index in enumerate(_match_routes(before, after)):
        old_route = before[old_index]
        if new_index is None:
            yield f"route removed: {_format_request(old_route)} (was route {old_index + 1})"
        elif loosenings := list(_compare_routes(old_route, after[new_index])):
            yield f"route {new_index + 1} ({_format_request(old_route)}): {'; '.join(loosenings)}"


def find_scenario_loosenings(before: ContractDocument, after: ContractDocument) -> Iterator[str]:
    unmatched_scenarios = {scenario.name: scenario for scenario in after.scenario}
    # All matches by name come first, so that none of those scenarios is taken for a renamed one.
    pairs = [(scenario, unmatched_scenarios.pop(scenario.name, None)) for scenario in before.scenario]
    for old_scenario, new_scenario in pairs:
        if new_scenario is None:
            new_scenario = _pop_renamed_scenario(old_scenario, unmatched_scenarios)
        if new_scenario is None:
            yield f"scenario removed: {old_scenario.name!r}"
            continue
        if new_scenario.store != old_scenario.store:
            yield f"scenario {new_scenario.name!r} now runs on the {new_scenario.store} store"
        for loosening in _compare_step_sequences(old_scenario.step, new_scenario.step, after.forget):
            yield f"scenario {new_scenario.name!r}, {loosening}"
    for added_scenario in unmatched_scenarios.values():
        for loosening in _compare_step_sequences((), added_scenario.step, after.forget):
            yield f"scenario {added_scenario.name!r}, {loosening}"


def _pop_renamed_scenario(old_scenario: Scenario, candidates: dict[str, Scenario]) -> Scenario | None:
    """Remove and return the first of `candidates` that sends every request of `old_scenario`."""
    for name, candidate in candidates.items():
        if None not in _match_routes(old_scenario.step, candidate.step):
            return candidates.pop(name)
    return None


def _compare_step_sequences(
    before: Sequence[Step], after: Sequence[Step], contract_rules: Sequence[ForgetRule]
) -> Iterator[str]:
    old_steps_by_new_index = {}
    for old_index, new_index in enumerate(_match_routes(before, after)):
        if new_index is None:
            yield f"step removed: {_format_request(before[old_index])} (was step {old_index + 1})"
        else:
            old_steps_by_new_index[new_index] = before[old_index]
    if list(old_steps_by_new_index) != sorted(old_steps_by_new_index):
        yield "steps reordered"
    for new_index, new_step in enumerate(after):
        if loosenings := list(_compare_steps(old_steps_by_new_index.get(new_index), new_step, contract_rules)):
            yield f"step {new_index + 1} ({_format_request(new_step)}): {'; '.join(loosenings)}"


def _compare_steps(old_step: Step | None, new_step: Step, contract_rules: Sequence[ForgetRule]) -> Iterator[str]:
    """Yield the loosenings of `new_step`. `old_step` is None if the step was added."""
    if old_step is None:
        old_step = Step()  # it allows no deletion and no file change
    else:
        yield from _compare_routes(old_step, new_step)
    yield from find_rule_loosenings(old_step.forget, new_step.forget, contract_rules)
    for pattern in new_step.may_change:
        if pattern not in old_step.may_change:
            yield f"may now change {pattern}"


def _match_routes(before: Sequence[Route], after: Sequence[Route]) -> list[int | None]:
    """Return for each route of `before` the index of its counterpart in `after`, or None if it was removed.

    A counterpart has the same request line, and is matched at most once. The passes prefer, in order: an equal route
    at the same index, an equal route, a route that is at least as strict, and any route.
    """
    new_indexes = [index if route in after[index : index + 1] else None for index, route in enumerate(before)]
    for is_counterpart in (eq, _is_at_least_as_strict, lambda *_: True):
        _match_remaining_routes(before, after, new_indexes, is_counterpart)
    return new_indexes


def _match_remaining_routes(
    before: Sequence[Route],
    after: Sequence[Route],
    new_indexes: list[int | None],
    is_counterpart: Callable[[Route, Route], bool],
) -> None:
    """Fill in the entries of `new_indexes` that are None, preserving the order of the routes where possible."""
    previous_index = -1
    for old_index, old_route in enumerate(before):
        new_index = new_indexes[old_index]
        if new_index is None:
            candidates = [
                index
                for index, route in enumerate(after)
                if index not in new_indexes and _has_same_request(old_route, route) and is_counterpart(old_route, route)
            ]
            new_index = _select_next_index(candidates, previous_index)
            new_indexes[old_index] = new_index
        if new_index is not None:
            previous_index = new_index


def _select_next_index(candidates: Sequence[int], previous_index: int) -> int | None:
    """Return the first of `candidates` after `previous_index`, or else the first of all."""
    for index in candidates:
        if index > previous_index:
            return index
    return candidates[0] if candidates else None


def _has_same_request(first: Route, second: Route) -> bool:
    if first.request and second.request:
        return parse_request(first.request) == parse_request(second.request)
    return first.request == second.request


def _is_at_least_as_strict(before: Route, after: Route) -> bool:
    return not any(_compare_routes(before, after))


def _compare_routes(before: Route, after: Route) -> Iterator[str]:
    has_same_body = format_canonical_json(before.json) == format_canonical_json(after.json)
    if not has_same_body or _normalize_headers(before.headers) != _normalize_headers(after.headers):
        yield "sends another body or other headers"
    yield from _compare_expected_statuses(before, after)
    yield from _compare_expected_fields(before, after)
    yield from _compare_expected_texts(before, after)
    yield from _compare_route_flags(before, after)
    if isinstance(before, Step) and isinstance(after, Step):
        yield from _compare_step_keys(before, after)
    yield from find_other_changes(before, after, _HANDLED_KEYS)


def _compare_expected_statuses(before: Route, after: Route) -> Iterator[str]:
    if before.status == after.status:
        return
    if before.status is None and (before.refused or after.status in _SUCCESS_STATUSES):
        return  # the new status only narrows what was implied
    yield f"status {before.status or 'unstated'} became {after.status or 'unstated'}"


def _compare_expected_fields(before: Route, after: Route) -> Iterator[str]:
    for path in before.fields:
        if path not in after.fields and is_empty_value(after.equals.get(path)):
            yield f"no longer needs the field {path}"
    for path, value in before.equals.items():
        if path not in after.equals or format_canonical_json(after.equals[path]) != format_canonical_json(value):
            yield f"no longer needs the same value of {path}"


def _compare_expected_texts(before: Route, after: Route) -> Iterator[str]:
    for number, old_text in enumerate(_normalize_texts(before.contains), 1):
        if not any(old_text in new_text for new_text in _normalize_texts(after.contains)):
            yield f"no longer needs text {number} of `contains`"
    for number, old_text in enumerate(_normalize_texts(before.excludes), 1):
        if not any(new_text in old_text for new_text in _normalize_texts(after.excludes)):
            yield f"may now contain text {number} of `excludes`"


def _compare_route_flags(before: Route, after: Route) -> Iterator[str]:
    if before.differs and not after.differs:
        yield "no longer needs to differ from the reply before"
    if before.refused != after.refused:
        yield "no longer needs to be refused" if before.refused else "no longer needs to succeed"
    if after.needs_snapshot and not before.needs_snapshot:
        yield "is now checked only on the snapshot"


def _compare_step_keys(before: Step, after: Step) -> Iterator[str]:
    if before.restart and not after.restart:
        yield "no longer restarts"
    if after.repeat < before.repeat:
        yield f"repeat lowered from {before.repeat} to {after.repeat}"
    for node_id in before.keeps:
        if node_id not in after.keeps:
            yield f"no longer keeps {node_id}"
    for name, path in before.save.items():
        if after.save.get(name) != path:
            yield f"no longer saves {path} as {name}"


def _format_request(route: Route) -> str:
    return redact_query_string(route.request or "no request")


def _normalize_headers(headers: dict[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}


def _normalize_texts(texts: str | tuple[str, ...]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else texts
