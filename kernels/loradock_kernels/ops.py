"""The operations that a model is written in: either all Triton kernels, or all their plain-torch twins."""

from loradock_kernels import (
    activation,
    attention,
    expand,
    filters,
    fp8,
    matmul,
    norm,
    projection,
    rope,
    routing,
    sampling,
    shrink,
    vocabulary,
)


class Ops:
    def __init__(self, triton: bool) -> None:
        self.add_norm = norm.add_norm if triton else norm.add_norm_twin
        self.add_up = projection.add_up if triton else projection.add_up_twin
        self.attention = attention.attention if triton else attention.attention_twin
        self.combine = routing.combine if triton else routing.combine_twin
        self.embed = vocabulary.embed if triton else vocabulary.embed_twin
        self.expand = expand.expand if triton else expand.expand_twin
        self.find_thresholds = filters.find_thresholds if triton else filters.find_thresholds_twin
        self.fp8_matmul = fp8.fp8_matmul if triton else fp8.fp8_matmul_twin
        self.group = routing.group if triton else routing.group_twin
        self.grouped_matmul = matmul.grouped_matmul if triton else matmul.grouped_matmul_twin
        self.quantize = fp8.quantize if triton else fp8.quantize_twin
        self.replace_logits = vocabulary.replace_logits if triton else vocabulary.replace_logits_twin
        self.rope = rope.rope if triton else rope.rope_twin
        self.route = routing.route if triton else routing.route_twin
        self.sample = sampling.sample if triton else sampling.sample_twin
        self.shrink = shrink.shrink if triton else shrink.shrink_twin
        self.silu_mul = activation.silu_mul if triton else activation.silu_mul_twin
        self.split_by_slot = routing.split_by_slot if triton else routing.split_by_slot_twin
