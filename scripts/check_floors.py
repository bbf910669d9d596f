"""Installs the gateway's extra at the lowest versions that pyproject.toml allows, and tests a gateway on them.

The tests themselves run in this environment. Any arguments replace the test files, and go to pytest.
"""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
# These call a gateway process in front of a scripted executor, so they load no model.
TESTS = [
    f"tests/loradock_gateway/test_{name}.py" for name in ("mapping", "responses", "anthropic", "connections", "tls")
]


def declared() -> list[Requirement]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [Requirement(line) for line in project["dependencies"] + project["optional-dependencies"]["gateway"]]


def uv(*arguments: str | Path) -> bytes:
    command = [sys.executable, "-m", "uv", "--no-config", "--system-certs", "--quiet", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def install(folder: Path) -> Path:
    """Returns the new environment's Python. Exits if a floor cannot be installed, since nothing would then test it."""
    python = folder / "bin/python"
    uv("venv", "--python", sys.executable, folder)
    options = ["--python", str(python), "--resolution=lowest-direct", "--only-binary=:all:"]
    uv("pip", "install", *options, *map(str, declared()))
    listed = json.loads(uv("pip", "list", "--python", python, "--format=json"))
    installed = {canonicalize_name(package["name"]): Version(package["version"]) for package in listed}
    if "torch" in installed:
        sys.exit("FAILED: the gateway's extra brings torch")
    for requirement in declared():
        (floor,) = (Version(clause.version) for clause in requirement.specifier if clause.operator == ">=")
        if (lowest := installed[canonicalize_name(requirement.name)]) != floor:
            sys.exit(f"FAILED: pyproject.toml says {requirement}, but the lowest that installs is {lowest}")
    return python


def main(pytest_arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="loradock-floors-") as folder:
        env = os.environ | {"TESTKIT_GATEWAY_PYTHON": str(install(Path(folder))), "PYTHONPATH": str(ROOT)}
        return subprocess.call([sys.executable, "-m", "pytest", "-q", *(pytest_arguments or TESTS)], cwd=ROOT, env=env)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
