"""Takes apart Tinker's factors for experts, which stack all of a layer's along a first axis.

`w1`, `w3` and `w2` are gate, up and down. A is [E, r, in] and B is [E, out, r], and the one on the side of the hidden
state usually has 1 for E, since all experts share it.
"""

import re
from collections.abc import Iterator

from adapter_store.reading.findings import Refusal, refused
from adapter_store.reading.keys import OTHER_BASE
from adapter_store.reading.tensors import Tensor
from loradock.model.description import Model
from loradock.model.parts import EXPERT
from loradock.names import quote

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Only this spelling, so that no file becomes more tensors than the base's experts can take.
_STACKED = re.compile(
    r"(?P<root>base_model\.model\.model\.(?:language_model\.)?)(?P<block>layers\.[0-9]+\.mlp\.experts)"
    r"\.(?P<matrix>w[123])\.(?P<factor>lora_[AB]\.weight)"
)


def unstack_experts(tensors: dict[str, Tensor], shape: Model) -> dict[str, Tensor]:
    """The same adapter with one pair of factors for each expert, named as PEFT names those."""
    found: dict[str, Tensor] = {}
    for stored in tensors.values():
        for tensor in _by_expert(stored, shape):
            if found.setdefault(tensor.name, tensor) is not tensor:
                message = f"{quote(tensor.name, 160)} is both in a stack of experts and by itself. Keep one."
                raise refused([Refusal(stored.name, "DUPLICATE", message).problem])
    return found


def _by_expert(stored: Tensor, shape: Model) -> Iterator[Tensor]:
    match = _STACKED.fullmatch(stored.name)
    target = match and shape.targets.get(f"{match['block']}.{EXPERT}.{_PROJECTIONS[match['matrix']]}")
    if not match or not target:
        yield stored
        return
    count = target.parts[0].experts
    if len(stored.shape) != 3 or stored.shape[0] not in (1, count):
        message = f"its shape {list(stored.shape)} is no stack of 1 or {count} experts' factors. {OTHER_BASE}"
        raise refused([Refusal(stored.name, "EXPERT_COUNT", message).problem])
    for expert in range(count):
        name = f"{match['root']}{target.path.replace(EXPERT, str(expert))}.{match['factor']}"
        values = stored.values[expert % stored.shape[0]] if stored.values.size else stored.values
        yield Tensor(name, stored.dtype, stored.shape[1:], values)
