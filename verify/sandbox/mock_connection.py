"""A non-blocking connection from the soul to a mock service. It uses TLS if the soul starts a handshake."""

import socket
from contextlib import suppress
lazy import ssl

from verify.datamodel.network import ConnectionHandler
from verify.sandbox.certificate_authority import CertificateAuthority
from verify.sandbox.interface import NetworkOwner

_TLS_HANDSHAKE_RECORD_TYPE = 0x16
_READ_BYTES = 1 << 16
_TLS_ABORTED_REASON = "TLS, which the soul aborted: it may trust only its own certificates, or be linked statically"


class MockConnection:
    def __init__(
        self,
        owner: NetworkOwner,
        server_socket: socket.socket,
        handler: ConnectionHandler,
        authority: CertificateAuthority,
        hostname: str,
    ) -> None:
        self._owner = owner
        self._socket = server_socket
        self._handler = handler
        self._authority = authority
        self._hostname = hostname
        self._tls_session: _TlsSession | None = None
        self._has_received_data = False
        self._send_buffer = memoryview(b"")
        server_socket.setblocking(False)
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        owner.register_reader(server_socket, self._handle_ready_socket)

    def shutdown_socket(self) -> bool:
        """Shut the connection down. Return whether it was open."""
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return False
        return True

    def _handle_ready_socket(self) -> bool:
        """Read request data or send buffered response data. Return whether the connection stays open."""
        was_sending = bool(self._send_buffer)
        try:
            if not was_sending:
                data = self._socket.recv(_READ_BYTES)
                if not data:
                    self._handle_disconnect()
                    return False
                self._send_buffer = memoryview(self._process_data(data))
            if self._send_buffer:
                sent_count = self._socket.send(self._send_buffer)
                self._send_buffer = self._send_buffer[sent_count:]
        except BlockingIOError:
            pass
        except ConnectionError, TimeoutError:
            self._handle_disconnect()
            return False
        is_sending = bool(self._send_buffer)
        if is_sending != was_sending:
            self._owner.set_write_interest(self._socket, is_sending)
        return is_sending or not self._is_finished()

    def _is_finished(self) -> bool:
        return self._handler.is_closed or (self._tls_session is not None and self._tls_session.is_closed)

    def _process_data(self, data: bytes) -> bytes:
        """Pass `data` to the handler, through TLS if it is in use. Return the bytes to send."""
        if not self._has_received_data and data[0] == _TLS_HANDSHAKE_RECORD_TYPE:
            self._tls_session = _TlsSession(self._handler, self._authority, self._hostname)
        self._has_received_data = True
        if self._tls_session:
            return self._tls_session.receive_data(data)
        return self._handler.receive_data(data)

    def _handle_disconnect(self) -> None:
        if self._tls_session and not self._owner.is_signalled:
            self._tls_session.close()


class _TlsSession:
    def __init__(self, handler: ConnectionHandler, authority: CertificateAuthority, hostname: str) -> None:
        self._handler = handler
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        context = authority.get_server_context(hostname)
        self._ssl_object = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._has_received_plaintext = False
        self.is_closed = False

    def receive_data(self, data: bytes) -> bytes:
        """Decrypt `data` for the handler, and return the encrypted bytes to send."""
        self._incoming.write(data)
        try:
            while not self._handler.is_closed and (plaintext := self._ssl_object.read(_READ_BYTES)):
                self._has_received_plaintext = True
                if response := self._handler.receive_data(plaintext):
                    self._ssl_object.write(response)
            self.close()
            with suppress(ssl.SSLError):
                self._ssl_object.unwrap()
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self.close()
        return self._outgoing.read()

    def close(self) -> None:
        """Mark the session as closed, and record it as unanswered if the client sent no request.

        Some clients verify the certificate after the handshake, so only a request proves that they trusted it.
        """
        self.is_closed = True
        if not self._has_received_plaintext:
            self._handler.abort_request(_TLS_ABORTED_REASON)
