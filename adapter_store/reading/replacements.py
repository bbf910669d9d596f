"""Finds what an upload's copies of the embedding, the head and norms change in the base model."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.changes import ReplacedNorm, Rows
from adapter_store.reading.config import TOKEN_INDICES, AdapterConfig
from adapter_store.reading.factors import check_replacement
from adapter_store.reading.findings import Findings, Refusal, some
from adapter_store.reading.keys import SAVED_TIED_HEAD, VOCABULARY_PATHS, WHOLE_PARTS, Site, TensorGroup
from adapter_store.reading.tensors import Tensor, TensorFile
from loradock.adapter_files import CONFIG_FILE
from loradock.ignoring import Unapplied
from loradock.model.description import Model
from loradock.model.parts import RmsNorm
from loradock.names import quote


@dataclass(frozen=True)
class ReplacementReader:
    file: TensorFile
    config: AdapterConfig
    base: BaseModel
    model: Model  # the base's, with the adapter's vocabulary
    findings: Findings

    def read(self, groups: dict[Site, TensorGroup]) -> list[Rows | ReplacedNorm]:
        # PEFT gives a module of modules_to_save a weight of its own. Any other copy is loaded over the base weight.
        own: dict[str, list[Tensor]] = {}
        shared: dict[str, list[Tensor]] = {}
        for site, group in groups.items():
            for part in WHOLE_PARTS:
                if tensor := group.parts.get(part):
                    with self.findings:
                        check_replacement(self.file, tensor, self.model.weights[site.modules[0]].shape)
                        is_own = part == "saved" or (part == "weight" and self._has_own_weight(site, group))
                        (own if is_own else shared).setdefault(site.modules[0], []).append(tensor)
        tokens: dict[str, dict[int, np.ndarray]] = {name: {} for name in VOCABULARY_PATHS}
        for name in VOCABULARY_PATHS:
            with self.findings:
                tokens[name] = self._tokens(
                    name, groups.get(Site((name,)), TensorGroup(VOCABULARY_PATHS[name])), tokens
                )
        if self._is_loaded_over_both(shared):
            _join_vocabulary(shared)
        if self._peft_ties:
            _join_vocabulary(own)
        wholes = {}
        for name, tensors in (shared | own).items():
            with self.findings:
                wholes[name] = self._agreed(tensors)
        self._check_saved_modules(wholes)
        if self.findings.problems:  # spare the base weights a download
            return []
        changes: list[Rows | ReplacedNorm | None] = []
        for name in self.model.modules:
            if name in VOCABULARY_PATHS and (name in wholes or tokens[name]):
                changes.append(self._rows(name, wholes.get(name), tokens[name]))
            elif name in wholes:
                changes.append(self._norm(name, wholes[name]))
        return [change for change in changes if change]

    def _check_saved_modules(self, copies: Collection[str]) -> None:
        """Refuses a file that lacks a module of modules_to_save, because it has lost a part of the fine-tune."""
        if self.findings.problems:  # a copy may have been refused
            return
        norms = {name: f"model.{norm.path}" for name, norm in self.model.weights.items() if isinstance(norm, RmsNorm)}
        paths = VOCABULARY_PATHS | norms
        endings = {name: _endings(path) for name, path in paths.items()}
        in_file = {ending for name in copies for ending in endings.get(name, ())}
        missing = set(self.config.modules_to_save) - in_file
        if lost := [name for name in paths if name not in copies and missing & endings[name]]:
            cause = f"It names {some(lost, 2)}, but the file has no copy of that. Save the adapter again."
            self.findings.not_applied(Unapplied(CONFIG_FILE, cause, ("modules_to_save",)))

    @property
    def _peft_ties(self) -> bool:
        """Returns whether PEFT ties what it adds. It goes by the config, even where the base's two weights differ."""
        return self.model.declares_tied and self.config.ensure_weight_tying

    def _is_loaded_over_both(self, shared: dict[str, list[Tensor]]) -> bool:
        """Returns whether a copy of the base's embedding replaces its head too, and the other way round."""
        copies = _vocabulary_copies(shared)
        if not copies:
            return False
        if self.findings.problems and all(self.file.equal(copies[0].values, copy.values) for copy in copies[1:]):
            return False  # the answer could add no problem to a refusal, so spare the base weights a download
        return self.base.vocabulary.tied

    def _is_saved(self, path: str) -> bool:
        return any(path.endswith(name) for name in self.config.modules_to_save)

    def _has_own_weight(self, site: Site, group: TensorGroup) -> bool:
        """Returns whether PEFT gave the module a weight of its own.

        With ensure_weight_tying it lists only the embedding in modules_to_save, and gives the head that copy.
        """
        paths = [group.path]
        if self._peft_ties and site.modules[0] in VOCABULARY_PATHS:
            paths += VOCABULARY_PATHS.values()
        return any(self._is_saved(path) for path in paths)

    def _agreed(self, tensors: list[Tensor]) -> np.ndarray:
        first, *others = tensors
        for other in others:
            if not self.file.equal(first.values, other.values):
                raise Refusal(
                    first.name,
                    "TIED_WEIGHTS",
                    f"it differs from {quote(other.name)}, but both stand for one weight. To replace the embedding "
                    "and the head apart, list both in modules_to_save and leave ensure_weight_tying off.",
                )
        return first.values

    def _tokens(self, name: str, group: TensorGroup, found: dict[str, dict[int, np.ndarray]]) -> dict[int, np.ndarray]:
        """Returns the rows of `trainable_tokens_delta` by token. Despite the name they replace the base's."""
        model = self.model
        tensor = group.parts.get("tokens")
        ids = self._token_ids((group.path, VOCABULARY_PATHS[name]))
        followed = found["embed_tokens"] if model.declares_tied else {}
        if tensor and followed and not ids:  # with copies of the weights, PEFT saves a tied head's rows again
            self._check_tied_tokens(tensor, followed)
            return followed
        if tensor is None:
            if ids and ids != list(followed):
                raise Refusal(
                    TOKEN_INDICES, "MISSING_PARTNER", f"the file has no trained rows of {name}. Save it again."
                )
            if followed and self._is_saved(group.path):
                raise Refusal(TOKEN_INDICES, "TIED_WEIGHTS", SAVED_TIED_HEAD)
            return followed
        if not ids:
            raise Refusal(
                tensor.name, "CONFIG_MISMATCH", f"{TOKEN_INDICES} in {CONFIG_FILE} must say which rows these are."
            )
        if max(ids) >= model.vocab_size:
            raise Refusal(
                TOKEN_INDICES,
                "VOCABULARY",
                f"it lists the token {max(ids)}, but the saved embedding or head has only {model.vocab_size}. Use the "
                f"{CONFIG_FILE} that was saved with these weights.",
            )
        if len(set(ids)) < len(ids):
            raise Refusal(
                TOKEN_INDICES, "BAD_CONFIG", "it lists a token twice, so its row is ambiguous. List each once."
            )
        check_replacement(self.file, tensor, (len(ids), model.hidden_size))
        return dict(zip(ids, tensor.values, strict=True))

    def _check_tied_tokens(self, tensor: Tensor, followed: dict[int, np.ndarray]) -> None:
        check_replacement(self.file, tensor, (len(followed), self.model.hidden_size))
        if not all(map(self.file.equal, tensor.values, followed.values())):
            raise Refusal(
                tensor.name,
                "TIED_WEIGHTS",
                "it differs from the embedding's trained rows, which a tied head follows. Save the adapter again.",
            )

    def _token_ids(self, paths: tuple[str, ...]) -> list[int] | None:
        for ending, ids in self.config.token_indices.items():
            if any(path.endswith(ending) for path in paths):
                return ids
        return None

    def _rows(self, name: str, whole: np.ndarray | None, tokens: dict[int, np.ndarray]) -> Rows | None:
        model = self.model
        if whole is None:
            rows = Rows(name, np.array(sorted(tokens)), model.hidden_size, None, tokens)
        else:
            rows = Rows(name, np.arange(model.vocab_size), model.hidden_size, whole, tokens)
            if weight := self.base.weight(name):
                rows = replace(rows, ids=self._differing_ids(rows, *weight))
        if not len(rows.ids):
            self.findings.note("Dropped a copy that equals the base model's weight", name)
            return None
        base_size = self.base.model.vocab_size
        added = np.count_nonzero(rows.ids >= base_size)
        if replaced := len(rows.ids) - added:
            self.findings.note(f"Replaces {replaced} of {base_size} rows", name)
        if added:
            self.findings.note(f"Adds rows for {added} new tokens" if added > 1 else "Adds a new token's row", name)
        return rows

    def _differing_ids(self, rows: Rows, base_file: TensorFile, base: np.ndarray) -> np.ndarray:
        """Returns the ids whose rows differ from the base's, or that the base lacks."""
        differing = []
        for ids, block in replace(rows, ids=rows.ids[: len(base)]).blocks(self.file):
            base_block = base_file.read(base[ids[0] : ids[-1] + 1]).astype(np.float32, copy=False)
            differing.append(ids[(block != base_block).any(1)])
        return np.concatenate([*differing, rows.ids[len(base) :]])

    def _norm(self, name: str, view: np.ndarray) -> ReplacedNorm | None:
        values = self.file.read(view).astype(np.float32)
        if weight := self.base.weight(name):
            file, base = weight
            if np.array_equal(values, file.read(base).astype(np.float32)):
                self.findings.note("Dropped a copy that equals the base model's weight", name)
                return None
        self.findings.note("Replaces a norm's weight", name)
        return ReplacedNorm(name, values)


def _endings(path: str) -> set[str]:
    """Returns the names by which modules_to_save can mean the module at `path`."""
    pieces = path.split(".")
    return {".".join(pieces[start:]) for start in range(len(pieces))}


def _vocabulary_copies(copies: dict[str, list[Tensor]]) -> list[Tensor]:
    return [tensor for name in VOCABULARY_PATHS for tensor in copies.get(name, [])]


def _join_vocabulary(copies: dict[str, list[Tensor]]) -> None:
    """Makes each copy of the embedding or the head a copy of both."""
    if both := _vocabulary_copies(copies):
        copies.update(dict.fromkeys(VOCABULARY_PATHS, both))
