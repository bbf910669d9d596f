"""Applies a packed adapter to a transformers model by the format's definition, with none of the executor's code."""

import numpy as np
import torch

from loradock.formats.packed import read_packed
from testkit.models import Reference

_ALTERNATE_ROWS = {"experts.gate_proj": slice(0, None, 2), "experts.up_proj": slice(1, None, 2)}


def packed_tensors(data):
    """The entries, and the tensors in float64."""
    packed = read_packed(data)
    return packed.entries, {name: torch.from_numpy(t.astype(np.float64)) for name, t in packed.tensors.items()}


def delta(tensors, module):
    """[out, in], or [experts, out, in]."""
    a, b, scale = (tensors[f"{module}.{part}"] for part in ("a", "b", "scale"))
    return torch.einsum("...ro,...r,...ri->...oi", b, scale, a)


@torch.no_grad()
def merged(base, data, vocab_size=None):
    """A Reference whose weights include the packed adapter in `data`."""
    reference = Reference(base)
    model = reference.model
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # entries never rely on tying
    entries, tensors = packed_tensors(data)
    for entry in sorted(entries, key=lambda entry: entry.kind != "rows"):
        owner, weight, outputs = _locate(model, entry.module)
        if entry.kind == "rows":
            weight[tensors[f"{entry.module}.ids"].long()] = tensors[f"{entry.module}.rows"].float()
        elif entry.kind == "norm":
            weight.copy_(tensors[f"{entry.module}.weight"])
        else:
            change = delta(tensors, entry.module)
            weight[..., outputs, :] += change.T if entry.module == "embed_tokens" else change
            if (bias := tensors.get(f"{entry.module}.bias")) is not None:
                if owner.bias is None:
                    owner.bias = torch.nn.Parameter(torch.zeros(len(weight)))
                owner.bias[outputs] += bias
    return reference


def _locate(model, module):
    """The torch module, its weight, and the outputs of that which the canonical module stands for."""
    everything = slice(None)
    text = getattr(model.model, "language_model", getattr(model.model, "text_model", model.model))
    if not module.startswith("layers."):
        owner = model.lm_head if module == "lm_head" else text.get_submodule(module)
        return owner, owner.weight, everything
    _, number, name = module.split(".", 2)
    layer = text.layers[int(number)]
    children = {path.rpartition(".")[2]: child for path, child in layer.named_modules()}
    if "shared_mlp" in children:  # Granite 4's names for its MLP
        children |= {"gate_up_proj": children["input_linear"], "down_proj": children["output_linear"]}
    name = {"gated_norm": "norm"}.get(name, name.removeprefix("shared_expert."))
    if name in ("in_proj_q", "in_proj_k", "in_proj_v"):
        owner = children["in_proj_qkv"]
        keys = layer.linear_attn.key_dim
        ranges = {"q": slice(keys), "k": slice(keys, 2 * keys), "v": slice(2 * keys, None)}
        return owner, owner.weight, ranges[name[-1]]
    if model.config.model_type == "gpt_oss" and name.startswith("experts."):
        stored = children["experts"].down_proj if "down" in name else children["experts"].gate_up_proj
        return None, stored.mT, _ALTERNATE_ROWS.get(name, everything)
    if name == "experts.down_proj":
        return None, children["experts"].down_proj, everything
    if name in children or name == "router":
        owner = children[name] if name in children else children["gate"]
        owner = getattr(owner, "proj", owner)
        return owner, owner.weight, everything
    if name in ("q_proj", "k_proj", "v_proj"):
        owner, queries = children["qkv_proj"], model.config.hidden_size
        keys = (len(owner.weight) - queries) // 2
        ranges = {"q": slice(queries), "k": slice(queries, queries + keys), "v": slice(queries + keys, None)}
        return owner, owner.weight, ranges[name[0]]
    owner = children.get("gate_up_proj")
    weight = owner.weight if owner else children["experts"].gate_up_proj
    half = weight.shape[-2] // 2
    return owner, weight, slice(half) if name.endswith("gate_proj") else slice(half, None)
