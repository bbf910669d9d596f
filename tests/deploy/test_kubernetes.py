import subprocess
from dataclasses import fields
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from adapter_store.settings import StoreSettings
from gpu_executor.front.service.settings import ExecutorSettings, RemoteStoreSettings
from loradock.serving.settings import ServerSettings
from loradock.settings import parse_bytes
from loradock_cli.http_port import HttpSettings
from loradock_cli.main import cli
from loradock_cli.rank import rank
from loradock_cli.servers import gateway
from testkit.services import program

DEPLOY = Path(__file__).parents[2] / "deploy"
SETTINGS = {"store": [StoreSettings], "executor": [ExecutorSettings, RemoteStoreSettings, HttpSettings]}


def build(folder):
    built = subprocess.run([program("kustomize"), "build", DEPLOY / folder], check=True, stdout=subprocess.PIPE)
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(built.stdout)}


@pytest.fixture(scope="module")
def objects():
    return build("kubernetes")


def pod(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]


def settings(objects, name):
    """What the container is told by variables and flags, under the settings' own names."""
    (container,) = pod(objects, name)["containers"]
    variables = objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
    given = {key.removeprefix("LORADOCK_").lower(): value for key, value in variables.items()}
    flags = (flag.removeprefix("--").split("=", 1) for flag in container["args"][1:])
    return given | {key.replace("-", "_"): value for key, value in flags}


@pytest.mark.parametrize("version", ["1.30", "1.36"])
def test_manifests_match_the_kubernetes_schemas(objects, version):
    assert {kind for kind, _ in objects} >= {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}
    for one in objects.values():
        assert kubernetes_validate.validate(one, version, strict=True) == version


def test_the_schemas_catch_a_misspelt_field(objects):
    wrong = objects["Deployment", "store"] | {"spec": objects["Deployment", "store"]["spec"] | {"replica": 2}}
    with pytest.raises(kubernetes_validate.ValidationError, match="replica"):
        kubernetes_validate.validate(wrong, "1.36", strict=True)


def test_every_selector_finds_its_pods(objects):
    for (kind, name), one in objects.items():
        if kind in ("Service", "PodDisruptionBudget", "Deployment"):
            selector = one["spec"]["selector"]
            target = objects["Deployment", "proxy" if name == "loradock" else name]
            assert selector.get("matchLabels", selector) == target["spec"]["template"]["metadata"]["labels"]


@pytest.mark.parametrize("name", SETTINGS)
def test_servers_get_real_settings_probes_and_time_to_drain(objects, name):
    given = settings(objects, name)
    assert set(given) <= {field.name for cls in (ServerSettings, *SETTINGS[name]) for field in fields(cls)}
    assert pod(objects, name)["terminationGracePeriodSeconds"] > float(given["drain_delay"]) + float(given["grace"])
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert pod(objects, name)["containers"][0][probe]["grpc"]["port"] == int(given["port"])


def test_the_openai_endpoint_calls_through_the_proxy_and_each_executor_has_one_too(objects):
    (container,) = pod(objects, "gateway")["containers"]
    given = gateway.make_context("gateway", container["args"][1:], **cli.context_settings).params
    (proxy_port,) = objects["Service", "loradock"]["spec"]["ports"]
    assert given["address"] == f"loradock:{proxy_port['port']}"
    assert given["redis_url"] == settings(objects, "executor")["redis_url"]
    assert objects["Service", "gateway"]["spec"]["ports"] == [{"name": "http", "port": given["port"]}]
    pause = float(container["lifecycle"]["preStop"]["exec"]["command"][1])
    grace = float(settings(objects, "gateway")["grace"])
    assert pod(objects, "gateway")["terminationGracePeriodSeconds"] > pause + grace
    http = {"name": "http", "containerPort": int(settings(objects, "executor")["http_port"])}
    assert http in pod(objects, "executor")["containers"][0]["ports"]


@pytest.mark.parametrize("name", [*SETTINGS, "gateway"])
def test_no_server_starts_without_the_key(objects, name):
    (variable,) = pod(objects, name)["containers"][0]["env"]
    secret = {"secretKeyRef": {"name": "api-key", "key": "LORADOCK_API_KEY"}}
    assert variable == {"name": "LORADOCK_API_KEY", "valueFrom": secret}
    assert "allow_anonymous" not in settings(objects, name)


def test_executors_have_a_gpu_and_memory_for_the_host_cache(objects):
    executor = pod(objects, "executor")
    limits = executor["containers"][0]["resources"]["limits"]
    (shared,) = (volume["emptyDir"] for volume in executor["volumes"] if volume["emptyDir"].get("medium") == "Memory")
    assert limits["nvidia.com/gpu"] == 1
    host_cache = parse_bytes(settings(objects, "executor")["host_cache_size"])
    assert host_cache <= parse_bytes(shared["sizeLimit"]) < parse_bytes(limits["memory"])


def test_the_pods_of_one_split_model_agree_on_its_ranks_and_find_each_other():
    objects = build("kubernetes-ranks")
    assert all(kubernetes_validate.validate(one, "1.36", strict=True) for one in objects.values())
    assert not any(kind == "HorizontalPodAutoscaler" for kind, _ in objects)
    first, others = (pod(objects, name)["containers"][0] for name in ("executor", "ranks"))
    given = {variable["name"].removeprefix("LORADOCK_").lower(): variable.get("value") for variable in first["env"]}
    assert given.keys() - {"pod_ip"} <= {
        field.name for cls in (ExecutorSettings, ServerSettings) for field in fields(cls)
    }
    assert {"api_key", "allow_anonymous"} <= given.keys()
    joining = rank.make_context("rank", others["args"][1:]).params
    gpus = [container["resources"]["limits"]["nvidia.com/gpu"] for container in (first, others)]
    assert gpus == [int(given["local_ranks"]), joining["local_ranks"]] and joining["rank"] == gpus[0]
    assert sum(gpus) == int(given["tensor_parallel"])
    host, port = joining["rendezvous"].split(":")
    assert given["rendezvous"].endswith(f":{port}") and objects["Service", host]["spec"]["publishNotReadyAddresses"]


def test_haproxy_accepts_the_proxy_pods_files(objects, tmp_path):
    proxy = pod(objects, "proxy")
    for name, content in objects["ConfigMap", proxy["volumes"][0]["configMap"]["name"]]["data"].items():
        (tmp_path / name).write_text(content)
    arguments = [argument.replace("/config", str(tmp_path)) for argument in proxy["containers"][0]["args"][1:]]
    checked = subprocess.run(
        [program("haproxy"), "-c", "-dW", *arguments], env={"NAMESPACE": "loradock"}, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_redis_admits_exactly_the_pods_that_are_told_to_use_it(objects):
    (rule,) = objects["NetworkPolicy", "redis"]["spec"]["ingress"]
    admitted = {source["podSelector"]["matchLabels"]["app"] for source in rule["from"]}
    assert admitted == {name for name in ("store", "executor", "gateway") if "redis_url" in settings(objects, name)}
