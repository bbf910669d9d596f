"""Installs loradock as a user would, outside the checkout, and checks what each extra can and cannot do.

    python scripts/check_package.py wheel   # built now, by way of an sdist
    python scripts/check_package.py git     # from the last commit

To save downloading torch again, the new environment borrows from this one the packages that an extra declares, and
no others. So a dependency that pyproject.toml forgets is missing here too.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = ROOT / "examples/adapters/pirate"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def dependencies(extra: str) -> set[str]:
    """The names of everything that `loradock[extra]` brings in."""
    seen, waiting = set(), [("loradock", ""), ("loradock", extra)]
    while waiting:
        name, extra = wanted = waiting.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        if name == "loradock":
            declared = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
        else:
            declared = importlib.metadata.requires(name) or []
        for needed in map(Requirement, declared):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(needed.name), one) for one in ("", *needed.extras)]
    return {name for name, _ in seen} - {"loradock"}


class Environment:
    def __init__(self, folder: Path, url: str) -> None:
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.url, self.bin = folder, url, folder / "venv/bin"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(("LORADOCK_", "PYTHONPATH"))}

    def install(self, extra: str = "") -> None:
        for distribution in map(importlib.metadata.distribution, dependencies(extra)):
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(distribution.locate_file(top))
        requirement = f"loradock{f'[{extra}]' if extra else ''} @ {self.url}"
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        subprocess.run([*pip, "install", "--quiet", requirement], cwd=self.folder, env=self.env, check=True)

    def run(self, program: str, *arguments: str | Path, code: int | None = 0) -> subprocess.CompletedProcess:
        command = [self.bin / program, *arguments]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=300)
        if code not in (None, done.returncode):
            sys.exit(f"{command} exited {done.returncode}, not {code}:\n{done.stdout}{done.stderr}")
        return done

    def has(self, module: str) -> bool:
        return self.run("python", "-c", f"import {module}", code=None).returncode == 0

    @contextlib.contextmanager
    def server(self, command: str, ready: str):
        """Runs the server command until the block ends, from when the client command `ready` succeeds."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.env["LORADOCK_ADDRESS"] = f"127.0.0.1:{port}"
        arguments = [command, "--model", MODEL, "--port", str(port), "--data-dir", command, "--log-level", "warning"]
        with subprocess.Popen([self.bin / "loradock", *arguments], cwd=self.folder, env=self.env) as process:
            try:
                deadline = time.monotonic() + 600
                while self.run("loradock", ready, code=None).returncode:
                    if process.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"`loradock {command}` did not become ready")
                    time.sleep(1)
                yield
            finally:
                process.terminate()


def expect(promise: str, kept: object) -> None:
    if not kept:
        sys.exit(f"FAILED: {promise}")
    print(f"ok: {promise}", flush=True)


def check(user: Environment) -> None:
    user.install()
    version = next(user.site.glob("loradock-*.dist-info"))
    expect("the bare install has no torch", not user.has("torch"))
    expect("nothing for tests is shipped", not any(map(user.has, ("testkit", "tests", "benchmarks"))))
    expect("--version", version.stem.partition("-")[2] in user.run("loradock", "--version").stdout)
    expect(
        "licence and py.typed", (version / "licenses/LICENSE").exists() and (user.site / "loradock/py.typed").exists()
    )
    for extra, *command in (
        ("store", "store", "--model", MODEL),
        ("executor", "executor", "--model", MODEL, "--store-address", "unix:none"),
        ("gateway", "gateway"),
        ("all", "serve", "--model", MODEL),
    ):
        message = user.run("loradock", *command, code=1).stderr
        expect(f"`{command[0]}` names the extra {extra}", f"[{extra}]" in message and "Traceback" not in message)

    user.install("store")
    expect("the store extra has no torch", not user.has("torch"))
    with user.server("store", ready="list"):
        user.run("loradock", "upload", "pirate", ADAPTER, "--fp8")
        expect("the store extra takes an upload", "pirate" in user.run("loradock", "list").stdout)

    user.install("all")
    with user.server("serve", ready="status"):
        user.run("loradock", "upload", "pirate", ADAPTER)
        prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
        options = ["--adapter", "pirate", "--temperature", "0", "--max-tokens", "8", "--json"]
        text = json.loads(user.run("loradock", "generate", prompt, *options).stdout)["text"]
        expect(f"the all extra serves, uploads and generates: {text!r}", text.startswith("Arrr"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", choices=["wheel", "git"])
    source = parser.parse_args().source
    with tempfile.TemporaryDirectory(prefix="loradock-package-") as name:
        folder, url = Path(name), f"git+{ROOT.as_uri()}".replace("://", "://localhost", 1)  # older pips need a host
        if source == "wheel":
            subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT], check=True)
            url = next(folder.glob("*.whl")).as_uri()
        check(Environment(folder, url))


if __name__ == "__main__":
    main()
