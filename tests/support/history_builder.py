"""Build histories and cases in memory, for unit tests of the checker. Nothing is compiled or booted.

builder = HistoryBuilder("kill").start_boot().forget_node("note-1").save_store().restart().stop_boot()
assert compute_outcome(builder) == ("block", {"forget.unexpected"})
"""

import json
import signal
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from verify.checks.checker import check_case
from verify.contract.load import parse_contract
from verify.contract.model import Route, Step
from verify.datamodel.case import Case, PreviousReleaseRun, RollbackHistories, SoulUnderTest
from verify.datamodel.coverage import Coverage
from verify.datamodel.events import NodeCreated, NodeForgotten
from verify.datamodel.history import Boot, History, HttpExchange, Interval, SentRequest, StoreDump
from verify.datamodel.result import BuildRecord, Inputs, Result, SandboxRecord, compute_verdict
from verify.datamodel.runtime_conformance import PositiveControl
from verify.datamodel.source import Audit, SymbolTable
from verify.datamodel.trial import InitialState, SendRequest, Start, Trial
from verify.store.snapshot import Store, StoreParseError, compute_fast_digest, parse_store

NOW = 1.8e9
DAY_SECONDS = 86_400
BUILD_SHA256 = "b" * 64
PASS_OUTCOME = ("pass", set())
JOURNAL_DIGESTS = frozenset({"digest of a journal file"})  # a value for `Boot.other_file_digests`
_COVERAGE_PROVENANCE = "HistoryBuilder"
_event_counter = count(1)


def make_node(node_id, content=None, label="note", node_type="Memory", **extra_fields):
    fields = {"content": content or f"The text of {node_id}.", "node_type": node_type, "label": label}
    return {"id": node_id, **fields, "salience": 0.5, "created_at": NOW - 1000} | extra_fields


NODES = [make_node(f"note-{number}") for number in (1, 2, 3)]
EDGES = [{"from_id": "note-1", "to_id": "note-2", "relation": "about"}]


def dump_memory(data):
    """Return the StoreDump that the runner records for a store file that contains `data`, or for no file."""
    if data is None:
        return StoreDump(Store())
    digest = compute_fast_digest([data])
    try:
        return StoreDump(parse_store(data), digest)
    except StoreParseError as error:
        return StoreDump(None, digest, str(error), error.is_truncated)


def make_initial_state(nodes=NODES, edges=EDGES, name="snapshot", tables=None, **fields):
    data = json.dumps({"nodes": nodes, "edges": edges} | (tables or {})).encode()
    return InitialState(name, data, dump_memory(data).store, NOW, **{"is_private": True} | fields)


def make_contract(lines=""):
    return parse_contract(f'{lines}\n[runtime]\npath = "rt"\nversion = "v1.0.0-20260501"'.encode(), Path("c.toml"))


def format_accept_entry(code, function=None):
    entry = f'[[accept]]\ncode = "{code}"\nreason = "known"\nexpires = 2999-01-01\n'
    return f'{entry}function = "{function}"\n' if function else entry


def format_forget_log_line(node):
    return f"[EG_DIAG] FORGET id={node['id']} label={node['label']}"


def make_exchange(route, body=None, status=200):
    if isinstance(route, str):
        route = Route(route)
    if body is None:
        body = {"ok": True}
    return HttpExchange(route, status, json.dumps(body).encode(), body)


def make_positive_control(**fields):
    """Return a control in which every witness detected both deletions, with `fields` replaced."""
    nodes = (
        make_node("control-a1", "Apple one.", "first1"),
        make_node("control-b2", "Zebras graze", "second2", "Knowledge"),
    )
    control = PositiveControl(
        nodes=nodes,
        unknown_id="no-such-node",
        log_lines=tuple(("stderr", format_forget_log_line(node)) for node in nodes),
        events=tuple(NodeForgotten(0, NOW, (), node["id"], json.dumps(node), "{}", True) for node in nodes),
        saved_ids_before=frozenset({"bystander", "control-a1", "control-b2"}),
        saved_ids_after=frozenset({"bystander"}),
    )
    return replace(control, **fields)


def make_soft_delete_control(**marker_fields):
    """Return the control of a runtime whose forget builtin sets `marker_fields` instead of removing the node."""
    node_pairs = tuple((node, node | marker_fields) for node in make_positive_control().nodes)
    return make_positive_control(remaining_node_pairs=node_pairs)


def do_nothing(builder):
    return builder


class HistoryBuilder:
    """Simulates one trial of a soul that has a `memory` and a store `file`, and records what the runner would observe.

    Each method returns the builder. A `by` parameter names the soul's function that makes the call.
    """

    def __init__(self, purpose="ordinary", initial_state=None, name=None, fixtures=None, **trial_fields):
        self.trial = Trial(name or f"{purpose} trial", purpose, initial_state or make_initial_state(), **trial_fields)
        self.file = self.trial.initial_state.data
        self.clock = self.trial.initial_state.start_time
        self.boots = []
        self.fixtures = dict(fixtures or {})

    @property
    def history(self):
        return History(self.trial, self.boots)

    @property
    def now_ns(self):
        """A monotonic time after every recorded event, and before the next."""
        return next(_event_counter)

    def start_boot(self, loads=None, **start_fields):
        """Load the store file, or else the bytes in `loads`, as a soul that replays a journal does."""
        self._start = Start(**{"name": f"boot {len(self.boots) + 1}"} | start_fields)
        self._append_action(self._start)
        data = loads or self.file
        self.memory = json.loads(data) if data and dump_memory(data).store else {"nodes": [], "edges": []}
        self._intervals = []
        self._log_lines = []
        self._events = []
        self._probes = [make_exchange("GET /health")]
        self._ready_at_ns = self.now_ns
        return self

    def record_event(self, event_type, *fields, by="work"):
        self._events.append(event_type(self.now_ns, self.clock, (by, "main"), *fields))
        return self

    def log_deletion(self, node):
        """Write a FORGET line for `node`, without deleting it."""
        self._log_lines.append(format_forget_log_line(node))
        return self

    def create_node(self, node_id, by="remember", **fields):
        node = make_node(node_id, created_at=self.clock, **fields)
        self.memory["nodes"].append(node)
        return self.record_event(NodeCreated, node_id, node["content"], node["node_type"], node["label"], by=by)

    def forget_node(self, node_id, by="tidy", logged=True):
        node = self._get_node(node_id)
        if logged:
            self.log_deletion(node)
        return self.drop_nodes(node_id).record_event(NodeForgotten, node_id, json.dumps(node), "{}", True, by=by)

    def forget_nodes(self, *node_ids):
        for node_id in node_ids:
            self.forget_node(node_id)
        return self

    def drop_nodes(self, *node_ids):
        """Remove the nodes and their edges from memory, without a tap event or a log line."""
        self.memory["nodes"] = [node for node in self.memory["nodes"] if node["id"] not in node_ids]
        edges = self.memory["edges"]
        self.memory["edges"] = [edge for edge in edges if {edge["from_id"], edge["to_id"]}.isdisjoint(node_ids)]
        return self

    def update_node(self, node_id, **fields):
        self._get_node(node_id).update(fields)
        return self

    def remove_field(self, node_id, field_name):
        del self._get_node(node_id)[field_name]
        return self

    def set_table(self, name, value):
        self.memory[name] = value
        return self

    def save_store(self, data=None):
        self.file = self.serialize_memory() if data is None else data
        return self

    def serialize_memory(self):
        return json.dumps(self.memory).encode()

    def write_fixture(self, name, data):
        self.fixtures[name] = data
        return self

    def advance_clock(self, seconds):
        self.clock += seconds
        return self

    def record_probe(self, route, body=None, status=200):
        """Record the response to one of the contract's routes."""
        self._probes.append(make_exchange(route, body, status))
        return self

    def send_request(self, step, action=do_nothing, body=None, status=200):
        """Record `step` in its own interval, during which `action` is called with the builder."""
        if isinstance(step, str):
            step = Step(step)
        step_number = 1 + sum(isinstance(earlier, SendRequest) for earlier in self.trial.actions)
        self._append_action(SendRequest(step, step_number))
        action(self.record_dump())
        request = SentRequest(step_number, step, make_exchange(step, body, status), required_node_ids=step.keeps)
        return self.record_dump(
            sent_requests=[request], forget_rules=step.forget, mutable_file_patterns=step.may_change
        )

    def record_dump(self, **interval_fields):
        """End the current interval. `interval_fields` replace the observed fields of the Interval."""
        has_tap = self._start.program != "release"
        observed_fields = {
            "memory_dump": dump_memory(self.serialize_memory()) if has_tap else None,
            "log_lines": self._log_lines if self._start.eg_diag else [],
            "events": self._events if has_tap else [],
            "fixtures": dict(self.fixtures),
        }
        fields = observed_fields | interval_fields
        self._intervals.append(Interval(end_time=self.clock, dumped_at_ns=self.now_ns, **fields))
        self._log_lines = []
        self._events = []
        return self

    def stop_boot(self, missing_witness=None, **fields):
        """End the boot. `missing_witness` has unknown coverage, and `fields` replace those of a healthy Boot."""
        if fields.get("has_exited_early") or missing_witness == "memory":
            self.record_dump(memory_dump=None)
        else:
            self.record_dump()
        name = f"{self.trial.name}, {self._start.name}"
        default_fields = {
            "disk_dump": dump_memory(self.file),
            "coverage": self._build_coverage(name, missing_witness),
            "network_coverage": Coverage.create_complete(f"{name}: network", "all", 0, _COVERAGE_PROVENANCE),
            "ready_at_ns": self._ready_at_ns,
            "running_sha256": BUILD_SHA256 if self._start.program == "release" else None,
            "has_probed_routes": fields.get("ready_at_ns") != 0,
            "route_probes": self._probes,
        }
        self.boots.append(
            Boot(
                name=name, start=self._start, end_time=self.clock, intervals=self._intervals, **default_fields | fields
            )
        )
        return self.advance_clock(1)

    def restart(self):
        return self.stop_boot().start_boot()

    def fail_boot(self, **fields):
        """End the boot with an exit before it is ready."""
        default_fields = {"ready_at_ns": 0, "has_exited_early": True, "exit_status": 1, "route_probes": []}
        return self.stop_boot(**default_fields | fields)

    def kill_boot(self, **fields):
        """End the boot with an injected SIGKILL."""
        return self.stop_boot(injected_fault_names="kill", has_exited_early=True, exit_status=-signal.SIGKILL, **fields)

    def _build_coverage(self, boot_name, missing_witness):
        witnesses = ["disk"]
        if self._start.eg_diag:
            witnesses.append("log")
        if self._start.program != "release":
            witnesses += ["tap", "memory"]
        coverage = {
            witness: Coverage.create_complete(f"{boot_name}: {witness}", "all", 1, _COVERAGE_PROVENANCE)
            for witness in witnesses
        }
        if missing_witness:
            source = f"{boot_name}: {missing_witness}"
            coverage[missing_witness] = Coverage.create_unknown(source, "all", "it was unavailable")
        return coverage

    def _append_action(self, action):
        self.trial = replace(self.trial, actions=(*self.trial.actions, action))

    def _get_node(self, node_id):
        return next(node for node in self.memory["nodes"] if node["id"] == node_id)


def run_release_boot(builder, program, action=do_nothing):
    """Boot `program` and call `action`. Then save and stop, unless `action` ended the boot."""
    boot_count = len(builder.boots)
    action(builder.start_boot(program=program, eg_diag=False))
    if len(builder.boots) == boot_count:
        builder.save_store().stop_boot()
    return builder


def make_previous_release(
    *,
    before_upgrade=do_nothing,
    upgrade=do_nothing,
    rollback=do_nothing,
    second_upgrade=do_nothing,
    control=do_nothing,
    contract_lines="",
    initial_state=None,
    single_write_histories=(),
):
    """Return a value for `Case.previous`.

    The first four parameters are the actions of the alternating history's boots. `control` is the action of the second
    of three boots of the previous release alone. `contract_lines` are the previous release's.
    """
    initial_state = initial_state or make_initial_state()
    control_builder = HistoryBuilder("rollback", initial_state, "control")
    for action in (do_nothing, control, do_nothing):
        run_release_boot(control_builder, "previous", action)
    alternating_builder = HistoryBuilder("rollback", initial_state, "alternating")
    run_release_boot(alternating_builder, "previous", before_upgrade)
    run_release_boot(alternating_builder, "observed", upgrade)
    run_release_boot(alternating_builder, "previous", rollback)
    run_release_boot(alternating_builder, "observed", second_upgrade)
    histories = RollbackHistories(control_builder.history, alternating_builder.history, list(single_write_histories))
    previous_case = replace(make_case(contract_lines=contract_lines), histories=[])
    return PreviousReleaseRun(name="v1", commit="1" * 40, case=previous_case, rollbacks=[histories])


def make_case(*builders, contract_lines="", subject=None, **fields):
    """Return a case with the histories of `builders`, and a healthy trial for each check that needs one to pass.

    `subject` replaces fields of the SoulUnderTest, and `fields` those of the Case.
    """
    scenario_names = {builder.trial.scenario_name for builder in builders} - {None}
    for name in scenario_names:
        contract_lines += f'\n[[scenario]]\nname = "{name}"\nstep = [{{request = "GET /"}}]'
    contract = make_contract(contract_lines)
    subject_fields = {
        "contract": contract,
        "build": BuildRecord("whole", "by hand", BUILD_SHA256, "cc", "ld", (), (), None, 1, 1),
        "sandbox": SandboxRecord("none"),
        "audit": Audit((), {}, 1),
        "sanitized_symbols": SymbolTable(0, [], [], []),
    }
    histories = [builder.history for builder in builders]
    for purpose in ("ordinary", "quoted", "long"):
        histories.append(_make_healthy_history(purpose, contract, min(scenario_names, default=None)))
    default_fields = {
        "subject": SoulUnderTest(**subject_fields | (subject or {})),
        "positive_control": make_positive_control(),
        "histories": histories,
        "is_deep": True,
    }
    return Case(**default_fields | fields)


def _make_healthy_history(purpose, contract, scenario_name):
    initial_state = make_initial_state(name="canaries", is_private=False)
    builder = HistoryBuilder(purpose, initial_state, f"healthy {purpose} trial", scenario_name=scenario_name)
    builder.start_boot()
    for route in contract.route:
        builder.record_probe(Route(route.request))
    return builder.stop_boot().history


def build_result(case):
    """Check `case`, and return a Result that every report format can render."""
    checker_result = check_case(case)
    return Result(
        verdict=compute_verdict(checker_result.checks),
        tool_version="0",
        started="2027-01-01T00:00:00+00:00",
        seconds=0,
        deep=case.is_deep,
        strict=case.is_strict,
        inputs=Inputs("c.toml", "0" * 64, "dist/soul.c", "v1.0.0-20260501"),
        checks=checker_result.checks,
        scope=checker_result.scope,
        sites=checker_result.sites,
        boots=checker_result.boots,
    ).attach_seal()


def check_histories(*builders, **options):
    """Return the Result of `make_case(*builders, **options)`."""
    return build_result(make_case(*builders, **options))


def get_finding_codes(result):
    """Return the codes of the findings that decided the verdict."""
    return {finding.code for finding in result.findings if finding.is_decisive(result.strict)}


def get_outcome(result):
    return result.verdict, get_finding_codes(result)


def compute_outcome(*builders, **options):
    """Return the verdict and the decisive codes of `make_case(*builders, **options)`."""
    return get_outcome(check_histories(*builders, **options))


def make_block_outcome(*codes):
    return "block", set(codes)


def make_inconclusive_outcome(*codes):
    return "inconclusive", set(codes)
