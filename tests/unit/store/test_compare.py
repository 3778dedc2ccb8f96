import pytest

from verify.store.compare import compare_stores
from verify.store.snapshot import Store

CREATED_AT_MS = 1_781_234_567_890
VECTOR = [n / 7 for n in range(32)]


@pytest.mark.parametrize(
    ("before_fields", "after_fields", "expected_details"),
    [
        ({"created_at": CREATED_AT_MS}, {"created_at": float(f"{CREATED_AT_MS:g}")}, []),
        ({"created_at": CREATED_AT_MS}, {"created_at": CREATED_AT_MS // 1000}, []),
        ({"created_at": 0}, {"created_at": CREATED_AT_MS}, []),
        ({"created_at": CREATED_AT_MS}, {"created_at": CREATED_AT_MS + 86_400_000}, ["created_at changed"]),
        ({"created_at": CREATED_AT_MS}, {"created_at": 0}, ["created_at changed"]),
        ({"created_at": CREATED_AT_MS}, {}, ["created_at vanished"]),
        ({"emb": VECTOR}, {"emb": [0.5, -0.25] * 4}, []),
        ({"emb": VECTOR}, {"emb": [float(f"{x:g}") for x in VECTOR[:8]]}, ["emb was truncated"]),
    ],
)
def test_compare_stores_tells_rounding_and_recomputation_from_loss(before_fields, after_fields, expected_details):
    before, after = (Store([{"id": "a", "content": "Rain.", **fields}]) for fields in (before_fields, after_fields))
    assert [change.detail for change in compare_stores(before, after)] == expected_details
    assert compare_stores(before, after, volatile_fields=before_fields) == []
