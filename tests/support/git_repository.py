"""Git commands for test repositories."""

import os
import subprocess

from support.release_builder import TIMEOUT_SECONDS


def run_git(directory, *arguments):
    command = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.check_output(
        command, env={"PATH": os.environ["PATH"]}, text=True, timeout=TIMEOUT_SECONDS
    ).strip()


def commit_and_tag(repo, tag):
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", tag, "--allow-empty"], ["tag", tag]):
        run_git(repo.root, *arguments)
    return repo
