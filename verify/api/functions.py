"""The Python API. Import it from `verify`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from verify.contract import CONTRACT_FILENAME
from verify.contract.load import load_contract
from verify.datamodel.result import Result
from verify.gate.options import GateOptions
lazy from verify.api.live import Soul, open_build
lazy from verify.gate.outputs import prepare_output_directory
lazy from verify.gate.pipeline import run_gate_since
lazy from verify.recovery.difference import Difference, compare_snapshot_files

type StrPath = str | PathLike[str]


def check(
    contract: StrPath = CONTRACT_FILENAME,
    *,
    out: StrPath | None = None,
    snapshot: StrPath | Iterable[StrPath] | None = None,
    base: str | None = None,
    previous: str | None = None,
    strict: bool = False,
    smoke: bool = False,
    deep: bool = False,
    cache: bool = True,
    sandbox: str | None = None,
    trace: str | None = None,
    show_content: bool = False,
    keep: StrPath | None = None,
) -> Result:
    """Run the gate and return its Result, whatever the verdict. Raise InputError if an input file is invalid."""
    options = GateOptions(
        out=_convert_optional_path(out),
        snapshots=_convert_snapshot_paths(snapshot),
        previous=previous,
        strict=strict,
        smoke=smoke,
        deep=deep,
        cache=cache,
        sandbox=sandbox,
        trace=trace,
        show_content=show_content,
        keep=_convert_optional_path(keep),
    )
    if options.out:
        prepare_output_directory(options.out)
    return run_gate_since(base, load_contract(Path(contract)), options)


def diff(before: StrPath, after: StrPath, *, contract: StrPath | None = None, show_content: bool = False) -> Difference:
    """Return what the snapshot `after` has lost compared with `before`."""
    loaded_contract = None if contract is None else load_contract(Path(contract))
    return compare_snapshot_files(Path(before), Path(after), loaded_contract, show_content).difference


@contextmanager
def boot(
    contract: StrPath = CONTRACT_FILENAME,
    *,
    snapshot: StrPath | None = None,
    genesis: bool = False,
    profile: str | None = None,
    disk_faults: bool = False,
    sandbox: str | None = None,
) -> Iterator[Soul]:
    """Boot a sandboxed soul on a copy of the store. On exit, raise SoulError if it lost a memory or crashed."""
    with (
        open_build(load_contract(Path(contract)), sandbox) as build,
        build.boot_soul(snapshot=snapshot, genesis=genesis, profile=profile, disk_faults=disk_faults) as soul,
    ):
        yield soul


def _convert_optional_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def _convert_snapshot_paths(snapshot: StrPath | Iterable[StrPath] | None) -> tuple[Path, ...]:
    if isinstance(snapshot, str | PathLike):
        return (Path(snapshot),)
    return tuple(map(Path, snapshot or ()))
