"""The real uv, on a stand-in project and local wheels."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_resolution.py"
PROJECT = """
[project]
name = "loradock"
version = "1"
optional-dependencies = {{all = ["torch", "triton"], dev = ["{dev}"]}}
"""


@pytest.fixture
def check(tmp_path, make_wheel):
    def run(torch_needs="triton==3.7.1", pin="triton==3.7.1", dev="triton"):
        wheels = tmp_path / "wheels"
        make_wheel(wheels, "torch", metadata=[f"Requires-Dist: {torch_needs}"])
        make_wheel(wheels, "triton", "3.7.1")
        make_wheel(wheels, "triton", "3.9.0")
        make_wheel(wheels, "plain")
        make_wheel(wheels, "dated", tag="cp311-cp311-manylinux_2_28_x86_64")
        (tmp_path / "pyproject.toml").write_text(PROJECT.format(dev=dev))
        (tmp_path / "constraints.txt").write_text(pin)
        command = [sys.executable, SCRIPT, "--no-index", "--no-cache", f"--find-links={wheels}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_pins_that_agree_pass(check):
    done = check()
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("ok: ") == 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dev": "triton>=3.9"}, "FAILED: loradock[all,dev]"),
        ({"pin": "triton==3.9.0"}, "FAILED: loradock[all]"),
        ({"pin": "torch"}, "does not pin"),
        ({"torch_needs": "plain"}, "asks for no Triton"),
        ({"dev": "dated"}, "FAILED: loradock[all,dev] resolves on Python 3.13"),
    ],
)
def test_what_users_could_not_install_or_ci_does_not_test_fails(check, change, words):
    done = check(**change)
    assert done.returncode == 1
    assert words in done.stderr
