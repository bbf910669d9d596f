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
from tests.support.clients import COMMAND
from tests.support.shapes import write_config
from tests.support.stack import Serve

SMALL = ["--device", "cpu", "--pool-size", "16MiB", "--kv-cache-size", "4MiB", "--max-batch", "4"]
# Python imports this at the start of every process, so it reaches the engine's.
WRONG_SCALE = """
import sys
if "gpu_executor.worker" in sys.orig_argv:
    from loradock_kernels.cpu.ops import CpuOps
    real = CpuOps.expand
    CpuOps.expand = lambda self, sums, *rest: real(sums * 2, *rest)
"""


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


def test_a_fault_is_in_the_json_report_and_the_exit_code(tiny_llama, capsys, monkeypatch):
    real = CpuOps.expand
    monkeypatch.setattr(CpuOps, "expand", lambda self, sums, *rest: real(sums * 2, *rest))
    code, output = check(capsys, tiny_llama, "--json")
    report = json.loads(output.out)
    assert (code, report["passed"]) == (1, False)
    assert report["failure"] in output.err
    assert [one["name"] for one in report["comparisons"] if one["error"] > one["limit"]] == ["expand, tiles of 16"]
    assert report["environment"]["device"] == "cpu"


def test_a_crash_is_reported_with_its_traceback_and_the_versions(tiny_llama, capsys, monkeypatch):
    def crash(*args):
        raise RuntimeError("an illegal memory access was encountered")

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


def test_a_mismatch_stops_the_start(tiny_llama, tmp_path, faulty_environment):
    command = [*COMMAND, "serve", "--model", tiny_llama, "--port", "0", "--self-check", *SMALL]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | faulty_environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "The self-check failed: expand, tiles of 16 is off by" in done.stderr


def test_the_flag_turns_it_off_and_status_says_so(tiny_llama, faulty_environment):
    server = Serve(tiny_llama, self_check=False)
    server.env |= faulty_environment
    server.start()
    with server, server.client() as client:
        assert not client.status().executor.self_check_passed
