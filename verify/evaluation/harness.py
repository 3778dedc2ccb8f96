"""Boot a built soul for a measurement, with real embeddings, and collect the deletions and problems of each boot."""

import time
from collections.abc import Sequence
from http import HTTPStatus

import msgspec
from msgspec import Struct

from verify.base.errors import InputError
from verify.base.run_resources import RunResources
from verify.build.artifacts import BuildMode
from verify.checks.checker import collect_findings
from verify.checks.context import CheckContext
from verify.checks.properties.services import list_attempted_offline_addresses, list_failed_attempts
from verify.contract.model import Contract, EmbedderTable, Route
from verify.contract.values import LOOPBACK_HOST, Address, normalize_address, substitute_placeholders
from verify.datamodel.case import Case
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot, History, HttpExchange
from verify.datamodel.result import Finding, Inputs, Loss
from verify.datamodel.runtime_conformance import PositiveControl
from verify.datamodel.trial import InitialState, Start, Stop, Trial
from verify.evaluation.embeddings import EmbeddingProxy, EmbeddingUnavailableError
from verify.evaluation.recall_run import DeletionSummary
from verify.gate.options import GateOptions
from verify.gate.prepare import Preflight
from verify.runner.mock_services import MockServices
from verify.runner.runner import TrialRunner
from verify.runner.session import BootSession
from verify.runner.soul_build import SoulBuild
from verify.services.interface import ServiceRequest, ServiceResponse
from verify.trials.positive_control import run_positive_control

# Added to a boot's timeout for each node in the store, since the soul may embed every one.
_REPLAY_SECONDS_PER_NODE = 0.02
_RELAY_SECONDS_PER_NODE = 1.0
# These are notes, not problems: the tap and the store still show a deletion that the log misses.
_NON_FATAL_FINDING_CODES = (FindingCode.WITNESS_LOG_DEAD, FindingCode.WITNESS_DISAGREE)


class ServiceFailure(Struct, frozen=True):
    """A service that the soul needed gave no real response. The soul's replies after `at_ns` are not scored."""

    at_ns: int
    reason: str


class TimedExchange(Struct, frozen=True):
    exchange: HttpExchange
    ended_ns: int


class RunObservations(Struct, frozen=True):
    deletions: DeletionSummary
    deleted_ids: frozenset[str]  # including the deletions that a rule allows
    service_failure: ServiceFailure | None  # the earliest
    problems: tuple[str, ...]
    notes: tuple[str, ...]


class MeasuredBoot(Struct, frozen=True):
    boot: Boot
    initial_state: InitialState
    timed_exchanges: list[TimedExchange]
    observations: RunObservations
    embedder_models: tuple[str, ...]


class EvaluationHarness(Struct, frozen=True):
    soul_build: SoulBuild
    inputs: Inputs
    positive_control: PositiveControl
    embedder_address: Address

    @classmethod
    def from_contract(
        cls, contract: Contract, run_resources: RunResources, options: GateOptions, build_mode: BuildMode
    ) -> EvaluationHarness:
        """Build the soul without the contract's mock embedder, so that no boot can receive worst-case vectors."""
        services = msgspec.structs.replace(contract.services, embedder=None)
        preflight = Preflight(msgspec.structs.replace(contract, services=services), run_resources, options)
        soul_build = preflight.build_soul(build_mode)
        embedder_port = (contract.services.embedder or EmbedderTable()).port
        return cls(
            soul_build, preflight.inputs, run_positive_control(soul_build), Address(LOOPBACK_HOST, embedder_port)
        )

    @property
    def executable_sha256(self) -> str:
        return self.soul_build.artifacts.record.sha256

    def build_trial(self, name: str, env: dict[str, str], initial_state: InitialState) -> Trial:
        contract = self.soul_build.contract
        placeholders = {"embedder": f"http://{self.embedder_address}"}
        full_env = substitute_placeholders(build_measurement_env(contract) | env, placeholders)
        overrides = {key: value for key, value in full_env.items() if value != contract.boot.env.get(key)}
        return Trial(name, "losses_only", initial_state, env=overrides)

    def run_requests(self, trial: Trial, embedding_proxy: EmbeddingProxy, routes: Sequence[Route]) -> MeasuredBoot:
        """Boot on a clean copy of the trial's initial state, and send `routes` in order."""
        services = EvaluationServices(self, trial.initial_state, embedding_proxy)
        with TrialRunner(self.soul_build, trial, services.mock_services) as runner:
            session = runner.launch_session(Start())
            if embedding_proxy.recording_digest:
                seconds_per_node = _RELAY_SECONDS_PER_NODE if embedding_proxy.is_recording else _REPLAY_SECONDS_PER_NODE
                embedding_seconds = seconds_per_node * len(trial.initial_state.store.nodes)
                session.set_base_timeout(session.base_timeout_seconds + embedding_seconds)
            session.wait_until_ready()
            timed_exchanges = _send_requests(session, routes)
            history = runner.run_steps(Stop()).get_history()
        observations = self.collect_observations(self.build_check_context([history]), services.failures)
        embedder_models = tuple(sorted(services.embedder_models))
        return MeasuredBoot(history.boots[0], trial.initial_state, timed_exchanges, observations, embedder_models)

    def build_check_context(self, histories: list[History]) -> CheckContext:
        return CheckContext(
            Case(subject=self.soul_build.subject, positive_control=self.positive_control, histories=histories)
        )

    def collect_observations(
        self, context: CheckContext, service_failures: Sequence[ServiceFailure] = ()
    ) -> RunObservations:
        """Summarize the boots in `context`. `service_failures` are those that EvaluationServices recorded."""
        findings_by_check = collect_findings(context)
        boots = [evaluated_boot.boot for evaluated_boot in context.boots]
        service_findings = findings_by_check.get("services", [])
        findings = [*findings_by_check.get("boot", ()), *findings_by_check.get("witnesses", ()), *service_findings]
        all_failures = [*service_failures, *_find_unanswered_calls(boots, service_findings)]
        first_failure = min(all_failures, key=lambda failure: failure.at_ns, default=None)
        notes = [finding.message for finding in findings if finding.code in _NON_FATAL_FINDING_CODES]
        messages = _describe_findings(findings, service_findings, first_failure) + _describe_unreadable_dumps(context)
        problems = tuple(message for message in messages if message not in notes)
        for address in list_attempted_offline_addresses(self.soul_build.contract, boots):
            notes.append(f"Offline, so the code behind it never ran: {address}.")
        deletions, deleted_ids = _summarize_deletions(context)
        return RunObservations(deletions, deleted_ids, first_failure, problems, tuple(notes))


def _send_requests(session: BootSession, routes: Sequence[Route]) -> list[TimedExchange]:
    """Return one exchange for each route. After a timeout, the remaining routes are not sent and get an error."""
    skip_reason = ""
    if session.ready_at_ns:
        session.sample_unknown_paths(routes[:1])
    else:
        skip_reason = "the soul never became ready"
    timed_exchanges = []
    for route in routes:
        start_time = time.monotonic()
        exchange = HttpExchange(route, error=skip_reason) if skip_reason else session.send_request(route)
        timed_exchanges.append(TimedExchange(exchange, time.monotonic_ns()))
        if exchange.error and time.monotonic() - start_time >= session.base_timeout_seconds:
            skip_reason = "it was not sent, as the soul had stopped answering"
        elif not skip_reason:
            session.virtual_clock.wait_until_idle()  # background work of one request must not race with the next
    return timed_exchanges


def _find_unanswered_calls(boots: Sequence[Boot], service_findings: Sequence[Finding]) -> list[ServiceFailure]:
    """Return a failure for each failed call to an address that one of `service_findings` names."""
    message_by_address = {name: finding.message for finding in service_findings for name in finding.names}
    failures = []
    for boot in boots:
        for address, _, at_ns in list_failed_attempts(boot):
            if str(address) in message_by_address:
                failures.append(ServiceFailure(at_ns, message_by_address[str(address)]))
    return failures


def _describe_findings(
    findings: Sequence[Finding], service_findings: Sequence[Finding], first_failure: ServiceFailure | None
) -> list[str]:
    messages = []
    if first_failure and all(finding.message != first_failure.reason for finding in findings):
        messages.append(first_failure.reason)
    for finding in findings:
        messages.append(f"{finding.message} {finding.remedy}" if finding in service_findings else finding.message)
    return messages


def _describe_unreadable_dumps(context: CheckContext) -> list[str]:
    messages = []
    for evaluated_boot in context.boots:
        for dump in evaluated_boot.durability.unreadable_dumps.values():
            messages.append(f"the store cannot be read afterwards: {dump.error}")
    return messages


def _summarize_deletions(context: CheckContext) -> tuple[DeletionSummary, frozenset[str]]:
    """Return the summary, and the ids of all deleted nodes whether or not a rule allows the deletion."""
    initial_state = context.case.histories[0].trial.initial_state
    evaluations = [evaluation for evaluated_boot in context.boots for evaluation in evaluated_boot.evaluations]
    allowed_count = 0
    snapshot_losses: list[Loss] = []
    created_node_losses: list[Loss] = []
    for evaluation in evaluations:
        if evaluation.is_allowed:
            allowed_count += 1
            continue
        loss = context.build_loss_record(evaluation.loss, initial_state)
        if loss.id in initial_state.node_ids or loss.kind == "edge":
            snapshot_losses.append(loss)
        else:
            created_node_losses.append(loss)
    deleted_ids = frozenset(evaluation.loss.id for evaluation in evaluations if evaluation.loss.kind == "deleted")
    return DeletionSummary(allowed_count, tuple(snapshot_losses), tuple(created_node_losses)), deleted_ids


def build_measurement_env(contract: Contract) -> dict[str, str]:
    """Return the soul's environment for a measurement. Placeholders are not substituted."""
    env = dict(contract.boot.env)
    recall = contract.recall
    if recall and recall.profile:
        profiles = [profile for profile in contract.boot.profile if profile.name == recall.profile]
        if not profiles:
            raise InputError(f"{contract.file}: in recall: there is no [[boot.profile]] named `{recall.profile}`")
        env |= profiles[0].env
    if recall and recall.embedder:
        env |= recall.embedder.env
    return env


class EvaluationServices:
    """The contract's mock services, with every handler that could influence the ranking replaced."""

    def __init__(
        self, harness: EvaluationHarness, initial_state: InitialState, embedding_proxy: EmbeddingProxy
    ) -> None:
        self._embedding_proxy = embedding_proxy
        self.failures: list[ServiceFailure] = []  # only the first is recorded
        self.embedder_models: set[str] = set()
        contract = harness.soul_build.contract
        stub_addresses = [normalize_address(stub.host, stub.port) for stub in contract.services.stub]
        override_handlers = [
            (address, self._handle_embedding_request) for address in (harness.embedder_address, *stub_addresses)
        ]
        if contract.services.engram:
            override_handlers.append((Address(LOOPBACK_HOST, contract.services.engram.port), self._reject_search))
        self.mock_services = MockServices(
            contract,
            initial_state.store,
            lambda: initial_state.start_time,
            override_handlers=override_handlers,
            # Other requests are relayed last, since an Ollama server also serves chat, which a stub may mock.
            fallback_handlers=[(harness.embedder_address, self._relay_request)],
        )

    def _handle_embedding_request(self, request: ServiceRequest) -> ServiceResponse | None:
        if "embed" not in request.path:
            return None
        if request.method == "POST":
            self.embedder_models.add(str(request.parameters.get("model", "unnamed")))
        return self._relay_request(request)

    def _relay_request(self, request: ServiceRequest) -> ServiceResponse:
        try:
            return self._embedding_proxy.handle_request(request)
        except EmbeddingUnavailableError as error:
            return self._fail_request(str(error))

    def _reject_search(self, request: ServiceRequest) -> ServiceResponse | None:
        if request.path != "/api/search":
            return None
        return self._fail_request("the soul searched the gate's mock engram server, whose ranking is not your server's")

    def _fail_request(self, reason: str) -> ServiceResponse:
        if not self.failures:
            self.failures.append(ServiceFailure(time.monotonic_ns(), reason))
        return ServiceResponse.from_json({"error": "unavailable"}, HTTPStatus.SERVICE_UNAVAILABLE)
