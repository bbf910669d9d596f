"""Gives requests the tower's output for their images, from a cache or from at most one run of the tower in a step."""

from typing import NamedTuple

from cachetools import LRUCache

from gpu_executor.core.runner.step import Features, ImageEncoder
from gpu_executor.core.scheduler.request import Request
from gpu_executor.protocol import AdapterKey, Counters, Image
from loradock.errors import FailedPrecondition
from loradock_kernels.table import NO_SLOT


class _Key(NamedTuple):
    tenant: str
    cache_salt: str
    adapter: AdapterKey | None  # None for all that leave the tower as it is
    image: bytes


class ImageFeatures:
    def __init__(self, tower: ImageEncoder, cache_bytes: int, counters: Counters) -> None:
        self.tower = tower
        self._cache: LRUCache[_Key, Features] = LRUCache(cache_bytes, lambda features: features.nbytes)
        self._counters = counters
        self._has_run = False

    def start_step(self) -> None:
        self._has_run = False

    def hold_until(self, request: Request, limit: int) -> int:
        """Makes the request hold the features of its next tokens. Returns how far it has them, up to `limit`.

        Raises LoradockError if the tower fails on one of its images.
        """
        assert request.images is not None
        held = request.images.held
        start = request.num_scheduled_tokens
        for image in request.images.within(start, limit):
            if image not in held:
                if (features := self._find(request, image)) is None:
                    return max(image.start, start)
                held[image] = features
        return limit

    def drop(self, adapter: AdapterKey) -> None:
        for key in [key for key in self._cache if key.adapter == adapter]:
            del self._cache[key]

    def _find(self, request: Request, image: Image) -> Features | None:
        slot = request.slot
        changes = slot.tower if slot else ()
        key = _Key(request.tenant.name, request.cache_salt, request.adapter if changes else None, image.key)
        if key in self._cache or self._has_run:
            return self._cache.get(key)
        self._has_run = True
        self._counters.encoded_images += 1
        features = self.tower.encode(image.pixels, slot.index if slot else NO_SLOT, changes)
        if len(features) != (tokens := sum(map(len, image.runs))):
            raise FailedPrecondition(
                f"The image processor writes {tokens} tokens for an image, and the vision tower gives {len(features)}. "
                "Correct the processor's settings in the adapter's or the base model's folder.",
                "TOWER_FAILED",
            )
        if features.nbytes <= self._cache.maxsize:
            self._cache[key] = features
        return features
