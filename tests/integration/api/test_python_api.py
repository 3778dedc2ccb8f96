"""The Python API: `check`, `boot` and `Soul`."""

import subprocess
import sys

import pytest

import verify
from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH, SoulRepo
from verify.api.live import open_build


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    repo = SoulRepo(tmp_path_factory.mktemp("api") / "repo", full_size=True).replace_text(
        CONTRACT_PATH, '"-O2"', '"-O0"'
    )
    with open_build(repo.contract) as build:
        yield build


def create_memory(soul):
    return soul.http.post("/api/neuron/memory", json={"content": "A passing thought."}).json()["id"]


def forget_memory(soul, node_id):
    soul.http.post("/api/neuron/memory/forget", json={"id": node_id}).raise_for_status()


def test_package_import_loads_no_other_module():
    code = "import sys; before = set(sys.modules); import verify; print(set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "{'verify'}\n"
    assert all(getattr(verify, name).__name__ == name for name in verify.__all__)
    assert not hasattr(verify, "nothing")


def test_check_returns_result_and_removes_artifact_for_invalid_contract(repo):
    result = verify.check(str(repo.root / CONTRACT_PATH), out=repo.root / "out")
    assert (result.verdict, result.artifact) == ("pass", str(repo.root / "out/soul"))
    with pytest.raises(verify.InputError, match="not valid TOML"):
        verify.check(repo.append_text(CONTRACT_PATH, "[").root / CONTRACT_PATH, out=repo.root / "out")
    assert not (repo.root / "out/soul").exists()


def test_restart_keeps_write_and_each_boot_replaces_one_counter(build):
    with build.boot_soul() as soul:
        node_id = create_memory(soul)
        soul.restart()
        assert node_id in {node["id"] for node in soul.nodes()}
        assert soul.http.get(f"/api/neuron/memory/{node_id}").json()["node"]["content"] == "A passing thought."
        counter_deletions = [deletion for deletion in soul.forgets() if deletion.loss.label == "soul:boot_count"]
        assert [set(deletion.loss.witnesses) for deletion in counter_deletions] == [
            {"log", "tap", "memory", "disk"}
        ] * 2
    with build.boot_soul() as fresh_soul:
        assert node_id not in {node["id"] for node in fresh_soul.nodes()}


def test_pass_time_runs_due_heartbeats(build):
    with build.boot_soul(genesis=True) as soul:
        assert soul.forgets() == []
        soul.pass_time("150m")
        assert [node["label"] for node in soul.nodes()].count("telemetry:heartbeat") == 2


def test_boot_soul_selects_profile_by_name(build):
    with build.boot_soul(profile="with-services") as soul:
        assert any("engram" in deletion.loss.witnesses for deletion in soul.forgets())
    with pytest.raises(verify.InputError, match="it has with-services"), build.boot_soul(profile="other"):
        pass


def test_boot_soul_raises_for_loss_on_exit(build):
    with pytest.raises(verify.SoulError, match=r"forget\.unexpected") as error_info, build.boot_soul() as soul:
        node_id = create_memory(soul)
        forget_memory(soul, node_id)
        assert [deletion.loss.id for deletion in soul.forgets() if not deletion.allowed_by] == [node_id]
    assert [loss.id for finding in error_info.value.findings for loss in finding.nodes] == [node_id]


def test_allowing_applies_only_to_its_block_and_counts_across_dumps(build):
    with build.boot_soul() as soul:
        first_id, second_id, third_id, fourth_id = (create_memory(soul) for _ in range(4))
        with soul.allowing(ids=[first_id, second_id]):
            forget_memory(soul, first_id)
        soul.verify()
        forget_memory(soul, second_id)
        with pytest.raises(verify.SoulError, match=second_id):
            soul.verify()
        with soul.allowing(ids=[third_id, fourth_id], max=1):
            forget_memory(soul, third_id)
            soul.verify()
            forget_memory(soul, fourth_id)
        with pytest.raises(verify.SoulError, match=r"forget\.max"):
            soul.verify()


@pytest.mark.parametrize(
    ("break_repository", "code"),
    [
        (lambda repo: repo.insert_at_boot("return 3;"), "boot.exited"),
        (lambda repo: (repo.root / "soul-contract.lock").unlink(), "pin.no_lock"),
        (lambda repo: repo.replace_text(f"{RUNTIME_PATH}/engram_store.c", "FORGET", "gone"), "witness.log_dead"),
    ],
)
def test_boot_raises_when_soul_cannot_be_observed(repo, break_repository, code):
    break_repository(repo)
    with pytest.raises(verify.SoulError, match=code), verify.boot(repo.root / CONTRACT_PATH):
        pass
