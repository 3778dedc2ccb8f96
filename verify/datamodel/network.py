"""The soul's connection attempts, and the operations that the sandbox denied it."""

from typing import NamedTuple, Protocol

from msgspec import Struct

from verify.contract.values import Address


class ConnectionAttempt(Struct, frozen=True):
    address: Address
    is_answered: bool  # a mock service has the address, though an outage may have been injected
    monotonic_ns: int  # the real monotonic clock


class UnansweredRequest(Struct, frozen=True):
    address: Address
    request: str  # its method and path, or why it could not be read
    monotonic_ns: int
    is_unreadable: bool = False  # then `request` is the gate's description, and has no text from the soul


class SandboxDenial(NamedTuple):
    """A legitimate operation that the sandbox denied. Both fields are sentences with no text from the soul."""

    cause: str
    remedy: str


class RefusedCall(NamedTuple):
    """A system call that the sandbox failed, and for which the caller may have a fallback."""

    name: str
    denial: SandboxDenial


class ConnectionHandler(Protocol):
    """A mock service's side of one connection. The sandbox transfers the bytes, and terminates any TLS."""

    is_closed: bool  # close after sending pending data; if initially true, refuse the connection

    def receive_data(self, data: bytes) -> bytes:
        """Consume `data`, and return the bytes to send in response."""

    def abort_request(self, reason: str) -> None:
        """Record that the soul's request cannot be answered because of `reason`."""
