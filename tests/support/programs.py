"""Finds the outside programs that tests run: on PATH, or else installed into .tools/ from conda-forge or Debian.

`python -m tests.support.programs NAME` prints a program's path, for use in scripts.
"""

import fcntl
import functools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / ".tools"

# program: (conda-forge package, Debian package)
PACKAGES = {
    "buf": ("buf", None),
    "docker-compose": ("docker-compose", None),
    "grpcurl": ("grpcurl", None),
    "haproxy": (None, "haproxy"),
    "kustomize": ("kustomize", None),
    "redis-cli": ("redis-server", "redis-tools"),
    "redis-server": ("redis-server", "redis-server"),
    "weed": ("seaweedfs>=4.18", None),  # conditional writes arrived in 4.18
    "wget": ("wget", "wget"),
}


class Missing(Exception):
    pass


def program(name: str) -> str:
    """The program's path. Without it the test skips; in CI it fails, so that no check is lost unnoticed."""
    found = _find(name)
    if isinstance(found, Missing):
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(str(found), pytrace=False)
        pytest.skip(str(found))
    return found


@functools.cache
def _find(name: str) -> str | Missing:
    if found := shutil.which(name):
        return found
    conda_package, debian_package = PACKAGES[name]
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    ways = []
    if conda_package and conda:
        ways.append(functools.partial(_from_conda, conda, conda_package))
    if debian_package and shutil.which("apt-get"):
        ways.append(functools.partial(_from_debian, debian_package, name))

    prefix, problems = TOOLS / name, []
    TOOLS.mkdir(exist_ok=True)
    with open(TOOLS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other pytest workers may want the same program
        finished = prefix / "installed"
        while ways and not finished.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                ways.pop(0)(prefix)
                finished.touch()
            except subprocess.CalledProcessError as error:
                problems.append(f" `{shlex.join(map(str, error.cmd))}` failed: {error.stdout.strip()[-400:]}")
        if finished.exists():
            return str(prefix / "bin" / name)

    hints = []
    if conda_package:
        hints.append(f"install micromamba, mamba or conda, so that the tests can fetch conda-forge's `{conda_package}`")
    if debian_package:
        hints.append(f"install your system's `{debian_package}` package")
    return Missing(f"{name} is missing. Put it on PATH, or {', or '.join(hints)}.{''.join(problems)}")


def _run(*command: str | Path) -> None:
    subprocess.run(
        command, check=True, text=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def _from_conda(conda: str, package: str, prefix: Path) -> None:
    _run(conda, "create", "--yes", "--quiet", "--prefix", prefix, "--override-channels", "-c", "conda-forge", package)


def _from_debian(package: str, name: str, prefix: Path) -> None:
    """Unpacks the package and the libraries that this machine lacks: no root is needed, and no daemon is started."""
    lists, cache, root = prefix / "apt/lists", prefix / "apt/cache", prefix / "root"
    for folder in (lists / "partial", cache / "archives/partial", prefix / "bin"):
        folder.mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={lists}", "-o", f"Dir::Cache={cache}", "-oDebug::NoLocking=1"]
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", package)
    for archive in cache.glob("archives/*.deb"):
        _run("dpkg", "--extract", archive, root)
    shutil.rmtree(prefix / "apt")
    libraries = ":".join(sorted({str(library.parent) for library in root.rglob("lib*.so*")}))
    environment = f"LD_LIBRARY_PATH={shlex.quote(libraries)} " if libraries else ""
    binary = next(root.glob(f"usr/*bin/{name}"))
    launcher = prefix / "bin" / name
    launcher.write_text(f'#!/bin/sh\n{environment}exec {shlex.quote(str(binary))} "$@"\n')
    launcher.chmod(0o755)


if __name__ == "__main__":
    path = _find(sys.argv[1])
    if isinstance(path, Missing):
        sys.exit(str(path))
    print(path)
