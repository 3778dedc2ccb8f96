import pytest

from support.sandbox_runner import SandboxRunner, skip_or_fail_in_ci
from verify.base.errors import SandboxError
from verify.base.run_resources import RunResources
from verify.build.cache import BuildCache, get_default_cache_directory
from verify.build.toolchain import Toolchain
from verify.contract.model import Contract, LimitsTable, RuntimeTable
from verify.gate.prepare import create_cached_compiler
from verify.sandbox.backend_selection import BACKEND_NAMES, open_sandbox


@pytest.fixture(scope="module")
def sandbox_factory():
    """Yield a function that opens a sandbox on the named backend."""
    with RunResources() as run_resources:
        contract = Contract(RuntimeTable(".", "1"), file=run_resources.directory / "contract", sha256="")
        toolchain = Toolchain(contract, run_resources)

        def open_backend(backend_name):
            try:
                compile_c = create_cached_compiler(toolchain, BuildCache(get_default_cache_directory()))
                return open_sandbox(backend_name, run_resources, compile_c, LimitsTable())
            except SandboxError as error:
                skip_or_fail_in_ci(f"the {backend_name} backend is unavailable: {error.cause}")

        yield open_backend


@pytest.fixture(scope="module", params=BACKEND_NAMES)
def sandbox(request, sandbox_factory):
    return sandbox_factory(request.param)


@pytest.fixture
def sandbox_runner(sandbox):
    return SandboxRunner(sandbox)
