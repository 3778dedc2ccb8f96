from functools import partial

import pytest

from support.archives import make_tar_archive, make_zip_archive
from verify.base.errors import InputError, RefusedError
from verify.base.files import compute_sha256
from verify.vendoring import archive
from verify.vendoring.source import read_runtime_source

FILES = {"el_runtime.c": b"int a;\r\n", "parts/é b.h": b"\xff"}
for_each_archive_format = pytest.mark.parametrize("make_archive", [make_tar_archive, make_zip_archive])


@pytest.fixture
def load_archive(tmp_path):
    def write_and_read(data, digest=None):
        (tmp_path / "archive").write_bytes(data)
        return read_runtime_source(str(tmp_path / "archive"), digest)

    return write_and_read


@pytest.mark.parametrize(
    "make_archive",
    [make_zip_archive, *(partial(make_tar_archive, mode=mode) for mode in ("w", "w:gz", "w:bz2", "w:xz"))],
)
@pytest.mark.parametrize("prefix", ["", "./", "el-1.0/lang/runtime/"])
def test_read_runtime_source_finds_nested_runtime_and_skips_metadata(load_archive, make_archive, prefix):
    metadata_files = {f"{prefix}.DS_Store": b"", f"{prefix}.git/HEAD": b"", f"__MACOSX/{prefix}._el_runtime.c": b""}
    data = make_archive({prefix + name: content for name, content in FILES.items()} | metadata_files)
    assert load_archive(data, compute_sha256(data).upper()) == FILES


@for_each_archive_format
@pytest.mark.parametrize(
    ("extra_entries", "expected_message"),
    [
        ({"../out": b""}, "outside the archive's root"),
        ({"a/../../out": b""}, "outside the archive's root"),
        ({"/out": b""}, "outside the archive's root"),
        ({"..\\out": b""}, "outside the archive's root"),
        ({"link": "..", "link/out": b""}, "link or a device"),
        ({"./el_runtime.c": b""}, "twice"),
        ({"el_runtime.c/inside": b""}, "not a directory"),
        ({"new\nline": b""}, "not printable"),
    ],
)
def test_read_runtime_source_rejects_invalid_archive_entry(load_archive, make_archive, extra_entries, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_archive(make_archive(FILES | extra_entries))


@for_each_archive_format
def test_read_runtime_source_enforces_size_and_file_count_limits(load_archive, make_archive, monkeypatch):
    monkeypatch.setattr(archive, "MAX_ARCHIVE_BYTES", 1 << 20)
    with pytest.raises(InputError, match="more than 1 MiB"):
        load_archive(make_archive(FILES | {"a": bytes(600_000), "b": bytes(600_000)}))
    monkeypatch.setattr(archive, "MAX_RUNTIME_FILE_COUNT", 1)
    with pytest.raises(InputError, match="more than 1 files"):
        load_archive(make_archive(FILES))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>Sign in</html>",
        make_tar_archive(FILES)[:-9],
        make_zip_archive(FILES)[:-9],
        make_tar_archive(FILES, "w")[:1024],
    ],
    ids=range(5),
)
def test_read_runtime_source_rejects_corrupt_archive(load_archive, data):
    with pytest.raises(InputError, match="archive: not a complete tar"):
        load_archive(data)


def test_read_runtime_source_rejects_missing_runtime_multiple_runtimes_and_wrong_digest(load_archive):
    with pytest.raises(InputError, match="no runtime here"):
        load_archive(make_tar_archive({"README": b""}))
    with pytest.raises(InputError, match=r"several runtimes \(a, b\)"):
        load_archive(make_tar_archive({"a/el_runtime.c": b"", "b/el_runtime.c": b""}))
    with pytest.raises(RefusedError, match="its SHA-256 is"):
        load_archive(make_tar_archive(FILES), "0" * 64)
