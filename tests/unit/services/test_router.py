from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verify.contract.model import Stub
from verify.contract.values import Address
from verify.services.router import ServiceRouter, create_stub_handler

ADDRESS = Address("llm.invalid", 80)
REQUEST = b"POST /v1/chat HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}"
RESPONSE_BODY = b'{"n":2,"in":{"all":[1,2]}}'


def create_router():
    stub = Stub(80, request="POST /v1/*", status=201, body=RESPONSE_BODY.decode())
    router = ServiceRouter()
    router.add_service(ADDRESS, create_stub_handler(stub))
    return router


@pytest.mark.parametrize(
    ("request_bytes", "expected_status_line", "expected_unanswered"),
    [
        (REQUEST, b"HTTP/1.1 201", []),
        (REQUEST[:-1], b"", []),
        (b"POST / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n", b"HTTP/1.1 100", []),
        (b"GET /v1/chat HTTP/1.0\r\n\r\n", b"HTTP/1.1 404", ["GET /v1/chat"]),
        (b"\x00\x03\x01", b"", ["something other than HTTP/1"]),
    ],
)
def test_stub_answers_only_its_own_request(request_bytes, expected_status_line, expected_unanswered):
    router = create_router()
    assert router.create_connection_handler(Address("llm.invalid", 81)) is None
    assert router.create_connection_handler(ADDRESS).receive_data(request_bytes)[:12] == expected_status_line
    assert [request.request for request in router.unanswered_requests] == expected_unanswered


@settings(derandomize=True, database=None, max_examples=30)
@given(st.sets(st.integers(1, len(REQUEST) - 1)))
def test_connection_handler_accepts_a_request_in_any_chunks(split_offsets):
    handler = create_router().create_connection_handler(ADDRESS)
    chunks = [REQUEST[start:end] for start, end in pairwise([0, *sorted(split_offsets), None])]
    response = b"".join(map(handler.receive_data, chunks))
    assert response.endswith(RESPONSE_BODY) and handler.is_closed


@pytest.mark.parametrize(
    ("mode", "expected_in_head", "expected_body"),
    [
        ("error", b"HTTP/1.1 500", b'{"error":"internal error"}'),
        ("hang", b"", b""),
        ("empty", b"HTTP/1.1 201", b'{"n":2,"in":{"all":[]}}'),
        ("half", b"Content-Length: 26", RESPONSE_BODY[:13]),
    ],
)
def test_set_outage_applies_until_it_is_cleared(mode, expected_in_head, expected_body):
    router = create_router()
    router.set_outage(ADDRESS, mode)
    handler = router.create_connection_handler(ADDRESS)
    head, _, actual_body = handler.receive_data(REQUEST).partition(b"\r\n\r\n")
    assert expected_in_head in head and (actual_body, handler.is_closed) == (expected_body, mode != "hang")
    router.set_outage(ADDRESS, None)
    assert router.create_connection_handler(ADDRESS).receive_data(REQUEST).endswith(RESPONSE_BODY)
    assert not router.unanswered_requests


@pytest.mark.parametrize(("address", "mode"), [(ADDRESS, "slow"), (Address("other.invalid", 80), "down")])
def test_set_outage_rejects_an_unknown_mode_or_address(address, mode):
    with pytest.raises(ValueError, match=r"slow|other\.invalid"):
        create_router().set_outage(address, mode)


def test_router_applies_the_current_outage_to_a_cached_request():
    router = create_router()
    first_response = router.create_connection_handler(ADDRESS).receive_data(REQUEST)
    router.set_outage(ADDRESS, "error")
    second_response = router.create_connection_handler(ADDRESS).receive_data(REQUEST)
    assert first_response.startswith(b"HTTP/1.1 201")
    assert second_response.startswith(b"HTTP/1.1 500")
