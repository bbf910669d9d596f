"""Real `loradock serve`, `store` and `executor` processes on loopback. Keyword arguments become flags.

with Store(model) as store, Executor(model, store.address, max_slots=2) as executor, executor.client() as client:
    client.upload("a", folder)
"""

import json
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil
from prometheus_client.parser import text_string_to_metric_families

from loradock.client import Client
from testkit.services import Server, free_port

# Small memory and one thread, so that several executors fit on a small machine.
SMALL_EXECUTOR = {"device": "cpu", "pool_size": "64MiB", "kv_cache_size": "128MiB", "host_cache_size": "128MiB"}
SMALL_EXECUTOR["speculation"] = False  # as in engine.py


def eventually(check, timeout=60.0):
    """Polls until `check()` is true, and returns what it returned."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"still false after {timeout:g} s"
        time.sleep(0.05)
    return value


class Loradock(Server):
    """`start` returns when it is ready. A flag given as None is left out; `flags` may change between starts."""

    def __init__(self, verb, **flags):
        super().__init__()
        self.verb = verb
        self.flags = {"port": self.port, "metrics_port": free_port(), "log_format": "json"} | flags
        self.env = {"OMP_NUM_THREADS": "1"}
        self._log_start = 0

    def command(self):
        words = [sys.executable, "-m", "loradock_cli", self.verb]
        for name, value in self.flags.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif value is not None:
                words += [f"--{flag}={one}" for one in (value if isinstance(value, list | tuple) else [value])]
        return words

    def start(self):
        if self.process and self.process.poll() is not None:
            self.process = None
        if not self.process and (self.folder / "log").exists():
            self._log_start = len(self.log)
        return super().start()

    def ready(self):
        return any(event["message"] == "ready" for event in self.events())

    def events(self):
        """The JSON log lines since the last start."""
        found = []
        for line in self.log[self._log_start :].splitlines():
            with suppress(ValueError):
                found.append(json.loads(line))
        return [event for event in found if isinstance(event, dict)]

    @property
    def pid(self):
        return self.process.pid

    @property
    def url(self):
        """The root of the OpenAI API, on a server that was given `http_port`."""
        return f"{'https' if self.flags.get('tls_cert') else 'http'}://127.0.0.1:{self.flags['http_port']}"

    def openai(self, key, **options):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, **options)

    def engine(self):
        return self._child("gpu_executor.core.worker")

    def http_process(self):
        return self._child("loradock_cli.http_child")

    def _child(self, module):
        return next(child for child in psutil.Process(self.pid).children() if module in child.cmdline())

    @contextmanager
    def engine_frozen(self):
        """Requests stay exactly where they are, however fast the model is."""
        engine = self.engine()
        engine.suspend()
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                engine.resume()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)

    def wait(self, timeout=60):
        """Returns the exit code."""
        code = self.process.wait(timeout)
        self.process = None
        return code

    def close(self):
        if self.process and self.process.poll() is None:
            self.resume()
            self.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.wait(5)
        super().close()

    def client(self, **options):
        return Client(self.address, **{"store_address": self.flags.get("store_address")} | options)

    def metrics(self):
        """Each sample's value, by `name` or `name{label=value,...}` with the labels sorted."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        host = self.flags.get("host", "127.0.0.1")
        with direct.open(f"http://{host}:{self.flags['metrics_port']}/metrics", timeout=30) as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
        values = {}
        for sample in (sample for family in families for sample in family.samples):
            labels = ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()))
            values[f"{sample.name}{{{labels}}}" if labels else sample.name] = sample.value
        return values


class Ranks(Loradock):
    """`loradock rank`. It is ready only once its executor is, so `start` does not wait."""

    def __init__(self, rendezvous, rank, **flags):
        super().__init__("rank")
        self.flags = {"rendezvous": rendezvous, "rank": rank} | flags

    def ready(self):
        return True


class Serve(Loradock):
    def __init__(self, model, **flags):
        super().__init__("serve", **{"model": model, "data_dir": "data"} | SMALL_EXECUTOR | flags)


class Store(Loradock):
    def __init__(self, model, s3=None, **flags):
        """On a folder of its own, or on a new prefix of the S3Server `s3`."""
        bucket = {"s3_url": s3.new_url(), "s3_endpoint": s3.endpoint} if s3 else {}
        super().__init__("store", **{"model": model, "data_dir": "data"} | bucket | flags)
        self.env |= s3.env if s3 else {}


class Executor(Loradock):
    def __init__(self, model, store_address, **flags):
        super().__init__("executor", **{"model": model, "store_address": store_address} | SMALL_EXECUTOR | flags)
