"""A call of the soul's or the runtime's code that did not return."""

from msgspec import Struct

from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Finding


class HungCall(Struct, frozen=True):
    name: str
    timeout: float  # in seconds
    is_deadlock: bool = False  # the call can never return, so the gate did not wait for `timeout`


def describe_hang(code: FindingCode, name: str, timeout: float, caller_description: str) -> Finding:
    """Return the finding for a hang in `name`. `caller_description` is a phrase such as "called by the soul"."""
    return Finding(
        code,
        f"A call did not return within {timeout:.0f} s: {name}, {caller_description}.",
        f"Look for an infinite loop or a deadlock in {name}. If it is only slow, raise [boot] timeout.",
        names=(name,),
    )


def describe_boot_hang(call: HungCall) -> Finding:
    if call.is_deadlock:
        return Finding(
            FindingCode.BOOT_HANG,
            f"A thread is deadlocked in {call.name}: the mutex's owner is that thread, or a thread that waits for it.",
            "Look for a path that returns without unlocking, or for two mutexes that are locked in different orders.",
            names=(call.name,),
        )
    return describe_hang(FindingCode.BOOT_HANG, call.name, call.timeout, "while the soul was running")
