"""Locate the differences between two executables."""

import io
import os
import shutil
import subprocess
from pathlib import Path

lazy from elftools.common.exceptions import ELFError
lazy from elftools.elf.elffile import ELFFile

from verify.base.run_resources import RunResources
from verify.sandbox.tools import ToolSandbox

DIFFOSCOPE_TIMEOUT_SECONDS = 300
MAX_LISTED_SECTION_COUNT = 8  # section names in a one-line message
_MAX_DIFFOSCOPE_BYTES = 20_000  # its output is stored in the report


def find_differing_sections(first: bytes, second: bytes) -> list[str]:
    """Return the names of the ELF sections that differ, or that only one executable has."""
    first_sections = _read_sections(first)
    second_sections = _read_sections(second)
    section_names = first_sections | second_sections
    return [name for name in section_names if first_sections.get(name) != second_sections.get(name)]


def _read_sections(executable: bytes) -> dict[str, bytes]:
    try:
        return {section.name: section.data() for section in ELFFile(io.BytesIO(executable)).iter_sections()}
    except ELFError:
        return {}


def run_diffoscope(first: Path, second: Path, resources: RunResources, tool_sandbox: ToolSandbox) -> str:
    """Return diffoscope's text report on the two files, or an empty string if diffoscope is not installed."""
    program = shutil.which("diffoscope")
    temporary_directory = resources.create_directory("diffoscope")
    if not program:
        return ""
    command = [
        *tool_sandbox.build_command_prefix(temporary_directory),
        program,
        "--exclude-directory-metadata=yes",
        f"--max-text-report-size={_MAX_DIFFOSCOPE_BYTES}",
        "--text=-",
        str(first.absolute()),
        str(second.absolute()),
    ]
    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C.UTF-8", "TMPDIR": str(temporary_directory)},
            timeout=DIFFOSCOPE_TIMEOUT_SECONDS,
            process_group=resources.process_group_id,
        )
    except subprocess.TimeoutExpired:
        return f"diffoscope did not finish in {DIFFOSCOPE_TIMEOUT_SECONDS} s"
    return (process.stdout or process.stderr).decode(errors="backslashreplace")
