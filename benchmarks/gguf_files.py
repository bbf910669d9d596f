"""Writes a Llama or a Granite with experts, and its adapters, in llama.cpp's format, in f16."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from testkit.odd_adapters import PREFIX, read_adapter


class Converter:
    def __init__(self, model: Path) -> None:
        self._model = model
        self._config = json.loads((model / "config.json").read_text())
        self._architecture = self._config["model_type"]
        kind = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}[self._architecture]
        self._names = gguf.get_tensor_name_map(kind, self._config["num_hidden_layers"])

    def write_base(self, path: Path) -> Path:
        config = self._config
        writer = gguf.GGUFWriter(path, self._architecture)
        for add, key in (
            (writer.add_block_count, "num_hidden_layers"),
            (writer.add_context_length, "max_position_embeddings"),
            (writer.add_embedding_length, "hidden_size"),
            (writer.add_feed_forward_length, "intermediate_size"),
            (writer.add_head_count, "num_attention_heads"),
            (writer.add_head_count_kv, "num_key_value_heads"),
            (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
            (writer.add_rope_freq_base, "rope_theta"),
            (writer.add_eos_token_id, "eos_token_id"),
            (writer.add_expert_count, "num_local_experts"),
            (writer.add_expert_used_count, "num_experts_per_tok"),
            (writer.add_attention_scale, "attention_multiplier"),
            (writer.add_embedding_scale, "embedding_multiplier"),
            (writer.add_residual_scale, "residual_multiplier"),
            (writer.add_logit_scale, "logits_scaling"),
        ):
            if key in config:
                add(config[key])
        bpe = json.loads((self._model / "tokenizer.json").read_text())["model"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        tokens = {number: token for token, number in bpe["vocab"].items()}
        writer.add_token_list([tokens.get(number, f"[{number}]") for number in range(config["vocab_size"])])
        writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]])
        for name, weight in load_file(self._model / "model.safetensors").items():
            module = name.removesuffix(".weight")
            if module.endswith("input_linear"):  # the experts' gates, and then their up projections
                for half, rows in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                    writer.add_tensor(f"blk.{module.split('.')[2]}.ffn_{half}_exps.weight", _stored(rows.contiguous()))
            else:
                values = weight.float().numpy() if ".router." in module else self._outputs_reordered(module, weight)
                writer.add_tensor(f"{self._names.get_name(module)}.weight", values)
        return _finish(writer, path)

    def write_adapter(self, folder: Path) -> Path:
        tensors, config = read_adapter(folder)
        path = folder.with_suffix(".gguf")
        writer = gguf.GGUFWriter(path, self._architecture)
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", config["lora_alpha"])
        for key, factor in tensors.items():
            module, half, _ = key.removeprefix(PREFIX).rsplit(".", 2)
            values = self._outputs_reordered(module, factor) if half == "lora_B" else _stored(factor)
            writer.add_tensor(f"{self._names.get_name(module)}.weight.{half.lower()}", values)
        return _finish(writer, path)

    def _outputs_reordered(self, module: str, weight: torch.Tensor) -> np.ndarray:
        """The two rows that RoPE turns together are neighbours there, and half a head apart in transformers."""
        if module.endswith(("q_proj", "k_proj")):
            head_dim = self._config["hidden_size"] // self._config["num_attention_heads"]
            weight = weight[torch.arange(len(weight)).view(-1, 2, head_dim // 2).mT.flatten()]
        return _stored(weight)


def _stored(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.half() if tensor.ndim > 1 else tensor.float()).numpy()


def _finish(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
