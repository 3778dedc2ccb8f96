"""Run the gate: the preflight checks, the trials and the checker.

An error in one stage never discards what earlier stages showed. It adds a finding that is at best INCONCLUSIVE, so the
verdict is BLOCK if a completed history blocks, and is never PASS. KeyboardInterrupt and InputError propagate.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, date, datetime
from pathlib import Path

from msgspec.structs import replace

from verify.base.files import compute_sha256
from verify.base.run_resources import RunResources
from verify.base.version import __version__
from verify.build.artifacts import DEBUG_FILENAME, EXECUTABLE_FILENAME, BuildArtifacts, BuildMode
from verify.contract.gold import load_gold_set
from verify.contract.model import Contract
from verify.datamodel.case import Case, PreviousReleaseRun
from verify.datamodel.compaction import compact_result
from verify.datamodel.history import History
from verify.datamodel.result import Check, Finding, Result, StoreRecord, build_skipped_check, compute_verdict
from verify.datamodel.trial import InitialState
from verify.gate.debug_log import print_debug_log
from verify.gate.options import GateOptions
from verify.gate.outputs import (
    prepare_output_directory,
    require_releasable_directory,
    require_writable_directory,
    save_home_directories,
    write_artifact,
)
from verify.gate.partial_results import add_error_checks, restrict_to_observed_findings
from verify.gate.prepare import Preflight
from verify.runner.cancellation import HangError
from verify.runner.soul_build import SoulBuild
from verify.trials.initial_states import load_snapshot_states
lazy from verify.checks.checker import CheckerResult, check_case
lazy from verify.checks.reporting.gold_answers import add_lost_gold_answers
lazy from verify.contract.loosened.revision import find_loosenings_since
lazy from verify.gate.previous_release import CheckedOutRevision, check_out_revision, run_previous_release
lazy from verify.gate.source_locations import add_source_locations
lazy from verify.sandbox.tools import ToolSandbox
lazy from verify.trials.explore.shrinking import run_minimal_replays
lazy from verify.trials.schedule import TrialSchedule

CHECK_ORDER = ("pin", "builtins", "build", "sandbox", "boot", "routes", "forgets")


def run_gate_since(
    base: str | None, contract: Contract, options: GateOptions, progress: Callable[[str], None] = lambda step: None
) -> Result:
    """Return the gate's result. With the git revision `base`, it also lists what was loosened since then."""
    if base is None:
        return run_gate(contract, options, progress)
    base_name, loosenings = find_loosenings_since(base, contract)  # first, so that a bad revision costs no build
    return replace(run_gate(contract, options, progress), base=base_name, loosened=loosenings).attach_seal()


def run_gate(contract: Contract, options: GateOptions, progress: Callable[[str], None] = lambda step: None) -> Result:
    """Return the gate's result, and on a pass write the artifact. Raise InputError for an invalid input file."""
    output_directory = options.out
    if output_directory:
        prepare_output_directory(output_directory)
        require_releasable_directory(contract.root)
    with RunResources() as resources:
        previous = None
        if options.previous is not None:
            previous = check_out_revision(options.previous, contract, resources)
        result, artifacts, _ = verify_soul(contract, options, resources, progress, previous)
    if output_directory and artifacts and result.verdict == "pass" and not options.smoke:
        result = replace(result, artifact=str(output_directory / EXECUTABLE_FILENAME)).attach_seal()
        write_artifact(output_directory, artifacts.files[EXECUTABLE_FILENAME], artifacts.files[DEBUG_FILENAME])
    return result


def verify_soul(
    contract: Contract,
    options: GateOptions,
    resources: RunResources,
    progress: Callable[[str], None],
    previous: CheckedOutRevision | None = None,
    *,
    has_signing_secret: bool = False,
    hidden_file: Path | None = None,
) -> tuple[Result, BuildArtifacts | None, ToolSandbox | None]:
    """Run the gate without writing an artifact. `has_signing_secret` and `hidden_file` are passed to Preflight."""
    start_time = datetime.now(UTC)
    start_seconds = time.monotonic()
    if options.keep:
        require_writable_directory(options.keep)
    snapshots = load_snapshot_states(contract, options.snapshots)
    gold_set = load_gold_set(contract)
    preflight = Preflight(contract, resources, options, has_signing_secret=has_signing_secret, hidden_file=hidden_file)
    run = _GateRun(preflight, options, snapshots, start_time.date(), progress)
    with resources.open_thread_pool(1) as executor:
        digest_future = executor.submit(_compute_snapshot_digests, snapshots)
        run.run_stages(previous)
        digest_by_file = digest_future.result()
    checks = run.collect_checks(lambda check: add_lost_gold_answers(check, gold_set, run.checked_case))
    decisive_findings = [finding for finding in _iter_findings(checks) if finding.is_decisive(options.strict)]
    kept_directory = _save_relevant_histories(options.keep, run.histories, decisive_findings) if options.keep else None
    checker_result = run.checker_result
    print_debug_log(checker_result)
    result = Result(
        verdict=compute_verdict(checks),
        tool_version=__version__,
        started=start_time.isoformat(timespec="seconds"),
        seconds=round(time.monotonic() - start_seconds, 3),
        smoke=options.smoke,
        deep=options.deep,
        strict=options.strict,
        inputs=replace(preflight.inputs, snapshot_sha256=_combine_digests(digest_by_file.values())),
        build=preflight.programs.record if preflight.programs else None,
        sandbox=preflight.sandbox_record,
        checks=checks,
        scope=checker_result.scope,
        sites=checker_result.sites,
        boots=checker_result.boots,
        kept=kept_directory,
        previous=checker_result.previous,
        routes=checker_result.routes,
        calls=checker_result.calls,
        stores=_build_store_records(snapshots, digest_by_file, run, decisive_findings),
        suppressions=checker_result.count_suppressions(),
    )
    return compact_result(result).attach_seal(), preflight.programs, preflight.tool_sandbox


class _GateRun:
    """The stages of one run. `checker_result` and `histories` are those of `checked_case`, the last one checked."""

    def __init__(
        self,
        preflight: Preflight,
        options: GateOptions,
        snapshots: list[InitialState],
        today: date,
        progress: Callable[[str], None],
    ) -> None:
        self.histories: list[History] = []
        self.checked_case: Case | None = None
        self._checker_result: CheckerResult | None = None
        self._error_checks: list[Check] = []
        self._preflight = preflight
        self._options = options
        self._snapshots = snapshots
        self._today = today
        self._report_progress = progress

    @property
    def checker_result(self) -> CheckerResult:
        return self._checker_result or CheckerResult(())

    def run_stages(self, previous: CheckedOutRevision | None) -> None:
        soul = None
        with self._capture_error():
            soul = self._build_soul()
        case = self._run_trials(soul) if soul else None
        if not (soul and case):
            return
        if previous:
            with self._capture_error():
                case_with_previous = replace(case, previous=self._run_previous_release(previous, soul))
                self._check_case(case_with_previous)
                case = case_with_previous
        with self._capture_error():
            if not self._checker_result:
                self._check_case(case)
            if case.explorations and not self._error_checks:
                self._shrink_findings(soul, case)

    def collect_checks(self, add_gold_answers: Callable[[Check], Check]) -> tuple[Check, ...]:
        """Return the checks of every stage, with gold answers and source locations added to their findings."""
        check_by_id = self._preflight.checks | {check.id: check for check in self.checker_result.checks}
        if "forgets" in check_by_id:
            with self._capture_error():
                check_by_id["forgets"] = add_gold_answers(check_by_id["forgets"])
        checks = tuple(check_by_id.values())
        sources = self._preflight.sources
        if sources and any(finding.nodes for finding in _iter_findings(checks)):
            with self._capture_error():
                checks = add_source_locations(checks, sources, self.checker_result.sites, self.histories)
        checks = add_error_checks(checks, self._error_checks, self._options.strict)
        return _add_skipped_checks(checks)

    @contextmanager
    def _capture_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._record_error(error)

    def _record_error(self, error: Exception) -> None:
        self._error_checks.append(self._preflight.convert_error_to_check(error))

    def _build_soul(self) -> SoulBuild:
        self._report_progress("building")
        mode = self._get_quick_build_mode()
        if self._options.out and not self._options.smoke:
            mode = "whole"
        soul = self._preflight.build_soul(mode)
        if self._options.deep:
            soul.variants["sanitized"] = self._preflight.build_sanitized_soul(soul)
        return soul

    def _get_quick_build_mode(self) -> BuildMode:
        return "smoke" if self._options.smoke else "fast"

    def _run_trials(self, soul: SoulBuild) -> Case | None:
        """Return the complete case. After an error, check the completed histories and return None."""
        schedule = TrialSchedule(soul, self._snapshots, self._options.deep, self._report_progress)
        with self._capture_error():
            return schedule.run_trials()
        if compute_verdict(self._error_checks) != "block":  # a hang blocks by itself
            with self._capture_error():
                self._check_partial_case(schedule.build_partial_case())
        return None

    def _check_partial_case(self, case: Case | None) -> None:
        if not (case and case.histories):
            return
        result = check_case(self._apply_options(case))
        checks = tuple(restrict_to_observed_findings(check, self._options.strict) for check in result.checks)
        self._checker_result = replace(result, checks=checks, scope=())  # the scope describes a complete run
        self.checked_case = case
        self.histories = case.histories

    def _check_case(self, case: Case) -> None:
        self._checker_result = check_case(self._apply_options(case))
        self.checked_case = case
        rollbacks = case.previous.rollbacks if case.previous else []
        self.histories = case.histories + [history for rollback in rollbacks for history in rollback.histories]

    def _apply_options(self, case: Case) -> Case:
        return replace(case, is_strict=self._options.strict, show_content=self._options.show_content, today=self._today)

    def _run_previous_release(self, revision: CheckedOutRevision, soul: SoulBuild) -> PreviousReleaseRun:
        errors: list[Exception] = []
        try:
            mode = self._get_quick_build_mode()
            run = run_previous_release(
                revision, self._preflight, soul, mode, self._snapshots, self._report_progress, errors.append
            )
            for error in errors:
                if isinstance(error, HangError):
                    raise error
        except HangError as hang:
            soul.cancellation.raise_if_cancelled()  # otherwise the hang is in the previous release
            return PreviousReleaseRun(name=revision.name, commit=revision.commit, build_error=hang.finding.message)
        for error in errors:
            self._record_error(error)
        return run

    def _shrink_findings(self, soul: SoulBuild, case: Case) -> None:
        findings = _iter_findings(self.checker_result.checks)
        if replays := run_minimal_replays(soul, self._apply_options(case), findings):
            self._check_case(replace(case, histories=case.histories + replays))


def _iter_findings(checks: Iterable[Check]) -> Iterator[Finding]:
    for check in checks:
        yield from check.findings


def _add_skipped_checks(checks: tuple[Check, ...]) -> tuple[Check, ...]:
    present_ids = {check.id for check in checks}
    missing_ids = [check_id for check_id in CHECK_ORDER if check_id not in present_ids]
    return (*checks, *(build_skipped_check(check_id, "not run") for check_id in missing_ids))


def _save_relevant_histories(directory: Path, histories: list[History], findings: list[Finding]) -> str | None:
    """Save the histories that showed `findings`, or else the reference trials. Return the new directory, if any."""
    failed_boots = {name for finding in findings for name in finding.boots}
    selected = [history for history in histories if any(boot.name in failed_boots for boot in history.boots)]
    if not selected:
        selected = [history for history in histories if history.trial.kind.is_reference]
    return str(save_home_directories(directory, selected)) if selected else None


def _build_store_records(
    snapshots: Sequence[InitialState], digest_by_file: dict[str, str], run: _GateRun, findings: list[Finding]
) -> tuple[StoreRecord, ...]:
    """Return a record for each of several snapshots, with the codes of those `findings` that it showed."""
    records = []
    for snapshot in snapshots:
        snapshot_file = snapshot.snapshot_file
        if snapshot_file and run.histories:
            codes = _list_snapshot_codes(snapshot_file, run, findings)
            records.append(StoreRecord(snapshot_file, digest_by_file[snapshot_file], len(snapshot.store.nodes), codes))
    return tuple(records)


def _list_snapshot_codes(snapshot_file: str, run: _GateRun, findings: list[Finding]) -> tuple[str, ...]:
    histories = [history for history in run.histories if history.trial.initial_state.snapshot_file == snapshot_file]
    boot_names = {boot.name for history in histories for boot in history.boots}
    runtime_codes = run.checker_result.runtime_codes_by_snapshot.get(snapshot_file, ())
    codes = []
    for finding in findings:
        is_runtime_finding = not finding.boots and finding.code in runtime_codes
        if is_runtime_finding or not boot_names.isdisjoint(finding.boots):
            codes.append(finding.code)
    return tuple(dict.fromkeys(codes))


def _compute_snapshot_digests(snapshots: Iterable[InitialState]) -> dict[str, str]:
    return {snapshot.snapshot_file: compute_sha256(snapshot.data or b"") for snapshot in snapshots}


def _combine_digests(digests: Iterable[str]) -> str | None:
    """Return the only one of `digests`. Of several, return the digest of all of them, sorted, one per line."""
    lines = sorted(digests)
    if len(lines) > 1:
        return compute_sha256("".join(f"{line}\n" for line in lines).encode())
    return lines[0] if lines else None
