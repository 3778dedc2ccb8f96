import json
import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verify.base.errors import InputError
from verify.runtime.nodes import get_creation_time
from verify.store.compare import compare_stores
from verify.store.snapshot import Edge, Store, StoreParseError, parse_json, parse_store, read_snapshot

fast_settings = settings(derandomize=True, max_examples=60, deadline=None, database=None)
KEYS = st.sampled_from(["id", "content", "nodes", "edges", "from", "to", "created_at", "x"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
NODES = st.lists(
    st.fixed_dictionaries({"id": st.sampled_from("abcde"), "content": st.text(min_size=1), "junk": VALUES}),
    min_size=1,
    max_size=5,
)
NODE_A = {"id": "a", "content": "One."}
NODE_B = {"id": "b", "content": "Two."}


def parse_document(document):
    return parse_store(json.dumps(document).encode())


def find_losses(before, after, volatile=()):
    return [(change.kind, change.node["id"], change.detail) for change in compare_stores(before, after, volatile)]


@fast_settings
@given(VALUES.map(lambda value: json.dumps(value).encode()) | st.binary(max_size=30))
def test_parse_store_rejects_input_or_returns_store_equal_to_itself(data):
    with suppress(StoreParseError):
        assert find_losses(parse_store(data), parse_store(data)) == []


EDGE_CASE_VALUES = st.recursive(
    st.sampled_from(
        [None, True, False, 0, 1, 7, -3, 0.5, 1e308, 10**400, math.nan, 1.7e12, "", "a", "b", "[1]", "0.5"]
    ),
    lambda inner: st.lists(inner, max_size=9) | st.dictionaries(KEYS | st.sampled_from("ab"), inner, max_size=3),
    max_leaves=10,
)
FIELDS = st.dictionaries(
    st.sampled_from(["salience", "emb", "tags", "created_at", "layer_id", "edges", "deleted", "x"]),
    EDGE_CASE_VALUES,
    max_size=3,
)
STORES = st.builds(lambda a, b, tables: tables | {"nodes": [NODE_A | a, NODE_B | b]}, FIELDS, FIELDS, FIELDS)


@fast_settings
@given(STORES, STORES, st.booleans())
def test_compare_stores_handles_arbitrary_stores(before, after, exact):
    with suppress(StoreParseError):
        assert all(
            change.fields or change.kind != "changed"
            for change in compare_stores(parse_document(before), parse_document(after), exact=exact)
        )
        assert compare_stores(parse_document(before), parse_document(before), exact=exact) == []


@fast_settings
@given(st.data())
def test_parse_store_rejects_whatever_parse_json_rejects(data):
    intact_json = (
        b'{"v":nan, "nodes":[{"id":"a","content":"]\\"\n","x":[[[1]],{}]} , {"id":"b","content":""}],"t":{"k":[]}}'
    )
    offset = data.draw(st.integers(0, len(intact_json)))
    damaged = (
        intact_json[:offset]
        + data.draw(st.sampled_from([b"", b",", b"]", b"}", b'"', b":", b"x"]))
        + intact_json[offset + 1 :]
    )
    try:
        parse_json(damaged)
    except StoreParseError:
        with pytest.raises(StoreParseError):
            parse_store(damaged)
    assert [node["content"] for node in parse_store(intact_json).nodes] == [']"\n', ""]


@fast_settings
@given(NODES, st.data())
def test_parse_store_rejects_truncation_at_any_offset(nodes, data):
    intact_json = json.dumps({"nodes": nodes}).encode()
    with pytest.raises(StoreParseError):
        parse_store(intact_json[: data.draw(st.integers(0, len(intact_json) - 1))])


@fast_settings
@given(NODES, NODES, st.randoms(use_true_random=False))
def test_compare_stores_ignores_order_and_additions(nodes, added, random):
    after = random.sample(nodes + added, len(nodes + added))
    assert find_losses(parse_document({"nodes": nodes}), parse_document({"nodes": after})) == []


@fast_settings
@given(NODES, st.data())
def test_compare_stores_reports_any_missing_content(nodes, data):
    lost_node = data.draw(st.sampled_from(nodes))
    others = [node for node in nodes if (node["id"], node["content"]) != (lost_node["id"], lost_node["content"])]
    for after in (others, [*others, lost_node | {"content": lost_node["content"] + "!"}]):
        assert {
            loss[1] for loss in find_losses(parse_document({"nodes": nodes}), parse_document({"nodes": after}))
        } == {lost_node["id"]}


@pytest.mark.parametrize(
    "document",
    [
        {"nodes": [NODE_A, NODE_B], "edges": [{"from_id": "a", "to_id": "b"}]},
        {"version": 2, "memories": [NODE_A, NODE_B], "links": [{"parent": "a", "child": "b"}], "layers": [{"id": 1}]},
        {"graph": {"nodes": [NODE_A, NODE_B], "edges": [["a", "b"]]}},
        {"nodes": {"a": {"content": "One."}, "b": {"content": "Two."}}, "edges": [{"src": "a", "dst": "b"}]},
    ],
)
def test_parse_store_finds_nodes_and_edges_under_any_keys(document):
    store = parse_document(document)
    assert (store.nodes, store.edges) == ([NODE_A, NODE_B], [Edge("a", "b", {})])


def test_parse_store_accepts_nonstandard_json_of_c_runtimes():
    (node,) = parse_store(b'\xef\xbb\xbf{"nodes":[{"id":7,"content":"nan \xff\n","a":-nan,"b":inf,"c":1e+06}]}').nodes
    assert (node["id"], node["content"], node["c"]) == ("7", "nan \udcff\n", 1e6)


@pytest.mark.parametrize(
    ("before_json", "after_json", "is_kept"),
    [
        ("0.5", "0.75", True),
        ("nan", "null", True),
        ('"[1, 2]"', "[1, 2]", True),
        ('"\\ud83c"', '"\udced\udca0\udcbc"', True),
        ('["a"]', '["b", "a"]', True),
        ("0.5", "null", False),
        ('"\udcff"', '"\ufffd"', False),
        ('["a", "b"]', '["a"]', False),
        ("[0.1, 0.2]", "[]", False),
        ('{"k": "v"}', "{}", False),
    ],
)
def test_compare_stores_classifies_changes_of_encoding(before_json, after_json, is_kept):
    before, after = (
        parse_store(f'[{{"id":"a","f":{text}}}]'.encode(errors="surrogateescape")) for text in (before_json, after_json)
    )
    expected = [] if is_kept else [("changed", "f")]
    assert [
        (change.kind, field.name) for change in compare_stores(before, after) for field in change.fields
    ] == expected
    assert find_losses(before, after, ["f"]) == []


def test_compare_stores_reports_edge_only_if_both_endpoints_remain():
    before = Store([NODE_A, NODE_B], [Edge("a", "b", {"relation": "holds"})])
    assert find_losses(before, Store([NODE_A, NODE_B])) == [("edge", "a", "edge to b: lost")]
    assert (
        find_losses(before, Store([NODE_A, NODE_B], [Edge("a", "b", {"relation": "x"})]))[0][2]
        == "edge to b: relation changed"
    )
    assert find_losses(before, Store([NODE_A])) == [("deleted", "b", "")]


@pytest.mark.parametrize("timestamp", [1700000000, 1.7e12, "1700000000000000", 17 * 10**17, "2023-11-14T22:13:20Z"])
def test_get_creation_time_parses_any_unit(timestamp):
    assert get_creation_time({"created_at": timestamp}) == 1700000000


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b'{"nodes":[', "cut short"),
        ("{}".encode("utf-16"), "UTF-16"),
        (b"[" * 9999 + b"]" * 9999, "nested"),
    ],
    ids=["empty", "cut", "utf-16", "nested"],
)
def test_read_snapshot_names_file_and_cause_of_invalid_input(tmp_path, data, cause):
    (tmp_path / "mine.json").write_bytes(data)
    with pytest.raises(InputError, match=rf"mine\.json.*{cause}"):
        read_snapshot(tmp_path / "mine.json")


def test_read_snapshot_rejects_oversized_file_before_reading(tmp_path):
    with (tmp_path / "huge.json").open("wb") as sparse:
        sparse.truncate((512 << 20) + 1)
    with pytest.raises(InputError, match="at most 512 MiB"):
        read_snapshot(tmp_path / "huge.json")
