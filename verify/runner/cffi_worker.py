"""Load the cffi module inside the sandbox, and make a batch's calls of the runtime's builtins.

    python -I -S cffi_worker.py MODULE_DIRECTORY FILE

This imports only built-in modules, since it starts many times. FILE.progress holds the current step: 0 while the module
loads, then the number of each call, from 1. If the module cannot be loaded, FILE.error holds the loader's message.
"""

import marshal
import posix
import sys

MIN_STRING_ADDRESS = 4096  # a smaller result is an integer, since the first page is never mapped
STEP_BYTES = 8


def report_error(error_type: type[BaseException], error: BaseException, traceback: object) -> None:
    """Print an OSError in libc's words, by which the gate recognizes a full disk."""
    print(error.strerror if isinstance(error, OSError) else repr(error), file=sys.stderr)


sys.excepthook = report_error
module_directory, batch_path = sys.argv[1:3]
progress_descriptor = posix.open(batch_path + ".progress", posix.O_WRONLY | posix.O_CREAT, 0o600)


def report_step(step: int) -> None:
    posix.pwrite(progress_descriptor, step.to_bytes(STEP_BYTES), 0)


sys.path[:] = [module_directory]
sys.setdlopenflags(posix.RTLD_NOW | posix.RTLD_GLOBAL)
report_step(0)
try:
    module = __import__("observed_soul")
except ImportError as error:
    with open(batch_path + ".error", "wb") as error_file:  # noqa: PTH123
        error_file.write(str(error).encode(errors="backslashreplace"))
    raise
ffi = module.ffi
lib = module.lib
retained_strings: list[object] = []  # never freed, because a runtime may keep a pointer that it is given


def convert_argument(argument: object, results: list[bytes]) -> object:
    """Convert bytes to a C string, a float to an El float, `[number]` to a C double and `(index,)` to that result."""
    if isinstance(argument, tuple):
        argument = results[argument[0]]
    if isinstance(argument, bytes):
        c_string = ffi.new("char[]", argument)
        retained_strings.append(c_string)
        return int(ffi.cast("intptr_t", c_string))
    if isinstance(argument, list):
        return argument[0]
    return lib.gate_float(argument) if isinstance(argument, float) else argument


def run_batch() -> None:
    lib.gate_start_script()
    results: list[bytes] = []
    with open(batch_path, "rb") as batch_file:  # noqa: PTH123
        calls = marshal.loads(batch_file.read())
    for step, (name, arguments, returns_text) in enumerate(calls, 1):
        report_step(step)
        result = getattr(lib, name)(*(convert_argument(argument, results) for argument in arguments))
        is_string = returns_text and (result or 0) >= MIN_STRING_ADDRESS
        results.append(ffi.string(ffi.cast("char *", result)) if is_string else b"")
    with open(batch_path + ".results", "wb") as results_file:  # noqa: PTH123
        results_file.write(b"\0".join(results))
    report_step(len(calls) + 1)


run_batch()
