"""An error in a late stage of the gate adds an INCONCLUSIVE finding, and discards no completed history."""

import pytest

from support.exploration import run_exploration
from support.git_repository import commit_and_tag
from support.soul_repo import CONTRACT_PATH, SOUL_PATH, get_finding_codes
from verify.base.errors import HostResourceError, InputError, SandboxError
from verify.trials import queue, rollback

DELETE_IDENTITY = 'mem_forget(json_get(json_array_get(engram_find_by_label_json(EL_STR("self"), 1), 0), EL_STR("id")));'
WRITE_SCENARIO = (
    '[[scenario]]\nname = "write"\nstep = [{ request = "POST /api/neuron/memory", json = { content = "Tea." } }]'
)


def raise_internal_error(*_):
    raise KeyError("private text")


def fail_trials(monkeypatch, error, predicate, module=queue):
    """Raise `error` in place of each trial for which `predicate` is true."""
    run_trial = module.run_trial

    def run_or_raise(soul, trial):
        if predicate(trial):
            raise error
        return run_trial(soul, trial)

    monkeypatch.setattr(module, "run_trial", run_or_raise)


def is_key_quoting_trial(trial):
    return trial.purpose == "quoted"


@pytest.mark.parametrize(
    ("error", "error_code"),
    [
        (KeyError("private text"), "witness.internal_error"),
        (SandboxError("the launcher died", "Run again."), "sandbox.unavailable"),
        (HostResourceError("memory ran out", "Free some."), "sandbox.unavailable"),
    ],
)
def test_gate_blocks_loss_seen_before_a_trial_raises(repo, monkeypatch, error, error_code):
    fail_trials(monkeypatch, error, is_key_quoting_trial)
    result = repo.insert_at_boot(DELETE_IDENTITY).run_gate()
    assert result.verdict == "block"
    outcomes = {(finding.code, finding.outcome) for finding in result.findings}
    assert outcomes >= {("forget.unexpected", "block"), (error_code, "inconclusive")}


@pytest.mark.parametrize("predicate", [is_key_quoting_trial, lambda trial: trial.initial_state.is_private])
def test_gate_reports_only_the_error_for_healthy_soul_with_missing_trials(repo, monkeypatch, predicate):
    """With --strict, a delete site that only a missing trial would have reached must not block."""
    fail_trials(monkeypatch, KeyError(), predicate)
    result = repo.run_gate(strict=True)
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"witness.internal_error"})


@pytest.mark.parametrize("error", [InputError("bad file"), KeyboardInterrupt()])
def test_gate_propagates_input_error_and_interrupt_from_a_trial(repo, monkeypatch, error):
    fail_trials(monkeypatch, error, is_key_quoting_trial)
    with pytest.raises(type(error)):
        repo.insert_at_boot(DELETE_IDENTITY).run_gate()


def test_gate_blocks_when_source_location_raises(repo, monkeypatch):
    monkeypatch.setattr("verify.gate.pipeline.add_source_locations", raise_internal_error)
    result = repo.insert_at_boot(DELETE_IDENTITY).run_gate()
    assert result.verdict == "block"
    assert get_finding_codes(result) >= {"forget.unexpected", "witness.internal_error"}


def test_gate_blocks_when_shrinking_raises(repo, monkeypatch):
    monkeypatch.setattr("verify.gate.pipeline.run_minimal_replays", raise_internal_error)
    repo.append_text(CONTRACT_PATH, '[explore]\nskip = ["GET /api/*", "PUT /*", "DELETE /*", "POST /api/*/*/*"]')
    repo.replace_text(SOUL_PATH, 'mem_store(content, EL_STR("M', 'mem_store(str_slice(content, 0, 8191), EL_STR("M')
    result = run_exploration(repo)
    assert (result.verdict, get_finding_codes(result)) == ("block", {"store.text_lost", "witness.internal_error"})


@pytest.mark.parametrize(("statement", "expected_verdict"), [("", "inconclusive"), (DELETE_IDENTITY, "block")])
def test_gate_checks_own_trials_when_previous_release_raises(repo, monkeypatch, statement, expected_verdict):
    monkeypatch.setattr("verify.gate.pipeline.run_previous_release", raise_internal_error)
    commit_and_tag(repo, "v1")
    result = repo.insert_at_boot(statement).run_gate(previous="v1")
    assert result.verdict == expected_verdict
    assert "witness.internal_error" in get_finding_codes(result)


def test_gate_checks_completed_rollbacks_when_single_write_trial_raises(repo, monkeypatch):
    fail_trials(monkeypatch, KeyError(), lambda trial: trial.actions[0].name == "upgraded", rollback)
    commit_and_tag(repo.append_text(CONTRACT_PATH, WRITE_SCENARIO), "v1")
    result = repo.run_gate(previous="v1")
    assert (result.verdict, get_finding_codes(result)) == ("inconclusive", {"witness.internal_error"})
    assert any(boot.program == "previous" for boot in result.boots)
