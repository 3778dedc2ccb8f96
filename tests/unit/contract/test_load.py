import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.paths import REPOSITORY_ROOT
from verify.base.errors import InputError
from verify.contract.json_path import MISSING_FIELD, get_field_at_path
from verify.contract.load import parse_contract
from verify.contract.values import parse_address, parse_duration

hypothesis_settings = settings(derandomize=True, max_examples=300, deadline=None, database=None)
CONTRACT_FILE = Path("soul-contract.toml")
EXAMPLE_CONTRACT = (REPOSITORY_ROOT / "examples/soul" / CONTRACT_FILE).read_text()
EXAMPLE_LINES = EXAMPLE_CONTRACT.splitlines()
RUNTIME_TABLE = '[runtime]\npath = "rt"\nversion = "v1"\n'
EDGE_CASE_VALUES = st.sampled_from(
    ["nan", "-inf", "-1", "0", "1e999", "9" * 5000, "true", "[]", "[[]]", "{}", "{ a = 1 }", "2030-01-01", "07:00:00"]
) | st.text("{}[]*(\\\0\n a/:é²1", max_size=6).map(json.dumps)


def parse_contract_text(text):
    return parse_contract(text.encode(), CONTRACT_FILE)


@hypothesis_settings
@given(
    st.integers(0, len(EXAMPLE_LINES) - 1),
    EDGE_CASE_VALUES,
    st.sampled_from([None, "zz", '"a.b"', '"`"', "forget_log", "window"]),
)
def test_parse_contract_succeeds_or_raises_input_error_for_any_edit(line_index, value, new_key):
    lines = [*EXAMPLE_LINES]
    if new_key is None:
        existing_key = lines[line_index].partition(" =")[0]
        lines[line_index] = f"{existing_key} = {value}"
    else:
        lines.insert(line_index, f"{new_key} = {value}")
    try:
        contract = parse_contract_text("\n".join(lines))
    except InputError as error:
        assert str(error).startswith(f"{CONTRACT_FILE}: ")
    else:
        assert all(map(str, contract.boot_forget_rules))


@hypothesis_settings
@given(st.binary(max_size=20))
def test_parse_contract_rejects_arbitrary_bytes(data):
    with pytest.raises(InputError, match=str(CONTRACT_FILE)):
        parse_contract(data, CONTRACT_FILE)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('[[forget]]\nlabel = "a"\nmx = 1', "in forget #1: unknown key `mx`; did you mean `max`?"),
        ('[[forget]]\nlabel = "soul:boot_count"\nmax = 2', "cannot be more than 1"),
        ('[[forget]]\nlabel = "a"', "needs `max`, `keep` or `older_than`"),
        ('[[forget]]\nlabel = "a"\nolder_than = "2 days"', "not a duration"),
        ('[boot.env]\nA = "{embedder}"', "needs a [services.embedder] table"),
        ('[store]\npath = "{home}/../x"', "without `..`"),
        ('[store]\nvolatile = ["content"]', "cannot be volatile"),
        ("[services.embedder]\nprot = 1", "did you mean `port`?"),
        ('[[scenario]]\nname = "s"\n[[scenario.step]]\nrequest = "GET /{id}"', "no earlier step saves {id}"),
        ("[limits]\nprocesses = " + "9" * 5000, "not valid TOML"),
    ],
    ids=lambda text: text[:30],
)
def test_parse_contract_explains_invalid_value(text, expected_message):
    with pytest.raises(InputError) as error:
        parse_contract_text(RUNTIME_TABLE + text)
    assert expected_message in str(error.value)


def test_parse_contract_ignores_byte_order_mark_and_crlf():
    expected = parse_contract_text(EXAMPLE_CONTRACT)
    actual = parse_contract_text("\ufeff" + EXAMPLE_CONTRACT.replace("\n", "\r\n"))
    assert (actual.boot, actual.forget, actual.scenario) == (expected.boot, expected.forget, expected.scenario)


@hypothesis_settings
@given(st.integers(0, 999), st.integers(0, 999), st.integers(0, 999))
def test_parse_duration_sums_its_parts(days, minutes, milliseconds):
    expected_seconds = days * 86400 + minutes * 60 + milliseconds / 1000
    assert parse_duration(f"{days}d{minutes}m {milliseconds}ms") == pytest.approx(expected_seconds)


@hypothesis_settings
@given(st.text("019.-e msdhy", max_size=8) | st.floats())
def test_parse_duration_returns_value_in_range_or_raises(duration):
    with suppress(ValueError):
        assert 0 <= parse_duration(duration) <= 100 * 365 * 86400


def test_parse_address_normalizes_loopback_aliases():
    for text in ("LocalHost:80", "http://127.0.0.1:80/", "[::1]:80"):
        assert str(parse_address(text)) == "127.0.0.1:80"


def test_get_field_at_path_resolves_dotted_paths():
    response = {"a.b": 1, "nodes": [{"id": "x"}, {"id": "y"}]}
    assert get_field_at_path(response, "a.b") == 1
    assert get_field_at_path(response, "nodes.-1.id") == "y"
    assert get_field_at_path(response, "nodes.2") is MISSING_FIELD
    assert get_field_at_path(response, "a") is MISSING_FIELD
