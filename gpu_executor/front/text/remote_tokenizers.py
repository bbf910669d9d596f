"""Keeps adapters' large tokenizers out of the front.

Building one takes up to seconds, during which the library lets no other thread of its process run. So worker processes
build them and encode with them. The front only decodes, for which it needs no more than each id's token.
"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from gpu_executor.front.adapters.host_cache import open_anonymous_file
from gpu_executor.front.text import tokenizer_worker
from gpu_executor.front.text.control_tokens import MARK_START, ControlTokens
from gpu_executor.front.text.encoding import PromptText
from gpu_executor.front.text.sandboxes import Sandboxes
from gpu_executor.front.text.tokenizer import Tokenizer, mismatch
from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.formats.profile import TokenizerChange
from loradock.names import quote
from loradock.sandbox import LimitReached, ProgramFailed, Sandbox
from loradock.settings import GIB
from loradock.text.tokenizer_change import holder

WORKERS = 4
MAX_LOCAL_ADDED_TOKENS = 1000  # adding so many keeps other threads waiting for a few milliseconds
_WORKER_SECONDS = 60.0  # twice what the store allows for building one
_WORKER_MEMORY = tokenizer_worker.CACHE_BYTES + 4 * GIB  # the store allows 3 GiB for building one


def is_large(change: TokenizerChange) -> bool:
    return change.model is not None or len(change.added_tokens) > MAX_LOCAL_ADDED_TOKENS


class TokenizerWorkers:
    """Runs the workers, each from when it is first needed. A tenant uses one at a time, and stays with it."""

    def __init__(self, base: Tokenizer) -> None:
        self._base_file = open_anonymous_file()
        self._base_file.write(base.backend.to_str().encode())
        new_worker = partial(Sandbox, _WORKER_SECONDS, _WORKER_MEMORY, [self._base_file.fileno()])
        # A build is worth finishing for the tenant's next request, and holds up no other tenant.
        self._workers = Sandboxes(WORKERS, 1, new_worker, stop_abandoned=False)

    async def build(self, tenant: str, stored_profile: bytes) -> tuple[str, dict[str, str]]:
        """Returns what `tokenizer_worker.build` does."""
        return await self._workers.run(tenant, partial(self._build, tenant, stored_profile))

    async def encode(
        self, tokenizer: "RemoteTokenizer", prompt: PromptText, chat: ControlTokens | None, rehearses: bool
    ) -> list[int]:
        tenant = tokenizer.tenant
        arguments = (tenant, tokenizer.key, asdict(prompt), chat.ids if chat else None, MARK_START, rehearses)

        def use(worker: Sandbox) -> dict[str, Any]:
            if (reply := worker.call(tokenizer_worker.encode, *arguments)) is None:
                self._build(tenant, tokenizer.stored_profile, worker)
                reply = worker.call(tokenizer_worker.encode, *arguments)
            return reply

        try:
            reply = await self._workers.run(tenant, use)
        except LimitReached as error:
            raise InvalidArgument(f"On this prompt, the adapter's tokenizer {error}.", "BAD_TOKENIZER") from error
        except ProgramFailed as error:
            message = f"The adapter's tokenizer fails on this prompt: {quote(str(error), 300)}."
            raise InvalidArgument(message, "BAD_TOKENIZER") from error
        if "refusal" in reply:
            raise InvalidArgument(*reply["refusal"])
        return reply["ids"]

    def close(self) -> None:
        self._workers.close()
        self._base_file.close()

    def _build(self, tenant: str, stored_profile: bytes, worker: Sandbox) -> tuple[str, dict[str, str]]:
        try:
            return worker.call(tokenizer_worker.build, self._base_file.fileno(), tenant, stored_profile.decode())
        except LimitReached as error:
            raise FailedPrecondition(f"Building the adapter's tokenizer {error}.", "BAD_TOKENIZER") from error
        except ProgramFailed as error:
            raise mismatch(error) from error


class RemoteTokenizer(Tokenizer):
    """Decodes as the adapter's tokenizer does. It has no `backend`: `workers` encodes for it."""

    def __init__(
        self,
        base: Tokenizer,
        change: TokenizerChange,
        workers: TokenizerWorkers,
        tenant: str,
        stored_profile: bytes,
        built: tuple[str, dict[str, str]],
    ) -> None:
        """Takes as `built` what `workers.build` returned for the profile."""
        self.workers = workers
        self.tenant = tenant
        self.stored_profile = stored_profile
        self.key, tokens = built
        self._tokens = {int(id): token for id, token in tokens.items()}
        self._base = base
        self._anchor_tokens = [base.id_to_token(id) or "" for id in base.anchor]
        added = {id: token for id, token in base.added_tokens.items() if id not in change.removed_token_ids}
        added |= {token.id: token for token in change.added_tokens}
        self._describe(base.rules if change.rules is None else holder(change.rules), dict(sorted(added.items())))
        self._derive_from(base, change)
        self._model_ids = {token: id for id, token in self._tokens.items() if id not in added}
        self._anchor_length = len(self._join(self._anchor_tokens))

    def decode(self, token_ids: Sequence[int], at_start: bool = False) -> str:
        tokens = [token for token in map(self.id_to_token, token_ids) if token is not None]
        return self._join(tokens) if at_start else self._join(self._anchor_tokens + tokens)[self._anchor_length :]

    def id_to_token(self, token_id: int) -> str | None:
        if token_id in self._tokens or token_id in self.own_ids:
            return self._tokens.get(token_id)
        return self._base.id_to_token(token_id)

    def token_to_id(self, token: str) -> int | None:
        if token in self.added_ids:
            return self.added_ids[token]
        if token in self._model_ids:
            return self._model_ids[token]
        id = self._base.token_to_id(token)
        return None if id in self.own_ids else id

    def _join(self, tokens: list[str]) -> str:
        decoder = self.rules.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(tokens)
