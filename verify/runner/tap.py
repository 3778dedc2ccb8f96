"""The gate's end of the probe's channel. build/probe/channel.c defines the frame layout and the letters."""

import socket
import struct
from collections.abc import Callable
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

from verify.datamodel.coverage import Coverage
from verify.datamodel.events import (
    BuiltinEntered,
    BuiltinReturned,
    CommandNotFound,
    ComparisonTraced,
    EnvironmentVariableRead,
    HttpDeleteSent,
    NodeCreated,
    NodeForgotten,
    NodesDropped,
    SearchCompleted,
    SearchStarted,
    StoreLoaded,
    TapEvent,
    WriteSiteReached,
)
from verify.datamodel.source import SymbolTable

MAX_EVENT_COUNT = 2_000_000
# The message kind, the real monotonic time, the soul's wall clock time, the stack depth and the payload size.
_HEADER = struct.Struct("=5q")
_STACK_OFFSET_BYTES = 8
_READ_BYTES = 1 << 16
_STACK_CACHE_SIZE = 256
# A header outside these limits shows that the soul wrote to the channel.
_MAX_KIND = 127
_MAX_STACK_DEPTH = 1024
_MAX_PAYLOAD_BYTES = 1 << 30

# Each decoder takes the fields of `TapEvent`, then the strings of the payload.
_EVENT_DECODERS: dict[str, Callable[..., TapEvent]] = {
    "C": NodeCreated,
    "F": lambda *fields: NodeForgotten(*fields[:-1], has_node_count_decreased=bool(fields[-1])),  # type: ignore[misc]
    "D": lambda *fields: NodesDropped(*fields[:-1], node_count=int(fields[-1])),  # type: ignore[misc]
    "S": SearchStarted,
    "R": lambda *fields: SearchCompleted(*fields[:-1], hit_ids=tuple(fields[-1].split("\n")[:-1])),  # type: ignore[misc]
    "W": WriteSiteReached,
    "M": lambda *fields: ComparisonTraced(*fields[:-1], is_constant=bool(fields[-1])),  # type: ignore[misc]
    "L": StoreLoaded,
    "(": BuiltinEntered,
    ")": BuiltinReturned,
    "H": HttpDeleteSent,
    "E": EnvironmentVariableRead,
    "P": CommandNotFound,
}


class ProbeCommand(StrEnum):
    READ_WALL_CLOCK = ""  # has no effect, but its reply carries the time, as every message does
    REPORT_ACTIVE_CALL = "A"
    SET_WALL_CLOCK_STEP = "C"
    DUMP_MEMORY = "D"
    TRACE_COMPARISONS = "L"
    MOVE_WALL_CLOCK = "M"
    RESUME_WALL_CLOCK = "R"
    GET_SOCKET_TIMEOUT = "S"
    SKIP_TIME = "T"


class _StatusMessage(StrEnum):
    """The kinds of message that are about the probe, and are not events of the soul."""

    REPLY = "."
    ACTIVE_CALL = "A"
    DUMP_STARTED = "B"
    DETACHED = "K"
    CALL_SITES = "V"
    EXIT_DUMP_WRITTEN = "X"


class ActiveCall(Struct, frozen=True):
    """A call of a store builtin that has not returned."""

    name: str
    started_ns: int


class TapChannel:
    def __init__(self, channel: socket.socket, functions: SymbolTable) -> None:
        self._channel = channel
        self._resolve_stack = lru_cache(_STACK_CACHE_SIZE)(functions.resolve_stack)
        self._buffer = bytearray()
        self._received_event_count = 0
        self._is_corrupt = False
        self.events: list[TapEvent] = []
        self.call_site_first_times: dict[int, float] = {}
        self.reply_count = 0  # the first reply reports that the probe has started, and each later one ends a command
        self.last_reply: list[int] = []
        self.has_exit_dump = False
        self.detach_kind = ""  # how the soul left the probed process
        self.dump_started_at_ns = 0
        self.active_call: ActiveCall | None = None  # the oldest, as of the last REPORT_ACTIVE_CALL or DUMP_MEMORY
        self.is_open = True
        self.is_broken = False  # the channel failed while the soul kept running
        self.wall_clock_time = 0.0

    def read_events(self) -> bool:
        """Read from the socket once and handle each complete message. Return whether the channel is still open."""
        try:
            data = self._channel.recv(_READ_BYTES)
        except OSError:
            data = b""
        self._buffer += data
        consumed_byte_count = self._handle_complete_messages()
        del self._buffer[:consumed_byte_count]
        self.is_open = bool(data) and not self._is_corrupt
        return self.is_open

    def send_command(self, command: ProbeCommand, *arguments: int | str) -> None:
        text = command + " ".join(map(str, arguments))
        self._channel.sendall(text.encode() + b"\0")

    def get_coverage(self, source: str) -> Coverage:
        query = "every call of a store builtin by the soul"
        if self._is_corrupt or self.is_broken or not self.reply_count:
            return Coverage.create_unknown(source, query, "the tap's channel was broken")
        provenance = "wrappers that the linker put around the builtins"
        is_truncated = self._received_event_count > len(self.events)
        return Coverage(source, query, self._received_event_count, len(self.events), is_truncated, provenance)

    def _handle_complete_messages(self) -> int:
        """Return the number of bytes of `_buffer` that were handled."""
        buffer = self._buffer
        offset = 0
        while not self._is_corrupt and len(buffer) - offset >= _HEADER.size:
            kind, monotonic_ns, wall_clock_ns, stack_depth, payload_size = _HEADER.unpack_from(buffer, offset)
            self._is_corrupt = not (
                0 < kind <= _MAX_KIND
                and 0 <= stack_depth <= _MAX_STACK_DEPTH
                and 0 <= payload_size < _MAX_PAYLOAD_BYTES
            )
            stack_start = offset + _HEADER.size
            payload_start = stack_start + _STACK_OFFSET_BYTES * stack_depth
            message_end = payload_start + payload_size
            if self._is_corrupt or len(buffer) < message_end:
                break
            stack_offsets = struct.unpack_from(f"={stack_depth}q", buffer, stack_start)
            payload = buffer[payload_start:message_end]
            self._handle_message(chr(kind), monotonic_ns, wall_clock_ns / 1e9, stack_offsets, payload)
            offset = message_end
        return offset

    def _handle_message(
        self, kind: str, monotonic_ns: int, wall_clock_time: float, stack_offsets: tuple[int, ...], payload: bytearray
    ) -> None:
        if kind == _StatusMessage.REPLY:  # the command may have set the clock back
            self.wall_clock_time = wall_clock_time
        else:
            self.wall_clock_time = max(self.wall_clock_time, wall_clock_time)
        decode_event = _EVENT_DECODERS.get(kind)
        if decode_event is None:
            self._handle_status_message(kind, monotonic_ns, payload[:-1])
            return
        self._received_event_count += 1
        if len(self.events) < MAX_EVENT_COUNT:
            fields = payload.decode(errors="surrogateescape").split("\0")[:-1]
            self.events.append(decode_event(monotonic_ns, wall_clock_time, self._resolve_stack(stack_offsets), *fields))

    def _handle_status_message(self, kind: str, monotonic_ns: int, payload: bytearray) -> None:
        match kind:
            case _StatusMessage.REPLY:
                self.last_reply = list(map(int, payload.split()))
                self.reply_count += 1
            case _StatusMessage.ACTIVE_CALL:
                name, started_ns = payload.decode(errors="replace").split("\0")
                self.active_call = ActiveCall(name, int(started_ns)) if name else None
            case _StatusMessage.DUMP_STARTED:
                self.dump_started_at_ns = monotonic_ns
            case _StatusMessage.DETACHED:
                self.detach_kind = payload.decode()
            case _StatusMessage.CALL_SITES:
                numbers = list(map(int, payload.split()))  # pairs of a call site and the seconds skipped before it
                self.call_site_first_times.update(zip(numbers[::2], numbers[1::2], strict=False))
            case _StatusMessage.EXIT_DUMP_WRITTEN:
                self.has_exit_dump = True
