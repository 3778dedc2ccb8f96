"""Serve real embeddings to a measurement: relay requests to the contract's server and record them, or replay them.

Requests are relayed unchanged, so the soul chooses its own protocol and model. Only requests for embeddings and for the
server's metadata are relayed: a soul cannot use the relay to manage the server's models.
"""

import base64
import math
import re
import struct
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from msgspec import Struct
lazy import requests
lazy from urllib3.exceptions import HTTPError

from verify.base.errors import InputError
from verify.base.files import compute_sha256, write_atomically
from verify.contract.model import Contract
from verify.evaluation.sealed_files import load_sealed_document, render_sealed_document
from verify.report.destination import ReportDestination, prepare_destinations
from verify.services.interface import ServiceRequest, ServiceResponse
from verify.services.ollama import answer_preload
from verify.store.snapshot import StoreParseError, parse_json

RELAY_TIMEOUT_SECONDS = 120
MAX_REPLY_BYTES = 64 << 20
_READ_CHUNK_BYTES = 1 << 20
_DOCUMENT_KIND = "recording of embeddings"
_EMBEDDING_ROUTE = re.compile(r"POST (/[\w-]+)*/embed(dings?)?/?", re.ASCII)
_METADATA_ROUTE = re.compile(
    r"POST /api/show/?|(GET|HEAD) (/health|/api/(tags|ps|version)|(/v1)?/models(/\w([\w.:-]|%3[Aa])*)*)?/?", re.ASCII
)
_NON_TEXT_FIELDS = frozenset({"model", "keep_alive", "options", "truncate", "dimensions", "encoding_format"})
_MAX_SAME_MODEL_DISTANCE = 0.05  # relative to the vector's norm; hardware differences are far smaller
_RECORDING_REMEDY = "start the embedding server and run this command with --record"


class EmbeddingRecording(Struct, frozen=True):
    replies: dict[str, str]  # by the SHA-256 of the request, so that the file contains no memory text


class EmbeddingUnavailableError(Exception):
    """The soul's request cannot be answered with a real embedding. The message gives the reason."""


class EmbeddingProxy:
    """A context manager that all boots of one command share. It saves new replies on exit, even after a failure."""

    def __init__(self, contract: Contract, record: bool) -> None:
        server = contract.recall.embedder if contract.recall else None
        if record and not server:
            raise InputError(f"{contract.file}: --record needs a [recall.embedder] table with the server's `url`")
        self.is_recording = record
        self._server_url = server.url.rstrip("/") if server else ""
        self._recording_file = contract.root / server.recording if server else None
        self._replies = _open_recording(self._recording_file, record) if self._recording_file else {}
        self._loaded_keys = frozenset(self._replies)
        self._lock = threading.Lock()
        self._is_model_checked = False
        self._has_model_changed = False
        self._relay_failure = ""  # the first error message; no request is relayed after it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._recording_file and len(self._replies) > len(self._loaded_keys) and not self._has_model_changed:
            recording = EmbeddingRecording(dict(sorted(self._replies.items())))
            write_atomically(self._recording_file, render_sealed_document(_DOCUMENT_KIND, recording).encode())

    @property
    def recording_digest(self) -> str | None:
        return compute_sha256(repr(sorted(self._replies.items())).encode()) if self._recording_file else None

    def handle_request(self, request: ServiceRequest) -> ServiceResponse:
        if preload_reply := answer_preload(request):  # not relayed, because it would load a model on the server
            return preload_reply
        if not self._recording_file:
            raise EmbeddingUnavailableError(
                "the soul asked for embeddings, and the gate's worst-case vectors cannot measure quality; "
                "name your own server in [recall.embedder]"
            )
        request_line = f"{request.method} {request.target}"
        if not (_EMBEDDING_ROUTE.fullmatch(request_line) or _METADATA_ROUTE.fullmatch(request_line)):
            raise EmbeddingUnavailableError(
                f"the soul sent the embedder {request.method} {request.path}, which is not relayed"
            )
        key = compute_sha256(f"{request_line}\n".encode() + request.body)
        with self._lock:
            if self.is_recording:
                self._record_reply(key, request)
            if key not in self._replies:
                raise EmbeddingUnavailableError(
                    f"{self._recording_file.name} lacks a reply that the soul needs; {_RECORDING_REMEDY}"
                )
            return ServiceResponse(HTTPStatus.OK, self._replies[key].encode())

    def _record_reply(self, key: str, request: ServiceRequest) -> None:
        if self._relay_failure:
            raise EmbeddingUnavailableError(self._relay_failure)
        try:
            if key not in self._replies:
                self._replies[key] = self._relay_request(request)
            elif key in self._loaded_keys and not self._is_model_checked and _expects_vectors(request):
                self._is_model_checked = True
                self._has_model_changed = not _is_same_model(self._replies[key], self._relay_request(request))
                if self._has_model_changed:
                    raise EmbeddingUnavailableError(
                        "the server's vectors are not those recorded; delete the recording first"
                    )
        except EmbeddingUnavailableError as error:
            self._relay_failure = str(error)
            raise

    def _relay_request(self, request: ServiceRequest) -> str:
        server_name = f"the embedding server at {self._server_url}"
        deadline = time.monotonic() + RELAY_TIMEOUT_SECONDS
        try:
            with requests.Session() as session:
                session.trust_env = False
                with session.request(
                    request.method,
                    self._server_url + request.target,
                    data=request.body,
                    headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
                    timeout=RELAY_TIMEOUT_SECONDS,
                    allow_redirects=False,
                    stream=True,
                ) as response:
                    body = _read_response_body(response, server_name, deadline)
        except (requests.RequestException, HTTPError, OSError) as error:
            raise EmbeddingUnavailableError(f"{server_name} sent no complete reply ({type(error).__name__})") from error
        text = body.decode(errors="replace")
        if _expects_vectors(request) and not _parse_vectors(text):
            raise EmbeddingUnavailableError(f"{server_name} answered without a vector")
        return text


def _open_recording(file: Path, is_recording: bool) -> dict[str, str]:
    """Return the replies in `file`. A missing file is an error unless `is_recording`; then it must be writable."""
    if file.exists():
        return load_sealed_document(file, _DOCUMENT_KIND, EmbeddingRecording).replies
    if not is_recording:
        raise InputError(f"{file}: nothing has been recorded yet; {_RECORDING_REMEDY}")
    prepare_destinations([ReportDestination(_DOCUMENT_KIND, file)])
    return {}


def _read_response_body(response: requests.Response, server_name: str, deadline: float) -> bytearray:
    if response.status_code != HTTPStatus.OK:
        raise EmbeddingUnavailableError(f"{server_name} answered with status {response.status_code}, expected 200")
    body = bytearray()
    while chunk := response.raw.read1(_READ_CHUNK_BYTES, decode_content=True):
        body += chunk
        if len(body) > MAX_REPLY_BYTES or time.monotonic() > deadline:
            raise EmbeddingUnavailableError(
                f"{server_name} sent a reply that exceeded {MAX_REPLY_BYTES >> 20} MiB or {RELAY_TIMEOUT_SECONDS} s"
            )
    return body


def _expects_vectors(request: ServiceRequest) -> bool:
    """Return whether the reply must have a vector. Ollama returns none without text, and only loads the model."""
    if not _EMBEDDING_ROUTE.fullmatch(f"{request.method} {request.target}"):
        return False
    fields = request.json_object
    return fields is None or any(value for name, value in fields.items() if name not in _NON_TEXT_FIELDS)


def _parse_vectors(reply_text: str) -> list[list[float]]:
    try:
        return list(_find_vectors(parse_json(reply_text.encode())))
    except StoreParseError, ValueError, OverflowError, RecursionError, struct.error:
        return []


def _find_vectors(value: Any) -> Iterator[list[float]]:
    """Yield each array of numbers in `value`, and each `embedding` that is base64 of little-endian float32 values."""
    match value:
        case {"embedding": str(encoded)} if encoded:
            yield [number for (number,) in struct.iter_unpack("<f", base64.b64decode(encoded, validate=True))]
        case [_, _, *_] if all(type(item) in (int, float) for item in value):
            yield list(map(float, value))
        case dict():
            for item in value.values():
                yield from _find_vectors(item)
        case list():
            for item in value:
                yield from _find_vectors(item)


def _is_same_model(recorded_reply: str, current_reply: str) -> bool:
    recorded_vectors = _parse_vectors(recorded_reply)
    current_vectors = _parse_vectors(current_reply)
    if list(map(len, recorded_vectors)) != list(map(len, current_vectors)):
        return False
    return all(
        math.dist(recorded, current) <= _MAX_SAME_MODEL_DISTANCE * math.hypot(*recorded)
        for recorded, current in zip(recorded_vectors, current_vectors, strict=True)
    )
