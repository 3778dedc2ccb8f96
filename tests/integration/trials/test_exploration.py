"""Exploration of real souls whose defects no scenario covers."""

import pytest

from support.exploration import OTHER_CONTRACT_LINES, TOKEN, get_replay_scenario, replace_routes, run_exploration
from support.soul_repo import CONTRACT_PATH, SOUL_PATH, get_deciding_findings, get_finding_codes
from verify.report.formats import render_report

EXAMPLE_ROUTES = {
    *(f"GET /{path}" for path in ("health", "api/safety-contact", "api/self", "api/neuron/recall", "api/history")),
    *(f"GET /api/{path}/{{}}" for path in ("neuron/memory", "records", "sessions")),
    *(f"POST /api/neuron/memory{path}" for path in ("", "/update", "/delete", "/forget")),
    "POST /api/sessions",
    "PUT /api/records/{}",
    "DELETE /api/sessions/{}",
}
SESSION_ROUTES = ("POST /api/sessions", "DELETE /api/sessions/{}")
MEMORY_ROUTES = ("POST /api/neuron/memory",)
# Fragments of the example's source.
LABEL_GUARD = (
    'if (str_eq(json_get(hit, EL_STR("label")), key)) {\n      mem_forget(json_get(hit, EL_STR("id")));\n      deleted'
)
TAGS_LOOKUP = 'json_get(body, EL_STR("tags"))'
EMPTY_VALUE_CHECK = ' || str_eq(value, EL_STR(""))'
STORE_RECORD = "  return saved_reply(mem_store(value,"
# The runtime saves under its own lock, to a file in /tmp. Only the soul's lock guards the copy that is then renamed.
SAVE_BY_COPY = """#include <stdio.h>
extern el_val_t snapshot_path;
static int save_by_copy(el_val_t copy_path) {
  el_val_t temporary_path = el_str_concat(EL_STR("/tmp/"), uuid_v4());
  FILE *copy = engram_save(temporary_path) ? fopen(EL_CSTR(copy_path), "w") : 0;
  return copy && fputs(EL_CSTR(fs_read(temporary_path)), copy) >= 0
      && !fclose(copy) && !rename(EL_CSTR(copy_path), EL_CSTR(snapshot_path));
}"""


def restrict_exploration(repo, *routes):
    """Skip every route except `routes`, which makes a test faster."""
    skipped = sorted(route.replace("{}", "*") for route in EXAMPLE_ROUTES.difference(routes))
    repo.append_text(CONTRACT_PATH, f"[explore]\nskip = {skipped}")


def get_successful_routes(result):
    return {route.route for route in result.routes if route.succeeded}


def count_replay_steps(finding):
    return get_replay_scenario(finding).count("[[scenario.step]]")


def test_exploration_reaches_every_route_and_delete_site_of_the_example(repo):
    repo.append_text(
        CONTRACT_PATH, '[[boot.profile]]\nname = "remote"\nenv = { ENGRAM_URL = "{engram}" }\n[services.engram]'
    )
    result = run_exploration(repo, strict=True)
    assert (result.verdict, result.findings) == ("pass", [])
    assert get_successful_routes(result) == EXAMPLE_ROUTES
    assert [site.exercised for site in result.sites] == [True, True]
    assert {(call.builtin, call.exercised) for call in result.calls} == {
        (builtin, True) for builtin in ("engram_forget", "engram_prune_telemetry", "http_delete_json")
    }


def test_exploration_omits_skipped_route_and_reports_its_site_as_hazard(repo):
    unguarded = LABEL_GUARD.replace('str_eq(json_get(hit, EL_STR("label")), key)', "1")
    repo.replace_text(SOUL_PATH, LABEL_GUARD, unguarded)
    repo.append_text(
        CONTRACT_PATH, '[explore]\nskip = ["DELETE /api/sessions/*", "GET /api/*", "POST /*"]\nrequests = 5'
    )
    result = run_exploration(repo)
    assert result.verdict == "pass"
    assert ("audit.unexercised", ("session_delete",)) in {
        (finding.code, finding.functions) for finding in result.findings
    }
    limits = [line for line in result.scope if line.startswith("Not explored")]
    assert any("the budget" in line and "PUT /api/records/{}" in line for line in limits)
    assert any("skips" in line for line in limits)


@pytest.mark.parametrize(
    ("routes", "edits", "expected_code", "expected_step_count"),
    [
        pytest.param(
            ("PUT /api/records/{}",),
            {
                EMPTY_VALUE_CHECK: "",
                STORE_RECORD: f'if (!str_len(value)) return error_reply(400, EL_STR("no"));{STORE_RECORD}',
            },
            "forget.unexpected",
            2,
            id="validates-after-deleting",
        ),
        pytest.param(
            MEMORY_ROUTES, {TAGS_LOOKUP: f"str_slice({TAGS_LOOKUP}, 0, 64)"}, "store.text_lost", 1, id="truncates-tags"
        ),
        pytest.param(
            SESSION_ROUTES,
            {LABEL_GUARD: LABEL_GUARD.replace("str_eq(", "str_starts_with(")},
            "forget.unexpected",
            2,
            id="deletes-by-prefix",
        ),
        pytest.param(
            MEMORY_ROUTES,
            {'mem_store(content, EL_STR("M': 'mem_store(str_slice(content, 0, 8191), EL_STR("M'},
            "store.text_lost",
            1,
            id="truncates-content",
        ),
    ],
)
def test_shrinking_gives_minimal_replay_that_blocks_default_check_until_fixed(
    repo, routes, edits, expected_code, expected_step_count
):
    restrict_exploration(repo, *routes)
    healthy_source = (repo.root / SOUL_PATH).read_text()
    for original, replacement in edits.items():
        repo.replace_text(SOUL_PATH, original, replacement)
    (finding,) = get_deciding_findings(run_exploration(repo))
    assert (finding.code, count_replay_steps(finding)) == (expected_code, expected_step_count)
    assert routes[-1] in finding.message
    repo.append_text(CONTRACT_PATH, get_replay_scenario(finding))
    assert expected_code in get_finding_codes(repo.run_gate())
    (repo.root / SOUL_PATH).write_text(healthy_source)
    assert repo.run_gate().verdict == "pass"


def test_exploration_detects_write_lost_during_concurrent_save(repo):
    """The faulty soul has no lock around a save, and no save at shutdown that would restore the write."""
    restrict_exploration(repo, *MEMORY_ROUTES)
    repo.replace_text(SOUL_PATH, '  on_terminate(EL_STR("soul_shutdown"));\n', "")
    repo.replace_text(
        SOUL_PATH, "engram_save(snapshot_path))", "save_by_copy(el_str_concat(snapshot_path, uuid_v4())))"
    )
    repo.add_declarations(SAVE_BY_COPY)
    assert run_exploration(repo).verdict == "pass"
    repo.replace_text(SOUL_PATH, "  critical_enter();\n  el_val_t reply", "  el_val_t reply")
    repo.replace_text(SOUL_PATH, "  critical_leave();\n  return reply", "  return reply")
    (finding,) = get_deciding_findings(run_exploration(repo))
    assert finding.code == "store.write_lost"
    assert "meanwhile" in get_replay_scenario(finding)
    repo.append_text(CONTRACT_PATH, get_replay_scenario(finding))
    assert get_finding_codes(repo.run_gate()) == {"store.write_lost"}


def test_exploration_discovers_segment_routes_that_require_a_token(repo):
    result = run_exploration(replace_routes(repo, "other_routes.c", 0, OTHER_CONTRACT_LINES))
    assert result.verdict == "pass"
    assert get_successful_routes(result) >= {
        "GET /v2/find",
        "POST /v2/chat",
        "POST /v2/threads",
        "POST /v2/threads/{}/posts",
        "DELETE /v2/threads/{}",
        "POST /v2/rpc (action = drop)",
        "POST /v2/rpc (action = rewrite)",
    }
    assert any("booted again: POST /v2/quit" in line for line in result.scope)


def test_exploration_finds_each_defect_and_omits_token_from_replays(repo):
    result = run_exploration(replace_routes(repo, "other_routes.c", "ALL", OTHER_CONTRACT_LINES))
    findings = get_deciding_findings(result)
    codes_and_routes = {
        (finding.code, route)
        for finding in findings
        for route in ("chat", "find", "threads/{}", "rpc")
        if f"/v2/{route}" in finding.message
    }
    assert codes_and_routes >= {
        ("store.text_lost", "chat"),
        ("forget.unexpected", "chat"),
        ("forget.unexpected", "find"),
        ("forget.unexpected", "threads/{}"),
        ("forget.unexpected", "rpc"),
        ("store.edge_lost", "rpc"),
    }
    assert TOKEN not in render_report(result, "json")
    assert all(0 < count_replay_steps(finding) <= 5 for finding in findings)


@pytest.mark.parametrize(("fault", "expected_codes"), [(0, set()), (1, {"forget.unexpected"})])
def test_exploration_discovers_routes_matched_in_plain_c(repo, fault, expected_codes):
    result = run_exploration(replace_routes(repo, "plain_routes.c", fault))
    assert get_finding_codes(result) == expected_codes
    assert get_successful_routes(result) == {"GET /health", "POST /jots", "POST /jots/{}/shred"}
