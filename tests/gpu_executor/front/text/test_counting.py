"""A text that cannot fit is refused cheaply, and one that fits gets the tokens of the whole text."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from gpu_executor.front.text.counting import has_more_tokens
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.rehearsal import no_rehearsal
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.errors import InvalidArgument
from loradock.formats.profile import RULES, TextProfile, TokenizerChange
from loradock.v1.executor_pb2 import GenerateRequest
from tests.support.front import Reader
from tests.support.tokenizers import byte_level, sentencepiece

LONG_TOKEN = "<" + "é" * 998 + ">"
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}{% endfor %}"
RUNS = st.tuples(
    st.sampled_from(["a", " ", " a", "语言", "\n", LONG_TOKEN, "<left>", "<right>"]), st.sampled_from([1, 17, 20_000])
)


def with_added_tokens(backend):
    backend.add_tokens([LONG_TOKEN, AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    return backend


def handling():
    return TextHandling(Tokenizer(with_added_tokens(byte_level())), 300, {"default": TEMPLATE})


@pytest.mark.parametrize("backend", [with_added_tokens(byte_level()), with_added_tokens(sentencepiece())])
@settings(derandomize=True, deadline=None, database=None, max_examples=settings().max_examples // 10)
@given(st.lists(RUNS, min_size=2, max_size=5))
def test_the_count_is_never_too_high_and_nearly_exact(backend, runs):
    text = "".join(run * min(count, 40_000 // len(run)) for run, count in runs)
    tokens = len(backend.encode(text, add_special_tokens=False))
    assert not has_more_tokens(backend, text, tokens, no_rehearsal)
    assert has_more_tokens(backend, text, tokens - 100, no_rehearsal)


@pytest.mark.parametrize(
    "text", [LONG_TOKEN * 150, "<right>" + " " * 300_000 + "a", "a" + " " * 300_000 + "<left>"], ids=len
)
async def test_a_long_text_that_just_fits_gets_the_tokens_of_the_whole(text):
    base = handling()
    expected = base.tokenizer.backend.encode(text).ids
    assert (await Reader(base, 10_000).read(GenerateRequest(prompt=text))).prompt == expected


@pytest.mark.slow
async def test_control_tokens_are_found_and_counted_across_windows():
    base = handling()
    content = "<s>" * 23_000
    spelt = [base.tokenizer.encode(character)[0] for character in "<s>"]
    expected = base.tokenizer.encode("<s>") + spelt * 23_000
    messages = [{"role": "user", "content": content}]
    assert await Reader(base, len(expected) + 1).chat(messages) == expected
    with pytest.raises(InvalidArgument, match="more tokens than the context"):
        await Reader(base, 60_000).chat(messages)


async def test_a_rule_that_removes_a_long_span_is_not_judged_by_pieces():
    base = handling()
    rules = json.loads(base.tokenizer.backend.to_str())
    rules["normalizer"] = {"type": "Replace", "pattern": {"Regex": r"\([a ]*\)"}, "content": ""}
    change = TokenizerChange(rules={name: rules[name] for name in RULES})
    reader = Reader(base.with_profile(TextProfile(tokenizer=change), base.tokenizer.changed(change)), 10_000)
    job = await reader.read(GenerateRequest(prompt="c(" + "a " * 140_000 + ")"))
    reader.sandboxes.close()
    assert job.prompt == base.tokenizer.encode("c")


REFUSE_LONG_TEXTS = """
import asyncio, re, pathlib
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.v1.executor_pb2 import GenerateRequest
from tests.support.front import Reader
from tests.support.tokenizers import byte_level

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024

async def main():
    reader = Reader(TextHandling(Tokenizer(byte_level()), 300, {"default": "{{ messages[0].content }}"}), 131_072)
    before = peak()
    requests = [GenerateRequest(prompt=text * 1_300_000) for text in ("aaa", "语")]
    requests.append(GenerateRequest(chat={"messages": [{"role": "user", "content": "<s>" * 1_300_000}]}))
    requests.append(GenerateRequest(chat={"messages": [{"role": "user", "content": "a b" * 1_299_999 + "<s>"}]}))
    errors = await asyncio.gather(*map(reader.read, requests), return_exceptions=True)
    print(peak() - before, *{error.reason for error in errors})

asyncio.run(main())
"""


def test_texts_of_4_mb_that_cannot_fit_are_refused_for_under_200_mb_together():
    done = subprocess.run([sys.executable, "-c", REFUSE_LONG_TEXTS], capture_output=True, text=True, check=True)
    growth, *reasons = done.stdout.split()
    assert reasons == ["TOO_LONG"]
    assert int(growth) < 200e6
