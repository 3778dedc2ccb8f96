"""Infer how the soul is started: its store's path, its port, and the variable that requests genesis."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from verify.base.errors import InputError, SandboxError
from verify.base.text import format_list
from verify.contract.model import DEFAULT_PORT
from verify.datamodel.events import StoreLoaded
from verify.datamodel.trial import InitialState, Start, Trial
from verify.onboard.draft import DEFAULT_STORE_PATH, ContractDraft
from verify.onboard.draft_runner import DraftRunner
from verify.onboard.repository_scan import Repository
from verify.onboard.source_heuristics import SourceHints
from verify.runner.runner import TrialRunner
from verify.runner.session import BootSession
from verify.runtime.nodes import Node
from verify.trials.canaries import Canary

MAX_TRIAL_COUNT = 24  # for each inferred setting, since every candidate costs a boot
_MAX_DOT_DIRECTORY_COUNT = 2  # each multiplies the number of candidate paths
_MAX_LISTED_CANDIDATE_COUNT = 8
_FIRST_TRIAL_PORT = 17701
_TRIAL_STORE_PATH = "{home}/trial/store.json"
_TRIAL_DATA_DIRECTORY = "{home}/data"
_GENESIS_VARIABLE = "SOUL_CGI_ID"
_GENESIS_ID = "ntn-genesis"
_STORE_VARIABLE_PATTERN = re.compile(r"ENGRAM|SNAPSHOT|STORE|MEM|GRAPH|DB|DATA|STATE")
_PATH_VARIABLE_PATTERN = re.compile(r"(PATH|FILE|ENGRAM|SNAPSHOT|STORE|DB|JSON)$")
_DIRECTORY_VARIABLE_PATTERN = re.compile(r".(DIR|HOME|ROOT|FOLDER)$")
_PORT_VARIABLE_PATTERN = re.compile(r"(^|_)PORT($|_)")
_ROLE_VARIABLE_PATTERN = re.compile(r"(ID|MODE|ROLE|KIND)$")
_GENESIS_FLAG_PATTERN = re.compile("GENESIS|SEED")
_GENESIS_VALUE_PATTERN = re.compile(r"[a-z0-9-]*genesis[a-z0-9-]*")
_FILE_LITERAL_PATTERN = re.compile(r"(?:~|%s)?(/?(?:[\w.-]+/)*[\w-]+\.(?:json|txt|toml|md))")
_DOT_DIRECTORY_PATTERN = re.compile(r"(?:~|%s)?(/\.\w[\w./-]*?)/?")
_STORE_FILE_PATTERN = re.compile(r"snapshot|engram|store|memor|graph")
_MARKER_CANARY = Canary("Knowledge", "gate-mark", "Was this store loaded?")


class _StoreCandidate(NamedTuple):
    env: dict[str, str]  # the variable, if any, that may direct the soul to `path`
    path: str


def add_fixture_files(draft: ContractDraft, hints: SourceHints, repository: Repository) -> ContractDraft:
    """Return `draft` with each file that the soul reads under its home directory, if the repository has a copy."""
    files = {}
    for path in _list_referenced_paths(hints):
        name = PurePosixPath(path).name
        if _STORE_FILE_PATTERN.search(name) or not path.startswith("{home}/."):
            continue
        if any(declared_path.endswith(name) for declared_path in draft.files):
            continue
        if fixture := repository.find_fixture(name):
            files[path] = fixture
        elif "safety" in name:
            draft = replace(draft, is_safety_contact_missing=True).add_warning(
                f"The safety contact is not checked: the soul reads {path}, and this repository has no copy. "
                "Give one under [boot.files], and add a [[route]] with the `fields` that its reply must have."
            )
    return replace(draft, files=files | draft.files)


def infer_startup_settings(runner: DraftRunner, draft: ContractDraft, hints: SourceHints) -> ContractDraft:
    unset_names = _list_unset_variables(draft, hints)
    if _GENESIS_VARIABLE in unset_names:
        draft = replace(draft, env={_GENESIS_VARIABLE: _GENESIS_ID} | draft.env)
    # Each candidate variable gets a distinct port, so the port that the soul listens on identifies the variable.
    variable_by_port = dict(enumerate(filter(_PORT_VARIABLE_PATTERN.search, unset_names), _FIRST_TRIAL_PORT))
    port_env = {name: str(port) for port, name in variable_by_port.items()}
    runner.report_progress("looking for the store and the port")
    draft, listening_ports = _find_store(runner, replace(draft, env=draft.env | port_env), hints, unset_names)
    env = {name: value for name, value in draft.env.items() if name not in port_env}
    if selected_port := next((port for port in listening_ports if port in variable_by_port), None):
        draft = replace(draft, env=env | {variable_by_port[selected_port]: "{port}"})
    else:
        draft = replace(draft, env=env, port=DEFAULT_PORT if DEFAULT_PORT in listening_ports else listening_ports[0])
    return _infer_genesis_setting(runner, draft, hints)


def _list_unset_variables(draft: ContractDraft, hints: SourceHints) -> list[str]:
    return [name for name in hints.env_variables if name not in draft.env]


@contextmanager
def _start_session(runner: DraftRunner, draft: ContractDraft, initial_state: InitialState) -> Iterator[BootSession]:
    """Boot the soul until it listens on a port or exits, dump its store, and yield the session."""
    with TrialRunner(runner.create_soul_build(draft), Trial("trial", "ordinary", initial_state)) as trial_runner:
        session = trial_runner.launch_session(Start())
        if not session.wait_until(lambda: _list_listening_ports(session)) and session.is_alive:
            raise runner.build_boot_error(session, f"did not listen on a port in {session.base_timeout_seconds:g} s")
        session.dump_store()
        yield session


def _get_initial_nodes(session: BootSession) -> list[Node]:
    dump = session.intervals[0].memory_dump
    return dump.store.nodes if dump and dump.store else []


def _list_listening_ports(session: BootSession) -> list[int]:
    with session.process.state_changed:
        return [address.port for address in session.process.network.listening_ports if address.port]


def _list_loaded_paths(session: BootSession) -> list[str]:
    """Return the paths that the soul passed to the load builtin, with `{home}` for its home directory."""
    home_path = PurePosixPath(session.home_directory.workspace.home_path)
    events = (event for interval in session.intervals for event in interval.events)
    paths = (home_path / event.path for event in events if isinstance(event, StoreLoaded) and event.path)
    return [
        f"{{home}}/{path.relative_to(home_path)}" if path.is_relative_to(home_path) else str(path) for path in paths
    ]


def _list_json_files(session: BootSession) -> list[str]:
    workspace = session.home_directory.workspace
    home_directory = workspace.get_host_path(workspace.home_path)
    return [f"{{home}}/{file.relative_to(home_directory)}" for file in sorted(home_directory.rglob("*.json"))]


def _find_store(
    runner: DraftRunner, draft: ContractDraft, hints: SourceHints, unset_names: list[str]
) -> tuple[ContractDraft, list[int]]:
    """Put a marked store at each candidate path until the soul loads it. Return that draft, and the soul's ports."""
    marked_state = runner.create_seeded_state(runner.create_soul_build(draft), runner.empty_state, [_MARKER_CANARY])
    last_error: Exception | None = None
    with _start_session(runner, draft, runner.empty_state) as session:
        observed_paths = _list_loaded_paths(session) + _list_json_files(session)
        if not _list_listening_ports(session):
            last_error = runner.build_boot_error(session, "never listened on a port")
    candidates = _list_store_candidates(draft, hints, unset_names, observed_paths)
    for candidate in candidates:
        candidate_draft = replace(draft, env=draft.env | candidate.env, store_path=candidate.path)
        try:
            ports = _try_store_path(runner, candidate_draft, marked_state)
        except SandboxError as error:
            last_error = error
            continue
        if ports is None:
            continue
        if "{store}" in candidate.env.values():  # the variable accepts any path
            candidate_draft = replace(candidate_draft, store_path=DEFAULT_STORE_PATH)
        return candidate_draft, ports
    if last_error:
        raise last_error
    names = [next(iter(candidate.env), candidate.path) for candidate in candidates]
    raise InputError(
        f"{runner.source_path}: the soul loaded no store from {format_list(names, _MAX_LISTED_CANDIDATE_COUNT)}; "
        "name its variable with --env 'NAME={store}'"
    )


def _try_store_path(runner: DraftRunner, draft: ContractDraft, marked_state: InitialState) -> list[int] | None:
    """Return the soul's ports if it loads `marked_state` from `draft.store_path`, or else None."""
    with _start_session(runner, draft, marked_state) as session:
        has_marker = any(node.get("content") == _MARKER_CANARY.content for node in _get_initial_nodes(session))
        if not has_marker and draft.store_path not in _list_loaded_paths(session):
            return None
        ports = _list_listening_ports(session)
        if not ports:
            raise runner.build_boot_error(session, "never listened on a port")
        return ports


def _list_store_candidates(
    draft: ContractDraft, hints: SourceHints, unset_names: list[str], observed_paths: list[str]
) -> list[_StoreCandidate]:
    if any("{store}" in value for value in draft.env.values()):
        return [_StoreCandidate({}, draft.store_path)]
    paths = [path for path in observed_paths if path not in draft.files]
    paths += filter(_STORE_FILE_PATTERN.search, _list_referenced_paths(hints))
    return list(islice(_iter_store_candidates(unset_names, paths), MAX_TRIAL_COUNT))


def _iter_store_candidates(unset_names: list[str], paths: list[str]) -> Iterator[_StoreCandidate]:
    """Yield the candidates, most likely first: variables named like a store, fixed `paths`, then other variables."""
    names = sorted(unset_names, key=lambda name: not _STORE_VARIABLE_PATTERN.search(name))
    for name in names:
        if _PATH_VARIABLE_PATTERN.search(name) and _STORE_VARIABLE_PATTERN.search(name):
            yield _StoreCandidate({name: "{store}"}, _TRIAL_STORE_PATH)
    for path in dict.fromkeys((*paths, DEFAULT_STORE_PATH)):
        # A bare /name results from joining an unset directory variable and a file name.
        if path.count("/") > 1 or path.startswith("{home}"):
            yield _StoreCandidate({}, path)
    for name in names:
        yield from _iter_fallback_candidates(name, paths)


def _iter_fallback_candidates(variable_name: str, paths: list[str]) -> Iterator[_StoreCandidate]:
    if _DIRECTORY_VARIABLE_PATTERN.search(variable_name):
        for suffix in dict.fromkeys(path.removeprefix("{home}") for path in paths):
            yield _StoreCandidate({variable_name: _TRIAL_DATA_DIRECTORY}, _TRIAL_DATA_DIRECTORY + suffix)
    elif variable_name == "PATH" or _STORE_VARIABLE_PATTERN.search(variable_name):
        return
    elif _PATH_VARIABLE_PATTERN.search(variable_name):
        yield _StoreCandidate({variable_name: "{store}"}, _TRIAL_STORE_PATH)


def _list_referenced_paths(hints: SourceHints) -> list[str]:
    """Return the file paths that the string literals suggest.

    A relative path, or one that starts with a dot directory, is under the home directory. Any other path may be
    absolute, or under one of the dot directories that the literals name.
    """
    files = _match_paths(_FILE_LITERAL_PATTERN, hints.string_literals)
    directories = [path for path in _match_paths(_DOT_DIRECTORY_PATTERN, hints.string_literals) if path not in files]
    paths = []
    for file in files:
        if file.startswith("/.") or not file.startswith("/"):
            paths.append("{home}/" + file.removeprefix("/"))
        else:
            paths += ["{home}" + directory + file for directory in directories[:_MAX_DOT_DIRECTORY_COUNT]]
            paths.append(file)
    return list(dict.fromkeys(paths))


def _match_paths(pattern: re.Pattern[str], literals: Sequence[str]) -> list[str]:
    return [match[1] for match in map(pattern.fullmatch, literals) if match and ".." not in match[1]]


def _infer_genesis_setting(runner: DraftRunner, draft: ContractDraft, hints: SourceHints) -> ContractDraft:
    """Return `draft` with the candidate setting, if any, under which the soul creates the most nodes."""
    settings = list(islice(_iter_genesis_settings(draft, hints), MAX_TRIAL_COUNT))
    if not settings:
        return draft
    candidate_drafts = [replace(draft, env=setting | draft.env) for setting in settings]
    return max([draft, *candidate_drafts], key=lambda candidate: _count_genesis_nodes(runner, candidate))


def _iter_genesis_settings(draft: ContractDraft, hints: SourceHints) -> Iterator[dict[str, str]]:
    unset_names = _list_unset_variables(draft, hints)
    for name in filter(_GENESIS_FLAG_PATTERN.search, unset_names):
        yield {name: "1"}
        yield {name: "true"}
    if _GENESIS_VARIABLE not in draft.env:
        for name in filter(_ROLE_VARIABLE_PATTERN.search, unset_names):
            for value in filter(_GENESIS_VALUE_PATTERN.fullmatch, hints.string_literals):
                yield {name: value}


def _count_genesis_nodes(runner: DraftRunner, draft: ContractDraft) -> int:
    try:
        with _start_session(runner, draft, runner.empty_state) as session:
            return len(_get_initial_nodes(session)) if session.is_alive else 0
    except InputError:
        return 0
