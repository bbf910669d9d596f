"""compose.yaml without a Docker engine: `docker compose config` reads it, and its services run as plain processes."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from loradock.client import Client
from loradock.errors import Unauthenticated
from loradock.settings import parse_bytes
from testkit.models import Reference
from testkit.services import Server, free_port, program, remove_weed_sockets, weed_loopback_flags

ROOT = Path(__file__).parents[2]
CPU = ("-f", "deploy/compose.cpu.yaml")
PROFILES = ("--profile", "gateway", "--profile", "monitoring")
KEY = "one key for the store, the executor and their clients"
OURS = {"loradock": Path(sys.executable).with_name("loradock"), "healthcheck.py": ROOT / "deploy/healthcheck.py"}


def config(*options, **variables):
    command = [program("docker-compose"), "--env-file", os.devnull, "-f", "compose.yaml", *options]
    done = subprocess.run(
        [*command, "config", "--format", "json"], cwd=ROOT, env=variables, check=True, stdout=subprocess.PIPE
    )
    return json.loads(done.stdout)["services"]


def test_the_default_stack_has_a_gpu_and_one_switch_takes_it_away():
    gpu, cpu = config(), config(*CPU)
    assert set(gpu) == set(cpu) == {"seaweedfs", "redis", "store", "executor"}
    assert gpu["executor"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert gpu["executor"]["environment"]["LORADOCK_DEVICE"] == "cuda"
    assert "deploy" not in cpu["executor"]
    assert cpu["executor"]["environment"]["LORADOCK_DEVICE"] == "cpu"


def test_services_are_pinned_checked_and_on_loopback():
    services = config(*PROFILES)
    assert set(services) - set(config()) == {"gateway", "prometheus", "grafana"}
    for service in services.values():
        assert "build" in service or re.search(r":v?\d+\.\d+", service["image"])
        assert service["healthcheck"]["test"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(need["condition"] == "service_healthy" for need in service.get("depends_on", {}).values())
        assert all(Path(one["source"]).is_file() for one in service.get("volumes", []) if one["type"] == "bind")


def test_our_servers_listen_without_keys_only_because_they_say_so():
    for service in config(*PROFILES).values():
        if "build" in service:
            assert "--allow-anonymous" in service["command"]
            assert not service["environment"].get("LORADOCK_API_KEY")


@pytest.mark.parametrize("variables", [{}, {"HOST_CACHE_GIB": "24"}])
def test_shared_memory_holds_the_host_cache(variables):
    executor = config(**variables)["executor"]
    assert int(executor["shm_size"]) >= parse_bytes(executor["environment"]["LORADOCK_HOST_CACHE_SIZE"])


class Network:
    """Moves the containers' hosts to loopback, and their ports to free ones."""

    def __init__(self, services):
        self._hosts = re.compile(rf"\b(?:{'|'.join(services)})(?=:\d)|0\.0\.0\.0")
        self.ports = {port: free_port() for port in (8333, 6379, 50051, 50052, 9101, 9102, 8000, 8001)}

    def rewrite(self, text: str) -> str:
        text = self._hosts.sub("127.0.0.1", text)
        return re.sub(r"(?:^|(?<=[:=]))\d{4,5}\b", lambda port: str(self.ports.get(int(port[0]), port[0])), text)


class Container(Server):
    """A service's command, environment and health check, with a folder for its /data volume."""

    def __init__(self, name, service, network):
        super().__init__()
        self._network = network
        self._check = [self._rewrite(word) for word in service["healthcheck"]["test"][1:]]
        self._command = [self._rewrite(word) for word in service["command"]]
        self.env = {key: self._rewrite(value) for key, value in service.get("environment", {}).items() if value}
        self.env["OMP_NUM_THREADS"] = "1"
        self.published = [network.rewrite(f"127.0.0.1:{port['target']}") for port in service.get("ports", [])]
        if "build" in service:  # the images' entry points
            self._command.insert(0, "loradock")
        elif name == "seaweedfs":
            self._command = ["weed", *self._command, *weed_loopback_flags(network.ports[8333], self.folder)]

    def _rewrite(self, text):
        return re.sub(r"(?:^|(?<==))/data$", str(self.folder), self._network.rewrite(text))

    @staticmethod
    def _resolve(name, *arguments):
        return [sys.executable, OURS[name], *arguments] if name in OURS else [program(name), *arguments]

    def command(self):
        return self._resolve(*self._command)

    def ready(self):
        return subprocess.run(self._resolve(*self._check), capture_output=True).returncode == 0

    def close(self):
        super().close()
        remove_weed_sockets(self._command)


@pytest.fixture(scope="module")
def stack(tiny_llama):
    services = config(*CPU, "--profile", "gateway", MODEL=str(tiny_llama), HOST_CACHE_GIB="1", LORADOCK_API_KEY=KEY)
    network, running = Network(services), {}
    with ExitStack() as cleanup:

        def up(name):
            for needed in services[name].get("depends_on", {}):
                up(needed)
            if name not in running:
                running[name] = Container(name, services[name], network)
                cleanup.callback(running[name].close)
                running[name].start()

        up("gateway")
        assert set(running) == set(services)
        yield network, running


@pytest.fixture(scope="module")
def answer(stack, tiny_adapters):
    _, running = stack
    with Client(running["executor"].published[0], running["store"].published[0], KEY) as client:
        client.upload("a", tiny_adapters["a"])
        assert client.status().executor.redis_reachable
        return client.generate([5, 6, 7], adapter="a", max_tokens=8, temperature=0, ignore_eos=True)


def test_the_stack_serves_an_upload(answer, tiny_llama, tiny_adapters):
    Reference(tiny_llama, tiny_adapters["a"]).assert_greedy([5, 6, 7], answer.token_ids, answer.logprobs)


@pytest.mark.parametrize("service", ["executor", "gateway"])
def test_the_openai_endpoint_reaches_both_services_and_requires_the_key(stack, answer, service):
    with openai.OpenAI(base_url=f"http://{stack[1][service].published[-1]}/v1", api_key=KEY) as api:
        assert "a" in [model.id for model in api.models.list()]
        assert api.completions.create(model="a", prompt="Hello", max_tokens=2).usage.completion_tokens > 0
        with pytest.raises(openai.AuthenticationError):
            api.with_options(api_key="another").completions.create(model="a", prompt="Hello", max_tokens=2)


def test_both_services_require_the_key_that_compose_was_given(stack):
    with Client(stack[1]["executor"].published[0], stack[1]["store"].published[0]) as client:
        for call in (client.status, client.models):
            with pytest.raises(Unauthenticated):
                call()


def test_the_health_check_fails_without_a_server():
    for target in (f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}/health"):
        assert subprocess.run([sys.executable, OURS["healthcheck.py"], target], capture_output=True).returncode == 1


def test_the_dashboard_and_the_autoscaler_use_only_metrics_that_prometheus_scrapes(stack, answer):
    network, _ = stack
    exported = set()
    for job in yaml.safe_load((ROOT / "deploy/monitoring/prometheus.yaml").read_text())["scrape_configs"]:
        (target,) = job["static_configs"][0]["targets"]
        with urllib.request.urlopen(f"http://{network.rewrite(target)}/metrics") as page:
            for family in text_string_to_metric_families(page.read().decode()):
                exported |= {sample.name for sample in family.samples}
                if family.type == "counter":  # one with labels has no sample before its first event
                    exported.add(f"{family.name}_total")

    dashboard = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
    for query in (target["expr"] for panel in dashboard["panels"] for target in panel["targets"]):
        used = set(re.findall(r"\bloradock_\w+", query))
        assert used and used <= exported, query

    *_, autoscaler = yaml.safe_load_all((ROOT / "deploy/kubernetes/executor.yaml").read_text())
    assert autoscaler["spec"]["metrics"][0]["pods"]["metric"]["name"] in exported
