"""What an executor tells the store, which then lets no version go live that the executor could not serve."""

from dataclasses import dataclass

REPORT_LIFETIME = 60.0  # seconds for which a report counts, and so for which a killed executor does


@dataclass(frozen=True)
class ExecutorLimits:
    """The fields are those of ExecutorLimits in the API."""

    max_rank: int
    max_vocab_size: int
    pool_bytes: int
    host_cache_bytes: int
    dtype: str
    fp8: bool
    base_fingerprint: str
    accepted_bases: tuple[str, ...]
    ranks: int = 1
