"""Tell whether the previous release refused the store that this build left, or loaded only part of it."""

from collections.abc import Iterator

from verify.checks.context import EvaluatedBoot
from verify.checks.responses import is_acknowledged_write
from verify.checks.violations import Violation
from verify.contract.values import is_write_request
from verify.datamodel.finding_codes import FindingCode
from verify.datamodel.history import Boot
from verify.datamodel.result import Finding
from verify.runtime.nodes import iter_node_ids


def has_moved_store_aside(rolled_back: Boot, upgraded: Boot) -> bool:
    return upgraded.disk_dump.digest in rolled_back.other_file_digests - upgraded.other_file_digests


def has_refused_store(rolled_back: EvaluatedBoot, upgraded: Boot, answers_with_errors: bool) -> bool:
    """Return whether `rolled_back` loaded nothing and left the store intact.

    A release that only had no reason to save has not refused the store, since it may still overwrite it.
    """
    boot = rolled_back.boot
    if boot.dumps:
        loaded_ids = set(iter_node_ids(boot.dumps[0].nodes)) - set(iter_node_ids(boot.created_nodes))
        if not loaded_ids.isdisjoint(rolled_back.initial_state.node_ids):
            return False
    if has_moved_store_aside(boot, upgraded):
        return True
    is_store_unchanged = boot.disk_dump.digest == upgraded.disk_dump.digest
    return is_store_unchanged and (not boot.is_ready or answers_with_errors or _has_refused_every_write(boot))


def find_unloaded_edges(control: Boot, rolled_back: Boot) -> Iterator[Violation]:
    """A runtime may copy a list that it does not know from load to save. The edges in that list then link nothing."""
    if not (control.dumps and rolled_back.dumps):
        return
    own_sections = [name for name, count in control.dumps[0].edge_counts_by_section.items() if count]
    dump = rolled_back.dumps[0]
    edge_counts = dump.edge_counts_by_section
    loaded_count = sum(edge_counts.get(name, 0) for name in own_sections)
    copied_count = sum(edge_counts.values()) - loaded_count
    if copied_count > loaded_count and any(name in edge_counts or name in dump.tables for name in own_sections):
        message = "The edges stay in the file, under a name that it does not load."
        finding = Finding(FindingCode.STORE_EDGE_LOST, message, "", boots=(rolled_back.name,))
        yield Violation("rollback", "vanished", finding)


def _has_refused_every_write(boot: Boot) -> bool:
    writes = [request for request in boot.sent_requests if is_write_request(request.declared_route.request)]
    return bool(writes) and not any(is_acknowledged_write(request.exchange) for request in writes)
