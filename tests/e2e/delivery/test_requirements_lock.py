import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.paths import REPOSITORY_ROOT

PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
USER_REQUIREMENTS = [
    *PROJECT["dependencies"],
    *(line for extra in PROJECT["optional-dependencies"].values() for line in extra),
]


def test_lock_pins_matching_version_of_every_requirement():
    pins = [Requirement(line) for line in (REPOSITORY_ROOT / "requirements-dev.lock").read_text().splitlines()]
    locked = {pin.name: str(pin.specifier) for pin in pins if not pin.marker or pin.marker.evaluate()}
    for requirement in map(Requirement, [*USER_REQUIREMENTS, *PYPROJECT["dependency-groups"]["dev"]]):
        pin = locked.get(canonicalize_name(requirement.name), "")
        assert pin.startswith("=="), f"{requirement}: run scripts/refresh-lock"
        assert pin[2:] in requirement.specifier, f"{requirement}: run scripts/refresh-lock"


def test_pyproject_declares_every_imported_library():
    imported = set()
    for file in (REPOSITORY_ROOT / "verify").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    # pytest is there whenever it loads the plugin.
    declared = {canonicalize_name(Requirement(line).name) for line in USER_REQUIREMENTS} | {"pytest"}
    providers = packages_distributions()
    libraries = (imported & providers.keys()) - sys.stdlib_module_names - {"verify"}
    assert "click" in libraries
    assert not {name for name in libraries if declared.isdisjoint(map(canonicalize_name, providers[name]))}
