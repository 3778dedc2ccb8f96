"""Compare the contract and the lock with those of a git revision."""

from collections.abc import Iterator
from pathlib import Path

from verify.base.errors import InputError
from verify.base.git import read_file_at_commit, resolve_local_commit
from verify.contract.decode import decode_toml
from verify.contract.load import parse_contract
from verify.contract.lock import Lock, load_lock
from verify.contract.loosened.contract_diff import find_contract_loosenings, find_lock_loosenings
from verify.contract.model import Contract

_SHORT_HASH_LENGTH = 12


def find_loosenings_since(revision: str, contract: Contract) -> tuple[str, tuple[str, ...]]:
    """Return a display name for `revision`, and the loosenings since it.

    A file that cannot be compared is listed as a loosening, and never assumed to be unchanged.
    """
    commit = resolve_local_commit(revision, contract.root)
    short_hash = commit[:_SHORT_HASH_LENGTH]
    revision_name = short_hash if commit.startswith(revision) else f"{revision} ({short_hash})"
    base_data = read_file_at_commit(commit, contract.file)
    if base_data is None:
        message = f"{contract.file.name} did not exist at the base, so nothing was compared: review all of it"
        return revision_name, (message,)
    loosenings = [*_compare_contract(base_data, contract), *_compare_lock(commit, contract.lock_file)]
    return revision_name, tuple(dict.fromkeys(loosenings))


def _compare_contract(base_data: bytes, contract: Contract) -> Iterator[str]:
    try:
        base_contract = parse_contract(base_data, Path(contract.file.name))
    except InputError:  # its message is omitted, because it may quote a line that contains a secret
        yield "the contract at the base cannot be read, so review all of it"
    else:
        yield from find_contract_loosenings(base_contract, contract)


def _compare_lock(commit: str, lock_file: Path) -> Iterator[str]:
    base_data = read_file_at_commit(commit, lock_file)
    lock = load_lock(lock_file)
    base_lock = None
    if base_data is not None:
        try:
            base_lock = decode_toml(base_data.decode("utf-8-sig", "replace"), Lock, Path(lock_file.name))
        except InputError as error:
            yield f"the lock at the base cannot be read, so review the runtime ({error})"
            return
    yield from find_lock_loosenings(base_lock, lock)
