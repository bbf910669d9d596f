"""Computes Gemma 4's per-layer embeddings: beside its embedding, a token has a small input for each layer."""

import torch
from torch import Tensor

from gpu_executor.core.model.batch import Batch, TokenRows
from gpu_executor.core.model.config import gating_of
from gpu_executor.core.model.loading.weights import Weights
from loradock.model.description import LayerEmbedding, LayerInput
from loradock_kernels.fp8 import Activations
from loradock_kernels.norm import Update
from loradock_kernels.ops import Ops
from loradock_kernels.projection import Projection
from loradock_kernels.vocabulary import Embedding


class LayerEmbeddingBlock:
    """Computes the inputs: (norm(projection(embeddings) / √hidden) + table[token] * √width) / √2."""

    def __init__(self, block: LayerEmbedding, weights: Weights) -> None:
        assert weights.layer_embedding is not None
        table = weights.layer_embedding.table
        self._table = Embedding(table, block.norm.width**0.5, len(table))
        self._projection = weights.linear(block.projection)
        self._norm = weights.norm(block.norm)
        self._width = block.norm.width
        self._scale = torch.full((1,), 0.5**0.5, device=weights.device)

    def forward(self, ops: Ops, embeddings: Tensor, batch: Batch) -> Tensor:
        """Returns each token's input for each layer: [tokens, layers, width]."""
        rows, width = batch.tokens, self._width
        tokens, hidden = embeddings.shape
        x = Activations(embeddings, ops.quantize(embeddings) if self._projection.fp8 else None)
        projection = self._projection.forward(ops, x, batch, rows.tiles)
        inputs = ops.embed(batch.ids, batch.last_token_ids, self._table, None, rows.slots)
        projected = inputs.new_empty(inputs.shape)
        ops.add_up(projection, projected)

        # From here on, each layer of each token is a row. The norm of x / √hidden is that of x with a larger eps.
        norm = self._norm.for_rows(rows, batch)
        norm = norm._replace(eps=norm.eps * hidden)
        if norm.slots is not None:
            norm = norm._replace(slots=norm.slots.repeat_interleave(inputs.shape[1] // width))
        update = Update(Projection(projected.view(-1, width)), norm=norm, scale=self._scale)
        return ops.add_norm(inputs.view(-1, width), update, None).wide.view(tokens, -1, width)


class LayerInputBlock:
    """Computes x += norm(output(activation(gate(x)) * the token's input for this layer))."""

    def __init__(self, block: LayerInput, weights: Weights) -> None:
        self._gate = weights.linear(block.gate)
        self._gating = gating_of(block.activation)
        self._output = weights.linear(block.output)
        self._norm = weights.norm(block.norm)
        self.takes_fp8 = self._gate.fp8

    def forward(self, ops: Ops, x: Activations, layer_input: Tensor, rows: TokenRows, batch: Batch) -> Update:
        gate = self._gate.forward(ops, x, batch, rows.tiles)
        gated = ops.activate(gate, self._gating, x.wide.dtype, self._output.fp8, layer_input)
        y = self._output.forward(ops, gated, batch, rows.tiles)
        return Update(y, norm=self._norm.for_rows(rows, batch))
