"""The contract, the lock and the snapshot, in the encodings that editors, Windows and other tools produce."""

import codecs
import json

import pytest

from support.soul_repo import CONTRACT_PATH, SNAPSHOT_PATH, SoulRepo
from verify.base.errors import InputError
from verify.contract.lock import load_lock
from verify.store.snapshot import read_snapshot

LOCK_PATH = "soul-contract.lock"
ACCEPTED_ENCODINGS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "mixed line endings": lambda data: data.replace(b"\n", b"\r\n", 3),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "no final newline": lambda data: data.rstrip(),
    "trailing spaces": lambda data: data.replace(b"\n", b"  \n") + b"\n\n",
}
REJECTED_ENCODINGS = {  # each with a pattern for the expected error
    "utf-16": (lambda data: data.decode().encode("utf-16"), "save it as UTF-8"),
    "code fence": (lambda data: b"```\n" + data + b"```\n", "line 1, column 1"),
    "empty": (lambda data: b"", "missing key|it is empty"),
}


def load_input_file(repo, filename):
    """Return the parsed contents of `filename`, without the digest of its bytes."""
    if filename == CONTRACT_PATH:
        contract = repo.contract
        return [getattr(contract, field) for field in contract.__struct_fields__ if field != "sha256"]
    if filename == LOCK_PATH:
        return load_lock(repo.root / filename)
    return read_snapshot(repo.root / filename)[1]


@pytest.mark.parametrize("filename", [CONTRACT_PATH, LOCK_PATH, SNAPSHOT_PATH])
def test_loader_accepts_equivalent_encodings_and_names_file_and_cause_for_others(repo, filename):
    path = repo.root / filename
    expected = load_input_file(repo, filename)
    data = path.read_bytes()
    for encoding_name, encode in ACCEPTED_ENCODINGS.items():
        path.write_bytes(encode(data))
        assert load_input_file(repo, filename) == expected, encoding_name
    for encode, error_pattern in REJECTED_ENCODINGS.values():
        path.write_bytes(encode(data))
        with pytest.raises(InputError, match=f"{filename}: .*({error_pattern})"):
            load_input_file(repo, filename)


def test_check_command_passes_with_bom_crlf_and_non_ascii_paths(tmp_path):
    repo = SoulRepo(tmp_path / "Mes âmes (copie 2) 魂")
    snapshot_path = repo.root / SNAPSHOT_PATH
    document = json.loads(snapshot_path.read_bytes())
    document["nodes"][0]["content"] += " Zoë 🌱"
    snapshot_path.write_text(json.dumps(document, indent=2, sort_keys=True).replace("Zo\\u00eb", "Zoë"), "utf-8")
    for old_name, new_name in ((SNAPSHOT_PATH, "mémoire 1.json"), ("dist", "généré ici"), ("vendor", "tiers é")):
        (repo.root / old_name).rename(repo.root / new_name)
        repo.replace_text(CONTRACT_PATH, f'= "{old_name}', f'= "{new_name}')
    for filename in (CONTRACT_PATH, LOCK_PATH, "mémoire 1.json"):
        path = repo.root / filename
        path.write_bytes(codecs.BOM_UTF8 + ACCEPTED_ENCODINGS["crlf"](path.read_bytes()))
    process = repo.run_cli("check")
    assert (process.returncode, process.stderr) == (0, ""), process.stdout
