"""Finds the outside programs that tests run: on PATH, or else in .tools/, where `make tools` puts them."""

import os
import shutil
from pathlib import Path
from unittest import SkipTest

TOOLS = Path(__file__).resolve().parents[1] / ".tools"


def program(name: str) -> str:
    """Returns the program's path."""
    return shutil.which(name) or str(tool_folder(name) / "bin" / name)


def tool_folder(name: str) -> Path:
    """Returns the folder in which scripts/install_tools.py has installed the tool.

    If it is missing, a test skips. In CI the test fails, so that no check is lost unnoticed.
    """
    if not (TOOLS / name / "installed").exists():
        missing = FileNotFoundError if os.environ.get("CI", "").lower() in ("true", "1") else SkipTest
        raise missing(f"{name} is missing. Run `make tools`, which installs it or says what it needs.")
    return TOOLS / name
