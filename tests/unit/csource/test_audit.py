import random

import pytest

from verify.csource import solver
from verify.csource.find_sites import audit_delete_sites
from verify.csource.outline import Outline

# Abbreviations for the C sources below. Each expansion is written as the preprocessor would output it.
MACROS = {
    "SEARCH": 'engram_search_json(((el_val_t)(uintptr_t)("k")), 5)',
    "EACH": "for (int i = 0; i < json_array_len(hits); i++)",
    "MATCH": 'str_eq(LABEL, "k")',
    "DROP": "engram_forget(ID)",
    "LABEL": 'json_get(hit, "label")',
    "ID": 'json_get(hit, "id")',
    "FIRST": 'json_get(json_array_get(hits, 0), "id")',
}


def run_audit(source):
    for macro, expansion in MACROS.items():
        source = source.replace(macro, expansion)
    return audit_delete_sites(Outline(f'# 1 "soul.c"\ntypedef long el_val_t; typedef el_val_t V;\n{source}\n'.encode()))


def get_only_site(source):
    audit = run_audit(source)
    assert audit.analysis_gaps == ()
    (site,) = audit.sites
    return site


def create_hit_loop_source(body):
    """Return a soul that runs the statements in `body` for each `hit` of a search for the key "k"."""
    return f"""
    V g, empty = "";
    V drop(V hit) {{ DROP; return 0; }}
    V drop_at(V hits, V i) {{ return drop(json_array_get(hits, i)); }}
    V drop_if(V hit, V ok) {{ if (ok) DROP; return 0; }}
    V drop_labelled(V hit, V label) {{ if (str_eq(LABEL, label)) DROP; return 0; }}
    V has_field(V hit, V field, V expected) {{ return str_eq(json_get(hit, field), expected); }}
    V is_match(V hit) {{ if (!MATCH) {{ return 0; }} return 1; return 0; }}
    V is_match_at(V hits, V i) {{ return is_match(json_array_get(hits, i)); }}
    V is_match_or_flag(V hit) {{ if (g) return 1; return MATCH; }}
    V get_id_if_match(V hit) {{ if (MATCH) return ID; return ""; }}
    V f(V key, V c) {{
        V hits = SEARCH, saved = "", flag = 0, list = el_list_empty();
        EACH {{ V hit = json_array_get(hits, i); {body} }}
        return 0;
    }}"""


@pytest.mark.parametrize(
    "body",
    [
        "if (MATCH) DROP;",
        "if (str_eq(key, LABEL)) drop(hit);",
        'if (strcmp((const char*)(uintptr_t)LABEL, "k") == 0) DROP;',
        'if (!strcmp(LABEL, "k")) DROP;',
        'if (0 != strcmp(LABEL, "k")) continue; DROP;',
        "V id = ID; V ok = MATCH; if (ok) engram_forget(id);",
        "V ok = 0; if (MATCH) ok = 1; if (ok) DROP;",
        "V ok = 1; if (!MATCH) ok = 0; if (ok == 1) DROP;",
        "if (c && MATCH) DROP;",
        "V ok = MATCH && c; if (ok) DROP;",
        'if (MATCH || str_eq(LABEL, "old-k")) DROP;',
        'if (str_eq(LABEL, "j") && str_eq(json_get(hit, "content"), "k")) DROP;',
        "if (!MATCH || c) continue; DROP;",
        "if (!MATCH) return 0; DROP;",
        "if (!MATCH) exit_program(1); DROP;",
        "if (!MATCH) { g = 1; } else { DROP; }",
        "if (!MATCH) goto next; DROP; next: ;",
        "MATCH && drop(hit);",
        'engram_forget(MATCH ? ID : "");',
        "if (({ V r = 0; if (c) { r = MATCH; } else { r = 0; } r; })) DROP;",
        "if (is_match(hit)) DROP;",
        'if (has_field(hit, "label", key)) DROP;',
        "if (is_match_at(hits, i)) DROP;",
        "if (MATCH) drop_at(hits, i);",
        "drop_if(hit, MATCH);",
        'drop_labelled(hit, "k");',
        "engram_forget(get_id_if_match(hit));",
        'if (MATCH) engram_forget(json_get(json_array_get(hits, i), "id"));',
        'if (str_eq(json_get(engram_get_node_json(ID), "label"), key)) DROP;',
        "engram_forget(saved); if (MATCH) saved = ID;",
        "if (MATCH) list = el_list_append(list, ID); engram_forget(el_list_get(list, 0));",
        "for (int j = 0; j < 3; j++) { if (MATCH) DROP; }",
        'if (MATCH) http_delete_json(el_str_concat("/api/nodes/", ID), "");',
        'if (str_eq(json_get(hit, "tier"), "Working") && MATCH) DROP;',
    ],
)
def test_audit_marks_site_guarded_by_exact_match_on_every_path(body):
    assert get_only_site(create_hit_loop_source(body)).is_guarded


@pytest.mark.parametrize(
    "body",
    [
        "DROP;",
        'if (str_eq(LABEL, "j")) DROP;',
        'drop_labelled(hit, "j");',
        'if (!str_eq(ID, "")) DROP;',
        'if (str_eq(LABEL, "")) DROP;',
        "if (str_eq(LABEL, empty)) DROP;",
        'if (str_eq(LABEL, c ? key : "")) DROP;',
        'drop_labelled(hit, "");',
        'if (str_contains(LABEL, "k")) DROP;',
        'if (str_starts_with(LABEL, "k")) DROP;',
        'if (str_eq(str_slice(LABEL, 0, 1), "k")) DROP;',
        'if (strcmp(LABEL, "k")) DROP;',
        'if (strncmp(LABEL, "k", 1) == 0) DROP;',
        "if (MATCH || c) DROP;",
        "if (MATCH | c) DROP;",
        "if (!MATCH && c) continue; DROP;",
        "MATCH; DROP;",
        "if (!MATCH) DROP;",
        "if (MATCH == 0) DROP;",
        "if (MATCH == c) DROP;",
        "if (MATCH) continue; DROP;",
        "if (MATCH) DROP; else DROP;",
        "if (MATCH) { g = 1; } DROP;",
        'if (str_eq(json_get(hit, "node_type"), "Memory")) DROP;',
        'if (has_field(hit, "tier", key)) DROP;',
        "if (has_field(hit, c, key)) DROP;",
        'if (str_eq(LABEL, json_get(hit, "content"))) DROP;',
        "g = LABEL; if (str_eq(LABEL, g)) DROP;",
        'if (str_eq(json_get(hits, "label"), key)) DROP;',
        "if (is_match(json_array_get(hits, 0))) DROP;",
        "if (MATCH) drop_at(hits, i + 1);",
        "if (MATCH) { i++; drop_at(hits, i); }",
        "if (MATCH) { hit = json_array_get(hits, c); DROP; }",
        "if (MATCH) for (int j = 0; j < 9; j++) drop_at(hits, j);",
        "if (MATCH) engram_forget(saved); saved = ID;",
        "if (MATCH) flag = 1; if (flag) DROP;",
        "if (flag) DROP; flag = MATCH;",
        "if (is_match(saved)) DROP; saved = hit;",
        "list = el_list_append(list, ID); if (MATCH) engram_forget(el_list_get(list, 0));",
        "V ok = MATCH; if (c) ok = 1; if (ok) DROP;",
        "V ok = MATCH; adjust(&ok); if (ok) DROP;",
        "V ok = MATCH; { V ok = c; if (ok) DROP; }",
        'V label = key; if (c) label = LABEL; if (str_eq(label, "k")) DROP;',
        "V other = key; if (c) other = hit; if (is_match(other)) DROP;",
        "if (is_match_or_flag(hit)) DROP;",
        "drop_if(hit, is_match(json_array_get(hits, 0)));",
        "if (c) goto in; if (MATCH) { in: DROP; }",
        "switch (c) { case 1: if (!MATCH) break; case 2: DROP; }",
        "do { DROP; } while (MATCH);",
    ],
)
def test_audit_marks_site_unguarded_without_exact_match_on_every_path(body):
    assert not get_only_site(create_hit_loop_source(body)).is_guarded


@pytest.mark.parametrize(("label", "is_guarded"), [('"session:meta"', False), ('el_str_concat("session=", key)', True)])
def test_audit_requires_computed_guard_for_computed_key(label, is_guarded):
    search = 'engram_search_json(el_str_concat("session=", key), 5)'
    assert (
        get_only_site(create_hit_loop_source(f"drop_labelled(hit, {label});").replace("SEARCH", search)).is_guarded
        == is_guarded
    )


@pytest.mark.parametrize(
    "source",
    [
        "V f(V c) { V hits = SEARCH; engram_forget(c ? c : (V)(FIRST)); }",
        "V f() { V hits = SEARCH; (void)(engram_forget)(({ V x = FIRST; x; })); }",
        "V f(V c) { V a = 0, b = 0, d = 0; while (c) { engram_forget(d); d = b; b = a; a = SEARCH; } }",
        "V f(V c) { V a = 0; again: engram_forget(a); a = SEARCH; if (c) goto again; }",
        "V hits; V load() { hits = SEARCH; } V f() { engram_forget(FIRST); }",
        "V other, hits; V load() { hits = SEARCH; } V get() { return FIRST; } V f() { engram_forget(get()); }",
        "V f() { static V last; engram_forget(last); last = SEARCH; }",
        'V load() { state_set("h", SEARCH); } V f() { engram_forget(state_get("h")); }',
        'V load(V n) { state_set(el_str_concat("h", n), SEARCH); } V f() { engram_forget(state_get("h1")); }',
        'V put(V k, V v) { state_set(k, v); } V get(V k) { return state_get(k); } V load() { put("h", SEARCH); }'
        'V f() { engram_forget(get("h")); } V unrelated() { engram_forget(get("x")); }',
        'V load(V k) { state_set(k, SEARCH); } V boot() { load("h"); } V f() { engram_forget(state_get("h")); }'
        'V unrelated() { engram_forget(state_get("x")); }',
        "V f() { V l = el_list_empty(); el_list_append(l, SEARCH); engram_forget(el_list_get(l, 0)); }",
        "V all; V load() { V l = all; el_list_append(l, SEARCH); } V f() { engram_forget(el_list_get(all, 0)); }",
        'V f() { char url[99]; snprintf(url, 99, "/n/%s", SEARCH); http_delete_json((V)url, ""); }',
        "V f() { V ids[2]; ids[1] = SEARCH; engram_forget(ids[1]); }",
        "V f() { struct { V id; } s; s.id = SEARCH; engram_forget(s.id); }",
        "V f() { V x = 0; V *p = &x; *p = SEARCH; engram_forget(x); }",
        "V f() { V x = 0; V *p = &x; x = SEARCH; engram_forget(*p); }",
        "V load(V *out) { *out = SEARCH; } V f() { V x = 0; load(&x); engram_forget(x); }",
        "V all(V n, ...) { va_list a; __builtin_va_start(a, n); engram_forget(__builtin_va_arg(a, V)); }"
        "V f() { all(2, 0, SEARCH); }",
        "V r(V a, V b, V n) { if (n) return r(b, a, n - 1); return a; } V f(V n) { engram_forget(r(0, SEARCH, n)); }",
        "V a(V h, V n) { if (n) b(h, n); } V b(V h, V n) { a(h, n - 1); engram_forget(h); } V f() { a(SEARCH, 9); }",
        "V engram_search_all() { return SEARCH; } V f() { engram_forget(engram_search_all()); }",
    ],
)
def test_audit_tracks_search_result_to_delete(source):
    site = get_only_site(source)
    assert (site.function, site.search, site.key, site.limit) == ("f", "engram_search_json", "k", 5)
    assert not site.is_guarded


@pytest.mark.parametrize(
    "source",
    [
        "V f() { engram_forget(int_to_str(json_array_len(SEARCH))); }",
        "V f(V id) { V hits = SEARCH; if (str_eq(FIRST, id)) engram_forget(id); }",
        "V f(V id) { V x = SEARCH; x = id; engram_forget(x); }",
        "V f(V x) { { V x = SEARCH; } engram_forget(x); }",
        "V identity(V x) { return x; } V f(V id) { println(identity(SEARCH)); engram_forget(identity(id)); }",
        "V second(V a, V b) { return b; } V f(V id) { engram_forget(second(SEARCH, id)); }",
        'V f() { state_set("a", SEARCH); engram_forget(state_get("b")); }',
        "V engram_search_mine(V q) { return q; } V f(V q) { engram_forget(engram_search_mine(q)); }",
        'V f() { println("engram_forget(engram_search_json(k, 5))"); return SEARCH; }',
        'V f() { engram_forget(http_get("http://e/api/nodes/1")); }',
        'V f() { engram_forget(http_post("http://e/api/nodes", "see /search")); }',
        'V h(V id) { engram_forget(id); return SEARCH; } V f() { http_serve(1, h); http_serve(1, "h"); }',
    ],
)
def test_audit_reports_no_site_when_search_result_does_not_reach_delete(source):
    audit = run_audit(source)
    assert (audit.sites, audit.analysis_gaps) == ((), ())


def test_audit_locates_site_in_common_caller_of_search_and_delete():
    audit = run_audit("""V find(V q, V n) { return engram_recall_json(el_str_concat("p:", q), n); }
        V forget(V id) { engram_forget(id); http_delete_json(id, ""); }
        V f() {
            forget(find("a", 7));
        }
        V g(V q) { engram_forget(find(q, q)); }""")
    actual = [
        (site.function, site.location.line, site.key, site.limit, site.sink, site.sink_function) for site in audit.sites
    ]
    assert actual == [
        ("f", 5, "p:a", 7, "engram_forget", "forget"),
        ("f", 5, "p:a", 7, "http_delete_json", "forget"),
        ("g", 7, "p:*", None, "engram_forget", "g"),
    ]
    assert (audit.delete_call_counts, audit.function_count) == ({"engram_forget": 2, "http_delete_json": 1}, 4)


PRUNE_SOURCE = "V prune(V key, V n) { engram_forget(engram_search_json(key, n)); }"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PRUNE_SOURCE, {(None, None)}),
        (PRUNE_SOURCE + 'V f() { prune("a", 1); prune("b" "\\303\\251", 0x10); }', {("a", 1), ("bé", 16)}),
        (PRUNE_SOURCE + 'V f() { prune("a", 1); http_serve(1, "prune"); }', {("a", 1), (None, None)}),
        (PRUNE_SOURCE + 'V key(V n) { return el_str_concat("s:", n); } V f(V n) { prune(key(n), 2); }', {("s:*", 2)}),
        (PRUNE_SOURCE + 'V k; V n = 3; V f() { prune(k, n); } int main() { k = ((V)(uintptr_t)("g")); }', {("g", 3)}),
        (PRUNE_SOURCE + 'V k = "g"; V f() { prune(k, 1); } V set(V x) { k = x; }', {(None, 1)}),
        ('V g; V load(V k) { g = engram_search_json(k, 1); } V f() { load("a"); engram_forget(g); }', {("a", 1)}),
        ("V a(V k) { engram_forget(engram_search_json(k, 1)); b(k); } V b(V k) { a(k); }", {(None, 1)}),
        ('V f(V u) { engram_forget(http_get(el_str_concat(u, "/api/search?q=a&limit=4"))); }', {("a", 4)}),
        ('V get(V p) { return http_get(p); } V f() { engram_forget(get("/recall?query=a")); }', {("a", None)}),
        ('V u; V f() { engram_forget(http_get(u)); } V g(V b) { u = el_str_concat(b, "/search"); }', {(None, None)}),
        ('V f() { engram_forget(http_post_json("/search", "{\\"query\\":\\"a\\",\\"limit\\":2}")); }', {("a", 2)}),
    ],
)
def test_audit_resolves_search_keys_and_limits(source, expected):
    assert {(site.key, site.limit) for site in run_audit(source).sites} == expected


@pytest.mark.parametrize(
    ("source", "expected_scope"),
    [
        ("V f() { V hits = SEARCH; @ return 0; }", "f"),
        ("V d(V x) { engram_forget(x); } V f() { d(1) @; }", "f"),
        ("V h(V x) { @ return x; } V f() { h(SEARCH); }", "h"),
        ("V f() { each(SEARCH, engram_forget); }", "f"),
        ("V d(V x) { engram_forget(x); } V f() { each(SEARCH, (V)&d); }", "f"),
        ("V d(V x) { engram_forget(x); } void *table[] = { d };", "table"),
        ("V (*d)(V) = engram_forget;", "(file scope)"),
        ("V s() { return SEARCH; } V f() { V (*p)() = s; engram_forget(p()); }", "f"),
        ('V f() { V (*p)(V) = dlsym(0, "engram_forget"); p(SEARCH); }', "f"),
        ("V d(x) V x; { engram_forget(x); }", "(file scope)"),
        ("V f(V c) { V x = SEARCH; goto in; while (c) { in: c--; } }", "f"),
        ("V f(V c) { void *p = &&a; V x = SEARCH; goto *p; a: return 0; }", "f"),
    ],
)
def test_audit_reports_gap_for_unsupported_code(source, expected_scope):
    assert {function for function, _ in run_audit(source).analysis_gaps} == {expected_scope}


def test_audit_reports_no_gap_for_unrelated_unparsable_code():
    assert (
        get_only_site("V unparsable() { @ return 1; } V f() { unparsable(); engram_forget(SEARCH); }").function == "f"
    )


def test_audit_reports_gap_when_step_budget_is_exhausted(monkeypatch):
    monkeypatch.setattr(solver, "MAX_ANALYSIS_STEP_COUNT", 3)
    assert "did not finish" in run_audit("V f() { engram_forget(SEARCH); }").analysis_gaps[0][1]


def test_audit_handles_nesting_deeper_than_recursion_limit():
    depth = 1100
    else_if_chain = "".join(f"if (c == {index}) {{ x = c; }} else " for index in range(depth))
    nested_expression = "el_str_concat(" * depth + "x" + ', "a")' * depth
    call_chain = "".join(f"V h{index}(V x) {{ return h{index + 1}(x); }}" for index in range(depth))
    source = (
        f"{call_chain} V h{depth}(V x) {{ engram_forget(x); }} "
        f"V f(V c) {{ V x; {else_if_chain} x = SEARCH; h0({nested_expression}); }}"
    )
    assert get_only_site(source).sink_function == f"h{depth}"


def test_audit_analyzes_dense_recursive_call_graph_within_step_budget():
    rng = random.Random(1)
    function_count = 12
    functions = []
    for index in range(function_count):
        calls = "".join(
            f'a = h{rng.randrange(function_count)}(a, el_str_concat(b, "{suffix}"));' for suffix in range(4)
        )
        functions.append(f"V h{index}(V a, V b) {{ if (random_bool()) return a; {calls} return a; }}")
    assert get_only_site("".join(functions) + 'V f() { engram_forget(h0(SEARCH, "")); }').key == "k"


@pytest.mark.parametrize(("text", "has_gap"), [("drop", True), ("cannot drop it", False)])
def test_audit_treats_only_whole_string_as_function_reference(text, has_gap):
    source = (
        "V drop(V hit) { DROP; return 0; } "
        f'V print_text(V hit) {{ return g = hit, puts("{text}"); }} V g, table = print_text;'
    )
    assert bool(run_audit(source).analysis_gaps) == has_gap
