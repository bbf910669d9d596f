"""Refuses a tensor of the wrong shape with the likeliest cause. Another base is only one of them."""

from adapter_store.reading.findings import Refusal
from adapter_store.reading.tensors import Tensor

OTHER_BASE = "Upload to the base model that the adapter was trained on."
FLATTENED = (
    "FSDP leaves weights flat, in shards, unless they are gathered. Save the adapter from a full state dict "
    "(FULL_STATE_DICT)."
)
TRANSPOSED = "The factors are transposed: PEFT's A is [rank, in] and its B is [out, rank]. Save them in PEFT's format."
SHARD = (
    "If it is one rank's shard, gather the weights before saving. Otherwise the adapter was trained on a smaller base."
)
SAVE_AGAIN = "Save it again with PEFT's save_pretrained."


def check_shape(tensor: Tensor, expected: tuple[int, ...]) -> None:
    if tensor.shape != expected:
        cause = likeliest_cause(tensor.shape, expected)
        raise Refusal(
            tensor.name, "SHAPE", f"its shape is {list(tensor.shape)}, but the base needs {list(expected)}. {cause}"
        )


def likeliest_cause(found: tuple[int, ...], expected: tuple[int, ...]) -> str:
    if len(found) != len(expected):
        return FLATTENED if len(found) == 1 else SAVE_AGAIN
    if sorted(found) == sorted(expected):
        return f"Its axes are in another order. {SAVE_AGAIN}"
    differing = [(size, whole) for size, whole in zip(found, expected, strict=True) if size != whole]
    return SHARD if len(differing) == 1 and differing[0][1] % differing[0][0] == 0 else OTHER_BASE
