"""Reads all that an adapter's tensors change in its base model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.biases import BiasReader
from adapter_store.reading.changes import Change, PackOptions
from adapter_store.reading.config import INVOCATION_TOKENS, AdapterConfig
from adapter_store.reading.embedding_scale import with_trained_scale
from adapter_store.reading.factors import LoraReader
from adapter_store.reading.findings import Findings, Refusal, refused, some
from adapter_store.reading.keys import group_tensors
from adapter_store.reading.left_out import split_off_tower, used_tensors
from adapter_store.reading.mlx import as_peft_tensors
from adapter_store.reading.replacements import ReplacementReader
from adapter_store.reading.stacks import unstack_experts
from adapter_store.reading.tensors import Tensor, TensorFile
from adapter_store.reading.tower import TowerReader
from adapter_store.reading.vocabulary import Vocabulary, read_size, read_vocabulary
from loradock.adapter_files import WEIGHTS_FILE
from loradock.model.description import Model
from loradock.model.parts import TOWER

MAX_INVOCATION_TOKENS = 256


@dataclass(frozen=True)
class AdapterWeights:
    changes: list[Change]
    model: Model  # the base's, with the adapter's vocabulary
    vocabulary: Vocabulary

    @property
    def changes_tower(self) -> bool:
        return any(change.module.startswith(TOWER) for change in self.changes)


def read_weights(
    file: TensorFile,
    tensors: dict[str, Tensor],
    config: AdapterConfig,
    base: BaseModel,
    options: PackOptions,
    max_rank: int,
    findings: Findings,
    generates: bool,
) -> AdapterWeights:
    """Returns what these tensors of the file change. The result is complete only if `findings` has no problems.

    Unless the adapter `generates` text, it never runs the LM head, so changes to that are dropped.
    """
    if not generates:
        config = replace(config, modules_to_save=[name for name in config.modules_to_save if name != "lm_head"])
    tensors = as_peft_tensors(tensors, base.model, findings) if config.from_mlx else tensors
    if not tensors and not findings.problems:
        findings.refuse(WEIGHTS_FILE, "NO_TENSORS", "it holds no tensors. Save it again with PEFT's save_pretrained.")
    tensors, of_tower = split_off_tower(tensors, file, base, options.text_only, findings)
    if of_tower and not base.tower:
        cause = "the adapter also trained the vision tower, which the base's checkpoint lacks or has only quantised."
        raise refused([Refusal(of_tower[0].name, "VISION_TOWER", f"{cause} Upload with --text-only.").problem])
    tower = TowerReader(file, base, findings)
    model = base.with_tower if of_tower else base.model
    tensors = unstack_experts(used_tensors(tensors, file, base.model, findings), base.model, findings)
    groups = group_tensors(tensors | tower.factors(of_tower), model, findings)
    try:
        size = read_size(groups, config, base.model)
    except Refusal as refusal:  # with no size to go by, more findings would only echo this one
        raise refused([*findings.problems, refusal.problem]) from None
    model = model.with_vocab_size(size)
    loras = LoraReader(file, config, model, options, max_rank, findings).read(groups)
    loras = with_trained_scale(loras, groups, config, model, findings)
    with_biases = BiasReader(file, base, findings).add_to(loras, groups)
    changes: list[Change] = [*with_biases, *ReplacementReader(file, config, base, model, findings).read(groups)]
    changes += tower.replacements(of_tower)
    if config.invocation_tokens:
        _check_activated(config, base.model, size, loras, changes, findings)
    if not generates:
        changes = [change for change in changes if change.module != model.head.name]
    elif not changes and not findings.problems:
        findings.refuse(WEIGHTS_FILE, "NO_TENSORS", "it holds only copies of the base weights. Save it again.")
    return AdapterWeights(changes, model, read_vocabulary(size, changes, base.model, findings, generates))


def _check_activated(
    config: AdapterConfig,
    base: Model,
    vocab_size: int,
    loras: Sequence[Change],
    changes: Sequence[Change],
    findings: Findings,
) -> None:
    """Refuses an Activated LoRA unless the model is exactly the base before its invocation.

    `loras` are those of `changes` that come from pairs of factors alone.
    """
    tokens = config.invocation_tokens
    if len(tokens) > MAX_INVOCATION_TOKENS or max(tokens) >= base.vocab_size:
        findings.refuse(
            INVOCATION_TOKENS,
            "BAD_CONFIG",
            f"must be at most {MAX_INVOCATION_TOKENS} ids of the base's {base.vocab_size} tokens. Tokenise the "
            "invocation with the base's tokenizer.",
        )
    switched = {name for name, module in base.modules.items() if module.kind in ("linear", "head")}
    activated = {lora for lora in loras if lora.module in switched}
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
