"""Every kernel variant that the engine launches compiles for real GPUs, and all of them before it reports ready."""

import json
import os
import subprocess
import sys

import pytest

# What one block may use on sm_86 and sm_89, the least of the supported chips; sm_80 has 163 KiB and sm_90 227 KiB.
SHARED_MEMORY = 99 * 1024
OLDEST = "3.6.0"


@pytest.fixture(scope="module")
def oldest_triton(pytestconfig):
    """A folder with the oldest release that loradock takes. Its compiler accepts less than the later ones."""
    folder = pytestconfig.rootpath / f".tools/triton-{OLDEST}"
    if not (folder / "installed").exists():
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", *install, f"triton=={OLDEST}"], check=True)
        (folder / "installed").touch()
    return folder


IN_CI = [
    (80, "dense", "installed"),
    (90, "dense", OLDEST),
    (90, "dense-fp8", OLDEST),
    (80, "experts", OLDEST),
    (90, "experts-blocks", "installed"),
]
TARGETS = [(capability, case) for capability in (80, 90) for case in ("dense", "dense-fp16", "dense-fp32", "experts")]
TARGETS += [(89, "dense-fp8"), (90, "dense-fp8"), (90, "experts-blocks"), (90, "odd-widths")]
ALL = [(*target, triton) for target in TARGETS for triton in (OLDEST, "installed")]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("capability", "case", "triton"),
    [pytest.param(*one, marks=() if one in IN_CI else pytest.mark.slow) for one in ALL],
)
def test_all_variants_compile_at_start_and_fit_in_shared_memory(capability, case, triton, pytestconfig, request):
    path = {"PYTHONPATH": str(request.getfixturevalue("oldest_triton"))} if triton == OLDEST else {}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_check", str(capability), case],
        env=os.environ | {"TRITON_INTERPRET": "0"} | path,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert {"_shrink", "_expand", "_attend", "_merge", "_scan"} <= {kernel["name"] for kernel in report["at_start"]}
    assert [kernel for kernel in report["at_start"] if kernel["shared"] > SHARED_MEMORY] == []
    assert report["afterwards"] == []
