"""Run the conditions of an ablation plan, or merge the results of separate runs.

Every condition is built in a temporary directory, so no such build can be released.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import msgspec

from verify.base.errors import InputError
from verify.base.files import compute_sha256, read_bytes
from verify.base.git import get_source_state
from verify.base.run_resources import RunResources, get_boot_concurrency
from verify.base.text import format_list
from verify.build.artifacts import EXECUTABLE_FILENAME
from verify.contract.gold import GoldQuery, compute_gold_digest, find_duplicates
from verify.contract.lock import pin_runtime
from verify.contract.model import Contract, Scenario
from verify.contract.values import substitute_placeholders
from verify.datamodel.result import Inputs
from verify.datamodel.trial import InitialState
from verify.evaluation.embeddings import EmbeddingProxy
from verify.evaluation.harness import EvaluationHarness
from verify.evaluation.measures import (
    Measurement,
    MeasurementContext,
    run_recall_measurement,
    run_scenario_measurement,
    run_scorer_measurement,
)
from verify.evaluation.patching import create_patched_contract
from verify.evaluation.plan import (
    BASELINE_CONDITION_ID,
    AblationCondition,
    AblationPlan,
    build_no_effect_error,
    require_changed_env,
    select_plan_scenarios,
)
from verify.evaluation.recall import compute_store_digest, load_measurement_queries, load_measurement_state
from verify.evaluation.results import (
    AblationResults,
    ConditionResult,
    RunProvenance,
    build_ablation_results,
    load_results,
)
from verify.evaluation.statistics import require_scipy
from verify.gate.options import GateOptions
from verify.gate.prepare import PreflightError

type _Measure = Callable[[MeasurementContext], Measurement]


def run_ablation_plan(
    contract: Contract,
    plan: AblationPlan,
    options: GateOptions,
    *,
    condition_ids: Collection[str] = (),
    record: bool = False,
    job_count: int | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> AblationResults:
    """Run the conditions in `condition_ids`, or all of them if it is empty.

    An invalid plan or gold set raises InputError before the first boot.
    """
    require_scipy()
    initial_state = load_measurement_state(contract, options)
    conditions = _select_conditions(plan, condition_ids)
    queries = load_measurement_queries(contract, initial_state) if plan.document.recall else ()
    scenarios = select_plan_scenarios(plan, contract)
    require_changed_env(plan, contract)
    _require_scorer_programs(plan)
    fixture_digests = _compute_fixture_digests(contract, plan, initial_state, queries)
    measures = _list_measures(plan, queries, scenarios)
    source_state = get_source_state(contract.root)
    with EmbeddingProxy(contract, record) as embedding_proxy, RunResources() as run_resources:
        harnesses = _build_harnesses(contract, plan, conditions, run_resources, options, progress)

        def run_measurement(condition: AblationCondition, seed: int, measure: _Measure) -> Measurement:
            trial_name = f"{condition.id}, seed {seed}"
            harness = harnesses[condition.id]
            progress(f"measuring {trial_name}")
            env = substitute_placeholders(plan.document.env | condition.env, {"seed": str(seed)})
            trial = harness.build_trial(trial_name, env, initial_state)
            return measure(MeasurementContext(condition.id, seed, harness, trial, embedding_proxy))

        with run_resources.open_thread_pool(job_count or get_boot_concurrency()) as pool:
            jobs = product(conditions, plan.document.seeds, measures)
            futures = [pool.submit(run_measurement, *job) for job in jobs]
            measurements = [future.result() for future in futures]
    fixture_digests |= _get_input_digests(harnesses[BASELINE_CONDITION_ID].inputs, embedding_proxy)
    provenance_by_condition = {
        condition.id: RunProvenance(
            source_state.commit, source_state.is_dirty, fixture_digests, harnesses[condition.id].executable_sha256
        )
        for condition in conditions
    }
    k = contract.recall.k if contract.recall else None
    return build_ablation_results(plan, k, provenance_by_condition, measurements)


def merge_ablation_results(plan: AblationPlan, files: Sequence[Path]) -> AblationResults:
    """Combine the results in `files`, which together must contain each condition of `plan` exactly once."""
    require_scipy()
    results_by_file = {file: load_results(file) for file in files}
    _require_same_inputs(plan, results_by_file)
    rows: list[ConditionResult] = []
    measurements: list[Measurement] = []
    for results in results_by_file.values():
        rows += results.rows
        measurements += results.trials
    if duplicate_ids := find_duplicates(row.condition for row in rows):
        raise InputError(f"more than one of the files to merge contains {format_list(duplicate_ids)}")
    provenance_by_condition = {row.condition: row.origin for row in rows}
    missing_ids = [name for name in plan.document.condition_ids if name not in provenance_by_condition]
    if missing_ids:
        raise InputError(f"{plan.file}: none of the files to merge contains {format_list(missing_ids)}")
    return build_ablation_results(plan, results_by_file[files[0]].k, provenance_by_condition, measurements)


def find_scorer_files(plan: AblationPlan) -> Iterator[tuple[str, Path]]:
    """Yield each argument of a scorer's command that names a file relative to the plan, with the file's path."""
    for scorer in plan.document.scorer:
        for argument in scorer.command:
            path = plan.file.parent / argument
            # Unlike Path.is_file, this does not raise on an argument that is too long for a filename.
            if not argument.startswith("/") and os.path.isfile(path):  # noqa: PTH113
                yield argument, path


def _select_conditions(plan: AblationPlan, condition_ids: Collection[str]) -> list[AblationCondition]:
    if unknown_ids := sorted(set(condition_ids) - set(plan.document.condition_ids)):
        raise InputError(f"{plan.file}: it has no condition {format_list(unknown_ids)}")
    return [condition for condition in plan.document.condition if not condition_ids or condition.id in condition_ids]


def _list_measures(plan: AblationPlan, queries: Sequence[GoldQuery], scenarios: Sequence[Scenario]) -> list[_Measure]:
    measures: list[_Measure] = []
    if queries:
        measures.append(partial(run_recall_measurement, queries=queries))
    if scenarios:
        measures.append(partial(run_scenario_measurement, scenarios=scenarios))
    for scorer in plan.document.scorer:
        measures.append(partial(run_scorer_measurement, scorer=scorer, working_directory=plan.file.parent))
    return measures


def _require_same_inputs(plan: AblationPlan, results_by_file: dict[Path, AblationResults]) -> None:
    """Raise InputError unless all results come from `plan`, one commit and the same fixtures."""
    first_file = next(iter(results_by_file))
    expected = _get_commit_and_fixtures(results_by_file[first_file])
    for file, results in results_by_file.items():
        if results.plan_sha256 != plan.sha256:
            raise InputError(f"{file}: it was run under another plan than {plan.file}, or before that was edited")
        actual = _get_commit_and_fixtures(results)
        differing_names = sorted(name for name in expected | actual if expected.get(name) != actual.get(name))
        if differing_names:
            raise InputError(f"{first_file} and {file} cannot be merged: they differ in {format_list(differing_names)}")


def _get_commit_and_fixtures(results: AblationResults) -> dict[str, str | None]:
    provenance = results.rows[0].origin
    return {"commit": provenance.commit, **provenance.fixtures}


def _require_scorer_programs(plan: AblationPlan) -> None:
    for scorer in plan.document.scorer:
        program = scorer.command[0]
        if not shutil.which(plan.file.absolute().parent / program if "/" in program else program):
            raise InputError(f"{plan.file}: the scorer `{scorer.name}` cannot run `{program}`: no such program")


def _compute_fixture_digests(
    contract: Contract, plan: AblationPlan, initial_state: InitialState, queries: Sequence[GoldQuery]
) -> dict[str, str]:
    digests = {"store": compute_store_digest(initial_state)}
    if queries:
        digests["gold"] = compute_gold_digest(queries)
    files = {name: contract.root / name for name in contract.boot.files.values()}
    files.update(find_scorer_files(plan))
    return digests | {name: compute_sha256(read_bytes(file)) for name, file in files.items()}


def _get_input_digests(inputs: Inputs, embedding_proxy: EmbeddingProxy) -> dict[str, str]:
    digests = {"contract": inputs.contract_sha256, "soul": inputs.source_sha256 or "", "lock": inputs.lock_sha256 or ""}
    if recording_digest := embedding_proxy.recording_digest:
        digests["recording"] = recording_digest
    return digests


def _build_harnesses(
    contract: Contract,
    plan: AblationPlan,
    conditions: Sequence[AblationCondition],
    run_resources: RunResources,
    options: GateOptions,
    progress: Callable[[str], None],
) -> dict[str, EvaluationHarness]:
    """Return a harness for the baseline and for each of `conditions`, by condition id.

    The build mode is "whole", the only one in which equal sources give equal executables. The baseline is built first,
    because its build checks the user's own lock file.
    """
    contracts = {
        condition.id: _create_condition_contract(contract, plan, condition, run_resources)
        for condition in plan.document.condition
    }
    progress(f"building {BASELINE_CONDITION_ID}")
    baseline = EvaluationHarness.from_contract(contract, run_resources, options, "whole")
    harnesses = {BASELINE_CONDITION_ID: baseline}
    for condition in conditions:
        _require_variables_in_executable(plan, condition, baseline)
        if not (condition.patch or condition.cflags):
            harnesses[condition.id] = baseline
            continue
        progress(f"building {condition.id}")
        try:
            harness = EvaluationHarness.from_contract(contracts[condition.id], run_resources, options, "whole")
        except PreflightError as error:
            output = "".join(f"\n{finding.output}" for finding in error.check.findings if finding.output)
            raise InputError(f"{plan.file}: condition {condition.id} does not build: {error}{output}") from error
        if harness.executable_sha256 == baseline.executable_sha256:
            raise build_no_effect_error(plan, condition, f"it builds the same executable as {BASELINE_CONDITION_ID}")
        harnesses[condition.id] = harness
    return harnesses


def _require_variables_in_executable(
    plan: AblationPlan, condition: AblationCondition, baseline: EvaluationHarness
) -> None:
    files = baseline.soul_build.artifacts.files
    unread_names = [name for name in condition.env if name.encode() not in files[EXECUTABLE_FILENAME]]
    if unread_names and not condition.indirect:
        reason = f"the executable never names {format_list(unread_names)}. If it is read anyway, set indirect = true"
        raise build_no_effect_error(plan, condition, reason)


def _create_condition_contract(
    contract: Contract, plan: AblationPlan, condition: AblationCondition, run_resources: RunResources
) -> Contract:
    if condition.patch:
        patch_file = plan.file.parent / condition.patch
        patch_text = plan.patches[condition.id]
        contract = create_patched_contract(contract, patch_text, patch_file, condition.patch_root, run_resources)
        pin_runtime(contract)
    build_table = msgspec.structs.replace(contract.build, cflags=(*contract.build.cflags, *condition.cflags))
    return msgspec.structs.replace(contract, build=build_table)
