"""Ordinary C that the example does not use either works, or gets a verdict that names the gate's limitation."""

import shutil
import subprocess
from pathlib import Path

import pytest

from support.minimal_soul import MinimalSoul
from support.soul_repo import CONTRACT_PATH, get_finding_codes
from support.soul_variants import (
    SELF_ID,
    add_libc_source,
    add_snapshot_nodes,
    assert_passes,
    filter_findings,
    format_forget_call,
    get_lost_nodes,
    make_memory_node,
)
from verify.base.errors import SandboxError

EVENT_LOOP_BY_LIBRARY = {
    "event": "struct event_base *base = event_base_new(); event_add(event_new(base, -1, EV_PERSIST,"
    "(void *)on_event_tick, NULL), &(struct timeval){60, 0}); event_base_dispatch(base);",
    "uv": "uv_loop_t loop; uv_timer_t timer; uv_loop_init(&loop); uv_timer_init(&loop, &timer);"
    "uv_timer_start(&timer, (void *)on_uv_tick, 60000, 60000); uv_run(&loop, UV_RUN_DEFAULT);",
    "curl": "for (CURLM *multi = curl_multi_init();; on_curl_tick()) curl_multi_poll(multi, NULL, 0, 60000, NULL);",
}


def add_libraries(repo, *libraries):
    entries = "".join(f'"{name}", ' for name in libraries)
    repo.replace_text(CONTRACT_PATH, "libs = [", f"libs = [{entries}")


def test_virtual_clock_drives_event_loops_in_shared_libraries_with_jemalloc(repo):
    source = "#include <event2/event.h>\n#include <uv.h>\n#include <curl/curl.h>\n#include <jemalloc/jemalloc.h>\n"
    thread_starts = ""
    for name, event_loop in EVENT_LOOP_BY_LIBRARY.items():
        source += f"void on_{name}_tick(void) {{ static int ticks; if (++ticks == 9) {format_forget_call(name)} }}\n"
        source += f"void *run_{name}_loop(void *unused) {{ {event_loop} return unused; }}\n"
        thread_starts += f"pthread_create(&(pthread_t){{0}}, NULL, run_{name}_loop, NULL);"
    add_libraries(repo, "jemalloc", *EVENT_LOOP_BY_LIBRARY)
    add_libc_source(repo, source)
    add_snapshot_nodes(repo, *(make_memory_node(name, f"By {name}.") for name in EVENT_LOOP_BY_LIBRARY))
    repo.insert_at_boot(f"free(mallocx(8, 0)); {thread_starts}")
    result = repo.run_gate()
    assert get_finding_codes(result) == {"forget.unexpected"}
    assert get_lost_nodes(result).keys() == EVENT_LOOP_BY_LIBRARY.keys()


def test_gate_passes_unusual_declarations_and_unnormalized_compiler_path(repo):
    compiler_path = Path(shutil.which("cc")).parent / "../bin/cc"
    repo.replace_text(CONTRACT_PATH, "[build]", f'[build]\ntoolchain = "{compiler_path}"')
    repo.add_declarations("long (twice)(long n) { return 2 * n; }\nlong (*get_callback(void))(long) { return twice; }")
    repo.add_declarations("long only_in_sizeof(void);\nlong poll(long n) { return n; }")
    declaration = "short data[4] __attribute__((aligned(16))) = {sizeof only_in_sizeof()};"
    repo.insert_at_boot(f"{{ {declaration} if (poll(twice(get_callback()(1))) != 4) {format_forget_call(SELF_ID)} }}")
    assert_passes(repo.run_gate())


def test_gate_is_inconclusive_for_archive_built_without_fpic(repo):
    (repo.root / "count.c").write_text("extern char **environ; int count(void) { return !environ; }")
    subprocess.run("gcc -fPIE -c count.c && ar rc libcount.a count.o", shell=True, cwd=repo.root, check=True)
    add_libraries(repo, "libcount.a")
    repo.add_declarations("int count(void);")
    repo.insert_at_boot("count();")
    result = repo.run_gate()
    assert result.verdict == "inconclusive"
    assert "-fPIC" in filter_findings(result, "sandbox.unavailable")[0].remedy


def test_build_raises_sandbox_error_for_musl(tmp_path):
    with pytest.raises(SandboxError, match="musl"):
        MinimalSoul(tmp_path, toolchain="musl-gcc").build_programs(None)
