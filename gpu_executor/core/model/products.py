"""A linear layer: the base product, and beside it on a second stream the adapters' delta."""

import torch

from gpu_executor.core.model.batch import Batch
from gpu_executor.core.model.loading.weights import Linear
from loradock_kernels.choices import Choices
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.fp8 import Activations
from loradock_kernels.ops import Ops
from loradock_kernels.panels import Panels
from loradock_kernels.projection import Projection
from loradock_kernels.routing import Groups
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import PANELS


class Products:
    def __init__(self, device: torch.device) -> None:
        self._one = torch.ones((), device=device)
        self._streams = torch.get_device_module(device)
        self._side_stream = self._streams.Stream()

    def project(
        self,
        ops: Ops,
        x: Activations,
        linear: Linear,
        batch: Batch,
        tiles: Tiles | None,
        groups: Groups | None = None,
    ) -> Projection:
        if tiles is None:
            return self._multiply(ops, x, linear, groups, batch.choices)
        pool = batch.pools[linear.module]
        if isinstance(linear.matrices, Panels):
            settings = batch.choices.panels(len(x.wide))
            product = ops.adapted_matmul(x.wide, linear.matrices, groups, pool, linear.widths, tiles, settings)
            return Projection(product, bias=linear.bias)
        main = self._streams.current_stream()
        # The fork also makes it safe for the side stream to reuse an earlier delta's memory: its reader came before.
        self._side_stream.wait_stream(main)
        with self._streams.stream(self._side_stream):
            sums = ops.shrink(x.wide, pool, len(linear.widths), tiles)
            delta = ops.expand(sums, pool, linear.widths, tiles)
        base = self._multiply(ops, x, linear, groups, batch.choices)
        main.wait_stream(self._side_stream)
        return base._replace(delta=delta, slots=tiles.slots, pool=pool)

    def _multiply(
        self, ops: Ops, x: Activations, linear: Linear, groups: Groups | None, choices: Choices
    ) -> Projection:
        matrices = linear.matrices
        rows = len(groups.order) if groups else len(x.wide)
        if isinstance(matrices, Panels):
            product = ops.panel_matmul(x.wide, matrices, groups, choices.panels(len(x.wide)))
        elif isinstance(matrices, FourBitMatrices):
            choose = choices.four_bit_experts if groups else choices.four_bit_matmul
            product = ops.four_bit_matmul(x.wide, matrices, groups, choose(matrices, rows))
        elif groups is not None:
            product = ops.grouped_matmul(x, matrices, groups, choices.expert_matmul(matrices, rows))
        elif matrices.scales is None:
            product = torch.mm(x.wide, matrices.weight[0].T)
        elif matrices.scales.shape[1] > 1:
            product = ops.grouped_matmul(x, matrices, None, choices.block_scaled_matmul(matrices, rows))
        else:
            assert x.narrow is not None
            product = ops.fp8_matmul(x.narrow.data, matrices.weight[0], self._one)
            return Projection(product, x.narrow.scales, matrices.scales[0, 0], linear.bias)
        return Projection(product, bias=linear.bias)


def expert_tile(linear: Linear, pairs: int, choices: Choices) -> int:
    """Returns the number of an expert's rows that one tile of this product takes."""
    matrices = linear.matrices
    if isinstance(matrices, Panels):
        return PANELS.block_m
    return choices.expert_tile(
        pairs // len(matrices.codes if isinstance(matrices, FourBitMatrices) else matrices.weight)
    )
