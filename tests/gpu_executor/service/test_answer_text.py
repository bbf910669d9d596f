"""Streamed text against the tokenizer's own decoding of the whole answer."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from gpu_executor.service.answer_text import AnswerText
from gpu_executor.service.tokenizer import Tokenizer
from loradock.errors import InvalidArgument

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
TEXTS = st.text("ab c\né€语言🦜", max_size=60)


def byte_level():
    """Some of its tokens end in the middle of one character, and some start in the middle of another."""
    backend = tokenizers.Tokenizer(BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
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


def wrap(backend, template=None):
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template))


BYTE_LEVEL, SENTENCEPIECE = byte_level(), sentencepiece()
WRAPPED = {backend: wrap(backend) for backend in (BYTE_LEVEL, SENTENCEPIECE)}


def stream(backend, ids, stops=()):
    answer, parts = AnswerText(WRAPPED[backend], stops), []
    for token in ids:
        parts.append(answer.add(token))
        if answer.stopped:
            break
    return parts, answer.finish()


@pytest.mark.parametrize("backend", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte-level", "sentencepiece"])
@seeded
@given(TEXTS)
def test_the_parts_continue_the_prompt_exactly_and_split_no_character(backend, text):
    prompt, whole = (backend.encode(one).ids for one in ("b\n", "b\n" + text))
    parts, rest = stream(backend, whole[len(prompt) :])
    assert ("".join(parts), rest) == (text, "")


@seeded
@given(st.lists(st.integers(0, 275), max_size=120))
def test_any_tokens_give_the_text_of_decoding_them_together(ids):
    parts, rest = stream(BYTE_LEVEL, ids)
    assert "".join(parts) + rest == BYTE_LEVEL.decode(ids)


def test_an_endless_run_of_bad_bytes_flows_and_recovers():
    ids = [BYTE_LEVEL.token_to_id("ð")] * 100 + BYTE_LEVEL.encode("🦜a").ids
    parts, rest = stream(BYTE_LEVEL, ids)
    assert len("".join(parts[:100])) > 60
    assert "".join(parts) + rest == "\ufffd" * 100 + "🦜a"


@seeded
@given(TEXTS, st.lists(st.text("ab é语", min_size=1, max_size=3), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_string_with_the_token_that_completes_it(text, stops):
    ids = BYTE_LEVEL.encode(text).ids
    parts, rest = stream(BYTE_LEVEL, ids, stops)
    prefixes = (BYTE_LEVEL.decode(ids[:n]) for n in range(len(ids) + 1))
    count, seen = next(((n, p) for n, p in enumerate(prefixes) if any(s in p for s in stops)), (len(ids), text))
    assert len(parts) == count
    assert "".join(parts) + rest == seen[: min((seen.index(s) for s in stops if s in seen), default=None)]


def test_only_what_could_begin_a_stop_string_is_held_back():
    ids = [BYTE_LEVEL.token_to_id(letter) for letter in "xENxEN"]
    assert stream(BYTE_LEVEL, ids, ["END"]) == (["x", "", "", "ENx", "", ""], "EN")


def test_a_chat_gets_one_start_token_like_a_prompt():
    tokenizer = wrap(SENTENCEPIECE, "{{ bos_token }}{{ messages[0].content }}")
    assert tokenizer.encode_chat([("user", "ab")]).count(0) == tokenizer.encode("ab").count(0) == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('roles must alternate') }}", "alternate"), (None, "no chat template")],
)
def test_a_chat_that_cannot_be_rendered_is_an_invalid_argument(template, message):
    with pytest.raises(InvalidArgument, match=message):
        wrap(SENTENCEPIECE, template).encode_chat([("user", "ab")])
