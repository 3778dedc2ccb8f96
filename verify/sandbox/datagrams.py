"""Emulated datagram sockets. Each is one end of a socket pair, so the gate receives whatever the soul sends."""

import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from verify.contract.values import LOOPBACK_HOST, Address
from verify.datamodel.network import SandboxDenial
from verify.sandbox.dns import MockDnsResolver
from verify.sandbox.interface import NetworkOwner

MAX_DATAGRAM_SOCKET_COUNT = 256
_MAX_READ_BYTES = 65536  # more than the largest UDP datagram
_DNS_PORT = 53
_FIRST_EPHEMERAL_PORT = 32768
_UNKNOWN_SENDER_DENIAL = SandboxDenial(
    "The soul replied to a datagram at its sender's address, which the sandbox does not provide.",
    "Bind and connect both sockets, or use a socket pair.",
)


class _DatagramSocket:
    def __init__(self, gate_end: socket.socket, family: int) -> None:
        self.gate_end = gate_end
        self.family = family
        self.bound_address: Address | None = None
        self.peer_address = Address("a datagram to an unknown address", 0)
        self.has_received_from_soul = False

    def enqueue_datagram(self, data: bytes) -> None:
        """Queue `data` for the soul to read. Drop it on any error, as UDP may."""
        with suppress(OSError):
            self.gate_end.send(data, socket.MSG_DONTWAIT)


class DatagramRouter:
    """Delivers each datagram to another of the soul's sockets or to the resolver, or else records and drops it.

    A socket is identified by the inode of the soul's end.
    """

    def __init__(
        self, owner: NetworkOwner, resolver: MockDnsResolver, record_attempt: Callable[[Address], None]
    ) -> None:
        self._owner = owner
        self._resolver = resolver
        self._record_attempt = record_attempt
        self._sockets: dict[int, _DatagramSocket] = {}

    def __contains__(self, inode: int) -> bool:
        return inode in self._sockets

    def open_socket(self, family: int) -> socket.socket:
        """Create a socket and return the soul's end."""
        if len(self._sockets) >= MAX_DATAGRAM_SOCKET_COUNT:
            raise OSError(errno.EMFILE, "")
        gate_end, soul_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        inode = os.fstat(soul_end.fileno()).st_ino
        self._sockets[inode] = _DatagramSocket(gate_end, family)
        self._owner.register_reader(gate_end, lambda: self._read_datagram(inode))
        return soul_end

    def bind_socket(self, inode: int, address: Address) -> Address:
        """Bind the socket to `address`, and return the bound address. Port 0 selects an unused port."""
        if not address.host.startswith("unix:"):
            address = Address(LOOPBACK_HOST, address.port or self._find_unused_port())
        self._sockets[inode].bound_address = address
        return address

    def connect_socket(self, inode: int, family: int, peer_address: Address) -> None:
        if family not in (self._sockets[inode].family, socket.AF_UNSPEC):
            raise OSError(errno.EAFNOSUPPORT, "")
        self._sockets[inode].peer_address = peer_address

    def send_datagram(self, inode: int, peer_address: Address, data: bytes) -> None:
        sender = self._sockets[inode]
        if sender.has_received_from_soul and not (peer_address.port or self._find_bound_socket(peer_address)):
            self._owner.denials.add(_UNKNOWN_SENDER_DENIAL)
            return
        sender.peer_address = peer_address
        self._deliver_datagram(sender, data)

    def _find_unused_port(self) -> int:
        ports = count(_FIRST_EPHEMERAL_PORT)
        return next(port for port in ports if not self._find_bound_socket(Address(LOOPBACK_HOST, port)))

    def _find_bound_socket(self, address: Address) -> _DatagramSocket | None:
        return next((candidate for candidate in self._sockets.values() if candidate.bound_address == address), None)

    def _read_datagram(self, inode: int) -> bool:
        """Deliver one datagram that the soul wrote. Return whether the socket is still open."""
        sender = self._sockets[inode]
        with suppress(OSError):
            if data := sender.gate_end.recv(_MAX_READ_BYTES):
                self._deliver_datagram(sender, data)
                return True
        del self._sockets[inode]
        return False

    def _deliver_datagram(self, sender: _DatagramSocket, data: bytes) -> None:
        if receiver := self._find_bound_socket(sender.peer_address):
            receiver.has_received_from_soul = True
            receiver.enqueue_datagram(data)
        elif sender.peer_address.port == _DNS_PORT and (answer := self._resolver.answer_query(data)):
            if answer.hostname != "localhost":
                self._record_attempt(Address(answer.hostname, 0))
            sender.enqueue_datagram(answer.response)
        else:
            self._record_attempt(sender.peer_address)
