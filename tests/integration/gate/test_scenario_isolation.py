"""No scenario hides a defect in another scenario, or fails because of another's side effects."""

import resource

import pytest

from support.soul_repo import CONTRACT_PATH, SOUL_PATH, get_deciding_findings, get_finding_codes
from support.soul_variants import SELF_ID

SAVE_STORE = "engram_save(snapshot_path);"
FORGET_SELF = f'engram_forget(EL_STR("{SELF_ID}")); {SAVE_STORE}'
IS_FULL_STORE = "engram_node_count() > 200"  # false on every miniature
IS_PROFILE_ACTIVE = 'str_len(env(EL_STR("TIDY")))'
HANDLER_START = "  el_val_t path = url_path(target);\n  if (str_eq(method"
RETURN_FLAG = r'return EL_STR(flag ? "{\"ok\":true,\"flag\":1}" : "{\"ok\":true,\"flag\":0}");'


def format_store_call(content):
    return f'mem_store(EL_STR("{content}"), EL_STR("Memory"), EL_STR("note"), EL_STR(""));'


def add_route_scenarios(repo, **routes):
    """Add a route and a one-step scenario for each keyword.

    Each value is a list: the route's C statements, then any further TOML lines of the step.
    """
    repo.add_declarations("static int flag;")
    for name, (statements, *step_lines) in routes.items():
        route = f'if (str_eq(target, EL_STR("/{name}"))) {{ {statements} {RETURN_FLAG} }}'
        repo.replace_text(SOUL_PATH, HANDLER_START, f"{route}\n{HANDLER_START}")
        step = "\n".join([f'request = "POST /{name}"', *step_lines])
        repo.append_text(CONTRACT_PATH, f'[[scenario]]\nname = "{name}"\n[[scenario.step]]\n{step}')


def enable_fast_loop(repo, statements=""):
    """Make the soul tick every 200 ms, and run the C `statements` on each tick."""
    repo.add_declarations("#include <time.h>")
    repo.replace_text(SOUL_PATH, "sleep_ms(60000);", f"sleep_ms(200); {statements}")


def add_scheduled_deletion(repo, is_due, is_faulty):
    """Add a fast loop that, if `is_faulty`, deletes a memory of the full store when the C condition `is_due` holds."""
    enable_fast_loop(repo, f"if (flag && {is_due} && {IS_FULL_STORE} && {int(is_faulty)}) {{ {FORGET_SELF} }}")


def add_watchdog(repo, statements):
    """Add a fast loop that runs the C `statements` when more than 45 seconds pass between two ticks."""
    enable_fast_loop(repo, f"static long last; if (last && time(0) - last > 45) {{ {statements} }} last = time(0);")


with_and_without_deletion = pytest.mark.parametrize(
    ("is_faulty", "expected_codes"), [(False, set()), (True, {"forget.unexpected"})]
)


def test_gate_passes_scenarios_that_would_conflict_in_one_boot(repo):
    add_route_scenarios(repo, sets=["flag = 1;"], reads=["", "equals = { flag = 0 }"])
    assert repo.run_gate().verdict == "pass"


@pytest.mark.parametrize(("statements", "expected_codes"), [("flag = 1;", set()), ("", {"route.equals"})])
def test_scenario_expectation_is_not_satisfied_by_earlier_scenario(repo, statements, expected_codes):
    add_route_scenarios(repo, sets=["flag = 1;"], relies=[statements, "equals = { flag = 1 }"])
    result = repo.run_gate()
    assert get_finding_codes(result) == expected_codes
    assert all(finding.message.startswith("Scenario 'relies'") for finding in get_deciding_findings(result))


@pytest.mark.parametrize(
    ("statements", "expected_codes"),
    [
        (format_store_call("one") + SAVE_STORE, set()),
        (f"{format_store_call('one')} if (!({IS_FULL_STORE})) {SAVE_STORE}", {"store.write_lost"}),
        (f"{SAVE_STORE} {format_store_call('one')} if (!({IS_FULL_STORE})) {SAVE_STORE}", {"store.write_lost"}),
    ],
)
def test_scenario_write_is_not_saved_by_later_scenario(repo, statements, expected_codes):
    repo.replace_text(SOUL_PATH, "exit_program(!mem_save());", "exit_program(0);")
    repo.replace_text(SOUL_PATH, "hourly || (pruned > 0)", "0")
    add_route_scenarios(repo, first=[statements], second=[format_store_call("two") + SAVE_STORE])
    assert get_finding_codes(repo.run_gate()) == expected_codes


@with_and_without_deletion
def test_scenario_starts_with_memory_that_earlier_scenario_may_delete(repo, is_faulty, expected_codes):
    add_route_scenarios(
        repo,
        takes=[FORGET_SELF, f'forget = [{{ ids = ["{SELF_ID}"] }}]'],
        loses=[f"if ({int(is_faulty)} && {IS_FULL_STORE}) {{ {FORGET_SELF} }}"],
    )
    assert get_finding_codes(repo.run_gate()) == expected_codes


@with_and_without_deletion
@pytest.mark.parametrize(("flag_value", "is_due"), [("time(0) + 500", "time(0) > flag"), ("1500", "!--flag")])
def test_gate_runs_work_scheduled_by_scenario_on_full_store(repo, flag_value, is_due, is_faulty, expected_codes):
    add_scheduled_deletion(repo, is_due, is_faulty)
    add_route_scenarios(repo, schedules=[f"flag = {flag_value};"], cancels=["flag = 0;"])
    assert get_finding_codes(repo.run_gate()) == expected_codes


@with_and_without_deletion
@pytest.mark.parametrize(
    ("statements", "is_due"),
    [
        (f"if ({IS_PROFILE_ACTIVE}) flag = 1500;", "!--flag"),
        ("flag = 1500;", f"!--flag && {IS_PROFILE_ACTIVE}"),
    ],
)
def test_gate_runs_tick_counted_work_of_profile_on_full_store(repo, statements, is_due, is_faulty, expected_codes):
    add_scheduled_deletion(repo, is_due, is_faulty)
    repo.append_text(CONTRACT_PATH, '[[boot.profile]]\nname = "tidy"\nenv = { TIDY = "1" }')
    add_route_scenarios(repo, schedules=[statements])
    assert get_finding_codes(repo.run_gate()) == expected_codes


@pytest.mark.parametrize(("max_node_count", "expected_codes"), [(100_000, set()), (200, {"forget.unexpected"})])
def test_gate_runs_tick_counted_work_on_full_store(repo, max_node_count, expected_codes):
    enable_fast_loop(
        repo, f"static int ticks; if (++ticks == 1500 && engram_node_count() > {max_node_count}) {{ {FORGET_SELF} }}"
    )
    result = repo.run_gate()
    assert get_finding_codes(result) == expected_codes
    (boot,) = (boot for boot in result.boots if boot.name.endswith("every tick"))
    assert 299 < boot.window_seconds < 400


def test_miniature_store_contains_node_that_request_deletes(repo):
    target_id = [node for node in repo.read_snapshot_nodes() if node["node_type"] == "Knowledge"][-1]["id"]
    requested_id = 'json_get(body, EL_STR("id"))'
    node_exists = f"str_contains(engram_get_node_json({requested_id}), {requested_id})"
    statements = f'engram_forget({node_exists} ? {requested_id} : EL_STR("{SELF_ID}")); {SAVE_STORE}'
    enable_fast_loop(repo)
    add_route_scenarios(
        repo, deletes=[statements, f'json = {{ id = "{target_id}" }}', f'forget = [{{ ids = ["{target_id}"] }}]']
    )
    result = repo.run_gate()
    assert result.verdict == "pass"
    boot_names = [boot.name for boot in result.boots if boot.name.startswith("scenario 'deletes', every tick")]
    assert boot_names == ["scenario 'deletes', every tick, in miniature"]


@pytest.mark.parametrize(
    ("condition", "expected_codes"), [("time(0) - last > 45", set()), ("++ticks > 100", {"boot.exited"})]
)
def test_gate_does_not_report_watchdog_exit_caused_by_coalesced_ticks(repo, condition, expected_codes):
    enable_fast_loop(repo, f"static long last, ticks; if (last && {condition}) exit_program(3); last = time(0);")
    add_route_scenarios(repo, idle=[""])
    assert get_finding_codes(repo.run_gate()) == expected_codes


@pytest.mark.parametrize(
    ("statements", "expected_codes"),
    [
        (f"{SAVE_STORE} exit_program(3);", set()),
        ("__builtin_abort();", set()),
        (f"{FORGET_SELF} exit_program(3);", {"forget.unexpected"}),
        (f"{FORGET_SELF} __builtin_abort();", {"forget.unexpected"}),
        ('fs_write(snapshot_path, EL_STR("{")); __builtin_abort();', {"store.unreadable"}),
    ],
)
def test_gate_reports_data_that_watchdog_destroys_before_exit(repo, statements, expected_codes):
    add_watchdog(repo, statements)
    add_route_scenarios(repo, idle=[""])
    assert get_finding_codes(repo.run_gate()) == expected_codes


@pytest.mark.parametrize(
    ("statements", "expected_codes"),
    [("_exit(3);", set()), ("if (backup) fs_write(snapshot_path, backup); _exit(3);", {"store.write_lost"})],
)
def test_gate_reports_write_that_watchdog_rolls_back(repo, statements, expected_codes):
    repo.add_declarations("#include <unistd.h>\nstatic el_val_t backup;")
    add_watchdog(repo, statements)
    create_backup = "backup = EL_STR(__builtin_strdup((char *)fs_read(snapshot_path)));"
    add_route_scenarios(repo, writes=[f"{SAVE_STORE} {create_backup} {format_store_call('one')} {SAVE_STORE}"])
    assert get_finding_codes(repo.run_gate()) == expected_codes


@pytest.mark.parametrize(
    ("condition", "expected_verdict", "expected_codes"),
    [("time(0) - last > 400", "inconclusive", {"boot.window"}), ("time(0) - first > 20000", "block", {"boot.exited"})],
)
def test_gate_distinguishes_watchdog_exit_from_unconditional_exit_in_pass_time(
    repo, condition, expected_verdict, expected_codes
):
    enable_fast_loop(
        repo,
        f"static long first, last; if (last && {condition}) exit_program(3); last = time(0); first = first ?: last;",
    )
    repo.append_text(CONTRACT_PATH, '[[scenario]]\nname = "a day"\n[[scenario.step]]\npass_time = "24h"\ntick = "10m"')
    result = repo.run_gate()
    assert (result.verdict, get_finding_codes(result)) == (expected_verdict, expected_codes)


def test_gate_stays_within_default_descriptor_limit_on_many_cores(repo, monkeypatch):
    add_route_scenarios(repo, **{f"idle{index}": [""] for index in range(60)})
    monkeypatch.setattr("verify.base.run_resources.get_cpu_count", lambda: 64)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard_limit))
    try:
        assert repo.run_gate().verdict == "pass"
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
