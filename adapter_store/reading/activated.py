"""The rules for an Activated LoRA, before whose invocation the model must be exactly the base."""

from collections.abc import Sequence

from adapter_store.reading.changes import Change
from adapter_store.reading.config import INVOCATION_TOKENS, AdapterConfig
from adapter_store.reading.findings import Findings, some
from loradock.model.description import Model

MAX_INVOCATION_TOKENS = 256


def check_activated(
    config: AdapterConfig,
    base: Model,
    vocab_size: int,
    loras: Sequence[Change],
    changes: Sequence[Change],
    findings: Findings,
) -> None:
    """`loras` are those of `changes` that come from pairs of factors alone."""
    tokens = config.invocation_tokens
    if len(tokens) > MAX_INVOCATION_TOKENS or max(tokens) >= base.vocab_size:
        findings.refuse(
            INVOCATION_TOKENS,
            "BAD_CONFIG",
            f"must be at most {MAX_INVOCATION_TOKENS} ids of the base's {base.vocab_size} tokens. Tokenise the "
            "invocation with the base's tokenizer.",
        )
    activated = {lora for lora in loras if base.modules[lora.module].kind in ("linear", "head")}
    always_on = [change.module for change in changes if change not in activated]
    always_on += ["target_parameters"] if config.target_parameters else []
    always_on += ["the vocabulary's size"] if vocab_size != base.vocab_size else []
    if always_on:
        findings.refuse(
            INVOCATION_TOKENS,
            "LORA_VARIANT",
            f"the adapter also changes {some(always_on, 4)}, which PEFT does not switch off before the invocation. "
            "Train an Activated LoRA with factors on linear layers alone.",
        )
