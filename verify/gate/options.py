"""The options of a gate run. Each field is an option of `check`."""

from pathlib import Path

from msgspec import Struct


class GateOptions(Struct, frozen=True, kw_only=True):
    out: Path | None = None
    snapshots: tuple[Path, ...] = ()  # these replace the contract's snapshot
    previous: str | None = None  # a git revision
    strict: bool = False
    smoke: bool = False
    deep: bool = False
    cache: bool = True
    sandbox: str | None = None  # None: the first backend that works
    trace: str | None = None  # the value of EG_DIAG_ID
    show_content: bool = False
    keep: Path | None = None
