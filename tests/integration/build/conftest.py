import os
from pathlib import Path

import pytest

from support.minimal_soul import MinimalSoul


@pytest.fixture
def minimal_soul(tmp_path):
    return MinimalSoul(tmp_path / "dépôt one")


@pytest.fixture
def cache_directory():
    return Path(os.environ["VERIFY_SOUL_CACHE"])
