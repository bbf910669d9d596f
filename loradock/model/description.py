"""What a model computes, block by block. The store, the loader, the memory plan and the decoder all read this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from loradock.model.parts import CheckpointTensor, Matrix, Module, RmsNorm, Target, vocabulary_matrix


@dataclass(frozen=True)
class Rotary:
    """RoPE, in the terms of transformers' `rope_type` and `rope_parameters`."""

    kind: str
    theta: float
    fraction: float  # of each head that is rotated
    max_positions: int
    scaling: Mapping[str, Any] = field(hash=False)  # the parameters that are particular to the kind


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int  # 0 is full attention
    rotary: Rotary
    qkv: Matrix
    output: Matrix
    q_norm: RmsNorm | None
    k_norm: RmsNorm | None

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.qkv, self.output

    @property
    def norms(self) -> tuple[RmsNorm, ...]:
        return tuple(norm for norm in (self.q_norm, self.k_norm) if norm)


@dataclass(frozen=True)
class Dense:
    """down(activation(gate(x)) * up(x))"""

    activation: str
    gate_up: Matrix
    down: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.gate_up, self.down


@dataclass(frozen=True)
class Experts:
    """Each token takes the dense blocks that the router ranks highest, weighted by its softmax."""

    activation: str
    per_token: int
    renormalize: bool  # whether the chosen weights are scaled to a sum of 1
    router: Matrix
    gate_up: Matrix
    down: Matrix

    @property
    def count(self) -> int:
        return self.down.experts

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.router, self.gate_up, self.down


Mixer = Attention
FeedForward = Dense | Experts


@dataclass(frozen=True)
class Layer:
    """x += mixer(mixer_norm(x)), and then x += feed_forward(feed_forward_norm(x))"""

    mixer_norm: RmsNorm
    mixer: Mixer
    feed_forward_norm: RmsNorm
    feed_forward: FeedForward

    @property
    def weights(self) -> tuple[Matrix | RmsNorm, ...]:
        """In canonical order. Packed adapters follow it, so a change to it would change their digests."""
        return (
            self.mixer_norm,
            *self.mixer.matrices,
            self.feed_forward_norm,
            *self.mixer.norms,
            *self.feed_forward.matrices,
        )


@dataclass(frozen=True)
class Model:
    model_type: str
    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: RmsNorm
    head: Matrix
    # The config's word, by which PEFT ties an adapter's modules. For the base's own weights see `tying.py`.
    declares_tied: bool
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # of what each block adds
    logits_divisor: float = 1.0
    # Why the maths may differ from all this. Names and shapes still hold, so only an executor refuses the model.
    problems: tuple[str, ...] = ()

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    def with_vocab_size(self, size: int) -> "Model":
        """As after resize_token_embeddings."""
        if size == self.vocab_size:
            return self
        embedding = replace(self.embedding.parts[0], in_features=size)
        head = replace(self.head.parts[0], out_features=size)
        return replace(
            self,
            embedding=vocabulary_matrix(embedding, self.embedding.weight),
            head=vocabulary_matrix(head, self.head.weight),
        )

    @property
    def expert_layers(self) -> dict[int, Experts]:
        blocks = enumerate(layer.feed_forward for layer in self.layers)
        return {index: block for index, block in blocks if isinstance(block, Experts)}

    @cached_property
    def weights(self) -> dict[str, Matrix | RmsNorm]:
        """By canonical name, in canonical order."""
        inner = (weight for layer in self.layers for weight in layer.weights)
        return {weight.name: weight for weight in (self.embedding, *inner, self.norm, self.head)}

    @cached_property
    def modules(self) -> dict[str, Module]:
        """By canonical name, in canonical order: the parts of one matrix are neighbours."""
        return {part.name: part for weight in self.weights.values() for part in weight.parts}

    @cached_property
    def module_indices(self) -> dict[str, int]:
        """Each module's place in a slot's row of the device table."""
        return {name: index for index, name in enumerate(self.modules)}

    @cached_property
    def biases(self) -> dict[str, CheckpointTensor]:
        """What holds the bias of each module that has one, by canonical name."""
        matrices = (weight for weight in self.weights.values() if isinstance(weight, Matrix))
        stored = (tensor for matrix in matrices for tensor in matrix.layouts[0] if tensor.bias)
        return {part.name: tensor for tensor in stored for part in tensor.parts}

    @cached_property
    def targets(self) -> dict[str, Target]:
        """All that an adapter can change, by path."""
        return {target.path: target for weight in self.weights.values() for target in weight.targets}
