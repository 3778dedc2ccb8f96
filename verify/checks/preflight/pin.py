"""Check that the runtime that is compiled is the one that the lock file pins."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from verify.base.files import compute_sha256
from verify.base.text import format_count, format_list
from verify.contract.lock import Lock
from verify.contract.model import Contract
from verify.contract.values import parse_version
from verify.datamodel.coverage import Coverage
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Check, Finding, Location, build_check

_RESTORE_REMEDY = "Restore the vendored files. If the change is intended, review it and run `verify-soul-contract pin`."
_MAX_LISTED_SCRIPT_COUNT = 3  # the finding's locations have all of them
_FILE_PROBLEMS = {  # in the order of the report
    FindingCode.PIN_CHANGED: "Changed since pinning",
    FindingCode.PIN_LINE_ENDINGS: "Only the line endings differ from the pinned bytes",
    FindingCode.PIN_MISSING: "Pinned but missing",
    FindingCode.PIN_EXTRA: "In the runtime but not pinned",
}


def check_pin(
    contract: Contract,
    runtime_directory: str,
    lock: Lock | None,
    files: Mapping[str, bytes],
    soul_inputs: Sequence[str] = (),
    runtime_inputs: Sequence[str] = (),
    ziglang_version: str | None = None,
    other_runtimes: Mapping[Location, str] | None = None,
    strict: bool = False,
) -> Check:
    """Return the check of the runtime's `files` against `lock`.

    `soul_inputs` and `runtime_inputs` are the files that the compiler read. They and `runtime_directory` are relative
    to the contract. `other_runtimes` maps each line of a build script that names another runtime to that runtime.
    """
    coverage = Coverage.create_complete(
        runtime_directory, "SHA-256 of every file", len(files), "read from disk in this run"
    )
    findings = list(_find_lock_mismatches(contract, runtime_directory, lock, files))
    findings += _find_unpinned_inputs(runtime_directory, files, soul_inputs, runtime_inputs)
    if lock:
        findings += _find_toolchain_mismatch(contract, lock, ziglang_version)
    if other_runtimes:
        findings.append(_build_other_runtime_finding(runtime_directory, other_runtimes))
    claim = f"{format_count(len(files), 'file')} of {contract.runtime.version} match the lock"
    return build_check("pin", claim, [coverage], findings, strict)


def _find_lock_mismatches(
    contract: Contract, runtime_directory: str, lock: Lock | None, files: Mapping[str, bytes]
) -> Iterator[Finding]:
    lock_name = contract.lock_file.name
    if lock is None:
        remedy = "Review the runtime, then run `verify-soul-contract pin`."
        yield Finding(FindingCode.PIN_NO_LOCK, f"There is no {lock_name}.", remedy)
        return
    if parse_version(lock.version) != parse_version(contract.runtime.version):
        message = f"{lock_name} pins {lock.version}, and the contract names {contract.runtime.version}."
        yield Finding(
            FindingCode.PIN_VERSION, message, _RESTORE_REMEDY, names=(lock.version,), locations=(Location(lock_name),)
        )
    line_endings_remedy = (
        f"Stop git from converting them, then check them out again. In .gitattributes:\n{runtime_directory}/** -text"
    )
    names_by_code = _classify_mismatched_files(lock, files)
    for code, problem in _FILE_PROBLEMS.items():
        if names := names_by_code.get(code):
            remedy = line_endings_remedy if code is FindingCode.PIN_LINE_ENDINGS else _RESTORE_REMEDY
            paths = [f"{runtime_directory}/{name}" for name in names]
            yield _build_file_finding(code, f"{problem}: {format_list(names)}.", remedy, paths)


def _classify_mismatched_files(lock: Lock, files: Mapping[str, bytes]) -> dict[FindingCode, list[str]]:
    names_by_code: dict[FindingCode, list[str]] = defaultdict(list)
    for name, data in files.items():
        if name not in lock.files:
            names_by_code[FindingCode.PIN_EXTRA].append(name)
        elif compute_sha256(data) != lock.files[name]:
            is_converted = lock.files[name] in map(compute_sha256, _convert_line_endings(data))
            names_by_code[FindingCode.PIN_LINE_ENDINGS if is_converted else FindingCode.PIN_CHANGED].append(name)
    names_by_code[FindingCode.PIN_MISSING] = [name for name in lock.files if name not in files]
    return names_by_code


def _convert_line_endings(data: bytes) -> tuple[bytes, bytes]:
    """Return `data` with LF line endings, and with CRLF line endings."""
    lf_data = data.replace(b"\r\n", b"\n")
    return lf_data, lf_data.replace(b"\n", b"\r\n")


def _find_toolchain_mismatch(contract: Contract, lock: Lock, ziglang_version: str | None) -> Iterator[Finding]:
    if lock.ziglang and ziglang_version:
        is_pinned = parse_version(lock.ziglang) == parse_version(ziglang_version)
        install_command = f"pip install ziglang=={lock.ziglang}\n"
    else:
        is_pinned = lock.ziglang == ziglang_version
        install_command = ""
    if is_pinned:
        return
    lock_name = contract.lock_file.name
    expected = f"ziglang {lock.ziglang}" if lock.ziglang else "no toolchain"
    actual = f"ziglang {ziglang_version}" if ziglang_version else f"`{contract.build.toolchain}`"
    yield Finding(
        FindingCode.PIN_TOOLCHAIN,
        f"{lock_name} pins {expected}, and this build would use {actual}.",
        f"{install_command}If the change is intended, run `verify-soul-contract pin`.",
        locations=(Location(lock_name),),
    )


def _build_other_runtime_finding(runtime_directory: str, other_runtimes: Mapping[Location, str]) -> Finding:
    """Return a hazard, not a block: the script was only read, and the gate's own build uses the pinned runtime."""
    references = [f"{location.file}:{location.line} names {runtime}" for location, runtime in other_runtimes.items()]
    return Finding(
        FindingCode.PIN_OTHER_RUNTIME,
        f"A build script does not use the pinned runtime: {format_list(references, _MAX_LISTED_SCRIPT_COUNT, '; ')}.",
        f"Point it at {runtime_directory}. Better, have it ship the executable that `release` writes.",
        hazard=True,
        locations=tuple(other_runtimes),
    )


def _find_unpinned_inputs(
    runtime_directory: str, files: Mapping[str, bytes], soul_inputs: Sequence[str], runtime_inputs: Sequence[str]
) -> Iterator[Finding]:
    pinned_paths = {str(PurePosixPath(runtime_directory, name)) for name in files}
    pinned_names = {PurePosixPath(name).name for name in files}
    shadowing_paths = []
    unpinned_paths = []
    for path in dict.fromkeys([*soul_inputs[1:], *runtime_inputs]):  # the first input is the soul's source
        if path in pinned_paths:
            continue
        if PurePosixPath(path).name in pinned_names:
            shadowing_paths.append(path)
        elif path in runtime_inputs:
            unpinned_paths.append(path)
    if shadowing_paths:
        message = f"{format_list(shadowing_paths)} would be compiled in place of the pinned file of the same name."
        remedy = f"Delete it, so that the one in {runtime_directory} is used."
        yield _build_file_finding(FindingCode.PIN_SHADOWED, message, remedy, shadowing_paths)
    if unpinned_paths:
        message = f"The runtime includes {format_list(unpinned_paths)}, which is not pinned."
        remedy = f"Move it into {runtime_directory} and pin again. For a library's headers, use -isystem instead of -I."
        yield _build_file_finding(FindingCode.PIN_UNPINNED, message, remedy, unpinned_paths)


def _build_file_finding(code: FindingCode, message: str, remedy: str, paths: Sequence[str]) -> Finding:
    return Finding(code, message, remedy, names=tuple(paths), locations=tuple(map(Location, paths)))
