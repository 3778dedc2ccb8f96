"""Download an archive.

Invariants:
- The token is sent only to the origin of the user's URL, and only over https or to a loopback host. After a redirect
  to another origin it is never sent again, even if a later redirect returns.
- No message contains the token, or the URL's credentials or query string.
"""

import os
import re
import time
from functools import partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

import requests
from urllib3.exceptions import HTTPError

from verify.base.errors import InputError
from verify.vendoring.archive import MAX_ARCHIVE_BYTES

TOKEN_VARIABLE = "VERIFY_SOUL_TOKEN"
RETRY_DELAYS_SECONDS = (0.5, 1, 2)
MAX_REDIRECT_COUNT = 10
_SOCKET_TIMEOUT_SECONDS = 30  # to connect, and for each read
_BODY_TIMEOUT_SECONDS = 600  # for the whole body, which a slow server could otherwise send indefinitely
_CHUNK_BYTES = 1 << 20
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_AUTHORIZATION_STATUSES = (401, 403, 404)  # some hosts answer 404 for a private file
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class _Origin(NamedTuple):
    scheme: str
    host: str | None
    port: int | None


class _TransientError(Exception):
    """A failure that a retry may resolve."""


class _NonRedirectingSession(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Disable the redirect handling of requests. `_attempt_download` follows each redirect itself."""


def redact_url(url: str) -> str:
    """Return `url` without its credentials, query string and fragment, any of which can contain a secret."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0])


def download_archive(url: str) -> bytes:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch("[!-~]*", token):
        raise InputError(f"{TOKEN_VARIABLE} has a space, or a character that is not ASCII; set it to the token alone")
    # `from None` drops the original exception, whose message may contain the full URL.
    for retry_delay in (*RETRY_DELAYS_SECONDS, 0):
        try:
            return _attempt_download(url, token)
        except _TransientError as error:
            reason = str(error)
        except requests.exceptions.SSLError:
            raise _create_download_error(url, "TLS failed; for a private CA, set REQUESTS_CA_BUNDLE") from None
        except ValueError:
            raise _create_download_error(url, "it, or a redirect from it, is not a valid http or https URL") from None
        except OSError, HTTPError:
            reason = "the connection failed, timed out or closed early"
        time.sleep(retry_delay)
    raise _create_download_error(url, f"{reason} ({len(RETRY_DELAYS_SECONDS) + 1} attempts)")


def _attempt_download(url: str, token: str) -> bytes:
    origin = _parse_origin(url)
    sends_token = bool(token) and (origin.scheme == "https" or origin.host in _LOOPBACK_HOSTS)
    current_url = url
    with _NonRedirectingSession() as session:
        for _ in range(MAX_REDIRECT_COUNT + 1):
            if _parse_origin(current_url) != origin:
                sends_token = False
            with _send_request(session, current_url, token if sends_token else None) as response:
                if not response.is_redirect:
                    _require_success(url, response.status_code, has_token=bool(token), sent_token=sends_token)
                    return _read_body(url, response)
                current_url = urljoin(current_url, response.headers["Location"])
    raise _create_download_error(url, f"it redirects more than {MAX_REDIRECT_COUNT} times")


def _send_request(session: requests.Session, url: str, token: str | None) -> requests.Response:
    proxies = None  # use those of the environment
    if _parse_origin(url).host in _LOOPBACK_HOSTS:
        proxies = dict.fromkeys(("http", "https", "all"), "")  # connect directly
    return session.get(
        url,
        auth=partial(_add_bearer_token, token) if token else None,
        headers={"Accept": "application/octet-stream, */*", "Accept-Encoding": "identity"},
        proxies=proxies,
        stream=True,
        allow_redirects=False,
        timeout=_SOCKET_TIMEOUT_SECONDS,
    )


def _add_bearer_token(token: str, request: requests.PreparedRequest) -> requests.PreparedRequest:
    request.headers["Authorization"] = f"Bearer {token}"
    return request


def _require_success(url: str, status: int, *, has_token: bool, sent_token: bool) -> None:
    if status == HTTPStatus.OK:
        return
    if status in _TRANSIENT_STATUSES:
        raise _TransientError(f"HTTP {status}")
    if status not in _AUTHORIZATION_STATUSES:
        raise _create_download_error(url, f"HTTP {status}")
    if sent_token:
        token_status = "was sent"
    elif has_token:
        token_status = "is sent only over https, and only to the URL's own host"
    else:
        token_status = "is not set"
    raise _create_download_error(url, f"HTTP {status}; {TOKEN_VARIABLE} {token_status}")


def _read_body(url: str, response: requests.Response) -> bytes:
    """Return the body undecoded: the digest is of the file, even if the server labels a .tar.gz as gzip-encoded."""
    body = bytearray()
    deadline = time.monotonic() + _BODY_TIMEOUT_SECONDS
    while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=False):
        body += chunk
        if len(body) > MAX_ARCHIVE_BYTES:
            raise _create_download_error(url, f"it has more than {MAX_ARCHIVE_BYTES >> 20} MiB")
        if time.monotonic() > deadline:
            raise _create_download_error(url, f"it took more than {_BODY_TIMEOUT_SECONDS} s")
    return bytes(body)


def _parse_origin(url: str) -> _Origin:
    """Return the origin of `url` as requests normalizes it, since that determines where the request is sent."""
    parts = urlsplit(requests.Request("GET", url).prepare().url or "")
    return _Origin(parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme))


def _create_download_error(url: str, reason: str) -> InputError:
    return InputError(f"{redact_url(url)}: cannot download it: {reason}")
