"""Writes replaced norms and rows as PEFT saves them.

Rows become trainable tokens where that means the same, and a whole weight otherwise.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from adapter_store.export.peft_adapter import PeftAdapter, cannot_export
from adapter_store.reading.base_model import BaseModel
from adapter_store.text.folder import read_base
from loradock.formats.packed import PackedAdapter
from loradock.model.parts import Matrix

_MAX_TRAINABLE_TOKENS = 4096  # the config lists each one


@dataclass(frozen=True)
class _PackedRows:
    ids: np.ndarray
    values: np.ndarray

    def equals(self, other: "_PackedRows") -> bool:
        return np.array_equal(self.ids, other.ids) and np.array_equal(self.values, other.values)


class ReplacementWriter:
    def __init__(
        self, packed: PackedAdapter, base: BaseModel, peft: PeftAdapter, trained_token_ids: Collection[int]
    ) -> None:
        """Takes `trained_token_ids` from the text profile."""
        self._trained_token_ids = set(trained_token_ids)
        self._packed = packed
        self._base = base
        self._peft = peft
        self._model = peft.model
        self._vocabulary = (self._model.embedding, self._model.head)[: 2 if peft.task == "generate" else 1]
        self._with_lora = {entry.module for entry in packed.entries if entry.kind == "lora"}
        self._rows = {
            entry.module: _PackedRows(packed.tensors[f"{entry.module}.ids"], packed.tensors[f"{entry.module}.rows"])
            for entry in packed.entries
            if entry.kind == "rows"
        }

    def write(self) -> None:
        for entry in self._packed.entries:
            if entry.kind == "norm":
                path = self._peft.path(self._model.weights[entry.module].targets[0].path)
                self._save_module(path, self._packed.tensors[f"{entry.module}.weight"])
        if self._fit_trainable_tokens() and self._special_ids() == self._trained_token_ids:
            self._write_tokens()
        else:
            self._write_whole()
        self._note_vocabulary()

    def _fit_trainable_tokens(self) -> bool:
        embedding = self._rows.get(self._model.embedding.name)
        head = self._rows.get(self._model.head.name)
        are_few = all(len(rows.ids) <= _MAX_TRAINABLE_TOKENS for rows in self._rows.values())
        head_follows = not (self._model.declares_tied and embedding and self._peft.task == "generate") or bool(
            embedding and head and head.equals(embedding)
        )
        # No tensor has the vocabulary's size then, so the last id has to show it.
        size = max([self._base.model.vocab_size, *(rows.ids[-1] + 1 for rows in self._rows.values())])
        return are_few and head_follows and size == self._model.vocab_size and self._with_lora.isdisjoint(self._rows)

    def _special_ids(self) -> set[int]:
        """Returns the base's special tokens among the rows.

        Listing one as trainable changes an upload's text profile.
        """
        ids = {id for rows in self._rows.values() for id in rows.ids.tolist()}
        tokenizer = read_base(self._base.files.folder).tokenizer if ids else None
        return (
            {id for id, token in tokenizer.added_tokens.items() if token.special and id in ids} if tokenizer else set()
        )

    def _write_tokens(self) -> None:
        for matrix in self._vocabulary:
            if rows := self._rows.get(matrix.name):
                self._peft.token_indices[matrix.targets[0].path] = rows.ids.tolist()
                self._peft.add(f"{self._path(matrix)}.token_adapter.trainable_tokens_delta", rows.values)
                if self._model.declares_tied:  # PEFT gives a tied head the embedding's rows
                    return

    def _write_whole(self) -> None:
        # A module with a LoRA gets its rows through the base's own weight, which on a tied base changes the other too.
        changes_both = self._model.declares_tied and not self._with_lora.isdisjoint(self._rows)
        shows_size = any(matrix.name in {*self._rows, *self._with_lora} for matrix in self._vocabulary)
        for matrix in self._vocabulary:
            if matrix.name in self._with_lora:
                if matrix.name in self._rows:
                    self._peft.add(f"{self._path(matrix)}.base_layer.weight", self._whole(matrix))
            elif matrix.name in self._rows or changes_both or not shows_size:
                self._save_module(self._path(matrix), self._whole(matrix))

    def _whole(self, matrix: Matrix) -> np.ndarray:
        rows = self._rows.get(matrix.name)
        if rows and len(rows.ids) == self._model.vocab_size:
            return rows.values
        weight = self._base.weight(matrix.name)
        if weight is None:
            raise cannot_export(f"it needs all of {matrix.name}, which the store's base model has only quantised")
        file, original = weight
        kept = original[: self._model.vocab_size]
        is_one_type = rows is None or rows.values.dtype == kept.dtype
        whole = np.zeros(matrix.shape, kept.dtype if is_one_type else np.float32)
        whole[: len(kept)] = file.read(kept)
        if rows:
            whole[rows.ids] = rows.values
        return whole

    def _save_module(self, path: str, weight: np.ndarray) -> None:
        self._peft.modules_to_save.append(path)
        self._peft.add(f"{path}.weight", weight)

    def _note_vocabulary(self) -> None:
        size = self._model.vocab_size
        base_size = self._base.model.vocab_size
        if size != base_size:
            self._peft.notes.append(f"Call resize_token_embeddings({size}) on the base model before loading it.")
        for matrix in self._vocabulary:
            rows = self._rows.get(matrix.name)
            new_rows = np.count_nonzero(rows.ids >= base_size) if rows else 0
            if new_rows < size - base_size:
                self._peft.notes.append(
                    f"The upload had no rows of {matrix.name} for {size - base_size - new_rows} new tokens. loradock "
                    "leaves those out, and PEFT does not, so answers may differ."
                )

    def _path(self, matrix: Matrix) -> str:
        return self._peft.path(matrix.targets[0].path)
