"""Private text stays out of the terminal output and of every report format, unless `--show-content` is given."""

from support.soul_repo import CONTRACT_PATH, SOUL_PATH
from support.soul_variants import add_boot_env, add_snapshot_nodes, format_forget_call, make_memory_node

SECRETS = ("zebrafish", "quokkas", "pin 4711", "marmoset", "sk-wombat", "tok-numbat", "555-0199")
REPORT_FORMATS = ("json", "html", "markdown", "junit", "sarif")


def format_content_expression(node_id):
    return f'json_get(engram_get_node_json(EL_STR("{node_id}")), EL_STR("content"))'


def collect_check_output(repo, *options):
    """Run a `check` that must block. Return its stdout, its stderr and every report as one string."""
    process = repo.run_cli("check", *(f"--report={name}=report.{name}" for name in REPORT_FORMATS), *options)
    assert process.returncode == 1
    reports = [(repo.root / f"report.{name}").read_text() for name in REPORT_FORMATS]
    return "".join([process.stdout, process.stderr, *reports])


def test_reports_redact_memories_variables_tokens_and_fixtures_without_show_content(repo):
    add_snapshot_nodes(
        repo,
        make_memory_node("a", 'My "old" zebrafish tank leaks.\nThe quokkas bit my leg last week.'),
        make_memory_node("b", "pin 4711"),
        make_memory_node("c", "The marmoset knows the way home.", label="The marmoset knows"),
    )
    for node_id in ("a", "b", "c"):
        repo.insert_at_boot(f"println({format_content_expression(node_id)});")
    repo.insert_at_boot(format_forget_call("c"))
    repo.insert_at_boot('println(engram_get_node_json(EL_STR("a")));')
    error_reply = f'with_text(EL_STR("{{}}"), EL_STR("error"), str_slice({format_content_expression("a")}, 9, 40))'
    repo.replace_text(SOUL_PATH, 'route_keyed_get(EL_STR("soul:self"))', error_reply)
    repo.append_text(CONTRACT_PATH, '[[route]]\nrequest = "GET /api/self"')
    repo.replace_text(
        SOUL_PATH, "exit_program(!mem_save());", 'exit_program(mem_exists(engram_get_node_json(EL_STR("a"))));'
    )

    add_boot_env(repo, 'API_KEY = "sk-wombat"')
    repo.insert_at_boot('println(env(EL_STR("API_KEY")));')
    repo.append_text(CONTRACT_PATH, '[[route]]\nrequest = "GET /api/history?token=tok-numbat"\nstatus = 201')
    (repo.root / "safety-contact.json").write_text('{"name": "", "contact_value": "555-0199"}')

    redacted_output = collect_check_output(repo)
    unredacted_output = collect_check_output(repo, "--show-content")
    for code in ("boot.shutdown", "route.error", "forget.unexpected"):
        assert code in redacted_output
    assert [secret for secret in SECRETS if secret in redacted_output] == []
    assert [secret for secret in SECRETS if secret in unredacted_output] == list(SECRETS)
