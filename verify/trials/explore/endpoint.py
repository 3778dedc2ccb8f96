"""A discovered route with its parameters, and the encoding of a request to it."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from msgspec import Struct

from verify.contract.model import Step
from verify.contract.values import (
    CREDENTIAL_FIELD_PATTERN,
    PLACEHOLDER_PATTERN,
    SYNTHETIC_VALUE_PREFIX,
    is_write_request,
)

PATH_PLACEHOLDER = "{}"
OMITTED = sentinel("OMITTED")
# In a builtin's argument, a marker shows which part of the request it came from.
PATH_MARKER = SYNTHETIC_VALUE_PREFIX + "p"
QUERY_MARKER = SYNTHETIC_VALUE_PREFIX + "k"
BODY_MARKER = SYNTHETIC_VALUE_PREFIX + "b"
_KEY_NAME = re.compile(r"(?i).*(id|ids|key|name|slug)|from|to|src|dst|source|target|node|parent|child|session|memory")

ParameterKind = Literal["text", "key", "number", "flag"]


class RequestParameter(NamedTuple):
    """The position of an argument in a request."""

    location: Literal["path", "query", "body"]
    key_path: tuple[str | int, ...]  # a path placeholder's index, a query parameter's name, or the keys of a JSON field

    @property
    def name(self) -> str:
        return next((key for key in reversed(self.key_path) if isinstance(key, str)), "")

    def is_ancestor_of(self, other: RequestParameter) -> bool:
        depth = len(self.key_path)
        return self.location == other.location and other.key_path[:depth] == self.key_path != other.key_path


type ParameterValues = dict[RequestParameter, Any]


class Endpoint(Struct, eq=False):
    method: str
    path: str
    parameters: dict[RequestParameter, ParameterKind] = {}
    branch_constants: dict[RequestParameter, str] = {}  # values that select this branch of the route, such as an action
    is_answered: bool = False  # its reply differs from that of an unknown path
    has_succeeded: bool = False
    skip_reason: str = ""

    def __post_init__(self) -> None:
        for index in range(self.path.count(PATH_PLACEHOLDER)):
            self.parameters[RequestParameter("path", (index,))] = "key"

    def __str__(self) -> str:
        return self.request + self.branch_selector

    @property
    def request(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def branch_selector(self) -> str:
        """The suffix that distinguishes this branch from the others of `request`. Empty without `branch_constants`."""
        branch = ", ".join(f"{parameter.name} = {value}" for parameter, value in self.branch_constants.items())
        return f" ({branch})" if branch else ""

    @property
    def is_write(self) -> bool:
        return is_write_request(f"{self.method} /")

    def add_parameter(self, parameter: RequestParameter, kind: ParameterKind = "text") -> None:
        """Add `parameter`, or refine its kind. The members of an object or an array replace their container."""
        if len(parameter.key_path) == 1 and CREDENTIAL_FIELD_PATTERN.fullmatch(parameter.name):
            return  # the runner adds the contract's credentials
        known_parameters = (*self.parameters, *self.branch_constants)
        if parameter in self.branch_constants or any(map(parameter.is_ancestor_of, known_parameters)):
            return
        for depth in range(1, len(parameter.key_path)):
            self.parameters.pop(RequestParameter(parameter.location, parameter.key_path[:depth]), None)
        if self.parameters.get(parameter, "text") == "text":
            self.parameters[parameter] = "key" if kind == "text" and _KEY_NAME.fullmatch(parameter.name) else kind

    def list_parameters(self, kind: ParameterKind) -> list[RequestParameter]:
        return [parameter for parameter, own_kind in self.parameters.items() if own_kind == kind]

    def is_match(self, method: str, path: str) -> bool:
        return method == self.method and bool(re.fullmatch(re.escape(self.path).replace(r"\{\}", "[^/]*"), path))

    def build_step(self, values: Mapping[RequestParameter, Any], **step_fields: Any) -> Step:
        path_parts = self.path.split(PATH_PLACEHOLDER)
        query_parts = []
        body: Any = {} if self.is_write else None
        for parameter, value in (self.branch_constants | dict(values)).items():
            if value is OMITTED:
                continue
            if parameter.location == "path":
                path_parts[int(parameter.key_path[0])] += _percent_encode(value)
            elif parameter.location == "query":
                query_parts.append(f"{parameter.name}={_percent_encode(value)}")
            else:
                body = _set_nested_value(body, parameter.key_path, value)
        target = "".join(path_parts)
        if query_parts:
            target += "?" + "&".join(query_parts)
        return Step(f"{self.method} {target}", body, explore=True, **step_fields)


def _percent_encode(value: object) -> str:
    """Encode `value` for a URL, except its placeholders, which the runner substitutes."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return re.sub(
        f"{PLACEHOLDER_PATTERN.pattern}|(.)", lambda match: match[0] if match[1] else quote(match[0], safe="*:@,"), text
    )


def _set_nested_value(container: Any, key_path: tuple[str | int, ...], value: object) -> Any:
    """Return a copy of `container` with `value` at `key_path`. An integer key means an array of one element."""
    if not key_path:
        return value
    key = key_path[0]
    if isinstance(key, int):
        element = container[0] if isinstance(container, list) and container else None
        return [_set_nested_value(element, key_path[1:], value)]
    members = container if isinstance(container, dict) else {}
    return members | {key: _set_nested_value(members.get(key), key_path[1:], value)}
