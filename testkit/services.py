"""Real Redis, S3 and HAProxy servers on loopback, which tests can kill, pause and bring back on the same port.

with RedisServer() as redis, S3Server() as s3:
    start_store("--s3-url", s3.new_url(), "--s3-endpoint", s3.endpoint, env=s3.env)
"""

import csv
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import redis
import redis.backoff
import redis.retry

from testkit.programs import program

__all__ = ["Haproxy", "RedisServer", "S3Server", "Server", "free_port", "program"]

HAPROXY_CONFIG = Path(__file__).resolve().parents[1] / "deploy/haproxy/haproxy.cfg"
_START_SECONDS = 120
_claims: list[socket.socket] = []


def free_port() -> int:
    """A loopback port that stays ours until this process ends, even while the server on it is down.

    It lies below the range that the kernel hands to outgoing connections, and an abstract socket claims it
    against other pytest workers.
    """
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0loradock-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port


class Server(ABC):
    """An outside program on a port of its own. Its folder lasts through restarts, until `close`."""

    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.env: dict[str, str] = {}
        self.process: subprocess.Popen | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="loradock-")  # a short path: it holds unix sockets
        self.folder = Path(self._folder.name)

    @abstractmethod
    def command(self) -> list[str]: ...

    @abstractmethod
    def ready(self) -> bool: ...

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def start(self):
        """Returns once the server answers. Does nothing to one that is running."""
        if self.process:
            return self
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                cwd=self.folder,
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not self.ready():
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log[-4000:]}")
                time.sleep(0.1)
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self):
        self.kill()
        return self.start()

    def pause(self):
        """The server still takes connections, but answers nothing."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)  # its threads stop one by one

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        self.kill()
        self._folder.cleanup()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close()


class RedisServer(Server):
    """Keeps nothing on disk, so a restart empties it."""

    @property
    def url(self) -> str:
        return f"redis://{self.address}/0"

    def client(self) -> redis.Redis:
        never = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        return redis.Redis.from_url(self.url, decode_responses=True, socket_timeout=10, retry=never)

    def command(self):
        return [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def ready(self):
        try:
            with self.client() as client:
                return client.ping()
        except redis.RedisError:
            return False


class S3Server(Server):
    """SeaweedFS with one bucket. Objects outlast a restart, which takes it 15 s; a pause is much quicker."""

    bucket = "loradock"

    def __init__(self):
        super().__init__()
        self.endpoint = f"http://{self.address}"
        self.url = f"s3://{self.bucket}/adapters"
        self.env = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._flags = weed_loopback_flags(self.port, self.folder)

    def new_url(self) -> str:
        """An empty prefix of the bucket, so that tests can share the server."""
        return f"s3://{self.bucket}/{uuid.uuid4().hex}"

    def client(self, timeout: float = 60):
        return boto3.session.Session(
            self.env["AWS_ACCESS_KEY_ID"], self.env["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1"
        ).client(
            "s3",
            endpoint_url=self.endpoint,
            config=botocore.config.Config(
                read_timeout=timeout,
                retries={"total_max_attempts": 1},
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    def command(self):
        return [program("weed"), "server", "-s3", "-volume.max=64", "-master.volumeSizeLimitMB=1024", *self._flags]

    def start(self):
        self._probe = self.client(timeout=2)  # a write sent too early can hang
        return super().start()

    def close(self):
        super().close()
        remove_weed_sockets(self._flags)

    def ready(self):
        """The S3 port opens before the volumes behind it do, so only a write and a read show that it works."""
        try:
            if not self._probe.list_buckets()["Buckets"]:
                self._probe.create_bucket(Bucket=self.bucket)
            self._probe.put_object(Bucket=self.bucket, Key="ready", Body=b"ready")
            self._probe.get_object(Bucket=self.bucket, Key="ready")["Body"].read()
            self._probe.delete_object(Bucket=self.bucket, Key="ready")
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False
        return True


class Haproxy(Server):
    """The proxy as deploy/haproxy configures it, before the servers at these addresses."""

    def __init__(self, executors: list[str], stores: list[str], *, round_robin: bool = False):
        super().__init__()
        self.env = {"PROXY_BIND": self.address}
        self._names = {address: f"s{n}" for n, address in enumerate([*executors, *stores])}
        lines = ["global", f"stats socket {self.folder}/stats.sock", "backend executors from pool"]
        lines += ["balance roundrobin"] if round_robin else []
        lines += [f"server {self._names[address]} {address}" for address in executors]
        lines += ["backend stores from pool", "balance leastconn"]
        lines += [f"server {self._names[address]} {address}" for address in stores]
        (self.folder / "servers.cfg").write_text("\n".join(lines) + "\n")

    def command(self):
        return [program("haproxy"), "-db", "-f", str(HAPROXY_CONFIG), "-f", "servers.cfg"]

    def up(self) -> set[str]:
        """The servers that get new requests."""
        with socket.socket(socket.AF_UNIX) as stats:
            stats.connect(f"{self.folder}/stats.sock")
            stats.sendall(b"show stat\n")
            with stats.makefile() as lines:
                rows = {row["svname"]: row for row in csv.DictReader(lines)}
        return {address for address, name in self._names.items() if rows[name]["status"].startswith("UP")}

    def ready(self):
        try:
            self.up()
        except OSError:
            return False
        return True


def weed_loopback_flags(s3_port: int, folder: Path) -> list[str]:
    """Keeps `weed server` to loopback, free ports and one folder. By default it uses the machine's own address."""
    others = ["master.port", "volume.port", "filer.port"]
    others += [f"{part}.port.grpc" for part in ("master", "volume", "filer", "s3")]
    return [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        f"-s3.port={s3_port}",
        "-s3.port.iceberg=0",
        *(f"-{flag}={free_port()}" for flag in others),
        f"-dir={folder}",
        f"-filer.localSocket={folder}/filer.sock",
        f"-s3.localSocket={folder}/s3.sock",
        "-volume.minFreeSpace=100MiB",
    ]


def remove_weed_sockets(flags: list[str]) -> None:
    """SeaweedFS keeps a unix socket in /tmp for each gRPC port, and no flag moves them."""
    for flag in flags:
        part, is_grpc, port = flag.removeprefix("-").partition(".port.grpc=")
        if is_grpc:
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)
