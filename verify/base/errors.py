"""The errors that end a command without a verdict. The CLI maps each to a message and an exit code."""

import sys
from pathlib import Path
lazy from traceback import walk_tb


class InputError(Exception):
    """Invalid usage or an invalid input file. The message names the file and the cause. Exit code 2."""


class BuildSetupError(InputError):
    """A tool or library of the build is missing or unusable. `file` is the contract that asks for it, if any."""

    def __init__(self, cause: str, remedy: str = "", file: Path | None = None) -> None:
        location = f"{file}: " if file else ""
        super().__init__(f"{location}{cause}; {remedy}" if remedy else f"{location}{cause}")
        self.cause = cause
        self.remedy = remedy


class RefusedError(Exception):
    """A check outside a gate run failed, as for an invalid signature or a runtime that regresses. Exit code 1."""


class SandboxError(Exception):
    """This host cannot sandbox or run the requested program. The soul is never run outside the sandbox."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


class HostResourceError(SandboxError):
    """The host has exhausted a resource, such as disk space or memory."""


def format_error_origin(error: BaseException) -> str:
    """Return the type of `error` and where it was raised. Its message is omitted, since it may quote a memory."""
    type_name = type(error).__name__
    locations = [f"{frame.f_globals.get('__name__')}, line {line}" for frame, line in walk_tb(error.__traceback__)]
    if not locations:
        return type_name
    package_locations = [location for location in locations if location.startswith("verify.")]
    innermost_location = (package_locations or locations)[-1]
    return f"{type_name} in {innermost_location}"


def require_linux() -> None:
    if sys.platform != "linux":
        system_name = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        raise SandboxError(
            f"the gate's sandbox needs Linux, and this is {system_name}",
            "Use the container image: see the Dockerfile and docs/ci.md.",
        )
