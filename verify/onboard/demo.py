"""Create a repository from the shipped example, with its healthy runtime or with one that mass-deletes."""

import shutil
from pathlib import Path

from verify.base.errors import InputError
from verify.base.files import wrap_file_errors
from verify.contract import CONTRACT_FILENAME
from verify.contract.load import load_contract
from verify.contract.lock import pin_runtime
from verify.contract.model import Contract

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# The example is inside the package once installed, and beside the package in a checkout.
_INSTALLED_DATA_DIRECTORY = _PACKAGE_DIRECTORY / "shipped"
_DATA_DIRECTORY = _INSTALLED_DATA_DIRECTORY if _INSTALLED_DATA_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parent
_EXAMPLE_DIRECTORY = _DATA_DIRECTORY / "examples" / "soul"


def create_example_repository(directory: Path, faulty: bool = False) -> Contract:
    if directory.exists():
        raise InputError(f"{directory}: already exists; give a directory without it")
    runtime = load_contract(_EXAMPLE_DIRECTORY / CONTRACT_FILENAME).runtime
    runtime_path = f"vendor/el-runtime/{runtime.version}"
    with wrap_file_errors(directory, "write"):
        shutil.copytree(_EXAMPLE_DIRECTORY, directory, copy_function=shutil.copyfile)
        shutil.copytree(_EXAMPLE_DIRECTORY / runtime.path, directory / runtime_path, copy_function=shutil.copyfile)
        _replace_text(directory / CONTRACT_FILENAME, runtime.path, runtime_path)
    contract = load_contract(directory / CONTRACT_FILENAME)
    if faulty:
        _apply_one_line_patch(_EXAMPLE_DIRECTORY / "mass-deletion.patch", directory / runtime_path)
        pin_runtime(contract)
    return contract


def _apply_one_line_patch(patch_file: Path, directory: Path) -> None:
    lines = patch_file.read_text().splitlines()
    file_name = next(line.removeprefix("+++ b/") for line in lines if line.startswith("+++ b/"))
    hunk_lines = [line for line in lines if not line.startswith(("---", "+++"))]
    old_text = next(line.removeprefix("-") for line in hunk_lines if line.startswith("-"))
    new_text = next(line.removeprefix("+") for line in hunk_lines if line.startswith("+"))
    _replace_text(directory / file_name, old_text, new_text)


def _replace_text(file: Path, old_text: str, new_text: str) -> None:
    file.write_bytes(file.read_bytes().replace(old_text.encode(), new_text.encode()))
