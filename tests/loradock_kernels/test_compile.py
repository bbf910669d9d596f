"""Every kernel variant that the engine launches compiles for real GPUs, and all of them before it reports ready."""

import json
import os
import subprocess
import sys

import pytest

# What one block may use on sm_86 and sm_89, the least of the supported chips; sm_80 has 163 KiB and sm_90 227 KiB.
SHARED_MEMORY = 99 * 1024
slow = pytest.mark.slow


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("capability", "case"),
    [
        (80, "dense"),
        (90, "dense"),
        (90, "dense-fp8"),
        (80, "experts"),
        (90, "experts-blocks"),
        pytest.param(90, "experts", marks=slow),
        pytest.param(89, "dense-fp8", marks=slow),
        pytest.param(80, "dense-fp16", marks=slow),
        pytest.param(90, "dense-fp16", marks=slow),
        pytest.param(80, "dense-fp32", marks=slow),
        pytest.param(90, "dense-fp32", marks=slow),
        pytest.param(90, "odd-widths", marks=slow),
    ],
)
def test_all_variants_compile_at_start_and_fit_in_shared_memory(capability, case, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_check", str(capability), case],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert {"_shrink", "_expand", "_attend", "_merge", "_scan"} <= {kernel["name"] for kernel in report["at_start"]}
    assert [kernel for kernel in report["at_start"] if kernel["shared"] > SHARED_MEMORY] == []
    assert report["afterwards"] == []
