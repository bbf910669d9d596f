"""Holds a task head while it is read, and checks each of its layers as it is added."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from adapter_store.reading.findings import Refusal
from adapter_store.reading.keys import check_tensor
from adapter_store.reading.tensors import Tensor, TensorFile
from loradock.formats.task_head import Activation, HeadLayer, TaskHead

MAX_OUTPUTS = 16_384  # of one layer: labels, or a vector's dimensions


@dataclass
class ReadHead:
    head: TaskHead
    hidden_size: int
    # Each tensor in blocks, in the order of `tensor_shapes`. They are read only as they are packed.
    tensors: list[Iterable[np.ndarray]] = field(default_factory=list)
    skips_padding: bool = False  # it reads the last token that is not the pad token, which the text files name

    @property
    def width(self) -> int:
        return self.head.width(self.hidden_size)

    def add_layer(
        self,
        file: TensorFile,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation = "identity",
        place: str = "",
    ) -> None:
        """Appends a layer. `place` goes before a tensor's name in a refusal."""
        tensors = [weight, bias] if bias else [weight]
        for tensor in tensors:
            check_tensor(replace(tensor, name=place + tensor.name))
            if not math.isfinite(file.absmax(tensor)):
                raise Refusal(place + tensor.name, "NOT_FINITE", "it holds NaN or infinity. Use an earlier checkpoint.")
        if len(weight.shape) != 2 or weight.shape[1] != self.width:
            source = "the layer before it gives" if self.head.layers else "the base model's hidden states have"
            raise Refusal(
                place + weight.name,
                "HEAD_WIDTH",
                f"its shape is {list(weight.shape)}, and {source} {self.width} values. The adapter was trained on "
                "another base.",
            )
        outputs = weight.shape[0]
        if bias and bias.shape != (outputs,):
            message = f"its shape is {list(bias.shape)}, and its weight has {outputs} outputs. Save it again."
            raise Refusal(place + bias.name, "HEAD_WIDTH", message)
        if outputs > MAX_OUTPUTS:
            message = f"its {outputs:,} outputs are over the limit of {MAX_OUTPUTS:,}."
            raise Refusal(place + weight.name, "SIZE_LIMIT", message)
        self.append(
            HeadLayer(outputs, bias is not None, activation), [file.blocks(tensor.values) for tensor in tensors]
        )

    def append(self, layer: HeadLayer, tensors: Iterable[Iterable[np.ndarray]]) -> None:
        self.head = replace(self.head, layers=(*self.head.layers, layer))
        self.tensors += tensors
