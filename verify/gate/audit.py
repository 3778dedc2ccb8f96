"""Run only the audit. It needs a compiler, but neither a lock file nor a sandbox."""

from datetime import UTC, datetime

from verify.base.files import read_bytes
from verify.base.run_resources import RunResources
from verify.build.cache import BuildCache, get_default_cache_directory
from verify.build.source_facts import analyze_sources, preprocess_sources
from verify.build.toolchain import Toolchain, ToolError
from verify.checks.accept import apply_accept_entries
from verify.checks.preflight.build import report_build_failure
from verify.checks.properties.delete_sites import build_site_records, check_audit
from verify.contract.model import Contract
from verify.csource.outline import Outline, extract_identifiers, strip_string_literals
from verify.datamodel.result import Check, SiteRecord
from verify.runtime.builtins import DELETE_BUILTINS


def run_audit(contract: Contract, strict: bool = False) -> tuple[Check, tuple[SiteRecord, ...]]:
    read_bytes(contract.root / contract.soul.source)  # raises InputError if the source cannot be read
    with RunResources() as resources:
        toolchain = Toolchain(contract, resources)
        cache = BuildCache(get_default_cache_directory())
        try:
            sources = preprocess_sources(contract, toolchain, cache)
            audit = analyze_sources(contract, toolchain, cache, sources).audit
        except ToolError as error:
            return report_build_failure(error.output), ()
    sites = build_site_records(audit, None)
    check = check_audit(audit, sites, _find_referenced_delete_builtins(sources.soul.outline), strict)
    return apply_accept_entries(check, contract.accept, datetime.now(UTC).date(), strict), sites


def _find_referenced_delete_builtins(outline: Outline) -> list[str]:
    """Return the delete builtins that any function or variable names. There is no object file to list imports."""
    bodies = (outline.text[item.body_offset : item.end_offset] for item in outline.items if not item.is_system)
    identifiers = extract_identifiers(strip_string_literals(b" ".join(bodies)))
    return [builtin for builtin in DELETE_BUILTINS if builtin.encode() in identifiers]
