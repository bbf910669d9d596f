"""Strangers on one installation: keys, roles, TLS, and what one tenant can learn of another."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from loradock.client import ChannelSecurity, Client
from loradock.errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from loradock.serving.keys import add_key, revoke_key
from testkit.clients import Gateway
from testkit.services import RedisServer
from testkit.stack import Executor, Serve, eventually
from testkit.traffic import ask, check, resident, variant


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two self-signed certificates, and the place of the keys file."""
    folder = tmp_path_factory.mktemp("access")
    for name in "trusted", "stranger":
        subprocess.run(
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN={name} "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem".split(),
            cwd=folder,
            check=True,
            capture_output=True,
        )
    return folder


@pytest.fixture(scope="module")
def keys(files):
    holders = {"acme": ("acme", "admin"), "zeta": ("zeta", "admin"), "fleet": ("operator", "executor")}
    holders |= {role: ("acme", role) for role in ("generate", "upload")}
    return {name: add_key(files / "keys.json", tenant, [role])[1] for name, (tenant, role) in holders.items()}


@pytest.fixture(scope="module")
def servers(files, keys, tiny_llama):
    """`serve` behind mutual TLS, and a second executor, behind plain TLS, that pulls from its store."""
    cert, key = files / "trusted.pem", files / "trusted.key"
    to_store = {"store_api_key": keys["fleet"], "store_tls_ca": cert, "store_tls_cert": cert, "store_tls_key": key}
    with RedisServer() as redis:
        shared = {"tls_cert": cert, "tls_key": key, "keys_file": files / "keys.json", "redis_url": redis.url}
        shared |= {"log_level": "debug", "max_tenant_requests": 4, "max_slots": 5}
        with (
            Serve(tiny_llama, tls_client_ca=cert, **shared) as first,
            Executor(tiny_llama, first.address, **to_store, **shared) as second,
        ):
            yield first, second


@pytest.fixture(scope="module")
def anonymous(servers, files):
    trusted = files / "trusted.pem"
    with servers[0].client(security=ChannelSecurity(trusted, trusted, files / "trusted.key"), retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def acme(anonymous, keys, tiny_adapters):
    client = anonymous.with_api_key(keys["acme"])
    client.upload("secret", tiny_adapters["a"])
    return client


@pytest.fixture(scope="module")
def zeta(anonymous, keys):
    return anonymous.with_api_key(keys["zeta"])


def test_mutual_tls_lets_in_only_a_trusted_certificate(servers, files, keys, acme, tiny_llama, tiny_adapters):
    check(ask(acme, "secret"), tiny_llama, tiny_adapters["a"])
    trusted, stranger = files / "trusted.pem", (files / "stranger.pem", files / "stranger.key")
    for security in None, ChannelSecurity(trusted), ChannelSecurity(trusted, *stranger):
        with Client(servers[0].address, None, keys["acme"], security, retries=0) as client, pytest.raises(Unavailable):
            client.status()


def test_an_executor_behind_tls_pulls_for_a_tenant_and_the_fleet_view_keeps_it_private(
    servers, files, keys, acme, zeta, tiny_llama, tiny_adapters
):
    with Client(servers[1].address, None, keys["acme"], ChannelSecurity(files / "trusted.pem")) as client:
        check(ask(client, "secret"), tiny_llama, tiny_adapters["a"])
        with pytest.raises(NotFound):
            ask(client.with_api_key(keys["zeta"]), "secret")
    eventually(lambda: [slot.name for other in acme.status().fleet for slot in other.slots] == ["secret"])
    assert [other.slots for other in zeta.status().fleet] == [()]
    for security in None, ChannelSecurity(files / "stranger.pem"):
        with Client(servers[1].address, None, keys["acme"], security, retries=0) as client, pytest.raises(Unavailable):
            client.status()


def test_every_call_but_health_needs_a_key(anonymous):
    assert anonymous.ready()
    for client in anonymous, anonymous.with_api_key("ld_wrong"):
        for call in client.status, client.models, lambda c=client: ask(c), lambda c=client: c.unpin("secret"):
            with pytest.raises(Unauthenticated):
                call()


def test_a_key_does_only_what_its_roles_allow(anonymous, keys, acme, tmp_path, tiny_adapters):
    generator, uploader, fleet = (anonymous.with_api_key(keys[name]) for name in ("generate", "upload", "fleet"))
    assert ask(generator, "secret").token_ids == ask(acme, "secret").token_ids
    for call in (
        lambda: generator.upload("other", tiny_adapters["b"]),
        lambda: generator.pull("secret", tmp_path / "packed"),
        lambda: generator.delete("secret"),
        lambda: generator.pin("secret"),
        lambda: uploader.unpin("secret"),
        lambda: ask(uploader, "secret"),
        lambda: ask(fleet),
    ):
        with pytest.raises(PermissionDenied):
            call()


def test_keys_are_added_and_revoked_without_a_restart(anonymous, files):
    key, secret = add_key(files / "keys.json", "late", ["generate"])
    assert ask(anonymous.with_api_key(secret)).token_ids
    revoke_key(files / "keys.json", key.id)
    with pytest.raises(Unauthenticated):
        ask(anonymous.with_api_key(secret))


def test_another_tenants_adapter_looks_like_one_that_does_not_exist(anonymous, keys, acme, zeta, tmp_path):
    digest, unknown = ask(acme, "secret").adapter_digest, "sha256:" + "0" * 64

    def refusal(call, reference):
        with pytest.raises(NotFound) as raised:
            call(reference)
        return raised.value.reason, raised.value.message.replace("secret", "absent").replace(digest, unknown)

    for call in lambda name: ask(zeta, name), zeta.resolve, lambda name: zeta.pull(name, tmp_path / "packed"):
        for theirs, nobodys in ("secret", "absent"), (digest, unknown), (f"secret@{digest}", f"absent@{unknown}"):
            assert refusal(call, theirs) == refusal(call, nobodys)
    for call in zeta.get, zeta.pin, zeta.delete:
        assert refusal(call, "secret") == refusal(call, "absent")
    eventually(lambda: "secret" in resident(acme))
    assert "secret" in resident(anonymous.with_api_key(keys["fleet"]))
    assert "secret" not in resident(zeta) + [adapter.name for adapter in zeta.adapters()]


def test_one_name_is_each_tenants_own(acme, zeta, tiny_llama, tiny_adapters):
    acme.upload("shared-name", tiny_adapters["b"])
    zeta.upload("shared-name", tiny_adapters["c"])
    check(ask(acme, "shared-name"), tiny_llama, tiny_adapters["b"])
    acme.delete("shared-name")
    check(ask(zeta, "shared-name"), tiny_llama, tiny_adapters["c"])


def test_tenants_share_no_cached_prefix_even_on_the_same_weights(acme, zeta, tmp_path, tiny_adapters):
    folder = variant(tiny_adapters["a"], tmp_path, 1)
    assert acme.upload("twin", folder).version.digest == zeta.upload("twin", folder).version.digest
    for adapter in None, "twin":
        cached = [ask(client, adapter, range(200)).usage.cached_tokens for client in (acme, zeta, acme, zeta)]
        assert cached[:2] == [0, 0]
        assert min(cached[2:]) > 0


def test_a_tenant_at_its_limit_holds_up_no_other(servers, acme, zeta):
    server = servers[0]
    with ThreadPoolExecutor(2) as threads:
        with server.engine_frozen():
            answers = [threads.submit(ask, client, n=4) for client in (acme, zeta)]
            eventually(lambda: server.metrics()["loradock_open_requests"] == 8)
            with pytest.raises(ResourceExhausted, match="--max-tenant-requests"):
                ask(acme)
        assert [len(answer.result().choices) for answer in answers] == [4, 4]


@pytest.mark.filterwarnings("ignore:deprecated")  # the openai package, of /v1/completions
def test_a_list_of_more_prompts_than_a_tenant_may_have_open_is_answered(servers, files, keys):
    with Gateway(servers[1].address, tls_ca=files / "trusted.pem") as gateway, gateway.openai(keys["zeta"]) as api:
        request = {"model": "tiny-llama", "prompt": [[n] for n in range(17)], "max_tokens": 20, "temperature": 0}
        whole = api.completions.create(**request)
        assert [choice.index for choice in whole.choices] == list(range(17))
        streamed = [""] * 34
        for chunk in api.completions.create(**request, n=2, stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert streamed[::2] == streamed[1::2] == [choice.text for choice in whole.choices]


def test_a_tenant_pins_only_its_share_of_the_slots(acme, zeta, tiny_adapters):
    assert (acme.status().tenant, zeta.status().tenant) == ("acme", "zeta")
    for client in acme, zeta:
        for name, folder in tiny_adapters.items():
            client.upload(f"pin-{name}", folder)
    acme.pin("pin-a")
    acme.pin("pin-b")
    with pytest.raises(FailedPrecondition, match="its quota of the model's 4 pins, which is 2"):
        acme.pin("pin-c")
    for client in acme, zeta:
        client.pin("pin-a")
        client.pin("pin-b")


def test_keys_and_prompts_never_reach_the_logs(servers, anonymous, keys, acme):
    ask(acme, "secret", "a private prompt", stop="a private stop")
    ask(acme, prompt=[{"role": "user", "content": "a private chat"}])
    with pytest.raises(Unauthenticated):
        ask(anonymous.with_api_key("a-private-typo"))
    with pytest.raises(InvalidArgument):
        ask(acme, prompt="a private essay " * 100, request_id="the-last")
    eventually(lambda: "the-last" in servers[0].log)
    for server in servers:
        assert not [text for text in ("private", *keys.values()) if text in server.log]
