"""Request validation and model metadata of Ollama's HTTP API, with its OpenAI-compatible routes."""

import hashlib
import json
import re
from http import HTTPStatus
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from verify.services.interface import ServiceRequest, ServiceResponse

EMBEDDING_MODELS = (
    *("nomic-embed-text", "mxbai-embed-large", "all-minilm", "bge-m3", "bge-large", "snowflake-arctic-embed"),
    *("snowflake-arctic-embed2", "paraphrase-multilingual", "granite-embedding", "embeddinggemma", "qwen3-embedding"),
    *("text-embedding-3-small", "text-embedding-3-large", "text-embedding-ada-002"),
)
COMPLETION_PATHS = ("/api/generate", "/api/chat")
OPENAI_EMBEDDING_PATHS = ("/v1/embeddings", "/embeddings")
_OPENAI_MODEL_PREFIX = "text-embedding-"
_MAX_OPENAI_INPUT_COUNT = 2048
_MODEL_NAME = re.compile(r"[\w.:/@-]+", re.ASCII)
_ZERO_DURATION = re.compile(r"0+(\.0*)?(ns|us|ms|s|m|h)?")
_TIMESTAMP = "2025-01-01T00:00:00Z"
_MODEL_BYTES = 256 << 20


class RequestError(Exception):
    """A request that the real server rejects."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status

    def build_response(self, path: str) -> ServiceResponse:
        if path not in OPENAI_EMBEDDING_PATHS:
            return ServiceResponse.from_json({"error": str(self)}, self.status)
        error_type = "not_found_error" if self.status == HTTPStatus.NOT_FOUND else "invalid_request_error"
        return ServiceResponse.from_json(
            {"error": {"message": str(self), "type": error_type, "param": None, "code": None}}, self.status
        )


class ModelBody(Struct):
    """The body of /api/show and /api/pull."""

    model: str = ""
    name: str = ""
    stream: bool = True


class _InferenceBody(Struct):
    model: str = ""
    keep_alive: str | float | None = None
    options: dict[str, Any] = {}


class PromptBody(_InferenceBody):
    """The body of /api/embeddings and /api/generate."""

    prompt: str = ""


class _ChatBody(_InferenceBody):
    messages: list[dict[str, Any]] = []


class EmbedBody(_InferenceBody):
    """The body of /api/embed."""

    input: Any = None
    truncate: bool = True
    dimensions: int | None = None


class OpenAiBody(Struct):
    """The body of /v1/embeddings."""

    model: str = ""
    input: Any = None
    encoding_format: str = ""
    dimensions: int | None = None


def parse_body[Body: Struct](request: ServiceRequest, body_type: type[Body]) -> Body:
    """Decode as Go's encoding/json does: strict syntax, case-insensitive keys, null as absent, trailing data unread."""
    text = request.body.decode(errors="replace").lstrip(" \t\r\n")
    if not text:
        raise RequestError("missing request body")
    try:
        value, _ = json.JSONDecoder(parse_constant=_reject_constant).raw_decode(text)
        if isinstance(value, dict):
            value = {key.lower(): item for key, item in value.items() if item is not None}
        return msgspec.convert({} if value is None else value, body_type)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise RequestError(f"invalid request body: {error}") from error


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def validate_model(model: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
    """Raise RequestError with `status`, which differs by route, if `model` is empty or malformed."""
    if not _MODEL_NAME.fullmatch(model):
        message = f"model '{model}' not found" if status == HTTPStatus.NOT_FOUND else "model is required"
        raise RequestError(message, status)


def parse_input(value: object) -> list[str]:
    """Return the texts in the `input` of /api/embed. A request without any only loads the model."""
    if value is None or value == "":
        return []
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError("invalid input type")
    return texts


def parse_openai_input(body: OpenAiBody) -> list[str]:
    """Return the texts in `body`. OpenAI's models follow OpenAI's rules, and all other models follow Ollama's."""
    if body.input is None or body.input == []:
        raise RequestError("invalid input")
    items = body.input if isinstance(body.input, list) else [body.input]
    if not body.model.startswith(_OPENAI_MODEL_PREFIX):
        return parse_input(items)
    if body.dimensions is not None and body.dimensions < 1:
        raise RequestError("dimensions must be at least 1")
    return _parse_texts_or_tokens(items)


def _parse_texts_or_tokens(items: list[Any]) -> list[str]:
    if _is_token_list(items):
        return [str(items)]
    if "" in items or len(items) > _MAX_OPENAI_INPUT_COUNT:
        raise RequestError(f"input must have 1 to {_MAX_OPENAI_INPUT_COUNT} items, and no empty string")
    return list(map(str, items)) if all(map(_is_token_list, items)) else parse_input(items)


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def answer_preload(request: ServiceRequest) -> ServiceResponse | None:
    """Answer a POST to one of COMPLETION_PATHS that only loads or unloads a model. Return None for a completion."""
    path = request.path.rstrip("/")
    if request.method != "POST" or path not in COMPLETION_PATHS:
        return None
    try:
        return _preload_chat(request) if path == "/api/chat" else _preload_generate(request)
    except RequestError as error:
        return error.build_response(path)


def _preload_generate(request: ServiceRequest) -> ServiceResponse | None:
    body = parse_body(request, PromptBody)
    validate_model(body.model, HTTPStatus.NOT_FOUND)
    return None if body.prompt else _load_model(body, "generate", {"response": ""})


def _preload_chat(request: ServiceRequest) -> ServiceResponse | None:
    body = parse_body(request, _ChatBody)
    validate_model(body.model)
    return None if body.messages else _load_model(body, "chat", {"message": {"role": "assistant", "content": ""}})


def _load_model(body: _InferenceBody, operation: str, empty_output: dict[str, Any]) -> ServiceResponse:
    is_unload = _ZERO_DURATION.fullmatch(str(body.keep_alive))
    if not is_unload and body.model.partition(":")[0] in EMBEDDING_MODELS:
        raise RequestError(f'"{body.model}" does not support {operation}')
    done_reason = "unload" if is_unload else "load"
    return ServiceResponse.from_json(
        {"model": body.model, "created_at": _TIMESTAMP, **empty_output, "done": True, "done_reason": done_reason}
    )


def describe_model(name: str) -> dict[str, Any]:
    """Return the entry of /api/tags for the model `name`."""
    return {
        "name": name,
        "model": name,
        "modified_at": _TIMESTAMP,
        "size": _MODEL_BYTES,
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "details": {"format": "gguf", "family": "bert", "families": ["bert"]},
        "capabilities": ["embedding"],
    }


def describe_openai_model(name: str) -> dict[str, Any]:
    """Return the entry of /v1/models for the model `name`."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "library"}
