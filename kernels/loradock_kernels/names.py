"""The names under which kernels fail and are replaced.

An operation has several names where a feature compiles into a kernel of its own, so that a fault in that kernel costs
only the steps that use the feature.
"""

from collections.abc import Sequence
from typing import Any

from loradock_kernels.activation import MAX_FUSED_ROW
from loradock_kernels.tiles import Tiles

CUDNN_ATTENTION = "attention (cuDNN)"
GROUPED_MM = "grouped_matmul (grouped_mm)"
SCALED_MM = "grouped_matmul (scaled_mm)"
FUSED_FOUR_BIT = "four_bit_matmul"
WIDENED_FOUR_BIT = "four_bit_matmul (cuBLAS)"
VECTOR_KERNELS = ("shrink (vectors)", "expand (vectors)")
ADAPTED_EMBED = "embed (adapters)"

# The kernels that have a stand-in other than their torch fallback: its name, and how a log describes it.
STAND_INS = {
    CUDNN_ATTENTION: ("attention", "the Triton kernel"),
    GROUPED_MM: ("grouped_matmul (experts)", "the Triton kernel"),
    SCALED_MM: ("grouped_matmul", "the Triton kernel"),
    WIDENED_FOUR_BIT: (FUSED_FOUR_BIT, "the fused 4-bit kernel"),
    FUSED_FOUR_BIT: (WIDENED_FOUR_BIT, "cuBLAS on widened weights"),
    "shrink (vectors)": ("shrink", "the tile kernels"),
    "expand (vectors)": ("expand", "the tile kernels"),
}


def operation_of(kernel: str) -> str:
    return kernel.partition(" ")[0]


def reads_factors(kernel: str) -> bool:
    """Returns whether the kernel has code for FP8 adapters."""
    return kernel == ADAPTED_EMBED or operation_of(kernel) in ("shrink", "expand")


def kernels_in(operation: str, arguments: Sequence[Any]) -> tuple[str, ...]:
    """Returns the kernel that a call of `Ops` runs, and after it any others whose code it shares."""
    match operation, arguments:
        case "shrink", (*_, tiles) if tiles.tuning.fp8_inputs and tiles.table is not None:
            return _lora(operation, tiles), "quantize"
        case "shrink" | "expand", (*_, tiles):
            return (_lora(operation, tiles),)
        case "adapted_matmul", (*_, tiles, _):
            return operation, _lora("shrink", tiles), _lora("expand", tiles), "panel_matmul"
        case "embed", (_, _, _, pool, _) if pool is not None:
            return ADAPTED_EMBED, operation
        case "add_norm" | "rope" | "gated_norm", _ if _replaces_norms(operation, arguments):
            return f"{operation} (adapters' norms)", operation
        case "activate", (y, _, _, True, *_) if y.gemm.shape[1] > 2 * MAX_FUSED_ROW:
            return operation, "quantize"
        case "attention", (_, _, contexts, *_) if contexts.prefixes:
            return CUDNN_ATTENTION, operation
        case "grouped_matmul", (_, _, groups, tuning) if tuning.library:
            return (SCALED_MM if groups is None else GROUPED_MM,)
        case "four_bit_matmul", (*_, tuning) if tuning.library:
            return (WIDENED_FOUR_BIT,)
        case "grouped_matmul" | "four_bit_matmul", (_, _, groups, _) if groups is not None:
            return (f"{operation} (experts)",)
    return (operation,)


def _lora(operation: str, tiles: Tiles) -> str:
    if tiles.table is None:
        return f"{operation} (vectors)"
    return operation if tiles.order is None else f"{operation} (experts)"


def _replaces_norms(operation: str, arguments: Sequence[Any]) -> bool:
    norm = arguments[4 if operation == "rope" else 2]
    return norm is not None and norm.slots is not None
