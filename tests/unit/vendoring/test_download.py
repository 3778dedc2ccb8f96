import ssl
import threading
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.archives import make_tar_archive
from verify.base.errors import InputError
from verify.base.files import compute_sha256
from verify.vendoring import download
from verify.vendoring.source import read_runtime_source

FILES = {"el_runtime.c": b"int a;"}
ARCHIVE = make_tar_archive(FILES)
TOKEN = "s3cret-token"
AUTHORIZATION = f"Bearer {TOKEN}"
SUCCESS_RESPONSE = (200, {"Content-Encoding": "gzip"}, ARCHIVE)


@pytest.fixture(autouse=True)
def download_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("VERIFY_SOUL_TOKEN", TOKEN + "\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0, 0))


@pytest.fixture
def start_server():
    """Return a function that starts a loopback server.

    The server sends `responses` in order and then repeats the last. It records each request's Authorization header.
    """

    def start_loopback_server(*responses, certificate=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                response_index = min(len(server.authorizations), len(server.responses) - 1)
                status, headers, body = server.responses[response_index]
                server.authorizations.append(self.headers["Authorization"])
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = servers.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.responses = list(responses)
        server.authorizations = []
        scheme = "https" if certificate else "http"
        server.url = f"{scheme}://127.0.0.1:{server.server_port}/el.tgz"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.callback(server.shutdown)
        return server

    with ExitStack() as servers:
        yield start_loopback_server


def download_runtime(url):
    return read_runtime_source(url, compute_sha256(ARCHIVE))


def create_redirect(location):
    return 302, {"Location": location}, b""


def test_download_retries_after_503_and_truncated_body(start_server):
    server = start_server((503, {}, b""), (200, {"Content-Length": len(ARCHIVE)}, ARCHIVE[:9]), SUCCESS_RESPONSE)
    assert download_runtime(server.url) == FILES
    assert server.authorizations == [AUTHORIZATION] * 3


def test_download_omits_token_from_first_cross_origin_redirect_onward(start_server):
    origin_server = start_server()
    other_server = start_server(create_redirect(origin_server.url))
    origin_server.responses += [create_redirect("/moved"), create_redirect(other_server.url), SUCCESS_RESPONSE]
    assert download_runtime(origin_server.url) == FILES
    assert (origin_server.authorizations, other_server.authorizations) == ([AUTHORIZATION, AUTHORIZATION, None], [None])


def test_download_sends_no_token_to_proxy_or_over_remote_http(start_server, monkeypatch):
    proxy = start_server(SUCCESS_RESPONSE)
    server = start_server(SUCCESS_RESPONSE)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/el.tgz"))
    assert download_runtime(server.url) == FILES
    assert (proxy.authorizations, server.authorizations) == ([], [AUTHORIZATION])
    monkeypatch.setattr(download, "_LOOPBACK_HOSTS", ())  # the same server is then treated as a remote host
    assert download_runtime(server.url) == FILES
    assert proxy.authorizations == [None]


def write_self_signed_certificate(pem_file):
    """Write a certificate for 127.0.0.1, followed by its private key."""
    key = ec.generate_private_key(ec.SECP256R1())
    valid_from = datetime.now(UTC) - timedelta(days=1)
    valid_until = valid_from + timedelta(days=2)
    name = x509.Name.from_rfc4514_string("CN=test")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, valid_from, valid_until)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    pem_file.write_bytes(certificate.public_bytes(pem) + private_key)


def test_download_verifies_tls_and_omits_token_after_redirect_to_http(start_server, tmp_path, monkeypatch):
    write_self_signed_certificate(tmp_path / "pem")
    http_server = start_server(SUCCESS_RESPONSE)
    https_server = start_server(create_redirect(http_server.url), certificate=tmp_path / "pem")
    with pytest.raises(InputError, match="TLS failed"):
        download_runtime(https_server.url)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "pem"))
    assert download_runtime(https_server.url) == FILES
    assert (https_server.authorizations, http_server.authorizations) == ([AUTHORIZATION], [None])


@pytest.mark.parametrize(
    ("response", "expected_message", "expected_request_count"),
    [
        ((401, {}, TOKEN.encode()), "HTTP 401; VERIFY_SOUL_TOKEN was sent", 1),
        ((500, {}, b""), r"HTTP 500 \(4 attempts\)", 4),
        (create_redirect(f"/again?{TOKEN}"), "redirects more than 10", 11),
        (create_redirect(f"file:///{TOKEN}"), "not a valid http or https URL", 1),
        ((200, {}, bytes(2000)), "it has more than", 1),
    ],
    ids=range(5),
)
def test_download_error_states_cause_without_secrets(
    start_server, monkeypatch, response, expected_message, expected_request_count
):
    monkeypatch.setattr(download, "MAX_ARCHIVE_BYTES", 1000)
    server = start_server(response)
    with pytest.raises(InputError, match=expected_message) as raised:
        download_runtime(server.url.replace("://", f"://user:{TOKEN}@") + f"?key={TOKEN}")
    assert TOKEN not in str(raised.value)
    assert len(server.authorizations) == expected_request_count


def test_download_rejects_invalid_input_before_any_request(start_server, monkeypatch):
    server = start_server(SUCCESS_RESPONSE)
    with pytest.raises(InputError, match="needs --sha256"):
        read_runtime_source(server.url, None)
    for path in ("releases/latest/el.tgz", "el-latest.tgz"):
        with pytest.raises(InputError, match="changes over time"):
            download_runtime(server.url.replace("el.tgz", path))
    monkeypatch.setenv("VERIFY_SOUL_TOKEN", f"{TOKEN}\nX: y")
    with pytest.raises(InputError, match="the token alone") as raised:
        download_runtime(server.url)
    assert TOKEN not in str(raised.value)
    assert server.authorizations == []
