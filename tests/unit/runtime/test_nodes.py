import pytest

from verify.runtime.nodes import FieldRole, classify_field


@pytest.mark.parametrize(
    ("key", "expected_role"),
    [
        ("layer_id", FieldRole.CATEGORY),
        ("ownerId", FieldRole.CATEGORY),
        ("salience", FieldRole.RANKING),
        ("embedding_b64", FieldRole.VECTOR),
        ("createdAt", FieldRole.TIMESTAMP),
        ("created_at_ns", FieldRole.TIMESTAMP),
        ("last_activated", FieldRole.TIMESTAMP),
        ("access_count", FieldRole.COUNTER),
        ("working_memory_weight", FieldRole.TRANSIENT),
        ("suppression_until", FieldRole.TRANSIENT),
        ("node_count", FieldRole.DERIVED),
        ("age_ms", FieldRole.DERIVED),
        ("content", FieldRole.OTHER),
    ],
)
def test_classify_field_returns_one_role_per_key(key, expected_role):
    assert classify_field(key) is expected_role


@pytest.mark.parametrize("key", ["embedding_model", "saved_at", "next_seq", "version"])
def test_classify_field_returns_file_metadata_only_for_file_scalars(key):
    assert classify_field(key, is_file_scalar=True) is FieldRole.FILE_METADATA
    assert classify_field(key) is not FieldRole.FILE_METADATA
