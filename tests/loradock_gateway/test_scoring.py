"""The routes that embed, classify and score, before a real server, against transformers with PEFT."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from loradock_gateway import unserved
from testkit.clients import Gateway
from testkit.heads import HeadReference, make_head_adapter
from testkit.stack import Serve, eventually
from tests.support.plain_http import http_client, json_of

TEXTS = ["Where is my parcel?", "Ünïcode ✓", "I was charged twice."]  # model-written
CHAT = [{"role": "user", "content": "Help!"}, {"role": "assistant", "content": "Sorry!"}]
LABELS = ["billing", "shipping", "other"]
ADAPTERS = {  # each one's task, its number of labels, and how it is uploaded
    "search": ("FEATURE_EXTRACTION", 0, {"pooling": "mean"}),
    "router": ("SEQ_CLS", 3, {"class_names": LABELS}),
    "ranker": ("SEQ_CLS", 1, {}),
    "tagger": ("TOKEN_CLS", 3, {"class_names": LABELS}),
}
REQUESTS = {
    "/v1/embeddings": {"model": "search", "input": TEXTS},
    "/classify": {"model": "router", "input": TEXTS},
    "/pooling": {"model": "tagger", "input": TEXTS},
    "/score": {"model": "ranker", "queries": "Hi", "documents": TEXTS},
    "/v1/rerank": {"model": "ranker", "query": "Hi", "documents": TEXTS},
}

# Every optional field of vLLM's requests, at its default.
SHARED_DEFAULTS = {"request_id": "any", "priority": 0} | dict.fromkeys(
    ["user", "truncate_prompt_tokens", "padding", "truncation_side", "mm_processor_kwargs", "cache_salt"]
)
SHARED_DEFAULTS |= dict.fromkeys(["use_activation", "chat_template_kwargs"])
INPUT_DEFAULTS = {"add_special_tokens": True, "add_generation_prompt": False, "continue_final_message": False}
INPUT_DEFAULTS |= dict.fromkeys(["chat_template", "media_io_kwargs"])
VECTOR_DEFAULTS = {"encoding_format": "float", "embed_dtype": "float32", "endianness": "native", "dimensions": None}
PAIR_DEFAULTS = {"max_tokens_per_query": 0, "max_tokens_per_doc": 0, "instruction": None}
DEFAULTS = {
    "/v1/embeddings": INPUT_DEFAULTS | VECTOR_DEFAULTS,
    "/classify": INPUT_DEFAULTS,
    "/pooling": INPUT_DEFAULTS | VECTOR_DEFAULTS | {"task": None},
    "/score": PAIR_DEFAULTS,
    "/v1/rerank": PAIR_DEFAULTS | {"top_n": 0},
}


def assert_close(found, expected, tolerance=1e-3):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def unit(vector):
    return vector / np.linalg.norm(vector)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny_llama):
    return {
        name: make_head_adapter(tmp_path_factory.mktemp(name), tiny_llama, task, labels=labels, seed=seed)
        for seed, (name, (task, labels, _)) in enumerate(ADAPTERS.items())
    }


@pytest.fixture(scope="module")
def server(tiny_llama):
    with Serve(tiny_llama, dtype="float32") as server:
        yield server


@pytest.fixture(scope="module")
def client(server, folders):
    with server.client() as client:
        for name, (_, _, options) in ADAPTERS.items():
            client.upload(name, folders[name], **options)
        yield client


@pytest.fixture(scope="module")
def gateway(server, client):
    with Gateway(server.address) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def api(gateway):
    with gateway.openai("any") as api:
        yield api


@pytest.fixture(scope="module")
def http(gateway):
    with http_client(gateway) as http:
        yield http


@pytest.fixture
def post(http):
    return lambda path, status=200, **body: json_of(http.post(path, json=body), status)


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama)


@pytest.fixture(scope="module")
def reference(tiny_llama, folders, tokenizer):
    """Returns an adapter's logits, or its vector before normalising, for a text or for token ids."""
    models = {name: HeadReference(tiny_llama, folders[name], labels) for name, (_, labels, _) in ADAPTERS.items()}

    def reference(name, prompt):
        output = models[name](tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
        return output.mean(0) if name == "search" else output

    return reference


def test_openais_sdk_gets_vectors_for_each_form_of_input(api, reference, tokenizer):
    ids = [tokenizer.encode(text) for text in TEXTS]
    expected = [unit(reference("search", text)) for text in TEXTS]
    for given, count in ((TEXTS, 3), (TEXTS[0], 1)):
        for encoding in ({}, {"encoding_format": "float"}):
            reply = api.embeddings.create(model="search", input=given, user="me", **encoding)
            assert_close([item.embedding for item in reply.data], expected[:count])
            assert [item.index for item in reply.data] == list(range(count))
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids[:count]))


def test_token_ids_get_vectors_only_from_pooling_since_openais_clients_send_their_own(post, reference, tokenizer):
    ids = [tokenizer.encode(text) for text in TEXTS]
    for given, texts in ((ids, TEXTS), (ids[0], TEXTS[:1])):
        refusal = post("/v1/embeddings", 400, model="search", input=given)["error"]
        assert refusal["param"] == "input" and "check_embedding_ctx_length=False" in refusal["message"]
        found = post("/pooling", model="search", input=given)["data"]
        assert_close([item["data"] for item in found], [unit(reference("search", text)) for text in texts])


def test_the_options_of_an_embedding_are_applied(api, reference, tokenizer):
    whole = reference("search", "Hello")
    for options, expected in (
        ({"dimensions": 8}, unit(whole[:8])),
        ({"use_activation": False}, whole),
        ({"normalize": False}, whole),
        ({"instruction": "Say: "}, unit(reference("search", "Say: Hello"))),
        ({"truncate_prompt_tokens": 3}, unit(reference("search", tokenizer.encode("Hello")[:3]))),
    ):
        assert_close(
            api.embeddings.create(model="search", input="Hello", extra_body=options).data[0].embedding, expected
        )
    with pytest.raises(openai.BadRequestError, match="no prompt 'query'"):
        api.embeddings.create(model="search", input="Hello", extra_body={"prompt_name": "query"})


@pytest.mark.parametrize("field", ["input", "messages"])
def test_an_input_may_be_a_chat_or_a_list_of_chats(post, reference, tokenizer, field):
    for given, chats, opened in ((CHAT, [CHAT], False), ([CHAT, CHAT[:1]], [CHAT, CHAT[:1]], True)):
        reply = post("/v1/embeddings", model="search", add_generation_prompt=opened, **{field: given})
        ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=opened)["input_ids"] for chat in chats]
        assert_close([item["embedding"] for item in reply["data"]], [unit(reference("search", one)) for one in ids])


@pytest.mark.parametrize("dtype, order, code", [("float32", "big", ">f4"), ("float16", "little", "<f2")])
def test_base64_has_the_type_and_byte_order_that_were_asked_for(post, reference, dtype, order, code):
    options = {"input": "Hi", "encoding_format": "base64", "embed_dtype": dtype, "endianness": order}
    packed = post("/v1/embeddings", model="search", **options)["data"][0]["embedding"]
    assert_close(np.frombuffer(base64.b64decode(packed), code), unit(reference("search", "Hi")))
    packed = post("/pooling", model="tagger", **options)["data"][0]["data"]
    assert_close(np.frombuffer(base64.b64decode(packed), code).reshape(-1, 3), softmax(reference("tagger", "Hi")))


def test_classify_gives_labels_with_probabilities_or_logits(post, reference):
    logits = np.array([reference("router", text) for text in TEXTS])
    for options, expected in (({}, softmax(logits)), ({"use_activation": False}, logits)):
        reply = post("/classify", model="router", input=TEXTS, **options)
        assert_close([item["probs"] for item in reply["data"]], expected)
        assert [(item["label"], item["num_classes"]) for item in reply["data"]] == [
            (LABELS[n], 3) for n in logits.argmax(-1)
        ]
        assert reply["labels"] == LABELS


@pytest.mark.parametrize(
    "model, task, activation",
    [("search", "embed", unit), ("router", "classify", softmax), ("tagger", "token_classify", softmax)],
)
def test_pooling_serves_the_versions_own_task_and_refuses_the_others(post, reference, model, task, activation):
    for options in ({}, {"task": task}, {"use_activation": False}):
        data = post("/pooling", model=model, input=TEXTS, **options)["data"]
        for item, text in zip(data, TEXTS, strict=True):
            raw = reference(model, text)
            assert_close(item["data"], raw if "use_activation" in options else activation(raw))
    for other in {"embed", "classify", "token_classify"} - {task}:
        assert post("/pooling", 400, model=model, input="Hi", task=other)["error"]["code"] == "wrong_task"


@pytest.mark.parametrize(
    "path, first, second",
    [
        ("/score", "queries", "documents"),
        ("/score", "queries", "items"),
        ("/v1/score", "text_1", "text_2"),
        ("/v1/score", "data_1", "data_2"),
    ],
)
def test_score_takes_one_query_or_one_for_each_document(post, reference, tokenizer, path, first, second):
    for given, queries in (("Hi", ["Hi"] * 3), (["Hi"], ["Hi"] * 3), (TEXTS[::-1], TEXTS[::-1])):
        pairs = list(zip(queries, TEXTS, strict=True))
        logits = np.array([reference("ranker", tokenizer(*pair)["input_ids"])[0] for pair in pairs])
        cosines = [unit(reference("search", one)) @ unit(reference("search", other)) for one, other in pairs]
        for options, expected in (
            ({"model": "ranker"}, 1 / (1 + np.exp(-logits))),
            ({"model": "ranker", "use_activation": False}, logits),
            ({"model": "search"}, cosines),
        ):
            reply = post(path, **options, **{first: given, second: TEXTS})
            assert_close([item["score"] for item in reply["data"]], expected)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_returns_the_best_documents_first(post, reference, path):
    cosines = np.array([unit(reference("search", "Hi")) @ unit(reference("search", text)) for text in TEXTS])
    order = np.argsort(-cosines).tolist()
    results = post(path, model="search", query="Hi", documents=TEXTS)["results"]
    assert [(one["index"], one["document"]["text"]) for one in results] == [(n, TEXTS[n]) for n in order]
    assert_close([one["relevance_score"] for one in results], cosines[order])
    best = post(path, model="search", query="Hi", documents=TEXTS, top_n=2, return_documents=False)["results"]
    assert [(one["index"], one.get("document")) for one in best] == [(n, None) for n in order[:2]]


@pytest.mark.parametrize("path", REQUESTS)
def test_the_reply_and_the_log_name_the_version(gateway, http, client, path):
    version = client.resolve(REQUESTS[path]["model"])
    response = http.post(path, json=REQUESTS[path] | {"model": f"{version.name}@1"})
    reply = json_of(response)
    assert (reply["adapter_version"], reply["system_fingerprint"]) == (1, version.digest)
    request_id = response.headers["x-request-id"]
    (line,) = eventually(lambda: [event for event in gateway.events() if event.get("request_id") == request_id])
    assert (line["adapter"], line["version"]) == (version.name, 1)
    assert line["prompt_tokens"] == reply["usage"]["prompt_tokens"] > 0


@pytest.mark.parametrize("path", REQUESTS)
def test_vllms_defaults_are_accepted_and_other_values_of_a_listed_field_are_not(post, path):
    body = REQUESTS[path] | SHARED_DEFAULTS | DEFAULTS[path]
    post(path, **body)
    for name in unserved.POOLING_FIELDS:
        error = post(path, 400, **body | {name: "other"})["error"]
        assert (error["code"], error["param"]) == ("unsupported_parameter", name)


@pytest.mark.parametrize(
    "path, changes, param, words",
    [
        ("/v1/embeddings", {"model": "router"}, None, "Call classify"),
        ("/v1/embeddings", {"model": "tiny-llama"}, None, "base model"),
        ("/v1/embeddings", {"input": None}, "input", "input or messages"),
        ("/v1/embeddings", {"messages": CHAT}, "messages", "either"),
        ("/v1/embeddings", {"input": []}, "input", "1 to 2,048"),
        ("/v1/embeddings", {"input": ["x"] * 2049}, "input", "1 to 2,048"),
        ("/pooling", {"input": [[1] * 1024] * 1025}, "input", "1,048,576 token ids"),
        ("/v1/embeddings", {"input": [CHAT * 5] * 1000}, "input", "8,192 messages"),
        ("/v1/embeddings", {"input": [CHAT, []]}, "input[1]", "empty"),
        ("/v1/embeddings", {"input": ["x", ""]}, None, "Input 1"),
        ("/pooling", {"input": [99_999]}, None, "99999"),
        ("/v1/embeddings", {"input": "x" * 2000}, None, "context_length_exceeded"),
        ("/v1/embeddings", {"dimensions": 65}, None, "1 to 64"),
        ("/v1/embeddings", {"encoding_format": "bytes"}, "encoding_format", "base64"),
        ("/v1/embeddings", {"embed_dtype": "float16"}, "embed_dtype", "base64"),
        ("/v1/embeddings", {"normalize": True, "use_activation": False}, "normalize", "differ"),
        ("/v1/embeddings", {"add_generation_prompt": True}, "add_generation_prompt", "chat messages"),
        ("/v1/embeddings", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ("/classify", {"model": "tagger"}, "model", "token_classify"),
        ("/pooling", {"task": "token_embed"}, "task", "token_embed"),
        ("/pooling", {"dimensions": 2}, "dimensions", "embed"),
        ("/pooling", {"model": "tiny-llama"}, None, "base model"),
        ("/score", {"queries": ["a", "b"]}, "queries", "one for each"),
        ("/score", {"text_2": "b"}, "queries", "exactly one"),
        ("/score", {"model": "router"}, None, "3 labels"),
        ("/v1/rerank", {"query": "x" * 100_000, "documents": ["y"] * 2000}, "query", "each input"),
        ("/v1/rerank", {"documents": []}, "documents", "1 to 2,048"),
        ("/v1/rerank", {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs", "Unsupported"),
    ],
)
def test_a_refusal_says_what_is_wrong(post, path, changes, param, words):
    error = post(path, 400, **REQUESTS[path] | changes)["error"]
    assert error["param"] == param and words in error["message"]


def test_pairs_that_are_too_large_for_one_call_are_not_refused_as_if_a_retry_could_help(post):
    error = post("/v1/rerank", 413, model="ranker", query="x" * 2000, documents=["y" * 500] * 2000)["error"]
    assert error["code"] == "request_too_large"


@pytest.mark.parametrize("path", REQUESTS)
def test_an_unknown_model_is_not_found(post, path):
    assert post(path, 404, **REQUESTS[path] | {"model": "nobody"})["error"]["code"] == "model_not_found"


def test_models_are_listed_with_their_tasks(api):
    tasks = {model.id: model.task for model in api.models.list()}
    expected = {"tiny-llama": "generate", "search": "embed", "router": "classify", "tagger": "classify_tokens"}
    assert expected.items() <= tasks.items()


def test_a_canarys_key_chooses_the_version_as_it_does_over_grpc(http, client, folders, tiny_llama, tmp_path):
    client.upload("split", folders["ranker"])
    client.upload("split", make_head_adapter(tmp_path, tiny_llama, labels=1, seed=9), promote=False)
    client.set_canary("split@2", 0.5)
    key_of = {}  # by version
    candidates = (f"user-{n}" for n in range(10_000))

    def has_both():
        key = next(candidates)
        key_of[client.classify("Hi", adapter="split", canary_key=key).adapter_version] = key
        return len(key_of) == 2

    eventually(has_both)
    expected, keys = list(key_of) * 2, list(key_of.values()) * 2
    for path in ("/classify", "/pooling", "/score", "/v1/rerank"):
        body = REQUESTS[path] | {"model": "split"}
        by_user = [http.post(path, json=body | {"user": key}) for key in keys]
        by_header = [http.post(path, json=body | {"user": "x"}, headers={"loradock-canary-key": key}) for key in keys]
        assert [json_of(reply)["adapter_version"] for reply in by_user + by_header] == expected * 2


def test_a_pause_holds_a_request_until_it_is_resumed(gateway, http):
    with ThreadPoolExecutor(1) as threads, http_client(gateway) as caller:
        json_of(http.post("/pause?mode=keep&clear_cache=false"))
        try:
            asked = threads.submit(caller.post, "/classify", json=REQUESTS["/classify"])
            with pytest.raises(TimeoutError):
                asked.result(0.3)
        finally:
            http.post("/resume")
        json_of(asked.result())
