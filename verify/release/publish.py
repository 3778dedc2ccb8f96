"""Run the user's command on a private copy of the verified artifact."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

from verify.base.errors import InputError, RefusedError
from verify.base.files import compute_sha256, write_atomically
from verify.release.verification import MAX_ARTIFACT_BYTES, VerifiedRelease, get_bundle_path, read_bounded_file

ARTIFACT_PLACEHOLDER = "{artifact}"
ARTIFACT_VARIABLE = "VERIFY_SOUL_ARTIFACT"
COMMAND_TIMEOUT_SECONDS = 24 * 3600
_CANCELLATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SIGNAL_EXIT_STATUS_BASE = 128  # as in a shell, the exit status is this plus the signal number
_STDIN_DESCRIPTOR = 0
_EXECUTABLE_MODE = 0o755
# The characters that can delimit a path inside one argument: `file=@soul`, `soul#label`, a script for `sh -c`.
_PATH_DELIMITER = re.compile(r"""[\s=@#,;:<>|&()'"]+""")
_SHELL_SCRIPT_OPTION = re.compile("-[a-z]*c")


def publish_release(release: VerifiedRelease, command: Sequence[str]) -> int:
    """Run `command` and return its exit status. The copy is written from memory: `release.file` is not read again."""
    if not has_artifact_reference(command):
        _reject_original_file_arguments(release.file, command)
    with tempfile.TemporaryDirectory(prefix="verify-soul-publish-", ignore_cleanup_errors=True) as directory:
        copy_path = Path(directory, release.file.name)
        for name, content in _read_companions(release, command):
            write_atomically(copy_path.with_name(name), content)
        write_atomically(get_bundle_path(copy_path), release.bundle)
        write_atomically(copy_path, release.artifact, _EXECUTABLE_MODE)
        expanded_command = [argument.replace(ARTIFACT_PLACEHOLDER, str(copy_path)) for argument in command]
        return _run_command(expanded_command, copy_path)


def has_artifact_reference(command: Sequence[str]) -> bool:
    return any(ARTIFACT_PLACEHOLDER in argument or ARTIFACT_VARIABLE in argument for argument in command)


def _reject_original_file_arguments(file: Path, arguments: Sequence[str]) -> None:
    for previous_argument, argument in pairwise(("", *arguments)):
        paths = [argument]
        if _SHELL_SCRIPT_OPTION.fullmatch(previous_argument):  # in other arguments, a word such as "out" may be prose
            with suppress(ValueError):
                paths += shlex.split(argument)
        is_selected = any(_selects_file(path, file) for path in paths)
        if is_selected or any(_is_same_file(token, file) for token in _PATH_DELIMITER.split(argument)):
            raise InputError(
                f"the argument {argument!r} would publish {file} itself, which can change after it is verified; "
                f"write {ARTIFACT_PLACEHOLDER} for the verified copy"
            )


def _selects_file(path: str, file: Path) -> bool:
    """Return whether `path` is `file`, its directory, or a glob that a shell or an uploader would expand to `file`."""
    directory, pattern = os.path.split(path)
    if fnmatchcase(file.name, pattern) and _is_same_file(directory or ".", file.parent):
        return True
    return _is_same_file(path, file) or _is_same_file(path, file.parent)


def _is_same_file(path: str, file: Path) -> bool:
    try:
        return bool(path) and file.samefile(path)
    except OSError:
        return False


def _read_companions(release: VerifiedRelease, command: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each signed file next to the artifact.

    Raise RefusedError if one differs from its signed digest, or is absent although `command` refers to it.
    """
    (subject,) = release.statement.subject
    for companion in release.statement.predicate.run_details.byproducts:
        signed_name = Path(companion.name).name
        suffix = signed_name.removeprefix(subject.name)
        expected_path = release.file.with_name(release.file.name + suffix)
        signed_path = release.file.with_name(signed_name)
        contents = _read_matching_files(expected_path, signed_path, companion.digest.get("sha256"))
        if not contents and any(ARTIFACT_PLACEHOLDER + suffix in argument for argument in command):
            raise RefusedError(f"{expected_path}: missing companion: the command refers to it, and it does not exist")
        for path, content in contents.items():
            for name in {path.name, expected_path.name}:
                yield name, content


def _read_matching_files(expected_path: Path, signed_path: Path, sha256: str | None) -> dict[Path, bytes]:
    """Return the content of those of the two paths that exist and have the digest `sha256`.

    The paths differ if the artifact was renamed. `signed_path` may then belong to another release, so a mismatch is
    an error only at `expected_path`.
    """
    paths = [path for path in dict.fromkeys((expected_path, signed_path)) if path.exists()]
    contents = {path: read_bounded_file(path, MAX_ARTIFACT_BYTES) for path in paths}
    matching_contents = {path: content for path, content in contents.items() if compute_sha256(content) == sha256}
    if expected_path in contents and expected_path not in matching_contents:
        raise RefusedError(
            f"{expected_path}: changed companion: expected sha256:{sha256}, "
            f"got sha256:{compute_sha256(contents[expected_path])}; restore or delete it"
        )
    return matching_contents


def _run_command(command: list[str], copy_path: Path) -> int:
    process: subprocess.Popen[bytes] | None = None
    pending_signals: list[int] = []

    def forward_signal(signal_number: int, _frame: object) -> None:
        if process is None:
            pending_signals.append(signal_number)
            return
        was_sent_by_terminal = signal_number == signal.SIGINT and os.isatty(_STDIN_DESCRIPTOR)
        if not was_sent_by_terminal:  # a terminal signals the whole foreground process group
            process.send_signal(signal_number)

    with _handle_cancellation_signals(forward_signal):
        try:
            process = subprocess.Popen(command, env=os.environ | {ARTIFACT_VARIABLE: str(copy_path)})
        except OSError as error:
            raise InputError(f"{command[0]}: cannot run it: {error.strerror}; nothing was published") from error
        for signal_number in pending_signals:
            process.send_signal(signal_number)
        try:
            return_code = process.wait(COMMAND_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            return_code = process.wait()
    return return_code if return_code >= 0 else _SIGNAL_EXIT_STATUS_BASE - return_code


@contextmanager
def _handle_cancellation_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler`, so that a cancelled run deletes the copy, but only after the command has exited.

    A signal that is ignored, as under nohup, stays ignored.
    """
    signal_numbers = [number for number in _CANCELLATION_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
