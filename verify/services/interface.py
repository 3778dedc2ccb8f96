"""The interface of a mock service: a function from a request to an optional response."""

import json
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

from verify.store.snapshot import StoreParseError, parse_json

JSON_CONTENT_TYPE = "application/json"


class ServiceRequest(Struct, frozen=True):
    method: str
    target: str
    body: bytes

    @property
    def path(self) -> str:
        return unquote(self.target.partition("?")[0], errors="surrogateescape")

    @property
    def json_object(self) -> dict[str, Any] | None:
        """The parsed body, or None if it is not a JSON object."""
        try:
            value = parse_json(self.body)
        except StoreParseError:
            return None
        return value if isinstance(value, dict) else None

    @property
    def parameters(self) -> dict[str, Any]:
        """The query parameters, overridden by the fields of the body if it is a JSON object."""
        query = dict(parse_qsl(self.target.partition("?")[2], errors="surrogateescape"))
        return query | (self.json_object or {})


class ServiceResponse(Struct, frozen=True):
    status: int
    body: bytes
    content_type: str = JSON_CONTENT_TYPE
    headers: Mapping[str, str] = frozendict()  # other than Content-Type and the framing headers

    @classmethod
    def from_json(cls, value: object, status: int = 200) -> ServiceResponse:
        # Compact, as real servers write it: a C runtime may search for the exact text `"embedding":[`.
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
        try:
            return cls(status, text.encode(errors="surrogateescape"))
        except UnicodeEncodeError:
            return cls(status, text.encode(errors="backslashreplace"))


# Returns None for an unsupported request, which the gate reports as unanswered.
ServiceHandler = Callable[[ServiceRequest], ServiceResponse | None]
