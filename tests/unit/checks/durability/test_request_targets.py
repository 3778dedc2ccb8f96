"""The nodes and edges that an explored request may remove because it names them."""

import pytest

from support.history_builder import PASS_OUTCOME, HistoryBuilder, compute_outcome, do_nothing, make_block_outcome
from verify.contract.model import Step

UNEXPECTED_DELETION = make_block_outcome("forget.unexpected")
EDGE_LOST = make_block_outcome("store.edge_lost")


def make_explored_step(request, *names, **fields):
    return Step(request, explore=True, names=names, **fields)


def create_sessions():
    builder = HistoryBuilder("explored").start_boot()
    for name in ("alpha", "alpha2"):
        builder.send_request(
            make_explored_step("POST /sessions", name),
            lambda builder, name=name: builder.create_node(f"s-{name}"),
            body={"id": f"id-{name}"},
        )
    return builder


def check_after_restart(builder):
    return compute_outcome(builder.save_store().restart().stop_boot())


@pytest.mark.parametrize(
    ("name", "deleted_id", "expected"),
    [
        ("alpha", "s-alpha", PASS_OUTCOME),
        ("id-alpha", "s-alpha", PASS_OUTCOME),
        ("note-3", "note-3", PASS_OUTCOME),
        ("alpha", "s-alpha2", UNEXPECTED_DELETION),
        ("note-", "note-3", UNEXPECTED_DELETION),
        ("", "note-3", UNEXPECTED_DELETION),
        ("", "s-alpha", UNEXPECTED_DELETION),
    ],
)
def test_request_targets_match_only_whole_names(name, deleted_id, expected):
    step = make_explored_step("DELETE /sessions/x", name)
    builder = create_sessions().send_request(step, lambda builder: builder.forget_node(deleted_id))
    assert check_after_restart(builder) == expected


@pytest.mark.parametrize(("status", "expected"), [(200, PASS_OUTCOME), (400, UNEXPECTED_DELETION)])
def test_request_targets_exclude_refused_request(status, expected):
    step = make_explored_step("PUT /sessions/x", "alpha")
    builder = create_sessions().send_request(step, lambda builder: builder.forget_node("s-alpha"), status=status)
    assert check_after_restart(builder) == expected


@pytest.mark.parametrize(("names", "expected"), [(["one"], PASS_OUTCOME), (["one", "two"], UNEXPECTED_DELETION)])
def test_request_targets_include_only_node_of_put_route(names, expected):
    builder = HistoryBuilder("explored").start_boot()
    for name in names:
        step = make_explored_step("PUT /records", name)
        builder.send_request(step, lambda builder, name=name: builder.create_node(f"r-{name}"))
    step = make_explored_step("PUT /records", "new")
    builder.send_request(step, lambda builder: builder.forget_node("r-one").create_node("r-new"))
    assert check_after_restart(builder) == expected


def test_request_targets_exclude_id_in_read_request():
    step = make_explored_step("GET /notes/note-3")
    builder = create_sessions().send_request(step, lambda builder: builder.forget_node("note-3"))
    assert check_after_restart(builder) == UNEXPECTED_DELETION


@pytest.mark.parametrize(
    ("route", "expected"), [("DELETE /notes", PASS_OUTCOME), ("POST /notes/update", UNEXPECTED_DELETION)]
)
def test_request_targets_allow_deferred_deletion_only_after_removal_request(route, expected):
    builder = create_sessions().send_request(make_explored_step(route, "note-3")).forget_node("note-3")
    assert check_after_restart(builder) == expected


@pytest.mark.parametrize(("deleted_id", "expected"), [("s-alpha", PASS_OUTCOME), ("s-again", UNEXPECTED_DELETION)])
def test_request_targets_exclude_node_recreated_after_removal_request(deleted_id, expected):
    builder = create_sessions().send_request(make_explored_step("DELETE /sessions/alpha", "alpha"))
    step = make_explored_step("POST /sessions", "alpha")
    builder.send_request(step, lambda builder: builder.create_node("s-again"), body={"id": "id-again"})
    builder.save_store().advance_clock(60).forget_node(deleted_id).save_store().stop_boot()
    assert compute_outcome(builder) == expected


@pytest.mark.parametrize(
    ("names", "action", "expected"),
    [
        (("note-1", "note-2"), do_nothing, PASS_OUTCOME),
        (("note-1",), do_nothing, PASS_OUTCOME),
        (("note-1",), lambda builder: builder.update_node("note-1", content="New."), EDGE_LOST),
        (("note-1", "note-3"), do_nothing, EDGE_LOST),
    ],
)
def test_request_targets_allow_edge_removal_by_unlink_but_not_by_update(names, action, expected):
    step = make_explored_step("POST /x", *names)
    builder = create_sessions().send_request(step, lambda builder: action(builder).set_table("edges", []))
    assert check_after_restart(builder) == expected


@pytest.mark.parametrize(
    ("edges", "expected"),
    [([{"from_id": "replacement", "to_id": "note-2", "relation": "about"}], PASS_OUTCOME), ([], EDGE_LOST)],
)
def test_request_targets_require_edges_on_replacement_node(edges, expected):
    def replace_node(builder):
        builder.forget_node("note-1").create_node("replacement", content="New.").set_table("edges", edges)

    step = make_explored_step("POST /notes/update", "note-1", stores=("New.",))
    assert check_after_restart(create_sessions().send_request(step, replace_node)) == expected
