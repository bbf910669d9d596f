"""Defines the executor's Prometheus metrics. No label names an adapter or a tenant, so their number stays fixed."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator

from cachetools.func import ttl_cache
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from loradock.v1 import executor_pb2 as pb

_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_REASON_CHARACTERS = 120  # in a label
_TEXT_SECONDS = 1.0

# Fields of ExecutorStatus, each exported as loradock_FIELD.
_GAUGES = {
    "ready": "1 while the executor takes requests.",
    "running_requests": "Requests in the batch.",
    "queued_requests": "Requests that wait for the batch, a slot or KV pages.",
    "max_slots": "Adapter slots.",
    "used_slots": "Occupied adapter slots.",
    "pool_bytes": "Device memory for adapters.",
    "pool_used_bytes": "Device memory that adapters take.",
    "host_cache_bytes": "Host memory for adapters.",
    "host_cache_used_bytes": "Host memory that adapters take.",
    "kv_pages": "KV pages.",
    "kv_used_pages": "KV pages that requests hold.",
    "tuned": "1 if a file of `loradock tune` is in use.",
    "store_reachable": "1 while the store answers.",
    "redis_reachable": "1 while Redis answers; absent without Redis.",
}
_COUNTERS = {
    "slot_hits": "Requests that found their adapter in a slot.",
    "slot_misses": "Requests that did not find their adapter in a slot.",
    "host_cache_hits": "Adapters that were needed for a slot and found in host memory.",
    "host_cache_misses": "Adapters that had to be pulled from the store.",
    "slot_loads": "Adapters copied into a slot.",
    "evictions": "Adapters that gave up their slot to another.",
    "preemptions": "Requests that were set aside, to resume later.",
    "steps": "Engine steps.",
    "graph_steps": "Engine steps that were replayed from a CUDA graph or a CPU's recording.",
}


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str) -> Counter:
            return Counter(f"loradock_{name}", text, registry=registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(f"loradock_{name}_seconds", text, labels, buckets=_SECONDS, registry=registry)

        self._registry = registry
        # Routers scrape many times a second, and this runs on the event loop that feeds the engine.
        self.text = ttl_cache(1, _TEXT_SECONDS)(lambda: generate_latest(registry).decode())
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts of accepted requests.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.first_token = histogram("time_to_first_token", "From a request's arrival to a sample's first token.")
        self.queue_wait = histogram("queue_wait", "From entering the engine to the first step.")
        self.slot_wait = histogram("slot_wait", "The part of the queue wait that the adapter was in no slot.")
        loads = histogram("adapter_load", "From the store to host memory, or from host memory to a slot.", "tier")
        self.store_load = loads.labels("store")
        self.host_load = loads.labels("host")
        self.between_tokens = _QuickHistogram("loradock_time_between_tokens_seconds", "Between a sample's tokens.")
        registry.register(self.between_tokens)

    def export_status(self, status: Callable[[], pb.ExecutorStatus]) -> None:
        """Exports the fields of the status. The metrics server's thread calls `status`, as it does `read` below."""
        self._registry.register(_Scraped(lambda: _status_metrics(status())))

    def export_gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        self._registry.register(_Scraped(lambda: iter([GaugeMetricFamily(f"loradock_{name}", text, read())])))

    def export_counter(self, name: str, text: str, read: Callable[[], float]) -> None:
        self._registry.register(_Scraped(lambda: iter([CounterMetricFamily(f"loradock_{name}", text, read())])))


def _status_metrics(status: pb.ExecutorStatus) -> Iterator[Metric]:
    for name, text in _GAUGES.items():
        if name != "redis_reachable" or status.HasField("redis_reachable"):
            yield GaugeMetricFamily(f"loradock_{name}", text, getattr(status, name))
    for name, text in _COUNTERS.items():
        yield CounterMetricFamily(f"loradock_{name}", text, getattr(status, name))
    text = "1 for each kernel that was replaced at start. The log and the status give the reason in full."
    replaced = GaugeMetricFamily("loradock_kernel_replaced", text, labels=["kernel", "by", "reason"])
    for one in status.replaced_kernels:
        replaced.add_metric([one.kernel, one.by, one.reason[:_REASON_CHARACTERS]], 1)
    if status.replaced_kernels:
        yield replaced


class _Scraped(Collector):
    def __init__(self, read: Callable[[], Iterator[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        return self._read()


class _QuickHistogram(Collector):
    """Counts a value that comes with every token. The library's histogram takes two locks and a linear search."""

    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._text = text
        self._counts = [0] * (len(_SECONDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[Metric]:
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._text, buckets, self._sum)
