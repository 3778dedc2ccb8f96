"""Emulate the soul's socket calls.

Invariants:
- The gate creates every socket that the soul requests, and keeps a duplicate, so the soul's socket options apply.
- The gate binds or connects only that duplicate, and only to a loopback port that it chose. So any number of souls can
  listen on the same nominal port.
- No decision depends on memory that the soul could change after the gate has read it.
"""

import errno
import os
import select
import socket
import stat
import struct
import time
from collections.abc import Callable
from weakref import WeakSet

from verify.contract.values import LOOPBACK_HOST, Address, normalize_address
from verify.datamodel.network import ConnectionAttempt, ConnectionHandler
from verify.sandbox.certificate_authority import CertificateAuthority
from verify.sandbox.datagrams import DatagramRouter
from verify.sandbox.denied_syscalls import RefusedCallError
from verify.sandbox.dns import MockDnsResolver
from verify.sandbox.interface import NetworkOwner, Workspace
from verify.sandbox.mock_connection import MockConnection
from verify.sandbox.seccomp_notify import SeccompNotification
from verify.sandbox.socket_files import create_socket_file, has_socket_file

MAX_RECORDED_ATTEMPT_COUNT = 100_000
MAX_PENDING_STREAM_COUNT = 512
MAX_CACHED_ADDRESS_COUNT = 4096
NETWORK_SYSCALLS = (
    "socket",
    "socketpair",
    "bind",
    "listen",
    "connect",
    "sendto",
    "getsockname",
    "getpeername",
    "setsockopt",
)
_CONNECT_TIMEOUT_SECONDS = 5
_TRUST_STORE_REQUEST_DESCRIPTOR = -443  # redirect.c calls `listen` on this descriptor before it opens a trust store
_SOCKET_TYPE_MASK = 0xF  # excludes SOCK_NONBLOCK and SOCK_CLOEXEC
_UINT16_MASK = 0xFFFF
_UINT32_MASK = 0xFFFFFFFF
_MAX_DATAGRAM_BYTES = 65535
_SOCKLEN_BYTES = 4
_SOCKADDR_IN6_BYTES = 28
_SOCKADDR_STORAGE_BYTES = 128
# The fields of the sockaddr structures.
_FAMILY_FIELD = slice(0, 2)
_PORT_FIELD = slice(2, 4)
_IPV4_ADDRESS_FIELD = slice(4, 8)
_IPV6_ADDRESS_FIELD = slice(8, 24)
_UNIX_PATH_FIELD = slice(2, None)
_IPV4_MAPPED_PREFIX = "::ffff:"
_ANY_PORT_ADDRESS = Address(LOOPBACK_HOST, 0)
# libc connects to these on its own; they are not services that the soul depends on.
_LIBC_SOCKET_PATHS = ("/var/run/nscd/socket", "/run/nscd/socket", "/dev/log", "/run/systemd/")

# Returns the mock service's handler for a new connection to an address, or None if no service has that address.
ConnectionFactory = Callable[[Address], ConnectionHandler | None]


class _PendingStream:
    """A stream socket that neither listens nor is connected yet."""

    def __init__(self, duplicate: socket.socket) -> None:
        self.duplicate = duplicate
        self.nominal_address: Address | None = None  # the address that the soul bound it to


class NetworkBroker:
    """Identifies each socket by its inode."""

    def __init__(
        self,
        owner: NetworkOwner,
        connection_factory: ConnectionFactory,
        authority: CertificateAuthority,
        workspace: Workspace,
    ) -> None:
        self._owner = owner
        self._connection_factory = connection_factory
        self._authority = authority
        self._workspace = workspace
        self._resolver = MockDnsResolver()
        self._pending_streams: dict[int, _PendingStream] = {}
        self._datagram_router = DatagramRouter(
            owner, self._resolver, lambda address: self._record_attempt(address, is_answered=False)
        )
        self._mock_listener: socket.socket | None = None  # accepts the connections to all mock services
        self._listener_inodes: dict[int, int] = {}  # by real port
        self._exclusive_addresses: dict[bytes, int] = {}  # the inode of the socket that is bound to each
        self._reported_addresses: dict[tuple[str, int], bytes] = {}  # by getsockname or getpeername, and inode
        self.mock_connections: WeakSet[MockConnection] = WeakSet()  # the open ones
        self.listening_ports: dict[Address, int] = {}  # the real port of each address that the soul listens on
        self.attempts: list[ConnectionAttempt] = []
        self.attempt_count = 0

    def handle_syscall(self, call: SeccompNotification) -> None:
        """Answer `call`, one of `NETWORK_SYSCALLS`. Raise OSError with the error number that the soul must get."""
        if call.syscall_name == "listen" and call.get_int_argument(0) == _TRUST_STORE_REQUEST_DESCRIPTOR:
            self._authority.publish_certificate()
            call.return_value()
        elif call.syscall_name == "socket":
            call.return_value(self._open_socket(call))
        elif call.syscall_name == "socketpair":
            _open_socket_pair(call)
            call.return_value()
        else:
            self._handle_descriptor_call(call)

    def close(self) -> None:
        for stream in self._pending_streams.values():
            stream.duplicate.close()
        if self._mock_listener:
            self._mock_listener.close()

    def _handle_descriptor_call(self, call: SeccompNotification) -> None:
        """Answer `call`, whose first argument is a socket descriptor."""
        status = call.stat_descriptor(0)
        if not stat.S_ISSOCK(status.st_mode):
            raise OSError(errno.ENOTSOCK, "")
        if call.syscall_name in ("getsockname", "getpeername"):
            self._report_address(call, status.st_ino)
        elif call.syscall_name == "sendto":
            self._send_to_address(call, status.st_ino)
        elif call.syscall_name == "setsockopt":  # an IP-level option is ignored: the gate chooses addresses and routes
            call.return_value()
        else:
            operations = {"bind": self._bind_socket, "listen": self._start_listening, "connect": self._connect_socket}
            operations[call.syscall_name](call, status.st_ino)
            call.return_value()

    def _open_socket(self, call: SeccompNotification) -> int:
        """Create the socket that `call` requests, and return its descriptor number in the soul."""
        family = call.arguments[0] & _UINT16_MASK
        socket_type = call.arguments[1] & _SOCKET_TYPE_MASK
        if family not in (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX):
            # getaddrinfo opens a netlink socket to sort its results.
            reason = f"asks for address family {family}"
            raise RefusedCallError(errno.EAFNOSUPPORT, reason, is_routine=family == socket.AF_NETLINK)
        if socket_type == socket.SOCK_DGRAM:
            with self._datagram_router.open_socket(family) as soul_end:
                return _inject_socket(call, soul_end)
        if socket_type != socket.SOCK_STREAM:
            raise RefusedCallError(errno.EPERM, "asks for a type other than SOCK_STREAM and SOCK_DGRAM")
        duplicate = self._owner.create_socket(socket.AF_INET6 if family == socket.AF_INET6 else socket.AF_INET)
        if family == socket.AF_INET6:
            duplicate.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        self._pending_streams[os.fstat(duplicate.fileno()).st_ino] = _PendingStream(duplicate)
        if len(self._pending_streams) > MAX_PENDING_STREAM_COUNT:
            oldest_inode = next(iter(self._pending_streams))
            self._close_pending_stream(oldest_inode)
        return _inject_socket(call, duplicate)

    def _bind_socket(self, call: SeccompNotification, inode: int) -> None:
        raw_address = _read_raw_address(call, 1)
        family, address = self._parse_address(raw_address)
        if family == socket.AF_UNIX:
            create_socket_file(call, _get_unix_path(raw_address), self._workspace)
        if inode not in self._datagram_router:
            self._bind_stream(inode, address, raw_address)
            return
        bound_address = self._datagram_router.bind_socket(inode, address)
        if family != socket.AF_UNIX:
            raw_address = _replace_port(raw_address, bound_address.port)
        self._set_reported_address("getsockname", inode, raw_address)

    def _bind_stream(self, inode: int, address: Address, raw_address: bytes) -> None:
        stream = self._get_pending_stream(inode, errno.EINVAL)
        is_shared = stream.duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)
        if (address.port or address.host.startswith("unix:@")) and not is_shared:
            self._reserve_address(raw_address, inode)
        stream.duplicate.bind(_get_loopback_address(stream.duplicate, 0))
        stream.nominal_address = address if address.host.startswith("unix:") else Address(LOOPBACK_HOST, address.port)
        if stream.nominal_address != _ANY_PORT_ADDRESS:
            self._set_reported_address("getsockname", inode, raw_address)

    def _reserve_address(self, raw_address: bytes, inode: int) -> None:
        """Raise EADDRINUSE if another socket that the soul still holds is bound to an overlapping address."""
        for bound_address, bound_inode in self._exclusive_addresses.items():
            is_conflict = bound_inode != inode and _addresses_overlap(bound_address, raw_address)
            if is_conflict and self._owner.has_open_socket(bound_inode):
                raise OSError(errno.EADDRINUSE, "")
        self._exclusive_addresses[raw_address] = inode

    def _start_listening(self, call: SeccompNotification, inode: int) -> None:
        if inode in self._datagram_router:
            raise OSError(errno.EOPNOTSUPP, "")
        if inode not in self._pending_streams:
            if inode in self._listener_inodes.values():
                return
            raise OSError(errno.EINVAL, "")
        stream = self._pending_streams.pop(inode)
        with stream.duplicate as duplicate:
            if not stream.nominal_address:
                duplicate.bind(_get_loopback_address(duplicate, 0))
            backlog = max(call.arguments[1] & _UINT16_MASK, 1)
            duplicate.listen(backlog)
            real_port = duplicate.getsockname()[1]
        self._listener_inodes[real_port] = inode
        if stream.nominal_address and stream.nominal_address != _ANY_PORT_ADDRESS:
            self.listening_ports[stream.nominal_address] = real_port
        else:
            self.listening_ports[Address(LOOPBACK_HOST, real_port)] = real_port

    def _connect_socket(self, call: SeccompNotification, inode: int) -> None:
        raw_address = _read_raw_address(call, 1)
        family, address = self._parse_address(raw_address)
        if inode in self._datagram_router:
            self._datagram_router.connect_socket(inode, family, address)
        else:
            is_connected = self._connect_stream(self._get_pending_stream(inode, errno.EISCONN).duplicate, address)
            self._close_pending_stream(inode)
            if not is_connected:
                unix_path = _get_unix_path(raw_address) if family == socket.AF_UNIX else b""
                is_file_missing = unix_path and not has_socket_file(call, unix_path)
                raise OSError(errno.ENOENT if is_file_missing else errno.ECONNREFUSED, "")
        self._set_reported_address("getpeername", inode, raw_address)

    def _connect_stream(self, duplicate: socket.socket, address: Address) -> bool:
        """Connect `duplicate` to the soul's own listener or the mock service at `address`. Return False if refused."""
        real_port = self.listening_ports.get(address)
        # Once the soul has closed a listener, its real port may belong to another program.
        if real_port is not None and self._owner.has_open_socket(self._listener_inodes[real_port]):
            _connect_to_port(duplicate, real_port)
            return True
        handler = self._connection_factory(address)
        if not handler or handler.is_closed:
            self._record_attempt(address, is_answered=bool(handler))
            return False
        server_socket = self._connect_to_mock_listener(duplicate)
        self.mock_connections.add(MockConnection(self._owner, server_socket, handler, self._authority, address.host))
        self._record_attempt(address, is_answered=True)
        return True

    def _set_reported_address(self, syscall_name: str, inode: int, raw_address: bytes) -> None:
        self._reported_addresses[syscall_name, inode] = raw_address
        if len(self._reported_addresses) > MAX_CACHED_ADDRESS_COUNT:
            oldest_key = next(iter(self._reported_addresses))
            del self._reported_addresses[oldest_key]

    def _report_address(self, call: SeccompNotification, inode: int) -> None:
        """Answer getsockname or getpeername with the address that the soul requested, instead of the real one."""
        raw_address = self._reported_addresses.get((call.syscall_name, inode))
        if raw_address is None:
            call.continue_syscall()
            return
        _, buffer_pointer, length_pointer, *_ = call.arguments
        buffer_size = int.from_bytes(call.read_memory(length_pointer, _SOCKLEN_BYTES), "little")
        call.write_memory(buffer_pointer, raw_address[:buffer_size])
        call.write_memory(length_pointer, len(raw_address).to_bytes(_SOCKLEN_BYTES, "little"))
        call.return_value()

    def _send_to_address(self, call: SeccompNotification, inode: int) -> None:
        if call.get_int_argument(3) & socket.MSG_FASTOPEN:
            raise RefusedCallError(errno.EOPNOTSUPP, "connects by TCP Fast Open")
        if inode not in self._datagram_router:
            call.continue_syscall()  # a stream socket never sends to the address argument
            return
        _, destination = self._parse_address(_read_raw_address(call, 4))
        _, data_pointer, data_size, *_ = call.arguments
        if data_size > _MAX_DATAGRAM_BYTES:
            raise OSError(errno.EMSGSIZE, "")
        self._datagram_router.send_datagram(inode, destination, call.read_memory(data_pointer, data_size))
        call.return_value(data_size)

    def _connect_to_mock_listener(self, duplicate: socket.socket) -> socket.socket:
        """Connect `duplicate` to the gate, and return the gate's end of the connection."""
        if not self._mock_listener:
            self._mock_listener = self._owner.create_socket(socket.AF_INET)
            self._mock_listener.bind((LOOPBACK_HOST, 0))
            self._mock_listener.listen()
            self._mock_listener.settimeout(_CONNECT_TIMEOUT_SECONDS)
        _connect_to_port(duplicate, self._mock_listener.getsockname()[1])
        while True:
            server_socket, peer_address = self._mock_listener.accept()
            if peer_address == (LOOPBACK_HOST, duplicate.getsockname()[1]):
                return server_socket
            server_socket.close()  # without a network namespace, another local program can connect to the port

    def _record_attempt(self, address: Address, *, is_answered: bool) -> None:
        if address.host.removeprefix("unix:").startswith(_LIBC_SOCKET_PATHS):
            return
        self.attempt_count += 1
        if len(self.attempts) < MAX_RECORDED_ATTEMPT_COUNT:
            self.attempts.append(ConnectionAttempt(address, is_answered, time.monotonic_ns()))

    def _get_pending_stream(self, inode: int, error_if_missing: int) -> _PendingStream:
        if inode not in self._pending_streams:
            raise OSError(error_if_missing, "")
        return self._pending_streams[inode]

    def _close_pending_stream(self, inode: int) -> None:
        self._pending_streams.pop(inode).duplicate.close()

    def _parse_address(self, raw_address: bytes) -> tuple[int, Address]:
        """Return the family and the address in `raw_address`. An IP address from the resolver becomes its hostname."""
        raw_address = raw_address.ljust(_SOCKADDR_IN6_BYTES, b"\0")
        family = int.from_bytes(raw_address[_FAMILY_FIELD], "little")
        if family == socket.AF_UNIX:
            path = _get_unix_path(raw_address)
            if not path:  # an abstract address, which starts with a NUL
                path = b"@" + raw_address[_UNIX_PATH_FIELD][1:].rstrip(b"\0")
            return family, Address("unix:" + path.decode(errors="backslashreplace"), 0)
        if family == socket.AF_INET6:
            ip_address = socket.inet_ntop(family, raw_address[_IPV6_ADDRESS_FIELD]).removeprefix(_IPV4_MAPPED_PREFIX)
        else:
            ip_address = socket.inet_ntoa(raw_address[_IPV4_ADDRESS_FIELD])
        port = int.from_bytes(raw_address[_PORT_FIELD])
        return family, normalize_address(self._resolver.get_hostname(ip_address), port)


def _inject_socket(call: SeccompNotification, new_socket: socket.socket) -> int:
    """Give the soul `new_socket`, with the flags that `call` requests. Return its descriptor number in the soul."""
    type_flags = call.arguments[1]
    os.set_blocking(new_socket.fileno(), not type_flags & socket.SOCK_NONBLOCK)
    return call.inject_descriptor(new_socket.fileno(), close_on_exec=bool(type_flags & socket.SOCK_CLOEXEC))


def _open_socket_pair(call: SeccompNotification) -> None:
    """Emulate a SOCK_DGRAM pair with SOCK_SEQPACKET, which keeps message boundaries but cannot send to an address."""
    first_end, second_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with first_end, second_end:
        descriptors = struct.pack("ii", _inject_socket(call, first_end), _inject_socket(call, second_end))
        call.write_memory(call.arguments[3], descriptors)


def _read_raw_address(call: SeccompNotification, pointer_index: int) -> bytes:
    """Return the sockaddr that the argument at `pointer_index` points to. The next argument is its length."""
    length = min(call.arguments[pointer_index + 1] & _UINT32_MASK, _SOCKADDR_STORAGE_BYTES)
    return call.read_memory(call.arguments[pointer_index], length)


def _get_unix_path(raw_address: bytes) -> bytes:
    return raw_address[_UNIX_PATH_FIELD].partition(b"\0")[0]


def _addresses_overlap(first: bytes, second: bytes) -> bool:
    """Return whether two sockaddr structures name one endpoint. Padding is ignored; a wildcard matches any host."""
    family = int.from_bytes(first[_FAMILY_FIELD], "little")
    if family == socket.AF_UNIX or first[: _PORT_FIELD.stop] != second[: _PORT_FIELD.stop]:
        return first == second
    host_field = _IPV6_ADDRESS_FIELD if family == socket.AF_INET6 else _IPV4_ADDRESS_FIELD
    has_wildcard = not any(first[host_field]) or not any(second[host_field])
    return has_wildcard or first[host_field] == second[host_field]


def _replace_port(raw_address: bytes, port: int) -> bytes:
    return raw_address[_FAMILY_FIELD] + port.to_bytes(2) + raw_address[_PORT_FIELD.stop :]


def _get_loopback_address(duplicate: socket.socket, port: int) -> tuple[str, int]:
    if duplicate.family == socket.AF_INET6:
        return _IPV4_MAPPED_PREFIX + LOOPBACK_HOST, port
    return LOOPBACK_HOST, port


def _connect_to_port(duplicate: socket.socket, port: int) -> None:
    """Connect `duplicate` to the loopback `port`, then restore its blocking mode, which the soul shares."""
    was_blocking = os.get_blocking(duplicate.fileno())
    os.set_blocking(duplicate.fileno(), False)
    try:
        duplicate.connect_ex(_get_loopback_address(duplicate, port))
        poller = select.poll()
        poller.register(duplicate, select.POLLOUT)
        if not poller.poll(_CONNECT_TIMEOUT_SECONDS * 1000):
            raise OSError(errno.ETIMEDOUT, "")
        if error_number := duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(error_number, "")
    finally:
        os.set_blocking(duplicate.fileno(), was_blocking)
