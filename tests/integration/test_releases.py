"""A team's way from a staged version to a live one, through the client, the command and the gateway."""

import hashlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

from loradock.client import AsyncClient, Generation
from loradock.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound, PermissionDenied
from loradock.serving.keys import add_key
from testkit.clients import GREEDY, Gateway
from testkit.models import PROJECTIONS, Reference, load_model, make_adapter
from testkit.odd_adapters import read_adapter
from testkit.stack import Serve, eventually
from testkit.traffic import variant
from tests.support.served import loradock  # noqa: F401
from tests.support.store_calls import refused

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package, of /v1/completions

PROMPT = [5, 200, 17, 3]
KEYS = {"admin": "acme", "upload": "acme", "generate": "zeta", "executor": "operator"}  # each role's tenant
USERS = [f"user-{n}" for n in range(12)]


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama):
    keys_file = tmp_path_factory.mktemp("keys") / "keys.json"
    keys = {role: add_key(keys_file, tenant, [role]) for role, tenant in KEYS.items()}
    with Serve(tiny_llama, keys_file=keys_file, max_rank=32, usage_interval=0.1) as server:
        server.key_ids = {role: key.id for role, (key, _) in keys.items()}
        server.keys = {role: secret for role, (_, secret) in keys.items()}
        yield server


@pytest.fixture
def client(server):
    with server.client(api_key=server.keys["admin"]) as client:
        yield client


@pytest.fixture
def command(server, loradock, monkeypatch):  # noqa: F811
    monkeypatch.setenv("LORADOCK_ADDRESS", server.address)
    monkeypatch.setenv("LORADOCK_API_KEY", server.keys["admin"])
    return loradock


def served_by(client, adapter, **options):
    return client.generate(PROMPT, adapter=adapter, max_tokens=1, **options).adapter_version


def numbers(client, name):
    return [version.version for version in client.get(name).versions]


def test_an_activated_lora_equals_peft_shares_the_bases_pages_and_is_exported_whole(client, tiny_llama, tmp_path):
    invocation = [7, 8, 9]
    config = {"alora_invocation_tokens": invocation, "task_type": "CAUSAL_LM", "lora_bias": True}
    folder = make_adapter(tmp_path / "judge", tiny_llama, target_modules=[*PROJECTIONS, "lm_head"], **config)
    client.upload("judge", folder)
    text = [*range(40, 60), *invocation, *range(60, 90)]  # only the last invocation counts
    prompt = [*text, *invocation, 5]
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    client.generate(text, **options)
    answer = client.generate(prompt, adapter="judge", **options)
    assert answer.usage.cached_tokens == 48

    reference = Reference(tiny_llama, folder)
    reference.assert_greedy(prompt, answer.token_ids, answer.logprobs)
    generated = reference.model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None)
    assert (
        tuple(generated[0, len(prompt) :].tolist()) == answer.token_ids != client.generate(prompt, **options).token_ids
    )
    scored = client.generate(prompt, adapter="judge", prompt_logprobs=True, **options)
    assert scored.prompt_logprobs == pytest.approx(reference.prompt_logprobs(prompt).tolist(), abs=1e-3)

    with pytest.raises(InvalidArgument, match=r"lacks its invocation, the token ids \[7, 8, 9\]"):
        client.generate([7, 8, 5, 9], adapter="judge", **options)
    client.export("judge", tmp_path / "exported")
    Reference(tiny_llama, tmp_path / "exported").assert_greedy(prompt, answer.token_ids, answer.logprobs)


def test_a_staged_version_answers_by_number_and_alias_until_it_is_promoted(
    client, command, server, tiny_llama, tiny_adapters
):
    client.with_api_key(server.keys["upload"]).upload("team/bot", tiny_adapters["a"])
    assert "Staged team/bot@2" in command("upload", "team/bot", tiny_adapters["b"], "--no-promote").out
    command("alias", "team/bot@2", "staging")
    answer = Generation.join(client.stream(PROMPT, adapter="team/bot@staging", **GREEDY))
    Reference(tiny_llama, tiny_adapters["b"]).assert_greedy(PROMPT, answer.token_ids, answer.logprobs)
    assert (answer.adapter_name, answer.adapter_version) == ("team/bot", 2)
    assert [served_by(client, f"team/bot{suffix}") for suffix in ("", "@2", "@current", "@latest")] == [1, 2, 1, 2]
    assert "Answered by team/bot@2" in command("generate", "Hi", "-a", "team/bot@staging", "--max-tokens", 2).err

    assert "is 1, and 7 was expected" in command("promote", "team/bot@staging", "--expect", 7, code=1).err
    assert served_by(client, "team/bot") == 1
    command("promote", "team/bot@staging", "--expect", 1)
    assert served_by(client, "team/bot") == 2
    command("rollback", "team/bot")
    command("upload", "team/bot", tiny_adapters["c"])
    assert command("rollback", "team/bot", "--json").json["version"]["version"] == served_by(client, "team/bot") == 1
    command("alias", "team/bot", "staging", "--remove")
    with refused(NotFound):
        served_by(client, "team/bot@staging")

    history = [line.split(None, 2)[2].rsplit(None, 1) for line in command("show", "team/bot").out.splitlines()[-7:]]
    assert [change for change, _ in history] == [
        *("1 went live by upload", "@staging was set to 2", "2 went live by promote", "1 went live by rollback"),
        *("3 went live by upload", "1 went live by rollback", "@staging was removed"),
    ]
    assert [key for _, key in history] == [server.key_ids["upload"], *[server.key_ids["admin"]] * 6]


def test_a_name_with_only_staged_versions_answers_nobody_and_hides_from_older_programs(client, command, tiny_adapters):
    client.upload("early", tiny_adapters["a"], promote=False, expected_version=0)
    with refused(NotFound, "NOT_PROMOTED", "loradock promote early@1"):
        served_by(client, "early")
    assert "early" not in [adapter.name for adapter in client.adapters()]
    assert "only staged" in command("list").out
    assert "no current version" in command("show", "early").out
    assert client.promote("early@1", expected_version=0).version == served_by(client, "early") == 1


def test_a_canary_takes_its_share_by_key_in_grpc_and_the_gateway(client, command, server, tiny_adapters):
    client.upload("split", tiny_adapters["a"])
    client.upload("split", tiny_adapters["b"], promote=False)
    assert "50% of the requests" in command("canary", "split@2", "50%").out
    sides = {user: served_by(client, "split", canary_key=user) for user in USERS}
    assert set(sides.values()) == {served_by(client, "split") for _ in range(24)} == {1, 2}
    assert sides == {user: client.tokenize("a", adapter="split", canary_key=user).adapter_version for user in USERS}
    with Gateway(server.address) as gateway, gateway.openai(server.keys["admin"]) as api:

        def ask(prompt="a", **options):
            return api.completions.create(model="split", prompt=prompt, max_tokens=1, **options)

        for user in (min(sides, key=sides.get), max(sides, key=sides.get)):
            answers = [
                ask(user=user),
                ask(user="other", extra_body={"canary_key": user}),
                ask(extra_headers={"loradock-canary-key": user}),
                *ask(user=user, stream=True),
                api.responses.create(model="split", input="a", max_output_tokens=1, safety_identifier=user),
            ]
            assert {answer.adapter_version for answer in answers} == {sides[user]}
        assert len(ask(["a"] * 12).choices) == 12
    with refused(InvalidArgument, "OUT_OF_RANGE"):
        served_by(client, "split", canary_key="k" * 257)
    with refused(InvalidArgument, "OUT_OF_RANGE"):
        client.set_canary("split@2", float("nan"))
    command("canary", "split@2", "10", code=2)
    assert "1% or 100%" in command("canary", "split@2", "1", code=2).err
    assert "Ended the canary of version 2. split stays at version 1" in command("rollback", "split").out
    assert {served_by(client, "split", canary_key=user) for user in USERS} == {1}
    assert "100% of the requests" in command("canary", "split@2", "100%").out
    command("canary", "split", "--end")
    assert {served_by(client, "split", canary_key=user) for user in USERS} == {1}


def test_a_version_that_the_executor_cannot_serve_never_takes_requests(client, tiny_llama, tiny_adapters, tmp_path):
    wide = make_adapter(tmp_path / "wide", tiny_llama, r=64, target_modules=["q_proj"])
    client.upload("live", tiny_adapters["a"])
    for options in ({}, {"promote": False, "alias": "next"}):
        with refused(FailedPrecondition, "RANK_LIMIT", "rank 64 .* limit of 32"):
            client.upload("live", wide, **options)
    assert "rank 64" in client.upload("live", wide, promote=False).report.warnings[0]
    for call, *arguments in (
        (client.promote, "live@2"),
        (client.rollback, "live", 2),
        (client.set_alias, "live@2", "next"),
        (client.set_canary, "live@2", 0.1),
    ):
        with refused(FailedPrecondition, "RANK_LIMIT"):
            call(*arguments)
    assert (numbers(client, "live"), served_by(client, "live")) == ([1, 2], 1)


def test_a_damaged_version_is_neither_served_nor_promoted(client, server, tiny_llama, tiny_adapters, tmp_path):
    client.upload("damaged", tiny_adapters["a"])
    client.upload("damaged", make_adapter(tmp_path / "other", tiny_llama, seed=5), promote=False, original=False)
    blob = max(server.folder.glob("data/adapters/tenants/*/blobs/*/damaged.*"))
    blob.write_bytes(blob.read_bytes()[:-2] + b"\x01\x01")
    with refused(DataLoss, "DAMAGED_BLOB"):
        client.promote("damaged@2")
    with refused(DataLoss, "DAMAGED_BLOB"):
        served_by(client, "damaged@2")


def test_keep_spares_what_is_in_use_and_executors_free_the_rest(client, command, tiny_adapters):
    tensors, config = read_adapter(tiny_adapters["b"])
    digests = set()

    def push(**options):
        next(iter(tensors.values())).normal_()
        pushed = client.upload_tensors("policy", tensors, config, **options)
        assert served_by(client, "policy@latest") == pushed.version.version
        digests.add(pushed.version.digest)
        return pushed

    push(alias="start")
    push()
    client.pin("policy")
    push(promote=False)
    client.set_canary("policy@3", 0.1)
    assert [push(promote=False, keep=1).removed_versions for _ in range(3)] == [(), (4,), (5,)]
    assert numbers(client, "policy") == [1, 2, 3, 6]
    stored = {version.digest for version in client.get("policy").versions}
    eventually(lambda: digests & {slot.digest for slot in client.status().executor.slots} == stored)
    for number, use in ((1, "has the alias start"), (2, "is current"), (3, "is the canary")):
        assert use in command("delete", f"policy@{number}", "--yes", code=1).err
    assert "no terminal" in command("delete", "policy@6", code=1).err
    command("delete", "policy@6", "--yes")
    client.end_canary("policy")
    push()
    assert command("prune", "policy", "--keep", 1, "--json").json["removed_versions"] == [2, 3]
    assert numbers(client, "policy") == [1, 7]
    client.delete("policy")


def test_requests_for_a_name_all_succeed_while_trainers_race_to_push_and_prune_it(client, server, tiny_adapters):
    tensors, config = read_adapter(tiny_adapters["b"])
    client.upload_tensors("raced", tensors, config)

    def push(seed):
        return client.upload_tensors("raced", tensors, config | {"lora_alpha": 100 + seed}, keep=1).version.version

    with ThreadPoolExecutor(3) as trainers, server.client(api_key=server.keys["admin"], retries=8) as patient:
        pushes = [trainers.submit(push, seed) for seed in range(18)]
        served = []
        while not all(one.done() for one in pushes):
            served.append(served_by(patient, "raced"))
    assert sorted(one.result() for one in pushes) == list(range(2, 20))
    assert served == sorted(served)
    assert len(list(server.folder.glob("data/adapters/tenants/*/blobs/*/raced.*"))) == 1


async def test_a_trainers_tensors_get_the_digest_and_the_refusals_of_their_folder(client, server, tiny_llama, tmp_path):
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(load_model(tiny_llama), config)
    model.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    saved = client.upload("saved", tmp_path).version.digest
    tensors = get_peft_model_state_dict(model)
    live = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    strided = {key: tensor.T.contiguous().T.bfloat16() for key, tensor in tensors.items()}
    arrays = {key: np.asfortranarray(tensor.numpy()) for key, tensor in tensors.items()}
    async with AsyncClient(server.address, api_key=server.keys["upload"]) as trainer:
        for form in (tensors, live, strided, arrays):
            assert (await trainer.upload_tensors("pushed", form, config, text_folder=tmp_path)).version.digest == saved
    key = next(iter(tensors))
    for value, cause in (
        (torch.full_like(tensors[key], torch.nan), "NaN"),
        (tensors[key][:, :8], "shape"),
        (torch.empty(0), "ZeRO-3"),
        (tensors[key].double(), "float64"),
        (tensors[key].to("meta"), "cannot be read"),
        ([1.0], "is a list"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            client.upload_tensors("pushed", tensors | {key: value}, config)
    assert numbers(client, "pushed") == [1]


def test_labels_filter_the_listing(client, command, tiny_adapters):
    command("upload", "red", tiny_adapters["a"], "-l", "team=[b]é=", "-l", "tier=gold")
    client.upload("blue", tiny_adapters["a"], labels={"team": "blue"})

    def listed(*selectors):
        found = command("list", "--json", *(f"--label={selector}" for selector in selectors)).json["adapters"]
        return [adapter["name"] for adapter in found]

    assert (listed("team"), listed("team=[b]é="), listed("team=blue", "tier")) == (["blue", "red"], ["red"], [])
    assert command("label", "red", "owner=me", "--remove", "tier").out == "owner=me\nteam=[b]é=\n"
    assert "printable" in command("label", "red", "a=\x1b[2J", code=1).err
    command("label", "red", "no-value", code=2)


def test_each_names_adapters_by_folder_and_stages_checkpoints_in_order(client, command, tiny_adapters, tmp_path):
    places = {"run/checkpoint-10": "b", "run/checkpoint-9": "a", "run": "c", "more/sql": "a", "broken": "a", "a b": "a"}
    for place, source in places.items():
        shutil.copytree(tiny_adapters[source], tmp_path / place, dirs_exist_ok=True)
    (tmp_path / "broken/adapter_model.safetensors").write_bytes(b"cut")
    report = command("upload", "all", tmp_path, "--each", code=1).out
    assert "4 of 6 adapters stored" in report and "cut short" in report and "not a valid adapter name" in report
    run = client.get("all/run")
    assert [version.ranks for version in run.versions] == [(16,), (8,), (32,)]
    assert [(event.action, event.version) for event in run.history] == [("upload", 3)]
    again = command("upload", "all/run", tmp_path / "run", "--each", "--json").json["uploads"]
    assert [one["upload"]["unchanged"] for one in again] == [True] * 3
    assert [one.name for one in client.upload_each(".", tmp_path / "more")] == ["sql"]
    assert "Cannot read" in command("upload", "all", tmp_path / "missing", "--each", code=1).err


def test_repeating_each_changes_nothing_and_more_training_adds_only_what_is_new(
    client, command, tiny_adapters, tmp_path
):
    def train(folder, step):
        variant(tiny_adapters["a"], tmp_path / folder, step)
        shutil.copytree(tiny_adapters["b"], tmp_path / folder / "ref")  # as DPO leaves it

    def repeat():
        before = client.get("dpo")
        report = command("upload", "dpo", tmp_path, "--each", "--keep", 2).out
        assert client.get("dpo") == before
        return report

    for step in (100, 200, 300):
        train(f"checkpoint-{step}", step)
    for path in (tmp_path / "checkpoint-300").glob("adapter_*"):  # a trainer's final adapter is its last checkpoint
        shutil.copy(path, tmp_path)
    uploads = client.upload_each("dpo", tmp_path, keep=2)
    assert [(one.name, one.upload.version.version) for one in uploads] == [("dpo", n) for n in (1, 2, 3, 3)]
    assert (numbers(client, "dpo"), served_by(client, "dpo")) == ([2, 3], 3)
    assert "deleted since its upload" in repeat()
    client.rollback("dpo", 2)
    repeat()
    client.delete("dpo@3")
    repeat()
    train("checkpoint-400", 400)
    for path in tmp_path.glob("adapter_*"):
        path.unlink()
    client.upload_each("dpo", tmp_path, keep=2)
    assert (numbers(client, "dpo"), served_by(client, "dpo")) == ([2, 4], 4)


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_the_uploaded_files_come_back_byte_for_byte(client, command, server, tiny_adapters, tmp_path, weights):
    name, source = f"kept-{weights}", tmp_path / "run \x1b[2J"
    tensors, config = read_adapter(tiny_adapters["a"])
    source.mkdir()
    (source / "adapter_config.json").write_text(json.dumps(config, indent=3))
    (source / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    save = torch.save if weights.endswith(".bin") else save_file
    save({key: torch.randn_like(tensor, dtype=torch.float32) for key, tensor in tensors.items()}, source / weights)
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    command("upload", name, source, "--fp8", "--no-original")
    assert "does not keep its uploaded files" in command("export", name, tmp_path / "out", "--original", code=1).err
    assert "Unchanged" in command("upload", name, source, "--fp8").out
    client.upload_tensors(name, tensors, config)
    assert [version.original is None for version in client.get(name).versions] == [False, True]

    command("export", f"{name}@1", tmp_path / "out", "--original")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == files
    shown = command("show", f"{name}@1").out
    assert f"{tmp_path}/run \\x1b[2J" in shown
    assert all(f"{hashlib.sha256(content).hexdigest()}  {file}" in shown for file, content in files.items())
    client.delete(f"{name}@1")
    assert len(list(server.folder.glob(f"data/adapters/tenants/*/blobs/*/{name}.*"))) == 1


def test_a_version_keeps_what_its_uploader_let_be_ignored(client, command, tiny_llama, tiny_adapters, tmp_path):
    source = shutil.copytree(tiny_adapters["a"], tmp_path / "source")
    (source / "projector.bin").write_bytes(b"trained")
    flag = ["--ignore", "projector.bin"]
    assert command("validate", source, "--model", tiny_llama, *flag, "--json").json["ignored"] == ["projector.bin"]
    command("upload", "partial", source, *flag)
    assert client.resolve("partial").ignored == ("projector.bin",)
    assert re.search(r"Ignored +projector.bin", command("show", "partial").out)
    for names in (["a\nb"], ["a" * 256], ["a"] * 101):
        with refused(InvalidArgument, "BAD_OPTION"):
            client.upload("partial", source, ignore=names)


def test_peft_answers_from_an_export_as_the_server_does(client, command, server, tiny_llama, tiny_adapters, tmp_path):
    source = shutil.copytree(tiny_adapters["a"], tmp_path / "source")
    (source / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    client.upload("exported", source, fp8=True)
    assert "chat_template.jinja" in command("export", "exported@1", tmp_path / "new/out").out
    answer = client.generate(PROMPT, adapter="exported", **GREEDY)
    Reference(tiny_llama, tmp_path / "new/out").assert_greedy(PROMPT, answer.token_ids, answer.logprobs)
    assert "no empty folder" in command("export", "exported", source, code=1).err
    assert "no adapter" in command("export", "exported@2", tmp_path / "other", code=1).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "source"]
    eventually(lambda: not list(server.folder.glob("data/staging/*/upload-*")))


def test_compare_shows_both_answers_and_how_far_they_differ(client, command, tiny_llama, tiny_adapters, tmp_path):
    client.upload("pair", tiny_adapters["a"])
    client.upload("pair", tiny_adapters["b"], promote=False)
    (tmp_path / "prompts.txt").write_bytes("One [b]\r\n\r\nTwo\r\n".encode("utf-8-sig"))
    flags = ["--max-tokens", 4]
    found = command("compare", "pair", "pair@2", tmp_path / "prompts.txt", *flags, "--json").json
    assert [one["prompt"] for one in found["differences"]] == ["One [b]", "Two"]
    assert (found["first"]["version"], found["second"]["version"], found["identical"]) == (1, 2, 0)
    prompt = client.tokenize("Two").token_ids
    answer = found["differences"][1]["first"]["choices"][0]["token_ids"]
    first, second = (Reference(tiny_llama, tiny_adapters[name]).prompt_logprobs([*prompt, *answer]) for name in "ab")
    gap = (first - second)[-len(answer) :].mean().item()
    assert found["differences"][1]["logprob_gap"] == pytest.approx(gap, abs=1e-3)

    shown = command("compare", "pair", "pair@1", *flags, "--chat", stdin=b"One [b]\n").out
    assert "One [b]" in shown and "1 of 1 answer identical" in shown
    lines = [{"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": "Hi"}, "Hi"]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "base model" in command("compare", "-", "pair", tmp_path / "prompts.jsonl", *flags).out
    assert "line 2 is not JSON" in command("compare", "-", "pair", "--jsonl", stdin=b'"a"\n{', code=1).err
    assert "Prompt 2:" in command("compare", "-", "pair", *flags, stdin=b"a\n" + b"a" * 2000, code=1).err


def test_a_canary_that_fails_is_named_by_its_errors_the_log_and_the_usage(client, server, tiny_adapters):
    client.upload("watched", tiny_adapters["a"])
    client.upload("watched", tiny_adapters["b"], promote=False)
    served_by(client, "watched")  # before the canary, so it is no part of the comparison
    client.set_canary("watched@2", 0.5)
    keys = {client.tokenize("a", adapter="watched", canary_key=user).adapter_version: user for user in USERS}

    def line(request_id):
        def lines():  # the store's lines about the request have its id too
            return [one for one in server.events() if one.get("method", "").startswith("Generate")]

        (found,) = eventually(lambda: [one for one in lines() if one["request_id"] == request_id])
        return found

    served_by(client.with_request_id("fine"), "watched", canary_key=keys[1])
    with refused(InvalidArgument, "TOO_LONG", "^watched@2: "):
        client.with_request_id("failed").generate(PROMPT * 1000, adapter="watched", canary_key=keys[2])
    options = {"adapter": "watched", "canary_key": keys[2], "max_tokens": 1000, "ignore_eos": True}
    with client.with_request_id("left").stream(PROMPT, **options) as stream:
        next(stream)
    with refused(NotFound):
        served_by(client.with_request_id("unknown"), "misspelt")
    with Gateway(server.address) as gateway:

        def ask(request_id, version, prompt=PROMPT, **options):
            create = gateway.openai(server.keys["admin"]).completions.create
            headers = {"x-request-id": request_id}
            return create(model="watched", prompt=prompt, user=keys[version], extra_headers=headers, **options)

        with pytest.raises(openai.BadRequestError, match="watched@2: "):
            ask("http-failed", 2, PROMPT * 1000)
        ask("http-fine", 1, max_tokens=3, n=2)
        with ask("http-left", 2, max_tokens=1000, stream=True, extra_body={"ignore_eos": True}) as stream:
            next(stream)
        known = ("adapter", "version", "prompt_tokens", "first_token_seconds")
        for request_id in ("http-failed", "http-fine", "http-left"):
            (http,) = eventually(lambda id=request_id: [one for one in gateway.events() if one.get("request_id") == id])
            executors = line(request_id)
            assert [http[name] for name in known] == [executors[name] for name in known]
            unread = executors["completion_tokens"] - http["completion_tokens"]
            assert unread >= 0 if request_id == "http-left" else unread == 0

    fine, failed, left, unknown = map(line, ("fine", "failed", "left", "unknown"))
    assert (fine["adapter"], fine["version"], fine["prompt_tokens"], fine["completion_tokens"]) == ("watched", 1, 4, 1)
    assert 0 < fine["first_token_seconds"] <= fine["seconds"]
    assert (failed["version"], failed["completion_tokens"], failed["first_token_seconds"]) == (2, 0, None)
    assert (left["code"], left["version"], left["prompt_tokens"]) == ("CANCELLED", 2, 4)
    assert left["completion_tokens"] > 0 and left["first_token_seconds"] > 0
    assert (unknown["adapter"], unknown["version"]) == ("misspelt", None)

    eventually(lambda: client.canary_report("watched").canary.attempts == 4)
    report = client.with_api_key(server.keys["upload"]).canary_report("watched")
    assert (report.current.attempts, report.current.requests) == (2, 2)
    quicker = min(one["first_token_seconds"] for one in (fine, line("http-fine")))
    assert report.current.first_token.p50 == pytest.approx(quicker, rel=0.091, abs=0.001)
    assert (report.canary.requests, report.canary.client_errors, report.canary.cancelled) == (2, 2, 2)
    usage = client.usage()
    assert usage.unresolved[0].client_errors > 0 and "misspelt" not in {record.name for record in usage.records}


def test_usage_adds_up_by_tenant_and_version_and_outlasts_a_stop(client, command, server, tiny_adapters):
    """It comes last, since it leaves the server without its executor."""

    def records(caller=client, **question):
        return {(one.tenant, one.name, one.version): one for one in caller.usage(**question).records}

    for name in ("billed", "idle"):
        client.upload(name, tiny_adapters["a"])
    used = [client.generate("secret words", adapter="billed", n=n, **GREEDY).usage for n in (1, 2)]
    client.with_api_key(server.keys["generate"]).generate(PROMPT, **GREEDY)
    with client.stream(PROMPT, adapter="billed", max_tokens=1000, ignore_eos=True) as stream:
        before_cancelling = len(next(stream).token_ids)
    server.terminate()
    assert server.wait() == 0
    assert not any(b"secret words" in path.read_bytes() for path in server.folder.glob("data/adapters/objects.*"))
    server.verb = "store"  # it starts sooner
    server.flags = {name: server.flags[name] for name in ("model", "data_dir", "port", "keys_file", "log_format")}
    server.start()

    billed = records()["acme", "billed", 1]
    assert (billed.requests, billed.prompt_tokens) == (3, sum(usage.prompt_tokens for usage in used) + len(PROMPT))
    assert before_cancelling <= billed.completion_tokens - sum(usage.completion_tokens for usage in used) <= 1000
    assert {tenant for tenant, _, _ in records()} == {"acme"}
    for question in ({"all_tenants": True}, {"tenant": "zeta"}):
        assert records(client.with_api_key(server.keys["executor"]), **question)["zeta", "", 0].completion_tokens == 8
        with refused(PermissionDenied):
            records(**question)
    assert "billed" in command("usage", "--since", "2h").out
    assert command("usage", "--until", "2020-01-01", "--json").json["records"] == []
    unused = command("usage", "--unused").out
    assert "idle" in unused and "billed" not in unused
