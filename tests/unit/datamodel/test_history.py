"""Derived properties of a Boot."""

import signal

import pytest

from support.history_builder import HistoryBuilder
from verify.datamodel.history import TerminationReason


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"exit_status": 0}, TerminationReason.STOPPED),
        ({"exit_status": -signal.SIGTERM}, TerminationReason.STOPPED),
        ({"exit_status": 128 + signal.SIGTERM}, TerminationReason.STOPPED),
        ({"exit_status": None}, TerminationReason.SHUTDOWN_FAILED),
        ({"exit_status": -signal.SIGSEGV}, TerminationReason.SHUTDOWN_FAILED),
        ({"has_exited_early": True, "exit_status": 0}, TerminationReason.EXITED),
        ({"has_exited_early": True, "exit_status": -signal.SIGABRT}, TerminationReason.SIGNALED),
        ({"has_exited_early": True, "exit_status": -signal.SIGSEGV}, TerminationReason.CRASHED),
        ({"has_exited_early": True, "exceeded_limit": "disk_mb"}, TerminationReason.LIMIT_EXCEEDED),
        ({"exceeded_limit": "disk_mb", "injected_fault_names": "fail"}, TerminationReason.FAULT_INJECTED),
    ],
)
def test_termination_reason_is_first_member_that_applies(fields, expected):
    (boot,) = HistoryBuilder().start_boot().stop_boot(**fields).boots
    assert boot.termination_reason is expected
