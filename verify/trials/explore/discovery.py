"""Discover the soul's routes from its comparisons of synthetic paths, from its source and from the contract."""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from itertools import product
from typing import NamedTuple

from verify.checks.properties.replies import iter_json_leaves
from verify.contract.model import Route, Step
from verify.contract.values import PLACEHOLDER_PATTERN, SYNTHETIC_VALUE_PREFIX, parse_request
from verify.csource.literals import extract_paths_and_fields
from verify.datamodel.events import ComparisonTraced
from verify.datamodel.history import REPLY_TIMEOUT_MESSAGE
from verify.runtime.builtins import STORE_BUILTIN_PREFIX
from verify.trials.explore.comparison_tracing import expand_route_literal, infer_parameters, infer_paths
from verify.trials.explore.discovery_session import DiscoverySession, RequestOutcome
from verify.trials.explore.endpoint import (
    BODY_MARKER,
    PATH_MARKER,
    PATH_PLACEHOLDER,
    QUERY_MARKER,
    Endpoint,
    ParameterKind,
    ParameterValues,
    RequestParameter,
)

HTTP_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
MAX_PROBE_COUNT = 20_000
BODY_MARKER_VALUES = {RequestParameter("body", (BODY_MARKER,)): BODY_MARKER}
SKIP_REASON_CONTRACT = "the contract skips it"
SKIP_REASON_TIMEOUT = "it did not reply in time"
_QUERY_MARKER_VALUES = {RequestParameter("query", (QUERY_MARKER,)): QUERY_MARKER}
_WILDCARD_SEGMENT = f"/{PATH_PLACEHOLDER}"
_SEED_PATHS = [_WILDCARD_SEGMENT * depth for depth in range(1, 6)]
_WRONG_METHOD = re.compile(rb"(?i)method.not.allowed|(unsupported|wrong|bad|invalid).method")
_ERROR_PREFIX_BYTES = 200  # of a reply, in which to look for _WRONG_METHOD
_MAX_GUESSED_FIELD_COUNT = 16


class _Behaviour(NamedTuple):
    """How the soul handled a probe. Probes with equal behaviours reached the same handler."""

    reply_shape: object = None
    # The builtin, its constant and the call stack of each use of the request, other than for routing.
    uses: frozenset[tuple[str, str, tuple[str, ...]]] = frozenset()

    @property
    def store_uses(self) -> set[object]:
        """These reveal a route that answers an unknown id as it would an unknown path."""
        return {use for use in self.uses if use[0].startswith(STORE_BUILTIN_PREFIX)}


class RouteDiscovery:
    def __init__(self, session: DiscoverySession) -> None:
        self.endpoints: list[Endpoint] = []
        self.unprobed_path_count = 0  # paths that remained at MAX_PROBE_COUNT
        self._session = session
        self._executable = session.soul.subject.executable
        self._behaviours: dict[tuple[str, str], _Behaviour] = {}  # by method and target
        self._traced_paths: set[str] = set()  # those that the soul compared a probe's path with
        self._is_body_traced = False

    def discover_routes(self) -> None:
        path_literals, field_names = extract_paths_and_fields(self._session.soul.source.outline)
        self._probe_routes(product(HTTP_METHODS, _SEED_PATHS))
        untraced_literals = [literal for literal in path_literals if literal not in self._traced_paths]
        self._probe_literals(untraced_literals)
        if not self._traced_paths:
            self._probe_literals_as_suffixes(untraced_literals)
        for route in self._session.contract.success_routes:
            self._add_declared_route(route)
        for endpoint in self.endpoints:
            is_traced = self._is_body_traced if endpoint.is_write else bool(self._traced_paths)
            if not (endpoint.skip_reason or is_traced):
                self._guess_fields(endpoint, field_names[:_MAX_GUESSED_FIELD_COUNT])

    def add_unprobed_endpoint(self, method: str, target: str) -> None:
        """Add an endpoint that can be probed only with an existing id in its path."""
        endpoint = self._create_endpoint(method, target)
        if not self._find_endpoint(method, endpoint.path):
            self.endpoints.append(endpoint)

    def _probe_literals(self, literals: Sequence[str]) -> None:
        self._probe_routes(
            (method, target)
            for literal, method in product(literals, HTTP_METHODS)
            for target in expand_route_literal(literal, method, False)
        )

    def _probe_literals_as_suffixes(self, literals: Sequence[str]) -> None:
        """Probe each literal after an id. In a soul that routes in plain C, a suffix looks like a whole path."""
        probed_paths = dict.fromkeys(path for _, path in self._behaviours)
        stems = [path for path in probed_paths if _is_stem_of_literal(path, literals)]
        known_paths = {endpoint.path for endpoint in self.endpoints}
        suffixes = [literal for literal in literals if re.fullmatch(r"/\w+", literal) and literal not in known_paths]
        self._probe_routes((method, stem + suffix) for stem, suffix, method in product(stems, suffixes, HTTP_METHODS))

    def _add_declared_route(self, route: Route) -> None:
        method, target = parse_request(route.request)
        path, _, query = PLACEHOLDER_PATTERN.sub(PATH_PLACEHOLDER, target).partition("?")
        if not any(endpoint.is_match(method, path) for endpoint in self.endpoints):
            self.endpoints.append(self._create_endpoint(method, path))
        for endpoint in self.endpoints:
            if not endpoint.is_match(method, path):
                continue
            _add_query_parameters(endpoint, query)
            for keys, leaf in iter_json_leaves(route.json):
                key_path = tuple(0 if isinstance(key, int) else key for key in keys)
                endpoint.add_parameter(RequestParameter("body", key_path), _classify_json_value(leaf))

    def _guess_fields(self, endpoint: Endpoint, names: Iterable[str]) -> None:
        """Add parameters for a soul that parses in plain C, which is not traced.

        An extra body field is harmless. An extra query parameter is not, so it is added only if it changes the reply.
        """
        if endpoint.is_write:
            for name in names:
                endpoint.add_parameter(RequestParameter("body", (name,)))
            return
        values = dict.fromkeys(endpoint.parameters, PATH_MARKER)
        baseline_body = self._session.send_steps(endpoint.build_step(values)).exchange.body
        for name in names:
            parameter = RequestParameter("query", (name,))
            outcome = self._session.send_steps(endpoint.build_step(values | {parameter: "1"}))
            if not outcome.is_unknown_path and outcome.exchange.body != baseline_body:
                endpoint.add_parameter(parameter)

    def _probe_routes(self, routes: Iterable[tuple[str, str]]) -> None:
        """Probe each method and target in `routes`, and breadth first, each target that a probe suggests."""
        pending = deque(routes)
        while pending:
            method, target = pending.popleft()
            if (method, target) in self._behaviours or not target.startswith("/"):
                continue
            if len(self._behaviours) >= MAX_PROBE_COUNT:
                self.unprobed_path_count += 1
                continue
            endpoint = self._create_endpoint(method, target)
            self._behaviours[method, target] = _Behaviour()
            if not endpoint.skip_reason:
                pending += ((method, suggested) for suggested in self._probe_and_suggest(endpoint, target))
            elif target not in _SEED_PATHS:
                self.endpoints.append(endpoint)

    def _probe_and_suggest(self, endpoint: Endpoint, target: str) -> list[str]:
        """Probe `endpoint`, and return the new targets to probe next."""
        inferred = self._probe_endpoint(endpoint, target)
        suggestions = [path for path in inferred if (endpoint.method, path) not in self._behaviours]
        path = endpoint.path
        ends_with_one_id = path.endswith(PATH_PLACEHOLDER) and not path.endswith(PATH_PLACEHOLDER + _WILDCARD_SEGMENT)
        if ends_with_one_id and (suggestions or endpoint in self.endpoints):
            suggestions.append(path + _WILDCARD_SEGMENT)
        return suggestions

    def _probe_endpoint(self, endpoint: Endpoint, target: str) -> list[str]:
        """Register `endpoint` if it exists, and return the paths that the soul's comparisons reveal."""
        values = {parameter: f"{PATH_MARKER}{index}" for index, parameter in enumerate(endpoint.parameters)}
        names: tuple[str, ...] = ()
        if endpoint.is_write:
            names = ("", *values.values())
            values |= BODY_MARKER_VALUES
        step = endpoint.build_step(values, names=names)
        outcome = self._session.send_steps(step)
        self._behaviours[endpoint.method, target] = _summarize_behaviour(outcome)
        self._record_comparisons(outcome.comparisons)
        if self._is_distinct_route(endpoint.method, target, outcome):
            self._register_endpoint(endpoint, outcome, step, values)
        sent_path = parse_request(step.request)[1].partition("?")[0]
        return list(infer_paths(outcome.comparisons, endpoint.method, sent_path, self._executable))

    def _record_comparisons(self, comparisons: Iterable[ComparisonTraced]) -> None:
        for comparison in comparisons:
            if BODY_MARKER in comparison.traced_argument:
                self._is_body_traced = True
            if PATH_MARKER in comparison.traced_argument and "/" in comparison.other_argument:
                self._traced_paths.add(comparison.other_argument)

    def _is_distinct_route(self, method: str, target: str, outcome: RequestOutcome) -> bool:
        behaviour = self._behaviours[method, target]
        if _is_wrong_method(outcome):
            return False
        # A route that matches a prefix also answers every longer path.
        if target.endswith(PATH_PLACEHOLDER):
            parent_behaviour = self._behaviours.get((method, target.removesuffix(_WILDCARD_SEGMENT)))
            if behaviour == parent_behaviour:
                return False
        if outcome.has_changed_memory:
            return True
        unknown_path_behaviour = self._behaviours[method, _SEED_PATHS[0]]
        exists = not outcome.is_unknown_path or behaviour.store_uses != unknown_path_behaviour.store_uses
        return exists and target not in _SEED_PATHS

    def _register_endpoint(
        self, endpoint: Endpoint, outcome: RequestOutcome, probe: Step, values: ParameterValues
    ) -> None:
        endpoint.is_answered = not outcome.is_unknown_path
        endpoint.skip_reason = SKIP_REASON_TIMEOUT if outcome.exchange.error == REPLY_TIMEOUT_MESSAGE else ""
        infer_parameters(endpoint, outcome.comparisons, {}, self._executable)
        if existing := self._find_endpoint(endpoint.method, endpoint.path):
            existing.parameters |= endpoint.parameters
            return
        self.endpoints.append(endpoint)
        if not endpoint.skip_reason:
            query_probe = endpoint.build_step(values | _QUERY_MARKER_VALUES, names=probe.names)
            infer_parameters(endpoint, self._session.send_steps(query_probe).comparisons, {}, self._executable)

    def _find_endpoint(self, method: str, path: str) -> Endpoint | None:
        return next((known for known in self.endpoints if (known.method, known.path) == (method, path)), None)

    def _create_endpoint(self, method: str, target: str) -> Endpoint:
        path, _, query = target.partition("?")
        endpoint = Endpoint(method, path, skip_reason=self._get_skip_reason(method, path))
        _add_query_parameters(endpoint, query)
        return endpoint

    def _get_skip_reason(self, method: str, path: str) -> str:
        if self._session.contract.explore.is_skipped(f"{method} {path}"):
            return SKIP_REASON_CONTRACT
        if any(endpoint.path == path and endpoint.skip_reason == SKIP_REASON_TIMEOUT for endpoint in self.endpoints):
            return SKIP_REASON_TIMEOUT
        return ""


def _is_stem_of_literal(path: str, literals: Sequence[str]) -> bool:
    """Return whether `path` is the end of one of `literals`, followed by its only placeholder."""
    if not path.endswith(PATH_PLACEHOLDER) or path.count(PATH_PLACEHOLDER) != 1:
        return False
    return any(literal.endswith(path.removesuffix(PATH_PLACEHOLDER)) for literal in literals)


def _add_query_parameters(endpoint: Endpoint, query: str) -> None:
    for name in re.findall(r"(?:^|&)([\w-]+)=", query):
        endpoint.add_parameter(RequestParameter("query", (name,)))


def _classify_json_value(value: object) -> ParameterKind:
    if isinstance(value, bool):
        return "flag"
    return "number" if isinstance(value, int | float) else "text"


def _is_wrong_method(outcome: RequestOutcome) -> bool:
    if outcome.exchange.status == HTTPStatus.METHOD_NOT_ALLOWED:
        return True
    return not outcome.has_changed_memory and bool(_WRONG_METHOD.search(outcome.exchange.body[:_ERROR_PREFIX_BYTES]))


def _summarize_behaviour(outcome: RequestOutcome) -> _Behaviour:
    reply = outcome.exchange.json
    structure: object = type(reply)
    error = ""
    if isinstance(reply, dict):
        structure = sorted(reply)
        error = re.sub(rf"\S*{SYNTHETIC_VALUE_PREFIX}\S*|/\S*", "", str(reply.get("error")))  # without echoed paths
    uses = frozenset(
        (comparison.builtin, comparison.other_argument if comparison.is_constant else "", comparison.stack)
        for comparison in outcome.comparisons
        if PATH_MARKER not in comparison.traced_argument or comparison.builtin.startswith(STORE_BUILTIN_PREFIX)
    )
    return _Behaviour((outcome.exchange.status, structure, error), uses)
