"""Remove signing secrets from the environment, and exchange them for OIDC identity tokens.

sigstore's `detect_credential` is never used. It reads `os.environ`, from which the secrets have been removed, and on
Buildkite and CircleCI it may first query a cloud metadata address and so sign as the machine instead of the job.
"""

import json
import os
import subprocess
from collections.abc import Mapping
from http import HTTPStatus

lazy import requests

from verify.base.errors import InputError

PASSPHRASE_VARIABLE = "VERIFY_SOUL_KEY_PASSPHRASE"
ID_TOKEN_VARIABLE = "SIGSTORE_ID_TOKEN"
TOKEN_TIMEOUT_SECONDS = 30
_AUDIENCE = "sigstore"
_GITHUB_URL_VARIABLE = "ACTIONS_ID_TOKEN_REQUEST_URL"
_GITHUB_BEARER_VARIABLE = "ACTIONS_ID_TOKEN_REQUEST_TOKEN"
SECRET_VARIABLES = (
    PASSPHRASE_VARIABLE,
    ID_TOKEN_VARIABLE,
    _GITHUB_URL_VARIABLE,
    _GITHUB_BEARER_VARIABLE,
    "BUILDKITE_AGENT_ACCESS_TOKEN",
    "BUILDKITE_AGENT_JOB_API_TOKEN",
    "CIRCLE_OIDC_TOKEN",
    "CIRCLE_OIDC_TOKEN_V2",
)
# Keyed by the environment variable that identifies the CI system.
_TOKEN_COMMANDS = {
    "BUILDKITE": ["buildkite-agent", "oidc", "request-token", "--audience", _AUDIENCE],
    "CIRCLECI": ["circleci", "run", "oidc", "get", "--claims", json.dumps({"aud": _AUDIENCE}), "--root-issuer"],
}


def pop_environment_secrets() -> dict[str, str]:
    """Remove and return `SECRET_VARIABLES`, so that no compiler, generator or soul inherits them."""
    return {name: os.environ.pop(name) for name in SECRET_VARIABLES if name in os.environ}


def get_identity_token(secrets: Mapping[str, str]) -> str:
    """Return the token in `secrets`, or else request a new one from the CI system."""
    if secrets.get(ID_TOKEN_VARIABLE):
        return secrets[ID_TOKEN_VARIABLE].strip()
    if os.environ.get("GITHUB_ACTIONS"):
        return _request_github_token(secrets)
    if os.environ.get("GITLAB_CI"):
        raise InputError(
            f"no identity to sign with: add {ID_TOKEN_VARIABLE} with `aud: {_AUDIENCE}` to the job's id_tokens"
        )
    for variable, command in _TOKEN_COMMANDS.items():
        if os.environ.get(variable):
            return _run_token_command(command, secrets)
    raise InputError(
        f"no identity to sign with: give --key, set {ID_TOKEN_VARIABLE}, or run in a CI that issues OIDC tokens"
    )


def _request_github_token(secrets: Mapping[str, str]) -> str:
    if not (secrets.get(_GITHUB_URL_VARIABLE) and secrets.get(_GITHUB_BEARER_VARIABLE)):
        raise InputError("no identity to sign with: give the job the permission `id-token: write`, or give --key")
    try:
        response = requests.get(
            secrets[_GITHUB_URL_VARIABLE],
            params={"audience": _AUDIENCE},
            headers={"Authorization": f"Bearer {secrets[_GITHUB_BEARER_VARIABLE]}"},
            timeout=TOKEN_TIMEOUT_SECONDS,
            allow_redirects=False,
        )
        if response.status_code != HTTPStatus.OK:
            raise InputError(f"GitHub Actions returned no identity token: HTTP {response.status_code}")
        return str(response.json()["value"])
    except (requests.RequestException, ValueError, KeyError, TypeError) as error:
        # The exception's message may quote the request, so only its type is reported.
        raise InputError(f"GitHub Actions returned no identity token: {type(error).__name__}") from None


def _run_token_command(command: list[str], secrets: Mapping[str, str]) -> str:
    agent_secrets = {name: value for name, value in secrets.items() if name != PASSPHRASE_VARIABLE}
    try:
        process = subprocess.run(
            command,
            env=os.environ | agent_secrets,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TOKEN_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{command[0]} returned no identity token: {error}") from None
    if process.returncode:
        raise InputError(f"{command[0]} returned no identity token: {process.stderr.strip()}")
    return process.stdout.strip()
