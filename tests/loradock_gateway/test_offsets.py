"""Each token's offset against where its bytes stand in the text."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loradock_gateway.offsets import TextOffsets


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(text=st.text("ab é雪降🦙", min_size=1, max_size=20), cuts=st.sets(st.integers(1, 80)), lag=st.integers(0, 3))
def test_each_token_has_the_offset_of_the_character_that_it_begins_in(text, cuts, lag):
    data = text.encode()
    spans = list(itertools.pairwise([0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]))
    tokens = [data[start:end] for start, end in spans]
    expected = [len(data[:start].decode(errors="ignore")) for start, _ in spans]
    assert TextOffsets().add(text, tokens) == expected

    offsets = TextOffsets()
    streamed = []
    sent = 0
    for token, (_, end) in zip(tokens, spans, strict=True):
        certain = max(len(data[:end].decode(errors="ignore")) - lag, sent)
        streamed += offsets.add(text[sent:certain], [token])
        sent = certain
    assert streamed == expected


@pytest.mark.parametrize(
    ("text", "tokens", "expected"),
    [
        ("Snow falls", [b"<s>", b" Snow", b" falls"], [0, 0, 4]),
        ("a b", [b"a", b"<|im_start|>", b" b", b"</s>"], [0, 1, 1, 3]),
        ("a\ufffd b", [b"a", b"\x9b", b" b"], [0, 1, 2]),
        ("cafe\u0301 au lait", [b"caf", "é".encode(), b" au", b" lait"], [0, 3, 5, 8]),
    ],
)
def test_tokens_that_the_text_lacks_or_spells_otherwise_move_no_other(text, tokens, expected):
    assert TextOffsets().add(text, tokens) == expected
