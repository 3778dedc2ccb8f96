"""The Gitea workflows' own scripts, run in order against a mock package registry."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import yaml
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from support import release_builder
from support.paths import REPOSITORY_ROOT
from verify.base.git import get_source_state
from verify.release.signers import create_signer

WORKFLOWS_DIRECTORY = REPOSITORY_ROOT / "examples/workflows/gitea"


def run_step(workflow, name, workspace, **variables):
    jobs = yaml.safe_load((WORKFLOWS_DIRECTORY / workflow).read_text())["jobs"].values()
    (step,) = (step for job in jobs for step in job["steps"] if step.get("name") == name)
    if not (workspace.parent / "gate").exists():
        (workspace.parent / "gate").symlink_to(sys.prefix)
    environment = {key: os.environ[key] for key in ("PATH", "VERIFY_SOUL_CACHE")} | {"RUNNER_TEMP": workspace.parent}
    return subprocess.run(
        ["sh", "-ec", step["run"]], cwd=workspace, env=environment | variables, timeout=300
    ).returncode


def commit_all_files(workspace):
    for step in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com -c commit.gpgsign=false commit -qm s"):
        subprocess.run(["git", *step.split()], cwd=workspace, check=True)


def test_gate_workflow_fails_on_block_and_writes_reports(repo):
    commit_all_files(repo.root)
    repo.insert_at_boot("no_such_builtin();")
    for base in ("", "HEAD"):
        assert run_step("gate.yml", "Run the gate", repo.root, BASE=base) == 1
        assert ("Nothing loosened" in (repo.root / "reports/gate.html").read_text()) == bool(base)


def test_publish_workflow_passes_key_to_release_and_uploads_only_verified_files(repo, tmp_path):
    private_key_file, public_key_file = release_builder.write_keys(
        tmp_path / "release.pem", Ed25519PrivateKey.generate()
    )
    public_key_file.rename(repo.root / "release.pub")
    commit_all_files(repo.insert_at_boot("no_such_builtin();").root)
    source = get_source_state(repo.root)
    uploads = {}
    assert run_step("pre-publish.yml", "Write the key", repo.root, KEY=private_key_file.read_text()) == 0
    assert run_step("pre-publish.yml", "Gate and sign", repo.root) == 1
    (repo.root / "soul-contract.toml").write_bytes(release_builder.CONTRACT_BYTES)

    class Registry(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            uploads[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(201 if self.headers["Authorization"] == "token secret" else 401)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Registry) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            job = {"GITHUB_SERVER_URL": f"http://127.0.0.1:{server.server_port}", "TOKEN": "secret"}
            job |= {"GITHUB_REPOSITORY_OWNER": "team", "GITHUB_REF_NAME": "v1"}
            assert (run_step("pre-publish.yml", "Publish the verified bytes", repo.root, **job), uploads) == (2, {})
            release_builder.write_release(repo.root / "out", create_signer(private_key_file), source)
            assert run_step("pre-publish.yml", "Publish the verified bytes", repo.root, **job) == 0
        finally:
            server.shutdown()
            thread.join()
    assert uploads["/api/packages/team/generic/soul/v1/soul"] == release_builder.ARTIFACT_BYTES
    assert len(uploads) == 3
