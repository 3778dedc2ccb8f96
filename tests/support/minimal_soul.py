"""A soul and runtime of a few lines, for tests that build and need no boot."""

import json
import subprocess
import tempfile
from pathlib import Path

from verify.base.run_resources import RunResources
from verify.build.artifacts import BUILD_MODE_FLAGS, EXECUTABLE_FILENAME
from verify.build.builder import Builder
from verify.build.cache import BuildCache
from verify.build.source_facts import analyze_sources, preprocess_sources
from verify.build.toolchain import Toolchain
from verify.contract.load import load_contract
from verify.contract.lock import pin_runtime
from verify.gate.options import GateOptions
from verify.gate.pipeline import run_gate

RUNTIME_HEADER = "#include <stdint.h>\ntypedef int64_t el_val_t;\nel_val_t show(el_val_t n);\n"
RUNTIME_SOURCE = (
    '#include <stdio.h>\n#include "el_runtime.h"\nel_val_t show(el_val_t n) { return printf("%ld\\n", (long)n); }\n'
)


class MinimalSoul:
    def __init__(self, root, soul="int main(void) { show(1); return 0; }", runtime="rt", **build_settings):
        self.root = root
        self.runtime = runtime
        self.write_file(f"{runtime}/el_runtime.h", RUNTIME_HEADER).write_file(f"{runtime}/el_runtime.c", RUNTIME_SOURCE)
        self.write_soul(soul).write_contract(**build_settings).pin_runtime()

    @property
    def contract(self):
        return load_contract(self.root / "soul-contract.toml")

    def write_file(self, name, text, mode=None):
        file = self.root / name
        self.root.mkdir(parents=True, exist_ok=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
        if mode:
            file.chmod(mode)
        return self

    def write_soul(self, text):
        return self.write_file("dist/soul.c", f'#include "el_runtime.h"\n{text}\n')

    def write_contract(self, version="v1.0.0-20260501", builtins=(), regenerate=None, **build_settings):
        tables = {
            "soul": {} if regenerate is None else {"regenerate": regenerate},
            "runtime": {"path": str(self.runtime), "version": version, "builtins": builtins},
            "build": {"cflags": ["-O0"], "libs": []} | build_settings,
        }
        lines = []
        for name, table in tables.items():
            lines.append(f"[{name}]")
            lines += [f"{key} = {json.dumps(value)}" for key, value in table.items()]
        return self.write_file("soul-contract.toml", "\n".join(lines))

    def pin_runtime(self):
        pin_runtime(self.contract)
        return self

    def build_programs(self, cache_directory, build_mode="whole"):
        contract = self.contract
        cache = BuildCache(cache_directory)
        with RunResources() as run_resources:
            toolchain = Toolchain(contract, run_resources, cache=cache)
            sources = preprocess_sources(contract, toolchain, cache, BUILD_MODE_FLAGS[build_mode])
            facts = analyze_sources(contract, toolchain, cache, sources)
            return Builder(contract, toolchain, cache, sources, lambda: facts).build_artifacts(build_mode)

    def build_and_run(self, cache_directory, build_mode="whole"):
        return run_executable(self.build_programs(cache_directory, build_mode))

    def get_preflight_findings(self, **options):
        """Run the gate, assert that it stops before any boot, and return its findings by code."""
        result = run_gate(self.contract, GateOptions(**options))
        assert result.verdict != "pass"
        assert not result.boots
        findings_by_code = {}
        for finding in result.findings:
            findings_by_code.setdefault(finding.code, []).append(finding)
        return findings_by_code


def run_executable(artifacts):
    with tempfile.TemporaryDirectory() as directory:
        artifacts.install_files(Path(directory))
        return subprocess.check_output([Path(directory, EXECUTABLE_FILENAME)], text=True, timeout=60)
