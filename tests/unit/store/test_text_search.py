"""The search for a request's text in a store."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verify.store.snapshot import Store
from verify.store.text_search import has_stored_text

CHUNK_LENGTH = 700


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(text=st.text(min_size=1), ensure_ascii=st.booleans())
def test_has_stored_text_finds_text_inside_json_content(text, ensure_ascii):
    content = json.dumps([{"role": "user", "text": f"<{text}>"}], ensure_ascii=ensure_ascii)
    store = Store([{"id": "a", "content": content}])
    assert has_stored_text(store, f"<{text}>")
    assert not has_stored_text(store, f"<{text}>!")


@pytest.mark.parametrize("overlap_length", [0, 50])
def test_has_stored_text_requires_every_chunk_of_long_text(overlap_length):
    text = " ".join(f"word{number}" for number in range(900))
    chunks = [
        {"id": str(offset), "content": text[offset : offset + CHUNK_LENGTH + overlap_length]}
        for offset in range(0, len(text), CHUNK_LENGTH)
    ]
    assert has_stored_text(Store(chunks), text)
    assert not has_stored_text(Store(chunks[:-2]), text)
