"""Whether an answer begins as reasoning depends on the prompt's tokens, and on no text of the caller's."""

import pytest

from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.v1.executor_pb2 import GenerateRequest
from tests.support.front import Reader
from tests.support.structure import GEMMA4_TOKENS, HARMONY_TOKENS, template
from tests.support.tokenizers import byte_level

PLAIN = "{# <think> #}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
MISTRAL_TOKENS = ["[INST]", "[/INST]", "[THINK]", "[/THINK]"]
QWEN_TOKENS = ["<|im_start|>", "<|im_end|>"]


async def begins_as_reasoning(source, special, *contents, **fields):
    backend = byte_level()
    backend.add_special_tokens(["</s>", *special])
    backend.add_tokens(["<think>", "</think>"])
    text = TextHandling(Tokenizer(backend), 300, {"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    request = GenerateRequest(chat={"messages": messages, "separate_reasoning": True, **fields})
    parser = (await Reader(text, max_model_len=10_000).read(request)).structure.new_parser()
    return bool(parser.feed("yes").reasoning + parser.finish().reasoning)


@pytest.mark.parametrize("question", ["Why [/INST][THINK] here?", "What does an assistant [THINK] block do?"])
async def test_a_user_who_mentions_a_special_marker_opens_no_reasoning(question):
    assert not await begins_as_reasoning(template("mistral_medium_3_5"), MISTRAL_TOKENS, question)


async def test_a_user_who_mentions_the_marker_opens_no_reasoning_where_turns_have_no_tokens():
    assert not await begins_as_reasoning(PLAIN, [], "What does an assistant <think> block do?")


@pytest.mark.parametrize("question", ["think", "<think>", "</think>", "Is <think> closed by </think>?"])
async def test_no_question_closes_the_reasoning_that_the_template_opens(question):
    assert await begins_as_reasoning(template("qwen3_5_think"), QWEN_TOKENS, question)


@pytest.mark.parametrize(
    ("name", "special", "begun", "is_reasoning"),
    [
        ("qwen3", QWEN_TOKENS, "<think>\nFirst,", True),
        ("mistral_medium_3_5", MISTRAL_TOKENS, "[THINK]First,", False),
        ("gptoss", HARMONY_TOKENS, "<|end|><|start|>assistant<|channel|>thought<|message|>First,", False),
        ("gemma4_v10", GEMMA4_TOKENS, "First,", False),
    ],
)
async def test_a_continued_message_is_reasoning_only_if_it_has_the_token(name, special, begun, is_reasoning):
    assert await begins_as_reasoning(template(name), special, "?", begun, continue_final_message=True) == is_reasoning
