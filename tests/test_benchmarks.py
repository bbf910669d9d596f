"""The GPU benchmarks rarely meet a GPU, so their rehearsal keeps them from rotting. It checks outputs, never times."""

import os
import subprocess
import sys

import pytest

from benchmarks.families import CASES
from gpu_executor.front.service.config_check import check_config
from loradock.model.families import served_families
from loradock.model_files import ModelFiles
from testkit.shapes import write_config

LAST_ROWS = {
    "families": "| Self-check, tiny | 0 failures |",
    "races": "through cuBLAS: other results | 0 of",
    "smoke": "Self-check, FP8",
    "engine": "1 and 1, NF4 base",
    "experts": "Prefill",
    "kernels": "| 16, BF16 |",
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
def outputs(pytestconfig, tmp_path_factory):
    command = [sys.executable, "-c", REHEARSE, *LAST_ROWS]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path_factory.mktemp("reports"))}
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: rows for name, *rows in map(str.splitlines, done.stdout.split("## ")[1:])}


@pytest.mark.parametrize("name", LAST_ROWS)
def test_rehearsal_reaches_its_last_row(name, outputs):
    assert LAST_ROWS[name] in outputs[name][-1]


def test_every_text_family_has_a_case_for_a_card_that_transformers_accepts(tmp_path):
    text_families = {name for name, family in served_families().items() if not family.packaging.nested}
    # Gemma 4's unified checkpoints have the same layers as its others, and a dense Granite 4 those of Granite 3.
    assert {case.config["model_type"] for case in CASES.values()} == text_families - {
        "gemma4_unified_text",
        "granitemoehybrid",
    }
    for case in CASES.values():
        check_config(ModelFiles(write_config(tmp_path, case.config | {"num_hidden_layers": 2})))


def test_the_gpu_script_fails_without_a_gpu_and_says_why(pytestconfig, tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    command = [pytestconfig.rootpath / "scripts/gpu_check.sh", "smoke"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "This script needs a GPU. CUDA_VISIBLE_DEVICES='' hides every GPU" in done.stderr
