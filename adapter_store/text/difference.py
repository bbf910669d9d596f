"""Finds how one folder's text handling differs from another's.

`loradock.text.tokenizer_change.apply` is the inverse.
"""

import math
from collections.abc import Mapping
from typing import Any

from adapter_store.text.folder import TextFolder
from adapter_store.text.tokenizer import SavedTokenizer, TokenModel
from loradock.formats.profile import ModelChange, TextProfile, TokenizerChange

_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_SCORE_TOLERANCE = 1e-9  # a score may lose its last digit each time that it is read and saved
_SAMPLING_OFF = {"top_k": (-1, 0), "top_p": (1,), "min_p": (0,), "repetition_penalty": (1,)}


def folder_difference(base: TextFolder, folder: TextFolder) -> TextProfile:
    assert base.tokenizer and folder.tokenizer
    change = tokenizer_difference(base.tokenizer, folder.tokenizer)
    base_templates = {name: template.text for name, template in base.templates.items()}
    templates = {name: template.text for name, template in folder.templates.items()}
    served = "\n".join((templates or base_templates).values())
    new_tokens = {token.content for token in change.added_tokens} if change else set()

    def matters(name: str, content: str | None) -> bool:
        return name == "eos_token" or content in new_tokens or name in served

    own_templates = {} if templates == base_templates else templates
    response = folder.config.get("response_template") or None
    # The base's response template goes with its chat templates, so an adapter that replaces those keeps its own copy.
    if not own_templates and response == base.config.get("response_template"):
        response = None
    return TextProfile(
        chat_templates=own_templates,
        named_tokens={
            name: content
            for name, content in folder.named_tokens.items()
            if content != base.named_tokens.get(name) and matters(name, content)
        },
        response_template=response,
        tokenizer=change,
    )


def tokenizer_difference(base: SavedTokenizer, other: SavedTokenizer) -> TokenizerChange | None:
    added = other.added_tokens
    change = TokenizerChange(
        added_tokens=tuple(added[id] for id in sorted(added) if added[id] != base.added_tokens.get(id)),
        removed_token_ids=tuple(sorted(base.added_tokens.keys() - added.keys())),
        rules=None if other.rules == base.rules else other.rules,
        model=None if other.model is base.model else _model_difference(base.model, other.model),
    )
    return None if change == TokenizerChange() else change


def sampling_difference(base: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any] | None:
    if not other or _in_effect(other) == _in_effect(base):
        return None
    return {name: int(value) if name == "top_k" else float(value) for name, value in other.items()}


def _in_effect(sampling: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in sampling.items() if value not in _SAMPLING_OFF.get(name, ())}


def _model_difference(base: TokenModel, other: TokenModel) -> ModelChange | None:
    entries = [_entry(other, id) for id in sorted(other.tokens) if not _same_entry(base, other, id)]
    same_tokens = not entries and len(other.tokens) == len(base.tokens)
    if same_tokens and _same_merges(base, other) and _same_options(base, other):
        return None
    merges = other.merges or []
    kept = 0
    for ours, theirs in zip(base.merges or (), merges, strict=False):
        if ours != theirs:
            break
        kept += 1
    return ModelChange(
        size=max(other.tokens, default=-1) + 1,
        entries=entries,
        kept_merges=kept,
        merges=[list(merge) for merge in merges[kept:]],
        options=other.options or {"type": "BPE"},
    )


def _entry(model: TokenModel, id: int) -> list[Any]:
    return [id, model.tokens[id]] if model.scores is None else [id, model.tokens[id], model.scores[id]]


def _same_entry(base: TokenModel, other: TokenModel, id: int) -> bool:
    if base.tokens.get(id) != other.tokens[id]:
        return False
    if other.scores is None:
        return True
    return base.scores is not None and math.isclose(base.scores[id], other.scores[id], rel_tol=_SCORE_TOLERANCE)


def _same_merges(base: TokenModel, other: TokenModel) -> bool:
    if base.merges is not None or not other.merges:
        return (base.merges or []) == (other.merges or [])
    # SentencePiece stores no merges. transformers makes one of each way to cut a piece into two others.
    cuts = ((piece[:n], piece[n:]) for piece in base.ids for n in range(1, len(piece)))
    return set(other.merges) == {(left, right) for left, right in cuts if left in base.ids and right in base.ids}


def _same_options(base: TokenModel, other: TokenModel) -> bool:
    if base.options is None or other.options is None:
        return True
    return _options_in_effect(base) == _options_in_effect(other)


def _options_in_effect(model: TokenModel) -> dict[str, Any]:
    options = dict(model.options or {})
    knows_every_byte = options.get("byte_fallback") and all(token in model.ids for token in _BYTE_TOKENS)
    if options["type"] == "BPE" and (knows_every_byte or not options["unk_token"]):
        del options["unk_token"], options["fuse_unk"]
    return options
