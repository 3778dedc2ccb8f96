import json

import pytest

from verify.store.compare import compare_stores
from verify.store.snapshot import parse_store

ROWS = [{"name": "diet", "note": "allergic to walnuts"}]
TABLES = [ROWS, ["walnuts"], {"diet": "allergic to walnuts"}, {"last_name": "Lovelace"}, {"facts": {"diet": ROWS}}]
METADATA_LIKE_NAMES = ["user_model", "model", "saved_searches", "last_messages", "cache", "stats", "meta", "age_groups"]


def find_lost_tables(before, after):
    nodes = [{"id": "a", "content": "Rain."}]
    stores = [parse_store(json.dumps({"nodes": nodes, **tables}).encode()) for tables in (before, after)]
    return {field.path[0] for change in compare_stores(*stores) for field in change.fields}


@pytest.mark.parametrize("name", METADATA_LIKE_NAMES)
def test_compare_stores_reports_dropped_or_emptied_table_with_metadata_like_name(name):
    for table in TABLES:
        if name in ("meta", "stats") and "last_name" in table:
            continue  # in a header, `last_*` describes the file
        assert find_lost_tables({name: table}, {}) == {name}, table
        assert find_lost_tables({name: table}, {name: type(table)()}) == {name}, table


@pytest.mark.parametrize(
    "tables",
    [
        {"user_model": "allergic to walnuts"},
        {"saved_searches": json.dumps(ROWS)},
        {"user_stats": {"steps": 9000}},
        {"meta": {"version": 2, "user_model": ROWS}},
        {"meta": {"version": 2, "owner": "Ada"}},
    ],
)
def test_compare_stores_reports_dropped_data_that_resembles_metadata(tables):
    assert find_lost_tables(tables, {}) == set(tables)


@pytest.mark.parametrize(
    "metadata",
    [
        {"embedding_model": "trigram", "saved_at": 1_700_000_001_000, "next_seq": 313},
        {"meta": {"saved_at": "2026-01-01T00:00:00Z", "version": 2}},
        {"meta": {"writer": {"name": "el", "version": "1.0"}}},
        {"checksum": {"algorithm": "crc32", "value": "9f"}},
        {"stats": {"saves": 4, "by_type": {"Memory": 1}}},
        {"embedding_model": {"name": "trigram", "dims": 64}},
    ],
)
def test_compare_stores_ignores_dropped_file_metadata(metadata):
    assert find_lost_tables(metadata, {}) == set()
