import hashlib
import random

import pytest

from verify.base.files import compute_sha256
from verify.base.spill import FileBackedBytes, spill_if_large, write_byte_source


@pytest.mark.parametrize(("size", "is_spilled"), [(0, False), (1000, False), (5 << 20, True), ((5 << 20) + 1, True)])
def test_spill_if_large_preserves_content_in_memory_and_on_disk(tmp_path, size, is_spilled):
    content = random.Random(size).randbytes(size)
    data = spill_if_large(content)
    write_byte_source(tmp_path / "copy", data)
    assert isinstance(data, FileBackedBytes) == is_spilled
    assert len(data) == size
    assert bytes(data) == content
    assert (tmp_path / "copy").read_bytes() == content
    assert compute_sha256(data) == hashlib.sha256(content).hexdigest()
