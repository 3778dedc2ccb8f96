"""A temporary certificate authority that only the sandbox trusts. It is created when a soul first needs it."""

import hashlib
import threading
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path
lazy import ssl
lazy from ssl import SSLContext

lazy from cryptography import x509
lazy from cryptography.hazmat.primitives.asymmetric import ec
lazy from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
lazy from cryptography.hazmat.primitives.hashes import SHA256
lazy from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
lazy from cryptography.x509 import Certificate, ExtensionType, GeneralName

from verify.contract.values import LOOPBACK_HOST
from verify.sandbox.libc import create_memory_file

# The default trust stores of OpenSSL, GnuTLS and libcurl, on common distributions and when built from source.
_TRUST_BUNDLE_PATHS = (
    *("/etc/ssl/certs/ca-bundle.crt", "/etc/ssl/cert.pem", "/etc/ssl/ca-bundle.pem", "/usr/lib/ssl/cert.pem"),
    *("/etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/tls/cert.pem", "/usr/local/ssl/cert.pem"),
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
)
_TRUST_DIRECTORIES = ("/etc/ssl/certs", "/usr/lib/ssl/certs", "/etc/pki/tls/certs", "/usr/local/ssl/certs")
_BUNDLE_FILE_NAME = "ca-certificates.crt"
_AUTHORITY_NAME = "verify-soul-contract sandbox"  # in lower case, the form in which OpenSSL hashes a name
# The soul's wall clock can have any value.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_DER_HEADER_BYTES = 2  # the tag and length of a short SEQUENCE, which OpenSSL leaves out of a name's hash


class CertificateAuthority:
    """Issues the certificates of mock services. No private key is written to disk."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path_redirects = dict.fromkeys(_TRUST_BUNDLE_PATHS, str(directory / _BUNDLE_FILE_NAME))
        self.path_redirects |= dict.fromkeys(_TRUST_DIRECTORIES, str(directory))
        self._lock = threading.RLock()
        self._private_key: EllipticCurvePrivateKey | None = None
        self._contexts_by_host: dict[str, SSLContext] = {}

    def publish_certificate(self) -> EllipticCurvePrivateKey:
        """Write the root certificate to `directory` once, and return its private key.

        It is written as a bundle, and under the hashed name that OpenSSL looks up in a certificate directory.
        """
        with self._lock:
            if not self._private_key:
                private_key = _generate_private_key()
                certificate = _create_root_certificate(private_key)
                for file_name in (_BUNDLE_FILE_NAME, _get_hashed_file_name(certificate)):
                    (self.directory / file_name).write_bytes(certificate.public_bytes(Encoding.PEM))
                self._private_key = private_key
            return self._private_key

    def get_server_context(self, host: str) -> SSLContext:
        """Return a context whose certificate is for the name that the client sends by SNI, or else for `host`."""
        with self._lock:
            if host not in self._contexts_by_host:
                self._contexts_by_host[host] = self._create_server_context(host)
            return self._contexts_by_host[host]

    def _create_server_context(self, host: str) -> SSLContext:
        host_names = (host, "localhost", "::1") if host == LOOPBACK_HOST else (host,)
        alternative_names = x509.SubjectAlternativeName(map(_parse_general_name, host_names))
        key_usage = x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH])
        private_key = _generate_private_key()
        certificate = _create_certificate(
            "mock service", private_key, self.publish_certificate(), alternative_names, key_usage
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0
        context.sni_callback = lambda session, server_name, _: setattr(
            session, "context", self.get_server_context(server_name or host)
        )
        key_pem = private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        with create_memory_file("certificate", key_pem + certificate.public_bytes(Encoding.PEM)) as chain_file:
            context.load_cert_chain(f"/proc/self/fd/{chain_file.fileno()}")
        return context


def _generate_private_key() -> EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _parse_general_name(host: str) -> GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _get_hashed_file_name(certificate: Certificate) -> str:
    digest = hashlib.sha1(certificate.subject.public_bytes()[_DER_HEADER_BYTES:], usedforsecurity=False).digest()
    return f"{int.from_bytes(digest[:4], 'little'):08x}.0"


def _create_root_certificate(private_key: EllipticCurvePrivateKey) -> Certificate:
    key_usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(ca=True, path_length=0)
    return _create_certificate(_AUTHORITY_NAME, private_key, private_key, constraints, key_usage)


def _create_certificate(
    common_name: str,
    subject_key: EllipticCurvePrivateKey,
    issuer_key: EllipticCurvePrivateKey,
    *extensions: ExtensionType,
) -> Certificate:
    issuer = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _AUTHORITY_NAME)])
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    builder = x509.CertificateBuilder(issuer, subject, subject_key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(_VALID_FROM).not_valid_after(_VALID_UNTIL)
    subject_key_id = x509.SubjectKeyIdentifier.from_public_key(subject_key.public_key())
    issuer_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    for extension in (*extensions, subject_key_id, issuer_key_id):
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    return builder.sign(issuer_key, SHA256())
