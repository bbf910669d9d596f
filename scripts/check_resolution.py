"""Resolves the installs of `make demo` and `make install` as an ordinary Linux machine would, and installs nothing.

A machine with torch's CPU build cannot tell whether they resolve: only the CUDA build, which users get, pins Triton.
Run it in the project's folder. Any arguments go to `uv pip compile`.
"""

import re
import subprocess
import sys
from pathlib import Path

PYTHONS = ("3.11", "3.13")
EXTRAS = (("all",), ("all", "dev"))


def resolve(python: str, extras: tuple[str, ...], uv_options: list[str]) -> subprocess.CompletedProcess[str]:
    command = [
        *(sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml"),
        *(f"--extra={extra}" for extra in extras),
        "--constraint=constraints.txt",
        "--only-binary=:all:",
        "--no-config",
        "--system-certs",
        "--python-platform=x86_64-manylinux_2_28",
        f"--python-version={python}",
        f"--python={sys.executable}",
        "--annotation-style=line",
        *uv_options,
    ]
    return subprocess.run(command, capture_output=True, text=True)


def problem(resolved: subprocess.CompletedProcess[str]) -> str | None:
    if resolved.returncode:
        return resolved.stderr.strip()
    # Where torch and constraints.txt both pin Triton, the resolver has compared them. So both must.
    triton = re.search(r"^(triton==\S+) +# via (.+)$", resolved.stdout, re.MULTILINE)
    if not triton or "torch" not in triton[2].split(", "):
        return "This torch asks for no Triton, so it is not the build that users get."
    if triton[1] not in Path("constraints.txt").read_text().splitlines():
        return f"torch takes {triton[1]}, and constraints.txt does not pin that."
    return None


def main(uv_options: list[str]) -> None:
    for python in PYTHONS:
        for extras in EXTRAS:
            promise = f"loradock[{','.join(extras)}] resolves on Python {python}, with the pinned Triton"
            if reason := problem(resolve(python, extras, uv_options)):
                sys.exit(f"FAILED: {promise}\n{reason}")
            print(f"ok: {promise}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
