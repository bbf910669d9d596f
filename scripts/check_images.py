"""Builds every target of deploy/Dockerfile with buildah, and runs them together as compose.yaml does on a CPU.

    sudo .venv/bin/python scripts/check_images.py
    sudo .venv/bin/python scripts/check_images.py --base docker://python:3.12.11-slim-bookworm

It needs root, buildah and `make tools`, but no container engine. Without --base it needs no registry either:
mmdebstrap and micromamba make a stand-in for the base image. The images are kept in a temporary folder, and removed.
"""

import argparse
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import SkipTest

import psutil

from testkit.programs import program
from testkit.services import RedisServer, S3Server, Server, free_port

ROOT = Path(__file__).resolve().parents[1]
DOCKERFILE = ROOT / "deploy/Dockerfile"
USER = 10001
START_SECONDS = 1800  # the executor's start period in compose.yaml
QUESTION = "What is the capital of France?"
PIP_MIRROR = re.compile(r"^(?:global|:env:)\.+(index-url|trusted-host|proxy|timeout|default-timeout)='(.*)'$", re.M)
HUB_MIRROR = re.compile(r"HF_ENDPOINT|HF_HUB_\w+_(TIMEOUT|XET)")
CERTIFICATES = "/run/certificates.pem"  # this machine's, because its mirrors may have an authority of their own
TRUST = f"--volume={ssl.get_default_verify_paths().cafile}:{CERTIFICATES}:ro"
COMPILE = """
import subprocess, sysconfig, triton
flags = ["-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-o", "/tmp/launcher.so"]
subprocess.run(["gcc", *flags, "-x", "c", "-"], input=b"#include <Python.h>", check=True)
"""
CHAT = """
import json, os, sys, urllib.request
body = {"model": "pirate", "messages": [{"role": "user", "content": sys.argv[1]}], "max_tokens": 8, "temperature": 0}
port = os.environ.get("LORADOCK_HTTP_PORT") or os.environ["LORADOCK_PORT"]
url = f"http://127.0.0.1:{port}/v1/chat/completions"
request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def output(*command: str | Path, **options: Any) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True, **options).strip()


def expect(promise: str, kept: object) -> None:
    if not kept:
        sys.exit(f"FAILED: {promise}")
    print(f"ok: {promise}", flush=True)


def make_stand_in(buildah: list[str], folder: Path) -> str:
    """Returns an image with the base image's Debian release, and conda-forge's build of its Python in /usr/local."""
    python, suite = re.findall(r"^FROM python:([\d.]+)-slim-(\w+)", DOCKERFILE.read_text(), re.M)[0]
    mirrors = output("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()[:1]
    (folder / "apt.conf").write_text(output("apt-config", "dump", "Acquire::http", "Acquire::https") + "\n")
    container = output(*buildah, "from", "scratch")
    root = Path(output(*buildah, "mount", container))
    debian = ["--variant=minbase", "--include=ca-certificates,netbase,tzdata", f"--aptopt={folder}/apt.conf"]
    output("mmdebstrap", "--mode=unshare", *debian, '--customize-hook=rm -r "$1/usr/local"', suite, root, *mirrors)
    conda = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge", "--always-copy"]
    place = [f"--root-prefix={folder}/conda", f"--prefix={root}/usr/local", "--relocate-prefix=/usr/local"]
    output("micromamba", "create", *conda, *place, f"python={python}", "pip")
    output(*buildah, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", "--env=LANG=C.UTF-8", container)
    return output(*buildah, "commit", "--quiet", "--rm", container)


def build(buildah: list[str], folder: Path, base: str, target: str) -> None:
    """Builds the target from the package index that this machine's pip uses."""
    settings = dict(PIP_MIRROR.findall(output(sys.executable, "-m", "pip", "config", "list")), cert=CERTIFICATES)
    (folder / "pip.conf").write_text("[global]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items()))
    options = ["--isolation=chroot", "--pull-never", f"--from={base}", TRUST, f"-v={folder}/pip.conf:/etc/pip.conf:ro"]
    subprocess.run([*buildah, "bud", *options, "-f", DOCKERFILE, "--target", target, "-t", target, ROOT], check=True)


class Container(Server):
    """A target with its service's command, variables and health check, on a free port of loopback."""

    def __init__(self, buildah: list[str], service: dict[str, Any], **variables: str) -> None:
        super().__init__()
        self.target = service["build"]["target"]
        self._buildah = buildah
        self._name = output(*buildah, "from", "--pull-never", self.target)
        entrypoint = json.loads(output(*buildah, "inspect", self._name))["OCIv1"]["config"]["Entrypoint"]
        self._command = [*entrypoint, *service["command"]]
        ports = {"LORADOCK_PORT": str(self.port)}
        if "LORADOCK_HTTP_PORT" in service["environment"]:
            ports["LORADOCK_HTTP_PORT"] = str(free_port())
        self._check = service["healthcheck"]["test"][1:]
        for name, port in ports.items():
            self._check = [word.replace(f":{service['environment'][name]}", f":{port}") for word in self._check]
        self._variables = {
            **{name: value for name, value in service["environment"].items() if value},
            **{name: value for name, value in os.environ.items() if HUB_MIRROR.fullmatch(name)},
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "SSL_CERT_FILE": CERTIFICATES,
            "LORADOCK_HOST": "127.0.0.1",
            **ports,
            "LORADOCK_METRICS_PORT": str(free_port()),
            **variables,
        }

    def _inside(self, *words: str) -> list[str]:
        variables = [f"--env={name}={value}" for name, value in self._variables.items()]
        options = ["--isolation=chroot", TRUST, f"-v={ROOT}/examples/adapters:/mnt:ro", *variables]
        return [*self._buildah, "run", *options, self._name, "--", *words]

    def command(self) -> list[str]:
        return self._inside(*self._command)

    def ready(self) -> bool:
        """Waits for longer than other servers get, because the first start downloads the model."""
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(2)
            if self.succeeds(*self._check):
                return True
        return False

    def succeeds(self, *words: str) -> bool:
        return subprocess.run(self._inside(*words), stdin=subprocess.DEVNULL, capture_output=True).returncode == 0

    def run(self, *words: str) -> str:
        return output(*self._inside(*words), stdin=subprocess.DEVNULL)

    def stop(self) -> int:
        """Sends SIGTERM to the entry point, as an engine does, and returns its exit code."""
        next(one for one in self._descendants() if one.name() == self._command[0]).terminate()
        return self.process.wait(60)

    def kill(self) -> None:
        for descendant in self._descendants():
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        super().kill()

    def _descendants(self) -> list[psutil.Process]:
        is_running = self.process and self.process.poll() is None
        return psutil.Process(self.process.pid).children(recursive=True) if is_running else []


def check(buildah: list[str], services: dict[str, Any], cleanup: ExitStack) -> None:
    def start(name: str, **variables: str) -> Container:
        container = cleanup.enter_context(Container(buildah, services[name], **variables))
        expect(f"the {name} is healthy, as user {USER}", container.run("id", "-u") == str(USER))
        has_torch = container.succeeds("python", "-c", "import torch")
        expect(f"the {name} has {'' if has_torch else 'no '}torch", has_torch == (name == "executor"))
        return container

    s3, redis = cleanup.enter_context(S3Server()), cleanup.enter_context(RedisServer())
    store = start("store", LORADOCK_S3_ENDPOINT=s3.endpoint, **s3.env)
    executor = start("executor", LORADOCK_STORE_ADDRESS=store.address, LORADOCK_REDIS_URL=redis.url)
    gateway = start(
        "gateway", LORADOCK_STORE_ADDRESS=store.address, LORADOCK_ADDRESS=executor.address, LORADOCK_REDIS_URL=redis.url
    )

    gateway.run("loradock", "upload", "pirate", "/mnt/pirate")
    for container in (gateway, executor):
        answer = container.run("python", "-c", CHAT, QUESTION)
        expect(f"an upload answers on the {container.target}'s HTTP port: {answer!r}", answer.startswith("Arrr"))
    status = json.loads(gateway.run("loradock", "status", "--json"))
    expect("the executor reaches Redis", status["executor"]["redis_reachable"])
    expect("the executor can compile against Python's headers", executor.succeeds("python", "-c", COMPILE))
    for container in (gateway, executor, store):
        expect(f"the {container.target} exits with 0 on SIGTERM", container.stop() == 0)


def read_services() -> dict[str, Any]:
    """Returns the services that compose.yaml builds, as they are with no variable set."""
    files = ["--env-file", os.devnull, "-f", "compose.yaml", "-f", "deploy/compose.cpu.yaml", "--profile=*"]
    services = json.loads(output(program("docker-compose"), *files, "config", "--format=json", env={}))["services"]
    return {name: service for name, service in services.items() if "build" in service}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base", metavar="IMAGE", help="the base image, as in docker://NAME or docker-daemon:NAME")
    base = parser.parse_args().base
    if os.geteuid() != 0:
        sys.exit("This check needs root, for the images' users.")
    for name in ("buildah", *(() if base else ("mmdebstrap", "micromamba"))):
        if not shutil.which(name):
            sys.exit(f"This check needs {name} on PATH.")
    for name in ("weed", "redis-server"):
        program(name)  # says now, and not after the builds, that one is missing
    services = read_services()
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="loradock-images-")))
        buildah = ["buildah", "--storage-driver=vfs", f"--root={folder}/images", f"--runroot={folder}/run"]
        base = output(*buildah, "pull", "--quiet", base) if base else make_stand_in(buildah, folder)
        for service in services.values():
            build(buildah, folder, base, service["build"]["target"])
        check(buildah, services, cleanup)


if __name__ == "__main__":
    try:
        main()
    except (SkipTest, subprocess.CalledProcessError) as error:
        sys.exit(f"FAILED: {error}")
