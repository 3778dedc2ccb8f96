"""The serialization of a scenario as contract lines."""

from hypothesis import given, settings
from hypothesis import strategies as st

from support.history_builder import make_contract
from verify.checks.reporting.scenario_toml import format_scenario
from verify.contract.model import ForgetRule, Step


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(text=st.text(), number=st.integers(-(2**40), 2**40))
def test_format_scenario_round_trips_through_contract_parser(text, number):
    text = text.replace("{", "")  # it would start a placeholder
    rules = (ForgetRule(label="x", max=1),)
    inner_step = Step("PUT /a", explore=True, names=(text,), json={text: [number, True]}, forget=rules)
    steps = (inner_step, Step("POST /b", explore=True, meanwhile=inner_step, held_at="write"))
    assert make_contract(format_scenario("name" + text, steps)).scenario[0].step == steps
