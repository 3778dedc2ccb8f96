"""The installed `ziglang` package, whose version the lock pins."""

from importlib.util import find_spec
from pathlib import Path
lazy from importlib.metadata import version

from verify.base.errors import BuildSetupError


def find_ziglang_installation(contract_file: Path) -> tuple[Path, str]:
    """Return the path of the zig executable, and the version of the package."""
    spec = find_spec("ziglang")
    if not (spec and spec.origin):
        raise BuildSetupError('toolchain = "zig" needs the ziglang package: pip install ziglang', file=contract_file)
    return Path(spec.origin).with_name("zig").resolve(), version("ziglang")
