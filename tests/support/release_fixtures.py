"""Fixtures for the release tests: keys, a signed artifact, a git repository and a mock Sigstore server."""

import os
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from support import release_builder
from support.git_repository import run_git
from support.paths import SIGSTORE_SERVER_DIRECTORY, TOOLS_DIRECTORY
from support.release_builder import write_keys, write_release
from verify.release.credentials import SECRET_VARIABLES
from verify.release.signers import create_signer


@pytest.fixture(autouse=True)
def cleared_ci_identity(monkeypatch):
    """Remove the identity of the CI job that runs these tests, so that they never sign with it."""
    for name in (*SECRET_VARIABLES, "GITHUB_ACTIONS", "GITLAB_CI", "BUILDKITE", "CIRCLECI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def key_files(tmp_path):
    """The paths of a private key and of its public key."""
    return write_keys(tmp_path / "release.pem", ec.generate_private_key(ec.SECP256R1()))


@pytest.fixture
def signer(key_files):
    return create_signer(key_files[0])


@pytest.fixture
def signed_artifact(tmp_path, signer):
    return write_release(tmp_path / "sortie \u00e9t\u00e9", signer)


@pytest.fixture
def git_repository(tmp_path):
    directory = tmp_path / "d\u00e9p\u00f4t one"
    (directory / "dist").mkdir(parents=True)
    (directory / "dist" / "soul.c").write_text("int main;")
    (directory / ".gitignore").write_text("*.log")
    run_git(directory, "init", "-q")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-qm", "first")
    return directory


@pytest.fixture(scope="module")
def trust_config(tmp_path_factory):
    node_modules_directory = TOOLS_DIRECTORY / "sigstore-mock" / "node_modules"
    release_builder.require_tool(node_modules_directory.exists() and shutil.which("node"), "node or @sigstore/mock")
    command = ["node", SIGSTORE_SERVER_DIRECTORY / "server.cjs"]
    environment = {"PATH": os.environ["PATH"], "NODE_PATH": str(node_modules_directory)}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        config_file = tmp_path_factory.mktemp("sigstore") / "trust.json"
        config_file.write_bytes(server.stdout.readline())
        yield config_file
