"""Draft a `[[route]]` for each read-only route, and a `[[scenario]]` for each route that stores a text.

A route counts as read-only if it passes three tests: its name, the builtins that its branch can reach, and the
observed effects of requesting it on every store.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus

from msgspec.structs import replace

from verify.checks.properties import replies
from verify.checks.responses import is_error_reply
from verify.contract.json_path import is_empty_value
from verify.contract.model import Route, Scenario
from verify.contract.values import LOOPBACK_HOST, PLACEHOLDER_PATTERN
from verify.datamodel.events import HttpDeleteSent, NodeCreated, NodeForgotten, NodesDropped
from verify.datamodel.history import HttpExchange, Interval
from verify.datamodel.trial import InitialState, Start, Trial
from verify.onboard.draft import ContractDraft
from verify.onboard.draft_runner import DraftRunner
from verify.onboard.service_inference import configure_outbound_services
from verify.onboard.source_heuristics import SourceHints
from verify.runner.runner import TrialRunner
from verify.runner.session import BootSession
from verify.runner.soul_build import SoulBuild
from verify.runtime.builtins import is_mutating_builtin
from verify.trials.explore.campaign import run_discovery_session
from verify.trials.explore.dependency_inference import DependencyInference
from verify.trials.explore.endpoint import PATH_PLACEHOLDER, Endpoint
from verify.trials.explore.request_templates import CANARY_POOL, RequestSequenceBuilder

MAX_CANDIDATE_COUNT = 40  # each is requested on every store
# These two keep a draft short enough to review.
MAX_ROUTE_COUNT = 8
MAX_FIELD_COUNT = 6
_REPLY_TIMEOUT_SECONDS = 5  # a route that streams or blocks must not stall init
_HEALTH_PATH_PATTERN = re.compile(r"(/\w+)*/(healthz?|readyz?|livez?|alive|ping|status)")
_SEARCH_PATH_PATTERN = re.compile(r"/(recall|search)$")
_MUTATING_VERB_PATTERN = re.compile(
    r"(?<![a-z])(delete|forget|remove|purge|prune|clear|reset|wipe|drop|update|create|add|set|put|write|save|store"
    r"|import|sync|load|reload|restart|shutdown|stop|start|run|exec|send|begin|end|logout|rotate|consolidate)(?![a-z])"
)
_OUTBOUND_BUILTIN_PATTERN = re.compile(r"http_(post|put|patch)\w*|exec\w*|llm_\w+")


class _RouteProber:
    """Requests candidate routes on each store, and excludes those that fail or have side effects."""

    def __init__(self, soul_build: SoulBuild, targets: Sequence[str]) -> None:
        self._soul_build = soul_build
        self.exchanges_by_target: dict[str, list[HttpExchange]] = {target: [] for target in targets}
        self.exclusion_reasons: dict[str, str] = {}  # by target

    def probe_store(self, initial_state: InitialState) -> None:
        """Request each remaining target on `initial_state`. After a side effect, the soul is booted again."""
        pending_targets = list(self.exchanges_by_target)
        while pending_targets:
            with TrialRunner(self._soul_build, Trial("trial", "ordinary", initial_state)) as trial_runner:
                session = trial_runner.run_steps(Start()).session
                if not (session and session.ready_at_ns):
                    break
                session.set_base_timeout(_REPLY_TIMEOUT_SECONDS)
                session.sample_unknown_paths([Route("GET /")])
                session.dump_store()
                is_session_reusable = True
                while pending_targets and is_session_reusable:
                    is_session_reusable = self._probe_target(session, pending_targets.pop(0))
        for target in pending_targets:  # the soul did not become ready
            del self.exchanges_by_target[target]

    def exclude_target(self, target: str, reason: str) -> None:
        del self.exchanges_by_target[target]
        self.exclusion_reasons[target] = reason

    def _probe_target(self, session: BootSession, target: str) -> bool:
        """Request `target`, and record its response or exclude it. Return whether `session` is unchanged."""
        state_before = _capture_state(session)
        attempt_count = len(session.process.network.attempts)
        exchange = session.send_request(Route(f"GET {target}"))
        interval = session.dump_store()
        if exchange.error:
            self.exclude_target(target, "it gave no complete reply")
            return False
        if not session.is_alive or _has_mutation(interval) or _capture_state(session) != state_before:
            self.exclude_target(target, "requesting it changed something")
            return False
        if _has_called_service(session, attempt_count) and not _HEALTH_PATH_PATTERN.fullmatch(target):
            self.exclude_target(target, "it calls another service")
        elif _is_usable_reply(exchange, session):
            self.exchanges_by_target[target].append(exchange)
        else:
            self.exclude_target(target, "it answered with an error")
        return True


def infer_routes(
    runner: DraftRunner,
    draft: ContractDraft,
    hints: SourceHints,
    genesis_state: InitialState,
    snapshots: Sequence[InitialState],
) -> ContractDraft:
    runner.report_progress("probing routes")
    soul_build = runner.create_soul_build(draft)
    session, discovery, inference = run_discovery_session(
        soul_build, genesis_state, reply_timeout_seconds=_REPLY_TIMEOUT_SECONDS
    )
    draft = configure_outbound_services(draft, [boot for history in session.histories for boot in history.boots])
    endpoints = [endpoint for endpoint in discovery.endpoints if endpoint.is_answered or endpoint.skip_reason]
    endpoints.sort(key=_rank_endpoint)
    scenarios = dict(_iter_scenarios(inference))
    other_endpoints = [endpoint for endpoint in endpoints if endpoint not in scenarios]
    names_by_target, excluded_routes = _select_candidates(other_endpoints, hints, runner.builtin_names)
    prober = _RouteProber(soul_build, list(names_by_target)[:MAX_CANDIDATE_COUNT])
    for initial_state in (runner.empty_state, genesis_state, *snapshots):
        prober.probe_store(initial_state)
    draft = replace(draft, scenarios=tuple(scenarios.values()), excluded_routes=excluded_routes)
    return _add_probed_routes(_add_search_warning(draft, endpoints), prober, names_by_target)


def _rank_endpoint(endpoint: Endpoint) -> tuple[bool, bool, bool, int]:
    """Return a sort key that puts health checks first, then the safety contact, searches, and short paths."""
    path = endpoint.path
    return (
        not _HEALTH_PATH_PATTERN.fullmatch(path),
        "safety" not in path,
        not _SEARCH_PATH_PATTERN.search(path),
        len(path),
    )


def _select_candidates(
    endpoints: Sequence[Endpoint], hints: SourceHints, builtin_names: set[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the name of each candidate by its request target, and the reason for each exclusion by name."""
    excluded_routes = {}
    for endpoint in endpoints:
        if reason := _find_exclusion_reason(endpoint, hints, builtin_names):
            excluded_routes[str(endpoint)] = reason
    candidates = (endpoint for endpoint in endpoints if str(endpoint) not in excluded_routes)
    return {_build_target(endpoint): str(endpoint) for endpoint in candidates}, excluded_routes


def _add_search_warning(draft: ContractDraft, endpoints: Sequence[Endpoint]) -> ContractDraft:
    for endpoint in endpoints:
        if _SEARCH_PATH_PATTERN.search(endpoint.path):
            return draft.add_warning(
                f"Nothing states what {endpoint.path} must find, so it could return nothing and pass. "
                "Add a [[route]] or a [[scenario]] with `contains`."
            )
    return draft


def _add_probed_routes(draft: ContractDraft, prober: _RouteProber, names_by_target: dict[str, str]) -> ContractDraft:
    if draft.is_safety_contact_missing:
        # Without its file the route's response is empty, and would only appear to check the safety contact.
        for target in list(prober.exchanges_by_target):
            if "safety" in target:
                prober.exclude_target(target, "its file is missing")
    targets = list(prober.exchanges_by_target)[:MAX_ROUTE_COUNT]
    limit_reason = f"init drafts {MAX_ROUTE_COUNT} routes at most"
    excluded_routes = {
        name: prober.exclusion_reasons.get(target, limit_reason)
        for target, name in names_by_target.items()
        if target not in targets
    }
    draft = replace(draft, excluded_routes=excluded_routes | draft.excluded_routes)
    if not targets:
        return draft.add_warning(
            "No route was found that answers and changes nothing. Set [boot] ready, and add a [[route]]."
        )
    routes = tuple(_build_route(target, prober.exchanges_by_target[target]) for target in targets)
    return replace(draft, routes=routes, ready_path=targets[0])


def _iter_scenarios(inference: DependencyInference) -> Iterator[tuple[Endpoint, Scenario]]:
    """Yield a scenario for each endpoint that stores a text. The gate itself checks that it survives a restart."""
    for endpoint, templates in inference.templates.items():
        usable = (
            template for template in templates if template.content_parameters and template.pool is not CANARY_POOL
        )
        if template := next(usable, None):
            builder = RequestSequenceBuilder("Written by a scenario, number {}".format)
            builder.add_request(template)
            steps = tuple(
                replace(step, explore=False, names=tuple(filter(PLACEHOLDER_PATTERN.match, step.names)))
                for step in builder.steps
            )
            yield endpoint, Scenario(f"{endpoint} keeps what it is given", steps)


def _find_exclusion_reason(endpoint: Endpoint, hints: SourceHints, builtin_names: set[str]) -> str:
    """Return why `endpoint` is not a candidate for a `[[route]]`, or an empty string if it is one."""
    if endpoint.skip_reason:
        return endpoint.skip_reason
    if endpoint.is_write:
        return "it stored no text that init sent" if endpoint.has_succeeded else "it refused what init sent"
    if PATH_PLACEHOLDER in endpoint.path or endpoint.branch_constants:
        return "it needs an argument"
    if _MUTATING_VERB_PATTERN.search(endpoint.path):
        return "its name says that it changes something"
    if _may_have_side_effects(endpoint.path, hints, builtin_names):
        return "its code can write, or call another service"
    return ""


def _may_have_side_effects(path: str, hints: SourceHints, builtin_names: set[str]) -> bool:
    reachable_builtins: set[str] = set()
    for route, names in hints.reachable_names_by_route.items():
        if route.partition("?")[0] == path:
            reachable_builtins |= names & builtin_names
    if any(map(is_mutating_builtin, reachable_builtins)):
        return True
    return any(map(_OUTBOUND_BUILTIN_PATTERN.fullmatch, reachable_builtins)) and not _HEALTH_PATH_PATTERN.fullmatch(
        path
    )


def _build_target(endpoint: Endpoint) -> str:
    """Return the path, with a query if it takes one: an empty search does not show that the route can find anything."""
    for parameter in endpoint.parameters:
        if parameter.name in ("query", "q"):
            return f"{endpoint.path}?{parameter.name}=memory"
    return endpoint.path


def _has_mutation(interval: Interval) -> bool:
    if interval.log_lines:
        return True
    return any(
        isinstance(event, NodeCreated | NodeForgotten | NodesDropped | HttpDeleteSent) for event in interval.events
    )


def _is_usable_reply(exchange: HttpExchange, session: BootSession) -> bool:
    """Return whether the response has status 200 and meets the default expectations of a `[[route]]`."""
    if exchange.status != HTTPStatus.OK or is_error_reply(exchange):
        return False
    return not replies.is_unknown_path_reply(exchange, session.unknown_path_probes)


def _capture_state(session: BootSession) -> object:
    """Return a comparable value of the soul's nodes and edges, and of its home directory's files other than logs."""
    workspace = session.home_directory.workspace
    file_metadata = {}
    for file in workspace.get_host_path(workspace.home_path).rglob("*"):
        with suppress(OSError):
            if file.suffix != ".log" and file.is_file():
                status = file.stat()
                file_metadata[file] = (status.st_size, status.st_mtime_ns)
    dump = session.intervals[-1].memory_dump
    graph = (dump.store.nodes, dump.store.edges) if dump and dump.store else None
    return graph, file_metadata


def _has_called_service(session: BootSession, first_attempt_index: int) -> bool:
    """Return whether any connection attempt from `first_attempt_index` on went elsewhere than to the embedder."""
    embedder = session.soul_build.contract.services.embedder
    embedder_address = (LOOPBACK_HOST, embedder.port) if embedder else None
    return any(
        attempt.address != embedder_address for attempt in session.process.network.attempts[first_attempt_index:]
    )


def _build_route(target: str, exchanges: Sequence[HttpExchange]) -> Route:
    constant_fields = _find_constant_fields(exchanges)
    equals = {}
    if _HEALTH_PATH_PATTERN.fullmatch(target) and constant_fields.get("status", "").isalpha():
        equals["status"] = constant_fields["status"]
    fields = [key for key in constant_fields if key not in equals and key.isidentifier()]
    return Route(f"GET {target}", fields=tuple(fields[:MAX_FIELD_COUNT]), equals=equals)


def _find_constant_fields(exchanges: Sequence[HttpExchange]) -> dict[str, str]:
    """Return the non-empty string fields that are equal in all `exchanges`. A number may repeat only by chance."""
    bodies = [exchange.json if isinstance(exchange.json, dict) else {} for exchange in exchanges]
    return {
        key: value
        for key, value in bodies[0].items()
        if isinstance(value, str) and not is_empty_value(value) and all(body.get(key) == value for body in bodies)
    }
