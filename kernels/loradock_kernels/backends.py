"""`Ops` as Triton kernels, and as their twins in torch. cpu/ops.py has the kernels for CPUs."""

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
    panel_matmul = staticmethod(panels.panel_matmul_twin)  # no GPU has panels
    adapted_matmul = staticmethod(panels.adapted_matmul_twin)
    route = staticmethod(routing.route)
    group = staticmethod(routing.group)
    split_by_slot = staticmethod(routing.split_by_slot)
    combine = staticmethod(routing.combine)
    mask_scores = staticmethod(masks.mask_scores)
    find_thresholds = staticmethod(filters.find_thresholds)
    sample = staticmethod(sampling.sample)


class TwinOps:
    """Slow, but for any type. A CPU takes them where it is asked for 16-bit activations."""

    embed = staticmethod(vocabulary.embed_twin)
    add_norm = staticmethod(norm.add_norm_twin)
    rope = staticmethod(rope.rope_twin)
    attention = staticmethod(attention.attention_twin)
    gate_attention = staticmethod(gates.gate_attention_twin)
    convolve = staticmethod(convolution.convolve_twin)
    delta_rule = staticmethod(delta_rule.delta_rule_twin)
    gated_norm = staticmethod(gates.gated_norm_twin)
    add_gated = staticmethod(gates.add_gated_twin)
    activate = staticmethod(activation.activate_twin)
    add_up = staticmethod(projection.add_up_twin)
    replace_logits = staticmethod(vocabulary.replace_logits_twin)
    cap_logits = staticmethod(capping.cap_logits_twin)
    shrink = staticmethod(shrink.shrink_twin)
    expand = staticmethod(expand.expand_twin)
    quantize = staticmethod(fp8.quantize_twin)
    fp8_matmul = staticmethod(fp8.fp8_matmul_twin)
    grouped_matmul = staticmethod(matmul.grouped_matmul_twin)
    four_bit_matmul = staticmethod(four_bit.four_bit_matmul_twin)
    panel_matmul = staticmethod(panels.panel_matmul_twin)
    adapted_matmul = staticmethod(panels.adapted_matmul_twin)
    route = staticmethod(routing.route_twin)
    group = staticmethod(routing.group_twin)
    split_by_slot = staticmethod(routing.split_by_slot_twin)
    combine = staticmethod(routing.combine_twin)
    mask_scores = staticmethod(masks.mask_scores_twin)
    find_thresholds = staticmethod(filters.find_thresholds_twin)
    sample = staticmethod(sampling.sample_twin)
