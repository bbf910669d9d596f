"""The GPU benchmarks rarely meet a GPU, so their rehearsal keeps them from rotting. It checks outputs, never times."""

import os
import subprocess
import sys

import pytest

LAST_ROWS = {
    "smoke": "FP8 base and adapters",
    "engine": "1 and 1, NF4 base",
    "experts": "Prefill",
    "kernels": "| 16, F8_E4M3 |",
}
# In one process, since importing torch takes longer than a rehearsal.
REHEARSE = """
import runpy, sys
for name in sys.argv[1:]:
    print("## " + name)
    try:
        runpy.run_module("benchmarks." + name, run_name="__main__")
    except SystemExit as end:
        assert not end.code, name
"""


@pytest.fixture(scope="module")
def outputs(pytestconfig):
    command = [sys.executable, "-c", REHEARSE, *LAST_ROWS]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: rows for name, *rows in map(str.splitlines, done.stdout.split("## ")[1:])}


@pytest.mark.parametrize("name", LAST_ROWS)
def test_rehearsal_reaches_its_last_row(name, outputs):
    assert LAST_ROWS[name] in outputs[name][-1]


def test_the_gpu_script_fails_without_a_gpu_and_says_why(pytestconfig, tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    command = [pytestconfig.rootpath / "scripts/gpu_check.sh", "smoke"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "This script needs a GPU. CUDA_VISIBLE_DEVICES='' hides every GPU" in done.stderr
