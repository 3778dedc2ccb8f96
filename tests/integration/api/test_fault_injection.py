"""Fault injection through the Python API, which the pytest fixture also uses."""

from datetime import UTC, datetime

import pytest
import requests

from support.soul_repo import CONTRACT_PATH, SOUL_PATH, SoulRepo
from support.soul_variants import add_libc_source
from verify import InputError, SoulError
from verify.api.live import open_build

SECONDS_PER_DAY = 86400
# Waits that must follow the virtual clock after a fault. The request path selects one.
WAIT_FUNCTIONS = r"""
static int send_stub_request(int timeout_seconds) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){timeout_seconds}, sizeof(struct timeval));
    connect(fd, (void *)&(struct sockaddr_in){AF_INET, htons(7771), {htonl(INADDR_LOOPBACK)}}, sizeof(struct sockaddr_in));
    dprintf(fd, "GET / HTTP/1.0\r\n\r\n");
    return fd;
}
static el_val_t measure_wait(el_val_t path) {
    time_t start_time = time(0);
    if (str_eq(path, EL_STR("/read"))) read(send_stub_request(900), (char[1]){0}, 1);
    if (str_eq(path, EL_STR("/stdio"))) fgetc(fdopen(send_stub_request(900), "r"));
    if (str_eq(path, EL_STR("/for-ever"))) read(send_stub_request(0), (char[1]){0}, 1);
    if (str_eq(path, EL_STR("/retry"))) while (!engram_save(snapshot_path)) sleep(600);
    if (str_eq(path, EL_STR("/spin"))) while (!engram_save(snapshot_path));
    return int_to_str(time(0) - start_time);
}
"""  # noqa: E501


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    repo = add_libc_source(SoulRepo(tmp_path_factory.mktemp("faults") / "repo"), WAIT_FUNCTIONS)
    repo.replace_text(
        SOUL_PATH,
        "  el_val_t path = url_path(target);",
        '  el_val_t path = url_path(target); if (str_eq(method, EL_STR("WAIT"))) return measure_wait(path);',
    )
    repo.replace_text(
        SOUL_PATH,
        "if (fs_exists(snapshot_path) && !engram_load(snapshot_path))",
        "if (fs_exists(snapshot_path) && !engram_load(snapshot_path) && time_now() < 4e12)",
    )
    with open_build(repo.append_text(CONTRACT_PATH, "[[services.stub]]\nport = 7771").contract) as build:
        yield build


def create_memory(soul, text="Once."):
    return soul.http.post("/api/neuron/memory", json={"content": text})


def get_node_contents(soul):
    return {node["content"] for node in soul.nodes()}


@pytest.mark.parametrize(("lasting", "expected_statuses"), [(False, [500, 200]), (True, [500, 500])])
def test_fail_with_enospc_affects_one_write_or_all(build, lasting, expected_statuses):
    with build.boot_soul(genesis=True, disk_faults=True) as soul:
        soul.fail("write", "ENOSPC", file="snapshot.json*", lasting=lasting)
        assert [create_memory(soul).status_code for _ in expected_statuses] == expected_statuses
        soul.restart()
        assert create_memory(soul).ok


def test_kill_during_and_after_save_keeps_acknowledged_write(build):
    with build.boot_soul(genesis=True, disk_faults=True) as soul:
        soul.kill("rename", nth=2)
        create_memory(soul, "First.")
        with pytest.raises(requests.ConnectionError):
            create_memory(soul, "Second.")
        soul.start()
        soul.kill()
        assert not soul.running
        soul.start()
        assert get_node_contents(soul) & {"First.", "Second."} == {"First."}


def test_fail_on_load_allows_refusal_and_reports_overwrite_as_loss(build):
    with build.boot_soul() as soul:
        soul.stop()
        soul.fail("read", "EIO", file="snapshot.json")
        soul.start()
        assert not soul.running
    with pytest.raises(SoulError, match="went missing from the store"), build.boot_soul() as soul:
        soul.stop()
        soul.move_clock("2100-01-01")  # after this date, the soul continues after a failed load
        soul.fail("read", "EIO", file="snapshot.json")
        soul.start()


def test_second_instance_is_locked_out(build):
    with build.boot_soul(genesis=True, disk_faults=True) as soul:
        soul.second_instance("write")
        create_memory(soul)
        soul.restart()
        assert "Once." in get_node_contents(soul)


@pytest.mark.parametrize("wait_name", ["read", "stdio"])
def test_outage_hang_elapses_on_virtual_clock(build, wait_name):
    with build.boot_soul(genesis=True) as soul:
        soul.outage("127.0.0.1:7771", "hang")
        assert soul.http.request("WAIT", f"/{wait_name}").json() >= 899
        soul.outage("127.0.0.1:7771", "over")
        assert soul.http.request("WAIT", f"/{wait_name}").json() < 899


@pytest.mark.parametrize("wait_name", ["for-ever", "retry", "spin"])
def test_runner_kills_soul_that_waits_for_fault_to_end(build, wait_name):
    with build.boot_soul(genesis=True, disk_faults=True) as soul:
        if wait_name == "for-ever":
            soul.outage("127.0.0.1:7771", "hang")
        else:
            soul.fail("open", "EMFILE", lasting=True)
        with pytest.raises(requests.ConnectionError):
            soul.http.request("WAIT", f"/{wait_name}")


def test_move_clock_steps_back_and_time_continues(build):
    with build.boot_soul() as soul:
        soul.move_clock("2001-02-03")
        start_time = datetime(2001, 2, 3, tzinfo=UTC).timestamp()
        soul.pass_time("10d", tick="4h")
        creation_times_ms = [node["created_at"] for node in soul.nodes() if node["label"] == "telemetry:heartbeat"]
        assert [round((time_ms / 1000 - start_time) / SECONDS_PER_DAY) for time_ms in creation_times_ms] == [10]
        for _ in range(3):
            soul.restart()


def test_soul_raises_for_invalid_or_untriggered_fault(build):
    with (
        pytest.raises(SoulError, match="Fault 1: the soul never triggered its `outage`"),
        build.boot_soul(genesis=True) as soul,
    ):
        for invalid_call, expected_message in (
            (lambda: soul.fail("write", "EIO"), "disk_faults=True"),
            (lambda: soul.fail("write", "ENOPE"), "ENOPE"),
            (lambda: soul.outage("embedder", "down"), "the contract has 127.0.0.1:7771"),
            (lambda: soul.move_clock("soon"), "is not a clock"),
        ):
            with pytest.raises(InputError, match=expected_message):
                invalid_call()
        soul.outage("127.0.0.1:7771", "down")
