"""The real Makefile and pip, on a stand-in project whose dependencies are local wheels."""

import os
import platform
import pty
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OTHER_PYTHONS = "cp27-cp27m-manylinux1_x86_64"
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import shutil
WHEEL = "loradock-1.0-py3-none-any.whl"
def build_editable(folder, *_, **__):
    shutil.copy(WHEEL, folder)
    return WHEEL
"""
COMMAND = {
    "command.py": "def main(): print('the demo ran')",
    "loradock-1.0.dist-info/entry_points.txt": "[console_scripts]\nloradock = command:main",
}


class Project:
    def __init__(self, folder, make_wheel):
        self.folder = folder
        self.wheels = folder / "wheels"
        self.make_wheel = make_wheel
        self.variables = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # to pip this means no isolation, which saves time
            "PIP_FIND_LINKS": str(self.wheels),
        }

    def require(self, requirement, constraint=""):
        metadata = [
            "Provides-Extra: all",
            "Provides-Extra: dev",
            f"Requires-Dist: {requirement} ; extra == 'all'",
            "Requires-Dist: linter ; extra == 'dev'",
        ]
        self.make_wheel(self.folder, "loradock", metadata=metadata, files=COMMAND)
        (self.folder / "pyproject.toml").write_text(f"{PYPROJECT}# {requirement}\n")
        (self.folder / "constraints.txt").write_text(constraint)

    def make(self, *arguments):
        return subprocess.run(["make", *arguments], cwd=self.folder, env=self.variables, capture_output=True, text=True)

    def installed(self, name):
        return any(self.folder.glob(f".venv/lib/*/site-packages/{name}.py"))


@pytest.fixture(scope="module")
def first_demo(tmp_path_factory, make_wheel):
    """`make demo PYTHON=...` where another Python has left a .venv."""
    project = Project(tmp_path_factory.mktemp("project"), make_wheel)
    for name in ("Makefile", "scripts"):
        (project.folder / name).symlink_to(ROOT / name)
    (project.folder / "backend.py").write_text(BACKEND)
    make_wheel(project.wheels, "engine")
    make_wheel(project.wheels, "linter")
    project.require("engine")
    other_python = project.folder / ".venv/bin/python"
    other_python.parent.mkdir(parents=True)
    other_python.write_text("#!/bin/sh\necho /usr 3.99.0\n")
    other_python.chmod(0o755)

    done = project.make("demo", f"PYTHON={sys.executable}")
    return project, done


@pytest.fixture
def project(first_demo, tmp_path, make_wheel):
    shutil.copytree(first_demo[0].folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    return Project(tmp_path, make_wheel)


def complaint(done):
    assert done.returncode
    return [line for line in done.stderr.splitlines() if not line.startswith("make: ")]


def test_naming_a_python_replaces_the_venv_of_another(first_demo):
    project, done = first_demo
    assert f"Replacing .venv with Python {platform.python_version()}" in done.stdout
    assert project.installed("engine")


def test_the_demo_installs_in_a_few_lines_and_without_dev(first_demo):
    project, done = first_demo
    assert not project.installed("linter")
    assert len(done.stdout.splitlines()) < 10
    assert done.stderr == ""


def test_install_adds_dev_after_the_demo_and_nothing_is_done_twice(project):
    assert project.make("install").returncode == 0
    assert project.installed("linter")
    assert project.make("install").stdout == ""
    assert project.make("demo").stdout == "the demo ran\n"


def test_the_venv_keeps_its_python_whatever_python3_is(project):
    python3 = project.folder / "python3"
    python3.write_text("#!/bin/sh\nexit 1\n")
    python3.chmod(0o755)
    project.variables["PATH"] = f"{project.folder}:{os.environ['PATH']}"
    assert project.make("demo").stdout == "the demo ran\n"


def test_a_missing_python_gets_a_sentence_and_costs_no_venv(project):
    [sentence] = complaint(project.make("demo", "PYTHON=python9"))
    assert "'python9' does not run" in sentence
    assert project.installed("engine")


@pytest.mark.parametrize("constraint", ["", "big==2.0"])
def test_a_package_without_a_wheel_gets_a_sentence_and_no_source_build(project, make_wheel, constraint):
    make_wheel(project.wheels, "big", "2.0", tag=OTHER_PYTHONS)
    (project.wheels / "big-2.0.tar.gz").touch()
    if constraint:
        make_wheel(project.wheels, "big", "3.0")
    project.require("big", constraint)
    [sentence] = complaint(project.make("demo"))
    assert sentence.startswith(f"{constraint or 'big'} has no wheel for Python {platform.python_version()}")
    assert ("'make demo PYTHON=python3.12'" in sentence) == (sys.version_info[:2] != (3, 12))


def test_a_real_conflict_shows_the_log_and_does_not_blame_python(project, make_wheel):
    make_wheel(project.wheels, "big", "1.0")
    make_wheel(project.wheels, "big", "2.0")
    project.require("big>=2", "big==1")
    lines = complaint(project.make("demo"))
    assert any("ResolutionImpossible" in line for line in lines)
    assert lines[-1].startswith("The install failed")


def test_an_index_that_hangs_up_is_not_taken_for_a_missing_wheel(project):
    class HangUp(BaseHTTPRequestHandler):
        def do_GET(self):
            pass

    project.require("big")
    with HTTPServer(("127.0.0.1", 0), HangUp) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.variables.update(PIP_NO_INDEX="0", PIP_RETRIES="1")
        project.variables["PIP_INDEX_URL"] = f"http://127.0.0.1:{server.server_port}"
        lines = complaint(project.make("demo"))
        server.shutdown()
    assert lines[-1].startswith("pip cannot reach")


def test_a_download_shows_on_a_terminal_and_is_retried_after_an_interrupt(project, make_wheel):
    release = threading.Event()

    class Stall(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(bytes(3_200_000))
            release.wait()

    ours, theirs = pty.openpty()
    with HTTPServer(("127.0.0.1", 0), Stall) as server, open(ours, "rb", buffering=0) as terminal:
        threading.Thread(target=server.handle_request, daemon=True).start()
        project.require(f"big @ http://127.0.0.1:{server.server_port}/big-1.0-py3-none-any.whl")
        options = {"cwd": project.folder, "env": project.variables, "stdout": theirs, "stderr": theirs}
        with subprocess.Popen(["make", "demo"], start_new_session=True, **options) as make:
            os.close(theirs)
            screen = b""
            try:
                while b"3 MB so far, now big" not in screen:
                    screen += terminal.read(1000)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(make.pid, signal.SIGTERM)
                release.set()
        assert b"was interrupted" in terminal.read(10_000)
    assert b"\n" not in screen.partition(b"Choosing versions")[2]  # one line, redrawn

    # As a killed pip leaves a package: known by name, and without its files.
    next(project.folder.glob(".venv/lib/*/site-packages/engine.py")).unlink()
    next(project.folder.glob(".venv/lib/*/site-packages/engine-*/INSTALLER")).unlink()
    project.require("engine")  # what the last finished install had
    assert project.make("demo").stdout.endswith("the demo ran\n")
    assert project.installed("engine")
