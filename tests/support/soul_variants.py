"""Helpers that build variants of the example soul, and that inspect the gate's result."""

import json
import re

from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH, SNAPSHOT_PATH, SOUL_PATH, get_deciding_findings
from verify.datamodel.finding_codes import FindingCode
from verify.onboard.demo import create_example_repository

STORE_C = f"{RUNTIME_PATH}/engram_store.c"
SNAPSHOT_C = f"{RUNTIME_PATH}/engram_snapshot.c"
LOOKUP_C = f"{RUNTIME_PATH}/engram_lookup.c"
SERVER_C = f"{RUNTIME_PATH}/http_server.c"
SYSTEM_C = f"{RUNTIME_PATH}/el_system.c"
SELF_ID = "identity-self"
PURPOSE_ID = "identity-purpose"
NATURE_ID = "identity-nature"
LINEAGE_ID = "identity-lineage"
FORGET_LOG_STATEMENT = (
    'DIAG("FORGET %s type=%s label=%s cause=%s", '
    "quoted(node->id), quoted(node->node_type), quoted(node->label), cause);"
)
SHUTDOWN_HOOK_STATEMENT = 'on_terminate(EL_STR("soul_shutdown"));'
_LIBC_HEADERS = (
    "errno fcntl netdb poll pthread semaphore signal stdio sys/epoll sys/select sys/socket sys/syscall"
    " sys/timerfd sys/wait threads time unistd"
)


def format_forget_call(node_id):
    return f'mem_forget(EL_STR("{node_id}"));'


def format_forget_by_label_call(label):
    """Return a C statement that deletes the first node with `label`."""
    return f'mem_forget(json_get(json_array_get(engram_find_by_label_json(EL_STR("{label}"), 1), 0), EL_STR("id")));'


def add_libc_source(repo, source=""):
    """Include the libc headers, and insert C `source` where it can call the soul's own functions."""
    includes = "".join(f"#include <{name}.h>\n" for name in _LIBC_HEADERS.split())
    repo.replace_text(SOUL_PATH, "#include <stdint.h>", f"#define _GNU_SOURCE\n{includes}#include <stdint.h>")
    return repo.replace_text(SOUL_PATH, "el_val_t boot_count;", f"el_val_t boot_count;\n{source}")


def disable_saving(repo):
    return repo.replace_text(SOUL_PATH, "(mem_is_remote() || engram_save(snapshot_path))", "1")


def remove_snapshot(repo):
    return repo.replace_text(CONTRACT_PATH, 'snapshot = "snapshot.json"', "")


def insert_in_heartbeat(repo, statements):
    return repo.replace_text(SOUL_PATH, "  el_val_t hourly =", f"  {statements}\n  el_val_t hourly =")


def add_boot_settings(repo, lines):
    return repo.replace_text(CONTRACT_PATH, 'ready = "/health"', f'ready = "/health"\n{lines}')


def add_boot_env(repo, lines):
    return repo.replace_text(CONTRACT_PATH, "[boot.env]", f"[boot.env]\n{lines}")


def add_example_scenarios(repo, *name_prefixes):
    """Append the example's scenarios whose names start with one of `name_prefixes`, or all if none is given."""
    example_root = repo.root.with_name("whole")
    create_example_repository(example_root)
    _, *scenarios = re.split(r"(?m)^(?=\[\[scenario\]\])", (example_root / CONTRACT_PATH).read_text())
    for scenario in scenarios:
        if not name_prefixes or any(f'name = "{prefix}' in scenario for prefix in name_prefixes):
            repo.append_text(CONTRACT_PATH, scenario)
    return repo


def make_memory_node(node_id, content, label="note", node_type="Memory", **extra_fields):
    node = {"id": node_id, "content": content, "node_type": node_type, "label": label, "created_at": 17e11}
    return node | extra_fields


def add_snapshot_nodes(repo, *nodes):
    snapshot_path = repo.root / SNAPSHOT_PATH
    store = json.loads(snapshot_path.read_bytes())
    store["nodes"].extend(nodes)
    snapshot_path.write_text(json.dumps(store))
    return repo


def filter_findings(result, code):
    """Return the findings with `code`. An unknown code raises ValueError, so that no assertion passes vacuously."""
    finding_code = FindingCode(code)
    return [finding for finding in result.findings if finding.code == finding_code]


def get_lost_nodes(result, code=None):
    """Return the nodes of the deciding findings by id. If `code` is given, use only the findings with that code."""
    findings = [finding for finding in get_deciding_findings(result) if code in (None, finding.code)]
    return {node.id: node for finding in findings for node in finding.nodes}


def assert_passes(result):
    messages = [f"{finding.code}: {finding.message}" for finding in get_deciding_findings(result)]
    assert (result.verdict, messages) == ("pass", [])
