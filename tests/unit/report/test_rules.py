"""The description and the help of each SARIF rule."""

import json

from support.release_builder import make_gate_result
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.result import Finding
from verify.report.formats import render_report
from verify.report.rules import load_rule_texts

MAX_DESCRIPTION_LENGTH = 1024


def render_rules(codes):
    result = make_gate_result([Finding(code, "message", "remedy") for code in codes])
    return json.loads(render_report(result, "sarif"))["runs"][0]["tool"]["driver"]["rules"]


def test_rule_texts_cover_exactly_the_finding_codes():
    assert load_rule_texts().keys() == set(FindingCode)


def test_sarif_rule_has_unique_description_and_help():
    rules = render_rules(load_rule_texts())
    descriptions = {rule["fullDescription"]["text"] for rule in rules}
    assert len(descriptions) == len(load_rule_texts())
    assert all(0 < len(description) <= MAX_DESCRIPTION_LENGTH for description in descriptions)
    assert all(rule["help"]["text"] == load_rule_texts()[rule["id"]].help for rule in rules)


def test_sarif_rule_has_default_text_for_unknown_code():
    (rule,) = render_rules(["store.from_another_version"])
    assert "store.from_another_version" in rule["fullDescription"]["text"]
    assert rule["help"]["text"]
