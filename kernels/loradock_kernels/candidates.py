"""What `loradock tune` tries in place of each default of tuning.py. One that a card cannot compile is dropped there.

None changes a tile of decoded tokens or of an expert's rows, since several kernels share those tables.
"""

from dataclasses import replace

from loradock_kernels.tuning import (
    NO_VECTORS,
    AttentionTuning,
    FourBitTuning,
    LoraTuning,
    MatmulTuning,
    PanelTuning,
    VectorTuning,
)

VECTORS = [VectorTuning(8, 0.75), VectorTuning(8, 0.45), VectorTuning(16, 0.45), VectorTuning(32, 0.75), NO_VECTORS]
PANELS = [PanelTuning(*pair) for pair in ((64, 512), (64, 8192), (24, 2048), (128, 2048), (256, 2048))]


def lora(default: LoraTuning, fp8: bool) -> list[LoraTuning]:
    if default.span is not None:
        spans = ((512, 256), (512, 128), (2048, 256), (2048, 512))
        return [
            *(replace(default, span=span, block_k=block_k) for span, block_k in spans),
            *(replace(default, block_n=block_n) for block_n in (128, 256)),
        ]
    others = [replace(default, tile=128), replace(default, tile=32), replace(default, block_n=256)]
    others += [replace(default, block_k=64), replace(default, block_k=256)]
    return [replace(default, fp8_inputs=True), *others] if fp8 else others


def cpu_lora(default: LoraTuning) -> list[LoraTuning]:
    return [replace(default, block_n=columns) for columns in (128, 256, 2048)]


def attention(default: AttentionTuning, group: int) -> list[AttentionTuning]:
    """Returns the options to try where `group` query heads share a KV head."""
    others = [
        replace(default, block_n=2 * default.block_n, stages=2),
        replace(default, block_n=max(default.block_n // 2, 16), stages=4),
        replace(default, stages=5 - default.stages),
    ]
    if default.tile == 1:
        kv_splits = [
            replace(default, kv_splits=max(default.kv_splits // 2, 1)),
            replace(default, kv_splits=2 * default.kv_splits),
        ]
        return [*others, *kv_splits, replace(default, warps=default.warps // 2)]
    shapes = [(rows, warps) for rows, warps in ((64, 4), (128, 4), (128, 8)) if rows >= group]
    return [*others, *(replace(default, tile=rows // group, block_m=rows, warps=warps) for rows, warps in shapes)]


def cpu_attention(default: AttentionTuning) -> list[AttentionTuning]:
    return [replace(default, block_n=keys) for keys in (32, 128, 256)]


def matmul(default: MatmulTuning, dense: bool) -> list[MatmulTuning]:
    others = [
        replace(default, block_n=2 * default.block_n),
        replace(default, block_n=default.block_n // 2),
        replace(default, block_n=2 * default.block_n, block_k=default.block_k // 2, stages=4),
        replace(default, stages=default.stages + 1),
    ]
    if dense:
        others.append(replace(default, block_m=2 * default.block_m, warps=8 if default.block_m >= 64 else 4))
    return others


def four_bit(default: FourBitTuning, dense: bool) -> list[FourBitTuning]:
    others = [replace(default, block_n=2 * default.block_n), replace(default, stages=default.stages + 1)]
    if default.slices > 1:
        others.append(replace(default, block_k=default.block_k // 2, slices=8, warps=8))
        others.append(replace(default, block_n=64, slices=1))
    if dense and default.block_m == 32:
        others.append(replace(default, block_m=64))
    return others
