"""A mock embedding server for Ollama's and OpenAI's protocols, and the worst-case vectors that it returns."""

import base64
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from http import HTTPStatus
from itertools import islice
from typing import Any
from zlib import crc32

import msgspec

from verify.runtime.nodes import Node
from verify.services import ollama
from verify.services.interface import ServiceRequest, ServiceResponse
from verify.store.snapshot import Store

_WORD_PATTERN = re.compile(r"[A-Za-z][\w./:-]{1,99}", re.ASCII)
# Matches a known model family, `name:tag`, or hyphenated lower-case words and versions.
_MODEL_NAME_PATTERN = re.compile(
    r"(?i:.*(embed|minilm|mpnet|bert|\b(bge|gte|e5)\b).*)|[\w./-]+:(latest|v?\d[\w.-]*)|([\w-]+/)?[a-z\d.]+(-[\w.]+)+"
)
_NUMBER_LIST_PATTERN = re.compile(r"[-\[ ]*\d[-+\d.e]*[ ,]")
_MAX_DIMENSIONS = 65536  # a larger `dimensions` is ignored, which bounds the size of a response
_VERSION_RESPONSE = {"version": "0.12.0"}
_CONTEXT_LENGTH = 8192
_MIN_VECTOR_LENGTH = 8  # a shorter list of numbers is not treated as an embedding
_MAX_SAMPLED_VECTOR_COUNT = 16  # bounds the cost of finding the centre of a large store
_MAX_SEARCH_DEPTH = 2  # the levels of nested lists and objects that are searched for embeddings
_OFFSET_RADIUS = 0.05  # from the unit centre vector, so any two results have a cosine similarity above 0.99
_DIRECTION_COUNT = 64  # the number of distinct vectors
_ROUNDING_SCALE = 1e6  # six decimal places

EmbedFunction = Callable[[str], Sequence[float]]


class MockEmbeddingServer:
    """Serves any requested model. `model_name_candidates` are texts that may name one; they are read lazily."""

    def __init__(self, embed: EmbedFunction, model_name_candidates: Iterable[str] = ()) -> None:
        self._embed = embed
        self._model_name_candidates = model_name_candidates
        self.has_received_request = False
        self.served_vector_count = 0

    @cached_property
    def _models(self) -> list[str]:
        models = list(ollama.EMBEDDING_MODELS)
        for text in self._model_name_candidates:
            models += [
                word for word in _WORD_PATTERN.findall(text) if "//" not in word and _MODEL_NAME_PATTERN.fullmatch(word)
            ]
        tagged_models = [f"{model}:latest" for model in models if ":" not in model]
        return list(dict.fromkeys(models + tagged_models))

    def __call__(self, request: ServiceRequest) -> ServiceResponse | None:
        path = request.path.rstrip("/")
        if path in ollama.COMPLETION_PATHS:
            return ollama.answer_preload(request)
        self.has_received_request = True
        if request.method in ("GET", "HEAD"):
            return self._get_metadata(path)
        handlers = {
            "/api/show": self._show_model,
            "/api/pull": self._pull_model,
            "/api/embeddings": self._embed_prompt,
            "/api/embed": self._embed_input,
            **dict.fromkeys(ollama.OPENAI_EMBEDDING_PATHS, self._embed_openai_input),
        }
        if request.method != "POST" or path not in handlers:
            return None
        try:
            return handlers[path](request)
        except ollama.RequestError as error:
            return error.build_response(path)

    def _get_metadata(self, path: str) -> ServiceResponse | None:
        match path:
            case "":
                return ServiceResponse(HTTPStatus.OK, b"Ollama is running", "text/plain; charset=utf-8")
            case "/health":
                return ServiceResponse.from_json({"status": "ok"})
            case "/api/version":
                return ServiceResponse.from_json(_VERSION_RESPONSE)
            case "/api/tags" | "/api/ps":
                return ServiceResponse.from_json({"models": list(map(ollama.describe_model, self._models))})
            case "/v1/models" | "/models":
                return ServiceResponse.from_json(
                    {"object": "list", "data": list(map(ollama.describe_openai_model, self._models))}
                )
        if path.startswith("/v1/models/"):
            return ServiceResponse.from_json(ollama.describe_openai_model(path.removeprefix("/v1/models/")))
        return None

    def _show_model(self, request: ServiceRequest) -> ServiceResponse:
        body = ollama.parse_body(request, ollama.ModelBody)
        model = body.model or body.name
        ollama.validate_model(model)
        model_info = {
            "general.architecture": "bert",
            "bert.embedding_length": len(self._embed("")),
            "bert.context_length": _CONTEXT_LENGTH,
        }
        return ServiceResponse.from_json(ollama.describe_model(model) | {"model_info": model_info})

    def _pull_model(self, request: ServiceRequest) -> ServiceResponse:
        body = ollama.parse_body(request, ollama.ModelBody)
        ollama.validate_model(body.model or body.name)
        response = ServiceResponse.from_json({"status": "success"})
        if body.stream:
            return ServiceResponse(HTTPStatus.OK, response.body + b"\n", "application/x-ndjson")
        return response

    def _embed_prompt(self, request: ServiceRequest) -> ServiceResponse:
        body = ollama.parse_body(request, ollama.PromptBody)
        ollama.validate_model(body.model)
        return _build_vector_response({"embedding": self._embed_texts([body.prompt])[0] if body.prompt else []})

    def _embed_input(self, request: ServiceRequest) -> ServiceResponse:
        body = ollama.parse_body(request, ollama.EmbedBody)
        ollama.validate_model(body.model, HTTPStatus.NOT_FOUND)
        vectors = self._embed_texts(ollama.parse_input(body.input), body.dimensions)
        return _build_vector_response({"model": body.model, "embeddings": vectors})

    def _embed_openai_input(self, request: ServiceRequest) -> ServiceResponse:
        body = ollama.parse_body(request, ollama.OpenAiBody)
        encoding = body.encoding_format.lower()
        if encoding not in ("", "float", "base64"):
            raise ollama.RequestError("encoding_format must be 'float' or 'base64'")
        texts = ollama.parse_openai_input(body)
        ollama.validate_model(body.model, HTTPStatus.NOT_FOUND)
        data = []
        for index, vector in enumerate(self._embed_texts(texts, body.dimensions)):
            embedding = _encode_base64(vector) if encoding == "base64" else vector
            data.append({"object": "embedding", "embedding": embedding, "index": index})
        usage = {"prompt_tokens": len(data), "total_tokens": len(data)}
        return _build_vector_response({"object": "list", "data": data, "model": body.model, "usage": usage})

    def _embed_texts(self, texts: list[str], dimensions: int | None = None) -> list[Sequence[float]]:
        self.served_vector_count += len(texts)
        return [_resize_vector(self._embed(text), dimensions) for text in texts]


def _build_vector_response(value: dict[str, object]) -> ServiceResponse:
    """Encode `value` with msgspec, which formats floats several times faster than `ServiceResponse.from_json`."""
    return ServiceResponse(HTTPStatus.OK, msgspec.json.encode(value))


def _resize_vector(vector: Sequence[float], dimensions: int | None) -> Sequence[float]:
    """Truncate or zero-pad `vector` to `dimensions` and normalize it again, as a real server does."""
    if dimensions is None or not 0 < dimensions <= _MAX_DIMENSIONS or dimensions == len(vector):
        return vector
    padding = [0.0] * (dimensions - len(vector))
    return _round_vector(_normalize_vector([*vector[:dimensions], *padding]))


def create_worst_case_embedder(dimensions: int, store: Store, is_expendable: Callable[[Node], bool]) -> EmbedFunction:
    """Return a function that embeds every text close to every other, and to the vectors in `store` if it has any.

    The vectors differ only by an angle in one plane, so many stay close for a runtime that subtracts their mean.
    """
    centre = _select_centre_vector(_sample_stored_vectors(store, is_expendable), dimensions)
    vectors_by_direction: dict[int, list[float]] = {}

    def embed_text(text: str) -> list[float]:
        direction = crc32(text.encode(errors="replace")) % _DIRECTION_COUNT
        if direction not in vectors_by_direction:
            angle = math.tau * direction / _DIRECTION_COUNT
            vector = list(centre)
            vector[0] += _OFFSET_RADIUS * math.cos(angle)
            vector[1] += _OFFSET_RADIUS * math.sin(angle)
            vectors_by_direction[direction] = _round_vector(_normalize_vector(vector))
        return vectors_by_direction[direction]

    return embed_text


def _sample_stored_vectors(store: Store, is_expendable: Callable[[Node], bool]) -> list[list[float]]:
    """Return unit vectors of equal length from the nodes of `store`, or from its tables if the nodes have none."""
    vectors = list(islice(_iter_node_vectors(store.nodes, is_expendable), _MAX_SAMPLED_VECTOR_COUNT))
    if not vectors:
        vectors = list(_iter_vectors(store.tables.values()))
    stride = len(vectors) // _MAX_SAMPLED_VECTOR_COUNT + 1
    return [_normalize_vector(vector) for vector in vectors[::stride] if len(vector) == len(vectors[0])]


def _iter_node_vectors(nodes: Sequence[Node], is_expendable: Callable[[Node], bool]) -> Iterator[list[float]]:
    """Yield the vectors of the `nodes` that are not expendable, in strides, so that the first few span the store."""
    stride = len(nodes) // _MAX_SAMPLED_VECTOR_COUNT + 1
    for start in range(stride):
        for node in nodes[start::stride]:
            yield from (vector for vector in _iter_vectors(node.values()) if not is_expendable(node))


def _select_centre_vector(sample: list[list[float]], dimensions: int) -> list[float]:
    """Return the vector of `sample` that is closest to its mean, or a uniform one of `dimensions` if it is empty."""
    if not sample:
        return _normalize_vector([1.0] * dimensions)
    total = [sum(column) for column in zip(*sample, strict=True)]
    return max(sample, key=lambda vector: sum(map(float.__mul__, vector, total, strict=False)))


def _iter_vectors(values: Iterable[Any], remaining_depth: int = _MAX_SEARCH_DEPTH) -> Iterator[list[float]]:
    """Yield the embeddings in `values`: lists of numbers, and texts that contain such a list."""
    for value in values:
        if type(value) is str and _NUMBER_LIST_PATTERN.match(value):
            value = value.strip("[]").replace(",", " ").split()
        if type(value) not in (list, dict):
            continue
        if _has_vector_shape(value):
            if vector := _parse_vector(value):
                yield vector
        elif remaining_depth:
            children = value.values() if isinstance(value, dict) else value
            yield from _iter_vectors(children, remaining_depth - 1)


def _has_vector_shape(value: object) -> bool:
    return isinstance(value, list) and len(value) >= _MIN_VECTOR_LENGTH and not isinstance(value[0], dict | list)


def _parse_vector(items: list[Any]) -> list[float] | None:
    """Return `items` as floats, or None unless they are numbers with a finite, non-zero norm."""
    try:
        vector = [float(item) for item in items]
    except TypeError, ValueError, OverflowError:
        return None
    return vector if 0 < math.hypot(*vector) < math.inf else None


def _normalize_vector(vector: list[float]) -> list[float]:
    norm = math.hypot(*vector) or 1
    return [value / norm for value in vector]


def _round_vector(vector: list[float]) -> list[float]:
    return [round(value * _ROUNDING_SCALE) / _ROUNDING_SCALE for value in vector]


def _encode_base64(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
