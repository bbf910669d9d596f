"""Images through a real server: gRPC, the command and the three HTTP APIs, on adapters that trainers saved."""

import base64
import io
import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from trl import SFTConfig, SFTTrainer

from adapter_store.validation import pack
from loradock.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from loradock.formats.packed import map_packed
from loradock.formats.profile import TextProfile
from loradock.model_files import ModelFiles
from loradock_cli.main import run
from testkit.clients import SMOLVLM
from testkit.heads import HeadReference, make_head_adapter, round_factors
from testkit.images import VisionReference, ask, data_url, load_processor, make_vision_model, picture
from testkit.models import load_model
from testkit.odd_adapters import adapter_files, read_adapter
from testkit.services import free_port
from testkit.stack import Serve, eventually
from tests.support.chats import PUBLISHED
from tests.support.images import ChatReader, tower_adapter

CAT, DOG = picture(0), picture(1, format="JPEG")
CHAT = [ask("What is on ", CAT, " this?")]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
KEY = "a-key-for-these-tests"


def train_with_trl(base, folder, processor, steps=2):
    """Returns the folder of an SFTTrainer that has trained the tower too. The data is model-written."""
    torch.manual_seed(0)
    pairs = [("What is this?", "A gradient."), ("Describe it.", "Soft colours.")]
    rows = [
        {
            "images": [Image.open(io.BytesIO(picture(seed)))],
            "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        }
        for seed, (question, answer) in enumerate(pairs)
    ]
    arguments = SFTConfig(
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,
        learning_rate=2e-3,
        max_length=None,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(
        load_model(base), arguments, train_dataset=Dataset.from_list(rows), processing_class=processor, peft_config=lora
    )
    trainer.train()
    round_factors(trainer.model)
    trainer.save_model()
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("base"), "qwen3_5", PUBLISHED["qwen3_5_nothink"].read_text())


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return tower_adapter(tmp_path_factory.mktemp("adapter"), base)


@pytest.fixture(scope="module")
def server(base, adapter):
    with Serve(base, dtype="float32", http_port=free_port(), api_key=KEY) as server:
        with server.client(api_key=KEY) as client:
            client.upload("a", adapter)
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client(api_key=KEY) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx2.Client(
        base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, trust_env=False, timeout=60
    ) as http:
        yield http


def test_an_adapter_that_trl_trained_with_its_own_processor_settings_answers_as_in_peft(base, client, tmp_path):
    processor = load_processor(base)
    processor.image_processor.size["longest_edge"] = 300
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folder = train_with_trl(base, tmp_path, processor)
    version = client.upload("trl", folder).version
    assert "vision_tower" in version.modules and any("300" in line for line in version.text_changes)
    answer = client.generate(CHAT, adapter="trl", **GREEDY)
    prompt = VisionReference(base, folder).assert_answers(CHAT, answer.token_ids, answer.logprobs)
    assert list(client.tokenize(CHAT, adapter="trl").token_ids) == prompt
    assert answer.usage.prompt_tokens == len(prompt) < len(client.tokenize(CHAT).token_ids)


def test_a_damaged_image_fails_its_own_request_alone_and_nothing_stays_held(base, adapter, server, client):
    chats = [CHAT, [ask(CAT[:200], "?")], [ask(DOG, CAT, "Both?")], [ask("Only text.")]]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(client.generate, chat, adapter="a", n=2, **GREEDY) for chat in chats]
    assert "Image 1 is damaged" in futures.pop(1).exception().message
    reference = VisionReference(base, adapter)
    for chat, future in zip([chats[0], *chats[2:]], futures, strict=True):
        for choice in future.result().choices:
            reference.assert_answers(chat, choice.token_ids, choice.logprobs)
    eventually(lambda: server.metrics()["loradock_image_buffer_used_bytes"] == 0)
    assert server.metrics()["loradock_encoded_images_total"] >= 2


def test_a_replaced_version_sees_the_picture_with_its_own_tower(base, client, tmp_path):
    for seed in (1, 2):
        folder = tower_adapter(tmp_path / str(seed), base, seed=seed)
        client.upload("moving", folder)
        answer = client.generate(CHAT, adapter="moving", **GREEDY)
        VisionReference(base, folder).assert_answers(CHAT, answer.token_ids, answer.logprobs)


def test_a_classifier_and_choose_take_images(base, adapter, client, tmp_path):
    folder = make_head_adapter(tmp_path, base, target_modules=r".*(qkv|q_proj|linear_fc2)")
    client.upload("classifier", folder)
    chats = [CHAT, [ask("What is on ", DOG, " this?")]]
    reference = VisionReference(base, adapter)
    for chat, logits in zip(chats, client.classify(chats, adapter="classifier").logits, strict=True):
        expected = HeadReference(base, folder).model(**reference.inputs(chat, add_generation_prompt=False)).logits[0]
        np.testing.assert_allclose(logits, expected.detach(), atol=1e-3)
    (chosen,) = client.choose(CHAT, {"": ["x", "y"]}, adapter="a").answers
    logprobs = reference.model(**reference.inputs(CHAT)).logits[0, -1].log_softmax(-1)
    labels = reference.processor.tokenizer.convert_tokens_to_ids(["x", "y"])
    np.testing.assert_allclose(chosen.logprobs, logprobs[labels].detach(), atol=1e-3)


def test_a_push_takes_the_processors_settings_and_compare_scores_no_answer_without_its_image(adapter, client, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"max_pixels": 300}')
    tensors, config = read_adapter(adapter)
    assert "300" in client.upload_tensors("pushed", tensors, config, text_folder=tmp_path).version.text_changes[0]
    with_image, without = client.compare("a", None, [CHAT, [ask("Text.")]], max_tokens=4).differences
    assert not with_image.identical and with_image.logprob_gap is None and without.logprob_gap > 0


def test_the_command_sends_files(server, client, tmp_path, capsys):
    (tmp_path / "cat.png").write_bytes(CAT)
    flags = ["--address", server.address, "--api-key", KEY, "-a", "a", "--temperature=0", "--max-tokens=6", "--json"]
    assert run(["generate", "Hm?", "--image", str(tmp_path / "cat.png"), "--ignore-eos", *flags]) == 0
    expected = client.generate([ask(CAT, "Hm?")], adapter="a", **GREEDY)
    assert json.loads(capsys.readouterr().out)["token_ids"] == list(expected.token_ids)


def test_the_command_reports_what_text_only_drops(base, adapter, capsys):
    assert run(["validate", str(adapter), "--model", str(base), "--text-only"]) == 0
    assert "Dropped what was trained" in capsys.readouterr().out


def block(content):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(content).decode()},
    }


def test_the_three_apis_give_the_same_answer(server, client, http):
    options = {"adapter": "a", "temperature": 0, "max_tokens": 16, "separate_reasoning": True}
    expected = client.generate([ask(CAT, "Hm?")], **options)
    sdk = server.openai(KEY)
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(CAT), "detail": "high"}},
        {"type": "text", "text": "Hm?"},
    ]
    chat = sdk.chat.completions.create(
        model="a", messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=16
    )
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (expected.text, expected.usage.prompt_tokens)

    parts = [
        {"type": "input_image", "image_url": data_url(CAT), "detail": "auto"},
        {"type": "input_text", "text": "Hm?"},
    ]
    asked = {"model": "a", "temperature": 0, "max_output_tokens": 16}
    first = sdk.responses.create(input=[{"role": "user", "content": parts}], **asked)
    assert first.output_text == expected.text
    second = sdk.responses.create(input="Why?", previous_response_id=first.id, **asked)
    whole = [ask(CAT, "Hm?"), {"role": "assistant", "content": first.output_text}, ask("Why?")]
    assert second.output_text == client.generate(whole, **options).text

    body = {"model": "a", "messages": [{"role": "user", "content": [block(CAT), {"type": "text", "text": "Hm?"}]}]}
    reply = http.post("/v1/messages", json=body | {"temperature": 0, "max_tokens": 16}).json()
    assert reply["content"][0]["text"] == expected.text
    assert http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] == expected.usage.prompt_tokens


def test_a_tool_may_answer_with_a_screenshot(http):
    def tokens(*content):
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Here."}, *content]}
        turns = [("user", "Look."), ("assistant", [call]), ("user", [result])]
        body = {"model": "a", "messages": [{"role": role, "content": own} for role, own in turns]}
        return http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    assert tokens(block(CAT)) == tokens() + 2 + 40


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}}, "fetches no URL"),
        ({"type": "image_url", "image_url": {"url": "file:///cat.png"}}, "opens no path"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,a"}}, "not base64"),
        ({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "no sound"),
        ({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,"}}, "video"),
    ],
)
def test_urls_paths_sound_and_video_are_refused_by_name(client, http, part, cause):
    chat = [{"role": "user", "content": [part]}]
    reply = http.post("/v1/chat/completions", json={"model": "a", "messages": chat})
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    with pytest.raises(InvalidArgument, match=cause.removeprefix("no ")):
        client.generate(chat)


def test_a_photograph_may_be_larger_than_a_request_of_text(client, http):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1500, 3), np.uint8)).save(file, "PNG")
    chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(file.getvalue())}}]}]
    assert file.tell() > 5_000_000
    body = {"model": "a", "messages": chat, "max_tokens": 1}
    assert http.post("/v1/chat/completions", json=body).status_code == 200
    assert next(iter(client.stream(chat, max_tokens=1))).token_ids
    text = ask("x" * file.tell())
    assert http.post("/v1/chat/completions", json=body | {"messages": [*chat, text]}).status_code == 413
    with pytest.raises(ResourceExhausted, match="The limit is 4 MiB, or 32 MiB with images"):
        client.generate([*chat, text])
    with pytest.raises(InvalidArgument, match="not truncated"):
        client.generate(CHAT, truncate_prompt_tokens=20)


def test_an_adapter_of_another_tower_gets_no_images(base, adapter, tmp_path):
    other = shutil.copytree(base, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file({name: one + 0.01 * ("visual" in name) for name, one in weights.items()}, other / "model.safetensors")
    pack(adapter_files(adapter), str(base), tmp_path / "packed")
    profile = TextProfile.decode(map_packed(tmp_path / "packed").profile)
    reader = ChatReader(other)
    reader.handling = reader.handling.with_profile(profile, reader.handling.tokenizer)
    assert reader.read([ask("Text needs no tower.")]).token_ids
    with pytest.raises(FailedPrecondition, match=f"--accept-base {profile.tower_fingerprint}"):
        reader.read(CHAT)


@pytest.mark.slow
def test_smolvlm_reads_a_sign_and_equals_peft_with_an_adapter_that_trl_trained(tmp_path):
    base = ModelFiles.open(SMOLVLM).weight_files()[0].parent
    processor = load_processor(base)
    processor.image_processor.size["longest_edge"] = 512
    folder = train_with_trl(base, tmp_path / "trl", processor, steps=1)
    sign = Image.new("RGB", (600, 200), "white")
    ImageDraw.Draw(sign).text((40, 60), "HARBOUR 42", fill="red", font_size=70)
    sign.save(file := io.BytesIO(), "PNG")
    chat = [ask(file.getvalue(), "What does the text say?")]
    with Serve(SMOLVLM, kv_cache_size="256MiB") as server, server.client() as client:
        client.upload("trl", folder)
        for name, adapter in (("trl", folder), (None, None)):
            answer = client.generate(chat, adapter=name, temperature=0, max_tokens=12)
            VisionReference(base, adapter).assert_answers(chat, answer.token_ids, answer.logprobs)
    assert "HARBOUR 42" in answer.text
