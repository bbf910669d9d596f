"""Converts Mistral's tekken.json to the form of tokenizer.json, for a base that has no other tokenizer file.

transformers' converter needs mistral-common for the older files and adds no start token, and the store lacks both.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loradock.adapter_files import SENTENCEPIECE_FILE, TOKENIZER_FILE, VOCAB_FILE
from loradock.text.byte_level import CHARACTER_OF_BYTE

TEKKEN_FILE = "tekken.json"
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}

# Files up to version 7 list no special tokens, and have these.
_UNLISTED_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_AS_WRITTEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def has_only_tekken(folder: Path) -> bool:
    others = (TOKENIZER_FILE, VOCAB_FILE, SENTENCEPIECE_FILE)
    return (folder / TEKKEN_FILE).is_file() and not any((folder / name).is_file() for name in others)


def as_tokenizer_json(tekken: Mapping[str, Any]) -> dict[str, Any]:
    """Raises LookupError, TypeError or ValueError for a file that is damaged."""
    config = tekken["config"]
    special = _special_tokens(tekken)
    # The file may list more tokens than the model has rows for. A token's rank is its position.
    count = config.get("default_vocab_size", len(tekken["vocab"]) + len(special)) - len(special)
    pieces = [base64.b64decode(entry["token_bytes"]) for entry in tekken["vocab"][:count]]
    tokens = [piece.decode("latin-1").translate(CHARACTER_OF_BYTE) for piece in pieces]
    vocab = {token: id for id, token in enumerate([*special, *tokens])}
    if len(vocab) < len(special) + len(tokens):
        raise ValueError("it lists a token twice")
    split = {"type": "Split", "pattern": {"Regex": config["pattern"]}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    start = NAMED_TOKENS["bos_token"]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": text, "special": True, **_AS_WRITTEN} for id, text in enumerate(special)
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": _starting_with(start, vocab[start]),
        "decoder": byte_level | {"add_prefix_space": True, "use_regex": True},
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": _merges(tokens)},
    }


def _special_tokens(tekken: Mapping[str, Any]) -> list[str]:
    """Returns the special tokens, which take the first ids. Those that the file leaves unnamed are numbered."""
    listed = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or ()}
    named = listed or dict(enumerate(_UNLISTED_SPECIAL_TOKENS))
    count = tekken["config"].get("default_num_special_tokens", len(named))
    return [named.get(id, f"<SPECIAL_{id}>") for id in range(count)]


def _merges(tokens: list[str]) -> list[list[str]]:
    """Returns each way to join two tokens into a third, in the order of the third's rank and then of theirs."""
    ranks = {token: rank for rank, token in enumerate(tokens)}
    merges = []
    for token in tokens:
        cuts = [[token[:n], token[n:]] for n in range(1, len(token)) if token[:n] in ranks and token[n:] in ranks]
        merges += sorted(cuts, key=lambda cut: ranks[cut[0]])
    return merges


def _starting_with(token: str, id: int) -> dict[str, Any]:
    def sequence(name: str, type_id: int) -> list[dict[str, Any]]:
        return [{"SpecialToken": {"id": token, "type_id": type_id}}, {"Sequence": {"id": name, "type_id": type_id}}]

    return {
        "type": "TemplateProcessing",
        "single": sequence("A", 0),
        "pair": sequence("A", 0) + sequence("B", 1),
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    }
