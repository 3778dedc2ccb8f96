"""A mock DNS resolver. Each hostname gets a unique address, so a later connection identifies the hostname."""

import struct
from ipaddress import IPv4Address
from typing import NamedTuple

from verify.contract.values import LOOPBACK_HOST

_FIRST_ADDRESS = IPv4Address("198.18.0.1")  # reserved for benchmarks, so no real host has it
_ID_BYTES = 2
_HEADER_BYTES = 12
_QUESTION_TRAILER = struct.Struct("!xHH")  # the NUL that ends the name, the record type and the class
_TYPE_A = 1
_CLASS_INTERNET = 1
_AUTHORITATIVE_RESPONSE_FLAGS = 0x8580
_QUESTION_NAME_POINTER = 0xC000 | _HEADER_BYTES  # a compressed name: the one at the offset of the question
_TTL_SECONDS = 60


class DnsAnswer(NamedTuple):
    hostname: str
    response: bytes


class MockDnsResolver:
    def __init__(self) -> None:
        self._addresses_by_hostname = {"localhost": LOOPBACK_HOST}
        self._hostnames_by_address: dict[str, str] = {}

    def get_hostname(self, address: str) -> str:
        """Return the hostname that resolved to `address`, or `address` itself if none did."""
        return self._hostnames_by_address.get(address, address)

    def answer_query(self, query: bytes) -> DnsAnswer | None:
        """Return the answer to `query`, or None if it is not a DNS query."""
        labels, name_end = _parse_labels(query)
        question_end = name_end + _QUESTION_TRAILER.size
        if not labels or question_end > len(query):
            return None
        hostname = ".".join(labels).lower()
        address = self._assign_address(hostname)
        record_type, _ = _QUESTION_TRAILER.unpack_from(query, name_end)
        records = [_encode_address_record(address)] if record_type == _TYPE_A else []
        header = query[:_ID_BYTES] + struct.pack("!5H", _AUTHORITATIVE_RESPONSE_FLAGS, 1, len(records), 0, 0)
        return DnsAnswer(hostname, b"".join([header, query[_HEADER_BYTES:question_end], *records]))

    def _assign_address(self, hostname: str) -> str:
        if hostname not in self._addresses_by_hostname:
            address = str(_FIRST_ADDRESS + len(self._hostnames_by_address))
            self._addresses_by_hostname[hostname] = address
            self._hostnames_by_address[address] = hostname
        return self._addresses_by_hostname[hostname]


def _parse_labels(query: bytes) -> tuple[list[str], int]:
    """Return the labels of the name in `query`, and the offset after the last label."""
    labels = []
    offset = _HEADER_BYTES
    while offset < len(query) and (label_length := query[offset]):
        label_start = offset + 1
        offset = label_start + label_length
        labels.append(query[label_start:offset].decode("ascii", "backslashreplace"))
    return labels, offset


def _encode_address_record(address: str) -> bytes:
    data = IPv4Address(address).packed
    return struct.pack("!3HIH", _QUESTION_NAME_POINTER, _TYPE_A, _CLASS_INTERNET, _TTL_SECONDS, len(data)) + data
