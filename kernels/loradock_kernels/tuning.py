"""Every launch setting. They are fixed here rather than tuned at start, so that start-up is short and repeatable.

The adapter settings are those of the fastest prototype on an H200. The others are the usual choices for such kernels,
cut to fit the 99 KiB of shared memory of the smallest supported cards; `benchmarks/kernels.py` is the way to judge a
change.
"""

from dataclasses import dataclass

PAGE_TOKENS = 16  # tokens in a page of the KV cache
ROW_BLOCK = 1024  # columns that one program of an element-wise kernel takes
VOCABULARY_BLOCK = 4096  # logits that one sampling program scans
REPLACE_PROGRAMS = 128  # programs that share one tile's replaced head rows: about one for each multiprocessor

# Up to this many tokens a step is bound by reading weights, and small tiles with split work fill the card best.
_SMALL_STEP = 512
# Decode attention splits each context until it has about this many programs: two for each multiprocessor of an H100.
_ATTENTION_PROGRAMS = 256
MAX_ATTENTION_SPLITS = 16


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


@dataclass(frozen=True)
class AttentionTuning:
    block_m: int  # tokens times the query heads that share a KV head
    block_n: int
    splits: int
    warps: int
    stages: int


LORA_SMALL = LoraTuning(tile=16, span=1024, block_k=256, block_n=512)
LORA_LARGE = LoraTuning(tile=64, span=None, block_k=128, block_n=128)


def lora(tokens: int) -> LoraTuning:
    return LORA_SMALL if tokens <= _SMALL_STEP else LORA_LARGE


def matmul(rows_per_matrix: int, itemsize: int) -> MatmulTuning:
    if rows_per_matrix <= 64:
        return MatmulTuning(16, 32, 256 // itemsize, warps=4, stages=4)
    return MatmulTuning(64, 128, 128 // itemsize, warps=4, stages=3)


def attention(decode: bool, tokens: int, heads: int, kv_heads: int, head_bytes: int) -> AttentionTuning:
    group = 1 << (heads // kv_heads - 1).bit_length()
    block_n = 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16
    if decode:
        splits = min(max(_ATTENTION_PROGRAMS // (tokens * kv_heads), 1), MAX_ATTENTION_SPLITS)
        return AttentionTuning(max(16, group), block_n, splits, warps=4, stages=3)
    return AttentionTuning(max(block_n, group), block_n, splits=1, warps=4, stages=2)
