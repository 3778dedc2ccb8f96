"""Install the gate outside the checkout, from a wheel and from a git URL, and use it there.

Root also runs it as a second user, who cannot write to the installation.
"""

import os
import pwd
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

CHECKOUT_DIRECTORY = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 1200
SECOND_USER = "nobody"
# The path in site-packages of each shipped directory of the checkout.
INSTALLED_DIRECTORIES = {"verify": "verify", "examples": "verify/shipped/examples", "vendor": "verify/shipped/vendor"}


def run_command(*command: str | Path, expected_status: int = 0, **options) -> str:
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)
    if process.returncode != expected_status:
        failure = f"{' '.join(map(str, command))}: exit status {process.returncode}, expected {expected_status}"
        sys.exit(f"{process.stdout}{process.stderr}{failure}")
    return process.stdout


def get_user_options(user: pwd.struct_passwd) -> dict:
    return {} if user.pw_uid == os.geteuid() else {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def can_execute(python: Path, user: pwd.struct_passwd) -> bool:
    try:
        probe = subprocess.run(
            [python, "-I", "-c", "import venv"],
            cwd="/",
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            **get_user_options(user),
        )
    except PermissionError:
        return False
    return probe.returncode == 0


def select_python_and_users(temp_directory: Path) -> tuple[Path, list[pwd.struct_passwd]]:
    """Return the interpreter and the users to test. If SECOND_USER cannot execute it, copy it to `temp_directory`."""
    python = Path(sys._base_executable).resolve()
    current_user = pwd.getpwuid(os.geteuid())
    if current_user.pw_uid != 0:
        return python, [current_user]
    second_user = pwd.getpwnam(SECOND_USER)
    if can_execute(python, second_user):
        return python, [current_user, second_user]
    prefix = Path(sys.base_prefix).resolve()
    prefix_copy = prefix.copy(temp_directory / "python", follow_symlinks=False, preserve_metadata=True)
    python_copy = prefix_copy / python.relative_to(prefix)
    if can_execute(python_copy, second_user):
        return python_copy, [current_user, second_user]
    print(f"as {SECOND_USER}: NOT RUN. That user cannot execute {python}, and it is not relocatable", file=sys.stderr)
    return python, [current_user]


def commit_working_tree(destination: Path) -> list[str]:
    """Commit a copy of the working tree, so that both installations have uncommitted changes. Return its filenames."""
    listed_names = run_command(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT_DIRECTORY
    ).split("\0")
    names = [name for name in listed_names if (CHECKOUT_DIRECTORY / name).is_file()]
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT_DIRECTORY / name, destination / name)
    author = ("-c", "user.name=check-install", "-c", "user.email=check-install@example.invalid")
    for arguments in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Copy")):
        run_command("git", *arguments, cwd=destination)
    return names


def require_identical_files(description: str, expected: dict[str, bytes], read_file: Callable[[str], bytes]) -> None:
    for name, content in expected.items():
        try:
            if read_file(name) != content:
                sys.exit(f"{description}: {name} differs from the checkout's")
        except KeyError, FileNotFoundError:
            sys.exit(f"{description}: {name} is missing")
    print(f"{description}: {len(expected)} files are identical to the checkout's")


def build_wheel(
    source_directory: Path, files: dict[str, bytes], installed_files: dict[str, bytes], output_directory: Path
) -> Path:
    """Build the sdist and, from it, the wheel. Check the contents of both, and return the wheel."""
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", output_directory, source_directory)
    (sdist,) = output_directory.glob("*.tar.gz")
    (wheel,) = output_directory.glob("*.whl")
    with tarfile.open(sdist) as tar, zipfile.ZipFile(wheel) as archive:
        sdist_root = sdist.name.removesuffix(".tar.gz")
        require_identical_files("sdist", files, lambda name: tar.extractfile(f"{sdist_root}/{name}").read())
        require_identical_files("wheel", installed_files, archive.read)
    return wheel


def install_gate(description: str, python: Path, venv: Path, target: str, installed_files: dict[str, bytes]) -> Path:
    run_command(python, "-m", "venv", venv)
    lock_file = CHECKOUT_DIRECTORY / "requirements-dev.lock"
    run_command(venv / "bin" / "python", "-m", "pip", "install", "--constraint", lock_file, target)
    (site_packages,) = venv.glob("lib/python*/site-packages")
    require_identical_files(description, installed_files, lambda name: (site_packages / name).read_bytes())
    for module in (site_packages / "verify").rglob("*.py"):
        if not any(module.parent.glob(f"__pycache__/{module.stem}.*.pyc")):
            sys.exit(f"{description}: {module} has no bytecode")
    return venv / "bin" / "verify-soul-contract"


def check_installed_gate(description: str, gate: Path, user: pwd.struct_passwd, home: Path) -> None:
    home.mkdir()
    os.chown(home, user.pw_uid, user.pw_gid)
    options = {
        "cwd": home,
        "env": {"HOME": str(home), "PATH": "/usr/local/bin:/usr/bin:/bin"},
        **get_user_options(user),
    }
    run_command(gate, "demo", "my demo", **options)
    for name, status in (("healthy", 0), ("faulty", 1)):
        arguments = ["-C", f"my demo/{name}", "check", "--out", "out", "--report", "html=r.html"]
        run_command(gate, *arguments, expected_status=status, **options)
        if (home / "my demo" / name / "out" / "soul").exists() != (status == 0):
            sys.exit(f"{description}: there must be an artifact after a pass, and only then: {name}")
    print(f"{description}, as {user.pw_name}: demo works; check passes the healthy soul and blocks the faulty one")


def map_to_installed_paths(files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the contents of the shipped `files`, by their paths in site-packages."""
    installed_files = {}
    for directory, installed_directory in INSTALLED_DIRECTORIES.items():
        for name, content in files.items():
            if name.startswith(f"{directory}/"):
                installed_files[installed_directory + name.removeprefix(directory)] = content
    return installed_files


def main(temp_directory: Path) -> None:
    python, users = select_python_and_users(temp_directory)
    source_directory = temp_directory / "source"
    files = {name: (source_directory / name).read_bytes() for name in commit_working_tree(source_directory)}
    installed_files = map_to_installed_paths(files)
    wheel = build_wheel(source_directory, files, installed_files, temp_directory / "dist")
    targets = {"wheel": str(wheel), "git": f"git+{source_directory.as_uri()}"}
    gates = {}
    for kind, target in targets.items():
        gates[kind] = install_gate(f"from {kind}", python, temp_directory / kind, target, installed_files)
    shutil.rmtree(source_directory)
    for kind, gate in gates.items():
        for user in users:
            check_installed_gate(f"from {kind}", gate, user, temp_directory / f"home-{kind}-{user.pw_name}")


if __name__ == "__main__":
    os.umask(0o022)
    # Not TMPDIR, which may be private to this user.
    with tempfile.TemporaryDirectory(prefix="check-install-", dir="/tmp") as temp_path:
        Path(temp_path).chmod(0o755)
        main(Path(temp_path))
