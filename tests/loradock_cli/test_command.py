"""The command's own behaviour: usage, exit codes, flags, and what reaches the terminal."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import chain

import click
import pytest

from gpu_executor.front.service.settings import ExecutorSettings
from loradock import __version__
from loradock.errors import Internal
from loradock.serving.keys import hash_secret, list_keys
from loradock.v1 import executor_pb2 as pb
from loradock_cli import flags, servers
from loradock_cli.main import cli
from testkit.clients import COMMAND
from tests.support.scripted import HANG, ScriptedExecutor

HOSTILE = "\x1b[2J\x9b0m[bold]x[/nothing] :smile:\x07"
HARMLESS = r"\x1b[2J\x9b0m[bold]x[/nothing] :smile:\x07"


@pytest.fixture
def server(monkeypatch, loradock):
    with ScriptedExecutor() as server:
        monkeypatch.setenv("LORADOCK_ADDRESS", server.address)
        yield server


@pytest.mark.parametrize("stale", [False, True])
def test_generate_says_when_the_last_known_version_answered(loradock, server, stale):
    server.play(["one", "two"], ["one"], adapter_version=3, adapter_stale=stale)
    output = loradock("generate", "x", "-a", "a")
    assert output.out == "onetwo\n"
    assert ("last known version (3)" in output.err) == stale
    assert loradock("generate", "x", "-a", "a", "--json").json["adapter_stale"] == stale


def test_help_and_version(loradock):
    assert loradock("--version").out == f"loradock {__version__}\n"
    overview = loradock("--help").out
    for name in cli.list_commands(click.Context(cli)):
        assert f"  {name} " in overview and f"loradock {name}" in loradock(name, "--help").out


@pytest.mark.parametrize("name", ["serve", "executor", "store", "gateway", "check", "tune"])
def test_a_servers_help_leads_with_a_dozen_flags_at_most_and_puts_each_other_in_a_section(loradock, name):
    parts = re.split(r"(?m)^(\w.*):$", loradock(name, "--help").out)
    listed = [re.findall(r"(?m)^  (-[\w-]+)", part) for part in parts[2::2]]
    sections = dict(zip(parts[1::2], listed, strict=True))
    assert parts[1] == "Common options" and 1 <= len(listed[0]) <= 12
    assert sections["Other options"] == ["-h"], "add the new flag to loradock_cli/help_sections.py"
    options = cli.get_command(click.Context(cli), name).params
    assert sorted(chain(*listed[:-1])) == sorted(option.opts[0] for option in options)
    assert {option.opts[0] for option in options if option.required} <= set(listed[0])


def test_every_flag_is_explained():
    commands = [cli.get_command(click.Context(cli), name) for name in cli.list_commands(click.Context(cli))]
    commands += [sub for command in commands if isinstance(command, click.Group) for sub in command.commands.values()]
    options = [(command, one) for command in commands for one in command.params if isinstance(one, click.Option)]
    assert [f"{command.name} {option.opts[0]}" for command, option in options if not option.help] == []


def test_completion_offers_commands_and_flags(loradock):
    assert "_LORADOCK_COMPLETE" in loradock("completion", "zsh").out
    for words, offered in [("loradock rol", "rollback"), ("loradock serve --max-sl", "--max-slots")]:
        env = {"_LORADOCK_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        assert subprocess.check_output(COMMAND, env=os.environ | env, text=True) == f"plain,{offered}\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "nonsense",
        "serve",
        "serve --model m --max-slots 0",
        "serve --model m --pool-size lots",
        "serve --model m --grace nan",
        "serve --model m --dtype int8",
        "upload only-a-name",
        "generate",
        "generate x --prompt-ids 1,2",
        "generate --prompt-ids 1,b",
        "generate x --adapter=",
        "rollback a@1 --to 2",
    ],
)
def test_wrong_usage_exits_with_2(loradock, arguments):
    result = loradock(*arguments.split(), code=2)
    assert result.out == "" and "Error:" in result.err


def test_a_failure_is_one_line_on_standard_error(loradock):
    result = loradock("status", "--json", code=1)
    assert result.out == "" and result.err.startswith("Error: No loradock server") and result.err.count("\n") == 1


def test_a_url_is_no_address(loradock):
    assert "Give HOST:PORT" in loradock("list", "--address", "http://127.0.0.1:50051", code=1).err


def test_settings_come_from_flags_then_variables_then_defaults(monkeypatch):
    assert flags.settings(
        ExecutorSettings, servers.serve.make_context("", ["--model", "m"]).params
    ) == ExecutorSettings(model="m")
    for name, value in {"MODEL": "my model,b", "MAX_SLOTS": "3", "MAX_BATCH": "5", "PREFIX_CACHE": "false"}.items():
        monkeypatch.setenv(f"LORADOCK_{name}", value)
    values = servers.serve.make_context("", ["--model", "m", "--max-batch", "7", "--pool-size", "1.5KiB"]).params
    expected = ExecutorSettings(model="m", max_slots=3, max_batch=7, pool_size=1536, prefix_cache=False)
    assert flags.settings(ExecutorSettings, values) == expected
    assert servers.store.make_context("", []).params["model"] == ("my model", "b")


@pytest.mark.parametrize(
    "module, arguments, extra",
    [
        ("boto3", "store --model ./m", "store"),
        ("ml_dtypes", "validate . --model ./m", "store"),
        ("torch", "executor --model ./m --store-address unix:none", "executor"),
        ("torch", "serve --model ./m", "all"),
        ("torch", "demo", "all"),
        ("fastapi", "gateway", "gateway"),
        ("torch", "upload old .", "executor"),
    ],
)
def test_a_missing_extra_is_named(loradock, monkeypatch, tmp_path, module, arguments, extra):
    monkeypatch.chdir(tmp_path)
    for name in ("adapter_config.json", "adapter_model.bin"):
        (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'loradock[{extra}]'" in loradock(*arguments.split(), code=1).err


def test_client_commands_import_nothing_heavy(server):
    server.play(["hello"])
    script = """
import sys
from loradock_cli.main import run
import loradock.client.sources
assert [run(["generate", "x"]), run(["status"]), run(["--help"])] == [0, 0, 0]
print(sorted({"torch", "numpy", "boto3", "huggingface_hub", "pydantic", "prometheus_client"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\n[]\n")


def test_a_servers_text_stays_text(loradock, server):
    server.play([HOSTILE], [Internal(HOSTILE)], [HOSTILE])
    assert loradock("generate", "x").out == HARMLESS + "\n"
    assert loradock("generate", "x", code=1).err == f"Error: {HARMLESS}\n"
    assert loradock("generate", "x", "--json").json["text"] == HOSTILE
    server.status.executor.model_id = HOSTILE
    server.status.executor.slots.add(name=HOSTILE)
    assert loradock("status").out.count(HARMLESS) == 2


def test_every_sampling_flag_reaches_the_request(loradock, server):
    server.play(["x"])
    given = (
        "--adapter a@2 --max-tokens 9 --temperature 0 --top-k 4 --top-p 0.5 --min-p 0.25 --repetition-penalty 1.5 "
        "--presence-penalty -1 --frequency-penalty 2 --seed -3 --stop A --stop B --stop-token-ids 7,8 --ignore-eos "
        "--logprobs 3 --prompt-logprobs -n 2 --system Be --json"
    )
    loradock("generate", "Hi", *given.split())
    assert server.calls[0][0] == pb.GenerateRequest(
        chat={"messages": [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi"}]},
        adapter="a@2",
        max_tokens=9,
        temperature=0,
        top_k=4,
        top_p=0.5,
        min_p=0.25,
        repetition_penalty=1.5,
        presence_penalty=-1,
        frequency_penalty=2,
        seed=-3,
        stop=["A", "B"],
        stop_token_ids=[7, 8],
        ignore_eos=True,
        top_logprobs=3,
        token_texts=True,
        prompt_logprobs=True,
        n=2,
    )


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_prompt_from_standard_input_is_the_same_however_saved(loradock, server, encoding, newline):
    server.play(["x"])
    loradock("generate", stdin=f"naïve{newline}text{newline}".encode(encoding))
    assert server.calls[0][0].prompt == "naïve\ntext"


def test_status_shows_the_fleet_and_fails_unless_ready(loradock, server):
    server.status.fleet.add(executor_id="gpu-2", ready=True, slots=[{"tenant": "acme", "name": "sql", "version": 4}])
    assert "acme/sql@4" in next(line for line in loradock("status").out.splitlines() if line.startswith("gpu-2"))
    server.status.executor.ready = False
    result = loradock("status", "--json", code=1)
    assert result.json["ready"] is False and "not ready" in result.err


@contextmanager
def start(*arguments):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on ignoring it
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, before)
        try:
            yield process
        finally:
            process.kill()


def test_ctrl_c_cancels_the_request_quietly(server):
    server.play(["first\n", HANG])
    with start("generate", "x") as process:
        assert process.stdout.readline() == "first\n"
        assert server.hanging.wait(60)  # a call that is cancelled sooner never gets to that step
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read().strip()) == (130, "")
    assert server.cancelled.wait(60)


def test_watch_follows_changes_and_ends_quietly_when_its_pipe_closes(server):
    with start("status", "--watch", "--interval", "0.05", "--json") as process:
        assert json.loads(process.stdout.readline())["ready"]
        server.status.executor.ready = False
        assert any(not json.loads(line)["ready"] for line in process.stdout)
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (1, "")


def test_keys_are_added_listed_and_revoked(loradock, monkeypatch, tmp_path):
    monkeypatch.setenv("LORADOCK_KEYS_FILE", str(path := tmp_path / "keys.json"))
    secret = loradock("keys", "add", "--tenant", "acme", "--role", "generate", "--note", HOSTILE).out.strip()
    (key,) = list_keys(path)
    assert (key.sha256, key.tenant, key.roles) == (hash_secret(secret), "acme", ("generate",))
    listing = loradock("keys", "list").out
    assert key.id in listing and HARMLESS in listing and key.sha256 not in listing
    loradock("keys", "revoke", key.id)
    assert loradock("keys", "list", "--json").json == {"keys": []}
    loradock("keys", "revoke", key.id, code=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_the_same_inline_and_from_a_file_however_saved(loradock, server, tmp_path, encoding):
    schema = '{"enum":\n["naïve"]}'
    (tmp_path / "schema.json").write_bytes(schema.replace("\n", "\r\n").encode(encoding))
    for given in (schema, tmp_path / "schema.json"):
        server.play(["x"])
        loradock("generate", "x", "--json-schema", given)
        assert server.calls[0][0].constraint == pb.Constraint(json_schema=schema)


def test_the_other_constraints_reach_the_request_one_at_a_time(loradock, server, tmp_path):
    (tmp_path / "a.lark").write_text('start: "a"')
    for given, constraint in [
        (["--json-object"], {"json_object": True}),
        (["--regex", "a+"], {"regex": "a+"}),
        (["--choice", "a", "--choice", "b"], {"choices": {"texts": ["a", "b"]}}),
        (["--grammar", tmp_path / "a.lark"], {"grammar": 'start: "a"'}),
    ]:
        server.play(["x"])
        loradock("generate", "x", *given)
        assert server.calls[0][0].constraint == pb.Constraint(**constraint)
    assert "one constraint" in loradock("generate", "x", "--json-object", "--regex", "a", code=1).err
    assert "not JSON" in loradock("generate", "x", "--json-schema", "{", code=2).err
    assert "cannot read" in loradock("generate", "x", "--json-schema", tmp_path / "missing", code=2).err


def test_a_constrained_answer_is_alone_on_standard_output(loradock, server):
    choice = {"reasoning": "Hm.", "text": "{", "token_bytes": [b"\xc3"], "finish_reason": pb.FINISH_REASON_LENGTH}
    server.play(*[[pb.GenerateStreamResponse(choices=[choice])]] * 2)
    output = loradock("generate", "x", "--chat", "--json-object")
    assert server.calls[0][0].chat.separate_reasoning
    assert output.out == "{\n" and "Hm." in output.err and "--max-tokens" in output.err
    found = loradock("generate", "x", "--json").json
    assert (found["reasoning"], found["token_bytes"]) == ("Hm.", [[0xC3]])
