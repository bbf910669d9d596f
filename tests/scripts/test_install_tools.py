"""The real script and pip, with a stand-in for micromamba and a local wheel for Triton."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import SkipTest

import pytest

from testkit import programs

ROOT = Path(__file__).parents[2]
THIS_PYTHON = f"cp{sys.version_info.major}{sys.version_info.minor}"
MICROMAMBA = """#!/bin/sh
while [ "$1" != --prefix ]; do shift; done
/bin/mkdir -p "$2/bin"
: > "$2/bin/${2##*/}"
"""


class Machine:
    """Has nothing on PATH but what it is given, and no package index."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "bin"
        self.wheels = folder / "wheels"
        self.tools = folder / ".tools"
        self.bin.mkdir()

    def give(self, name, script="#!/bin/sh\n"):
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def set_up(self, *names):
        variables = {
            "PATH": str(self.bin),
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.wheels),
        }
        command = [sys.executable, ROOT / "scripts/install_tools.py", *names]
        return subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True, check=True)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(programs, "TOOLS", machine.tools)
    monkeypatch.setenv("PATH", str(machine.bin))
    monkeypatch.delenv("CI", raising=False)
    return machine


def test_tests_find_what_set_up_installed_and_nothing_is_installed_twice(machine):
    machine.give("micromamba", MICROMAMBA)
    machine.give("grpcurl")
    assert machine.set_up("buf", "weed", "grpcurl").stdout == "Installing into .tools: buf, weed.\n"
    assert Path(programs.program("weed")).samefile(machine.tools / "weed/bin/weed")
    assert programs.program("grpcurl") == str(machine.bin / "grpcurl")
    assert machine.set_up("buf", "weed", "grpcurl").stdout == ""


def test_without_conda_or_apt_set_up_says_what_is_missing(machine):
    weed, haproxy = machine.set_up("weed", "haproxy").stderr.splitlines()
    assert weed.startswith("weed is missing") and "install micromamba" in weed
    assert haproxy.startswith("haproxy is missing") and "your system's `haproxy` package" in haproxy


def test_a_test_installs_nothing_but_skips_and_in_ci_fails(machine, monkeypatch):
    machine.give("micromamba", MICROMAMBA)
    with pytest.raises(SkipTest, match="make tools"):
        programs.program("weed")
    monkeypatch.setenv("CI", "true")
    with pytest.raises(FileNotFoundError, match="make tools"):
        programs.program("weed")
    assert not machine.tools.exists()


def test_a_failed_install_is_shown_and_tried_again_next_time(machine):
    machine.give("micromamba", MICROMAMBA + "echo no space left; exit 1\n")
    assert "failed: no space left" in machine.set_up("buf").stderr
    assert not (machine.tools / "buf").exists()
    machine.give("micromamba", MICROMAMBA)
    assert machine.set_up("buf").stderr == ""
    assert Path(programs.program("buf")).exists()


def test_the_oldest_triton_is_replaced_when_it_is_for_another_python(machine, make_wheel):
    stale = machine.tools / "triton-3.6.0"
    (stale / "triton-3.6.0.dist-info").mkdir(parents=True)
    (stale / "triton-3.6.0.dist-info/WHEEL").write_text("Tag: cp27-none-any\n")
    (stale / "installed").touch()
    make_wheel(machine.wheels, "triton", "3.6.0", tag=f"{THIS_PYTHON}-none-any")
    assert machine.set_up("triton-3.6.0").stderr == ""
    assert (programs.tool_folder("triton-3.6.0") / "triton.py").exists()
    assert machine.set_up("triton-3.6.0").stdout == ""
