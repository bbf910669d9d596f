"""The forward pass of every family. It reads nothing back to the host, so a CUDA graph can hold all of it."""

import math
from collections.abc import Container
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from gpu_executor.core.model.assembly import Assembler
from gpu_executor.core.model.batch import Batch
from gpu_executor.core.model.blocks import step_norm
from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.model.loading.weights import Weights
from loradock.model.description import Model
from loradock.model.shards import as_slice
from loradock_kernels.choices import Choices
from loradock_kernels.ops import Ops
from loradock_kernels.panels import Panels
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.tiles import Tiles
from loradock_kernels.vocabulary import Embedding


class Decoder:
    def __init__(
        self, model: Model, weights: Weights, ops: Ops, max_positions: int, max_vocab_size: int, ranks: Ranks
    ) -> None:
        assembler = Assembler(weights, max_positions, ranks)
        self._ranks = ranks
        self._own_columns = as_slice(model.head.parts[0].inputs)
        self._model = model
        self._weights = weights
        self._embedding = Embedding(weights.embedding, model.embedding_multiplier, max_vocab_size)
        self._layer_embedding = model.layer_embedding and assembler.layer_embedding(model.layer_embedding)
        self._ops = ops
        self._layers = [assembler.layer(layer, model.residual_multiplier, ops) for layer in model.layers]

    def using(self, ops: Ops, layers: Container[int]) -> "Decoder":
        """The same model, with other operations in these layers and at both of its ends."""
        other = copy(self)
        other._ops = ops
        other._layers = [replace(layer, ops=ops) if n in layers else layer for n, layer in enumerate(self._layers)]
        return other

    def embed(self, batch: Batch) -> Tensor:
        """Returns the embeddings of the batch's tokens: [tokens, hidden]."""
        model = self._model
        pool = batch.pools[model.module_indices[model.embedding.name]] if batch.extras else None
        self._ranks.broadcast(batch.last_token_ids)  # only the first rank draws
        own = self._ops.embed(batch.ids, batch.last_token_ids, self._embedding, pool, batch.tokens.slots)
        if model.ranks == 1:
            return own
        whole = own.new_zeros((len(own), model.hidden_size))
        whole[:, self._own_columns] = own
        self._ranks.all_reduce(whole)
        return whole

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """Returns the normed hidden states of the batch's outputs, or of all tokens if it asks for that.

        `embeddings` becomes the residual stream, and so is overwritten.
        """
        model = self._model
        rows = batch.tokens
        residual = embeddings
        inputs = self._layer_embedding.forward(self._ops, residual, batch) if self._layer_embedding else None
        # Once the last layer has written its keys and values, nobody reads the tokens that are not drawn from.
        drops_tokens = rows.prefill and not batch.all_hidden_states
        update = None
        for index, (layer, cache) in enumerate(zip(self._layers, batch.caches, strict=True)):
            own_input = None if inputs is None else inputs[:, index]
            if drops_tokens and layer is self._layers[-1]:
                mixed = layer.mix(residual, update, cache, batch, quantized=False).wide
                x = layer.output_input(mixed.index_select(0, batch.output_indices))
                residual = residual.index_select(0, batch.output_indices)
                own_input = None if own_input is None else own_input.index_select(0, batch.output_indices)
                rows = batch.outputs
            else:
                x = layer.mix(residual, update, cache, batch, quantized=layer.mixer.output.fp8)
            update = layer.finish(residual, x, own_input, rows, batch)
        norm = step_norm(self._weights.norms[model.norm.name], rows, batch)
        hidden = self._ops.add_norm(residual, update, norm).wide
        return hidden if drops_tokens or batch.all_hidden_states else hidden.index_select(0, batch.output_indices)

    def logits(self, hidden: Tensor, pools: list[Pool], tiles: Tiles | None, choices: Choices, out: Tensor) -> None:
        """out = head(hidden). `out` has the headroom for added tokens, which is written only if there are tiles."""
        model = self._model
        ops = self._ops
        if model.ranks > 1:
            hidden = hidden[:, self._own_columns].contiguous()
        head = self._weights.head
        if isinstance(head, Panels):
            ops.panel_matmul(hidden, head, None, choices.panels(len(hidden)), out)
        else:
            torch.mm(hidden, head.T, out=out[:, : model.vocab_size])
        if tiles is not None:
            out[:, model.vocab_size :].fill_(-math.inf)
            pool = pools[model.module_indices[model.head.name]]
            ops.replace_logits(hidden, pool, tiles, out)
            delta = ops.expand(ops.shrink(hidden, pool, 1, tiles), pool, (out.shape[1],), tiles)
            ops.add_up(Projection(out, delta=delta, slots=tiles.slots, pool=pool), out)
        self._ranks.all_reduce(out)
        if model.logits_divisor != 1:
            out /= model.logits_divisor
        if model.logits_cap is not None:
            ops.cap_logits(out, model.logits_cap)
