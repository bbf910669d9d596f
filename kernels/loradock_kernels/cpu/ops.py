"""`Ops` on a CPU, for fp32 activations."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from loradock_kernels.backends import TorchOps
from loradock_kernels.cpu import attention, delta_net, experts, gates, lora, matmul, rope, rows, sampling, vocabulary
from loradock_kernels.cpu.recording import require_eager

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _on_torch(fallback: Callable[_P, _R]) -> Callable[_P, _R]:
    @wraps(fallback)
    def eagerly(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        require_eager()
        return fallback(*args, **kwargs)

    return eagerly


class CpuOps:
    embed = staticmethod(vocabulary.embed)
    add_norm = staticmethod(rows.add_norm)
    rope = staticmethod(rope.rope)
    attention = staticmethod(attention.attention)
    gate_attention = staticmethod(gates.gate_attention)
    convolve = staticmethod(delta_net.convolve)
    delta_rule = staticmethod(delta_net.delta_rule)
    gated_norm = staticmethod(gates.gated_norm)
    add_gated = staticmethod(gates.add_gated)
    activate = staticmethod(rows.activate)
    add_up = staticmethod(rows.add_up)
    cap_logits = staticmethod(vocabulary.cap_logits)
    shrink = staticmethod(lora.shrink)
    expand = staticmethod(lora.expand)
    panel_matmul = staticmethod(matmul.panel_matmul)
    adapted_matmul = staticmethod(lora.adapted_matmul)
    route = staticmethod(experts.route)
    group = staticmethod(experts.group)
    split_by_slot = staticmethod(experts.split_by_slot)
    combine = staticmethod(experts.combine)
    mask_scores = staticmethod(sampling.mask_scores)
    find_thresholds = staticmethod(sampling.find_thresholds)
    sample = staticmethod(sampling.sample)

    # The first is rare, and the others are a GPU's formats, which `--quantization fp8` simulates.
    replace_logits = staticmethod(_on_torch(TorchOps.replace_logits))
    quantize = staticmethod(_on_torch(TorchOps.quantize))
    fp8_matmul = staticmethod(_on_torch(TorchOps.fp8_matmul))
    grouped_matmul = staticmethod(_on_torch(TorchOps.grouped_matmul))
    four_bit_matmul = staticmethod(_on_torch(TorchOps.four_bit_matmul))
