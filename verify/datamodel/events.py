"""The builtin calls that the tap records."""

from msgspec import Struct


class TapEvent(Struct, frozen=True):
    monotonic_ns: int  # the real monotonic clock
    virtual_time: float  # the soul's clock
    stack: tuple[str, ...]  # the soul's functions, innermost first


class NodeCreated(TapEvent, frozen=True):
    id: str  # empty if the runtime refused
    content: str
    node_type: str
    label: str


class NodeForgotten(TapEvent, frozen=True):
    id: str
    node_json_before: str  # the node as the runtime serialised it, before the call and after
    node_json_after: str
    has_node_count_decreased: bool


class NodesDropped(TapEvent, frozen=True):
    """The node count decreased inside a builtin other than the forget builtin."""

    builtin: str
    node_count: int


class SearchStarted(TapEvent, frozen=True):
    builtin: str
    query: str


class SearchCompleted(TapEvent, frozen=True):
    """A search returned. A repeat of an earlier call, with the same hits, is not recorded."""

    builtin: str
    query: str
    hit_ids: tuple[str, ...]


class WriteSiteReached(TapEvent, frozen=True):
    """The first call, from one call site, of a builtin that deletes or overwrites."""

    builtin: str


class ComparisonTraced(TapEvent, frozen=True):
    """A builtin received a string that contains a synthetic request value. Requires comparison tracing."""

    builtin: str
    traced_argument: str
    other_argument: str  # its other argument, if that is a string
    is_constant: bool  # `other_argument` is a constant of the program


class StoreLoaded(TapEvent, frozen=True):
    path: str


class BuiltinEntered(TapEvent, frozen=True):
    """A builtin that may use a file or a service was called. Recorded only if file calls are traced."""

    builtin: str


class BuiltinReturned(TapEvent, frozen=True):
    builtin: str


class HttpDeleteSent(TapEvent, frozen=True):
    url: str


class EnvironmentVariableRead(TapEvent, frozen=True):
    name: str


class CommandNotFound(TapEvent, frozen=True):
    command: str
