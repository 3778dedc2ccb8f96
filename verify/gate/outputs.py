"""Write a run's optional outputs: the verified executable, and the home directories and logs of its boots."""

import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from verify.base.errors import RefusedError
from verify.base.files import expand_file_paths, wrap_file_errors, write_atomically
from verify.base.spill import write_byte_source
from verify.contract.model import Contract
from verify.datamodel.history import History
from verify.datamodel.trial import Trial
from verify.store.snapshot import MAX_SNAPSHOT_BYTES

ARTIFACT_FILE_NAME = "soul"
REPORT_FILE_NAME = "soul.report.json"
# These are removed with the artifact, since those of an earlier run describe a different executable.
COMPANION_FILE_NAMES = ("soul.debug", REPORT_FILE_NAME, "soul.cdx.json", "soul.sigstore.json")
MISMATCH_FILE_NAMES = ("mismatch-gated.bin", "mismatch-rebuilt.bin")
BENCHMARK_MARKER_FILE_NAME = "BENCHMARK-ONLY"
_MAX_SLUG_LENGTH = 80
_MAX_COPIED_FILE_BYTES = 2 * MAX_SNAPSHOT_BYTES


def list_input_files(contract: Contract, snapshots: Iterable[Path] = ()) -> list[Path]:
    """Return every file that `contract` or `snapshots` names. No output may overwrite one of them."""
    names = [contract.soul.source, contract.store.snapshot, *contract.boot.files.values()]
    if recall := contract.recall:
        names += [recall.gold, recall.topics, recall.embedder.recording if recall.embedder else None]
    return [
        contract.file,
        contract.lock_file,
        *expand_file_paths(snapshots),
        *(contract.root / name for name in names if name),
        *(contract.root / contract.runtime.path).rglob("*"),
    ]


def list_artifact_files(directory: Path) -> list[Path]:
    """Return the paths of the artifact and its companion files, the executable first."""
    return [directory / name for name in (ARTIFACT_FILE_NAME, *reversed(COMPANION_FILE_NAMES), *MISMATCH_FILE_NAMES)]


def require_releasable_directory(directory: Path) -> None:
    """Raise RefusedError if `directory` or one of its parents has the benchmark marker."""
    resolved = directory.resolve()
    for ancestor in (resolved, *resolved.parents):
        marker = ancestor / BENCHMARK_MARKER_FILE_NAME
        if marker.exists():
            raise RefusedError(f"{marker} marks this as a benchmark-only build, which is never released")


def remove_artifact(directory: Path) -> None:
    for path in list_artifact_files(directory):
        with wrap_file_errors(path, "replace"):
            path.unlink(missing_ok=True)


def prepare_output_directory(directory: Path) -> None:
    """Remove an earlier artifact, and raise InputError if a new one could not be written."""
    remove_artifact(directory)
    require_writable_directory(directory)


def require_writable_directory(directory: Path) -> None:
    with wrap_file_errors(directory, "write in"):
        existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing_ancestor).close()


def write_artifact(directory: Path, executable: bytes, debug_info: bytes) -> Path:
    write_atomically(directory / f"{ARTIFACT_FILE_NAME}.debug", debug_info)
    write_atomically(directory / ARTIFACT_FILE_NAME, executable, mode=0o777)
    return directory / ARTIFACT_FILE_NAME


def save_home_directories(directory: Path, histories: Iterable[History]) -> Path:
    """Save `histories` in a new subdirectory that only this user can read, since a store may be private."""
    with wrap_file_errors(directory, "write in"):
        directory.mkdir(parents=True, exist_ok=True)
        run_directory = Path(tempfile.mkdtemp(prefix="run-", dir=directory))
        for number, history in enumerate(histories, 1):
            _save_history(run_directory / f"{number:02}-{_format_slug(history.trial)}", history)
    return run_directory


def _format_slug(trial: Trial) -> str:
    snapshot_file = trial.initial_state.snapshot_file
    short_name = trial.name.replace(snapshot_file, Path(snapshot_file).name)
    return re.sub(r"[^a-z0-9]+", "-", short_name.lower()).strip("-")[:_MAX_SLUG_LENGTH]


def _save_history(directory: Path, history: History) -> None:
    directory.mkdir()
    (directory / "output.log").write_text("".join(f"==== {boot.name}\n{boot.output}\n" for boot in history.boots))
    if history.trial.initial_state.data is not None:
        write_byte_source(directory / "store-before.json", history.trial.initial_state.data)
    if home_directory := history.boots[0].home_directory:
        shutil.copytree(home_directory, directory / "sandbox", symlinks=True, copy_function=_copy_regular_file)


def _copy_regular_file(source: str, target: str) -> None:
    if Path(source).is_file() and Path(source).stat().st_size <= _MAX_COPIED_FILE_BYTES:
        shutil.copyfile(source, target)
