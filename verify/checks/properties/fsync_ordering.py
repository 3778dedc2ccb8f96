"""Infer what a power failure could lose from the order of a boot's file calls. Only synced data is sure to survive.

The calls are replayed against a table of unsynced paths:
- A write makes its file unsynced, unless the file was opened for synchronous writes.
- Renaming a synced file to a durable file makes the directory unsynced.
- A successful fsync or an unlink clears a path. A failed fsync becomes the path's entry.
- A file whose fsync failed stays unsynced: Linux drops the pages, so a second fsync succeeds with nothing written.

It is a weakness to rename an unsynced file to a durable file, or to acknowledge a write while a durable file or a
directory is unsynced. The durable files are the store, the contract's files, and what a boot loads beside the store.
"""

from collections.abc import Iterator
from itertools import groupby
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from msgspec.structs import replace

from verify.checks.context import CheckContext
from verify.checks.responses import is_acknowledged_write
from verify.checks.violations import Violation
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot, FileCallRecord, TerminationReason
from verify.datamodel.result import Finding

NON_STORE_SUFFIXES = (".lock", ".log", ".pid")
_REMEDIES = {
    FindingCode.STORE_FSYNC_IGNORED: (
        "If fsync fails, the data may never reach the disk: keep the old file, and report the error."
    ),
    FindingCode.STORE_NO_FSYNC: "Write a temporary file, fsync it, rename it, fsync its directory, and then respond.",
}


class _Weakness(NamedTuple):
    operation: Literal["rename", "acknowledge"]  # what the soul did too early
    target: str  # the display name of the file or directory
    has_fsync_failed: bool


class _SyncTracker:
    """Replays the file calls of one boot, and collects each distinct weakness with its first call."""

    def __init__(self, boot: Boot, durable_files: dict[str, str]) -> None:
        self.weaknesses: dict[_Weakness, FileCallRecord] = {}
        self._boot = boot
        self._durable_files = durable_files
        self._written_paths = {record.path for record in boot.file_calls if record.call == "write"}
        self._synchronous_paths: set[str] = set()
        # For a file, its last write or failed fsync. For a directory, its last rename or failed fsync.
        self._unsynced: dict[str, FileCallRecord] = {}

    def apply_call(self, record: FileCallRecord) -> None:
        if record.syncs_filesystem:
            self._sync_filesystem(record)
        elif record.call == "fsync":
            self._sync_path(record)
        elif not record.has_injected_failure:
            self._apply_successful_call(record)

    def acknowledge_step(self, step_number: int) -> None:
        """Record a weakness for each path that step `step_number` left unsynced."""
        is_fault_free = self._boot.termination_reason is not TerminationReason.FAULT_INJECTED
        for path, record in self._unsynced.items():
            if record.step_number != step_number or not (record.has_injected_failure or is_fault_free):
                continue
            target = self._durable_files.get(path)
            if not target and not self._is_file_data(record):
                target = "the directory"
            if target:
                self.weaknesses.setdefault(_Weakness("acknowledge", target, record.has_injected_failure), record)

    def _apply_successful_call(self, record: FileCallRecord) -> None:
        match record.call:
            case "open" if record.is_write_mode and record.is_synchronous:
                self._synchronous_paths.add(record.path)
            case "open" if record.is_write_mode:
                self._synchronous_paths.discard(record.path)
            case "write" if record.path not in self._synchronous_paths:
                self._unsynced[record.path] = record
            case "unlink":
                self._unsynced.pop(record.path, None)
            case "rename":
                self._rename_path(record)

    def _rename_path(self, record: FileCallRecord) -> None:
        self._unsynced.pop(record.new_path, None)
        unsynced_record = self._unsynced.pop(record.path, None)
        if record.new_path not in self._durable_files:
            return
        if unsynced_record:
            target = self._durable_files[record.new_path]
            self.weaknesses.setdefault(_Weakness("rename", target, unsynced_record.has_injected_failure), record)
        else:
            self._unsynced[str(PurePosixPath(record.new_path).parent)] = record

    def _sync_filesystem(self, record: FileCallRecord) -> None:
        """Apply a syncfs or sync call, which acts as an fsync of every path."""
        for path in list(self._unsynced):
            self._sync_path(replace(record, path=path))

    def _sync_path(self, record: FileCallRecord) -> None:
        unsynced_record = self._unsynced.get(record.path)
        if unsynced_record is None:
            return
        if record.has_injected_failure:
            self._unsynced[record.path] = record
        elif not (unsynced_record.has_injected_failure and self._is_file_data(unsynced_record)):
            del self._unsynced[record.path]

    def _is_file_data(self, record: FileCallRecord) -> bool:
        """Return whether `record` left a file's data unsynced, as opposed to a directory entry."""
        return record.call != "rename" and record.path in self._written_paths


def find_fsync_violations(context: CheckContext) -> Iterator[Violation]:
    for evaluated_boot in context.iter_unrestricted_boots():
        boot = evaluated_boot.boot
        if not boot.file_calls:
            continue
        for weakness, record in _find_weaknesses(context, boot).items():
            yield Violation(evaluated_boot.purpose, "weakness", _build_finding(boot, weakness, record), weakness)


def _find_weaknesses(context: CheckContext, boot: Boot) -> dict[_Weakness, FileCallRecord]:
    tracker = _SyncTracker(boot, _find_durable_files(context, boot))
    acknowledged_steps = _collect_acknowledged_steps(boot)
    for step_number, records in groupby(boot.file_calls, lambda record: record.step_number):
        for record in records:
            tracker.apply_call(record)
        if step_number in acknowledged_steps:
            tracker.acknowledge_step(step_number)
    return tracker.weaknesses


def _collect_acknowledged_steps(boot: Boot) -> set[int]:
    """Return the numbers of the steps in which every request is an acknowledged write."""
    requests = boot.sent_requests
    other_steps = {request.step_number for request in requests if not is_acknowledged_write(request.exchange)}
    return {request.step_number for request in requests} - other_steps


def _find_durable_files(context: CheckContext, boot: Boot) -> dict[str, str]:
    """Return the display name of each durable file, by path."""
    store_path = PurePosixPath(boot.store_path)
    fixture_names = {PurePosixPath(name).name for name in context.case.subject.fixtures}
    display_names = {boot.store_path: store_path.name}
    for record in boot.file_calls:
        path = PurePosixPath(record.new_path or record.path)
        if path.name in fixture_names:
            display_names[str(path)] = path.name
        elif (
            _is_startup_read(record, boot)
            and path.parent == store_path.parent
            and path.suffix not in NON_STORE_SUFFIXES
        ):
            name = context.redactor.redact_text(path.name.removeprefix(store_path.name), "")
            display_name = f"a file beside the store ({name})" if name else "a file beside the store"
            display_names.setdefault(str(path), display_name)
    return display_names


def _is_startup_read(record: FileCallRecord, boot: Boot) -> bool:
    return record.call in ("open", "read") and not record.is_write_mode and record.monotonic_ns < boot.ready_at_ns


def _build_finding(boot: Boot, weakness: _Weakness, record: FileCallRecord) -> Finding:
    code = FindingCode.STORE_FSYNC_IGNORED if weakness.has_fsync_failed else FindingCode.STORE_NO_FSYNC
    active_call = next(boot.iter_active_builtins([record.monotonic_ns]))
    return Finding(
        code,
        _describe_weakness(weakness),
        _REMEDIES[code],
        boots=(boot.name,),
        functions=active_call.stack if active_call else (),
        names=("fsync",),
    )


def _describe_weakness(weakness: _Weakness) -> str:
    target = weakness.target
    if weakness.operation == "rename":
        timing = "though its fsync failed" if weakness.has_fsync_failed else "before any fsync of it"
        return f"A file is renamed to {target} {timing}, so a power failure can leave that empty."
    timing = f"though the fsync of {target} failed" if weakness.has_fsync_failed else f"before any fsync of {target}"
    return f"A write is acknowledged {timing}, so a power failure can undo it."
