"""Progress output on standard error: a spinner on a terminal, otherwise a periodic log line."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.spinner import Spinner
lazy from rich.text import Text

from verify.base.text import escape_for_terminal
from verify.report.terminal_buffer import is_color_disabled, sanitize_terminal_text

PROGRESS_INTERVAL_SECONDS = 15.0


def show_progress() -> AbstractContextManager[Callable[[str], None]]:
    """Return a context manager that yields a callback for setting the name of the current step."""
    return _show_spinner() if sys.stderr.isatty() else _show_log_lines()


@contextmanager
def _show_log_lines() -> Iterator[Callable[[str], None]]:
    start_time = time.monotonic()
    stop_event = threading.Event()
    current_step = "starting"

    def set_step(step: str) -> None:
        nonlocal current_step
        current_step = step

    def log_periodically() -> None:
        with suppress(OSError):
            while not stop_event.wait(PROGRESS_INTERVAL_SECONDS):
                elapsed_seconds = time.monotonic() - start_time
                print(f"[{elapsed_seconds:.0f} s] {sanitize_terminal_text(current_step)}", file=sys.stderr, flush=True)

    logger_thread = threading.Thread(target=log_periodically, daemon=True)
    logger_thread.start()
    try:
        yield set_step
    finally:
        stop_event.set()
        logger_thread.join()


@contextmanager
def _show_spinner() -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True, color_system=None if is_color_disabled() else "auto")
    spinner = Spinner("line" if console.options.ascii_only else "dots", style="cyan")
    with Live(spinner, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as live:

        def set_step(step: str) -> None:
            spinner.update(text=Text(escape_for_terminal(step)))
            live.refresh()

        yield set_step
