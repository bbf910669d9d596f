"""The inputs that a token has for each layer, beside its embedding: how they are made, and how a layer takes one."""

from dataclasses import dataclass

from torch import Tensor

from gpu_executor.core.model.batch import Batch, TokenRows
from gpu_executor.core.model.blocks import step_norm
from gpu_executor.core.model.loading.weights import Linear, NormWeight
from gpu_executor.core.model.products import Products
from loradock_kernels.activation import Gating
from loradock_kernels.fp8 import Activations
from loradock_kernels.norm import Update
from loradock_kernels.ops import Ops
from loradock_kernels.projection import Projection
from loradock_kernels.vocabulary import Embedding


@dataclass(frozen=True)
class LayerEmbeddingBlock:
    table: Embedding
    projection: Linear
    norm: NormWeight
    scale: Tensor  # of the sum
    products: Products

    def forward(self, ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        """[tokens, layers, width]"""
        rows = batch.tokens
        tokens, hidden = embedded.shape
        width = len(self.norm.weight)
        x = Activations(embedded, ops.quantize(embedded) if self.projection.fp8 else None)
        projection = self.products.project(ops, x, self.projection, batch, rows.tiles)
        inputs = ops.embed(batch.ids, batch.last_token_ids, self.table, None, rows.slots)
        projected = inputs.new_empty(inputs.shape)
        ops.add_up(projection, projected)

        # From here on, each layer of each token is a row. The norm of x / √hidden is that of x with a larger eps.
        norm = step_norm(self.norm, rows, batch)._replace(eps=self.norm.eps * hidden)
        if norm.slots is not None:
            norm = norm._replace(slots=norm.slots.repeat_interleave(inputs.shape[1] // width))
        update = Update(Projection(projected.view(-1, width)), norm=norm, scale=self.scale)
        return ops.add_norm(inputs.view(-1, width), update, None).wide.view(tokens, -1, width)


@dataclass(frozen=True)
class LayerInputBlock:
    gate: Linear
    gating: Gating
    output: Linear
    norm: NormWeight
    products: Products

    def forward(self, ops: Ops, x: Activations, own_input: Tensor, rows: TokenRows, batch: Batch) -> Update:
        gate = self.products.project(ops, x, self.gate, batch, rows.tiles)
        gated = ops.activate(gate, self.gating, x.wide.dtype, self.output.fp8, own_input)
        y = self.products.project(ops, gated, self.output, batch, rows.tiles)
        return Update(y, norm=step_norm(self.norm, rows, batch))
