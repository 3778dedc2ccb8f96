"""The `init` command: draft a contract and a lock for a repository. Nothing is written until both are complete."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from verify.base.errors import InputError, RefusedError, SandboxError
from verify.base.files import read_bytes, wrap_file_errors
from verify.base.run_resources import RunResources
from verify.base.text import format_list
from verify.build.cache import BuildCache, get_default_cache_directory
from verify.build.source_facts import preprocess_sources
from verify.build.toolchain import Toolchain, ToolError
from verify.checks.context import CheckContext
from verify.checks.properties.routes import find_failed_routes
from verify.checks.properties.scenarios import find_first_step_failure
from verify.contract.lock import create_lock, load_lock, render_lock
from verify.contract.model import Contract, EmbedderTable, EngramTable
from verify.datamodel.trial import InitialState
from verify.gate.options import GateOptions
from verify.gate.prepare import Preflight, PreflightError
from verify.onboard.draft import ContractDraft
from verify.onboard.draft_runner import DraftRunner
from verify.onboard.flags import extract_build_flags, find_disabled_library_macros, infer_libraries
from verify.onboard.repository_scan import Repository
from verify.onboard.route_inference import infer_routes
from verify.onboard.rule_inference import infer_forget_rules
from verify.onboard.service_inference import configure_embedder, configure_engram, configure_outbound_services
from verify.onboard.source_heuristics import SourceHints, extract_source_hints
from verify.onboard.startup_inference import add_fixture_files, infer_startup_settings
from verify.runner.soul_build import SoulBuild
from verify.trials.initial_states import extract_genesis_state, load_snapshot_states
from verify.trials.schedule import run_trials

_MAX_REFINEMENT_ROUND_COUNT = 4  # each round runs all of the default trials
_GATE_VARIABLES = ("HOME", "TMPDIR", "EG_DIAG", "EG_DIAG_ID")  # the gate sets these itself


class InitOptions(Struct, frozen=True, kw_only=True):
    """Values from the user, which init does not have to infer."""

    soul: Path | None = None
    runtime: Path | None = None
    version: str | None = None
    snapshot: Path | None = None
    cflags: tuple[str, ...] = ()
    libs: tuple[str, ...] = ()
    env: dict[str, str] = {}
    files: dict[str, str] = {}
    sandbox: str | None = None


class InitResult(Struct, frozen=True):
    draft: ContractDraft
    written_files: tuple[Path, ...]


def initialize_contract(
    contract_file: Path, options: InitOptions, report_progress: Callable[[str], None] = lambda step: None
) -> InitResult:
    """Write `contract_file` and its lock. An existing lock is kept, and the runtime must match it."""
    if contract_file.exists() or contract_file.is_symlink():
        raise InputError(f"{contract_file}: already exists, and init overwrites nothing; move it away to start again")
    repository = Repository(contract_file.absolute().parent)
    lock_file = contract_file.with_suffix(".lock")
    draft = _draft_from_layout(repository, options, lock_file)
    new_files = {}
    if not lock_file.exists():
        new_files[lock_file] = render_lock(create_lock(contract_file.parent / draft.runtime, draft.version))
    with RunResources() as resources:
        trial_lock_file = lock_file.absolute()
        if lock_file in new_files:
            trial_lock_file = resources.directory / lock_file.name
            trial_lock_file.write_bytes(new_files[lock_file])
        report_progress("reading the source")
        draft, hints = _refine_from_source(draft, draft.to_contract(contract_file, trial_lock_file), resources)
        contract = draft.to_contract(contract_file, trial_lock_file)
        snapshots = load_snapshot_states(contract)
        report_progress("building")
        runner = DraftRunner(_build_soul(contract, resources, options.sandbox), report_progress)
        draft = configure_embedder(add_fixture_files(draft, hints, repository), hints)
        draft = _refine_from_boots(runner, draft, hints, snapshots)
    set_names = {*draft.env, *draft.embedder_profile_env, *draft.engram_profile_env, *_GATE_VARIABLES}
    draft = replace(draft, unset_variables=tuple(name for name in hints.env_variables if name not in set_names))
    _create_files(new_files | {contract_file: draft.render_toml()})
    return InitResult(draft, (contract_file, *new_files))


def _draft_from_layout(repository: Repository, options: InitOptions, lock_file: Path) -> ContractDraft:
    runtime = repository.get_relative_path(options.runtime) if options.runtime else repository.find_runtime_directory()
    source = repository.get_relative_path(options.soul) if options.soul else repository.find_soul_source(runtime)
    version = _resolve_runtime_version(repository, runtime, options.version, lock_file)
    snapshots = [repository.get_relative_path(options.snapshot)] if options.snapshot else repository.find_snapshots()
    flags = extract_build_flags(repository, source)
    draft = ContractDraft(
        source=source,
        runtime=runtime,
        version=version,
        cflags=(*flags.cflags, *options.cflags),
        libs=(*options.libs, *flags.libs),
        flags_script=flags.script_path,
        snapshot=snapshots[0] if len(snapshots) == 1 else None,
        env=options.env,
        files={path: repository.get_relative_path(Path(file)) for path, file in options.files.items()},
        embedder_port=EmbedderTable().port if _uses_placeholder(options.env, "{embedder}") else None,
        engram_port=EngramTable().port if _uses_placeholder(options.env, "{engram}") else None,
    )
    if len(snapshots) > 1:
        return draft.add_warning(f"No snapshot is set, as there are several: {format_list(snapshots)}.")
    return draft


def _uses_placeholder(env: dict[str, str], placeholder: str) -> bool:
    return any(placeholder in value for value in env.values())


def _resolve_runtime_version(
    repository: Repository, runtime_directory: str, requested_version: str | None, lock_file: Path
) -> str:
    lock = load_lock(lock_file)
    if requested_version:
        return requested_version
    version = lock.version if lock else repository.detect_runtime_version(runtime_directory)
    if not version:
        raise InputError(
            f"{runtime_directory}: neither this directory's name nor its header gives a version; "
            "state it with --runtime-version, such as --runtime-version v1.0.0-20260501"
        )
    return version


def _refine_from_source(
    draft: ContractDraft, contract: Contract, resources: RunResources
) -> tuple[ContractDraft, SourceHints]:
    try:
        toolchain = Toolchain(contract, resources)
        sources = preprocess_sources(contract, toolchain, BuildCache(get_default_cache_directory()))
    except ToolError as error:
        advice = "if it needs a flag, give it with --cflag"
        raise InputError(f"{draft.source}: it does not compile; {advice}:\n{error.output.strip()}") from error
    units = (sources.soul, *sources.runtime)
    preprocessed_source = b"".join(unit.text for unit in units)
    original_source = b"\n".join(read_bytes(contract.root / path) for unit in units for path in unit.dependency_paths)
    for macro, header in find_disabled_library_macros(original_source, preprocessed_source).items():
        draft = draft.add_warning(
            f"<{header}> is used only with -D{macro}. If production sets that, run init again with --cflag=-D{macro}."
        )
    hints = extract_source_hints(sources.soul.outline, [unit.outline for unit in sources.runtime])
    return replace(draft, libs=infer_libraries(draft.libs, preprocessed_source)), hints


def _build_soul(contract: Contract, resources: RunResources, sandbox_name: str | None) -> SoulBuild:
    try:
        return Preflight(contract, resources, GateOptions(sandbox=sandbox_name)).build_soul("fast")
    except PreflightError as error:
        if isinstance(error.__cause__, SandboxError):
            raise error.__cause__ from None
        detail = "\n".join(finding.output for finding in error.check.findings if finding.output)
        lock_file = contract.lock_file
        if error.check.id == "pin" and lock_file.parent == contract.root:
            detail = f"`pin` needs a contract; to pin the runtime as it is now, move {lock_file.name} away first."
        raise RefusedError(f"the soul cannot be booted, so nothing was written.\n{error}\n{detail}".strip()) from None


def _refine_from_boots(
    runner: DraftRunner, draft: ContractDraft, hints: SourceHints, snapshots: list[InitialState]
) -> ContractDraft:
    draft = infer_startup_settings(runner, draft, hints)
    genesis_boot = runner.run_baseline_boot(runner.create_soul_build(draft), runner.empty_state).boots[0]
    genesis_state = extract_genesis_state(genesis_boot)
    draft = configure_outbound_services(draft, [genesis_boot])
    draft = infer_routes(runner, draft, hints, genesis_state, snapshots)
    draft = configure_engram(draft, hints)
    # Run the gate's own trials until the draft is stable: remove what fails, and configure the services they call.
    for _ in range(_MAX_REFINEMENT_ROUND_COUNT):
        previous_draft = draft
        case = run_trials(runner.create_soul_build(draft), snapshots, False, runner.report_progress)
        draft = configure_outbound_services(draft, [boot for history in case.histories for boot in history.boots])
        context = CheckContext(case)
        draft = _remove_failed_routes(_remove_failed_scenarios(draft, context), context)
        if draft == previous_draft:
            break
    return infer_forget_rules(runner, draft, genesis_state, case)


def _remove_failed_scenarios(draft: ContractDraft, context: CheckContext) -> ContractDraft:
    """Return `draft` without the scenarios that got a wrong response. One that loses a memory stays, and blocks."""
    failed_names = set()
    for history in context.case.histories:
        trial = history.trial
        if trial.scenario_name and trial.kind.is_reference and find_first_step_failure(context, history):
            failed_names.add(trial.scenario_name)
    scenarios = []
    excluded_routes = dict(draft.excluded_routes)
    for scenario in draft.scenarios:
        if scenario.name in failed_names:
            excluded_routes[scenario.step[-1].request] = "it refused init's scenario"
        else:
            scenarios.append(scenario)
    return replace(draft, scenarios=tuple(scenarios), excluded_routes=excluded_routes)


def _remove_failed_routes(draft: ContractDraft, context: CheckContext) -> ContractDraft:
    failed_requests = {route.request for _, routes in find_failed_routes(context) for route in routes}
    removed_requests = [route.request for route in draft.routes if route.request in failed_requests]
    if not removed_requests:
        return draft
    routes = tuple(route for route in draft.routes if route.request not in failed_requests)
    ready_path = routes[0].request.removeprefix("GET ") if routes else draft.ready_path
    return replace(draft, routes=routes, ready_path=ready_path).add_warning(
        f"Left out, as the response was not as expected in every boot: {format_list(removed_requests)}. "
        "That may be a defect in the soul."
    )


def _create_files(contents: dict[Path, bytes]) -> None:
    """Create all of the files or none of them. A file that has appeared meanwhile is not overwritten."""
    created_files = []
    try:
        for file, data in contents.items():
            with wrap_file_errors(file, "write"), file.open("xb") as stream:
                created_files.append(file)
                stream.write(data)
    except BaseException:
        for file in created_files:
            file.unlink()
        raise
