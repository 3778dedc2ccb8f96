"""The Python interpreter that runs `cffi_worker.py` in the sandbox, and the files that it needs there."""

import os
import re
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

_LOADER_TIMEOUT_SECONDS = 60
_RESOLVED_LIBRARY = re.compile(rb" => (/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)


def get_interpreter() -> Path:
    """Return the base installation's executable. A virtual environment's may be a copy that needs `pyvenv.cfg`."""
    return Path(sys._base_executable).resolve()  # type: ignore[attr-defined]


@cache
def list_interpreter_files(interpreter: Path, extension_module: Path) -> tuple[Path, ...]:
    """Return the paths that `interpreter` reads in order to start and to import `extension_module`.

    The rest of the installation's `lib` directory is excluded. conda-forge's executable has it in DT_RPATH, so its
    libz, libssl and libsqlite3 would take precedence over the libraries that the soul was linked against.
    """
    standard_library = Path(sysconfig.get_path("stdlib")).resolve()
    return (interpreter, extension_module, standard_library, *_list_shared_libraries(interpreter, extension_module))


def _list_shared_libraries(interpreter: Path, extension_module: Path) -> list[Path]:
    """Return the libraries with symbolic links unresolved, because the loader opens the same paths in the sandbox."""
    # LD_PRELOAD is split at spaces and colons, so it gets a relative path.
    trace = subprocess.run(
        [interpreter, "--version"],
        env={"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": f"./{extension_module.name}"},
        cwd=extension_module.parent,
        capture_output=True,
        timeout=_LOADER_TIMEOUT_SECONDS,
    )
    return [Path(os.path.normpath(os.fsdecode(path))) for path in _RESOLVED_LIBRARY.findall(trace.stdout)]
