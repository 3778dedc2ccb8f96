"""A `requests` session that reaches a soul through its sandbox. It ignores proxy variables and .netrc."""

import socket
from collections.abc import Callable
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError

from verify.runner.http_client import BodyError, FinalResponse, decompress_body, parse_content_codings


class _SandboxAdapter(HTTPAdapter):
    def __init__(self, connect: Callable[[], socket.socket], port: int) -> None:
        super().__init__()

        class SandboxConnection(HTTPConnection):
            response_class = FinalResponse

            def _new_conn(self) -> socket.socket:
                return connect()

        class SingleUsePool(HTTPConnectionPool):
            ConnectionCls = SandboxConnection

            def _put_conn(self, conn: Any) -> None:
                """Close `conn`, because a server may obey `Connection: close` without sending that header back."""
                if conn:
                    conn.close()
                super()._put_conn(conn)

        self._pool = SingleUsePool("127.0.0.1", port)

    def get_connection_with_tls_context(self, *_: Any, **__: Any) -> HTTPConnectionPool:
        return self._pool

    def build_response(self, req: Any, resp: Any) -> requests.Response:
        """Decompress gzip and deflate bodies here, because urllib3 accepts a truncated stream."""
        response = super().build_response(req, resp)
        if codings := parse_content_codings(response.headers.get("Content-Encoding", "")):
            try:
                response._content = decompress_body(resp.read(decode_content=False), codings)
            except BodyError as error:
                raise requests.exceptions.ContentDecodingError(error, request=req) from error
            except HTTPError as error:
                raise requests.ConnectionError(error, request=req) from error
            response._content_consumed = True  # type: ignore[attr-defined]
        return response

    def close(self) -> None:
        self._pool.close()
        super().close()


class SoulSession(requests.Session):
    """A requests session on which a path such as "/health" reaches the soul."""

    def __init__(self, connect: Callable[[], socket.socket], port: int, get_timeout: Callable[[], float]) -> None:
        super().__init__()
        self.trust_env = False
        self.base_url = f"http://127.0.0.1:{port}"
        self._get_timeout = get_timeout
        self.headers["Connection"] = "close"
        self.adapters.clear()
        self.mount(self.base_url + "/", _SandboxAdapter(connect, port))

    def request(self, method: Any, url: Any, *arguments: Any, **options: Any) -> requests.Response:
        options.setdefault("timeout", self._get_timeout())
        if url.startswith("/"):
            url = self.base_url + url
        return super().request(method, url, *arguments, **options)
