"""The kinds of launch settings, and the defaults that `Choices` hands out until `loradock tune` has found better ones.

A kernel gets its settings as an argument, and never reads a default from here. The adapter settings are those of the
fastest prototypes on an H200. The others are the usual choices for such kernels, reduced to fit the shared memory of
the cards that take them.
"""

from dataclasses import dataclass

# These are no launch settings. The host lays out memory and tables by them, so it and the kernels must agree.
PAGE_TOKENS = 16  # tokens in a page of the KV cache
SEQUENCE_TILE = 16  # tokens that a DeltaNet's kernels take at once: the smallest tile of a tensor core
STATE_STORES = 3  # of one request's recurrent state in one step: two saved states, and its live one
WIDENED_VALUES = 1 << 26  # of a 4-bit matrix at once, for cuBLAS: an 8B model's largest takes two pieces
# cuDNN builds a plan for each shape, in tens of milliseconds. So it gets only these, which the start has prepared.
CUDNN_QUERIES = 2048
CUDNN_KEYS = (16384, 8192, 4096, 2048)

DELTA_WARPS = 4
BLACKWELL_DELTA_WARPS = 2  # with 4, the prefill scan is reported to vary between runs on sm_100 (Triton's issue 9871)
CPU_EXPAND_COLUMNS = 512  # of a delta that one of a CPU's tasks takes
CPU_KEYS = 64  # that attention on a CPU scores at once

# Up to this many tokens a step is bound by reading weights, and small tiles with split work fill the card best.
SMALL_STEP = 512
SMALL_MATMUL = 64  # likewise, in rows for each matrix
FOUR_BIT_FEW_ROWS = 8  # the fewest that tensor cores take
MEDIUM_MATMUL = 256  # up to here, tiles of 128 by 128 would leave half of an H100 idle on a matrix of 4,096

# Contexts are split into about this many programs' work: two for each multiprocessor of an H100.
_ATTENTION_PROGRAMS = 256
_MAX_KV_SPLITS = 64  # one program merges a token's KV splits, one after another
_WIDE_HEAD_BYTES = 512  # of wider heads, shared memory holds the keys and values of only two stages


@dataclass(frozen=True)
class LoraTuning:
    tile: int  # tokens
    span: int | None  # input columns that one shrink program sums; None for all
    block_k: int
    block_n: int
    fp8_inputs: bool = False  # quantise the activations too, so that FP8 adapters shrink on FP8 tensor cores


@dataclass(frozen=True)
class MatmulTuning:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    library: bool = False  # torch's `grouped_mm` for experts, or its `scaled_mm` for block scales, in place of ours


@dataclass(frozen=True)
class FourBitTuning:
    block_m: int  # tokens
    block_n: int  # rows of the weight
    block_k: int  # columns in a slice
    slices: int  # that a program's warps multiply side by side
    warps: int
    stages: int
    library: bool = False  # widen the matrix into scratch memory, and multiply with cuBLAS


@dataclass(frozen=True)
class AttentionTuning:
    tile: int  # tokens
    block_m: int  # holds those tokens times the query heads that share a KV head
    block_n: int
    kv_splits: int  # a step's contexts are split into about this many equal lengths
    warps: int
    stages: int
    library: bool = False  # cuDNN attends to the earlier keys of long prompts


@dataclass(frozen=True)
class VectorTuning:
    """Says when a decode step's adapters run as vectors, and not as tiles."""

    min_adapters: int
    max_tiled_fraction: float  # adapters for each row

    def prefers_vectors(self, adapters: int, rows: int) -> bool:
        return adapters >= self.min_adapters and adapters > self.max_tiled_fraction * rows


@dataclass(frozen=True)
class PanelTuning:
    block_m: int  # rows of activations, which stay in a core's own cache while the weights pass by
    prefetch: int  # bytes of weights that a CPU asks for ahead of those that it multiplies


# Vectors beat tiles with 32 adapters on 32 rows, and lost with 8 on 32 and with 1 on 1. This lies in between.
VECTORS = VectorTuning(16, 0.75)
NO_VECTORS = VectorTuning(1 << 30, 1.0)
PANELS = PanelTuning(block_m=64, prefetch=2048)
LORA_SMALL = LoraTuning(tile=16, span=1024, block_k=256, block_n=512)
LORA_LARGE = LoraTuning(tile=64, span=None, block_k=128, block_n=128)


def lora(tokens: int) -> LoraTuning:
    return LORA_SMALL if tokens <= SMALL_STEP else LORA_LARGE


def expert_lora(tile: int) -> LoraTuning:
    """Returns the default for experts' adapters. Each expert brings its own tiles, which fill the card unsplit."""
    return LoraTuning(tile, span=None, block_k=128, block_n=128)


def matmul(rows_per_matrix: int, itemsize: int) -> MatmulTuning:
    """Returns the default of `grouped_matmul`. `itemsize` is that of the weights."""
    if rows_per_matrix <= SMALL_MATMUL:
        return MatmulTuning(16, 32, 256 // itemsize, warps=4, stages=4)
    return MatmulTuning(64, 128, 128 // itemsize, warps=4, stages=3)


def block_scaled(rows: int) -> MatmulTuning:
    """Returns the default for a dense FP8 matrix with block scales. Narrow blocks give few rows enough programs."""
    if SMALL_MATMUL < rows <= MEDIUM_MATMUL:
        return MatmulTuning(64, 32, 128, warps=4, stages=4)
    return matmul(rows, itemsize=1)


def four_bit(rows: int, itemsize: int) -> FourBitTuning:
    """Returns the default for a dense 4-bit matrix. `itemsize` is that of the activations."""
    if rows <= FOUR_BIT_FEW_ROWS:
        # A matrix of 4,096 rows makes two programs for each multiprocessor of an H100, each with 12 KiB in flight.
        return FourBitTuning(FOUR_BIT_FEW_ROWS, 16, 256 // itemsize, slices=4, warps=4, stages=4)
    if rows <= MEDIUM_MATMUL:
        return FourBitTuning(32, 32, 128 // itemsize, slices=4, warps=4, stages=3)
    return FourBitTuning(128, 128, 128 // itemsize, slices=1, warps=8, stages=3)


def four_bit_experts(tile: int, itemsize: int) -> FourBitTuning:
    """Returns the default for 4-bit experts.

    They keep the tile that `matmul` gives them, which their adapters and any 16-bit matrix beside them share.
    """
    if tile < SMALL_MATMUL:
        return FourBitTuning(tile, 32, 128 // itemsize, slices=4, warps=4, stages=4)
    return FourBitTuning(tile, 64, 256 // itemsize, slices=1, warps=4, stages=3)


def attention(decode: bool, heads: int, kv_heads: int, head_bytes: int, async_mma: bool = True) -> AttentionTuning:
    """Returns the default of `attention`.

    `head_bytes` is the size of one query head. `async_mma` is whether tensor cores read from shared memory.
    """
    group = heads // kv_heads
    padded_group = 1 << (group - 1).bit_length()
    block_n = 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16
    kv_splits = min(max(_ATTENTION_PROGRAMS // kv_heads, 1), _MAX_KV_SPLITS)
    if head_bytes > _WIDE_HEAD_BYTES:
        block_m = max(16, padded_group)
        return AttentionTuning(1 if decode else block_m // group, block_m, block_n, kv_splits, warps=8, stages=2)
    if decode:
        return AttentionTuning(1, max(16, padded_group), block_n, kv_splits, warps=4, stages=3)
    block_m = max(block_n, padded_group)
    if async_mma and head_bytes <= 256:  # two groups of warps share each block of keys
        return AttentionTuning(max(128 // group, 1), max(128, padded_group), block_n, kv_splits, warps=8, stages=3)
    if async_mma:
        return AttentionTuning(block_m // group, block_m, block_n, kv_splits, warps=4, stages=2)
    # Keys and values pass through registers, which hold only half as many.
    return AttentionTuning(block_m // group, block_m, max(block_n // 2, 16), kv_splits, warps=4, stages=3)
