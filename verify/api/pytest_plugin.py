"""The `soul` fixture. Every pytest run loads this, so it imports only pytest until the fixture is used."""

# Annotations that name `api` are quoted: inspecting a fixture's signature evaluates the others.
# ruff: noqa: UP037

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from verify import api

_CONTRACT_HELP = "The contract of the `soul` fixture. Default: soul-contract.toml in the root directory."


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("verify-soul-contract")
    group.addoption("--soul-contract", metavar="FILE", help=_CONTRACT_HELP)
    group.addoption("--soul-sandbox", choices=("bubblewrap", "landlock"), help="Default: the first that works.")
    parser.addini("soul_contract", _CONTRACT_HELP)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "soul(snapshot=None, genesis=False, profile=None, disk_faults=False): how `soul` is booted."
    )


@pytest.fixture(scope="session")
def soul_build(pytestconfig: pytest.Config) -> "Iterator[api.BootableBuild]":
    """The built soul, from which `soul` boots."""
    try:
        contract = api.load_contract(_get_contract_path(pytestconfig))
        with api.open_build(contract, pytestconfig.getoption("soul_sandbox")) as build:
            yield build
    except (api.InputError, api.SoulError) as error:
        raise _convert_to_test_failure(error) from None


@pytest.fixture
def soul(soul_build: "api.BootableBuild", request: pytest.FixtureRequest) -> "Iterator[api.Soul]":
    """A sandboxed, booted soul on a fresh copy of the store. A loss that no rule allows fails the test."""
    options: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("soul"))):  # the closest marker takes precedence
        options |= marker.kwargs
    if options.get("snapshot"):
        options["snapshot"] = soul_build.contract.root / options["snapshot"]
    try:
        with soul_build.boot_soul(**options) as booted_soul:
            request.node._verify_soul = booted_soul
            yield booted_soul
    except (api.InputError, api.SoulError) as error:
        raise _convert_to_test_failure(error) from None
    finally:
        request.node._verify_soul = None


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Verify the soul after the test's body has passed, so that a loss fails the test and not only its teardown."""
    if booted_soul := getattr(item, "_verify_soul", None):
        try:
            booted_soul.verify()
        except api.SoulError as error:
            raise _convert_to_test_failure(error) from None


def _get_contract_path(config: pytest.Config) -> Path:
    if option_value := config.getoption("soul_contract"):
        return Path(config.invocation_params.dir, option_value)
    if ini_value := config.getini("soul_contract"):
        ini_directory = config.inipath.parent if config.inipath else config.rootpath
        return Path(ini_directory, ini_value)
    return config.rootpath / api.CONTRACT_FILENAME


def _convert_to_test_failure(error: Exception) -> BaseException:
    return pytest.fail.Exception(str(error), pytrace=False)
