"""Builds deploy/Dockerfile and runs compose.yaml's CPU stack from the result, without a container engine.

    sudo .venv/bin/python scripts/check_images

Each stage's commands run in a minimal Debian that holds only what the stage copies. It needs root, for namespaces and
for the images' users, and apt-get and micromamba. It writes to one temporary folder, about 12 GB with torch's CUDA
build. pip's variables are passed on, so PIP_FIND_LINKS can offer a CPU build.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from building import Builder
from containers import Container, private_network
from dockerfile import read_stages
from stand_ins import StandIns

ROOT = Path(__file__).resolve().parents[2]
SERVICES = ("seaweedfs", "redis", "store", "executor", "gateway")  # each after those that it needs
RANKS = 3  # the default model has three KV heads
QUESTION = "What is the capital of France?"

DOWNLOAD = "import sys; from loradock.model_files import ModelFiles; ModelFiles.open(sys.argv[1]).weight_files()"
COMPILE = """
import subprocess, sysconfig, triton
flags = ["-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-o", "/tmp/launcher.so"]
subprocess.run(["gcc", *flags, "-x", "c", "-"], input=b"#include <Python.h>", check=True)
"""
CHAT = """
import json, sys, urllib.request
body = {"model": "pirate", "messages": [{"role": "user", "content": sys.argv[1]}], "max_tokens": 8, "temperature": 0}
headers = {"Content-Type": "application/json"}
request = urllib.request.Request("http://127.0.0.1:8000/v1/chat/completions", json.dumps(body).encode(), headers)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def expect(promise: str, kept: object) -> None:
    if not kept:
        sys.exit(f"FAILED: {promise}")
    print(f"ok: {promise}", flush=True)


def output(container: Container, *words: str) -> str:
    done = container.execute(words, ["--ro-bind", str(ROOT / "examples/adapters"), "/mnt"])
    if done.returncode:
        sys.exit(f"FAILED in {container.name}: {words}\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def read_services() -> dict[str, Any]:
    files = ["--env-file", os.devnull, "-f", "compose.yaml", "-f", "deploy/compose.cpu.yaml"]
    command = ["docker-compose", *files, "--profile", "gateway", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}))["services"]


def build(folder: Path, python_version: str | None, cleanup: ExitStack) -> dict[str, Container]:
    stages = read_stages((ROOT / "deploy/Dockerfile").read_text())
    stand_ins = StandIns(folder, next(iter(stages.values())).parent, python_version)
    os.environ["PATH"] = f"{stand_ins.install_tools()}:{os.environ['PATH']}"
    services = read_services()
    expect("every service of the stack is covered", set(services) == set(SERVICES))

    builder = Builder(stages, ROOT, stand_ins.python(), folder)
    network = cleanup.enter_context(private_network())
    (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()} {' '.join(SERVICES)}\n")
    containers = {}
    for name in SERVICES:
        service = services[name]
        image = builder.build(service["build"]["target"]) if "build" in service else stand_ins.service(service["image"])
        containers[name] = Container(name, service, image, folder, network)
    return containers


def check(containers: dict[str, Container], cleanup: ExitStack) -> None:
    store = containers["store"]
    executor = containers["executor"]
    gateway = containers["gateway"]
    for container in (store, executor, gateway):
        expect(f"{container.name} does not run as root", output(container, "id", "-u") != "0")
        has_torch = container.execute(["python", "-c", "import torch"]).returncode == 0
        expect(
            f"{container.name} has {'' if container is executor else 'no '}torch", has_torch == (container is executor)
        )
    expect("the executor can compile against Python's headers", output(executor, "python", "-c", COMPILE) == "")

    # The stack's network reaches no hub, so the image fills the cache volume first.
    executor.image.run_online(["python", "-c", DOWNLOAD, executor.env["LORADOCK_MODEL"]], executor.volumes)
    for container in (store, executor):
        container.env["HF_HUB_OFFLINE"] = "1"

    for container in containers.values():
        container.start()
        cleanup.callback(container.kill)
        print(f"ok: {container.name} is healthy", flush=True)
    output(gateway, "loradock", "upload", "pirate", "/mnt/pirate")
    answer = output(gateway, "python", "-c", CHAT, QUESTION)
    expect(f"an upload answers through the gateway: {answer!r}", answer.startswith("Arrr"))
    status = json.loads(output(gateway, "loradock", "status", "--json"))
    expect("the executor reaches Redis", status["executor"]["redis_reachable"])

    expect("the executor exits with 0 on SIGTERM", executor.stop() == 0)
    executor.env["LORADOCK_TENSOR_PARALLEL"] = str(RANKS)
    executor.start()
    answer = output(gateway, "python", "-c", CHAT, QUESTION)
    expect(f"{RANKS} ranks answer too: {answer!r}", answer.startswith("Arrr"))
    for container in (executor, store):
        expect(f"{container.name} exits with 0 on SIGTERM", container.stop() == 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", metavar="3.N", help="another Python than the Dockerfile's")
    python_version = parser.parse_args().python
    if os.geteuid() != 0:
        sys.exit("This check needs root, for namespaces and for the images' users.")
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="loradock-images-")))
        check(build(folder, python_version, cleanup), cleanup)


if __name__ == "__main__":
    main()
