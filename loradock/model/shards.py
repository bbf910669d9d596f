"""One rank's shard of a model. It is a description like any other, with narrower matrices.

Matrices that are split by output feed those that are split by input, whose partial results the ranks then sum. The
embedding is split by output and the head by input, so that both take the same columns of a tied weight.
"""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

from loradock.errors import FailedPrecondition
from loradock.model.description import (
    Attention,
    DeltaNet,
    Dense,
    DenseAndExperts,
    Experts,
    FeedForward,
    Layer,
    Model,
)
from loradock.model.parts import Matrix, Parameter

MAX_RANKS = 64
_RUN = 32  # widths are cut at multiples of this where they can be, which the FP8 and 4-bit kernels need


def shard_of(model: Model, rank: int, ranks: int) -> Model:
    """Returns one rank's shard, which is no larger than rank 0's. A model that cannot be split so is refused."""
    if ranks == 1:
        return model
    if obstacle := _obstacle(model, ranks):
        possible = [str(count) for count in range(1, MAX_RANKS + 1) if not _obstacle(model, count)]
        raise FailedPrecondition(
            f"--tensor-parallel {ranks} cannot split this model's {obstacle}. These counts can: {', '.join(possible)}."
        )
    cutter = _Cutter(rank, ranks)
    hidden = cutter.width(model.hidden_size)
    return replace(
        model,
        embedding=_by_output(model.embedding, hidden),
        layers=tuple(map(cutter.layer, model.layers)),
        head=_by_input(model.head, hidden),
        rank=rank,
        ranks=ranks,
    )


def _obstacle(model: Model, ranks: int) -> str | None:
    for block in model.attentions:
        if block.heads % ranks or (block.kv_heads % ranks and ranks % block.kv_heads):
            return f"{block.heads} attention heads on {block.kv_heads} KV heads"
    for net in model.delta_nets:
        if net.key_heads % ranks:
            return f"{net.key_heads} DeltaNet key heads"
    summed = [matrix for matrix in model.matrices.values() if matrix.split == "columns"]
    if (narrowest := min(matrix.shape[-1] for matrix in summed)) < ranks:
        return f"width of {narrowest}"
    return None


@dataclass(frozen=True)
class _Cutter:
    rank: int
    ranks: int

    def layer(self, layer: Layer) -> Layer:
        mixer = layer.mixer
        return replace(
            layer,
            mixer=self._attention(mixer) if isinstance(mixer, Attention) else self._delta_net(mixer),
            feed_forward=self._feed_forward(layer.feed_forward),
        )

    def width(self, width: int) -> range:
        """Returns this rank's part of a width. The first ranks get one run more if the runs do not come out even."""
        run = math.gcd(width, _RUN)
        while width // run < self.ranks:
            run //= 2
        each, rest = divmod(width // run, self.ranks)
        first = self.rank * each + min(self.rank, rest)
        return range(first * run, (first + each + (self.rank < rest)) * run)

    def _heads(self, count: int, width: int = 1) -> range:
        """Returns the columns of this rank's heads. With fewer heads than ranks, neighbours have the same one."""
        first = self.rank * count // self.ranks
        return range(first * width, (first + max(count // self.ranks, 1)) * width)

    def _attention(self, block: Attention) -> Attention:
        queries = self._heads(block.heads, block.qkv.widths[0] // block.heads)
        keys = self._heads(block.kv_heads, block.head_dim)
        return replace(
            block,
            heads=len(self._heads(block.heads)),
            kv_heads=len(self._heads(block.kv_heads)),
            qkv=_by_output(block.qkv, queries, *[keys] * (len(block.qkv.parts) - 1)),
            output=_by_input(block.output, self._heads(block.heads, block.head_dim)),
            sinks=block.sinks and _rows(block.sinks, self._heads(block.heads)),
        )

    def _delta_net(self, block: DeltaNet) -> DeltaNet:
        heads = self._heads(block.value_heads)
        keys = self._heads(block.key_heads, block.key_dim)
        values = self._heads(block.value_heads, block.value_dim)
        starts = accumulate(block.qkv.widths, initial=0)
        channels = [shifted(own, start) for own, start in zip((keys, keys, values), starts, strict=False)]
        return replace(
            block,
            key_heads=len(self._heads(block.key_heads)),
            value_heads=len(heads),
            qkv=_by_output(block.qkv, keys, keys, values),
            gate=_by_output(block.gate, values),
            rates=_by_output(block.rates, heads, heads),
            output=_by_input(block.output, values),
            convolution=_rows(block.convolution, *channels),
            log_decay=_rows(block.log_decay, heads),
            decay_bias=_rows(block.decay_bias, heads),
        )

    def _feed_forward(self, block: FeedForward) -> FeedForward:
        match block:
            case Dense():
                return self._dense(block)
            case Experts():
                return self._experts(block)
            case DenseAndExperts():
                return replace(block, dense=self._dense(block.dense), experts=self._experts(block.experts))

    def _dense(self, block: Dense) -> Dense:
        own = self.width(block.down.shape[-1])
        return replace(block, gate_up=_by_output(block.gate_up, own, own), down=_by_input(block.down, own))

    def _experts(self, block: Experts) -> Experts:
        """Gives every rank a part of every expert, so that each does the same work whatever the router chooses."""
        own = self.width(block.down.shape[-1])
        return replace(
            block,
            gate_up=_by_output(block.gate_up, own, own),
            down=_by_input(block.down, own),
            shared=block.shared and replace(block.shared, dense=self._dense(block.shared.dense)),
        )


def shifted(rows: range, offset: int) -> range:
    return range(rows.start + offset, rows.stop + offset)


def as_slice(own: range | None) -> slice:
    return slice(None) if own is None else slice(own.start, own.stop)


def _by_output(matrix: Matrix, *outputs: range) -> Matrix:
    """Shards a matrix by its outputs. Its layouts and targets stay those of the whole matrix, which files hold."""
    parts = zip(matrix.parts, outputs, strict=True)
    return replace(matrix, parts=tuple(replace(part, out_features=len(own), outputs=own) for part, own in parts))


def _by_input(matrix: Matrix, inputs: range) -> Matrix:
    return replace(matrix, parts=tuple(replace(part, in_features=len(inputs), inputs=inputs) for part in matrix.parts))


def _rows(parameter: Parameter, *rows: range) -> Parameter:
    return replace(parameter, rows=rows)
