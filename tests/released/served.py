"""What only a running server shows: its metrics, who may call what, and what the front adds to an answer."""

import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from prometheus_client.parser import text_string_to_metric_families

from loradock.client import Client
from loradock.rpc import open_channel
from loradock.serving.keys import add_key
from testkit.services import RedisServer
from testkit.stack import Serve
from tests.released import made_up
from tests.released.numerics import PROMPT, scored
from tests.released.surface import PROTO_FILES

_ROLES = ("generate", "upload", "admin", "executor")
_CALL_SECONDS = 60


@dataclass(frozen=True)
class Running:
    server: Serve
    keys: dict[str, str]  # by role
    client: Client


@contextmanager
def serve(folder):
    base = made_up.BASES["llama"]
    model = made_up.write_model(folder / "model", base)
    made_up.write_tokenizer(model)
    made_up.adapters(base)["bf16"].write(folder / "adapter")
    keys_file = folder / "keys"
    keys = {role: add_key(keys_file, "acme", [role])[1] for role in _ROLES}
    with (
        RedisServer() as redis,
        Serve(model, dtype="float32", keys_file=keys_file, redis_url=redis.url) as server,
        server.client(api_key=keys["admin"]) as client,
    ):
        client.upload("a", folder / "adapter")
        yield Running(server, keys, client)


def answers(running):
    """The front tokenises, fills in defaults, and gives each of `n` samples a seed of its own."""
    requests = {
        "text": ("Where is Paris?", {"temperature": 0}),
        "chat": ([{"role": "user", "content": "Where is Paris?"}], {"temperature": 0}),
        "defaults": (PROMPT, {"seed": 7}),
        "samples": (PROMPT, {"seed": 7, "n": 3, "temperature": 0.9, "top_p": 0.8, "repetition_penalty": 1.2}),
    }
    facts = {}
    for title, (prompt, options) in requests.items():
        answer = running.client.generate(prompt, adapter="a", max_tokens=8, **options)
        for choice in answer.choices:
            facts[f"{title} {choice.index}"] = scored(choice.token_ids, choice.logprobs) | {
                "text": choice.text,
                "finish_reason": choice.finish_reason,
                "prompt_tokens": answer.usage.prompt_tokens,
            }
    return facts


def roles(running):
    """Which roles get past each RPC's check. The requests are empty, so most are then refused for that."""
    facts = {}
    with open_channel(running.server.address) as channel:
        for method in rpcs():
            call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
            facts[method.name] = [role for role in _ROLES if _is_let_in(call, running.keys[role])]
    return facts


def rpcs():
    return [method for file in PROTO_FILES for service in file.services_by_name.values() for method in service.methods]


def _is_let_in(call, key):
    replies = call(iter([b""]), metadata=[("authorization", f"Bearer {key}")], timeout=_CALL_SECONDS)
    try:
        next(replies)
    except grpc.RpcError as error:
        assert error.code() not in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAUTHENTICATED), error
        return error.code() != grpc.StatusCode.PERMISSION_DENIED
    finally:
        replies.cancel()
    return True


def metrics(running):
    # A metric shows its labels only once it has counted something.
    running.client.generate(PROMPT, adapter="a", max_tokens=2)
    roles(running)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://127.0.0.1:{running.server.flags['metrics_port']}/metrics"
    with direct.open(url, timeout=_CALL_SECONDS) as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))

    facts = {}
    for family in sorted(families, key=lambda family: family.name):
        is_the_librarys = family.name.endswith("_created") or not family.name.startswith("loradock_")
        if is_the_librarys:
            continue
        assert family.samples, f"{family.name} has counted nothing"
        labels = {label for sample in family.samples for label in sample.labels}
        facts[family.name] = {"type": family.type, "labels": sorted(labels - {"le"})}
        if "le" in labels:
            bounds = [sample.labels["le"] for sample in family.samples if "le" in sample.labels]
            facts[f"{family.name} buckets"] = " ".join(dict.fromkeys(bounds))
    return facts
