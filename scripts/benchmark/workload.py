"""Generate benchmark repositories: the example, enlarged to the size of a real soul.

At scale 1 the soul has about 33,000 lines and the runtime 6,900. The output depends only on the seed, so the order of
the calls to `rng` must not change.
"""

import json
import random
import re
from pathlib import Path

from verify.contract.lock import pin_runtime
from verify.onboard.demo import create_example_repository

SOUL_LINE_COUNT = 33_000
RUNTIME_LINE_COUNT = 6_900
STORE_NODE_COUNT = 5_113
STORE_BYTES = 47_000_000
WORDS = ("amber", "basin", "cedar", "delta", "ember", "fjord", "grove", "harbour", "inlet", "juniper", "kestrel")
_OMITTED_TABLE_PREFIXES = ("[[boot.profile", "[services", "[[scenario")
# Cumulative probabilities of the kinds of generated statement. The remainder are loops.
_CONDITIONAL_THRESHOLD = 0.5
_ASSIGNMENT_THRESHOLD = 0.75
_CALL_THRESHOLD = 0.9
_STATEMENT_COUNT_DISTRIBUTION = (1.9, 0.8)  # log-normal mu and sigma: about 7 statements in the median function


def create_repository(root: Path, seed: int, source_scale: float = 1, store_scale: float = 0) -> Path:
    """Create a soul whose loop wakes once a minute. A scale of 0 keeps the example's size.

    The contract keeps the example's routes and rules. Like the baseline script, it has no profile or scenario.
    """
    contract = create_example_repository(root)
    rng = random.Random(seed)
    tables = re.split(r"(?m)^(?=\[)", contract.file.read_text())
    contract.file.write_text("".join(table for table in tables if not table.startswith(_OMITTED_TABLE_PREFIXES)))
    source_file = root / contract.soul.source
    source_file.write_text(source_file.read_text().replace("sleep_ms(200);", "sleep_ms(60000);"))
    if source_scale:
        _grow_soul(source_file, rng, int(SOUL_LINE_COUNT * source_scale))
        _grow_runtime(root / contract.runtime.path, rng)
    if store_scale:
        _grow_store(root / "snapshot.json", rng, store_scale)
    pin_runtime(contract)
    return root


def create_graph_repository(root: Path, seed: int, node_count: int = 100_000, edge_count: int = 250_000) -> Path:
    """Create a repository whose store has many small nodes and edges."""
    store_file = create_repository(root, seed, source_scale=0) / "snapshot.json"
    rng = random.Random(seed)
    store = json.loads(store_file.read_text())
    node_template = store["nodes"][0] | {"node_type": "Memory"}
    edge_template = store["edges"][0]
    node_ids = [f"n{index}" for index in range(node_count)]
    for node_id in node_ids:
        content = " ".join(rng.choices(WORDS, k=6))
        store["nodes"].append(node_template | {"id": node_id, "label": "small", "content": content})
    for _ in range(edge_count):
        fields = {"from_id": rng.choice(node_ids), "to_id": rng.choice(node_ids), "weight": round(rng.random(), 3)}
        store["edges"].append(edge_template | fields)
    store_file.write_text(json.dumps(store, separators=(",", ":")))
    return root


def create_routes_repository(root: Path, seed: int, record_type_count: int) -> Path:
    """Create a soul with four more routes for each record type: create, read, replace and delete."""
    source_file = create_repository(root, seed, source_scale=0) / "dist/soul.c"
    rng = random.Random(seed)
    read_branches = ""
    write_branches = ""
    for type_index in range(record_type_count):
        path = f"/api/{rng.choice(WORDS)}{type_index}"
        key_template = f'el_str_concat(EL_STR("{type_index}:"), %s)'
        read_action = 'route_keyed_get(el_str_concat(EL_STR("record:"), %s))'
        read_branches += _generate_prefix_branch("path", f"{path}/", read_action % key_template)
        body_key = key_template % 'json_get(body, EL_STR("name"))'
        write_branches += f'  if (str_eq(request, EL_STR("POST {path}"))) {{ return record_put({body_key}, body); }}\n'
        write_branches += _generate_prefix_branch("request", f"PUT {path}/", f"record_put({key_template}, body)")
        write_branches += _generate_prefix_branch("request", f"DELETE {path}/", f"record_drop({key_template})")
    lookup = 'json_array_get(engram_find_by_label_json(el_str_concat(EL_STR("record:"), name), 1), 0)'
    drop_function = (
        f'el_val_t record_drop(el_val_t name) {{ return route_memory_forget(json_get({lookup}, EL_STR("id"))); }}\n'
    )
    source = source_file.read_text()
    source = re.sub(r"el_val_t handle_read\(.*\{\n", lambda header: header[0] + read_branches, source)
    source = re.sub(r"el_val_t handle_write\(.*\{\n", lambda header: drop_function + header[0] + write_branches, source)
    source_file.write_text(source)
    return root


def _generate_prefix_branch(variable: str, prefix: str, action_template: str) -> str:
    """Return a C branch for a `variable` that starts with `prefix`. The text after it fills `action_template`."""
    action = action_template % f'after({variable}, EL_STR("{prefix}"))'
    return f'  if (str_starts_with({variable}, EL_STR("{prefix}"))) {{ return {action}; }}\n'


def _generate_literal(rng: random.Random) -> str:
    return f'EL_STR("{rng.choice(WORDS)}-{rng.randrange(10_000)}")'


def _generate_statement(rng: random.Random, index: int, callee_count: int) -> str:
    sample = rng.random()
    if sample < _CONDITIONAL_THRESHOLD:
        predicate = rng.choice(("str_eq", "str_contains", "str_starts_with"))
        condition = f"{predicate}(topic, {_generate_literal(rng)})"
        return f"  if ({condition}) {{\n    return el_str_concat({_generate_literal(rng)}, reply);\n  }}\n"
    if sample < _ASSIGNMENT_THRESHOLD:
        expression = (
            f"el_str_concat(el_str_concat(reply, json_get(topic, {_generate_literal(rng)})), {_generate_literal(rng)})"
        )
        return f"  el_val_t part{index} = {expression};\n  reply = part{index};\n"
    if sample < _CALL_THRESHOLD and callee_count:
        return f"  reply = policy_{rng.randrange(callee_count)}(json_quote(reply), {_generate_literal(rng)});\n"
    return (
        f"  el_val_t at{index} = json_array_len(topic);\n  while (at{index} > 0) {{\n"
        f"    at{index} = (at{index} - 1);\n"
        f"    reply = json_array_push(reply, json_array_get(topic, at{index}));\n  }}\n"
    )


def _grow_soul(file: Path, rng: random.Random, line_count: int) -> None:
    source = file.read_text()
    functions = []
    missing_line_count = line_count - source.count("\n")
    while missing_line_count > 0:
        statement_count = 1 + int(rng.lognormvariate(*_STATEMENT_COUNT_DISTRIBUTION))
        statements = "".join(_generate_statement(rng, index, len(functions)) for index in range(statement_count))
        signature = f"el_val_t policy_{len(functions)}(el_val_t topic, el_val_t reply)"
        functions.append(f"{signature} {{\n{statements}  return reply;\n  return 0;\n}}\n\n")
        missing_line_count -= functions[-1].count("\n") + 1
    prototypes = "".join(f"{function.partition(' {')[0]};\n" for function in functions)
    source = source.replace('#include "el_runtime.h"\n', f'#include "el_runtime.h"\n\n{prototypes}', 1)
    file.write_text(source.replace("int main(", "".join(functions) + "int main(", 1))


def _grow_runtime(directory: Path, rng: random.Random) -> None:
    missing_line_count = RUNTIME_LINE_COUNT - sum(file.read_text().count("\n") for file in directory.glob("*.c"))
    functions = []
    while missing_line_count > 0:
        loops = "".join(
            f"    for (const char *at = EL_CSTR(text); *at && used < sizeof copy - 2; at++) {{\n"
            f"        if (*at == {rng.randrange(35, 126)}) copy[used++] = (char)(hash % 26 + 'a');\n"
            f"        else hash = hash * {rng.randrange(3, 999)} + (unsigned char)*at;\n    }}\n"
            for _ in range(rng.randint(2, 5))
        )
        functions.append(
            f"\nel_val_t str_digest_{len(functions)}(el_val_t text) {{\n"
            "    char copy[256];\n    size_t used = 0, hash = 0;\n"
            f"{loops}    copy[used] = 0;\n"
            "    return el_str_concat(EL_STR(copy), int_to_str((el_val_t)hash));\n}\n"
        )
        missing_line_count -= functions[-1].count("\n")
    with (directory / "el_runtime.c").open("a") as runtime_file:
        runtime_file.writelines(functions)


def _grow_store(file: Path, rng: random.Random, scale: float) -> None:
    store = json.loads(file.read_text())
    node_template = store["nodes"][0]
    added_count = int(STORE_NODE_COUNT * scale) - len(store["nodes"])
    bytes_per_node = int(STORE_BYTES * scale) // added_count - len(json.dumps(node_template))
    words_per_node = bytes_per_node * len(WORDS) // len(" ".join(WORDS) + " ")
    for index in range(added_count):
        content = " ".join(rng.choices(WORDS, k=words_per_node))
        fields = {"id": f"bulk-{index}", "node_type": "Memory", "label": f"bulk:{index}", "content": content}
        store["nodes"].append(node_template | fields)
    file.write_text(json.dumps(store))
