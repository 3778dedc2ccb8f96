import re
import shutil
import subprocess
import tomllib

import pytest

from support.paths import C_SOURCES_DIRECTORY
from support.soul_repo import CONTRACT_PATH, RUNTIME_PATH, SNAPSHOT_PATH, SOUL_PATH, SoulRepo, get_finding_codes
from verify.base.errors import InputError, RefusedError
from verify.contract.model import BOOT_COUNTER_RULE, ForgetRule
from verify.onboard.initialise import InitOptions, initialize_contract

LOCK_PATH = "soul-contract.lock"


def remove_contract_and_lock(repo):
    (repo.root / CONTRACT_PATH).unlink()
    (repo.root / LOCK_PATH).unlink()
    return repo


def run_init(repo, **options):
    """Run init at -O0, for which the other tests have filled the build cache, and return the draft."""
    return initialize_contract(repo.root / CONTRACT_PATH, InitOptions(cflags=("-O0",), **options)).draft


def approve_rule(repo, label):
    text, replacement_count = re.subn(
        rf'# \[\[forget]]\n# label = "{label}"\n(# .*\n)+',
        lambda match: match[0].replace("# ", ""),
        (repo.root / CONTRACT_PATH).read_text(),
    )
    assert replacement_count == 1
    (repo.root / CONTRACT_PATH).write_text(text)


def read_files(repo):
    return {file: file.read_bytes() for file in repo.root.rglob("*") if file.is_file()}


def test_init_drafts_example_contract_that_passes_once_prune_is_approved(repo):
    process = remove_contract_and_lock(repo).run_cli("init", "--cflag=-O0")
    assert process.returncode == 0, process.stderr
    contract = repo.contract
    assert contract.forget == (BOOT_COUNTER_RULE,)
    assert contract.boot.env == {"SOUL_CGI_ID": "ntn-genesis", "SOUL_ENGRAM_PATH": "{store}", "NEURON_PORT": "{port}"}
    assert contract.boot.profile[0].env == {"EMBED_URL": "{embedder}"}
    assert contract.boot.profile[1].env == {"EMBED_URL": "{embedder}", "ENGRAM_URL": "{engram}"}
    assert "Nothing states what /api/neuron/recall must find" in process.stdout
    assert contract.store.snapshot == SNAPSHOT_PATH
    assert "contact_value" in next(route for route in contract.route if "safety" in route.request).fields
    assert not any("recall" in route.request for route in contract.route)
    assert "GET /api/neuron/recall: its code can write" in (repo.root / CONTRACT_PATH).read_text()
    assert {scenario.name.removesuffix(" keeps what it is given") for scenario in contract.scenario} == {
        "POST /api/neuron/memory",
        "POST /api/neuron/memory/update",
        "POST /api/sessions",
        "PUT /api/records/{}",
    }
    approve_rule(repo, "session-start")
    assert repo.contract.forget[1] == ForgetRule(label="session-start", keep=10)
    assert get_finding_codes(repo.run_gate()) == set()


def test_init_warns_of_mass_deletion_and_draft_blocks_it(tmp_path):
    repo = remove_contract_and_lock(SoulRepo(tmp_path / "repo", faulty=True))
    draft = run_init(repo, env={"EMBED_URL": ""})  # the runtime's own vectors are enough, and quicker
    assert any("Mass deletion" in text and "mem_boot_count_inc" in text for text in draft.warnings)
    assert {suggestion.rule.label for suggestion in draft.rule_suggestions} <= {"session-start", "telemetry:heartbeat"}
    repo.append_text(CONTRACT_PATH, '[[forget]]\nlabel = "session-start"\nkeep = 10')
    assert "forget.unexpected" in get_finding_codes(repo.run_gate())


@pytest.fixture
def other_soul_repo(repo):
    headers = b"#include <curl/curl.h>\n#include <openssl/sha.h>\n"
    if subprocess.run(["cc", "-E", "-"], input=headers, capture_output=True, timeout=60).returncode:
        pytest.skip("needs the headers of libcurl and OpenSSL")
    shutil.copy(C_SOURCES_DIRECTORY / "other_soul.c", repo.root / SOUL_PATH)
    (repo.root / SNAPSHOT_PATH).unlink()
    return remove_contract_and_lock(repo)


def test_init_infers_settings_of_soul_unlike_example(other_soul_repo):
    (other_soul_repo.root / "Makefile").write_text(
        "CFLAGS = -DHAVE_CURL\nsoul: dist/soul.c\n\t$(CC) $(CFLAGS) $^ -o $@\n"
    )
    draft = run_init(other_soul_repo)
    assert {"curl", "crypto"} <= set(draft.libs)
    assert (draft.port, draft.store_path) == (7770, "{home}/.neuron/graph/memories.json")
    assert draft.env == {"SOUL_CGI_ID": "ntn-genesis", "SOUL_EMBEDDING_URL": "{embedder}/v1/embeddings"}
    assert {"127.0.0.1:7771", "llm.invalid:443"} == set(draft.offline_addresses)
    routes = {route.request: (route.equals, route.fields) for route in draft.routes}
    assert routes.keys() == {"GET /health", "GET /api/safety-contact", "GET /api/about"}
    assert routes["GET /health"] == ({"status": "alive"}, ())
    assert routes["GET /api/about"] == ({}, ("name",))
    assert [suggestion.rule for suggestion in draft.rule_suggestions] == [ForgetRule(label="awake", keep=25)]
    approve_rule(other_soul_repo, "awake")
    assert get_finding_codes(other_soul_repo.run_gate()) == set()


def test_init_warns_of_what_it_cannot_infer(other_soul_repo):
    (other_soul_repo.root / "safety-contact.json").unlink()
    other_soul_repo.replace_text(
        SOUL_PATH, 'env(EL_STR("HOME")), EL_STR("/.neuron/graph/', 'env(EL_STR("SOUL_DATA_DIR")), EL_STR("/'
    )
    other_soul_repo.insert_at_boot('prune_by_label(EL_STR("values"), 0);')
    other_soul_repo.insert_at_boot(
        'create_node(EL_STR("Load 1."), EL_STR("Telemetry"), EL_STR("load")); engram_prune_telemetry(172800000);'
    )
    draft = run_init(other_soul_repo)
    assert (draft.env["SOUL_DATA_DIR"], draft.store_path) == ("{home}/data", "{home}/data/memories.json")
    assert not any("safety" in route.request for route in draft.routes)
    for expected_text in ("safety contact is not checked", "-DHAVE_CURL", "Stray deletion: prune_by_label"):
        assert any(expected_text in warning for warning in draft.warnings), expected_text
    uncommented = re.sub("(?m)^# ", "", (other_soul_repo.root / CONTRACT_PATH).read_text())
    rules = {rule.pop("label"): rule for rule in tomllib.loads(uncommented)["forget"][1:]}
    assert rules == {"awake": {"keep": 25}, "load": {"older_than": "48h"}}


def test_init_never_overwrites_contract(repo):
    files_before = read_files(repo)
    process = repo.run_cli("init")
    assert process.returncode == 2
    assert "already exists" in process.stderr
    assert read_files(repo) == files_before


def test_init_keeps_and_enforces_existing_lock(repo):
    (repo.root / CONTRACT_PATH).unlink()
    repo.append_text(f"{RUNTIME_PATH}/el_runtime.c", "/* drift */")
    files_before = read_files(repo)
    with pytest.raises(RefusedError, match=r"(?s)el_runtime\.c.*move soul-contract\.lock away"):
        run_init(repo)
    assert read_files(repo) == files_before


@pytest.mark.parametrize(
    ("statements", "error_type", "expected_message"),
    [
        ('eprintln(EL_STR("set API_KEY")); exit_program(4);', InputError, r"(?s)status 4.*--env.*set API_KEY"),
        ("el_val_t no_such_builtin(void); no_such_builtin();", RefusedError, "no_such_builtin"),
    ],
)
def test_init_writes_no_file_after_failure(repo, statements, error_type, expected_message):
    files_before = read_files(remove_contract_and_lock(repo.insert_at_boot(statements)))
    with pytest.raises(error_type, match=expected_message):
        run_init(repo)
    assert read_files(repo) == files_before
