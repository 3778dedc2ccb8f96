"""Locations of the repository and of the test data."""

from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).parent
TESTS_DIRECTORY = SUPPORT_DIRECTORY.parent
REPOSITORY_ROOT = TESTS_DIRECTORY.parent
TOOLS_DIRECTORY = REPOSITORY_ROOT / ".venv" / "tools"
C_SOURCES_DIRECTORY = SUPPORT_DIRECTORY / "c_sources"
DATA_DIRECTORY = SUPPORT_DIRECTORY / "data"
OFFLINE_SITE_DIRECTORY = SUPPORT_DIRECTORY / "offline_site"
SIGSTORE_SERVER_DIRECTORY = SUPPORT_DIRECTORY / "sigstore_server"
