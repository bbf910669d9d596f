"""Published models in fp32, through upload and gRPC, against transformers with PEFT."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from testkit.models import Reference, make_adapter
from testkit.stack import Serve
from tests.support.merging import merged

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXAMPLES = {name: Path(__file__).parents[2] / "examples/adapters" / name for name in ("json", "pirate", "shouting")}
GREEDY = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}


def chat(question):
    return [{"role": "user", "content": question}]


@cache
def tokenizer_of(model):
    return AutoTokenizer.from_pretrained(model)


def chat_ids(model, question):
    return tokenizer_of(model).apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def client():
    server = Serve(SMOLLM, dtype="float32", cuda_graphs=True, max_slots=2)
    server.env["OMP_NUM_THREADS"] = "2"
    with server, server.client() as client:
        yield client


@pytest.fixture(scope="module")
def references():
    return {name: Reference(SMOLLM, EXAMPLES.get(name)) for name in (None, *EXAMPLES)}


def test_alone_and_in_mixed_batches_with_more_adapters_than_slots(client, references):
    for name, folder in EXAMPLES.items():
        client.upload(name, folder)

    def ask(request):
        return client.generate(chat(request[1]), adapter=request[0], **GREEDY)

    alone = [(name, "Why is the sky blue?") for name in references]
    mixed = [(name, question) for question in ("Name a fruit.", "How do bees make honey?") for name in references]
    with ThreadPoolExecutor(len(mixed)) as threads:
        answers = [*map(ask, alone), *threads.map(ask, mixed)]
    for (name, question), answer in zip(alone + mixed, answers, strict=True):
        references[name].assert_greedy(chat_ids(SMOLLM, question), answer.token_ids, answer.logprobs)
    assert len({answer.text for answer in answers[: len(alone)]}) == len(alone)
    assert client.status().executor.evictions >= 2


@pytest.mark.parametrize("name", EXAMPLES)
def test_fp8_stays_within_a_kl_of_1e_4(name, client, references, tmp_path):
    """The server returns only the likeliest tokens, so the KL is that of the stored weights, which it must equal."""
    client.upload(f"{name}-fp8", EXAMPLES[name], fp8=True)
    assert client.pull(f"{name}-fp8", tmp_path / "packed").dtype == "float8_e4m3"
    narrow, divergences = merged(SMOLLM, (tmp_path / "packed").read_bytes()), []
    for question in ("What do owls eat?", "Who wrote Hamlet?"):
        prompt, answer = chat_ids(SMOLLM, question), client.generate(chat(question), adapter=f"{name}-fp8", **GREEDY)
        narrow.assert_greedy(prompt, answer.token_ids, answer.logprobs)
        exact, rounded = (model.logprobs(prompt + list(answer.token_ids)) for model in (references[name], narrow))
        divergences += (exact.exp() * (exact - rounded)).sum(1)[len(prompt) - 1 :].tolist()
    assert sum(divergences) / len(divergences) < 1e-4


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_granite_moe_with_an_expert_adapter(tmp_path):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapter = make_adapter(tmp_path, GRANITE, r=4, lora_alpha=4, std=0.02, **targets)
    question, sizes = "Why is the sky blue?", {"pool_size": "1GiB", "host_cache_size": "1GiB"}
    with (
        Serve(GRANITE, dtype="float32", cuda_graphs=True, **sizes) as server,
        server.client() as client,
        ThreadPoolExecutor() as threads,
    ):
        client.upload("experts", adapter)
        adapted, base = threads.map(lambda a: client.generate(chat(question), adapter=a, **GREEDY), ("experts", None))
    assert adapted.logprobs != pytest.approx(base.logprobs, abs=0.01)
    for answer, folder in ((adapted, adapter), (base, None)):
        Reference(GRANITE, folder).assert_greedy(chat_ids(GRANITE, question), answer.token_ids, answer.logprobs)
