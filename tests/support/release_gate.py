"""Run `release` without the deep trials."""

import msgspec
import pytest

from verify.gate.options import GateOptions
from verify.release import pipeline


@pytest.fixture(autouse=True)
def gate_without_deep_trials(monkeypatch):
    verify_soul = pipeline.verify_soul

    def verify_without_deep_trials(contract, options, *args, **kwargs):
        assert options.deep
        shallow_options = msgspec.structs.replace(options, deep=False)
        result, artifacts, tool_sandbox = verify_soul(contract, shallow_options, *args, **kwargs)
        return msgspec.structs.replace(result, deep=True).attach_seal(), artifacts, tool_sandbox

    monkeypatch.setattr(pipeline, "verify_soul", verify_without_deep_trials)


def run_release(repo, signer, key, **options):
    return pipeline.run_release(repo.contract, GateOptions(out=repo.root / "out", **options), signer, key)
