"""Apply a patch to a temporary overlay of the user's files. The original files are only read.

The overlay mirrors absolute paths with symbolic links, and has real directories only on the paths to compiled or
patched files. Relative paths such as `../../vendor` therefore still resolve, without a copy of the whole repository.
"""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import msgspec

from verify.base.errors import InputError
from verify.base.files import wrap_file_errors
from verify.base.git import GIT_TIMEOUT_SECONDS
from verify.base.run_resources import RunResources
from verify.contract.model import Contract


def create_patched_contract(
    contract: Contract, patch: str, patch_file: Path, patch_root: str, run_resources: RunResources
) -> Contract:
    """Return `contract` relocated to an overlay with `patch` applied. Its lock file is still the original one."""
    root = contract.root.resolve()
    patched_contents = _apply_patch(
        patch, patch_file, (root / patch_root).resolve(), run_resources.create_directory("patch")
    )
    source = (root / contract.soul.source).resolve()
    runtime = (root / contract.runtime.path).resolve()
    overlay = _Overlay(run_resources.create_directory("overlay"))
    with wrap_file_errors(patch_file, "apply"):
        for directory in (root, source.parent, runtime, *(path for path in runtime.rglob("*") if path.is_dir())):
            overlay.materialize_directory(directory)
        for file, content in patched_contents.items():
            overlay_path = overlay.materialize_directory(file.parent) / file.name
            overlay_path.unlink(missing_ok=True)
            if content is not None:
                overlay_path.write_bytes(content)
    replace = msgspec.structs.replace
    return replace(
        contract,
        file=overlay.materialize_directory(root) / contract.file.name,
        soul=replace(contract.soul, source=os.path.relpath(source, root), regenerate=None),
        runtime=replace(contract.runtime, path=os.path.relpath(runtime, root)),
    )


class _Overlay:
    def __init__(self, directory: Path) -> None:
        self._overlay_paths = {Path("/"): directory}
        self._link_entries(Path("/"))

    def materialize_directory(self, original: Path) -> Path:
        """Return the overlay's real directory for `original`. Replacing its entries does not affect `original`."""
        if original not in self._overlay_paths:
            overlay_path = self.materialize_directory(original.parent) / original.name
            self._overlay_paths[original] = overlay_path
            overlay_path.unlink(missing_ok=True)
            overlay_path.mkdir()
            self._link_entries(original)
        return self._overlay_paths[original]

    def _link_entries(self, original: Path) -> None:
        # The patch may create the directory, and an ancestor may be searchable but not readable.
        with suppress(FileNotFoundError, PermissionError):
            for entry in original.iterdir():
                (self._overlay_paths[original] / entry.name).symlink_to(entry)


def _apply_patch(
    patch: str, patch_file: Path, base_directory: Path, staging_directory: Path
) -> dict[Path, bytes | None]:
    """Return the new content of each file that `patch` changes, or None for a file that it deletes."""
    # Each record is "ADDED<tab>DELETED<tab>PATH", terminated by NUL.
    records = _run_git_apply(patch, patch_file, staging_directory, "--numstat", "-z").split("\0")[:-1]
    relative_paths = [record.split("\t", 2)[2] for record in records]
    for relative_path in relative_paths:
        if Path(relative_path).is_absolute() or ".." in Path(relative_path).parts:
            raise InputError(
                f"{patch_file}: {relative_path} is outside {base_directory}; set the condition's `patch_root`"
            )
        with wrap_file_errors(base_directory / relative_path, "read"):
            (staging_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            if (base_directory / relative_path).exists():
                shutil.copyfile(base_directory / relative_path, staging_directory / relative_path)
    _run_git_apply(patch, patch_file, staging_directory, "--ignore-whitespace")
    if any((staging_directory / relative_path).is_symlink() for relative_path in relative_paths):
        raise InputError(f"{patch_file}: a patch may not create a symbolic link")
    contents = {}
    for relative_path in relative_paths:
        staged_file = staging_directory / relative_path
        contents[(base_directory / relative_path).resolve()] = (
            staged_file.read_bytes() if staged_file.exists() else None
        )
    return contents


def _run_git_apply(patch: str, patch_file: Path, staging_directory: Path, *options: str) -> str:
    if not shutil.which("git"):
        raise InputError(f"{patch_file}: applying a patch needs git, which is not installed")
    try:
        process = subprocess.run(
            ["git", "apply", "--whitespace=nowarn", *options],
            input=patch.removesuffix("\n").encode() + b"\n",
            cwd=staging_directory,
            # Inside a repository, git would resolve paths from its root and skip those outside this directory.
            env={"PATH": os.environ.get("PATH", os.defpath), "GIT_CEILING_DIRECTORIES": str(staging_directory.parent)},
            capture_output=True,
            timeout=GIT_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise InputError(f"{patch_file}: git apply timed out after {GIT_TIMEOUT_SECONDS} s") from error
    if process.returncode:
        stderr_text = os.fsdecode(process.stderr).replace("error: ", "").strip().replace("\n", "; ")
        raise InputError(f"{patch_file}: the patch does not apply: {stderr_text}")
    return os.fsdecode(process.stdout)
