"""The decoder's weights: which checkpoint tensors make each, and the form in which they lie on the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_executor.models.checkpoint import Checkpoint
from gpu_executor.models.config import DecoderConfig
from gpu_executor.models.placing import Precision, place
from loradock_kernels.matmul import Matrices


@dataclass(frozen=True)
class Linear:
    """One product, which may fuse several modules."""

    matrices: Matrices
    bias: Tensor | None
    module: int  # the first part's index in the slot table
    widths: tuple[int, ...]

    @property
    def fp8(self) -> bool:
        """If so, it takes quantised activations."""
        return self.matrices.scales is not None


@dataclass(frozen=True)
class NormWeight:
    weight: Tensor
    module: int


@dataclass(frozen=True)
class Layer:
    input_norm: NormWeight
    qkv: Linear
    q_norm: NormWeight | None
    k_norm: NormWeight | None
    output: Linear
    mlp_norm: NormWeight
    router: Linear | None  # with it, gate_up and down have one matrix for each expert
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    norm: NormWeight
    head: Tensor


def weight_bytes(config: DecoderConfig, precision: Precision) -> int:
    """Close to what `load_weights` will take, known before any of it is read."""
    shape, wide = config.shape, precision.dtype.itemsize
    narrow = 1 if precision.quantize or (config.fp8 and precision.keep_fp8) else wide
    per_value = {"linear": narrow, "experts": narrow * shape.num_experts, "embedding": wide, "norm": 0}
    per_value["head"] = 0 if shape.tied_embeddings else wide
    return sum(m.in_features * m.out_features * per_value[m.kind] for m in shape.modules.values())


def load_weights(checkpoint: Checkpoint, config: DecoderConfig, precision: Precision, device: torch.device) -> Weights:
    shape = config.shape
    reader = _Reader(checkpoint, config, precision, device)
    embedding = head = reader.wide("model.embed_tokens.weight", shape.vocab_size, shape.hidden_size)
    if not shape.tied_embeddings or "lm_head.weight" in checkpoint:
        # Like transformers, believe a saved head over a config that says it is tied.
        head = reader.wide("lm_head.weight", shape.vocab_size, shape.hidden_size)
        head = embedding if shape.tied_embeddings and torch.equal(head, embedding) else head
    layers = [reader.layer(index) for index in range(shape.num_layers)]
    weights = Weights(embedding, layers, reader.norm("norm", "model.norm"), head)
    checkpoint.finish()
    return weights


class _Reader:
    def __init__(
        self, checkpoint: Checkpoint, config: DecoderConfig, precision: Precision, device: torch.device
    ) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._shape = config.shape
        self._precision = precision
        self._device = device

    def layer(self, index: int) -> Layer:
        config, architecture = self._config, self._shape.architecture
        name, path = f"layers.{index}", f"model.layers.{index}"

        def linear(block: str, parts: Sequence[str], bias: bool, fused: str = "") -> Linear:
            stored = [fused] if fused and architecture.fused else parts
            return self._linear([f"{name}.{part}" for part in parts], [f"{path}.{block}.{s}" for s in stored], bias)

        def head_norm(part: str) -> NormWeight | None:
            return self.norm(f"{name}.{part}", f"{path}.self_attn.{part}") if architecture.qk_norm else None

        router = None
        if index in self._shape.expert_layers:
            router, gate_up, down = self._experts(name, path)
        else:
            gate_up = linear("mlp", ("gate_proj", "up_proj"), config.mlp_bias, "gate_up_proj")
            down = linear("mlp", ("down_proj",), config.mlp_bias)
        return Layer(
            input_norm=self.norm(f"{name}.input_layernorm", f"{path}.input_layernorm"),
            qkv=linear("self_attn", ("q_proj", "k_proj", "v_proj"), config.qkv_bias, "qkv_proj"),
            q_norm=head_norm("q_norm"),
            k_norm=head_norm("k_norm"),
            output=linear("self_attn", ("o_proj",), config.output_bias),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm", f"{path}.post_attention_layernorm"),
            router=router,
            gate_up=gate_up,
            down=down,
        )

    def norm(self, module: str, path: str) -> NormWeight:
        weight = self._checkpoint.tensor(f"{path}.weight", self._shape.modules[module].out_features)
        return NormWeight(weight.to(self._device, self._precision.dtype, copy=True), self._shape.module_indices[module])

    def wide(self, name: str, rows: int, columns: int) -> Tensor:
        unquantized = replace(self._precision, keep_fp8=False, quantize=False)
        return place([self._checkpoint.matrices(name, rows, columns)], 1, unquantized, self._device).weight[0]

    def _linear(self, modules: Sequence[str], paths: Sequence[str], has_bias: bool) -> Linear:
        widths = tuple(self._shape.modules[module].out_features for module in modules)
        columns = self._shape.modules[modules[0]].in_features
        stored = list(zip(paths, widths if len(paths) > 1 else [sum(widths)], strict=True))
        parts = [self._checkpoint.matrices(f"{path}.weight", rows, columns) for path, rows in stored]
        matrices = place(parts, 1, self._precision, self._device)
        bias = None
        if has_bias:
            bias = torch.cat([self._checkpoint.tensor(f"{path}.bias", rows) for path, rows in stored])
            bias = bias.to(self._device, self._precision.dtype)
        return Linear(matrices, bias, self._shape.module_indices[modules[0]], widths)

    def _experts(self, name: str, path: str) -> tuple[Linear, Linear, Linear]:
        shape, layout = self._shape, self._shape.architecture.experts
        assert layout is not None
        count, hidden, width = shape.num_experts, shape.hidden_size, shape.expert_size
        routers = {f"{path}.{b}.{router}.weight": f"{path}.{b}" for b in layout.blocks for router in layout.routers}
        router = self._first(routers) or next(iter(routers))
        block, (gate, up, down) = routers[router], layout.projections

        def read(position: int, parts: Sequence[str], rows: int, columns: int) -> Matrices:
            names = [f"{block}.experts.{('gate_up_proj', 'down_proj')[position]}"]
            names += [f"{block}.{layout.stacked[position]}.weight"] if layout.stacked else []
            if stacked := self._first(names):
                stored = [self._checkpoint.matrices(stacked, count, rows * len(parts), columns)]
            else:
                paths = [f"{block}.experts.{expert}.{part}.weight" for expert in range(count) for part in parts]
                stored = [self._checkpoint.matrices(path, rows, columns) for path in paths]
            return place(stored, count, self._precision, self._device)

        index = shape.module_indices
        return (
            Linear(
                Matrices(self.wide(router, count, hidden)[None], None, hidden), None, index[f"{name}.router"], (count,)
            ),
            Linear(read(0, (gate, up), width, hidden), None, index[f"{name}.experts.gate_proj"], (width, width)),
            Linear(read(1, (down,), hidden, width), None, index[f"{name}.experts.down_proj"], (hidden,)),
        )

    def _first(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self._checkpoint), None)
