"""Parse the arguments, call the library and print. Only this module maps exceptions to messages and exit codes."""

import gc
import os
import sys
from collections import Counter
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import click

from verify.base.errors import InputError, RefusedError, SandboxError, format_error_origin, require_linux
from verify.base.text import escape_for_terminal
from verify.base.version import __version__
from verify.cli.broken_pipe import ignore_broken_pipe
from verify.contract import CONTRACT_FILENAME
lazy from verify.cli.output_recovery import infer_artifact_directories
lazy from verify.gate.outputs import remove_artifact

# Each is defined in the module of its name, as `command`, and is imported only when it runs.
COMMAND_NAMES = (
    "check",
    "pin",
    "demo",
    "init",
    "doctor",
    "audit",
    "diff",
    "restore",
    "vendor",
    "release",
    "verify-release",
    "publish",
    "rebuild",
    "recall",
    "compare",
    "ablate",
)
_SANDBOXED_COMMAND_NAMES = ("check", "demo", "init", "doctor", "release", "rebuild", "recall", "ablate")
_EXIT_REFUSED = 1
_EXIT_BAD_INPUT = 2
_EXIT_INCONCLUSIVE = 3
_EXIT_INTERRUPTED = 130
_THREAD_SWITCH_INTERVAL_SECONDS = 0.001  # a system call that the sandbox intercepts waits for the interpreter lock
_GC_THRESHOLD = 100_000  # a run keeps nearly every object that it allocates


def _load_command(name: str) -> click.Command:
    command: click.Command = import_module(f"verify.cli.{name.replace('-', '_')}").command
    if name in _SANDBOXED_COMMAND_NAMES and sys.platform != "linux":
        return click.Command(name, callback=lambda **_: require_linux(), params=command.params, help=command.help)
    return command


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load_command(cmd_name) if cmd_name in COMMAND_NAMES else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, remaining_args = super().resolve_command(
            ctx, ["check", *args] if args[0].startswith("-") else args
        )
        if command:
            _reject_repeated_options(click.Context(command, ctx, name, **command.context_settings), remaining_args)
        return name, command, remaining_args

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _reject_repeated_options(ctx, args)
        return super().parse_args(ctx, args)


def _reject_repeated_options(context: click.Context, arguments: list[str]) -> None:
    """Raise UsageError for a repeated option, of which click would keep only the last value. A flag may repeat."""
    *_, parsed_options = context.command.make_parser(context).parse_args(list(arguments))
    for option, occurrence_count in Counter(parsed_options).items():
        if occurrence_count == 1 or not isinstance(option, click.Option) or option.multiple:
            continue
        if option.secondary_opts or not option.is_flag:
            names = "/".join((*option.opts, *option.secondary_opts))
            raise click.UsageError(f"{names} was given {occurrence_count} times; give it once.", context)


@click.group(
    cls=_LazyCommandGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "ignore_unknown_options": True},
)
@click.option(
    "-C", "directory", type=click.Path(exists=True, file_okay=False), metavar="DIR", help="Run in this directory."
)
@click.option(
    "--contract", type=click.Path(path_type=Path), default=CONTRACT_FILENAME, show_default=True, metavar="FILE"
)
@click.version_option(__version__, prog_name="verify-soul-contract")
@click.pass_context
def _run_root_command(context: click.Context, directory: str | None, contract: Path) -> object:
    """Decide whether a soul may be published. With no command, runs `check`.

    Exit status: 0 PASS, 1 BLOCK, 2 bad usage or input, 3 INCONCLUSIVE.
    """
    if directory:
        os.chdir(directory)
    context.obj = contract
    if context.invoked_subcommand is None:
        return context.invoke(_load_command("check"))
    return None


def main() -> int:
    """Return the exit status. Commands get the contract's path as the context object, and return a status or None."""
    ignore_broken_pipe()
    sys.setswitchinterval(_THREAD_SWITCH_INTERVAL_SECONDS)
    gc.set_threshold(_GC_THRESHOLD)
    try:
        return _run_command_line(sys.argv[1:])
    except click.ClickException as error:
        with suppress(OSError):
            error.show()
        return _EXIT_BAD_INPUT
    except click.Abort, KeyboardInterrupt:
        return _report_failure("interrupted", _EXIT_INTERRUPTED)
    except InputError as error:
        return _report_failure(f"error: {error}", _EXIT_BAD_INPUT)
    except RefusedError as error:
        return _report_failure(f"refused: {error}", _EXIT_REFUSED)
    except SandboxError as error:
        return _report_failure(f"inconclusive: {error.cause}. {error.remedy}", _EXIT_INCONCLUSIVE)
    except Exception as error:
        if os.environ.get("VERIFY_SOUL_DEBUG"):
            raise
        return _report_failure(
            f"internal error: {format_error_origin(error)} (VERIFY_SOUL_DEBUG=1 shows more)", _EXIT_INCONCLUSIVE
        )
    finally:
        gc.freeze()  # otherwise garbage collection at exit takes a tenth of a warm run


def _run_command_line(arguments: list[str]) -> int:
    """Run the command. If it fails at any stage, remove any earlier artifact from its output directory."""
    initial_directory = Path.cwd()
    try:
        return int(_run_root_command.main(arguments, prog_name="verify-soul-contract", standalone_mode=False) or 0)
    except BaseException:
        for directory in filter(os.path.isdir, infer_artifact_directories(arguments, COMMAND_NAMES, initial_directory)):
            try:
                remove_artifact(directory)
            except InputError as error:
                _report_failure(f"warning: {error}", _EXIT_BAD_INPUT)
        raise


def _report_failure(message: str, status: int) -> int:
    with suppress(OSError):
        print(f"verify-soul-contract: {escape_for_terminal(message, multiline=True)}", file=sys.stderr)
    return status
