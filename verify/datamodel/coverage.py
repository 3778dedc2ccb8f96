"""How much of a data source was read, and the negative claims that this supports.

Invariants:
- A `Coverage` is created where the data is read, before any limit applies, and is only copied afterwards.
- An `AbsenceClaim` is the only way to claim "none". It cannot be created from missing or unknown coverage.
"""

from msgspec import Struct


class Coverage(Struct, frozen=True):
    source: str
    query: str
    matched_before_limit: int | None  # None: the source could not be read, so nothing is known
    returned: int
    truncated: bool
    provenance: str

    def __post_init__(self) -> None:
        if not (self.source and self.query and self.provenance):
            raise ValueError("coverage requires a non-empty source, query and provenance")
        if not self.truncated and self.matched_before_limit != self.returned:
            raise ValueError(
                f"coverage: returned={self.returned} must equal "
                f"matched_before_limit={self.matched_before_limit} when truncated=False"
            )

    @classmethod
    def create_complete(cls, source: str, query: str, count: int, provenance: str) -> Coverage:
        return cls(source, query, count, count, False, provenance)

    @classmethod
    def create_unknown(cls, source: str, query: str, reason: str) -> Coverage:
        return cls(source, query, None, 0, True, reason)

    @property
    def is_known(self) -> bool:
        return self.matched_before_limit is not None


class AbsenceClaim(Struct, frozen=True):
    """A negative claim, such as "no memory lost". It holds only within its coverage."""

    claim: str
    coverage: tuple[Coverage, ...]

    def __post_init__(self) -> None:
        if not self.coverage or not all(coverage.is_known for coverage in self.coverage):
            raise ValueError(f"cannot claim {self.claim!r} without known coverage")

    def __str__(self) -> str:
        truncated_sources = [
            f"{coverage.returned} of {coverage.matched_before_limit} in {coverage.source}"
            for coverage in self.coverage
            if coverage.truncated
        ]
        if not truncated_sources:
            return self.claim
        return f"{self.claim}, within {'; '.join(truncated_sources)}"
