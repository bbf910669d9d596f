"""Finds an adapter's vocabulary, which resize_token_embeddings may have made larger or smaller than its base's.

PEFT records no size, so it is read from the tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from adapter_store.reading.changes import Change, Rows
from adapter_store.reading.config import TOKEN_INDICES, AdapterConfig
from adapter_store.reading.findings import Findings, Refusal, some
from adapter_store.reading.keys import WHOLE_PARTS, Site, TensorGroup
from adapter_store.reading.tensors import Tensor
from loradock.model.description import Model
from loradock.names import quote

MAX_NEW_IDS = 1 << 17  # a profile may list them all, and has to fit in MAX_PROFILE_SIZE

# The axis of each factor that runs over the tokens.
_TOKEN_AXES = {"embed_tokens": {"lora_embedding_A": 1}, "lm_head": {"lora_B": 0}}
_SAVE_THE_ROWS = "To keep them, save with both embed_tokens and lm_head in modules_to_save."


@dataclass(frozen=True)
class Vocabulary:
    """Holds the fields of TextProfile that come from the tensors."""

    vocab_size: int | None = None
    ids_without_rows: tuple[int, ...] = ()


def read_size(groups: dict[Site, TensorGroup], config: AdapterConfig, base: Model) -> int:
    """Returns the number of rows that the embedding and the head had in training, as far as the files show it."""
    sizes = list(_sizes(groups, base.hidden_size))
    if sizes:
        first, size = sizes[0]
        place = first.name
    else:
        last_id = max((max(ids, default=0) for ids in config.token_indices.values()), default=0)
        size = max(base.vocab_size, last_id + 1)
        place = TOKEN_INDICES
    for other, other_size in sizes[1:]:
        if other_size != size:
            raise Refusal(
                other.name,
                "VOCABULARY",
                f"it has {other_size} tokens, but {quote(place, 160)} has {size}. Call resize_token_embeddings "
                "before get_peft_model, and save the adapter again.",
            )
    if base.layer_embedding and size > base.layer_embedding.table.shape[0]:
        raise Refusal(
            place,
            "VOCABULARY",
            f"the adapter grew the vocabulary from {base.vocab_size} to {size} tokens, and the base's "
            "embed_tokens_per_layer has no rows for the new ones. Train its unused tokens instead.",
        )
    if size > base.vocab_size + MAX_NEW_IDS:
        raise Refusal(
            place,
            "VOCABULARY",
            f"the adapter grew the vocabulary from {base.vocab_size} to {size} tokens, which is over the limit of "
            f"{MAX_NEW_IDS} new ones. Serve the resized model as a base.",
        )
    return size


def read_vocabulary(
    size: int, changes: Sequence[Change], base: Model, findings: Findings, generates: bool
) -> Vocabulary:
    """Notes what a size other than the base's means, and warns of new ids whose rows were not saved."""
    if size == base.vocab_size:
        return Vocabulary()
    change = "Grew" if size > base.vocab_size else "Shrank"
    for module in _TOKEN_AXES:
        findings.note(f"{change} the vocabulary from {base.vocab_size} to {size} tokens", module)
    new_ids = np.arange(base.vocab_size, size)
    no_embedding = _without_rows(new_ids, "embed_tokens", changes)
    no_head = _without_rows(new_ids, "lm_head", changes)
    if no_embedding:
        findings.warnings.append(
            f"The file has no rows of embed_tokens for the new token ids {_show(no_embedding)}, so a prompt that "
            f"holds one is refused, where transformers would make up a random row. {_SAVE_THE_ROWS}"
        )
    if no_head and generates:
        findings.warnings.append(
            f"The file has no rows of lm_head for the new token ids {_show(no_head)}, so they are never generated, "
            f"where transformers would make up random rows. {_SAVE_THE_ROWS}"
        )
    return Vocabulary(size, no_embedding)


def _sizes(groups: dict[Site, TensorGroup], hidden_size: int) -> Iterator[tuple[Tensor, int]]:
    """Yields each tensor that has an axis of tokens, with its length. One that is misshapen otherwise is skipped."""
    for module, axes in _TOKEN_AXES.items():
        group = groups.get(Site((module,)), TensorGroup())
        for part, tensor in group.parts.items():
            if len(tensor.shape) != 2:
                continue
            if part in axes:
                yield tensor, tensor.shape[axes[part]]
            elif part in WHOLE_PARTS and tensor.shape[1] == hidden_size:
                yield tensor, tensor.shape[0]


def _without_rows(ids: np.ndarray, module: str, changes: Sequence[Change]) -> tuple[int, ...]:
    for change in changes:
        if isinstance(change, Rows) and change.module == module:
            ids = np.setdiff1d(ids, change.ids)
    return tuple(ids.tolist())


def _show(ids: Sequence[int]) -> str:
    return some([str(token) for token in ids], 4)
