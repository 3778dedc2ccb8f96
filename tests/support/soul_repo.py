"""A copy of the shipped example repository, into which a test can introduce one defect."""

import json
import re
import subprocess
import sys
from pathlib import Path

from verify.contract import CONTRACT_FILENAME
from verify.contract.load import load_contract
from verify.contract.lock import pin_runtime
from verify.gate.options import GateOptions
from verify.gate.pipeline import run_gate
from verify.onboard.demo import create_example_repository

CLI_PATH = str(Path(sys.executable).with_name("verify-soul-contract"))
SOUL_PATH = "dist/soul.c"
CONTRACT_PATH = CONTRACT_FILENAME
SNAPSHOT_PATH = "snapshot.json"
RUNTIME_PATH = "vendor/el-runtime/v1.0.0-20260501"
_SLOW_TABLE_PREFIXES = ("[[boot.profile", "[services", "[[scenario")
_CLI_TIMEOUT_SECONDS = 300


class SoulRepo:
    """The example repository at `root`. With `faulty`, its soul has the demo's mass deletion.

    Unless `full_size` is true, it is reduced for speed: no profile, services, scenarios or fast tick, and built at -O0.
    """

    def __init__(self, root, *, faulty=False, full_size=False):
        self.root = root
        create_example_repository(root, faulty)
        if not full_size:
            self._remove_slow_features()

    def _remove_slow_features(self):
        contract_path = self.root / CONTRACT_PATH
        tables = re.split(r"(?m)^(?=\[)", contract_path.read_text())
        kept_tables = [table for table in tables if not table.startswith(_SLOW_TABLE_PREFIXES)]
        contract_path.write_text("".join(kept_tables).replace('"-O2"', '"-O0"'))
        self.replace_text(SOUL_PATH, "sleep_ms(200);", "sleep_ms(60000);")

    @property
    def contract(self):
        return load_contract(self.root / CONTRACT_PATH)

    def replace_text(self, relative_path, old_text, new_text):
        """Replace each occurrence of `old_text`, which must exist. Pin the runtime again if the file is part of it."""
        path = self.root / relative_path
        data = path.read_bytes()
        assert old_text.encode() in data, f"{old_text!r} is not in {relative_path}"
        path.write_bytes(data.replace(old_text.encode(), new_text.encode(errors="surrogateescape")))
        if relative_path.startswith(RUNTIME_PATH):
            pin_runtime(self.contract)
        return self

    def append_text(self, relative_path, text):
        with (self.root / relative_path).open("a") as file:
            file.write(f"\n{text}\n")
        return self

    def insert_at_boot(self, statements):
        """Insert C `statements` that run after the boot counter is replaced, and before the first save."""
        return self.replace_text(SOUL_PATH, "/* booted */", f"{statements}\n  /* booted */")

    def add_declarations(self, source):
        """Insert C `source` at file scope, before the soul's own declarations."""
        return self.replace_text(SOUL_PATH, '#include "el_runtime.h"', f'#include "el_runtime.h"\n{source}')

    def read_snapshot_nodes(self):
        return json.loads((self.root / SNAPSHOT_PATH).read_bytes())["nodes"]

    def run_gate(self, **options):
        return run_gate(self.contract, GateOptions(**options))

    def run_cli(self, *arguments, **subprocess_options):
        command = [CLI_PATH, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.root, capture_output=True, text=True, timeout=_CLI_TIMEOUT_SECONDS, **subprocess_options
        )


def get_deciding_findings(result):
    """Return the findings that determined the verdict of `result`."""
    return [finding for finding in result.findings if finding.is_decisive(result.strict)]


def get_finding_codes(result):
    """Return the codes of the deciding findings only."""
    return {finding.code for finding in get_deciding_findings(result)}
