"""Reports the executor's status in vLLM's forms: /metrics for routers, and /server_info and /version for trainers."""

import json
import time

from fastapi import APIRouter, Request, Response

from loradock import __version__
from loradock.client import ExecutorStatus
from loradock_gateway.errors import json_response
from loradock_gateway.models import base_of, client_of
from loradock_gateway.parsing import Json

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

routes = APIRouter()


@routes.get("/version")
async def version(request: Request) -> Response:
    await client_of(request).status()  # checks the key
    return json_response({"version": __version__, "server": "loradock"})


@routes.get("/server_info")
async def server_info(request: Request) -> Response:
    status = (await client_of(request).status()).executor
    config = {
        "model_config": {
            "model": status.model_id,
            "served_model_name": (await base_of(request)).names[0],
            "dtype": f"torch.{status.dtype}",
            "max_model_len": status.max_model_len,
            "logprobs_mode": request.app.state.settings.logprobs_mode,
            "return_sampling_mask": False,
        },
        "lora_config": {"max_lora_rank": status.max_rank, "max_loras": status.max_slots},
        # Trainers ask this to learn whether a load reaches every replica. Ours goes to the store, so it does.
        "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": status.ranks},
        "scheduler_config": {"max_num_seqs": status.max_batch},
        "cache_config": _cache_config(status),
    }
    as_json = request.query_params.get("config_format") == "json"
    return json_response({"vllm_config": config if as_json else json.dumps(config)})


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    found = await client_of(request).metrics()
    names = request.app.state.settings.served_model_name or (found.executor.model_id,)
    text = vllm_metrics(found.executor, names[0], found.tenant) + found.text
    return Response(text, headers={"content-type": _PROMETHEUS_TEXT})


def vllm_metrics(status: ExecutorStatus, model_name: str, tenant: str) -> str:
    """Returns the metrics that routers read. The counts are of all tenants, and the adapters' names are of one."""
    model = {"engine": "0", "model_name": model_name}
    running = {slot.name for slot in status.slots if slot.tenant == tenant and slot.running_requests}
    waiting = {adapter.name for adapter in status.waiting_adapters if adapter.tenant == tenant}
    adapters = {
        "max_lora": status.max_slots,
        "running_lora_adapters": ",".join(sorted(running)),
        "waiting_lora_adapters": ",".join(sorted(waiting)),
    }
    usage = status.kv_used_pages / max(status.kv_pages, 1)
    return "".join(
        [
            _metric("num_requests_running", "Requests in the batch.", model, status.running_requests),
            _metric("num_requests_waiting", "Requests that wait for the batch.", model, status.queued_requests),
            _metric("kv_cache_usage_perc", "The fraction of the KV pages that requests hold.", model, usage),
            _metric("num_preemptions_total", "Requests that were set aside.", model, status.preemptions),
            # Of several such series, routers take the one with the greatest value as the newest.
            _metric("lora_requests_info", "The caller's adapters that have open requests.", adapters, time.time()),
            _metric("cache_config_info", "The size of the KV cache.", {"engine": "0", **_cache_config(status)}, 1),
        ]
    )


def _cache_config(status: ExecutorStatus) -> Json:
    return {
        "block_size": status.kv_page_tokens,
        "enable_prefix_caching": status.prefix_cache,
        "kv_cache_size_tokens": status.kv_pages * status.kv_page_tokens,
        "num_gpu_blocks": status.kv_pages,
    }


def _metric(name: str, description: str, labels: Json, value: float) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    pairs = ",".join(f'{label}="{str(text).translate(_LABEL_ESCAPES)}"' for label, text in labels.items())
    return f"# HELP vllm:{name} {description}\n# TYPE vllm:{name} {kind}\nvllm:{name}{{{pairs}}} {float(value)}\n"
