"""The GPU benchmarks rarely meet a GPU, so their rehearsal keeps them from rotting. It checks outputs, never times."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("name", "last_row"),
    [
        ("smoke", "FP8 base and adapters"),
        ("engine", "FP8 base and adapters"),
        ("experts", "Prefill"),
        ("kernels", "| 16, F8_E4M3 |"),
    ],
)
def test_rehearsal_reaches_its_last_row(name, last_row, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert last_row in done.stdout.splitlines()[-1]


def test_the_gpu_script_fails_without_a_gpu_and_says_why(pytestconfig, tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    command = [pytestconfig.rootpath / "scripts/gpu_check.sh", "smoke"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "This script needs a GPU. CUDA_VISIBLE_DEVICES='' hides every GPU" in done.stderr
