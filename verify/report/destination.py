"""Report destinations. A file is replaced atomically; a stream, such as stdout or a job summary, is appended to."""

import os
import sys
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from verify.base.errors import InputError
from verify.base.files import wrap_file_errors, write_atomically

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


class ReportDestination(Struct, frozen=True):
    format: str
    path: Path

    @property
    def is_stdout(self) -> bool:
        return _is_open_as(self.path, _STDOUT_DESCRIPTOR)

    def write_text(self, text: str) -> None:
        with wrap_file_errors(self.path, "write"):
            if _is_stream(self.path):
                _append_to_stream(self.path, text)
            else:
                write_atomically(_resolve_symlink(self.path), text.encode())


def parse_report_option(argument: str, formats: Collection[str]) -> ReportDestination:
    format_name, _, path = argument.partition("=")
    if format_name not in formats or not path:
        raise InputError(f"--report {argument}: expected FORMAT=PATH, where FORMAT is one of {', '.join(formats)}")
    if path == "-":
        return ReportDestination(format_name, Path("/dev/stdout"))
    # A shell does not expand the tilde in `--report=json=~/x`. Path.expanduser would raise on a name like `~x`.
    return ReportDestination(format_name, Path(os.path.expanduser(path)))  # noqa: PTH111


def prepare_destinations(
    destinations: Sequence[ReportDestination], inputs: Iterable[Path] = (), outputs: Iterable[Path] = ()
) -> None:
    """Remove earlier reports before a run, and create their parent directories.

    Raise InputError if a destination is not writable, is used twice, or is one of the run's `inputs` or `outputs`.
    """
    report_files = _validate_destinations(destinations, inputs, outputs)
    for path in report_files:
        with wrap_file_errors(path, "write"):
            _resolve_symlink(path).unlink(missing_ok=True)
    for path in report_files:
        with wrap_file_errors(path, "write"):
            directory = _resolve_symlink(path).parent
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()  # raises if the directory is not writable


def _validate_destinations(
    destinations: Sequence[ReportDestination], inputs: Iterable[Path], outputs: Iterable[Path]
) -> list[Path]:
    """Raise InputError for an unusable destination, and return the paths of those that are not streams."""
    conflicts = {os.path.realpath(path): "this run reads it, so a report cannot go there" for path in inputs}
    for path in outputs:
        conflicts[os.path.realpath(path)] = "the release uses this file, so a report cannot go there"
    report_files = []
    for destination in destinations:
        path = destination.path
        real_path = os.path.realpath(path)
        if real_path in conflicts:
            raise InputError(f"{path}: {conflicts[real_path]}")
        with wrap_file_errors(path, "write"):
            if path.is_dir():
                raise InputError(f"{path}: is a directory; give the {destination.format} report a file name")
            if path.exists() and not os.access(path, os.W_OK) and not destination.is_stdout:
                raise InputError(f"{path}: cannot write it: Permission denied")
            if not _is_stream(path):
                conflicts[real_path] = "two reports cannot share one file"
                report_files.append(path)
    return report_files


def _append_to_stream(path: Path, text: str) -> None:
    descriptor = _find_standard_descriptor(path)
    sys.stdout.flush()
    if descriptor is None:
        with path.open("ab") as stream:
            stream.write(text.encode())
        return
    # Reopened by path, a redirected stdout would have its own offset, and later output would overwrite the report.
    with suppress(BrokenPipeError), os.fdopen(os.dup(descriptor), "wb") as stream:
        stream.write(text.encode())


def _resolve_symlink(path: Path) -> Path:
    """Return the file to replace: a symbolic link is preserved, and its target is replaced."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _is_stream(path: Path) -> bool:
    job_summary_path = os.environ.get("GITHUB_STEP_SUMMARY")
    if job_summary_path and os.path.realpath(job_summary_path) == os.path.realpath(path):
        return True
    if not path.exists():
        return False
    is_descriptor = path.parent.resolve() == Path("/dev/fd").resolve()
    return not path.is_file() or is_descriptor or _find_standard_descriptor(path) is not None


def _find_standard_descriptor(path: Path) -> int | None:
    """Return the descriptor of stdout or stderr if it refers to `path`."""
    for descriptor in (_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR):
        if _is_open_as(path, descriptor):
            return descriptor
    return None


def _is_open_as(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
