"""What executors count and the store adds up. It holds no text of any request."""

from dataclasses import dataclass
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from loradock.v1 import adapter_store_pb2 as pb

HOUR = 3600  # usage is kept by the hour
MAX_REPORT_RECORDS = 1000


class UsageKey(NamedTuple):
    tenant: str
    name: str  # empty for the base model
    version: int


@dataclass(frozen=True)
class Tally:
    """The order of the fields is part of the stored format."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    last_used: int = 0  # seconds since 1970

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            max(self.last_used, other.last_used),
        )


def usage_message(key: UsageKey, tally: Tally) -> pb.UsageRecord:
    return pb.UsageRecord(
        tenant=key.tenant,
        name=key.name,
        version=key.version,
        requests=tally.requests,
        prompt_tokens=tally.prompt_tokens,
        completion_tokens=tally.completion_tokens,
        cached_tokens=tally.cached_tokens,
        last_used=Timestamp(seconds=tally.last_used),
    )
