"""Classify, Embed, Rerank and Choose through a real server, on adapters that their trainers saved."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from loradock.client import AsyncClient
from loradock.errors import DeadlineExceeded, FailedPrecondition, InvalidArgument, NotFound
from loradock.rpc import open_channel
from loradock.serving.keys import add_key
from loradock.v1 import executor_pb2 as pb
from loradock.v1.executor_pb2_grpc import ExecutorServiceStub
from testkit.heads import HeadReference, make_head_adapter, make_sentence_model, randomize
from testkit.models import EOS, Reference
from testkit.stack import Serve, eventually
from tests.support.trained_heads import (
    LABELS,
    TICKETS,
    train_classifier,
    train_reward_model,
    train_sentence_model,
)

TEXTS = [*TICKETS, "Ünïcode ✓", "A long complaint. " * 12]
CHAT = [{"role": "user", "content": "Help!"}, {"role": "assistant", "content": "Sorry!"}]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


@torch.no_grad()
def logits_of(model, ids):
    return model(input_ids=torch.tensor([list(ids)])).logits[0]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys.json"
    return file, {tenant: add_key(file, tenant, ["admin"])[1] for tenant in ("main", "other")}


@pytest.fixture(scope="module")
def server(tiny_llama, keys):
    flags = {"max_step_tokens": 64, "max_batch": 8, "max_queue": 16, "max_slots": 3, "usage_interval": 0.1}
    with Serve(tiny_llama, keys_file=keys[0], dtype="float32", **flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(server, keys, tiny_adapters):
    with server.client(api_key=keys[1]["main"]) as client:
        client.upload("chat", tiny_adapters["a"])
        yield client


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("trained")


@pytest.fixture(scope="module")
def router(client, tiny_llama, folders):
    model = train_classifier(tiny_llama, folders / "router")
    client.upload("router", folders / "router", class_names=LABELS)
    return model


@pytest.fixture(scope="module")
def reward(client, tiny_llama, folders):
    model = train_reward_model(tiny_llama, folders / "reward")
    client.upload("reward", folders / "reward")
    return model


@pytest.fixture(scope="module")
def search(client, tiny_llama, folders):
    model = train_sentence_model(tiny_llama, folders / "search", pooling="mean", include_prompt=False)
    client.upload("search", folders / "search")
    return model


def test_a_classifier_gives_its_trainers_logits_for_text_ids_and_chats(client, router, tokenizer):
    expected = torch.stack([logits_of(router, tokenizer.encode(text)) for text in TEXTS])
    many = client.classify(TEXTS, adapter="router")
    assert_close(many.logits, expected)
    assert_close(many.probabilities, expected.softmax(-1))
    assert (many.labels, many.label) == (LABELS, tuple(LABELS[n] for n in expected.argmax(-1)))
    assert many.usage.prompt_tokens == sum(len(tokenizer.encode(text)) for text in TEXTS)
    version = client.resolve("router")
    assert (many.adapter_name, many.adapter_digest, version.task) == ("router", version.digest, "classify")
    assert_close(client.classify(TEXTS[0], adapter="router").logits, expected[0])
    assert_close(client.classify(np.array(tokenizer.encode(TEXTS[0])), adapter="router").logits, expected[0])
    ids = tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert_close(client.classify([CHAT, ids], adapter="router").logits, [logits_of(router, ids)] * 2)
    pair = tokenizer(TEXTS[0], TEXTS[1])["input_ids"]
    assert_close(client.classify(TEXTS[1], query=TEXTS[0], adapter="router").logits, logits_of(router, pair))


@pytest.mark.parametrize("ids", [[5, 6, EOS, EOS], [5, EOS, 6], [EOS, EOS]], ids=str)
def test_a_classifier_reads_the_last_token_that_is_not_its_pad_token(client, router, ids):
    assert_close(client.classify(ids, adapter="router").logits, logits_of(router, ids))


def test_a_reward_model_scores_a_chat_as_trl_does(client, reward, tokenizer):
    expected = logits_of(reward, tokenizer.apply_chat_template(CHAT)["input_ids"])
    found = client.classify(CHAT, adapter="reward")
    assert_close(found.logits, expected)
    assert_close(found.probabilities, expected.sigmoid())


def test_a_token_classifier_labels_every_token(client, tiny_llama, tokenizer, tmp_path):
    model = train_classifier(tiny_llama, tmp_path, "TOKEN_CLS")
    model.config.id2label = dict(enumerate(LABELS))
    model.config.save_pretrained(tmp_path)
    client.upload("tagger", tmp_path)
    found = client.classify([TEXTS[0], TEXTS[-1]], adapter="tagger")
    for index, text in enumerate((TEXTS[0], TEXTS[-1])):
        expected = logits_of(model, tokenizer.encode(text))
        assert_close(found.logits[index], expected)
        assert found.label[index] == tuple(LABELS[n] for n in expected.argmax(-1))
        assert "".join(found.token_texts[index]) == text


def test_vectors_equal_those_of_sentence_transformers_with_each_prompt(client, search):
    assert_close(client.embed(TEXTS, adapter="search").vectors, search.encode(TEXTS))
    assert_close(client.embed(TEXTS, adapter="search", prompt_name="query").vectors, search.encode_query(TEXTS))
    assert_close(client.embed("Hi", adapter="search", instruction="Say: ").vector, search.encode("Hi", prompt="Say: "))
    short = search.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    assert_close(client.embed(TEXTS, adapter="search", dimensions=8).vectors, short)


def test_a_folder_that_sends_texts_through_the_chat_template_is_followed_and_cut_alike(client, tiny_llama, tmp_path):
    settings = {"prompts": {"task": "Find it."}, "default_prompt_name": "task", "truncate_dim": 40}
    model = make_sentence_model(tiny_llama, chat=True, **settings)
    model.max_seq_length = 60
    model.save(str(tmp_path / "saved"), create_model_card=False)
    client.upload("templated", shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "saved"))
    assert_close(client.embed(TEXTS[:4], adapter="templated").vectors, model.encode(TEXTS[:4]))
    assert_close(client.embed(CHAT, adapter="templated").vector, model.encode([CHAT])[0])
    with pytest.raises(InvalidArgument, match=r"Input 4: It has \d+ tokens, and the adapter was trained for 60"):
        client.embed(TEXTS, adapter="templated")
    assert_close(client.embed(TEXTS, adapter="templated", truncate_prompt_tokens=-1).vectors, model.encode(TEXTS))


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_pefts_feature_extraction_is_pooled_as_the_upload_says(client, tiny_llama, tokenizer, tmp_path, pooling):
    make_head_adapter(tmp_path, tiny_llama, "FEATURE_EXTRACTION")
    client.upload("plain", tmp_path, pooling=pooling)
    hidden = HeadReference(tiny_llama, tmp_path)(tokenizer.encode(TEXTS[-1]))
    expected = hidden[-1] if pooling == "last" else hidden.mean(0)
    assert_close(client.embed(TEXTS[-1], adapter="plain", normalize=False).vector, expected)
    assert_close(client.embed(TEXTS[-1], adapter="plain").vector, expected / np.linalg.norm(expected))


def test_reranking_takes_an_embedding_adapters_cosines(client, search):
    expected = search.similarity(search.encode_query(["money"]), search.encode_document(TEXTS))[0]
    ranking = client.rerank("money", TEXTS, adapter="search")
    assert_close(ranking.scores, expected)
    assert ranking.order == tuple(expected.argsort(descending=True).tolist())


@pytest.mark.parametrize("task", ["sequence-classification", "text-generation"])
def test_reranking_gives_a_cross_encoders_scores(client, tiny_llama, tmp_path, task):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    torch.manual_seed(0)
    decoder = Transformer(str(tiny_llama), transformer_task=task)
    decoder.tokenizer.pad_token = decoder.tokenizer.eos_token
    decoder.config.pad_token_id = EOS
    by_tokens = task == "text-generation"
    model = CrossEncoder(modules=[decoder, LogitScore(88, 77)] if by_tokens else [decoder], device="cpu")
    model.add_adapter(LoraConfig(target_modules=["v_proj"], modules_to_save=None if by_tokens else ["score"]))
    randomize(model)
    model.save(str(tmp_path), create_model_card=False)
    client.upload("reranker", tmp_path)
    expected = model.predict([("money", text) for text in TEXTS], batch_size=1)
    assert_close(client.rerank("money", TEXTS, adapter="reranker").scores, expected)


@pytest.mark.parametrize("longest", [31, 32])
def test_a_pair_that_is_cut_loses_from_its_longer_text_as_in_transformers(client, router, tokenizer, longest):
    lengths = [(40, 5), (5, 40), (20, 20), (20, 25), (25, 20), (15, 20), (20, 15)]
    queries, documents = zip(*((TEXTS[-1][:one], TEXTS[-1][3 : 3 + other]) for one, other in lengths), strict=True)
    cut = tokenizer(queries, documents, truncation=True, max_length=longest)["input_ids"]
    found = client.classify(documents, query=queries, adapter="router", truncate_prompt_tokens=longest)
    assert_close(found.logits, [logits_of(router, ids) for ids in cut])


def test_a_chat_is_not_cut_so_far_that_its_last_message_is_gone(client, reward):
    chat = [{"role": "user", "content": TEXTS[-1]}, CHAT[1]]
    with pytest.raises(InvalidArgument, match="nothing would be left of that in 100"):
        client.classify(chat, adapter="reward", truncate_prompt_tokens=100)


@pytest.mark.parametrize("name", ["gemma3", "llama3_1"])
def test_labels_follow_the_line_breaks_of_a_template_that_trims_messages(
    client, tiny_llama, tiny_adapters, tmp_path, name
):
    template = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / name)
    (folder / "chat_template.jinja").write_text(template)
    client.upload(name, folder)
    chat = [{"role": "user", "content": "Is it so?"}]
    prompt = list(client.tokenize(chat, adapter=name).token_ids)
    reference = Reference(tiny_llama, tiny_adapters["a"])
    expected = [reference.prompt_logprobs([*prompt, *client.tokenize(label).token_ids[-1:]])[-1] for label in "YN"]
    assert_close(client.choose(chat, {"": ("Y", "N")}, adapter=name).answers[0].logprobs, expected)


def test_choosing_gives_each_labels_probability_and_runs_the_chat_once(client, server, tiny_llama, tiny_adapters):
    reference = Reference(tiny_llama, tiny_adapters["a"])
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    questions = {"Which team?": LABELS, "How urgent?": ("1", "10", "2", "</s>")}
    decision = client.choose(TEXTS[-1], questions, adapter="chat", cache_salt="first")
    for (text, labels), answer in zip(questions.items(), decision.answers, strict=True):
        chat = [{"role": "user", "content": content} for content in (TEXTS[-1], text)]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        spelt = [tokenizer.encode(f" {label}", split_special_tokens=True) for label in labels]
        starts = (
            torch.stack([reference.prompt_logprobs(prompt + ids)[-len(ids) :].sum() for ids in spelt]).double().exp()
        )
        if "10" in labels:
            starts[0] -= starts[1]
        assert_close(answer.logprobs, starts.log())
        assert_close(answer.probabilities, starts / starts.sum())
        assert answer.label == labels[starts.argmax()]
    assert decision.usage.cached_tokens >= len(TEXTS[-1]) // 16 * 16
    assert (decision.usage.completion_tokens, decision.adapter_version) == (0, 1)


def test_all_kinds_share_three_slots_with_generation(client, router, reward, search, tiny_llama, tiny_adapters):
    calls = [
        lambda: client.classify(TEXTS[:3], adapter="router").logits,
        lambda: client.classify(CHAT, adapter="reward").logits,
        lambda: client.embed(TEXTS[3:], adapter="search").vectors,
        lambda: client.choose("Hi", {"": ("yes", "no")}).answers[0].logprobs,
    ]
    alone = [call() for call in calls]
    with ThreadPoolExecutor(len(calls) + 1) as threads:
        generation = threads.submit(client.generate, [1, 2, 3], adapter="chat", max_tokens=60, ignore_eos=True)
        for call_results, expected in zip(
            threads.map(lambda call: [call() for _ in range(4)], calls), alone, strict=True
        ):
            assert_close(call_results, [expected] * 4)
    answer = generation.result()
    Reference(tiny_llama, tiny_adapters["a"]).assert_greedy([1, 2, 3], answer.token_ids, answer.logprobs)
    eventually(lambda: client.status().executor.kv_used_pages == 0)


def test_a_call_may_have_more_inputs_than_the_queue_holds(client, server, keys, router):
    async def classify():
        async with AsyncClient(server.address, api_key=keys[1]["main"]) as other:
            return await other.classify(TEXTS[:3] * 40, adapter="router")

    assert_close(asyncio.run(classify()).logits, client.classify(TEXTS[:3], adapter="router").logits * 40)


def test_a_call_with_many_inputs_leaves_room_for_its_tenants_chats(client, server, router):
    with ThreadPoolExecutor() as threads:
        with server.engine_frozen():
            calls = [threads.submit(client.generate, [1, 2], max_tokens=1)]
            eventually(lambda: server.metrics()["loradock_open_requests"] == 1)
            calls.append(threads.submit(client.classify, TEXTS[:1] * 100, adapter="router"))
            eventually(lambda: server.metrics()["loradock_open_requests"] == 12)  # half of the other 23
            calls.append(threads.submit(client.generate, [1, 2], max_tokens=1))
            eventually(lambda: server.metrics()["loradock_open_requests"] == 13)
        first, many, second = (call.result() for call in calls)
    assert (len(first.token_ids), len(many.logits), len(second.token_ids)) == (1, 100, 1)


def test_a_call_that_times_out_leaves_nothing_behind(client, server, router):
    with server.engine_frozen(), pytest.raises(DeadlineExceeded):
        client.classify(TEXTS * 20, adapter="router", timeout=0.5)
    eventually(lambda: server.metrics()["loradock_open_requests"] == 0)
    assert client.classify("Hi", adapter="router").label in LABELS
    eventually(lambda: (status := client.status().executor).kv_used_pages == status.queued_requests == 0)


@pytest.mark.parametrize(
    ("call", "reason", "cause"),
    [
        (lambda c: c.generate("Hi", adapter="router"), "WRONG_TASK", "is a classifier, and this call needs a text"),
        (lambda c: c.generate("Hi", adapter="search"), "WRONG_TASK", "is an embedding adapter"),
        (lambda c: c.choose("Hi", {"": ("a", "b")}, adapter="router"), "WRONG_TASK", "is a classifier"),
        (lambda c: c.classify("Hi", adapter="chat"), "WRONG_TASK", "is a text generator"),
        (lambda c: c.embed("Hi", adapter=""), "WRONG_TASK", "The base model is"),
        (lambda c: c.embed("Hi", adapter="router"), "WRONG_TASK", "needs an embedding adapter"),
        (lambda c: c.rerank("Hi", ["Ho"], adapter="router"), "WRONG_TASK", "has 3 labels"),
        (lambda c: c.classify([], adapter="router"), "OUT_OF_RANGE", "from 1 to 2,048 inputs"),
        (lambda c: c.classify(["a"] * 2049, adapter="router"), "OUT_OF_RANGE", "not 2,049"),
        (lambda c: c.classify(["a", ""], adapter="router"), "EMPTY_PROMPT", "Input 1: It is empty"),
        (lambda c: c.classify([[1], [9999]], adapter="router"), "BAD_TOKEN_ID", "Input 1"),
        (lambda c: c.classify([1] * 1025, adapter="router"), "TOO_LONG", "the context holds 1024"),
        (lambda c: c.classify([[1] * 1024] * 1025, adapter="router"), "TOO_LONG", "tokens together"),
        (lambda c: c.classify("a", adapter="router", truncate_prompt_tokens=2000), "OUT_OF_RANGE", "to 1024"),
        (lambda c: c.embed("a", adapter="search", dimensions=25), "OUT_OF_RANGE", "from 1 to 24"),
        (lambda c: c.embed("a", adapter="search", prompt_name="x"), "BAD_PROMPT", "'document', 'query'"),
        (lambda c: c.embed([1], adapter="search", prompt_name="query"), "BAD_PROMPT", "before token ids"),
        (lambda c: c.choose("Hi", {"": ("a", "a")}), "BAD_LABEL", "which all differ"),
        (lambda c: c.choose("Hi", {"": ("a", " b")}), "BAD_LABEL", "no white space"),
        (lambda c: c.choose("Hi", {}), "OUT_OF_RANGE", "needs a question"),
        (lambda c: c.choose("Hi" * 600, {"": ("a", "b")}), "TOO_LONG", "Question 0"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(client, router, search, call, reason, cause):
    with pytest.raises(InvalidArgument, match=cause) as caught:
        call(client)
    assert caught.value.reason == reason


def test_an_input_may_fill_the_whole_context(client, router):
    ids = [n % 250 for n in range(1024)]
    assert_close(client.classify(ids, adapter="router").logits, logits_of(router, ids))


def test_a_plain_grpc_client_gets_the_same_logits(client, server, keys, router):
    request = pb.ClassifyRequest(adapter="router", inputs=[pb.Input(text=TEXTS[0]), pb.Input()])
    metadata = [("authorization", f"Bearer {keys[1]['main']}")]
    with open_channel(server.address) as channel:
        with pytest.raises(grpc.RpcError, match="Input 1: It is empty"):
            ExecutorServiceStub(channel).Classify(request, metadata=metadata)
        del request.inputs[1]
        reply = ExecutorServiceStub(channel).Classify(request, metadata=metadata)
    assert_close(reply.results[0].logits, client.classify(TEXTS[0], adapter="router").logits)


def test_a_classifier_is_a_version_like_any_other(client, server, keys, tiny_llama, tmp_path):
    folders = [make_head_adapter(tmp_path / str(seed), tiny_llama, seed=seed, labels=2 + seed) for seed in (0, 1)]
    client.upload("versioned", folders[0])
    client.upload("versioned", folders[1], promote=False)
    client.pin("versioned")
    client.set_canary("versioned@2", 0.5)
    answers = [client.classify([[1, 2], [3]], adapter="versioned", canary_key=str(key)) for key in range(12)]
    assert {(answer.adapter_version, len(answer.labels)) for answer in answers} == {(1, 2), (2, 3)}
    client.unpin("versioned")

    def counted():
        records = client.usage(adapter="versioned").records
        return sum(record.requests for record in records), sum(record.prompt_tokens for record in records)

    eventually(lambda: counted() == (12, 36))
    with server.client(api_key=keys[1]["other"]) as other, pytest.raises(NotFound):
        other.classify("Hi", adapter="versioned")


def test_an_embedding_adapter_cannot_have_a_canary(client, search, folders, tiny_llama, tmp_path):
    client.upload(
        "search", make_head_adapter(tmp_path, tiny_llama, "FEATURE_EXTRACTION"), pooling="last", promote=False
    )
    with pytest.raises(FailedPrecondition, match="vectors of two versions cannot be compared"):
        client.set_canary("search@2", 0.1)


def test_exports_load_in_their_own_libraries_and_originals_come_back_whole(
    client, search, folders, tiny_llama, tmp_path
):
    from sentence_transformers import SentenceTransformer

    client.export("search@1", tmp_path / "applied")
    config = json.loads((tmp_path / "applied/adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(tiny_llama)  # an export names a local base only by its id
    (tmp_path / "applied/adapter_config.json").write_text(json.dumps(config))
    exported = SentenceTransformer(str(tmp_path / "applied"), device="cpu")
    assert_close(exported.encode_query(TEXTS), search.encode_query(TEXTS))
    client.export("search@1", tmp_path / "original", original=True)
    for name in ("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        assert (tmp_path / "original" / name).read_bytes() == (folders / "search" / name).read_bytes()
