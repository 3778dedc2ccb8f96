"""The contract lines that a remedy suggests can be appended to the contract, and then have the stated effect."""

import re
from pathlib import Path

import pytest

import verify
from support.history_builder import HistoryBuilder, check_histories, make_contract, make_initial_state
from verify.contract.values import LOOPBACK_HOST, Address, parse_address
from verify.datamodel.events import SearchCompleted, SearchStarted
from verify.datamodel.network import ConnectionAttempt, UnansweredRequest
from verify.report.formatting import split_remedy
from verify.runner.mock_services import MockServices

CONTRACTS = [
    "",
    '[services]\noffline = ["other.invalid"]',
    "[services.embedder]\nport = 9000\n[services.engram]\nport = 9001",
    "[[services.stub]]\nport = 9002",
]
ADDRESSES = [
    Address(host, port) for host in (LOOPBACK_HOST, "api.example.com", "2001:db8::1") for port in (443, 8742, 11434)
]
REMOTE_ADDRESS = Address("api.example.com", 443)
REQUEST_TARGETS = ["/chat", "/v1/models/a:generate", "/items[0]/*", '/a"b\\c', "/{id}", "/%C3%A9"]
CONTRACT_LINE_PATTERN = re.compile(r'\\n\[|\\n\w+ = |"\[\[?[\w.]+\]\]?(\\n|\{)')


def get_service_finding(builder, **options):
    findings = check_histories(builder, **options).findings
    (finding,) = (finding for finding in findings if finding.code.startswith("service."))
    return finding


def get_mock_status(address, target, contract_lines):
    """Return the status with which the contract's in-memory mock services answer `target` at `address`."""
    router = MockServices(make_contract(contract_lines), make_initial_state().store, lambda: 0, False).router
    request = f"GET {target} HTTP/1.1\r\nHost: a\r\n\r\n".encode()
    return router.create_connection_handler(address).receive_data(request).split()[1]


@pytest.mark.parametrize("contract_lines", CONTRACTS)
@pytest.mark.parametrize("address", ADDRESSES, ids=str)
@pytest.mark.parametrize("is_during_search", [False, True])
def test_service_remedy_resolves_unanswered_connection(is_during_search, address, contract_lines):
    builder = HistoryBuilder().start_boot().record_event(SearchStarted, "engram_search_json", "key")
    attempt = ConnectionAttempt(address, False, builder.now_ns if is_during_search else 0)
    builder.record_event(SearchCompleted, "engram_search_json", "key", ("note-3",)).forget_node("note-3")
    finding = get_service_finding(builder.stop_boot(connection_attempts=[attempt]), contract_lines=contract_lines)
    _, suggested_lines = split_remedy(finding)
    if suggested_lines:
        assert get_mock_status(address, "/", f"{contract_lines}\n{suggested_lines}")
    else:
        assert finding.remedy.startswith("Point the soul")
    for entry in re.findall(r'add "(.*?)" to `offline`', finding.remedy):
        assert parse_address(entry) == address


@pytest.mark.parametrize("contract_lines", CONTRACTS)
@pytest.mark.parametrize("target", REQUEST_TARGETS)
@pytest.mark.parametrize("show_content", [False, True])
def test_service_remedy_resolves_unanswered_request(show_content, target, contract_lines):
    request = UnansweredRequest(REMOTE_ADDRESS, f"GET {target}", 1)
    builder = HistoryBuilder().start_boot().stop_boot(unanswered_requests=[request])
    finding = get_service_finding(builder, contract_lines=contract_lines, show_content=show_content)
    _, suggested_lines = split_remedy(finding)
    assert get_mock_status(REMOTE_ADDRESS, target, f"{contract_lines}\n{suggested_lines}") == b"200"


def test_service_check_is_only_module_that_suggests_contract_lines():
    """Another module that suggests lines needs tests like those above."""
    paths = Path(verify.__file__).with_name("checks").rglob("*.py")
    assert {path.stem for path in paths if CONTRACT_LINE_PATTERN.search(path.read_text())} == {"services"}
