"""Builds and keeps adapters' large tokenizers in a worker process. `remote_tokenizers.py` calls it."""

import os
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import tokenizers

from gpu_executor.front.text.control_tokens import MARK_START, ControlTokens
from gpu_executor.front.text.encoding import PromptText, encode_prompt
from gpu_executor.front.text.rehearsal import no_rehearsal, rehearse_in
from gpu_executor.front.text.tenant_cache import TenantCache
from gpu_executor.front.text.tokenizer import BYTES_PER_ADDED_TOKEN, Tokenizer
from loradock.errors import InvalidArgument
from loradock.formats.profile import TextProfile, TokenizerChange, profile_digest
from loradock.sandbox import Sandbox
from loradock.settings import GIB

CACHE_BYTES = GIB
_BYTES_PER_MODEL_ENTRY = 128  # for each token and each merge; SmolLM2's tokenizer was measured at 88


@dataclass
class _Built:
    tokenizer: Tokenizer
    rules: dict[str, Any] | None
    chat: ControlTokens | None = None  # the last one that was asked for


_built: TenantCache[_Built] = TenantCache(CACHE_BYTES)
_newest: dict[tuple[str, str], _Built] = {}  # serves the call that follows its build, even if the cache had no room
_rehearsals = Sandbox()


def build(base_file: int, tenant: str, stored_profile: str) -> tuple[str, dict[str, str]]:
    """Returns the key for `encode`, and the token of each id that is added or differs from the base's.

    `base_file` is the descriptor of the base's tokenizer.json.
    """
    change = TextProfile.decode(stored_profile.encode()).tokenizer
    assert change
    key = profile_digest(TextProfile(tokenizer=change).encode())
    built = _find(tenant, key)
    if built is None:
        _newest.clear()
        built = _newest[tenant, key] = _Built(_base(base_file).changed(change), change.rules)
        _built.put(tenant, key, built, _size(change, built.tokenizer))
    tokenizer = built.tokenizer
    tokens = {id: tokenizer.backend.id_to_token(id) for id in tokenizer.own_ids.union(tokenizer.added_tokens)}
    return key, {str(id): token for id, token in tokens.items() if token is not None}


def encode(
    tenant: str, key: str, fields: dict[str, Any], control_ids: list[int] | None, mark_start: str, rehearses: bool
) -> dict[str, Any] | None:
    """Returns `ids` or a `refusal` for the `PromptText` with these fields, or None if the tokenizer must be built.

    `control_ids` are given for a chat, whose marks begin with `mark_start`.
    """
    built = _find(tenant, key)
    if built is None:
        return None
    chat = None
    if control_ids is not None:
        if built.chat is None or built.chat.ids != control_ids:
            built.chat = ControlTokens(built.tokenizer, control_ids, "")
        chat = built.chat
        fields["text"] = fields["text"].replace(mark_start, MARK_START)
    rehearse = partial(rehearse_in, _rehearsals, built.rules) if rehearses and built.rules else no_rehearsal
    try:
        return {"ids": encode_prompt(PromptText(**fields), built.tokenizer, chat, rehearse)}
    except InvalidArgument as error:
        return {"refusal": [error.message, error.reason]}


def _find(tenant: str, key: str) -> _Built | None:
    return _built.get(tenant, key) or _newest.get((tenant, key))


@cache
def _base(descriptor: int) -> Tokenizer:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return Tokenizer(tokenizers.Tokenizer.from_buffer(os.pread(descriptor, os.fstat(descriptor).st_size, 0)))


def _size(change: TokenizerChange, tokenizer: Tokenizer) -> int:
    model = change.model
    entries = model.size + model.kept_merges + len(model.merges) if model else 0
    return entries * _BYTES_PER_MODEL_ENTRY + len(tokenizer.added_tokens) * BYTES_PER_ADDED_TOKEN
