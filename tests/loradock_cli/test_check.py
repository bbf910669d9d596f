"""`loradock check`, and the self-check at an executor's start."""

import json
import os
import shutil
import subprocess
from contextlib import closing

import pytest
import torch

from loradock_cli.main import run
from loradock_kernels.cpu.ops import CpuOps
from testkit.clients import COMMAND
from testkit.shapes import write_config
from testkit.stack import Serve

SMALL = ["--device", "cpu", "--pool-size", "16MiB", "--kv-cache-size", "4MiB", "--max-batch", "4"]
# Python imports this at the start of every process, so it reaches the engine's.
PLANT = """
import os, signal, sys
if "gpu_executor.core.worker" in sys.orig_argv:
    from loradock_kernels.cpu.ops import CpuOps
    real = CpuOps.expand
    CpuOps.expand = lambda self, sums, *rest: {}
"""
WRONG_SCALE = PLANT.format("real(sums * 2, *rest)")
DIES = PLANT.format("os.kill(os.getpid(), signal.SIGABRT)")


def check(capsys, model, *flags):
    code = run(["check", "--model", str(model), *SMALL, *flags])
    return code, capsys.readouterr()


def test_the_report_names_the_machine_the_settings_and_each_kernel(tiny_llama, capsys):
    code, output = check(capsys, tiny_llama, "--dtype", "bfloat16")
    lines = [line.split() for line in output.out.splitlines()]
    assert code == 0
    assert lines[-1][0] == "Passed"
    assert ["torch", torch.__version__] in lines
    assert ["dtype", "bfloat16"] in lines
    assert {"attention", "shrink,", "zeroing"} <= {line[0] for line in lines if line}


@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_every_fault_is_in_the_json_report_and_the_exit_code(kernels, tiny_llama, capsys, monkeypatch):
    real = CpuOps.expand
    monkeypatch.setattr(CpuOps, "expand", lambda self, sums, *rest: real(sums * 2, *rest))
    monkeypatch.setattr(CpuOps, "rope", lambda *args: 1 / 0)
    code, output = check(capsys, tiny_llama, "--json", "--kernels", kernels)
    report = json.loads(output.out)
    assert (code, report["passed"]) == (1, False)
    assert report["failure"] in output.err
    assert [one["name"] for one in report["comparisons"] if one["error"] > one["limit"]] == ["expand, tiles of 16"]
    crash, mismatch = report["mismatches"]
    assert crash == "rope fails with ZeroDivisionError: division by zero"
    assert mismatch.startswith("expand, tiles of 16 is off by")
    assert [(one["kernel"], one["by"]) for one in report["replaced"]] == [("rope", "torch"), ("expand", "torch")]
    assert report["environment"]["device"] == "cpu"


def test_a_crash_that_ruins_the_device_is_reported_with_its_kernel_and_traceback(tiny_llama, capsys, monkeypatch):
    def fail(*args):
        raise RuntimeError("an illegal memory access was encountered")

    def crash(*args):
        monkeypatch.setattr(torch.cpu, "synchronize", fail)
        fail()

    monkeypatch.setattr(CpuOps, "expand", crash)
    code, output = check(capsys, tiny_llama, "--json")
    report = json.loads(output.out)
    assert code == 1
    assert "illegal memory access" in report["failure"]
    assert "in crash" in report["traceback"]
    assert report["environment"]["torch"] == torch.__version__


def test_a_model_that_cannot_be_loaded_is_reported(tmp_path, capsys):
    code, output = check(capsys, tmp_path)
    assert code == 1
    assert "has no config.json" in output.err
    assert output.out.splitlines()[-1] == "Failed."


def test_a_config_that_transformers_refuses_stops_the_check_and_the_start(tiny_llama, tmp_path, capsys):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    write_config(model, json.loads((model / "config.json").read_text()) | {"mlp_bias": 0})
    code, output = check(capsys, model)
    assert code == 1 and "mlp_bias" in output.err
    with pytest.raises(RuntimeError, match=r"Error: config\.json: .*mlp_bias"), closing(Serve(model)) as server:
        server.start()


@pytest.fixture
def faulty_environment(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_SCALE)
    return {"PYTHONPATH": str(tmp_path)}


def test_with_triton_a_mismatch_stops_the_start(tiny_llama, tmp_path, faulty_environment):
    command = [*COMMAND, "serve", "--model", tiny_llama, "--port", "0", "--self-check", "--kernels=triton", *SMALL]
    environment = os.environ | faulty_environment
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "The self-check failed: expand, tiles of 16 is off by" in done.stderr


def test_the_flag_turns_it_off_and_status_says_so(tiny_llama, faulty_environment):
    server = Serve(tiny_llama, self_check=False)
    server.env |= faulty_environment
    server.start()
    with server, server.client() as client:
        assert not client.status().executor.self_check_passed


@pytest.mark.parametrize(
    ("fault", "kernel", "reason"),
    [
        (WRONG_SCALE, "expand", "expand, tiles of 16 is off by"),
        (DIES, "all kernels", "the engine crashed while running the self-check: The engine process was ended by sig"),
    ],
    ids=["mismatch", "crash"],
)
def test_by_default_it_serves_without_the_kernel_and_says_so(fault, kernel, reason, tiny_llama, tmp_path, capsys):
    (tmp_path / "sitecustomize.py").write_text(fault)
    server = Serve(tiny_llama, self_check=True, kernels="auto", max_batch=4)
    server.env |= {"PYTHONPATH": str(tmp_path)}
    server.start()
    with server, server.client() as client:
        status = client.status().executor
        (replaced,) = status.replaced_kernels
        assert (replaced.kernel, replaced.by) == (kernel, "torch") and replaced.reason.startswith(reason)
        assert status.self_check_passed and not status.tuned
        assert len(client.generate([5, 6], max_tokens=3, ignore_eos=True).token_ids) == 3
        assert server.metrics()[f"loradock_kernel_replaced{{by=torch,kernel={kernel},reason={replaced.reason[:120]}}}"]
        assert run(["status", "--address", server.address]) == 0
        assert f"Replaced {kernel} by torch" in capsys.readouterr().out
        messages = [json.loads(line)["message"] for line in server.log.splitlines() if line.startswith("{")]
        assert messages.index("loading the weights") < messages.index("running the self-check")
        assert "a kernel is replaced" in messages
