"""What executors count and the store adds up. It holds no text of any request."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

HOUR = 3600  # usage is kept by the hour
MAX_REPORT_RECORDS = 1000
UNRESOLVED = "-"  # stands for the name where a request ended before a version was chosen; no adapter can have it

# The buckets are part of the stored format. Bucket 0 ends at 1 ms, and each further one ends 9.05% later.
_FIRST_BOUND = 0.001
_PER_DOUBLING = 8
BUCKETS = 22 * _PER_DOUBLING + 1  # up to 70 minutes; the last also takes all that is longer


class UsageKey(NamedTuple):
    tenant: str
    name: str  # empty for the base model
    version: int
    beside: int = 0  # if a canary split the requests, the version on the other side


@dataclass(frozen=True, slots=True)
class Histogram:
    """Counts times in fixed buckets, so that the histograms of any executors and hours add up exactly."""

    first: int = 0  # the bucket of `counts[0]`
    counts: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.first + len(self.counts) > BUCKETS:
            raise ValueError(f"a histogram has {BUCKETS} buckets")

    @classmethod
    def of(cls, seconds: float) -> "Histogram":
        bucket = math.ceil(_PER_DOUBLING * math.log2(max(seconds / _FIRST_BOUND, 1)))
        return cls(min(bucket, BUCKETS - 1), (1,))

    def __add__(self, other: "Histogram") -> "Histogram":
        if not (self.counts and other.counts):
            return self if self.counts else other
        low, high = (self, other) if self.first <= other.first else (other, self)
        shifted = (0,) * (high.first - low.first) + high.counts
        return Histogram(low.first, tuple([a + b for a, b in zip_longest(low.counts, shifted, fillvalue=0)]))

    def percentile(self, percent: int) -> float | None:
        """Returns the time that `percent` of the times do not exceed, or None if there are none.

        It takes a bucket's times to be spread evenly, so it errs by less than one bucket.
        """
        rank = -(-percent * sum(self.counts) // 100)
        for bucket, count in enumerate(self.counts, self.first):
            if 0 < rank <= count:
                return _FIRST_BOUND * 2 ** ((bucket - 1 + (rank - 0.5) / count) / _PER_DOUBLING)
            rank -= count
        return None


@dataclass(frozen=True, slots=True)
class Tally:
    """The fields are those of UsageRecord in the API."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    last_used: int = 0  # seconds since 1970
    attempts: int = 0
    server_errors: int = 0
    client_errors: int = 0
    cancelled: int = 0
    first_token: Histogram = Histogram()
    duration: Histogram = Histogram()

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            max(self.last_used, other.last_used),
            self.attempts + other.attempts,
            self.server_errors + other.server_errors,
            self.client_errors + other.client_errors,
            self.cancelled + other.cancelled,
            self.first_token + other.first_token,
            self.duration + other.duration,
        )


# The fields that are plain sums, which have the same names in Tally and in the API's messages.
COUNTS = (
    "requests",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "attempts",
    "server_errors",
    "client_errors",
    "cancelled",
)
