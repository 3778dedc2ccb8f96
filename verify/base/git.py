"""Git queries about a directory: its commit, its uncommitted changes, and its files at earlier commits."""

import os
import re
import shutil
import stat
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from verify.base.errors import InputError
from verify.base.files import mirror_ancestors, read_bytes, wrap_file_errors
from verify.base.lfs import MAX_POINTER_BYTES, Pointer, describe_missing_object, parse_pointer, read_pointer

GIT_TIMEOUT_SECONDS = 120
_SHORT_HASH_LENGTH = 12
_FULL_HASH_PATTERN = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
# A git hook sets these, and they would redirect git to another repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_DISABLE_LFS_OPTIONS = (
    *("-c", "filter.lfs.process=", "-c", "filter.lfs.smudge="),
    *("-c", "filter.lfs.clean=", "-c", "filter.lfs.required=false"),
)
_MAX_COPIED_LFS_BYTES = 256 << 20  # a larger object is symlinked: most are data that no build reads
_SAFE_DIRECTORY_PATTERN = re.compile(r"git config --global --add safe\.directory .+")
_SUBMODULE_MODE = "160000"
_FILE_MODE = "100644"
_EXECUTABLE_MODE = "100755"


class UnsafeRepositoryError(InputError):
    """git refuses a repository that another user owns and that `safe.directory` does not list."""


class _IndexEntry(Struct, frozen=True):
    name: str
    mode: str
    object_id: str
    is_hidden: bool  # assume-unchanged or skip-worktree, which `git status` does not examine


class SourceState(Struct, frozen=True):
    commit: str | None
    is_dirty: bool | None  # None if there is no commit
    no_commit_reason: str | None = None


def get_source_state(directory: Path, outputs: Sequence[Path] = ()) -> SourceState:
    """Return the state of the whole repository that contains `directory`.

    An untracked file makes it dirty, unless the file is ignored or is under one of `outputs`.
    """
    if not shutil.which("git"):
        return SourceState(None, None, "git is not installed")
    process = _run_git(directory, "rev-parse", "--show-toplevel")
    if process.returncode and "not a git repository" in process.stderr:
        return SourceState(None, None, "not in a git repository")
    root = Path(_get_stdout(directory, process).removesuffix("\n"))
    head = _run_git(root, "rev-parse", "--verify", "--quiet", "HEAD^{commit}")
    if head.returncode:
        return SourceState(None, None, "the git repository has no commit")
    return SourceState(head.stdout.strip(), bool(list_changed_files(directory, outputs)))


def list_changed_files(directory: Path, outputs: Sequence[Path] = ()) -> list[str]:
    """Return the files that make the working tree dirty, relative to the repository's root."""
    root = _find_repository_root(directory)
    options = ("--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=none")
    output_paths = [output.resolve() for output in outputs if not directory.resolve().is_relative_to(output.resolve())]
    index = _read_index(root)
    changed_names: list[str] = []
    for line in _split_entries(_query_git(root, *_get_filter_options(), "status", *options)):
        status = line[:2]
        name = line[3:]
        is_output = status == "??" and any(map((root / name).is_relative_to, output_paths))
        is_unchanged = status == " M" and _matches_index_through_lfs(root, index[name])
        if not (is_output or is_unchanged):
            changed_names.append(name)
    return changed_names + [entry.name for entry in index.values() if _has_hidden_change(root, entry)]


def list_unignored_files(directory: Path, *pathspecs: str) -> list[str]:
    """Return the files that git does not ignore, relative to `directory`, or an empty list if git cannot list them."""
    if not shutil.which("git"):
        return []
    try:
        process = _run_git(directory, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *pathspecs)
    except UnsafeRepositoryError:  # a plain `check` needs no repository
        return []
    if process.returncode:
        return []
    return _split_entries(_get_stdout(directory, process))


def resolve_commit(revision: str, directory: Path) -> str:
    """Return the full hash of a branch, tag or short hash. A full hash needs no repository."""
    if _FULL_HASH_PATTERN.fullmatch(revision.lower()):
        return revision.lower()
    if revision and shutil.which("git"):
        commit = _find_commit(revision, directory)
        if commit:
            return commit
    raise InputError(f"{revision!r} names no commit in {directory}; give the commit's full hash")


def resolve_local_commit(revision: str, directory: Path) -> str:
    """Return the full hash of `revision`, which must be a commit that this clone contains."""
    if not shutil.which("git"):
        raise InputError(f"cannot read {revision!r}: git is not installed")
    if "not a git repository" in _run_git(directory, "rev-parse").stderr:
        raise InputError(f"cannot read {revision!r}: {directory} is not in a git repository")
    commit = _find_commit(revision, directory)
    if commit:
        return commit
    if is_shallow_clone(directory):
        remedy = "this is a shallow clone, so run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`"
    else:
        remedy = "check its spelling, or fetch it"
    raise InputError(f"{revision!r} names no commit in {directory}; {remedy}")


def exists_at(commit: str, file: Path) -> bool:
    return _find_blob(commit, file.resolve()) is not None


def read_file_at_commit(commit: str, file: Path) -> bytes | None:
    """Return the content of `file` at `commit`, with LF line endings, or None if absent. Git LFS is resolved."""
    file = file.resolve()
    object_id = _find_blob(commit, file)
    if object_id is None:
        return None
    data = _read_blob(file.parent, object_id)
    pointer = parse_pointer(data)
    if pointer is None:
        return data
    content_file = _find_lfs_content(pointer, _list_lfs_directories(file.parent), file)
    if content_file is None:
        raise InputError(f"cannot read {commit[:_SHORT_HASH_LENGTH]}: {describe_missing_object(file.name, commit)}")
    return read_bytes(content_file).replace(b"\r\n", b"\n")


def format_revision(revision: str, commit: str) -> str:
    short_hash = commit[:_SHORT_HASH_LENGTH]
    return short_hash if commit.startswith(revision) else f"{revision} ({short_hash})"


def find_previous_tag(file: Path) -> str | None:
    """Return the newest tag on an ancestor of HEAD that contains `file`. Tags on HEAD itself are excluded."""
    directory = file.resolve().parent
    format_option = "--format=%(refname) %(objectname) %(*objectname)"
    listing = _query_git(directory, "for-each-ref", "--sort=version:refname", format_option, "refs/tags")
    tags_by_commit = {fields[-1]: fields[0] for fields in map(str.split, listing.splitlines())}
    if not tags_by_commit:
        return None
    ancestors = _query_git(directory, "rev-list", "--date-order", "HEAD", "--").split()[1:]
    for commit in ancestors:
        if commit in tags_by_commit and exists_at(commit, file):
            return tags_by_commit[commit].removeprefix("refs/tags/")
    return None


def is_shallow_clone(directory: Path) -> bool:
    return _query_git(directory, "rev-parse", "--is-shallow-repository").strip() == "true"


def export_commit(
    commit: str, directory: Path, target: Path, on_submodule_error: Callable[[InputError], None] = lambda error: None
) -> Path:
    """Write the files of `commit` under `target`, and return the copy of `directory`. The repository is unchanged.

    A Git LFS file whose object this clone lacks stays a pointer. A submodule that cannot be read stays empty.
    """
    root = _find_repository_root(directory).resolve()
    tree = mirror_ancestors(root, target / "tree")
    _write_tree(commit, root, tree, target / "index", on_submodule_error)
    return tree / directory.resolve().relative_to(root)


def _find_repository_root(directory: Path) -> Path:
    return Path(_query_git(directory, "rev-parse", "--show-toplevel").removesuffix("\n"))


def _find_commit(revision: str, directory: Path) -> str | None:
    process = _run_git(directory, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    commit = process.stdout.strip()
    if process.returncode == 0 and _FULL_HASH_PATTERN.fullmatch(commit):
        return commit
    return None


def _write_tree(
    commit: str, root: Path, tree: Path, index_file: Path, on_submodule_error: Callable[[InputError], None]
) -> None:
    # Unlike `git archive`, this keeps the files marked export-ignore, and converts line endings as a checkout does.
    options = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
    for command in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={tree}/")):
        _query_git(root, *options, *_DISABLE_LFS_OPTIONS, *command, GIT_INDEX_FILE=str(index_file))
    lfs_directories = _list_lfs_directories(root)
    for entry in _split_entries(_query_git(root, "ls-tree", "-r", "-z", commit)):
        metadata, _, name = entry.partition("\t")
        mode, _, object_id = metadata.split()
        if mode in (_FILE_MODE, _EXECUTABLE_MODE):
            _replace_lfs_pointer(tree / name, lfs_directories, root / name)
        elif mode == _SUBMODULE_MODE and (root / name / ".git").exists():
            try:
                _write_tree(object_id, root / name, tree / name, index_file, on_submodule_error)
            except InputError as error:  # the build may not need this submodule
                on_submodule_error(error)


def _replace_lfs_pointer(file: Path, lfs_directories: Sequence[Path], working_file: Path) -> None:
    pointer = read_pointer(file)
    if pointer is None:
        return
    content_file = _find_lfs_content(pointer, lfs_directories, working_file)
    if content_file is None:
        return
    with wrap_file_errors(file, "write"):
        if pointer.size <= _MAX_COPIED_LFS_BYTES:
            shutil.copyfile(content_file, file)
        else:
            file.unlink()
            file.symlink_to(content_file)


def _list_lfs_directories(directory: Path) -> list[Path]:
    """Return the repository's LFS object directory, followed by those of its alternates."""
    git_directory = directory / _query_git(directory, "rev-parse", "--git-common-dir").removesuffix("\n")
    storage = _run_git(directory, "config", "--get", "lfs.storage").stdout.removesuffix("\n") or "lfs"
    statistics = _query_git(directory, "-c", "core.quotePath=false", "count-objects", "--verbose")
    alternates = [Path(path).parent / "lfs" for path in re.findall(r"(?m)^alternate: (.+)$", statistics)]
    return [path.absolute() / "objects" for path in (git_directory / storage, *alternates)]


def _find_lfs_content(pointer: Pointer, lfs_directories: Sequence[Path], working_file: Path) -> Path | None:
    """Return a local file with the digest of `pointer`. git-lfs is not run, because it would download the object."""
    objects = [directory / pointer.oid[:2] / pointer.oid[2:4] / pointer.oid for directory in lfs_directories]
    return next(filter(pointer.matches_file, [*objects, working_file]), None)


def _find_blob(commit: str, file: Path) -> str | None:
    entries = _split_entries(_query_git(file.parent, "--literal-pathspecs", "ls-tree", "-z", commit, "--", file.name))
    return entries[0].split()[2] if entries else None


def _read_blob(directory: Path, object_id: str) -> bytes:
    return os.fsencode(_query_git(directory, "cat-file", "blob", object_id))


def _read_index(root: Path) -> dict[str, _IndexEntry]:
    index = {}
    for line in _split_entries(_query_git(root, "ls-files", "-z", "-v", "--stage")):
        metadata, _, name = line.partition("\t")
        tag, mode, object_id, _ = metadata.split()
        index[name] = _IndexEntry(name, mode, object_id, is_hidden=tag != "H")
    return index


def _get_filter_options() -> tuple[str, ...]:
    """Return options that disable the LFS filter if git-lfs is not installed, since git would fail on it."""
    return () if shutil.which("git-lfs") else _DISABLE_LFS_OPTIONS


def _has_hidden_change(root: Path, entry: _IndexEntry) -> bool:
    if not (entry.is_hidden and entry.mode in (_FILE_MODE, _EXECUTABLE_MODE) and (root / entry.name).is_file()):
        return False
    object_id = _query_git(root, *_get_filter_options(), "hash-object", "--", entry.name).strip()
    return object_id != entry.object_id and not _matches_index_through_lfs(root, entry)


def _matches_index_through_lfs(root: Path, entry: _IndexEntry) -> bool:
    """Return whether the working file has the content that its LFS pointer in the index describes.

    Without the LFS filter, git compares the content with the pointer itself, and reports the file as modified.
    """
    path = root / entry.name
    if entry.mode == _SUBMODULE_MODE:
        return get_source_state(path) == SourceState(entry.object_id, is_dirty=False)
    mode = _EXECUTABLE_MODE if path.lstat().st_mode & stat.S_IXUSR else _FILE_MODE
    if mode != entry.mode or int(_query_git(root, "cat-file", "-s", entry.object_id)) >= MAX_POINTER_BYTES:
        return False
    pointer = parse_pointer(_read_blob(root, entry.object_id))
    return pointer is not None and pointer.matches_file(path)


def _split_entries(output: str) -> list[str]:
    """Split the NUL-terminated output of a command that was run with -z."""
    return output.split("\0")[:-1]


def _query_git(directory: Path, *arguments: str, **variables: str) -> str:
    """Run a git command that must succeed, and return its standard output."""
    return _get_stdout(directory, _run_git(directory, *arguments, **variables))


def _get_stdout(directory: Path, process: subprocess.CompletedProcess[str]) -> str:
    if process.returncode:
        raise InputError(f"{directory}: git cannot read the repository: {process.stderr.strip()}")
    return process.stdout


def _run_git(directory: Path, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    inherited_variables = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    try:
        process = subprocess.run(
            ["git", "-C", directory, "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments],
            env=inherited_variables | variables | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            timeout=GIT_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise InputError(f"{directory}: git {arguments[0]} took more than {GIT_TIMEOUT_SECONDS} s") from error
    if process.returncode and (command := _SAFE_DIRECTORY_PATTERN.search(process.stderr)):
        raise UnsafeRepositoryError(
            f"{directory}: git refuses the repository because another user owns it; if you trust it, run `{command[0]}`"
        )
    return process
