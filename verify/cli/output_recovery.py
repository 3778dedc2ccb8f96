"""Infer the output directories that a command line was meant to use, even if it cannot be parsed."""

import os
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

import click

from verify.cli import check, release

_MIN_SIMILARITY = 0.75  # `relase` and `--otu` are typos, but `release-verify` is not `release`
_GLOBAL_OPTIONS = ("-C", "--contract")

type _Token = tuple[str | None, str]  # an option and its value, or None and a positional argument


def infer_artifact_directories(
    arguments: Sequence[str], command_names: Collection[str], initial_directory: Path
) -> list[Path]:
    """Resolve each output directory against `initial_directory`, or against each `-C` that names a directory."""
    tokens = list(_tokenize_arguments(arguments))
    if _get_values(tokens, "-h") or _get_values(tokens, "--help"):
        return []
    command_name = _infer_command_name(tokens, command_names)
    if command_name not in (None, "check", "release"):
        return []
    output_paths = list(filter(None, _get_values(tokens, "--out")))
    if command_name == "release" and not output_paths:
        output_paths = [release.DEFAULT_OUTPUT_DIRECTORY]
    directories = list(filter(os.path.isdir, map(initial_directory.joinpath, _get_values(tokens, "-C"))))
    return [directory / path for directory in directories or [initial_directory] for path in output_paths]


def _get_values(tokens: Sequence[_Token], option_name: str | None) -> list[str]:
    return [value for name, value in tokens if name == option_name]


def _infer_command_name(tokens: Sequence[_Token], command_names: Collection[str]) -> str | None:
    positionals = _get_values(tokens, None)
    leading_option = next((name for name, _ in tokens if name not in _GLOBAL_OPTIONS), None)
    if positionals and leading_option is None:
        return _find_closest_name(positionals[0], command_names)
    # After an unknown option, an argument may be that option's value, so only an exact command name counts.
    return next((argument for argument in positionals if argument in command_names), None)


def _tokenize_arguments(arguments: Sequence[str]) -> Iterator[_Token]:
    value_options = _list_value_options()
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("-"):
            yield None, argument
        elif argument.startswith("-C") and argument != "-C":
            yield "-C", argument.removeprefix("-C")
        else:
            name, equals_sign, value = argument.partition("=")
            name = _correct_option_name(name, value_options)
            # In `--base --out out`, an unset variable left `--base` with no value.
            if name in value_options and not equals_sign and remaining and not remaining[0].startswith("--"):
                value = remaining.pop(0)
            yield name, value


def _list_value_options() -> set[str]:
    """Return the names of the options that take a value, in the commands that write an artifact."""
    names = set(_GLOBAL_OPTIONS)
    for parameter in (*check.command.params, *release.command.params):
        if isinstance(parameter, click.Option) and not parameter.is_flag:
            names.update(parameter.opts)
    return names


def _correct_option_name(name: str, known_names: Collection[str]) -> str:
    if name == "-o":
        return "--out"
    return _find_closest_name(name, known_names) or name


def _find_closest_name(name: str, known_names: Collection[str]) -> str | None:
    return next(iter(get_close_matches(name, known_names, n=1, cutoff=_MIN_SIMILARITY)), None)
