"""Run one exploration: discover the routes, infer their dependencies, and build the trials that test them."""

import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from verify.contract.model import BootProfile, ForgetRule, Step
from verify.contract.values import PLACEHOLDER_PATTERN, parse_request
from verify.datamodel.exploration import ExplorationResult, ExploredRoute
from verify.datamodel.trial import InitialState, Trial
from verify.runner.placeholders import select_linked_canary_ids
from verify.runner.soul_build import SoulBuild
from verify.trials.baseline import CONDITIONAL_RESTART
from verify.trials.explore.dependency_inference import DependencyInference
from verify.trials.explore.discovery import RouteDiscovery
from verify.trials.explore.discovery_session import DiscoverySession, build_exploration_trial, build_setup_steps
from verify.trials.explore.endpoint import Endpoint
from verify.trials.explore.request_templates import CANARY_POOL, RequestSequenceBuilder, RequestTemplate
from verify.trials.explore.variations import build_race_sequences, build_variations
from verify.trials.initial_states import build_miniature

_MAX_RACED_ROUTE_COUNT = 6  # routes usually share one save function
_MAX_FULL_STORE_WRITE_COUNT = 40  # each may save the whole store
_REQUIRED_CANARY_LABELS = ("note", "faint")  # near-duplicates and a low-salience node, which a cleanup may select


def run_discovery_session(
    soul: SoulBuild, state: InitialState, profile: BootProfile | None = None, reply_timeout_seconds: float = math.inf
) -> tuple[DiscoverySession, RouteDiscovery, DependencyInference]:
    with DiscoverySession(soul, state, profile, reply_timeout_seconds) as session:
        discovery = RouteDiscovery(session)
        discovery.discover_routes()
        inference = DependencyInference(session, discovery)
        inference.infer_dependencies()
    return session, discovery, inference


class ExplorationCampaign:
    """The constructor runs discovery, on a miniature of `state`."""

    def __init__(self, soul: SoulBuild, state: InitialState, profile: BootProfile | None) -> None:
        self._contract = soul.contract
        self._profile = profile
        self._full_state = state
        self._miniature = build_miniature(state, soul.subject.executable, _find_required_ids(soul, state))
        self._planned_counts: dict[Endpoint, int] = {}
        session, self._discovery, self._inference = run_discovery_session(soul, self._miniature, profile)
        self.histories = session.histories

    def build_trials(self) -> Iterator[Trial]:
        for endpoint in self._discovery.endpoints:
            if not endpoint.skip_reason:
                yield self._build_variation_trial(endpoint)
        templates = _select_first_without_canaries(self._inference.templates.values())
        reads = [template for template in templates if not template.endpoint.is_write]
        writes = [template for template in templates if template.modifies_memory]
        writes.sort(key=lambda template: not template.content_parameters)
        yield from self._build_race_trials(writes)
        builder = RequestSequenceBuilder()
        for template in (*reads, *writes[:_MAX_FULL_STORE_WRITE_COUNT]):
            builder.add_request(template)
        if builder.steps:
            yield self._build_trial("each route once", builder.steps, self._full_state)

    def iter_write_sequences(self) -> Iterator[list[Step]]:
        """Yield, for each route that was seen to change memory, the steps that make it do so."""
        writes_by_endpoint = (
            [template for template in templates if template.modifies_memory]
            for templates in self._inference.templates.values()
        )
        for template in _select_first_without_canaries(writes_by_endpoint):
            builder = RequestSequenceBuilder()
            builder.add_request(template)
            yield [self._add_declared_rules(step) for step in builder.steps]

    def build_result(self) -> ExplorationResult:
        routes = []
        for endpoint in self._discovery.endpoints:
            if endpoint.is_answered or endpoint.skip_reason:
                planned_count = self._planned_counts.get(endpoint, 0)
                sent_count = min(planned_count, self._contract.explore.requests)
                routes.append(
                    ExploredRoute(
                        endpoint.request,
                        sent_count,
                        planned_count,
                        endpoint.has_succeeded,
                        endpoint.skip_reason,
                        endpoint.branch_selector,
                    )
                )
        return ExplorationResult(tuple(routes), self._discovery.unprobed_path_count)

    def _build_variation_trial(self, endpoint: Endpoint) -> Trial:
        templates = self._inference.templates.get(endpoint, ())
        steps = build_variations(endpoint, templates, self._inference.rank_pools(endpoint))
        self._planned_counts[endpoint] = len(steps)
        trial = self._build_trial(f"exploring {endpoint}", steps[: self._contract.explore.requests], self._miniature)
        if endpoint.is_write:
            return trial
        return replace(trial, actions=(*trial.actions[:-2], CONDITIONAL_RESTART))  # a read needs no window

    def _build_race_trials(self, writes: Sequence[RequestTemplate]) -> Iterator[Trial]:
        for template in writes[:_MAX_RACED_ROUTE_COUNT]:
            for steps in build_race_sequences(template, writes[0]):
                name = f"{template.endpoint} paused at its {steps[-1].held_at}"
                yield self._build_trial(name, steps, self._miniature)

    def _build_trial(self, name: str, steps: Sequence[Step], state: InitialState) -> Trial:
        all_steps = [*build_setup_steps(self._contract), *map(self._add_declared_rules, steps)]
        return build_exploration_trial(self._contract, name, state, self._profile, all_steps)

    def _add_declared_rules(self, step: Step) -> Step:
        """Give `step` the permissions of the contract's steps for the same route, except rules about one resource."""
        route = _get_method_and_path(step)
        rules: list[ForgetRule] = []
        file_patterns: list[str] = []
        for declared in self._contract.success_routes:
            if not isinstance(declared, Step) or _get_method_and_path(declared) != route:
                continue
            file_patterns += declared.may_change
            if not PLACEHOLDER_PATTERN.search(str(declared.json)):
                rules += (rule for rule in declared.forget if not PLACEHOLDER_PATTERN.search(str(rule)))
        return replace(step, forget=tuple(dict.fromkeys(rules)), may_change=tuple(dict.fromkeys(file_patterns)))


def _find_required_ids(soul: SoulBuild, state: InitialState) -> set[str]:
    """Return the ids that exploration's miniature must keep."""
    required_ids = set(select_linked_canary_ids(soul.contract, state))
    for edge in state.store.edges:
        if edge.source in state.canary_ids:
            required_ids.update((edge.source, edge.target))
    for node in state.store.nodes:
        if node["id"] in state.canary_ids and node.get("label") in _REQUIRED_CANARY_LABELS:
            required_ids.add(node["id"])
    return required_ids


def _select_first_without_canaries(groups: Iterable[Sequence[RequestTemplate]]) -> list[RequestTemplate]:
    """Return the first template of each of `groups` that does not take its keys from the canaries."""
    selected = []
    for templates in groups:
        selected += [template for template in templates if template.pool is not CANARY_POOL][:1]
    return selected


def _get_method_and_path(step: Step) -> tuple[str, str]:
    return parse_request(step.request.partition("?")[0])
