"""The trigger and the replay scenario that a finding includes."""

import tomllib

import pytest

from support.history_builder import HistoryBuilder, check_histories, make_contract
from verify.contract.model import FileCallFailure, Step
from verify.datamodel.events import BuiltinEntered, BuiltinReturned
from verify.datamodel.history import InjectedFault


@pytest.mark.parametrize("show_content", [False, True])
def test_reproduction_names_trigger_and_redacts_request_text(show_content):
    failure = FileCallFailure("write", "store.*", error="ENOSPC", lasting=True)
    step = Step("POST /notes?key=hunter2", {"text": "hunter2"}, {"Authorization": "hunter2"}, fail=failure)
    builder = HistoryBuilder("disk", replay_steps=(step,)).start_boot()
    builder.record_event(BuiltinEntered, "engram_save", by="remember")
    faults = [InjectedFault("fail", failure, 1, builder.now_ns)]
    builder.record_event(BuiltinReturned, "engram_save", by="remember").save_store(b'{"nodes": [')
    builder.stop_boot(injected_fault_names="fail", injected_faults=faults).start_boot().fail_boot()
    (finding,) = check_histories(builder, show_content=show_content).findings
    assert "write 1 of store.* failed with ENOSPC, persistently, in engram_save < remember < main" in finding.message
    scenario_toml = finding.remedy.partition("\n")[2]
    assert make_contract(scenario_toml).scenario[0].step[0].fail == failure
    assert ("hunter2" in str(tomllib.loads(scenario_toml))) == show_content
