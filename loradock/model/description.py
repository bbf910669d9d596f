"""What a model computes, block by block. The store, the loader, the memory plan and the decoder all read this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from loradock.model.parts import CheckpointTensor, Matrix, Module, Parameter, RmsNorm, Target, vocabulary_matrix


@dataclass(frozen=True)
class Rotary:
    """RoPE, in the terms of transformers' `rope_type` and `rope_parameters`."""

    kind: str
    theta: float
    fraction: float  # of each head that is rotated
    max_positions: int
    scaling: Mapping[str, Any] = field(hash=False)  # the parameters that are particular to the kind

    @property
    def switch(self) -> int:
        """Returns the length beyond which a sequence has other angles from its first token on, or 0 if none has."""
        return self.scaling["original_max_position_embeddings"] if self.kind == "longrope" else 0


@dataclass(frozen=True)
class QueryScaling:
    """Queries are multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


class AttentionKind(NamedTuple):
    """Layers that agree in this share a step's tables of contexts."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int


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
    gated: bool = False  # each query head is followed by a gate as wide, whose sigmoid scales the head's output
    sinks: Parameter | None = None  # for each head, a score that takes its share of the softmax and has no value
    query_scaling: QueryScaling | None = None
    value_eps: float | None = None  # of a norm without a weight on each value head
    keys_as_values: bool = False  # `qkv` has no values: they are the keys, before their norm and rotation
    kv_layer: int | None = None  # `qkv` has only queries, which attend to this earlier layer's keys and values

    @property
    def kind(self) -> AttentionKind:
        return AttentionKind(self.heads, self.kv_heads, self.head_dim, self.window)

    @property
    def rotated_dim(self) -> int:
        """Returns how many of each head's columns are rotated."""
        return int(self.head_dim * self.rotary.fraction)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.qkv, self.output

    @property
    def norms(self) -> tuple[RmsNorm, ...]:
        return tuple(norm for norm in (self.q_norm, self.k_norm) if norm)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return (self.sinks,) if self.sinks else ()


@dataclass(frozen=True)
class DeltaNet:
    """A Gated DeltaNet: a short convolution, the delta rule and a gated norm. A request has a state in place of KV."""

    key_heads: int  # and as many query heads
    value_heads: int
    key_dim: int
    value_dim: int
    qkv: Matrix
    gate: Matrix  # of the output
    rates: Matrix  # for each value head how strongly a token writes, and then how fast the state decays
    output: Matrix
    norm: RmsNorm
    convolution: Parameter  # [channels, 1, taps]
    log_decay: Parameter
    decay_bias: Parameter

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.qkv, self.gate, self.rates, self.output

    @property
    def norms(self) -> tuple[RmsNorm, ...]:
        return (self.norm,)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.convolution, self.log_decay, self.decay_bias

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shapes of one request's state: the convolution's latest inputs, and the recurrent state."""
        taps = self.convolution.shape[-1]
        return (taps - 1, sum(self.qkv.widths)), (self.value_heads, self.key_dim, self.value_dim)


@dataclass(frozen=True)
class Activation:
    """Computes function(gate) * up, where `function` has the name that transformers gives it.

    With a limit it is gpt-oss's: both are clamped to that, and give gate * sigmoid(slope * gate) * (up + 1).
    """

    function: str
    limit: float | None = None
    slope: float = 1.0


@dataclass(frozen=True)
class Dense:
    """Computes down(activation(gate(x), up(x)))."""

    activation: Activation
    gate_up: Matrix
    down: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.gate_up, self.down


@dataclass(frozen=True)
class SharedExpert:
    """Computes sigmoid(gate(x)) * dense(x), which every token takes beside its chosen experts."""

    dense: Dense
    gate: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return *self.dense.matrices, self.gate


@dataclass(frozen=True)
class Experts:
    """Each token takes the dense blocks that the router ranks highest, weighted by its softmax."""

    activation: Activation
    per_token: int
    renormalize: bool  # whether the chosen weights are scaled to a sum of 1
    router: Matrix
    gate_up: Matrix
    down: Matrix
    shared: SharedExpert | None = None

    @property
    def count(self) -> int:
        return self.down.experts

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        shared = self.shared.matrices if self.shared else ()
        return self.router, self.gate_up, self.down, *shared


@dataclass(frozen=True)
class DenseAndExperts:
    """Computes dense_output_norm(dense(x)) + experts_output_norm(experts(experts_norm(residual))).

    The router reads the residual too, through a norm whose weight is `router_scale` over the root of the width.
    """

    dense: Dense
    dense_output_norm: RmsNorm
    experts_norm: RmsNorm
    experts: Experts
    experts_output_norm: RmsNorm
    router_scale: Parameter
    expert_scales: Parameter  # each multiplies its expert's weight among a token's choices

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return *self.dense.matrices, *self.experts.matrices

    @property
    def norms(self) -> tuple[RmsNorm, ...]:
        return self.dense_output_norm, self.experts_norm, self.experts_output_norm


Mixer = Attention | DeltaNet
FeedForward = Dense | Experts | DenseAndExperts


@dataclass(frozen=True)
class LayerEmbedding:
    """Gives each token an input for each layer: (norm(projection(x) / √hidden) + table[token] * √width) / √2."""

    table: Parameter  # [vocabulary, layers * width]
    projection: Matrix
    norm: RmsNorm  # of one layer's width


@dataclass(frozen=True)
class LayerInput:
    """Computes x += norm(output(activation(gate(x), the token's input for this layer)))."""

    activation: Activation
    gate: Matrix
    output: Matrix
    norm: RmsNorm


@dataclass(frozen=True)
class Layer:
    """Computes x += mixer(mixer_norm(x)), and then x += feed_forward(feed_forward_norm(x)).

    Each block's output may have a norm of its own. `layer_input` comes next, and last of all x *= scale.
    """

    mixer_norm: RmsNorm
    mixer: Mixer
    feed_forward_norm: RmsNorm
    feed_forward: FeedForward
    mixer_output_norm: RmsNorm | None = None
    feed_forward_output_norm: RmsNorm | None = None
    layer_input: LayerInput | None = None
    scale: Parameter | None = None

    @property
    def feed_forwards(self) -> tuple[Dense | Experts, ...]:
        block = self.feed_forward
        return (block.dense, block.experts) if isinstance(block, DenseAndExperts) else (block,)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        block = self.feed_forward
        routing = (block.router_scale, block.expert_scales) if isinstance(block, DenseAndExperts) else ()
        return *self.mixer.parameters, *routing, *filter(None, [self.scale])

    @property
    def weights(self) -> tuple[Matrix | RmsNorm, ...]:
        """Lists the weights in canonical order. Packed adapters follow it, so a change would change their digests."""
        block = self.feed_forward
        own_input = self.layer_input
        return (
            self.mixer_norm,
            *self.mixer.matrices,
            self.feed_forward_norm,
            *self.mixer.norms,
            *block.matrices,
            *(block.norms if isinstance(block, DenseAndExperts) else ()),
            *filter(None, [self.mixer_output_norm, self.feed_forward_output_norm]),
            *((own_input.gate, own_input.output, own_input.norm) if own_input else ()),
        )


@dataclass(frozen=True)
class ImageProcessor:
    """Names transformers' classes that turn an image into the tower's inputs, and into tokens for the prompt."""

    family: str  # as in `Qwen3VLProcessor`
    pixels: str  # as in `Qwen2VLImageProcessorPil`
    defaults: Mapping[str, Any] = field(hash=False)  # of every setting that they read
    fixed: tuple[str, ...]  # those that follow from the tower's own shape, so that no adapter can change them


@dataclass(frozen=True)
class Vision:
    """Says how a model reads images. transformers computes the tower, so this has only what the decoder needs."""

    towers: tuple[str, ...]  # the modules that turn pixels into embeddings, with the connector
    processor: ImageProcessor
    token_id: int  # the embedding of each such token in a prompt is replaced
    placeholder_id: int  # a chat template writes this token for an image
    stand_in_id: int = 0  # what all lookups by token id take in place of `token_id`
    deepstack: int = 0  # the tower has a further output for so many first layers, which is added after that layer
    # With positions on three axes: how many of RoPE's frequencies, interleaved, go to time, height and width.
    rope_sections: tuple[int, ...] = ()
    # In which layers each run of image tokens attends to all of itself, and whether a window still bounds that.
    two_way: Literal["none", "sliding", "all"] = "none"
    window_bounds_two_way: bool = True

    def is_two_way_in(self, window: int) -> bool:
        return self.two_way == "all" or (self.two_way == "sliding" and window > 0)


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
    embedding_scales_itself: bool = False  # whether transformers applies that inside the module that PEFT wraps
    residual_multiplier: float = 1.0  # of what each block adds
    logits_divisor: float = 1.0
    logits_cap: float | None = None  # logits = tanh(logits / cap) * cap
    layer_embedding: LayerEmbedding | None = None
    unused: tuple[str, ...] = ()  # the paths of modules that files may hold, and that the model never computes
    # What else a vision checkpoint and its adapters hold: see `Packaging`.
    towers: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    vision: Vision | None = None  # None if it is served without images
    tower_modules: tuple[Module, ...] = ()  # only the store lists these, from the checkpoint, for a tower's adapter
    # Why the maths may differ from all this. Names and shapes still hold, so only an executor refuses the model.
    problems: tuple[str, ...] = ()
    # Which rank's shard this is, and of how many ranks: see `shards.py`.
    rank: int = 0
    ranks: int = 1

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.norm.width

    def with_vocab_size(self, size: int) -> "Model":
        """Returns the model as it is after transformers' resize_token_embeddings."""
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
        blocks = enumerate(layer.feed_forwards[-1] for layer in self.layers)
        return {index: block for index, block in blocks if isinstance(block, Experts)}

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention))

    @cached_property
    def delta_nets(self) -> tuple[DeltaNet, ...]:
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNet))

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """Lists the small parameters, which are held in fp32."""
        return tuple(parameter for layer in self.layers for parameter in layer.parameters)

    @cached_property
    def weights(self) -> dict[str, Matrix | RmsNorm]:
        """Maps each canonical name to its weight, in canonical order."""
        inner = [weight for layer in self.layers for weight in layer.weights]
        if self.layer_embedding:
            inner += (self.layer_embedding.projection, self.layer_embedding.norm)
        return {weight.name: weight for weight in (self.embedding, *inner, self.norm, self.head)}

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        return {name: weight for name, weight in self.weights.items() if isinstance(weight, Matrix)}

    @cached_property
    def modules(self) -> dict[str, Module]:
        """Maps each canonical name to its module, in canonical order: the parts of one matrix are neighbours."""
        parts = (part for weight in self.weights.values() for part in weight.parts)
        return {part.name: part for part in (*parts, *self.tower_modules)}

    @cached_property
    def module_indices(self) -> dict[str, int]:
        """Maps each module to its index in a slot's row of the device table."""
        return {name: index for index, name in enumerate(self.modules)}

    @cached_property
    def biases(self) -> dict[str, CheckpointTensor]:
        """Maps the canonical name of each module with a bias to the tensor that holds it."""
        stored = (tensor for matrix in self.matrices.values() for tensor in matrix.layouts[0] if tensor.bias)
        return {part.name: tensor for tensor in stored for part in tensor.parts}

    @cached_property
    def targets(self) -> dict[str, Target]:
        """Lists all that an adapter can change, by path."""
        return {target.path: target for weight in self.weights.values() for target in weight.targets}
