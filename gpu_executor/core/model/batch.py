"""Declares what the forward pass is given: one step's inputs, whole and frozen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from loradock.model.description import AttentionKind
from loradock_kernels.choices import Choices
from loradock_kernels.contexts import Contexts
from loradock_kernels.pool import Pool
from loradock_kernels.rope import LayerCache
from loradock_kernels.sequences import LayerState, Sequences
from loradock_kernels.tiles import Tiles


@dataclass(frozen=True)
class TokenRows:
    """Some of a step's tokens. Those of one slot are neighbours. Padding has no slot and the KV index -1."""

    kv_indices: Tensor  # int32 [rows]: where in the KV cache of full attention each is written
    slots: Tensor  # int32 [rows]
    tiles: Tiles | None  # None if no token has an adapter
    prefill: bool  # whether a request may have several of these tokens


@dataclass(frozen=True)
class AttentionInputs:
    """The inputs that all attention layers of one kind share."""

    kv_indices: Tensor  # int32 [tokens]: where in their KV cache each token is written
    contexts: Contexts
    slides: bool = False  # whether they use the window's pages


class ImageRun(NamedTuple):
    """Neighbouring tokens of one image."""

    first: int  # among the step's tokens
    tokens: int
    position: int  # of the first, in its request
    table_start: int  # of that request's pages in `Contexts.pages`
    window_table_start: int


@dataclass(frozen=True)
class ImageInputs:
    runs: Sequence[ImageRun]
    rows: Tensor  # int64 [image tokens]: where the runs' tokens stand among all
    features: Tensor  # [image tokens, 1 + deepstack, hidden]: the embedding, and what is added after the first layers
    rope_positions: Tensor | None  # int32 [3, tokens], for a model with positions on three axes


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # int32 [tokens]; ~row stands for last_token_ids[row]
    positions: Tensor  # int32 [tokens]: each token's row in RoPE's table
    tokens: TokenRows
    outputs: TokenRows  # the tokens that logits are wanted for
    output_indices: Tensor  # int32 [outputs]: where those stand among all tokens
    all_hidden_states: bool  # whether the decoder returns every token's hidden state, or only the outputs'
    last_token_ids: Tensor  # int32 [max_batch]: each request row's latest token
    attention: dict[AttentionKind, AttentionInputs]
    sequences: Sequences | None  # for a model with DeltaNets
    caches: list[LayerCache | LayerState]  # what each layer keeps of earlier tokens
    pools: list[Pool]  # for each module
    adapters: int  # at most this many different slots
    extras: bool  # whether any adapter changes the vocabulary or a norm
    experts: bool  # whether any adapter changes a router or an expert
    choices: Choices  # which kernel and which launch settings each operation takes
    images: ImageInputs | None = None  # a step with image tokens has no graph
