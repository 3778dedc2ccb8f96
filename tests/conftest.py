import os

import pytest

from support.soul_repo import SoulRepo


@pytest.fixture(scope="session", autouse=True)
def shared_build_cache(tmp_path_factory):
    """Give all workers one temporary build cache, as parallel gate runs share one. Never use the user's cache."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VERIFY_SOUL_CACHE", str(base_directory / "cache"))
        patch.delenv("VERIFY_SOUL_DEBUG", raising=False)
        yield


@pytest.fixture
def repo(tmp_path):
    return SoulRepo(tmp_path / "repo")
