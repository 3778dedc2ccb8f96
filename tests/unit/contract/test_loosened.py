from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.paths import REPOSITORY_ROOT
from verify.contract.load import parse_contract
from verify.contract.loosened.contract_diff import find_contract_loosenings
from verify.contract.loosened.keys import find_other_changes
from verify.contract.loosened.rules import find_rule_loosenings
from verify.contract.model import ForgetRule

EXAMPLE_CONTRACT = (REPOSITORY_ROOT / "examples/soul/soul-contract.toml").read_text()
BASE = (
    EXAMPLE_CONTRACT.replace("[soul]\n", '[soul]\nregenerate = "elc soul.el"\n')
    + '\n[[accept]]\ncode = "audit.unguarded"\nfunction = "f"\nreason = "known"\nexpires = 2030-01-01\n'
)
LAST_LINE = "expires = 2030-01-01\n"


def get_section(start, end):
    return BASE[BASE.index(start) : BASE.index(end)]


def find_edit_loosenings(old, new):
    """Return the loosenings that result from replacing the first `old` in BASE with `new`."""
    assert old in BASE
    before = parse_contract(BASE.encode(), Path("c.toml"))
    after = parse_contract(BASE.replace(old, new, 1).encode(), Path("c.toml"))
    return list(find_contract_loosenings(before, after))


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        (LAST_LINE, LAST_LINE + '[[forget]]\nlabel = "x*"\nmax = 3', 'forget rule added: label = "x*", max = 3'),
        ("keep = 10", "keep = 9", 'widened: label = "session-start", keep = 9 (was label = "session-start", keep = 10'),
        ("keep = 10", "max = 1", "forget rule widened"),
        ('label = "session-start"', 'label = "session-*"', 'widened: label = "session-*"'),
        ('older_than = "48h"', 'older_than = "47h"', "forget rule widened"),
        ("max = 79", "max = 80", "step 1 (PUT /api/records/odometer): forget rule widened"),
        ('keeps = ["{original}"]', 'keeps = ["{original}"]\nforget = [{ids = ["a"]}]', "forget rule added"),
        (
            LAST_LINE,
            LAST_LINE + '[[scenario]]\nname = "n"\nstep = [{request = "GET /", forget = [{ids = ["a"]}]}]',
            "rule added",
        ),
        ('[[route]]\nrequest = "GET /api/neuron/recall?query=honesty"', "", "route removed: GET /api/neuron/recall"),
        ('"name", "contact_method"', '"name"', "no longer needs the field contact_method"),
        ('status = "alive"', 'status = "dead"', "no longer needs the same value of status"),
        ("more = false", "more = 0", "no longer needs the same value of more"),
        ('query=honesty"', 'query=honesty"\nstatus = 404', "status unstated became 404"),
        ('query=honesty"', 'query=honesty"\nneeds_snapshot = true', "only on the snapshot"),
        ('contains = "blue flowerpot"', 'contains = "blue"', "no longer needs text 1 of `contains`"),
        ('excludes = "choir rehearses"', 'excludes = "choir rehearses on"', "may now contain"),
        ("differs = true", "", "differ"),
        ("refused = true", "", "no longer needs to be refused"),
        ("restart = true", "", "no longer restarts"),
        ("repeat = 80", "repeat = 8", "repeat lowered from 80 to 8"),
        ('keeps = ["{self}"]', "", "no longer keeps {self}"),
        ('[[scenario.step]]\nrequest = "GET /api/sessions/{garden}"\nstatus = 404', "", "step removed"),
        (get_section('[[scenario]]\nname = "deleting', "[[accept]]"), "", "scenario removed"),
        (get_section("[[boot.profile]]", "[services.embedder]"), "", "profile removed"),
        (', ENGRAM_URL = "{engram}"', "", "profile 'with-services' changed: ENGRAM_URL"),
        ("[boot.env]", '[boot.env]\nNO_PRUNE = "secret"', "starts differently: NO_PRUNE"),
        (LAST_LINE, "expires = 2030-01-02\n", "accepted finding extended"),
        ('function = "f"', "", "finding accepted: audit.unguarded in every function"),
        (', "http_delete_json"', "", "builtins no longer required: http_delete_json"),
        ("[store]", '[store]\nvolatile = ["tags"]', "fields now volatile: tags"),
        ("[services.embedder]", '[services]\noffline = ["localhost:1"]\n[services.embedder]', "offline: 127.0.0.1:1"),
        ('snapshot = "snapshot.json"', "", "store.snapshot dropped"),
        ('regenerate = "elc soul.el"', "", "soul.regenerate dropped"),
        ("[boot]", '[boot]\nwindow = "1m"', "boot.window shortened from 10 min to 60 s"),
        (LAST_LINE, LAST_LINE + '[[forget]]\nrequest = "POST /clear"', 'forget rule added: request = "POST /clear"'),
        (
            LAST_LINE,
            LAST_LINE + '[[forget]]\nrequest = "POST /x"\nlabel = "session-start"\nkeep = 10',
            "forget rule added",
        ),
        ("[boot]", '[boot]\nmay_change = ["*"]', "fixture files that may now change: *"),
        ("repeat = 80", 'repeat = 80\nmay_change = ["*"]', "may now change *"),
        ("[boot]", '[boot]\ntick = "5s"', "boot.tick raised to 5 s"),
    ],
    ids=lambda text: text[:24],
)
def test_find_contract_loosenings_lists_each_loosening_once(old, new, expected_message):
    (loosening,) = find_edit_loosenings(old, new)
    assert expected_message in loosening


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("keep = 10", "keep = 11"),
        ("keep = 10", "keep = 10\nmax = 5"),
        ("keep = 10", 'keep = 10\nnode_type = "Event"'),
        ('[[forget]]\nlabel = "session-start"\nkeep = 10', ""),
        ('[[forget]]\nlabel = "soul:boot_count"\nmax = 1', ""),
        (LAST_LINE, LAST_LINE + '[[forget]]\nlabel = "session-start"\nmax = 3'),
        (LAST_LINE, LAST_LINE + '[[forget]]\nlabel = "*"\nmax = 0'),
        (LAST_LINE, LAST_LINE + '[[route]]\nrequest = "GET /new"'),
        (LAST_LINE, "expires = 2029-01-01\n"),
        ('"48h"', '"2d"'),
        ('"snapshot.json"', "'./snapshot.json'  # the same"),
        ('"GET /health"', '"GET  /health"\nstatus = 200'),
        ('contains = "blue flowerpot"', 'contains = ["the blue flowerpot", "key"]'),
        ('fields = ["nodes.0.id"]\nequals = { more = false }', 'equals = { "nodes.0.id" = "a", more = false }'),
        ('name = "with-services"', 'name = "renamed"'),
        ("deleting a session leaves the others", "renamed"),
        ("[[scenario.step]]\nrestart", '[[scenario.step]]\nrequest = "GET /health"\n[[scenario.step]]\nrestart'),
        ("[boot]", '[boot]\nwindow = "1h"'),
    ],
    ids=lambda text: text[:24],
)
def test_find_contract_loosenings_ignores_stricter_and_equivalent_edits(old, new):
    assert find_edit_loosenings(old, new) == []


def test_find_contract_loosenings_redacts_possible_secrets():
    def create_contract(secret):
        text = f"""
            runtime = {{ path = "r", version = "1" }}
            soul = {{ regenerate = "make KEY={secret}" }}
            forget = [{{ request = "POST /clear?key={secret}" }}]
            services = {{ stub = [{{ port = 1, body = "{secret}", request = "GET /?k={secret}" }}] }}
            scenario = [{{ name = "s", step = [{{ request = "GET /?k={secret}", forget = [{{ ids = ["a"] }}] }}] }}]
            [boot]
            ready = "/health?key={secret}"
            env = {{ KEY = "{secret}" }}
            profile = [{{ name = "p", env = {{ KEY = "{secret}" }} }}]
            [[route]]
            request = "GET /a?key={secret}"
            [[route]]
            request = "POST /b?key=hunter"
            json = "{secret}"
            headers = {{ Authorization = "{secret}" }}
            equals = {{ token = "{secret}" }}
            contains = "{secret}"
            excludes = "{secret}"
        """
        return parse_contract(text.encode(), Path("c.toml"))

    loosenings = list(find_contract_loosenings(create_contract("hunter1"), create_contract("hunter2")))
    assert len(loosenings) == 10
    assert "hunter" not in str(loosenings)


def test_find_other_changes_lists_changed_unhandled_key():
    table = msgspec.defstruct("Table", ["known", "new"])
    assert list(find_other_changes(table(1, table(1, 1)), table(2, table(1, 2)), ["known"])) == ["new.new changed"]


def test_find_rule_loosenings_compares_request_rules_only_where_they_overlap():
    wide_rule = ForgetRule(request="POST /a*", max=9)
    strict_rule = ForgetRule(request="POST /ab", max=1)
    unrelated_rule = ForgetRule(request="POST /c", max=1)
    assert list(find_rule_loosenings([wide_rule, unrelated_rule], [wide_rule])) == []
    assert list(find_rule_loosenings([wide_rule], [])) == []
    assert len(list(find_rule_loosenings([wide_rule, strict_rule], [wide_rule]))) == 1


def test_find_rule_loosenings_lists_removal_of_stricter_overlapping_rule():
    wide_rule = ForgetRule("a*", max=100)
    strict_rule = ForgetRule("ab", keep=10)
    (loosening,) = find_rule_loosenings([wide_rule, strict_rule], [wide_rule])
    assert "removed" in loosening
    assert list(find_rule_loosenings([strict_rule], [], fallback=[wide_rule])) == [loosening]


def test_find_rule_loosenings_sums_max_of_split_rule():
    original_rules = [ForgetRule("a*", max=4)]
    assert list(find_rule_loosenings(original_rules, [ForgetRule("ab", max=4), ForgetRule("ac", max=4)]))
    assert not list(find_rule_loosenings(original_rules, [ForgetRule("ab", max=2), ForgetRule("ac", max=2)]))


RULE_LISTS = st.lists(
    st.builds(ForgetRule, label=st.sampled_from(["a", "ab", "b", "a*", "*b", "a?", "*"]), max=st.integers(0, 3)),
    max_size=3,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(RULE_LISTS, RULE_LISTS, st.lists(st.sampled_from(["a", "ab", "b", "ac"]), min_size=1, max_size=4))
def test_find_rule_loosenings_lists_every_newly_allowed_deletion(before, after, deleted_labels):
    def is_deletion_allowed(rules):
        unmatched_labels = set(deleted_labels)
        for rule in rules:
            matched_labels = [label for label in deleted_labels if rule.is_match("", label, None)]
            if len(matched_labels) > rule.max:
                return False
            unmatched_labels -= set(matched_labels)
        return not unmatched_labels

    assert list(find_rule_loosenings(before, before)) == []
    loosenings = list(find_rule_loosenings(before, after))
    if is_deletion_allowed(after) and not is_deletion_allowed(before):
        assert loosenings
