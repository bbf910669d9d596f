import json
import math
from contextlib import ExitStack

import pytest

from gpu_executor.front.service.admission import QueueLimit
from gpu_executor.front.text.base import read_base_text
from loradock.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from loradock.model_files import ModelFiles
from loradock.v1.executor_pb2 import GenerateRequest
from testkit.models import EOS, VOCAB_SIZE
from tests.support.front import Reader

USER = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def reader(tiny_llama):
    return Reader(read_base_text(ModelFiles(tiny_llama)))


def bare_reader(folder, **generation_config):
    """Of a model that has no tokenizer."""
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": VOCAB_SIZE, "eos_token_id": 1})
    )
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return Reader(read_base_text(ModelFiles(folder)))


def request(**fields):
    has_input = fields.keys() & {"prompt", "prompt_ids", "chat"}
    return GenerateRequest(**fields if has_input else {"prompt_ids": {"ids": [5, 6, 7]}} | fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": math.nan}, "temperature must be from 0 to 100, not nan"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.inf}, "temperature"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"min_p": math.nan}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": 3}, "presence_penalty must be from -2 to 2"),
        ({"frequency_penalty": -math.inf}, "frequency_penalty"),
        ({"top_logprobs": 21}, "from 0 to 20"),
        ({"n": 0}, "n must be from 1 to 64"),
        ({"n": 2**32 - 1}, "n must be from 1 to 64"),
        ({"max_tokens": 0}, "max_tokens must be from 1 to 97"),
        ({"max_tokens": 98}, "context of 100 tokens. Ask for at most 97"),
        ({"stop": [""]}, "from 1 to 256"),
        ({"stop": ["x" * 257]}, "from 1 to 256"),
        ({"stop": ["x"] * 33}, "from 0 to 32"),
        ({"stop_token_ids": [VOCAB_SIZE]}, "ends at 271"),
        ({"stop_token_ids": [1] * 257}, "from 0 to 256"),
        ({"prompt": ""}, "empty"),
        ({"prompt_ids": {}}, "empty"),
        ({"chat": {}}, "empty"),
        ({"chat": {"messages": [{"content": "hi"}]}}, "role"),
        ({"chat": {"messages": [{}] * 4097}}, "from 1 to 4096"),
        ({"prompt_ids": {"ids": [1, VOCAB_SIZE]}}, "token id 272"),
        ({"prompt_ids": {"ids": [1] * 100}}, "100 tokens"),
        ({"prompt": "x" * 2000}, "2000 tokens"),
        ({"prompt": "é" * 2000}, "4000 bytes, and the limit is 3200"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens must be from 0 to 8"),
        ({"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias has the token id 272"),
        ({"logit_bias": {1: math.nan}}, "from -100 to 100"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "from 0 to 1024"),
        ({"default_temperature": -1}, "default_temperature"),
        ({"chat": {"messages": [USER], "template_kwargs": "[]"}}, "must be a JSON object"),
        ({"chat": {"messages": [USER], "template_kwargs": '{"messages": []}'}}, "cannot set messages"),
        ({"chat": {"messages": [USER], "tool_choice": "TOOL_CHOICE_REQUIRED"}}, "has no tools"),
        ({"chat": {"messages": [USER], "tools": ['{"function": {"name": "f"}}']}}, "never reads `tools`"),
        ({"chat": {"messages": [USER], "continue_final_message": True, "add_generation_prompt": True}}, "exclude"),
    ],
)
async def test_an_impossible_request_is_refused_with_its_limit(reader, fields, message):
    with pytest.raises(InvalidArgument, match=message):
        await reader.read(request(**fields))


async def test_unset_fields_mean_greedy_until_the_context_is_full(reader):
    (sampling,) = (await reader.read(request())).samples
    assert (sampling.temperature, sampling.top_k, sampling.max_tokens, sampling.stop_token_ids) == (0, 0, 97, {EOS})


async def test_values_that_leave_one_token_to_sample_are_greedy(reader):
    for fields in {"temperature": 1e-30}, {"temperature": 1, "top_p": 0}:
        assert (await reader.read(request(**fields))).samples[0].temperature == 0


async def test_a_special_token_as_a_stop_string_stops_too(reader):
    assert (await reader.read(request(stop=["<s>"], ignore_eos=True))).samples[0].stop_token_ids == {257}


async def test_samples_have_seeds_of_their_own_that_follow_from_the_request(reader):
    async def seeds(**fields):
        return [sampling.seed for sampling in (await reader.read(request(n=4, **fields))).samples]

    assert await seeds(seed=7) == await seeds(seed=7)
    assert (await seeds(seed=7))[0] == 7
    assert len({*await seeds(seed=7), *await seeds(seed=8), *await seeds(), *await seeds()}) == 16


async def test_generation_config_gives_the_defaults_and_the_request_overrides_them(tmp_path):
    config = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": None, "eos_token_id": [2, 3]}
    reader = bare_reader(tmp_path, **config, repetition_penalty=1.1)
    (sampling,) = (await reader.read(request())).samples
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty) == (0.6, 20, 0.9, 1.1)
    assert sampling.stop_token_ids == {1, 2, 3}
    (sampling,) = (await reader.read(request(temperature=1, top_k=0, ignore_eos=True))).samples
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.stop_token_ids) == (1, 0, 0.9, set())


async def test_a_temperature_without_do_sample_is_greedy_as_in_transformers(tmp_path):
    assert (await bare_reader(tmp_path, temperature=0.6).read(request())).samples[0].temperature == 0


@pytest.mark.parametrize(
    ("config", "temperature"), [({}, 0.9), ({"do_sample": False}, 0), ({"do_sample": True, "temperature": 0.6}, 0.6)]
)
async def test_the_default_temperature_counts_only_where_the_model_names_none(tmp_path, config, temperature):
    job = await bare_reader(tmp_path, **config).read(request(default_temperature=0.9))
    assert job.samples[0].temperature == temperature


def test_a_setting_that_is_not_applied_is_named_in_a_warning(tmp_path, caplog):
    bare_reader(tmp_path, num_beams=4, no_repeat_ngram_size=0, use_cache=False)
    assert [record.keys for record in caplog.records] == [("num_beams",)]


def test_a_nonsensical_default_stops_the_start(tmp_path):
    with pytest.raises(FailedPrecondition, match=r"generation_config\.json.*top_p"):
        bare_reader(tmp_path, top_p="high")


async def test_a_model_without_a_tokenizer_takes_ids_only(tmp_path):
    for fields in {"prompt": "hi"}, {"stop": ["x"]}, {"chat": {"messages": [{"role": "user"}]}}:
        with pytest.raises(InvalidArgument, match="no tokenizer"):
            await bare_reader(tmp_path).read(request(**fields))


def test_admission_counts_samples_for_each_tenant_and_for_all():
    queue = QueueLimit(5, 3)
    with queue.hold("a", 3):
        with pytest.raises(ResourceExhausted, match="--max-tenant-requests"), queue.hold("a", 1):
            pass
        with queue.hold("b", 2), pytest.raises(ResourceExhausted, match="--max-queue"), queue.hold("b", 1):
            pass
    with pytest.raises(InvalidArgument, match="from 1 to 3"), queue.hold("a", 4):
        pass
    assert queue.open == 0


def test_a_tenant_that_fills_the_queue_keeps_no_other_from_its_quota():
    queue = QueueLimit(12, None)
    with ExitStack() as stack:

        def fill(tenant):
            before = queue.open
            with pytest.raises(ResourceExhausted, match="--max-queue"):
                for _ in range(100):
                    stack.enter_context(queue.hold(tenant, 1))
            return queue.open - before

        assert [fill(tenant) for tenant in "abacde"] == [12, 6, 0, 4, 2, 0]
        assert queue.open == 2 * 12
