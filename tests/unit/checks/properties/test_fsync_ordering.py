"""The order of write, fsync and rename calls that makes a save survive a power failure."""

import pytest

from support.history_builder import PASS_OUTCOME, HistoryBuilder, compute_outcome, make_block_outcome
from verify.datamodel.history import FileCallRecord

STORE_PATH = "/home/store.json"
PATHS = {
    "store": STORE_PATH,
    "temp": "/home/temp",
    "directory": "/home",
    "journal": f"{STORE_PATH}.journal",
    "pid": "/home/a.pid",
}
NO_FSYNC = make_block_outcome("store.no_fsync")
FSYNC_IGNORED = make_block_outcome("store.fsync_ignored")


def parse_file_call(text):
    """Parse a call and its keys of PATHS, such as "rename temp store". A call that ends in `!` fails."""
    call, *path_keys = text.split()
    name = call.rstrip("!")
    paths = [PATHS[key] for key in path_keys]
    fields = {"step_number": 1, "has_injected_failure": call.endswith("!")}
    if name == "syncfs":
        return FileCallRecord("fsync", PATHS["directory"], syncs_filesystem=True, **fields)
    if name == "O_SYNC":
        return FileCallRecord("open", *paths, is_write_mode=True, is_synchronous=True, **fields)
    return FileCallRecord(name, *paths, **fields)


@pytest.mark.parametrize(
    ("calls", "status", "expected"),
    [
        ("write temp, fsync temp, rename temp store, fsync directory", 200, PASS_OUTCOME),
        ("write temp, syncfs, rename temp store, syncfs", 200, PASS_OUTCOME),
        ("write temp, syncfs, rename temp store", 200, NO_FSYNC),
        ("write temp, rename temp store, syncfs", 200, NO_FSYNC),
        ("write temp, syncfs!, rename temp store, syncfs", 200, FSYNC_IGNORED),
        ("write temp, syncfs!, syncfs, rename temp store, syncfs", 200, FSYNC_IGNORED),
        ("O_SYNC temp, write temp, rename temp store, fsync directory", 200, PASS_OUTCOME),
        ("write temp, rename temp store, fsync store, fsync directory", 500, NO_FSYNC),
        ("write temp, fsync temp, write temp, rename temp store, fsync directory", 200, NO_FSYNC),
        ("write temp, fsync temp, rename temp store", 200, NO_FSYNC),
        ("write temp, fsync temp, rename temp store", 500, PASS_OUTCOME),
        ("write temp, rename temp pid", 200, PASS_OUTCOME),
        ("open journal, write journal", 200, NO_FSYNC),
        ("open journal, write journal, fsync journal", 200, PASS_OUTCOME),
        ("open journal, write journal, fsync! journal", 200, FSYNC_IGNORED),
        ("open journal, write journal, fsync! journal", 500, PASS_OUTCOME),
        ("write temp, fsync! temp, rename temp store, fsync directory", 500, FSYNC_IGNORED),
        ("write temp, fsync! temp, fsync temp, rename temp store, fsync directory", 200, FSYNC_IGNORED),
        (
            "write temp, fsync! temp, unlink temp, write temp, fsync temp, rename temp store, fsync directory",
            200,
            PASS_OUTCOME,
        ),
        ("write temp, fsync temp, rename temp store, fsync! directory", 200, FSYNC_IGNORED),
        ("write temp, fsync temp, rename temp store, fsync! directory, fsync directory", 200, PASS_OUTCOME),
    ],
)
def test_checker_reports_unsafe_fsync_order_as_hazard(calls, status, expected):
    builder = HistoryBuilder("disk").start_boot().send_request("POST /notes", status=status)
    file_calls = [parse_file_call(text) for text in calls.split(",")]
    builder.stop_boot(file_calls=file_calls, store_path=STORE_PATH, injected_fault_names="fail" if "!" in calls else "")
    assert compute_outcome(builder) == PASS_OUTCOME
    assert compute_outcome(builder, is_strict=True) == expected
