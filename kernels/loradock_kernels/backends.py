"""`Ops` as Triton kernels, and as their torch fallbacks. cpu/ops.py has the kernels for CPUs."""

from loradock_kernels import (
    activation,
    attention,
    capping,
    convolution,
    delta_rule,
    expand,
    filters,
    four_bit,
    fp8,
    gates,
    masks,
    matmul,
    norm,
    panels,
    projection,
    rope,
    routing,
    sampling,
    shrink,
    vocabulary,
)


class TritonOps:
    embed = staticmethod(vocabulary.embed)
    add_norm = staticmethod(norm.add_norm)
    rope = staticmethod(rope.rope)
    attention = staticmethod(attention.attention)
    gate_attention = staticmethod(gates.gate_attention)
    convolve = staticmethod(convolution.convolve)
    delta_rule = staticmethod(delta_rule.delta_rule)
    gated_norm = staticmethod(gates.gated_norm)
    add_gated = staticmethod(gates.add_gated)
    activate = staticmethod(activation.activate)
    add_up = staticmethod(projection.add_up)
    replace_logits = staticmethod(vocabulary.replace_logits)
    cap_logits = staticmethod(capping.cap_logits)
    shrink = staticmethod(shrink.shrink)
    expand = staticmethod(expand.expand)
    quantize = staticmethod(fp8.quantize)
    fp8_matmul = staticmethod(fp8.fp8_matmul)
    grouped_matmul = staticmethod(matmul.grouped_matmul)
    four_bit_matmul = staticmethod(four_bit.four_bit_matmul)
    panel_matmul = staticmethod(panels.panel_matmul_torch)  # no GPU has panels
    adapted_matmul = staticmethod(panels.adapted_matmul_torch)
    route = staticmethod(routing.route)
    group = staticmethod(routing.group)
    split_by_slot = staticmethod(routing.split_by_slot)
    combine = staticmethod(routing.combine)
    mask_scores = staticmethod(masks.mask_scores)
    find_thresholds = staticmethod(filters.find_thresholds)
    sample = staticmethod(sampling.sample)


class TorchOps:
    """The torch fallbacks are slow, but take any type. A CPU runs them if it is asked for 16-bit activations."""

    embed = staticmethod(vocabulary.embed_torch)
    add_norm = staticmethod(norm.add_norm_torch)
    rope = staticmethod(rope.rope_torch)
    attention = staticmethod(attention.attention_torch)
    gate_attention = staticmethod(gates.gate_attention_torch)
    convolve = staticmethod(convolution.convolve_torch)
    delta_rule = staticmethod(delta_rule.delta_rule_torch)
    gated_norm = staticmethod(gates.gated_norm_torch)
    add_gated = staticmethod(gates.add_gated_torch)
    activate = staticmethod(activation.activate_torch)
    add_up = staticmethod(projection.add_up_torch)
    replace_logits = staticmethod(vocabulary.replace_logits_torch)
    cap_logits = staticmethod(capping.cap_logits_torch)
    shrink = staticmethod(shrink.shrink_torch)
    expand = staticmethod(expand.expand_torch)
    quantize = staticmethod(fp8.quantize_torch)
    fp8_matmul = staticmethod(fp8.fp8_matmul_torch)
    grouped_matmul = staticmethod(matmul.grouped_matmul_torch)
    four_bit_matmul = staticmethod(four_bit.four_bit_matmul_torch)
    panel_matmul = staticmethod(panels.panel_matmul_torch)
    adapted_matmul = staticmethod(panels.adapted_matmul_torch)
    route = staticmethod(routing.route_torch)
    group = staticmethod(routing.group_torch)
    split_by_slot = staticmethod(routing.split_by_slot_torch)
    combine = staticmethod(routing.combine_torch)
    mask_scores = staticmethod(masks.mask_scores_torch)
    find_thresholds = staticmethod(filters.find_thresholds_torch)
    sample = staticmethod(sampling.sample_torch)
