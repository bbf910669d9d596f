"""An adapter's image for a model on several ranks: one image of each rank's share, all of one size, end to end.

A is cut where a matrix is split by input, and B where it is split by output. A rank's delta for the first kind is a
partial one, which joins the sum that the base needs anyway.
"""

from dataclasses import replace

import numpy as np

from loradock.formats.device_adapter import DeviceAdapter, DeviceTarget
from loradock.formats.packed import PackedAdapter
from loradock.model.description import Model
from loradock.model.shards import as_slice, shard_of


class ShardedAdapter:
    """FailedPrecondition as for a `DeviceAdapter` of the whole adapter."""

    def __init__(self, packed: PackedAdapter, target: DeviceTarget, shares: list[Model]) -> None:
        whole = DeviceAdapter(packed, target)
        self.extras = whole.extras
        self.experts = whole.experts
        self._images = [DeviceAdapter(_cut(packed, share), replace(target, shape=share)) for share in shares]
        self._size_of_one = max(image.size for image in self._images)
        self.size = len(shares) * self._size_of_one

    def write(self, out: memoryview) -> None:
        for rank, image in enumerate(self._images):
            own = out[rank * self._size_of_one : (rank + 1) * self._size_of_one]
            image.write(own)
            np.frombuffer(own, np.uint8)[image.size :] = 0


class DeviceAdapterMaker:
    def __init__(self, target: DeviceTarget, ranks: int) -> None:
        self._target = target
        self._shares = [shard_of(target.shape, rank, ranks) for rank in range(ranks)]

    def __call__(self, packed: PackedAdapter) -> DeviceAdapter | ShardedAdapter:
        if len(self._shares) == 1:
            return DeviceAdapter(packed, self._target)
        return ShardedAdapter(packed, self._target, self._shares)


def _cut(packed: PackedAdapter, share: Model) -> PackedAdapter:
    tensors = {}
    for name, tensor in packed.tensors.items():
        module_name, _, part = name.rpartition(".")
        module = share.modules[module_name]
        if part == "bias" and module.inputs and share.rank:  # it counts once in the sum
            continue
        own = {"a": module.inputs, "b": module.outputs, "bias": module.outputs, "rows": module.inputs or module.outputs}
        tensors[name] = tensor[..., as_slice(own.get(part))]
    return replace(packed, tensors=tensors)
