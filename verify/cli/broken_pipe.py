"""Keep the exit status when the reader closes the pipe early, as in `check | head -1`."""

import io
import os
import sys
from typing import Any


class _BrokenPipeTolerantFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def ignore_broken_pipe() -> None:
    for stream_name in ("stdout", "stderr"):
        stream = getattr(sys, stream_name)
        if stream is None:  # the caller closed it
            setattr(sys, stream_name, io.TextIOWrapper(io.FileIO(os.devnull, "w"), "utf-8"))
        elif stream is getattr(sys, f"__{stream_name}__") and not stream.isatty():
            writer = io.BufferedWriter(_BrokenPipeTolerantFile(stream.fileno(), "w", closefd=False))
            setattr(sys, stream_name, io.TextIOWrapper(writer, stream.encoding, stream.errors, line_buffering=True))
