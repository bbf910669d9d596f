"""The base model's tokenizer and chat template."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.model_files import ModelFiles
from loradock.names import quote

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """Safe to use from several threads. `encode` and `encode_chat` let other threads run while they work."""

    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded
        self._backend = loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = loaded.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        self.special_ids: dict[str, int] = {token.content: id for id, token in added.items() if token.special}
        self._special_texts = {id: text for text, id in self.special_ids.items()}
        # SentencePiece drops the space that a text starts with. An answer is no start, so it is decoded behind this.
        self._anchor: list[int] = self._backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._backend.decode(self._anchor))
        self._pieces: dict[int, str] = {}
        with suppress(InvalidArgument):
            self.encode_chat([("user", "a")])  # compiles the template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_chat(self, messages: Sequence[tuple[str, str]]) -> list[int]:
        """Takes (role, content) pairs."""
        if not self._loaded.chat_template:
            raise InvalidArgument("This model has no chat template. Send a prompt instead.", "NO_CHAT_TEMPLATE")
        conversation = [{"role": role, "content": content} for role, content in messages]
        try:
            text = self._loaded.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidArgument(
                f"The model's chat template refuses these messages: {quote(str(error), 300)}.", "BAD_CHAT"
            ) from error
        return self.encode(text, add_special_tokens=False)  # the template writes its own

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text that the tokens add to a text. Special tokens, and ids that the tokenizer lacks, add none."""
        return self._backend.decode([*self._anchor, *token_ids], skip_special_tokens=True)[self._anchor_length :]

    def piece(self, token_id: int) -> str:
        """`decode([token_id])`, remembered."""
        piece = self._pieces.get(token_id)
        if piece is None:
            piece = self._pieces[token_id] = self.decode([token_id])
        return piece

    def label(self, token_id: int) -> str:
        """Like `piece`, but special tokens show."""
        return self.piece(token_id) or self._special_texts.get(token_id, "")


def load_tokenizer(files: ModelFiles) -> Tokenizer | None:
    """None for a model that has none, which is then served in token ids only."""
    if not any((files.folder / name).is_file() for name in _FILES):
        return None
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the other cores are the engine's
    # Where transformers finds torch it imports it, which costs the front seconds and 250 MB for nothing.
    hide_torch = "torch" not in sys.modules and "transformers" not in sys.modules
    if hide_torch:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers import AutoTokenizer

        return Tokenizer(AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False))
    except Exception as error:  # transformers and tokenizers raise many kinds, plain Exception among them
        cause = " ".join(str(error).split())[:300]
        raise FailedPrecondition(f"Cannot load the tokenizer of {files}: {cause}") from error
    finally:
        if hide_torch:
            del sys.modules["torch"]
