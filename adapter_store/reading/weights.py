"""Reads all that an adapter's tensors change in its base model."""

from dataclasses import dataclass

from adapter_store.reading.activated import check_activated
from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.biases import BiasReader
from adapter_store.reading.changes import Change, PackOptions
from adapter_store.reading.config import AdapterConfig
from adapter_store.reading.embedding_scale import with_trained_scale
from adapter_store.reading.factors import LoraReader
from adapter_store.reading.findings import Findings, Refusal, refused
from adapter_store.reading.keys import group_tensors
from adapter_store.reading.left_out import text_tensors, used_tensors
from adapter_store.reading.mlx import as_peft_tensors
from adapter_store.reading.replacements import ReplacementReader
from adapter_store.reading.stacks import unstack_experts
from adapter_store.reading.tensors import TensorFile
from adapter_store.reading.vocabulary import Vocabulary, read_size, read_vocabulary
from loradock.adapter_files import WEIGHTS_FILE
from loradock.model.description import Model


@dataclass(frozen=True)
class AdapterWeights:
    changes: list[Change]
    shape: Model  # the base's, with the adapter's vocabulary
    vocabulary: Vocabulary


def read_weights(
    file: TensorFile, config: AdapterConfig, base: BaseModel, options: PackOptions, max_rank: int, findings: Findings
) -> AdapterWeights:
    """The result is complete only if `findings` has no problems."""
    tensors = as_peft_tensors(file.tensors, base.shape, findings) if config.from_mlx else file.tensors
    tensors = text_tensors(tensors, file, base.shape, options.text_only, findings)
    tensors = unstack_experts(used_tensors(tensors, file, base.shape, findings), base.shape, findings)
    groups = group_tensors(tensors, base.shape, findings)
    try:
        size = read_size(groups, config, base.shape)
    except Refusal as refusal:  # with no size to go by, more findings would only echo this one
        raise refused([*findings.problems, refusal.problem]) from None
    shape = base.shape.with_vocab_size(size)
    loras = LoraReader(file, config, shape, options, max_rank, findings).read(groups)
    loras = with_trained_scale(loras, groups, config, shape, findings)
    with_biases = BiasReader(file, base, findings).add_to(loras, groups)
    changes: list[Change] = [*with_biases, *ReplacementReader(file, config, base, shape, findings).read(groups)]
    if config.invocation_tokens:
        check_activated(config, base.shape, size, loras, changes, findings)
    if not changes and not findings.problems:
        findings.refuse(WEIGHTS_FILE, "NO_TENSORS", "it holds only copies of the base weights. Save it again.")
    return AdapterWeights(changes, shape, read_vocabulary(size, changes, base.shape, findings))
