"""Gives an embedding's delta the scale that it had in training.

Gemma's embedding module multiplies its own output, and PEFT before 0.18 left that factor off what it trained.

A LoRA's delta was then added unscaled. With `trainable_token_indices`, no token's embedding was scaled at all.
"""

from dataclasses import replace

from adapter_store.reading.changes import Lora
from adapter_store.reading.config import TOKEN_INDICES, AdapterConfig
from adapter_store.reading.findings import Findings
from adapter_store.reading.keys import Site, TensorGroup
from loradock.adapter_files import CONFIG_FILE
from loradock.ignoring import Unapplied
from loradock.model.description import Model

_FIRST_SCALING_RELEASE = (0, 18, 0)  # also the first that wrote `peft_version`
_EMBEDDING = "embed_tokens"


def with_trained_scale(
    loras: list[Lora], groups: dict[Site, TensorGroup], config: AdapterConfig, model: Model, findings: Findings
) -> list[Lora]:
    """Returns `loras`, with the embedding's delta at the scale that it had in training."""
    parts = groups.get(Site((_EMBEDDING,)), TensorGroup()).parts
    release = config.peft_release
    if not model.embedding_scales_itself or (release and release >= _FIRST_SCALING_RELEASE):
        return loras
    if not parts.keys() & {"lora_embedding_A", "tokens"}:
        return loras
    if release is None:
        cause = (
            "It is missing, so the embedding was probably trained with PEFT before 0.18, which left Gemma's embedding "
            'scale off. Set it to the release that trained the adapter, such as "0.17.1".'
        )
        findings.not_applied(Unapplied(CONFIG_FILE, cause, ("peft_version",)))
        return loras
    if "tokens" in parts:
        cause = (
            "With this peft_version, training ran Gemma without its embedding scale, for every token. Train again "
            "with PEFT 0.18 or later."
        )
        findings.not_applied(Unapplied(CONFIG_FILE, cause, (TOKEN_INDICES,)))
    return [_unscaled(lora, model, findings) if lora.module == _EMBEDDING else lora for lora in loras]


def _unscaled(lora: Lora, model: Model, findings: Findings) -> Lora:
    findings.note("Served without the embedding's scale, as PEFT before 0.18 trained it", lora.module)
    factors = lora.factors[0]
    return replace(lora, factors={0: replace(factors, scale=factors.scale / model.embedding_multiplier)})
