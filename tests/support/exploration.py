"""Run exploration without the other `--deep` trials, and replace the example soul's routes."""

import re

import pytest

from support.paths import C_SOURCES_DIRECTORY
from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH, SOUL_PATH
from verify.contract.lock import pin_runtime
from verify.report.formatting import split_remedy
from verify.trials import deep_schedule

TOKEN = "s3cr3t-quokka"
# The name of `untraced_lookup` matches no pattern of the builtins whose comparisons are traced.
_EXTRA_BUILTINS = """
el_val_t str_index_of(el_val_t text, el_val_t part) {
    const char *match = strstr(EL_CSTR(text), EL_CSTR(part));
    return match ? match - EL_CSTR(text) : -1;
}
el_val_t untraced_lookup(el_val_t object, el_val_t key) { return json_get(object, key); }
"""
OTHER_CONTRACT_LINES = f"""
[[services.stub]]
port = 9099
json = {{ text = "Noted." }}

[[scenario]]
name = "a thread is created"
[[scenario.step]]
request = "POST /v2/threads"
json = {{ _auth = "{TOKEN}", thread = {{ subject = "Gardens" }} }}
"""


def run_exploration(repo, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deep_schedule, "_queue_trigger_trials", lambda *_: None)
        return repo.run_gate(deep=True, **options)


def replace_routes(repo, file_name, fault=0, contract_lines=""):
    """Replace the example's routes with those of the C file `file_name`, compiled with FAULT defined as `fault`."""
    source = (repo.root / SOUL_PATH).read_text()
    prologue = source[: source.index("el_val_t route_safety_contact(void) {")]
    saved_reply = re.search(r"el_val_t saved_reply\(el_val_t id\) \{.*?\n\}\n", source, re.S)[0]
    routes = f"#define FAULT {fault}\n{(C_SOURCES_DIRECTORY / file_name).read_text()}"
    main = source[source.index("int main(") :].replace("handle_request", "handle_test_request")
    (repo.root / SOUL_PATH).write_text(prologue + saved_reply + routes + main)
    tables = re.split(r"(?m)^(?=\[)", (repo.root / CONTRACT_PATH).read_text())
    kept_tables = [table for table in tables if not table.startswith(("[[route", "[recall"))]
    (repo.root / CONTRACT_PATH).write_text("".join(kept_tables) + contract_lines)
    repo.replace_text(CONTRACT_PATH, "[boot.env]\n", f'[boot.env]\nTOKEN = "{TOKEN}"\n')
    repo.append_text(f"{RUNTIME_PATH}/el_runtime.c", _EXTRA_BUILTINS)
    pin_runtime(repo.contract)
    return repo


def get_replay_scenario(finding):
    return split_remedy(finding)[1]
