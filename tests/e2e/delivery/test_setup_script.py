"""scripts/setup on a PATH that lacks chosen programs, with an apt-get that only logs its arguments."""

import os
import shutil
import subprocess
import sys

import pytest

from support.paths import REPOSITORY_ROOT

SETUP_SCRIPT = REPOSITORY_ROOT / "scripts" / "setup"
PROGRAMS = "bash env dirname flock realpath readlink ls gcc objcopy bwrap curl git"


@pytest.fixture
def run_setup(tmp_path):
    bin_directory = tmp_path / "bin"
    call_log = tmp_path / "calls.log"
    bin_directory.mkdir()
    call_log.touch()
    for name, body in (("apt-get", 'echo "$@"'), ("sudo", 'echo sudo; "$@"')):
        (bin_directory / name).write_text(f"#!/bin/sh\n{{ {body}; }} >>'{call_log}'\n")
        (bin_directory / name).chmod(0o755)

    def run_script(*arguments, missing_program="", python=sys.executable, script=SETUP_SCRIPT, **variables):
        for name in set(PROGRAMS.split()) - {missing_program}:
            (bin_directory / name).symlink_to(shutil.which(name))
        environment = {"PATH": bin_directory, "PYTHON": python, "HOME": tmp_path, **variables}
        process = subprocess.run([script, *arguments], env=environment, capture_output=True, text=True, timeout=60)
        return process.returncode, process.stderr, call_log.read_text().splitlines()

    return run_script


def test_setup_does_not_run_apt_when_nothing_is_missing(run_setup):
    assert run_setup("system") == (0, "", [])


def test_setup_installs_only_missing_package_and_fails_if_still_missing(run_setup):
    status, message, calls = run_setup("system", missing_program="objcopy")
    assert calls[-1].endswith(" install --yes --no-install-recommends binutils")
    assert ("sudo" in calls) == (os.geteuid() != 0)
    assert status == 2
    assert "apt-get install binutils" in message


def test_setup_continues_without_bubblewrap(run_setup):
    status, message, _ = run_setup("system", missing_program="bwrap")
    assert status == 0
    assert "Continuing without: bubblewrap" in message


def test_setup_rejects_unsupported_python_before_installing(run_setup):
    status, message, calls = run_setup("system", missing_program="gcc", python="/bin/false")
    assert (status, calls) == (2, [])
    assert "PYTHON=/bin/false is not Python 3.15 or later" in message


def test_setup_does_not_overwrite_directory_that_is_not_a_venv(run_setup, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    status, message, _ = run_setup("install", tmp_path / "mine")
    assert status == 2
    assert "mine: exists, and is not a Python environment" in message
    assert [file.name for file in (tmp_path / "mine").iterdir()] == ["notes.txt"]


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def python_399_script(tmp_path):
    """A copy of the script that requires Python 3.99, so that it finds no interpreter of this machine."""
    script = tmp_path / "checkout/scripts/setup"
    script.parent.mkdir(parents=True)
    script.write_text(SETUP_SCRIPT.read_text().replace("python_version=3.15", "python_version=3.99"))
    script.chmod(0o755)
    (tmp_path / "checkout/requirements-dev.lock").touch()
    return script


def test_setup_prints_one_line_remedy_when_python_is_missing(run_setup, python_399_script):
    status, message, calls = run_setup("system", missing_program="gcc", python="", script=python_399_script)
    assert (status, calls) == (2, [])
    (line,) = message.splitlines()
    assert "uv python install 3.99" in line


@pytest.mark.parametrize(
    "location",
    [
        "bin/python3",
        "bin/python3.99",
        ".local/bin/python3.99",
        ".local/share/uv/python/cpython-3.99.0-linux-x86_64-gnu/bin/python3",
        ".pyenv/versions/3.99.0/bin/python3.99",
    ],
)
def test_setup_finds_python_on_path_and_in_uv_and_pyenv_directories(run_setup, python_399_script, tmp_path, location):
    write_script(tmp_path / location, "echo")
    assert run_setup("system", python="", script=python_399_script) == (0, "", [])


@pytest.mark.parametrize("download_succeeds", [True, False])
def test_setup_downloads_python_into_download_directory(run_setup, python_399_script, tmp_path, download_succeeds):
    download_directory = tmp_path / "downloaded pythons"
    write_script(tmp_path / "archive/cpython-3.99.0/bin/python3", "echo")
    extract = f"{shutil.which('cp')} -r '{tmp_path}/archive' '{download_directory}'" if download_succeeds else "exit 1"
    write_script(tmp_path / "bin/uv", f"echo \"$@\" >>'{tmp_path}/calls.log'; {extract}")
    status, _, (call,) = run_setup(
        "system", python="", script=python_399_script, PYTHON_DOWNLOAD_DIR=download_directory
    )
    assert call.endswith(f"--no-bin --install-dir {download_directory} 3.99")
    assert status == (0 if download_succeeds else 2)


def test_setup_recreates_venv_of_older_python(run_setup, tmp_path):
    environment = tmp_path / "environment"
    write_script(environment / "bin/python", "exit 1")
    (environment / "pyvenv.cfg").write_text("version = 3.11.2\n")
    (environment / "lib/python3.11").mkdir(parents=True)
    _, message, _ = run_setup("install", environment, PIP_NO_INDEX="1", PIP_CONFIG_FILE=os.devnull)
    assert "pip could not install" in message
    assert [path.name for path in (environment / "lib").iterdir()] == ["python{}.{}".format(*sys.version_info)]
