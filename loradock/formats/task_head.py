"""Describes a task head: what a classifier or an embedding adapter makes of the final hidden states.

    pooled = pooling(hidden states)          a token classifier keeps one row for each token
    output = layers[-1](... layers[0](pooled))       each is activation(x @ weight.T + bias), in fp32

The description is part of the text profile, because the front needs it to read a request. The layers' tensors are in
the packed file, and lie in the adapter's slot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from loradock.field_types import checked

Task = Literal["generate", "classify", "classify_tokens", "embed"]
# A weighted mean counts the n-th token n times, and `sqrt_mean` divides the sum by the root of the length.
PoolingMode = Literal["last", "mean", "weighted_mean", "sqrt_mean", "max", "none"]
Activation = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid"]

MODULE = "task_head"
TASK_NOUNS: dict[str, str] = {
    "generate": "a text generator",
    "classify": "a classifier",
    "classify_tokens": "a token classifier",
    "embed": "an embedding adapter",
}


@dataclass(frozen=True)
class HeadLayer:
    outputs: int
    bias: bool = False
    activation: Activation = "identity"


@dataclass(frozen=True)
class TaskHead:
    task: Task
    pooling: PoolingMode
    layers: tuple[HeadLayer, ...] = ()

    # For classifiers.
    labels: tuple[str, ...] = ()  # one for each logit
    probabilities: Literal["softmax", "sigmoid", "identity"] = "softmax"  # how logits become probabilities
    pad_token_id: int | None = None  # a sequence classifier reads the last token that is not this one

    # For embeddings.
    normalize: bool = False
    dimensions: int | None = None  # a vector is cut to this length, after it is normalised

    # How sentence-transformers prepares a text.
    prompts: dict[str, str] = field(default_factory=dict)  # by name; one of them may go before each text
    default_prompt: str | None = None  # a key of `prompts`
    pools_prompt: bool = True  # False leaves the prompt's tokens out of the pooling
    as_chat: bool = False  # a text is a user's message, and its prompt the system's
    add_generation_prompt: bool = False
    max_tokens: int | None = None  # the longest input that it was trained for

    def to_fields(self) -> dict[str, Any]:
        """Leaves out defaults, so that a later field changes no digest."""
        defaults = vars(TaskHead("generate", "none"))
        fields = {name: value for name, value in vars(self).items() if value != defaults[name]}
        return fields | {"pooling": self.pooling, "layers": [vars(layer) for layer in self.layers]}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "TaskHead":
        fields["layers"] = tuple(HeadLayer(**layer) for layer in fields["layers"])
        fields["labels"] = tuple(fields.get("labels", ()))
        return checked(cls(**fields))

    def width(self, hidden_size: int) -> int:
        """Returns how many numbers the last layer gives."""
        return self.layers[-1].outputs if self.layers else hidden_size


def tensor_shapes(layers: Sequence[HeadLayer], hidden_size: int) -> dict[str, tuple[int, ...]]:
    """Returns the layers' tensors by name, in the order in which they are packed and loaded."""
    shapes: dict[str, tuple[int, ...]] = {}
    inputs = hidden_size
    for index, layer in enumerate(layers):
        shapes[f"{MODULE}.{index}.weight"] = (layer.outputs, inputs)
        if layer.bias:
            shapes[f"{MODULE}.{index}.bias"] = (layer.outputs,)
        inputs = layer.outputs
    return shapes
