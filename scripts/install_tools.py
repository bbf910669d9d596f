"""Installs into .tools/ what the tests and the linters run, other than Python packages.

A program that is on PATH is left alone. A tool that cannot be had is reported but is no failure: the tests that need
it skip, or with CI=true fail. testkit/programs.py finds what is installed here.
"""

import argparse
import fcntl
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

FOLDER = Path(".tools")
FINISHED = "installed"  # a file in a tool's folder, written last
COMMAND_SECONDS = 900  # the largest download, Triton's 200 MB, at 2 Mbit/s
SHOWN_CHARACTERS = 400

# Runs of conda share one package cache, which two at once can damage.
_conda_turn = threading.Lock()

Installer = Callable[[Path], None]


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Program:
    """Ends up as .tools/NAME/bin/NAME, from its conda-forge package or else its Debian package."""

    name: str
    conda: str | None = None
    debian: str | None = None

    def is_ready(self) -> bool:
        return bool(shutil.which(self.name)) or (FOLDER / self.name / FINISHED).exists()

    def installers(self) -> Iterator[Installer]:
        conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if self.conda and conda:
            yield partial(_from_conda, conda, self.conda)
        if self.debian and shutil.which("apt-get"):
            yield partial(_from_debian, self.debian, self.name)

    def way_out(self) -> str:
        ways = ["Put it on PATH"]
        if self.conda:
            ways.append(f"install micromamba, mamba or conda, which can fetch conda-forge's `{self.conda}`")
        if self.debian:
            ways.append(f"install your system's `{self.debian}` package")
        return ", or ".join(ways)


@dataclass(frozen=True)
class Wheel:
    """Another release of a package than the one in .venv, as a folder for PYTHONPATH."""

    package: str
    version: str

    @property
    def name(self) -> str:
        return f"{self.package}-{self.version}"

    def is_ready(self) -> bool:
        folder = FOLDER / self.name
        description = folder / f"{self.name}.dist-info/WHEEL"
        if not ((folder / FINISHED).exists() and description.exists()):
            return False
        this_python = f"Tag: cp{sys.version_info.major}{sys.version_info.minor}-"
        return this_python in description.read_text()

    def installers(self) -> Iterator[Installer]:
        yield partial(_from_pip, f"{self.package}=={self.version}")

    def way_out(self) -> str:
        return "Check that pip reaches its index, and that the release has a wheel for this Python"


Tool = Program | Wheel

TOOLS: list[Tool] = [
    Program("redis-server", conda="redis-server", debian="redis-server"),
    Program("redis-cli", conda="redis-server", debian="redis-tools"),
    Program("weed", conda="seaweedfs>=4.18"),  # conditional writes arrived in 4.18
    Program("haproxy", debian="haproxy"),
    Program("buf", conda="buf"),
    Program("docker-compose", conda="docker-compose"),
    Program("grpcurl", conda="grpcurl"),
    Program("kustomize", conda="kustomize"),
    Program("wget", conda="wget", debian="wget"),
    Wheel("triton", "3.6.0"),  # the oldest that loradock takes; its compiler accepts less than the later ones
]


def install(tool: Tool) -> str | None:
    """Returns why the tool is still missing, if it is."""
    folder = FOLDER / tool.name
    failures = []
    with _locked(tool):
        if tool.is_ready():  # another run was installing it
            return None
        for installer in tool.installers():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                installer(folder.absolute())
            except Failed as failure:
                failures.append(f"  {failure}")
                shutil.rmtree(folder, ignore_errors=True)
            else:
                (folder / FINISHED).touch()
                return None
    return "\n".join([f"{tool.name} is missing, so what needs it cannot run. {tool.way_out()}.", *failures])


@contextmanager
def _locked(tool: Tool) -> Iterator[None]:
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{tool.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _from_conda(conda: str, package: str, folder: Path) -> None:
    only_conda_forge = ["--override-channels", "--channel", "conda-forge"]
    with _conda_turn:
        _run(conda, "create", "--yes", "--quiet", "--prefix", folder, *only_conda_forge, package)


def _from_debian(package: str, name: str, folder: Path) -> None:
    """Unpacks the package and the libraries that this machine lacks: no root is needed, and no daemon is started."""
    lists = folder / "apt/lists"
    cache = folder / "apt/cache"
    root = folder / "root"
    for needed in (lists / "partial", cache / "archives/partial", folder / "bin"):
        needed.mkdir(parents=True)
    apt = ["apt-get", "-qq", f"-oDir::State::Lists={lists}", f"-oDir::Cache={cache}", "-oDebug::NoLocking=1"]
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", package)
    for archive in cache.glob("archives/*.deb"):
        _run("dpkg", "--extract", archive, root)
    shutil.rmtree(folder / "apt")

    binary = next(root.glob(f"usr/*bin/{name}"), None)
    if binary is None:
        raise Failed(f"The package `{package}` has no {name}.")
    libraries = ":".join(sorted({str(library.parent) for library in root.rglob("lib*.so*")}))
    environment = f"LD_LIBRARY_PATH={shlex.quote(libraries)} " if libraries else ""
    launcher = folder / "bin" / name
    launcher.write_text(f'#!/bin/sh\n{environment}exec {shlex.quote(str(binary))} "$@"\n')
    launcher.chmod(0o755)


def _from_pip(requirement: str, folder: Path) -> None:
    """Tests take the folder for the package, so it appears only once it is whole."""
    unfinished = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    _run(sys.executable, "-m", "pip", "install", *options, "--target", unfinished, requirement)
    unfinished.rename(folder)


def _run(*command: str | Path) -> None:
    shown = shlex.join(map(str, command))
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"`{shown}` did not end within {COMMAND_SECONDS} s.") from None
    if done.returncode:
        raise Failed(f"`{shown}` failed: {done.stdout.strip()[-SHOWN_CHARACTERS:]}")


def main() -> None:
    tools = {tool.name: tool for tool in TOOLS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(tools)}; by default all")
    names = parser.parse_args().names or list(tools)
    if unknown := [name for name in names if name not in tools]:
        parser.error(f"{unknown[0]} is not one of {', '.join(tools)}")

    wanted = [tools[name] for name in names if not tools[name].is_ready()]
    if not wanted:
        return
    print(f"Installing into {FOLDER}: {', '.join(tool.name for tool in wanted)}.", flush=True)
    with ThreadPoolExecutor(len(wanted)) as threads:
        for problem in filter(None, threads.map(install, wanted)):
            print(problem, file=sys.stderr)


if __name__ == "__main__":
    main()
