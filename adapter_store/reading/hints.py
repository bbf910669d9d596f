"""Signs that an adapter was trained on another base than it will be served on, or on a quantised copy of it."""

import re
from collections.abc import Iterator
from typing import Any

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.config import AdapterConfig
from adapter_store.reading.trained_model import TrainedModel
from loradock.names import quote

_QUANTIZED_NAME = re.compile(r"(?<!bnb)-([2-8]bit|gptq|awq)\b", re.IGNORECASE)


def warnings(config: AdapterConfig, trained: TrainedModel, base: BaseModel) -> Iterator[str]:
    hint = config.base_hint
    ours = {
        name.rpartition("/")[2].lower() for name in (base.id, base.files.hub_id or base.files.folder.resolve().name)
    }
    if hint and not ours & {*re.split(r"[/\\]|--", hint.lower()), hint.rpartition("/")[2].lower()}:
        yield f"The adapter was trained on {quote(hint)}, and will be served on {quote(base.id)}."
    yield from _quantization(config, trained, base)


def _quantization(config: AdapterConfig, trained: TrainedModel, base: BaseModel) -> Iterator[str]:
    in_training = trained.config.get("quantization_config")
    is_qlora = config.is_qlora or trained.swift.is_qlora or _is_nf4(in_training)
    by_name = _QUANTIZED_NAME.search(config.base_hint.rpartition("/")[2])
    if not (is_qlora or in_training or by_name or trained.swift.written.get("quant_method")):
        return
    served = base.files.config().get("quantization_config")
    if is_qlora and not served:
        yield (
            "Training used a 4-bit copy of the base model (QLoRA), so answers on the 16-bit base may differ a little. "
            "An executor that is started with --quantization nf4 serves that copy."
        )
    elif not (_is_nf4(served) if is_qlora else served and in_training in (None, served)):
        yield (
            "Training used a quantised copy of the base model, and the adapter is served on other weights, so its "
            "answers may differ a little. Serve that copy's checkpoint to get exactly those of training."
        )


def _is_nf4(settings: Any) -> bool:
    return (
        isinstance(settings, dict)
        and bool(settings.get("load_in_4bit"))
        and settings.get("bnb_4bit_quant_type") == "nf4"
    )
