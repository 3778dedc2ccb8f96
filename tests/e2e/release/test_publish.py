import signal
import subprocess
from pathlib import Path

import pytest

from support.release_builder import (
    ARTIFACT_BYTES,
    CLI_PATH,
    TIMEOUT_SECONDS,
    assert_nothing_published,
    make_offline_environment,
    run_offline_cli,
)
from verify.base.errors import InputError, RefusedError
from verify.release.publish import publish_release
from verify.release.verification import VerificationPolicy, verify_release


@pytest.fixture
def release(signed_artifact, signer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return verify_release(signed_artifact, VerificationPolicy(signer.expected_signer))


def test_publish_passes_private_copy_and_returns_exit_status(signed_artifact, key_files, tmp_path):
    script = 'echo swapped > "$2"; cp "$1" published; echo "$1"; stat -c %a "${1%/*}"; echo "$3"; exit 7'
    command = ["sh", "-c", script, "sh", "{artifact}", signed_artifact, "$HOME {x} --key"]
    process = run_offline_cli("publish", signed_artifact, "--key", key_files[1], "--", *command, cwd=tmp_path)
    copy_path, mode, literal_argument = process.stdout.splitlines()
    assert (process.returncode, mode, literal_argument) == (7, "700", "$HOME {x} --key")
    assert (tmp_path / "published").read_bytes() == ARTIFACT_BYTES
    assert Path(copy_path).name == "soul"
    assert not Path(copy_path).parent.exists()


def test_publish_ignores_change_after_verification(release, signed_artifact):
    signed_artifact.write_bytes(b"swapped")
    assert publish_release(release, ["dd", "if={artifact}", "of=published", "status=none"]) == 0
    assert Path("published").read_bytes() == ARTIFACT_BYTES


def test_publish_copies_bundle_and_existing_companions(release, signed_artifact, capfd):
    signed_artifact.with_name("soul.debug").unlink()
    assert publish_release(release, ["sh", "-c", 'test -x "$1" && ls "${1%/*}"', "sh", "{artifact}"]) == 0
    assert capfd.readouterr().out.split() == ["soul", "soul.cdx.json", "soul.sigstore.json"]
    with pytest.raises(RefusedError, match="missing companion"):
        publish_release(release, ["cp", "{artifact}", "{artifact}.debug", "."])
    assert not Path("soul").exists()


def test_publish_rejects_changed_companion(signed_artifact, key_files):
    signed_artifact.with_name("soul.cdx.json").write_bytes(b"{}")
    assert_nothing_published(signed_artifact, ["--key", key_files[1]], "soul.cdx.json: changed companion")


def test_publish_finds_companions_of_renamed_release_and_ignores_others(signed_artifact, signer, tmp_path):
    for suffix in ("", ".sigstore.json", ".cdx.json"):
        signed_artifact.with_name(f"soul{suffix}").rename(signed_artifact.with_name(f"soul-1.0{suffix}"))
    signed_artifact.with_name("soul.cdx.json").write_bytes(b"of the next release")
    release = verify_release(signed_artifact.with_name("soul-1.0"), VerificationPolicy(signer.expected_signer))
    assert publish_release(release, ["cp", "{artifact}.cdx.json", "{artifact}.debug", str(tmp_path)]) == 0
    assert b"CycloneDX" in (tmp_path / "soul-1.0.cdx.json").read_bytes()


def test_publish_sets_artifact_environment_variable(signed_artifact, key_files, tmp_path):
    (tmp_path / "upload.sh").write_text('cp "$VERIFY_SOUL_ARTIFACT" published')
    process = run_offline_cli("publish", signed_artifact, "--key", key_files[1], "--", "sh", "upload.sh", cwd=tmp_path)
    assert (process.returncode, (tmp_path / "published").read_bytes()) == (0, ARTIFACT_BYTES)
    assert "has no {artifact}" in process.stderr


@pytest.mark.parametrize(
    "argument",
    [
        "{path}",
        "link",
        "file=@link",
        "cp ./link elsewhere",
        "{directory}/",
        "cp -r '{directory}' x",
        "cp '{directory}'/* x",
    ],
)
def test_publish_rejects_argument_that_selects_original_file(argument, release, signed_artifact):
    Path("link").symlink_to(signed_artifact)
    with pytest.raises(InputError, match="for the verified copy"):
        publish_release(
            release,
            ["sh", "-c", "touch ran", "-c", argument.format(path=signed_artifact, directory=signed_artifact.parent)],
        )
    assert not Path("ran").exists()


def test_publish_reports_missing_command(signed_artifact, key_files):
    process = run_offline_cli("publish", signed_artifact, "--key", key_files[1], "--", "no-such-uploader", "{artifact}")
    assert process.returncode == 2
    assert "no-such-uploader: cannot run it" in process.stderr


def test_publish_returns_failure_when_command_is_killed(release):
    assert publish_release(release, ["sh", "-c", "kill -KILL $$", "{artifact}"]) == 128 + signal.SIGKILL


def test_publish_stops_command_and_removes_copy_on_sigterm(signed_artifact, key_files):
    script = 'echo "$0"; kill -TERM $PPID; exec sleep 60'
    command = [CLI_PATH, "publish", signed_artifact, "--key", key_files[1], "--", "sh", "-c", script, "{artifact}"]
    process = subprocess.run(
        command, env=make_offline_environment(), capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 128 + signal.SIGTERM
    assert not Path(process.stdout.strip()).parent.exists()
