"""Write and read the JSON files of measurements. Each has a kind, a format version and a seal (its SHA-256)."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from verify.base.errors import InputError
from verify.base.files import compute_sha256, read_text, wrap_file_errors
from verify.report.json import format_safe_json

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2 << 30


def render_sealed_document(kind: str, value: Struct) -> str:
    document = {"format": FORMAT_VERSION, "kind": kind} | msgspec.to_builtins(value)
    return format_safe_json(document | {"seal": _compute_seal(document)})


def load_sealed_document[T: Struct](path: Path, kind: str, model: type[T]) -> T:
    with wrap_file_errors(path, "read"):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: a {kind} may have at most {MAX_FILE_BYTES >> 30} GiB")
    try:
        # Unlike msgspec, the standard parser accepts a node id with bytes that are not UTF-8.
        document = json.loads(read_text(path))
        if not isinstance(document, dict) or document.get("kind") != kind:
            raise InputError(f"{path}: not a {kind}")
        if document.get("format") != FORMAT_VERSION:
            raise InputError(f"{path}: its format is {document.get('format')!r}; this version reads {FORMAT_VERSION}")
        if document.pop("seal", None) != _compute_seal(document):
            raise InputError(f"{path}: the seal does not match: the file was changed after it was written")
        return msgspec.convert(document, model)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{path}: not a {kind}: {error}") from error


def _compute_seal(document: dict[str, Any]) -> str:
    return compute_sha256(json.dumps(document, sort_keys=True).encode())
