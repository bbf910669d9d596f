"""Compose's services, with their commands, variables and ports as they are, on a loopback of their own."""

import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from image import Image

_START_SECONDS = 600
_STOP_SECONDS = 60


@contextmanager
def private_network() -> Iterator[list[str]]:
    """The words that run a command in a new network namespace. Nothing else can reach it, or be reached from it."""
    holder = ["bwrap", "--die-with-parent", "--unshare-net", "--ro-bind", "/", "/", "sh", "-c", "echo $$; exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        yield ["nsenter", f"--net=/proc/{int(process.stdout.readline())}/ns/net"]


class Container:
    def __init__(self, name: str, service: dict[str, Any], image: Image, folder: Path, network: list[str]) -> None:
        """`service` is from `docker compose config`. `folder` has the volumes, the logs and the file `hosts`."""
        self.name = name
        self.image = image
        self.env = {key: value for key, value in service.get("environment", {}).items() if value is not None}
        self.volumes: list[str] = []
        self._service = service
        self._folder = folder
        self._network = network
        self._log = folder / f"{name}.log"
        for volume in service.get("volumes", []):
            source = folder / f"volume-{volume['source']}"
            if not source.exists():  # a new volume takes its content and owner from the image
                subprocess.run(["cp", "--archive", image.path(volume["target"]), source], check=True)
            self.volumes += ["--bind", str(source), volume["target"]]

    def start(self) -> None:
        """Returns once the service's health check passes."""
        command = self._command([*self.image.entrypoint, *self._service["command"]])
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + _START_SECONDS
        while self.execute(self._service["healthcheck"]["test"][1:]).returncode:
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{self.name} did not become healthy:\n{self._log.read_text()[-4000:]}")
            time.sleep(2)

    def execute(self, words: Sequence[str], mounts: Sequence[str] = ()) -> subprocess.CompletedProcess[str]:
        return subprocess.run(self._command(words, mounts), capture_output=True, text=True, timeout=_START_SECONDS)

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit code."""
        (init,) = psutil.Process(self._process.pid).children()
        min(init.children(), key=psutil.Process.create_time).terminate()
        return self._process.wait(_STOP_SECONDS)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _command(self, words: Sequence[str], mounts: Sequence[str] = ()) -> list[str]:
        mounts = [*self.volumes, "--ro-bind", str(self._folder / "hosts"), "/etc/hosts", *mounts]
        sizes = {"shared_memory": int(self._service["shm_size"])} if "shm_size" in self._service else {}
        return [*self._network, *self.image.command(words, self.env, mounts, **sizes)]
