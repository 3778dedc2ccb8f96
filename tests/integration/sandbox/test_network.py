import select
import shutil
import socket
from contextlib import ExitStack

import pytest

from support.sandbox_runner import TIMEOUT_SECONDS, SandboxRunner
from verify.contract.model import Stub
from verify.contract.values import Address
from verify.services.router import ServiceRouter, create_stub_handler


def get_attempts(process):
    return {(str(attempt.address), attempt.is_answered) for attempt in process.network.attempts}


def create_stub_factory(host, port):
    router = ServiceRouter()
    router.add_service(Address(host, port), create_stub_handler(Stub(port, body="stubbed")))
    return router.create_connection_handler


@pytest.mark.parametrize("socket_type", ["SOCK_STREAM", "SOCK_DGRAM"])
@pytest.mark.parametrize("address_type", ["ipv4", "ipv6", "path", "abstract"])
def test_network_isolates_the_soul_from_host_listeners(sandbox_runner, tmp_path, address_type, socket_type):
    family, address = {
        "ipv4": ("AF_INET", ("127.0.0.1", 0)),
        "ipv6": ("AF_INET6", ("::1", 0)),
        "path": ("AF_UNIX", str(tmp_path / "s")),
        "abstract": ("AF_UNIX", f"\0{tmp_path}"[:100]),
    }[address_type]
    with ExitStack() as resources:
        try:
            server = resources.enter_context(socket.socket(getattr(socket, family), getattr(socket, socket_type)))
            server.bind(address)
        except OSError as error:
            pytest.skip(f"this host cannot listen on {address!r}: {error}")
        if socket_type == "SOCK_STREAM":
            server.listen()
        process = sandbox_runner.run_script(f"""
            address = {server.getsockname()!r}
            def create_socket():
                return socket({family}, {socket_type})
            client = create_socket()
            assert call_succeeds(client.connect, address) == ({socket_type} == SOCK_DGRAM)
            call_succeeds(client.send, b"x")
            for flags in (0, MSG_FASTOPEN):
                call_succeeds(create_socket().sendto, b"x", flags, address)
                call_succeeds(create_socket().sendmsg, [b"x"], [], flags, address)
        """)
        assert not select.select([server], [], [], 0)[0]
    assert process.network.attempts
    assert not any(attempt.is_answered for attempt in process.network.attempts)


def test_network_refuses_socket_types_that_it_cannot_mediate(sandbox_runner):
    sandbox_runner.run_script("""
        assert not call_succeeds(socket, AF_INET, SOCK_RAW, 1)
        assert not call_succeeds(socket, AF_NETLINK, SOCK_RAW)
        assert call_succeeds(socketpair, AF_UNIX, SOCK_STREAM)
    """)


def test_datagram_socket_pair_sends_only_to_its_peer(sandbox_runner, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(str(tmp_path / "s"))
        sandbox_runner.run_script(f"""
            first, second = socketpair(AF_UNIX, SOCK_DGRAM)
            first.send(b"a")
            first.send(b"b")
            assert (second.recv(9), second.recv(9)) == (b"a", b"b")
            call_succeeds(first.sendmsg, [b"x"], [], 0, {server.getsockname()!r})
        """)
        assert not select.select([server], [], [], 0)[0]


def test_datagram_router_connects_udp_sockets_and_denies_a_reply_to_the_sender(sandbox_runner):
    script = """
        first = socket(AF_INET, SOCK_DGRAM)
        second = socket(AF_INET, SOCK_DGRAM)
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        first.connect(second.getsockname())
        second.connect(first.getsockname())
        first.send(b"ping")
        second.sendto(b"pong", first.getsockname())
        assert (second.recv(9), first.recv(9)) == (b"ping", b"pong")
    """
    process = sandbox_runner.run_script(script)
    assert not process.network.attempts and not process.denials
    (denial,) = sandbox_runner.run_script(script + "    second.sendto(b'x', ('0.0.0.0', 0))").denials
    assert "sender" in denial.cause


def test_sandboxed_process_is_idle_during_outages_and_large_responses(sandbox_runner):
    router = ServiceRouter()
    addresses = [Address("127.0.0.1", port) for port in (1, 2, 3)]
    for address, outage_mode in zip(addresses, ("down", "hang", None), strict=True):
        router.add_service(address, create_stub_handler(Stub(address.port, body="x" * (20 << 20))))
        router.set_outage(address, outage_mode)
    script = """
        down_client = socket()
        hung_client = socket()
        large_client = socket()
        assert down_client.connect_ex(("127.0.0.1", 1)) == errno.ECONNREFUSED
        for port, client in ((2, hung_client), (3, large_client)):
            client.connect(("127.0.0.1", port))
            client.send(b"GET / HTTP/1.0\\r\\n\\r\\n")
        large_client.recv(1)
        socket()
        print(len(b"".join(iter(lambda: large_client.recv(1 << 20), b""))) >> 20)
        hung_client.recv(1)
    """
    with sandbox_runner.start_script(script, router.create_connection_handler) as process:
        assert process.wait_until(lambda: b"\n" in sandbox_runner.output, TIMEOUT_SECONDS)
        assert process.wait_until_idle(TIMEOUT_SECONDS)
        assert (sandbox_runner.output, process.exit_status) == (b"20\n", None)
    assert all(attempt.is_answered for attempt in process.network.attempts) and not router.unanswered_requests


def test_network_routes_by_hostname_and_records_unknown_hostnames(sandbox_runner):
    script = """
        for name, is_answered in ((b"llm.test", True), (b"elsewhere.invalid", False)):
            address = getaddrinfo(name, 80, AF_INET, SOCK_STREAM)[0][4]
            client = socket()
            assert call_succeeds(client.connect, address) == is_answered
            if is_answered:
                assert client.getpeername() == address
                client.send(b"GET / HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")
                assert client.recv(999).endswith(b"stubbed")
    """
    attempts = get_attempts(sandbox_runner.run_script(script, create_stub_factory("llm.test", 80)))
    assert {("llm.test:80", True), ("elsewhere.invalid:80", False)} <= attempts


@pytest.mark.skipif(not shutil.which("curl", path="/usr/bin"), reason="needs curl")
def test_network_routes_a_child_process_to_a_mock_service(sandbox_runner):
    sandbox_runner.run_script(
        "assert os.system('/usr/bin/curl -sS http://llm.test:7771/') == 0", create_stub_factory("llm.test", 7771)
    )
    assert sandbox_runner.output == b"stubbed"


def test_network_preserves_requested_socket_options_and_addresses(sandbox_runner):
    process = sandbox_runner.run_script("""
        server = socket()
        server.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
        server.bind(("127.0.0.1", 7770))
        server.listen()
        assert server.getsockname() == ("127.0.0.1", 7770)
        assert server.getsockopt(SOL_SOCKET, SO_REUSEADDR)
        client = socket()
        client.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
        client.setblocking(False)
        client.connect_ex(("127.0.0.1", 7770))
        assert client.getsockopt(IPPROTO_TCP, TCP_NODELAY) and not os.get_blocking(client.fileno())
        assert client.getpeername() == ("127.0.0.1", 7770)
        assert accept(server)[1] == client.getsockname()
    """)
    assert not process.network.attempts


@pytest.mark.parametrize(
    ("family", "address"),
    [("AF_INET", ("127.0.0.1", 7770)), ("AF_INET", ("127.0.0.1", 0)), ("AF_INET6", ("::1", 7770)), ("AF_UNIX", "s")],
)
def test_network_connects_a_soul_to_its_own_listener(sandbox_runner, family, address):
    sandbox_runner.run_script(f"""
        server = create_listener({address!r}, {family})
        client = socket({family})
        client.connect(server.getsockname())
        client.send(b"hello")
        assert accept(server)[0].recv(5) == b"hello"
    """)


def test_network_refuses_a_closed_listener_whose_real_port_is_reused(sandbox_runner):
    script = """
        create_listener(("127.0.0.1", 7770)).close()
        print("closed")
        while not os.path.exists("go"):
            time.sleep(0.01)
        assert not call_succeeds(socket().connect, ("127.0.0.1", 7770))
    """
    with sandbox_runner.start_script(script) as process:
        assert process.wait_until(lambda: b"closed" in sandbox_runner.output, TIMEOUT_SECONDS)
        with socket.create_server(("127.0.0.1", *process.network.listening_ports.values())):
            sandbox_runner.workspace.get_host_path(f"{sandbox_runner.workspace.home_path}/go").touch()
            assert process.wait_until(lambda: process.exit_status is not None, TIMEOUT_SECONDS)
    assert process.exit_status == 0, sandbox_runner.output


def test_network_lets_two_souls_listen_on_a_port_in_use_on_the_host(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as host_listener, ExitStack() as processes:
        port = host_listener.getsockname()[1]
        script = f"accept(create_listener(('0.0.0.0', {port})))[0].send(%r)"
        souls = {
            name: processes.enter_context(SandboxRunner(sandbox).start_script(script % name))
            for name in (b"foo", b"bar")
        }
        for name, soul in souls.items():
            assert soul.wait_until(lambda soul=soul: soul.network.listening_ports, TIMEOUT_SECONDS)
            with soul.open_connection(soul.network.listening_ports["127.0.0.1", port], TIMEOUT_SECONDS) as connection:
                assert connection.recv(3) == name
        assert not select.select([host_listener], [], [], 0)[0]
