"""Agents, unchanged, each through a tool round trip.

The executor follows a script, since no model that a CPU runs quickly calls tools reliably or fits Codex's prompt.
"""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from loradock.v1 import executor_pb2 as pb
from loradock_gateway.streams import KEEP_ALIVE_SECONDS
from testkit.clients import Gateway
from tests.clients.conftest import OFFLINE
from tests.support.scripted import ScriptedExecutor

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), pytest.mark.usefixtures("environment")]

PROGRAMS = Path(__file__).parent / "programs"
ANSWER = "It snows."
USAGE = {"prompt_tokens": 9, "completion_tokens": 4}
STOP = pb.FINISH_REASON_STOP
CODEX_CONFIG = """
model = "agent"
model_provider = "loradock"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false  # these two ask OpenAI's and GitHub's servers
features.apps = false

[model_providers.loradock]
name = "loradock"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
"""


@pytest.fixture(scope="module")
def executor():
    with ScriptedExecutor() as executor:
        yield executor


@pytest.fixture(scope="module")
def url(executor):
    with Gateway(executor.address) as gateway:
        yield gateway.url


@pytest.fixture
def run_agent(environment, url, tmp_path):
    """Runs a command in an empty home. The gateway is also its proxy, so it can reach nothing else."""
    (tmp_path / "node_modules").symlink_to(environment / "node_modules")

    def run(*command):
        variables = OFFLINE | {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OPENAI_API_KEY": "key"}
        variables |= {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
        return done.stdout.strip()

    return run


def play_round_trip(executor, call, streams):
    """The model thinks, says a word and calls a tool. After the result it answers."""
    if not streams:
        turns = [{"reasoning": "Look it up.", "text": "Wait.", "tool_calls": [call]}, {"text": ANSWER}]
        executor.play(*([pb.GenerateResponse(choices=[turn | {"finish_reason": STOP}], usage=USAGE)] for turn in turns))
        return
    pieces = [{"tool_call_deltas": [call | {"arguments": character}]} for character in call["arguments"]]
    pieces[-1]["tool_calls"] = [call]
    turns = [[{"reasoning": "Look it up."}, {"text": "Wait."}, *pieces], [{"text": ANSWER}]]
    first, second = (
        [pb.GenerateStreamResponse(choices=[each], usage=USAGE) for each in (*turn, {"finish_reason": STOP})]
        for turn in turns
    )

    def after_a_keep_alive(request):
        time.sleep(KEEP_ALIVE_SECONDS + 1)
        return first

    executor.play(after_a_keep_alive, second)


def result_that_came_back(executor, call):
    (first, _), (second, _) = executor.calls
    assert call["name"] in [json.loads(tool)["function"]["name"] for tool in first.chat.tools]
    *earlier, answer, result = second.chat.messages
    assert earlier == list(first.chat.messages)
    assert (answer.role, answer.content, answer.reasoning) == ("assistant", "Wait.", "Look it up.")
    ((name, arguments),) = [(each.name, json.loads(each.arguments)) for each in answer.tool_calls]
    assert (name, arguments) == (call["name"], json.loads(call["arguments"]))
    assert (result.role, result.tool_call_id) == ("tool", call["id"])
    return result.content


@pytest.mark.parametrize(
    ("program", "mode"),
    [
        *(("with_anthropic.py", mode) for mode in ("whole", "stream")),
        *(("with_vercel.mjs", mode) for mode in ("whole", "stream")),
        *(("with_openai_agents.py", mode) for mode in ("whole", "stream", "previous")),
        *(("with_pydantic_ai.py", mode) for mode in ("whole", "stream", "chat-stream")),
    ],
)
def test_an_sdk_finishes_a_round_trip(run_agent, environment, executor, url, tmp_path, program, mode):
    call = {"id": "abcdefghi", "name": "weather", "arguments": '{"city": "Paris"}'}
    play_round_trip(executor, call, streams=mode.endswith("stream"))
    interpreter = environment / "bin/python" if program.endswith(".py") else "node"
    assert run_agent(interpreter, shutil.copy(PROGRAMS / program, tmp_path), url, mode) == ANSWER
    assert result_that_came_back(executor, call) == "Heavy snow in Paris"


def test_codex_finishes_a_round_trip_with_a_tool_in_a_namespace(run_agent, executor, url, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url))
    call = {"id": "abcdefghi", "name": "goals__get_goal", "arguments": "{}"}
    play_round_trip(executor, call, streams=True)
    assert run_agent("node_modules/.bin/codex", "exec", "--skip-git-repo-check", "What is the goal?") == ANSWER
    assert json.loads(result_that_came_back(executor, call))["goal"] is None
