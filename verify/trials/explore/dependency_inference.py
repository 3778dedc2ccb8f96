"""Infer, by sending requests, which resources each route needs in order to succeed and which it produces."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl

from msgspec.structs import replace

from verify.checks.properties.replies import iter_json_leaves
from verify.contract.values import PLACEHOLDER_PATTERN, count_common_path_segments, parse_request
from verify.runtime.nodes import Node, get_field_text, is_telemetry
from verify.store.text_search import has_node_text
from verify.trials.explore.comparison_tracing import infer_parameters, infer_paths
from verify.trials.explore.discovery import BODY_MARKER_VALUES, HTTP_METHODS, RouteDiscovery
from verify.trials.explore.discovery_session import DiscoverySession, RequestOutcome
from verify.trials.explore.endpoint import PATH_MARKER, PATH_PLACEHOLDER, Endpoint, ParameterValues, RequestParameter
from verify.trials.explore.request_templates import CANARY_POOL, RequestSequenceBuilder, RequestTemplate, ResourcePool

_ROUND_COUNT = 3  # the longest dependency chain: a session, a message in it, a reaction to that
# These bound the number of requests for one endpoint.
_MAX_POOL_COUNT = 3
_MAX_GUESSED_KEY_COUNT = 3
_MAX_ATTEMPT_COUNT = 5
_MAX_BRANCH_COUNT = 12
_MAX_BRANCH_DEPTH = 2
_MAX_IDENTIFIER_COUNT = 2  # from the reply, and as many from the request
_NAME_MATCH_SCORE = 2  # a parameter that is named after a producer's path counts as this many common segments
_IDENTIFIER_FIELD = re.compile(r"(?i).*(id|key|name|slug|token|handle|ref)")


class _Attempt(NamedTuple):
    template: RequestTemplate
    outcome: RequestOutcome
    sent_values: ParameterValues


class DependencyInference:
    def __init__(self, session: DiscoverySession, discovery: RouteDiscovery) -> None:
        self.templates: dict[Endpoint, list[RequestTemplate]] = {}
        self.pools: list[ResourcePool] = []
        self._session = session
        self._discovery = discovery
        self._executable = session.soul.subject.executable
        self._builder = RequestSequenceBuilder()
        self._attempted: set[tuple[Endpoint, ResourcePool | None]] = set()
        self._known_branches: set[object] = set()
        self._extended_paths: set[str] = set()

    def infer_dependencies(self) -> None:
        for _ in range(_ROUND_COUNT):
            for endpoint in self._iter_endpoints():
                self._infer_template(endpoint, None)
            for endpoint in self._iter_endpoints():
                self._infer_template(endpoint, CANARY_POOL)
                for pool in self.rank_pools(endpoint)[:_MAX_POOL_COUNT]:
                    if not self._has_known_producer(endpoint):
                        self._infer_template(endpoint, pool)

    def rank_pools(self, endpoint: Endpoint) -> list[ResourcePool]:
        """Return the other endpoints' pools, by how well each producer's path matches `endpoint` and its parameters."""
        words = {word for parameter in endpoint.parameters for word in re.findall(r"[a-z]{4,}", parameter.name)}

        def compute_similarity(pool: ResourcePool) -> tuple[int, bool]:
            path = pool.producer.endpoint.path if pool.producer else ""
            score = count_common_path_segments(path, endpoint.path)
            if any(word in path for word in words):
                score += _NAME_MATCH_SCORE
            return score, isinstance(pool.identifier_source, str)

        other_pools = (pool for pool in self.pools if pool.producer and pool.producer.endpoint is not endpoint)
        return sorted(other_pools, key=compute_similarity, reverse=True)

    def _iter_endpoints(self) -> Iterator[Endpoint]:
        """Yield the endpoints that are not skipped, including those that are added during the iteration."""
        return (endpoint for endpoint in self._discovery.endpoints if not endpoint.skip_reason)

    def _has_known_producer(self, endpoint: Endpoint) -> bool:
        return any(template.pool and template.pool.producer for template in self.templates.get(endpoint, ()))

    def _infer_template(self, endpoint: Endpoint, pool: ResourcePool | None) -> None:
        """Add a template for `endpoint` if a request with keys from `pool` succeeds."""
        if (endpoint, pool) in self._attempted:
            return
        self._attempted.add((endpoint, pool))
        templates = self.templates.setdefault(endpoint, [])
        for guessed_key in self._list_guessed_keys(endpoint, pool):
            attempt = self._send_template(RequestTemplate(endpoint, pool), guessed_key)
            if not attempt.outcome.has_succeeded and (constants := self._find_declared_values(attempt.template)):
                attempt = self._minimize_constants(replace(attempt.template, constants=constants), guessed_key)
            # If synthetic keys succeed too, only a change in memory shows that an existing key made a difference.
            accepts_synthetic_keys = any(template.pool is None for template in templates)
            if attempt.outcome.has_succeeded and (attempt.outcome.has_changed_memory or not accepts_synthetic_keys):
                templates.append(self._complete_template(attempt))
                return

    def _list_guessed_keys(self, endpoint: Endpoint, pool: ResourcePool | None) -> Sequence[RequestParameter | None]:
        """Return each text parameter to try as a key. None stands for an attempt that needs no guess."""
        if not pool or endpoint.list_parameters("key"):
            return [None]
        if self.templates[endpoint]:
            return []
        return endpoint.list_parameters("text")[:_MAX_GUESSED_KEY_COUNT]

    def _send_template(self, template: RequestTemplate, guessed_key: RequestParameter | None) -> _Attempt:
        """Send `template`, and send it again while the soul reads parameters that the request lacked."""
        endpoint = template.endpoint
        for _ in range(_MAX_ATTEMPT_COUNT):
            parameters_before = dict(endpoint.parameters)
            template = replace(template, key_parameters=_select_key_parameters(template, guessed_key))
            values = self._builder.add_request(template, BODY_MARKER_VALUES if endpoint.is_write else {})
            outcome = self._session.send_steps(*self._builder.drain_steps())
            endpoint.is_answered |= outcome.is_answered
            endpoint.has_succeeded |= outcome.has_succeeded
            sent_values = {parameter: value for parameter, value in values.items() if parameter in parameters_before}
            branches = infer_parameters(endpoint, outcome.comparisons, sent_values, self._executable)
            for parameter, constant in branches[:_MAX_BRANCH_COUNT]:
                self._add_branch(endpoint, parameter, constant)
            if endpoint.parameters == parameters_before:
                break
        return _Attempt(template, outcome, sent_values)

    def _minimize_constants(self, template: RequestTemplate, guessed_key: RequestParameter | None) -> _Attempt:
        """Return the attempt with the fewest of the template's constants that succeeds, or else the failed one."""
        best = self._send_template(template, guessed_key)
        if not best.outcome.has_succeeded:
            return best
        for removed in template.constants:
            constants = {
                parameter: value for parameter, value in best.template.constants.items() if parameter != removed
            }
            attempt = self._send_template(replace(template, constants=constants), guessed_key)
            if attempt.outcome.has_succeeded:
                best = attempt
        return best

    def _find_declared_values(self, template: RequestTemplate) -> ParameterValues:
        """Return the contract's values for the template's parameters. Those of the same route take precedence."""
        endpoint = template.endpoint
        declared: ParameterValues = {}
        for route in self._session.contract.success_routes:
            method, target = parse_request(route.request)
            path, _, query = target.partition("?")
            values: ParameterValues = {RequestParameter("query", (name,)): value for name, value in parse_qsl(query)}
            values |= {RequestParameter("body", keys): leaf for keys, leaf in iter_json_leaves(route.json)}
            declared = declared | values if endpoint.is_match(method, path) else values | declared
        return {
            parameter: value
            for parameter, value in declared.items()
            if parameter in endpoint.parameters and parameter not in template.key_parameters
        }

    def _add_branch(self, endpoint: Endpoint, parameter: RequestParameter, constant: str) -> None:
        constants = endpoint.branch_constants | {parameter: constant}
        branch_key = (endpoint.method, endpoint.path, frozenset(constants.items()))
        if len(constants) > _MAX_BRANCH_DEPTH or branch_key in self._known_branches:
            return
        self._known_branches.add(branch_key)
        branch = Endpoint(endpoint.method, endpoint.path, dict(endpoint.parameters), constants)
        branch.parameters.pop(parameter, None)  # after construction, which adds every path parameter
        self._discovery.endpoints.append(branch)

    def _complete_template(self, attempt: _Attempt) -> RequestTemplate:
        """Return the template of a successful `attempt` with its observed effects, and add the pools it produces."""
        template, outcome, _ = attempt
        endpoint = template.endpoint
        if template.pool and endpoint.path.endswith(PATH_PLACEHOLDER) and endpoint.path not in self._extended_paths:
            self._discover_subpaths(template)
        if not endpoint.is_write:
            return template
        synthetic_values = _select_synthetic_values(attempt)
        memories = list(filter(self._is_memory, outcome.written_nodes))
        template = replace(
            _classify_stored_parameters(template, synthetic_values, memories),
            modifies_memory=outcome.has_changed_memory,
            saves_before_reply=outcome.has_saved_store,
        )
        if template.pool is not CANARY_POOL and not self._is_producer(endpoint):
            sources = _find_identifier_sources(outcome, synthetic_values, memories)
            self.pools += [ResourcePool(template, source) for source in sources]
        return template

    def _is_memory(self, node: Node) -> bool:
        return not (self._session.contract.has_matching_forget_rule(node) or is_telemetry(node))

    def _is_producer(self, endpoint: Endpoint) -> bool:
        return any(pool.producer and pool.producer.endpoint is endpoint for pool in self.pools)

    def _discover_subpaths(self, template: RequestTemplate) -> None:
        """Probe below the path of `template` with an existing id, since a router may parse the rest only then."""
        base_path = template.endpoint.path
        self._extended_paths.add(base_path)
        for method in HTTP_METHODS:
            probe = Endpoint(method, f"{base_path}/{PATH_MARKER}9")  # a marker index that no parameter has
            if self._session.contract.explore.is_skipped(str(probe)):
                continue
            self._builder.add_request(RequestTemplate(probe, template.pool, tuple(probe.parameters)))
            outcome = self._session.send_steps(*self._builder.drain_steps())
            sent_path = parse_request(outcome.exchange.route.request)[1]
            if PLACEHOLDER_PATTERN.search(sent_path):
                continue
            prefix = sent_path.rpartition("/")[0] + "/"
            for target in infer_paths(outcome.comparisons, method, sent_path, self._executable):
                if target.startswith(prefix) and not target.startswith(prefix + PATH_PLACEHOLDER):
                    self._discovery.add_unprobed_endpoint(method, f"{base_path}/{target.removeprefix(prefix)}")


def _select_key_parameters(
    template: RequestTemplate, guessed_key: RequestParameter | None
) -> tuple[RequestParameter, ...]:
    if not template.pool:
        return ()
    return tuple(
        parameter
        for parameter, kind in template.endpoint.parameters.items()
        if (kind == "key" or parameter == guessed_key) and parameter not in template.constants
    )


def _select_synthetic_values(attempt: _Attempt) -> dict[RequestParameter, str]:
    supplied = {*attempt.template.key_parameters, *attempt.template.constants}
    return {
        parameter: value
        for parameter, value in attempt.sent_values.items()
        if isinstance(value, str) and parameter not in supplied
    }


def _classify_stored_parameters(
    template: RequestTemplate, synthetic_values: dict[RequestParameter, str], memories: list[Node]
) -> RequestTemplate:
    """Return `template` with the text parameters whose values appear in the content or other fields of `memories`."""
    contents = _join_field(memories, "content")
    content_parameters = []
    metadata_parameters = []
    for parameter, value in synthetic_values.items():
        if template.endpoint.parameters.get(parameter) != "text":
            continue
        if value in contents:
            content_parameters.append(parameter)
        elif any(has_node_text(node, value) for node in memories):
            metadata_parameters.append(parameter)
    return replace(
        template, content_parameters=tuple(content_parameters), metadata_parameters=tuple(metadata_parameters)
    )


def _find_identifier_sources(
    outcome: RequestOutcome, synthetic_values: dict[RequestParameter, str], memories: list[Node]
) -> list[str | RequestParameter]:
    """Return what may identify the created resource: reply fields with new values, then parameters of the request."""
    request = outcome.exchange.route
    request_text = f"{request.request} {request.json}"
    identifiers = list(_iter_reply_identifiers(outcome))
    field_by_value = {value: field for field, value in identifiers if value not in request_text or value.isdigit()}
    reply_values = {value for _, value in identifiers}
    labels = _join_field(memories, "label")
    contents = _join_field(memories, "content")
    parameters = [
        parameter
        for parameter, value in synthetic_values.items()
        if value in labels or value in reply_values or (value in contents and not field_by_value)
    ]
    return [*list(field_by_value.values())[:_MAX_IDENTIFIER_COUNT], *parameters[:_MAX_IDENTIFIER_COUNT]]


def _iter_reply_identifiers(outcome: RequestOutcome) -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the value of each reply field that is a written node's id, or is named like an id."""
    written_ids = {node["id"] for node in outcome.written_nodes}
    for keys, leaf in iter_json_leaves(outcome.exchange.json):
        if keys and leaf != "" and (str(leaf) in written_ids or _IDENTIFIER_FIELD.fullmatch(str(keys[-1]))):
            yield ".".join(map(str, keys)), str(leaf)


def _join_field(nodes: list[Node], field: str) -> str:
    return "\n".join(get_field_text(node, field) for node in nodes)
