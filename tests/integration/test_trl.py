"""TRL's GRPO trainers against a real server."""

import json
import os
import subprocess
import sys

import pytest
from accelerate import PartialState
from peft import PeftModel
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_config import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import select_adapter_sync

from testkit.models import Reference, load_model
from testkit.stack import Serve, free_port
from tests.support.async_grpo import STEPS

pytestmark = pytest.mark.slow

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def server(tiny_llama, runs):
    with Serve(tiny_llama, http_port=free_port(), load_root=runs, logprobs_mode="processed_logprobs") as server:
        yield server


@pytest.fixture
def run(pytestconfig):
    def python(*arguments):
        options = {"cwd": pytestconfig.rootpath, "env": os.environ | OFFLINE, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *map(str, arguments)], **options)
        assert done.returncode == 0, done.stderr

    return python


def test_the_asynchronous_client_chooses_to_sync_adapters(server, runs, tiny_llama, tiny_adapters, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    PartialState(cpu=True)  # for TRL's logger
    client = AsyncVLLMClient(server.url, timeout=60)
    client.wait_for_server_ready()
    assert (client.get_dtype(), client.get_max_model_len()) == ("torch.float32", 1024)
    model = PeftModel.from_pretrained(load_model(tiny_llama), tiny_adapters["a"])
    assert select_adapter_sync(client.get_server_info(), model, AsyncGRPOConfig(str(runs), use_cpu=True, bf16=False))
    with pytest.raises(Exception, match=r"400.*--load-root"):
        client.load_lora_adapter("outside", str(tiny_adapters["a"]))
    with pytest.raises(Exception, match=r"404.*Train a LoRA adapter"):
        client.start_weight_update()


def test_the_asynchronous_trainer_trains_and_its_names_share_a_label(server, runs, run, tiny_llama):
    pytest.importorskip("aiohttp", reason="TRL's rollouts need it")
    run("-m", "tests.support.async_grpo", server.url, tiny_llama, runs / "first")
    first_step = json.loads((runs / "first/log.json").read_text())[0]
    assert first_step["sampling/sampling_logp_difference/max"] < 1e-3  # later steps train on older policies' samples
    with server.client() as client:
        left = {adapter.name: adapter.current.digest for adapter in client.adapters(labels=["loaded-from=first"])}
        assert sorted(left) == [f"trl-policy-v{n}" for n in range(1, STEPS + 2)]
        assert len(set(left.values())) == len(left)
        last = max(left)
        ids = list(range(40, 80))
        served = client.generate(ids, adapter=last, prompt_logprobs=True, max_tokens=1).prompt_logprobs
    expected = Reference(tiny_llama, runs / "first/.vllm_lora" / last).prompt_logprobs(ids)
    assert served == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_example_with_a_rollout_func_pushes_what_it_learns(server, runs, run, tiny_llama):
    run("examples/grpo.py", "--address", server.address, "--model", tiny_llama, "--steps", 6, "--output", runs / "grpo")
    with server.client() as client:
        assert 1 < len(client.get("grpo").versions) <= 3
