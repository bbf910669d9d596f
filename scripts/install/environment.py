"""The folder .venv: which Python it has, and whether the last install into it finished."""

import hashlib
import importlib.util
import platform
import shutil
import subprocess
import sys
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FOLDER = Path(".venv")
PYTHON = FOLDER / "bin/python"
PIP = (str(PYTHON), "-m", "pip", "--disable-pip-version-check", "--no-input")
LOG = FOLDER / "install.log"
DOWNLOADS = FOLDER / "downloads"
_STAMP = FOLDER / "installed"  # the digest of the inputs, then the extras
_INPUTS = (Path("pyproject.toml"), Path("constraints.txt"))


def is_other_python() -> bool:
    """Whether .venv is missing, broken, or made by another Python than the one that runs this."""
    question = "import os, sys; print(os.path.realpath(sys.base_prefix), sys.version)"
    try:
        answer = subprocess.run([PYTHON, "-c", question], capture_output=True, text=True)
    except OSError:
        return True
    return answer.stdout.strip() != f"{Path(sys.base_prefix).resolve()} {sys.version}"


def has_pip() -> bool:
    return subprocess.run([*PIP, "--version"], capture_output=True).returncode == 0


def has(extras: list[str]) -> bool:
    if not _STAMP.exists():
        return False
    return {_digest(), *extras} <= set(_STAMP.read_text().split())


def packages() -> set[Path]:
    return set(FOLDER.glob("lib/python*/site-packages/*.dist-info"))


def create() -> None:
    package = f"python{sys.version_info.major}.{sys.version_info.minor}-venv"
    refusal = (
        f"Python {platform.python_version()} cannot make a virtual environment with pip: "
        f"on Debian or Ubuntu, run 'sudo apt-get install {package}'."
    )
    if not importlib.util.find_spec("ensurepip"):
        sys.exit(refusal)

    verb = "Replacing" if FOLDER.exists() else "Making"
    print(f"{verb} .venv with Python {platform.python_version()}.")
    try:
        if FOLDER.is_symlink():  # what it points to may serve other checkouts
            FOLDER.unlink()
        venv.create(FOLDER, clear=True, symlinks=True, with_pip=True)
    except subprocess.CalledProcessError:
        sys.exit(refusal)
    except OSError as error:
        sys.exit(f"Cannot make .venv: {error}.")


@contextmanager
def changing(extras: list[str]) -> Iterator[None]:
    """The extras count as installed only if the block runs to its end."""
    digest = _digest()
    _STAMP.unlink(missing_ok=True)
    _forget_half_unpacked()
    shutil.rmtree(DOWNLOADS, ignore_errors=True)
    DOWNLOADS.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(DOWNLOADS, ignore_errors=True)
    _STAMP.write_text(" ".join([digest, *extras]))


def _forget_half_unpacked() -> None:
    """pip would take these for installed. It writes INSTALLER only once a package's files are all there."""
    for package in packages():
        if not (package / "INSTALLER").exists():
            shutil.rmtree(package)


def _digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in _INPUTS)).hexdigest()
