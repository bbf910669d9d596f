"""Finds the outside programs that tests run: on PATH, or else in .tools/, where `make tools` puts them."""

import os
import shutil
from pathlib import Path
from typing import NoReturn

import pytest

TOOLS = Path(__file__).resolve().parents[1] / ".tools"


def program(name: str) -> str:
    """The program's path."""
    return shutil.which(name) or str(tool_folder(name) / "bin" / name)


def tool_folder(name: str) -> Path:
    """Where scripts/install_tools.py has installed the tool."""
    if not (TOOLS / name / "installed").exists():
        _cannot_run(f"{name} is missing. Run `make tools`, which installs it or says what it needs.")
    return TOOLS / name


def _cannot_run(reason: str) -> NoReturn:
    """The test skips. In CI it fails, so that no check is lost unnoticed."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
