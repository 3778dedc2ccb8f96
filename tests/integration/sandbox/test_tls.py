from ctypes.util import find_library

import pytest

from support.sandbox_runner import SandboxRunner, compile_program
from verify.contract.model import Stub
from verify.contract.values import Address
from verify.services.router import ServiceRouter, create_stub_handler

# Loads the libcurl named by its argument with dlopen, so that no headers are needed.
LIBCURL_CLIENT_SOURCE = """
#include <dlfcn.h>
int main(int argc, char **argv) {
    void *curl = dlopen(argv[1], RTLD_NOW);
    void *(*create_handle)(void) = dlsym(curl, "curl_easy_init");
    int (*set_option)(void *, int, ...) = dlsym(curl, "curl_easy_setopt");
    int (*perform_request)(void *) = dlsym(curl, "curl_easy_perform");
    void *handle = create_handle();
    set_option(handle, 10002 /* CURLOPT_URL */, "https://llm.test/");
    return perform_request(handle);
}
"""


@pytest.fixture
def router():
    router = ServiceRouter()
    for address in (Address("llm.test", 443), Address("127.0.0.1", 7771)):
        router.add_service(address, create_stub_handler(Stub(address.port, body="stubbed ")))
    return router


def test_certificate_is_trusted_by_children_with_any_environment(sandbox_runner, router):
    script = "curl -sS https://llm.test/ && env -i /usr/bin/curl -sS https://localhost:7771/ https://127.0.0.1:7771/"
    sandbox_runner.run_script(f"assert os.system({script!r}) == 0", router.create_connection_handler)
    assert (sandbox_runner.output, router.unanswered_requests) == (b"stubbed " * 3, [])


@pytest.mark.parametrize("library", ["libcurl.so.4", "libcurl-gnutls.so.4"])
def test_certificate_is_trusted_by_libcurl(sandbox_runner, router, tmp_path, library):
    if not find_library(library.removeprefix("lib").partition(".")[0]):
        pytest.skip(f"needs {library}")
    program = compile_program(tmp_path, LIBCURL_CLIENT_SOURCE, "-ldl")
    sandbox_runner.run_script(
        f"os.execv({str(program)!r}, ['client', {library!r}])",
        router.create_connection_handler,
        readable_paths=[program],
    )
    assert sandbox_runner.output == b"stubbed "


@pytest.mark.parametrize(("timestamp", "options"), [(10**8, ""), (5 * 10**9, "-no-CAfile -no-CAstore")])
def test_certificate_is_trusted_by_openssl_at_any_date(sandbox_runner, router, timestamp, options):
    verify_options = f"-verify_return_error -x509_strict -attime {timestamp} {options}"
    client = f"openssl s_client -quiet -connect llm.test:443 {verify_options}"
    script = rf"printf 'GET / HTTP/1.0\r\n\r\n' | OPENSSL_CONF=/dev/null {client} -verify_hostname llm.test"
    sandbox_runner.run_script(f"assert os.system({script!r}) == 0", router.create_connection_handler)
    assert sandbox_runner.output.count(b"stubbed") == 1


def test_mock_connection_records_a_pinned_key_failure_as_unanswered(sandbox_runner, router):
    command = "curl -sS --pinnedpubkey sha256//AAAA https://llm.test/"
    sandbox_runner.run_script(f"assert os.system({command!r}); socket(); socket()", router.create_connection_handler)
    assert ["TLS" in unanswered.request for unanswered in router.unanswered_requests] == [True]


def test_certificate_authority_writes_only_public_files_and_only_on_request(sandbox, sandbox_factory, router):
    runner = SandboxRunner(sandbox_factory(sandbox.backend.name))
    runner.run_script("assert os.system('curl -sS http://localhost:7771/') == 0", router.create_connection_handler)
    assert not list(runner.sandbox.certificate_authority.directory.iterdir())
    runner.run_script("assert not call_succeeds(open, '/etc/ssl/certs/ca-certificates.crt', 'a')")
    files = runner.sandbox.certificate_authority.directory.iterdir()
    assert [b"PRIVATE" in file.read_bytes() for file in files] == [False, False]
