"""A linear layer: the base product, and beside it on a second stream the adapters' delta."""

import torch

from gpu_executor.models.weights import Linear
from loradock_kernels import tuning
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.fp8 import Activations
from loradock_kernels.ops import Ops
from loradock_kernels.panels import Panels
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.routing import Groups
from loradock_kernels.tiles import Tiles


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
        pools: list[Pool],
        tiles: Tiles | None,
        groups: Groups | None = None,
    ) -> Projection:
        if tiles is None:
            return self._multiply(ops, x, linear, groups)
        pool = pools[linear.module]
        if isinstance(linear.matrices, Panels):
            product = ops.adapted_matmul(x.wide, linear.matrices, groups, pool, linear.widths, tiles)
            return Projection(product, bias=linear.bias)
        main = self._streams.current_stream()
        # The fork also makes it safe for the side stream to reuse an earlier delta's memory: its reader came before.
        self._side_stream.wait_stream(main)
        with self._streams.stream(self._side_stream):
            sums = ops.shrink(x.wide, pool, len(linear.widths), tiles)
            delta = ops.expand(sums, pool, linear.widths, tiles)
        base = self._multiply(ops, x, linear, groups)
        main.wait_stream(self._side_stream)
        return base._replace(delta=delta, slots=tiles.slots, pool=pool)

    def _multiply(self, ops: Ops, x: Activations, linear: Linear, groups: Groups | None) -> Projection:
        if isinstance(linear.matrices, Panels):
            return Projection(ops.panel_matmul(x.wide, linear.matrices, groups), bias=linear.bias)
        if isinstance(linear.matrices, FourBitMatrices):
            product = ops.four_bit_matmul(x.wide, linear.matrices, groups, _four_bit_tuning(x, linear, groups))
            return Projection(product, bias=linear.bias)
        weight, scales, _ = linear.matrices
        block_scaled = scales is not None and scales.shape[1] > 1
        if groups is not None or block_scaled:
            settings = matmul_tuning(linear, len(groups.order) if groups else len(x.wide))
            return Projection(ops.grouped_matmul(x, linear.matrices, groups, settings), bias=linear.bias)
        if scales is None:
            return Projection(torch.mm(x.wide, weight[0].T), bias=linear.bias)
        assert x.narrow is not None
        product = ops.fp8_matmul(x.narrow.data, weight[0], self._one)
        return Projection(product, x.narrow.scales, scales[0, 0], linear.bias)


def matmul_tuning(linear: Linear, rows: int) -> tuning.MatmulTuning:
    matrices = linear.matrices
    if isinstance(matrices, Panels):
        return tuning.CPU_MATMUL
    weight = matrices.codes if isinstance(matrices, FourBitMatrices) else matrices.weight
    return tuning.matmul(rows // len(weight), weight.itemsize)


def _four_bit_tuning(x: Activations, linear: Linear, groups: Groups | None) -> tuning.FourBitTuning:
    if groups is None:
        return tuning.four_bit(len(x.wide), x.wide.itemsize)
    return tuning.four_bit_experts(matmul_tuning(linear, len(groups.order)).block_m, x.wide.itemsize)
