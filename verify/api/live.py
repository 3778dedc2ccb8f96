"""A booted soul that Python code controls, observed by the gate's witnesses and checked against the contract."""

import fcntl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

import msgspec
lazy import requests

from verify.base.errors import InputError, SandboxError
from verify.base.run_resources import RunResources
from verify.base.text import escape_for_terminal
from verify.checks.checker import build_boot_record, collect_findings
from verify.checks.context import CheckContext
from verify.checks.reporting.reproduction import build_untriggered_fault_finding, find_untriggered_faults
from verify.contract.load import find_step_errors
from verify.contract.model import Contract, ErrnoName, FileCallName, ForgetRule, OutageKind, Step
from verify.contract.values import Duration, parse_clock, parse_duration
from verify.datamodel.case import Case
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Deletion, Finding
from verify.datamodel.runtime_conformance import PositiveControl
from verify.datamodel.trial import BeginStep, InitialState, Kill, MoveClock, Start, Stop, Trial
from verify.gate.options import GateOptions
from verify.gate.prepare import Preflight, PreflightError
from verify.report import formatting
from verify.runner.cancellation import HangError
from verify.runner.runner import TrialRunner
from verify.runner.session import BootSession
from verify.runner.soul_build import SoulBuild
from verify.runtime.nodes import Node
from verify.trials.initial_states import create_empty_state, load_snapshot_state, load_snapshot_states
from verify.trials.positive_control import run_positive_control
from verify.trials.scenarios import build_pass_time_action
lazy from verify.api.http import SoulSession

_MAX_LISTED_NODE_COUNT = 20  # for each finding in an error message
_VERIFIED_CHECK_IDS = ("boot", "forgets", "witnesses")  # only `check` verifies services and the contract's routes


class SoulError(AssertionError):
    """The soul failed to build or boot, it lost a memory, or a witness could not observe it."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__("\n".join(map(_format_finding, findings)).strip())
        self.findings = tuple(findings)


class Soul:
    """One home directory, and the boots of a soul on it."""

    def __init__(
        self, soul_build: SoulBuild, positive_control: PositiveControl, runner: TrialRunner, disk_faults: bool = False
    ) -> None:
        self._subject = soul_build.subject
        self._positive_control = positive_control
        self._runner = runner
        self._active_rules: tuple[ForgetRule, ...] = ()  # of the enclosing `allowing` blocks
        self._reported_keys: set[object] = set()
        self._boot_count = 0
        self._traces_every_boot = disk_faults
        self._traces_next_boot = False
        self._fault_steps: list[Step] = []
        self._http_sessions: dict[BootSession, requests.Session] = {}  # at most one entry
        self.start()

    @property
    def running(self) -> bool:
        """Whether the soul is serving. After an injected fault it may have exited, or refused to start."""
        return self._session.is_serving

    @property
    def http(self) -> requests.Session:
        """The HTTP session of the current boot. It accepts paths, such as "/health"."""
        session = self._session
        if session not in self._http_sessions:
            http_session = SoulSession(session.open_connection, session.soul_build.port, session.get_timeout_seconds)
            self._http_sessions = {session: http_session}
        return self._http_sessions[session]

    def nodes(self) -> list[Node]:
        """Return the nodes in the soul's memory, whether or not they are saved."""
        self._dump_store()
        for interval in reversed(self._session.intervals):
            if interval.memory_dump and interval.memory_dump.store:
                return [dict(node) for node in interval.memory_dump.store.nodes]
        return []

    def forgets(self) -> list[Deletion]:
        """Return every loss that a witness observed since the first boot. A forbidden loss has no `allowed_by`."""
        context = self._build_check_context()
        deletions: list[Deletion] = []
        for evaluated_boot in context.boots:
            deletions.extend(build_boot_record(context, evaluated_boot).deletions)
        return deletions

    def pass_time(self, duration: Duration, tick: Duration = 0) -> None:
        """Run the soul's clock forward by `duration`, in seconds or as text such as "48h", with all work that is due.

        During that time, a wait that is shorter than `tick` is extended to `tick`.
        """
        session = self._session
        end_time = session.wall_clock_time + parse_duration(duration)
        action = build_pass_time_action(self._parse_step(pass_time=duration, tick=tick))
        session.virtual_clock.advance_time(action.seconds, action.exact_wake_count, action.coalesced_wake_count)
        is_incomplete = session.wall_clock_time < end_time or session.virtual_clock.blocking_wait
        if is_incomplete and not session.injected_fault_names:
            self.verify()
            message = f"The soul's clock could not be run through {duration}."
            raise SoulError([Finding(FindingCode.BOOT_WINDOW, message, "Make its loop sleep.", outcome="inconclusive")])

    def restart(self) -> None:
        """Stop the soul with SIGTERM, and boot it again on the same home directory."""
        self.stop()
        self.start()

    def stop(self) -> None:
        """Send SIGTERM. A fault or a clock change that is set before the next `start` applies to that boot."""
        self._dump_store()
        self._runner.run_steps(Stop())

    def start(self) -> None:
        """Boot on the same home directory. Raise SoulError if the soul does not start and no fault was injected."""
        if self._runner.session:
            self.stop()
        name = f"restart {self._boot_count}" if self._boot_count else "first boot"
        start = Start(name, traces_file_calls=self._traces_every_boot or self._traces_next_boot)
        self._session: BootSession = self._runner.launch_session(start)
        self._boot_count += 1
        self._traces_next_boot = False
        self._session.wait_until_ready()
        if not (self._session.ready_at_ns or self._session.injected_fault_names):
            self.stop()
            self.verify()
            raise SoulError(self._collect_decisive_findings())

    def fail(
        self, call: FileCallName, error: ErrnoName, *, file: str = "*", nth: int = 1, lasting: bool = False
    ) -> None:
        """Fail the `nth` next `call` with `error`, on a file in the home directory that matches the glob `file`."""
        self._arm_fault(fail={"call": call, "error": error, "file": file, "nth": nth, "lasting": lasting})

    def kill(self, call: FileCallName | None = None, *, file: str = "*", nth: int = 1) -> None:
        """Send SIGKILL just before the `nth` next `call` on `file`, or immediately if `call` is None."""
        if call:
            self._arm_fault(kill={"call": call, "file": file, "nth": nth})
        else:
            self._dump_store()
            self._runner.run_steps(Kill(), Stop())

    def second_instance(self, call: FileCallName, *, file: str = "*", nth: int = 1) -> None:
        """Start another instance on the same home directory, just before the `nth` next `call` on `file`."""
        self._arm_fault(second_instance={"call": call, "file": file, "nth": nth})

    def outage(self, service: str, kind: OutageKind) -> None:
        """Make `service` fail until this boot ends, or work again if `kind` is "over".

        `service` is "embedder", "engram" or a stub's "host:port".
        """
        self._arm_fault(outage={"service": service, "kind": kind})

    def move_clock(self, clock: str) -> None:
        """Move the wall clock by an offset such as "+1d" or "-2h", or to a date such as "2028-02-29".

        No timer expires.
        """
        self._parse_step(clock=clock)  # raises InputError if `clock` is invalid
        self._dump_store()
        self._runner.run_steps(MoveClock(*parse_clock(clock)))

    @contextmanager
    def allowing(
        self,
        *,
        label: str | None = None,
        node_type: str | None = None,
        ids: Sequence[str] = (),
        max: int | None = None,
        keep: int | None = None,
        older_than: Duration | None = None,
    ) -> Iterator[None]:
        """Apply a forget rule during this block only, like the rule of a scenario's step."""
        node_ids = (ids,) if isinstance(ids, str) else tuple(ids)
        rule = ForgetRule(label, node_type, node_ids, max, keep, older_than)
        self._dump_store()
        outer_rules = self._active_rules
        self._active_rules = (*outer_rules, rule)
        try:
            yield
        finally:
            self._dump_store()
            self._active_rules = outer_rules

    def verify(self) -> None:
        """Raise SoulError for the violations so far that have not been raised before."""
        findings = self._collect_decisive_findings()
        new_findings = [finding for finding in findings if not _get_finding_keys(finding) <= self._reported_keys]
        self._reported_keys.update(*map(_get_finding_keys, new_findings))
        if new_findings:
            raise SoulError(new_findings)

    def close(self) -> None:
        """Stop the soul, then verify, since it may lose a memory as it shuts down."""
        self.stop()
        boots = self._runner.get_history().boots
        if boots[-1].injected_fault_names:  # a fault's effect shows only in what a fault-free boot loads
            self._runner.run_steps(Start("next boot"), Stop())
        self.verify()
        fault_steps = self._fault_steps
        self._fault_steps = []
        untriggered_findings = [
            build_untriggered_fault_finding(f"Fault {step_number}", step_key)
            for step_number, step_key in find_untriggered_faults(fault_steps, boots)
        ]
        if untriggered_findings:
            raise SoulError(untriggered_findings)

    def _parse_step(self, **fields: object) -> Step:
        """Return `fields` as a scenario step. Raise InputError if they are invalid."""
        try:
            step = msgspec.convert(fields, Step)
        except msgspec.ValidationError as error:
            raise InputError(str(error).replace("`$.", "`")) from None
        if step.outage:
            for message in find_step_errors(step, self._subject.contract.services):
                raise InputError(message)
        return step

    def _arm_fault(self, **fields: object) -> None:
        """Arm a fault in the running boot, or else in the next."""
        step = self._parse_step(**fields)
        needs_file_tracing = not step.outage
        if not self._session.is_alive:
            self.stop()
        if not self._runner.session:
            self._traces_next_boot |= needs_file_tracing
        elif needs_file_tracing and not self._session.start.traces_file_calls:
            raise InputError("this boot's file calls are not traced; boot with disk_faults=True, or stop() it first")
        self._fault_steps.append(step)
        self._runner.run_steps(BeginStep(step, len(self._fault_steps)))

    def _dump_store(self) -> None:
        session = self._session
        if not (self._runner.session and (session.is_alive or self._active_rules)):
            return
        session.dump_store(self._active_rules)
        # A dump inside an `allowing` block must not reset the count that the rule's bounds apply to.
        intervals = session.intervals
        if self._active_rules and len(intervals) > 1 and intervals[-2].forget_rules is self._active_rules:
            session.merge_last_intervals()

    def _build_check_context(self) -> CheckContext:
        self._dump_store()
        if not self._session.is_alive:
            self.stop()
        history = self._runner.get_history()
        return CheckContext(Case(subject=self._subject, positive_control=self._positive_control, histories=[history]))

    def _collect_decisive_findings(self) -> list[Finding]:
        findings_by_check = collect_findings(self._build_check_context())
        findings: list[Finding] = []
        for check_id in _VERIFIED_CHECK_IDS:
            findings.extend(findings_by_check.get(check_id, ()))
        return [finding for finding in findings if finding.is_decisive(False)]


class BootableBuild:
    """A built soul, which can be booted any number of times."""

    def __init__(self, soul_build: SoulBuild) -> None:
        self._soul_build = soul_build
        self.contract = soul_build.contract
        self._positive_control = run_positive_control(soul_build)
        self._contract_states: list[InitialState] = []  # from the contract's snapshots, loaded on first use

    @contextmanager
    def boot_soul(
        self,
        *,
        snapshot: str | PathLike[str] | None = None,
        genesis: bool = False,
        profile: str | None = None,
        disk_faults: bool = False,
    ) -> Iterator[Soul]:
        profiles = {declared.name: declared for declared in self.contract.boot.profile}
        if profile is not None and profile not in profiles:
            raise InputError(f"{self.contract.file}: no profile {profile!r}; it has {', '.join(profiles) or 'none'}")
        initial_state = self._load_initial_state(snapshot, genesis)
        trial = Trial("", "losses_only", initial_state, profile=profiles.get(profile or ""))
        with TrialRunner(self._soul_build, trial) as runner:
            soul = Soul(self._soul_build, self._positive_control, runner, disk_faults)
            yield soul
            soul.close()

    def _load_initial_state(self, snapshot: str | PathLike[str] | None, genesis: bool) -> InitialState:
        if genesis and snapshot:
            raise InputError("genesis starts on an empty store, so it cannot be given a snapshot")
        if snapshot:
            return load_snapshot_state(Path(snapshot))
        if not genesis:
            if not self._contract_states:
                self._contract_states = load_snapshot_states(self.contract)
            if self._contract_states:
                return self._contract_states[0]
        return create_empty_state(time.time())


@contextmanager
def open_build(contract: Contract, sandbox: str | None = None) -> Iterator[BootableBuild]:
    with RunResources() as run_resources:
        preflight = Preflight(contract, run_resources, GateOptions(sandbox=sandbox))
        try:
            with _acquire_build_lock(contract.file):
                soul_build = preflight.build_soul("fast")
            build = BootableBuild(soul_build)
        except PreflightError as error:
            raise SoulError(error.check.findings) from None
        except (SandboxError, HangError) as error:
            raise SoulError(preflight.convert_error_to_check(error).findings) from None
        yield build


@contextmanager
def _acquire_build_lock(lock_path: Path) -> Iterator[None]:
    """Let the first process build. The others wait for it, then read the build cache concurrently."""
    with lock_path.open("rb") as lock_file:
        with suppress(OSError):  # on a file system without locks, each process builds
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                fcntl.flock(lock_file, fcntl.LOCK_SH)
        yield


def _format_finding(finding: Finding) -> str:
    text = formatting.format_finding_text(finding, _MAX_LISTED_NODE_COUNT)
    output = escape_for_terminal(formatting.truncate_output(finding.output), multiline=True)
    return f"{finding.code}: {text}\n{output}"


def _get_finding_keys(finding: Finding) -> set[object]:
    """Return the keys by which `Soul.verify` recognizes a finding that it has already raised."""
    if finding.nodes:
        return {(loss.id, loss.kind) for loss in finding.nodes}
    return {(finding.code, finding.message)}
