"""The validation of scenario steps, and the parsing of their values."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.history_builder import DAY_SECONDS, make_contract
from verify.base.errors import InputError
from verify.contract.values import parse_clock, substitute_placeholders

MAX_CLOCK_SETBACK_SECONDS = 101 * 365 * DAY_SECONDS
MAX_CLOCK_SECONDS = 2**63 / 1e9  # the clock counts nanoseconds in a signed 64-bit integer


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("{}", "missing key `request`"),
        ('{ restart = true, contains = "a" }', "`contains` needs a `request`"),
        ('{ kill = true }, { request = "GET /" }', "needs `restart = true`"),
        ('{ fail = { call = "write" } }', "missing key `error`"),
        ('{ kill = { call = "write", files = "a" } }', "did you mean `file`"),
        ('{ kill = { call = "write", file = "a/b" } }', "without its directory"),
        ('{ outage = { service = "engram", kind = "down" } }', "not a mock service"),
        ('{ clock = "1d" }', "not a clock"),
        ('{ tick = "1m" }', "needs a `pass_time`"),
    ],
)
def test_parse_contract_rejects_invalid_step(steps, message):
    with pytest.raises(InputError, match=message):
        make_contract(f'[[scenario]]\nname = "s"\nstep = [{steps}]')


@settings(derandomize=True, max_examples=200)
@given(st.text("+-0123456789:TZdhy. ", max_size=24) | st.datetimes().map(str))
def test_parse_clock_returns_bounded_value_or_raises_value_error(text):
    try:
        seconds, is_absolute = parse_clock(text)
    except ValueError:
        return
    assert is_absolute == (text[0] not in "+-")
    assert -MAX_CLOCK_SETBACK_SECONDS < seconds < MAX_CLOCK_SECONDS


def test_substitute_placeholders_truncates_value_to_precision():
    templates = ["{id:.3}", "a{id:.2}", "{id}", "{other:.2}"]
    assert substitute_placeholders(templates, {"id": 12345}) == ["123", "a12", 12345, "{other:.2}"]
