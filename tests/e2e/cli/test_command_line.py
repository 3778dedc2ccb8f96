"""Invariants of every command line: a failure leaves no release, no option is dropped, the status is the verdict's."""

import os
import shlex
import subprocess
import sys
from importlib import import_module

import click
import pytest

from support.soul_repo import CLI_PATH
from verify import cli


@pytest.fixture
def run_main(tmp_path, monkeypatch, capsys):
    def run_command_line(command_line):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["verify-soul-contract", *shlex.split(command_line)])
        monkeypatch.setattr(cli.gc, "freeze", lambda: None)
        return cli.main(), capsys.readouterr().err

    return run_command_line


@pytest.mark.parametrize(
    ("command_line", "expected_cleared"),
    [
        ("chek --out out", "out"),
        ("gate --out=dist", "dist"),
        ("check --otu out", "out"),
        ("check --out out --sandbox none", "out"),
        ("check --base --out out", "out"),
        ("check --version --out out", "out"),
        ("check --out out --out dist", "out dist"),
        ("--out out --oops", "out"),
        ("-C nowhere check --out out", "out"),
        ("-C sub chek --out out", "sub/out"),
        ("-Csub release --oops", "sub/out"),
        ("check -C sub --out out", "sub/out"),
        ("-C sub check --out out", "sub/out"),
        ("--contract release chek --out dist", "dist"),
        ("relase --key k.pem", "out"),
        ("--key k.pem release", "out"),
        ("release --out dist --oops", "dist"),
        ("release --report nonsense", "out"),
        ("chek", ""),
        ("--base release", ""),
        ("check --out out --help", ""),
        ("release -h", ""),
        ("relase --help", ""),
        ("--version release", ""),
        ("diff a b --out out", ""),
        ("dif a b --out out", ""),
        ("verify-releas out/soul", ""),
        ("release-verify out/soul", ""),
        ("publish out/soul -- release --out out", ""),
    ],
)
def test_main_clears_only_intended_output_directory_on_failure(run_main, tmp_path, command_line, expected_cleared):
    directories = {name: tmp_path / name for name in ("out", "dist", "sub/out")}
    for directory in directories.values():
        directory.mkdir(parents=True)
        for name in ("soul", "soul.sigstore.json", "notes"):
            (directory / name).touch()
    run_main(command_line)
    for name, directory in directories.items():
        expected_files = {"notes"} if name in expected_cleared.split() else {"notes", "soul", "soul.sigstore.json"}
        assert {file.name for file in directory.iterdir()} == expected_files, name


@pytest.mark.parametrize("name", cli.COMMAND_NAMES)
def test_main_rejects_repeated_single_value_option(run_main, name):
    for option in import_module(f"verify.cli.{name.replace('-', '_')}").command.params:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            status, stderr = run_main(f"{name} {option.opts[0]} a {option.opts[0]}=b")
            assert (status, f"{option.opts[0]} was given 2 times" in stderr) == (2, True)


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("-C . -C . pin", "-C was given 2 times"),
        ("--contract a --contract b", "--contract was given 2 times"),
        ("--base a --base b", "--base was given 2 times"),
        ("check --no-cache --cache", "--cache/--no-cache was given 2 times"),
        ("init --env A=1 --env A=2", "A was given two values"),
        ("check --strict --strict", "no such contract"),
    ],
)
def test_main_rejects_repeated_global_and_conflicting_options_but_not_flags(run_main, command_line, expected_message):
    status, stderr = run_main(command_line)
    assert (status, expected_message in stderr) == (2, True)


def test_main_reports_type_and_location_of_internal_error_without_message(run_main, monkeypatch):
    monkeypatch.setattr("verify.cli.pin.load_contract", lambda file: {}["a private memory"])
    status, stderr = run_main("pin")
    assert (status, "private" in stderr) == (3, False)
    assert "KeyError in verify.cli.pin, line " in stderr


@pytest.mark.parametrize(("options", "status"), [("--out out --report json=-", 0), ("--out out --oops", 2)])
def test_main_keeps_exit_status_on_broken_pipe(repo, options, status):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "wb") as pipe:
        process = subprocess.run([CLI_PATH, *options.split()], cwd=repo.root, stdout=pipe, stderr=pipe, timeout=300)
    assert (process.returncode, (repo.root / "out/soul").exists()) == (status, status == 0)
