import pytest

from support.minimal_soul import RUNTIME_HEADER
from verify.base.errors import InputError
from verify.checks.preflight.pin import check_pin
from verify.contract.lock import load_lock, read_runtime_files


def get_pin_outcome(soul):
    contract = soul.contract
    return check_pin(contract, "rt", load_lock(contract.lock_file), read_runtime_files(soul.root / "rt")).outcome


def test_pin_check_reports_changed_missing_and_extra_files_separately(minimal_soul):
    minimal_soul.write_file("rt/doc/NOTES", "x").pin_runtime()
    (minimal_soul.root / "rt/doc/NOTES").unlink()
    minimal_soul.write_file("rt/el_runtime.h", RUNTIME_HEADER + " ").write_file("rt/.hidden é.h", "")
    lock_before = minimal_soul.contract.lock_file.read_bytes()
    assert {code: findings[0].names for code, findings in minimal_soul.get_preflight_findings().items()} == {
        "pin.changed": ("rt/el_runtime.h",),
        "pin.missing": ("rt/doc/NOTES",),
        "pin.extra": ("rt/.hidden é.h",),
    }
    assert minimal_soul.contract.lock_file.read_bytes() == lock_before


@pytest.mark.parametrize(("pinned_newline", "actual_newline"), [("\n", "\r\n"), ("\r\n", "\n")])
def test_pin_check_blocks_and_identifies_changed_line_endings(minimal_soul, pinned_newline, actual_newline):
    minimal_soul.write_file("rt/el_runtime.h", RUNTIME_HEADER.replace("\n", pinned_newline)).pin_runtime()
    minimal_soul.write_file("rt/el_runtime.h", RUNTIME_HEADER.replace("\n", actual_newline))
    findings_by_code = minimal_soul.get_preflight_findings()
    assert findings_by_code.keys() == {"pin.line_endings"}
    assert "rt/** -text" in findings_by_code["pin.line_endings"][0].remedy


@pytest.mark.parametrize(
    ("shadowing_directory", "cflags"),
    [("dist", []), ("other", ["-iquote", "other"]), ("other", ["-isystem", "other", "-isystem", "rt"])],
)
def test_pin_check_blocks_identical_header_that_shadows_pinned_header(minimal_soul, shadowing_directory, cflags):
    minimal_soul.write_contract(cflags=cflags).write_file(f"{shadowing_directory}/el_runtime.h", RUNTIME_HEADER)
    assert minimal_soul.get_preflight_findings()["pin.shadowed"][0].names == (f"{shadowing_directory}/el_runtime.h",)


def test_pin_check_blocks_runtime_that_includes_unpinned_file(minimal_soul):
    minimal_soul.write_file("local.h", "").write_file(
        "rt/el_runtime.h", RUNTIME_HEADER + '#include "../local.h"\n'
    ).pin_runtime()
    assert minimal_soul.get_preflight_findings()["pin.unpinned"][0].names == ("local.h",)


def test_pin_check_blocks_without_lock_and_writes_none(minimal_soul):
    minimal_soul.contract.lock_file.unlink()
    assert minimal_soul.get_preflight_findings().keys() == {"pin.no_lock"}
    assert not minimal_soul.contract.lock_file.exists()


@pytest.mark.parametrize(
    ("version", "expected"), [("1.0.0-20260501", "pass"), ("V1.0.post20260501", "pass"), ("v1.0.0-20260502", "block")]
)
def test_pin_check_compares_normalized_versions(minimal_soul, version, expected):
    assert get_pin_outcome(minimal_soul.write_contract(version=version)) == expected


def test_pin_check_accepts_lock_with_bom_and_crlf(minimal_soul):
    lock = minimal_soul.write_file('rt/a "b" é.h', "").pin_runtime().contract.lock_file
    lock.write_bytes(b"\xef\xbb\xbf" + lock.read_bytes().replace(b"\n", b"\r\n"))
    assert get_pin_outcome(minimal_soul) == "pass"


@pytest.mark.parametrize(
    "text", ["", "<<<<<<< ours", 'format = 2\nversion = "1"', 'format = 1\nversion = "1"\n[files]\n"a.c" = "00"']
)
def test_pin_runtime_repairs_malformed_lock_that_gate_rejects(minimal_soul, text):
    with pytest.raises(InputError, match=r"soul-contract\.lock"):
        minimal_soul.write_file("soul-contract.lock", text).get_preflight_findings()
    assert get_pin_outcome(minimal_soul.pin_runtime()) == "pass"


def test_pin_runtime_rejects_file_name_that_is_not_utf8(minimal_soul):
    with pytest.raises(InputError, match="rename it"):
        minimal_soul.write_file("rt/caf\udce9.h", "").pin_runtime()


def test_pin_check_requires_pinned_zig_version(minimal_soul):
    pytest.importorskip("ziglang")
    assert (
        "pins no toolchain"
        in minimal_soul.write_contract(toolchain="zig").get_preflight_findings()["pin.toolchain"][0].message
    )
    lock = minimal_soul.pin_runtime().contract.lock_file
    lock.write_text(lock.read_text().replace(load_lock(lock).ziglang, "0.1.0"))
    assert "pip install ziglang==0.1.0" in minimal_soul.get_preflight_findings()["pin.toolchain"][0].remedy
    assert "would use `cc`" in minimal_soul.write_contract().get_preflight_findings()["pin.toolchain"][0].message
