"""Streamed text against the tokenizer's own decoding of the whole answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_executor.front.text.detokenizer import AnswerStyle, Detokenizer
from gpu_executor.front.text.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level, sentencepiece

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
TEXTS = st.text("ab c\né€语言🦜", max_size=60)


BYTE_LEVEL, SENTENCEPIECE = byte_level(), sentencepiece()
WRAPPED = {backend: Tokenizer(backend) for backend in (BYTE_LEVEL, SENTENCEPIECE)}


def stream(backend, ids, stops=(), hidden=(0,), **style):
    answer = Detokenizer(AnswerStyle(WRAPPED[backend], frozenset(hidden), tuple(stops), **style))
    parts = []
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
    assert "".join(parts) + rest == text
    assert backend is SENTENCEPIECE or not rest


@seeded
@given(st.lists(st.integers(0, 275), max_size=120))
def test_any_tokens_give_the_text_of_decoding_them_together(ids):
    parts, rest = stream(BYTE_LEVEL, ids)
    assert "".join(parts) + rest == BYTE_LEVEL.decode(ids)


@pytest.mark.parametrize("skip_special_tokens", [True, False])
@seeded
@given(st.lists(st.integers(0, 270) | st.integers(255, 263) | st.sampled_from([0, 0xC4, 0xAA]), max_size=31))
def test_a_sentencepiece_chat_answer_is_the_text_of_decoding_it_at_once(skip_special_tokens, ids):
    parts, rest = stream(SENTENCEPIECE, ids, hidden=[0] if skip_special_tokens else [], at_start=True)
    assert "".join(parts) + rest == SENTENCEPIECE.decode(ids, skip_special_tokens)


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


@seeded
@given(st.text("abc", max_size=12), st.lists(st.text("abc", min_size=2, max_size=5), min_size=1, max_size=6))
def test_among_many_stop_strings_the_longest_beginning_is_held_back(text, stops):
    _, rest = stream(BYTE_LEVEL, [BYTE_LEVEL.token_to_id(letter) for letter in text], stops)
    ends = (text[at:] for at in range(len(text) + 1))
    held = next(end for end in ends if any(stop.startswith(end) for stop in stops))
    assert rest == ("" if any(stop in text for stop in stops) else held)


def test_a_stop_string_of_fallback_bytes_ends_the_answer_at_once():
    ids = SENTENCEPIECE.encode("a\n\nb", add_special_tokens=False).ids
    assert stream(SENTENCEPIECE, ids, ["\n"]) == ([" a", ""], "")


def test_a_long_run_of_fallback_bytes_flows():
    parts, rest = stream(SENTENCEPIECE, SENTENCEPIECE.encode("语言" * 20, add_special_tokens=False).ids)
    assert len("".join(parts)) > 30
    assert "".join(parts) + rest == " " + "语言" * 20


def test_no_stop_string_counts_within_min_tokens():
    ids = [BYTE_LEVEL.token_to_id(letter) for letter in "x.y.z."]
    parts, rest = stream(BYTE_LEVEL, ids, ["."], min_tokens=2)
    assert "".join(parts) + rest == "x.y"


@pytest.mark.parametrize("backend", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte-level", "sentencepiece"])
@seeded
@given(TEXTS)
def test_the_bytes_of_the_tokens_add_up_to_the_text(backend, text):
    ids = backend.encode("b\n" + text).ids[len(backend.encode("b\n").ids) :]
    assert b"".join(map(WRAPPED[backend].piece_bytes, ids)) == text.encode()
