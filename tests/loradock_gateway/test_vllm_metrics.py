"""The metrics that routers scrape."""

from prometheus_client.parser import text_string_to_metric_families

from loradock.client.results import ExecutorStatus, read
from loradock.serving.keys import add_key
from loradock.v1 import executor_pb2 as pb
from loradock_gateway.vllm_status import vllm_metrics
from testkit.stack import Serve, eventually, free_port
from tests.support.plain_http import http_client

STATUS = pb.ExecutorStatus(
    running_requests=5,
    queued_requests=3,
    preemptions=2,
    kv_pages=200,
    kv_used_pages=50,
    kv_page_tokens=16,
    prefix_cache=True,
    max_slots=8,
    slots=[
        {"tenant": "acme", "name": "sql", "version": 1, "running_requests": 1},
        {"tenant": "acme", "name": "sql", "version": 2, "running_requests": 1},
        {"tenant": "acme", "name": "chat", "running_requests": 1},
        {"tenant": "acme", "name": "idle"},
        {"tenant": "other", "name": "secret", "running_requests": 2},
    ],
    waiting_adapters=[{"tenant": "acme", "name": "next"}, {"tenant": "other", "name": "secret-too"}],
)


def test_the_counts_are_of_all_tenants_and_the_names_of_one():
    name = 'a "base"\\\n'
    text = vllm_metrics(read(ExecutorStatus, STATUS), name, "acme")
    samples = {one.name: one for family in text_string_to_metric_families(text) for one in family.samples}
    counts = {
        "num_requests_running": 5,
        "num_requests_waiting": 3,
        "kv_cache_usage_perc": 0.25,
        "num_preemptions_total": 2,
    }
    for metric, value in counts.items():
        assert samples[f"vllm:{metric}"][1:3] == ({"engine": "0", "model_name": name}, value)
    adapters = samples["vllm:lora_requests_info"].labels
    assert adapters == {"max_lora": "8", "running_lora_adapters": "chat,sql", "waiting_lora_adapters": "next"}
    cache = samples["vllm:cache_config_info"].labels
    assert (cache["block_size"], cache["num_gpu_blocks"], cache["kv_cache_size_tokens"]) == ("16", "200", "3200")
    assert "secret" not in text


def test_a_server_with_keys_gives_counts_to_all_and_names_to_their_tenant(tiny_llama, tiny_adapters, tmp_path):
    keys = tmp_path / "keys.json"
    own, other = (add_key(keys, tenant, ["admin"])[1] for tenant in ("acme", "other"))

    def scrape(key):
        with http_client(server, key) as http:
            return http.get("/metrics")

    def while_running():
        with client.stream("x", adapter="secret", n=8, max_tokens=1000, ignore_eos=True) as parts:
            next(iter(parts))
            texts = [scrape(key).text for key in (None, other, own)]
        return 'running_lora_adapters="secret"' in texts[-1] and texts

    with Serve(tiny_llama, keys_file=keys, http_port=free_port()) as server, server.client(api_key=own) as client:
        client.upload("secret", tiny_adapters["a"])
        *strangers, _ = eventually(while_running)
        assert scrape("wrong").status_code == 401
    for text in strangers:
        values = {one.name: one.value for family in text_string_to_metric_families(text) for one in family.samples}
        assert values["vllm:num_requests_running"] > 0 and values["loradock_ready"] == 1
        assert "secret" not in text and "acme" not in text
