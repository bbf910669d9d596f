"""What the engine process is started with."""

from dataclasses import dataclass
from typing import Literal

from gpu_executor.runtime.settings import RuntimeSettings
from loradock.settings import setting


@dataclass(frozen=True, kw_only=True)
class EngineSettings(RuntimeSettings):
    eviction: Literal["lru", "fifo"] = setting("Which idle adapter gives up its slot.", "lru")
    slot_wait: float = setting(
        "Seconds that a request waits for a slot before a busy one is closed to new requests.", 1.0, minimum=0
    )
    slot_drain: float = setting(
        "Seconds that a closed slot's requests get to finish before they are preempted.", 10.0, minimum=0.1
    )
    prefix_cache: bool = setting("Reuse the keys and values of repeated prompt prefixes. Not for Qwen3.5 or 3.6.", True)
