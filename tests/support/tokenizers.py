"""Small tokenizers of the two kinds that models have."""

import base64
import json

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE


def byte_level():
    """Some of its tokens end in the middle of one character, and some start in the middle of another."""
    backend = tokenizers.Tokenizer(BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=268, initial_alphabet=alphabet, special_tokens=["<s>"], show_progress=False
    )
    backend.train_from_iterator(["语言 言语 语语 言言 é€ 🦜 ab c"] * 4, trainer)
    return backend


def sentencepiece():
    """Built as Llama 2's is: ▁ for a space, bytes for what it lacks, and the first space stripped."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "▁a", "▁c"]
    backend = tokenizers.Tokenizer(
        BPE({p: n for n, p in enumerate(pieces)}, [("▁", "a"), ("▁", "c")], byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend


def write_tekken(folder, lists_special_tokens):
    """Mistral's form: 30 special tokens, 256 bytes, `ab`, `cd` and `abcd`, and ` a`, for which the model has no row."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b"cd", b"abcd", b" a"]
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\P{L}", "default_vocab_size": 289, "default_num_special_tokens": 30},
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(piece).decode()} for n, piece in enumerate(pieces)],
    }
    if lists_special_tokens:
        special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[THINK]"]
        tekken["special_tokens"] = [{"rank": n, "token_str": text} for n, text in enumerate(special)]
    (folder / "tekken.json").write_text(json.dumps(tekken))
