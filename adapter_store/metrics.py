"""Defines the store's own metrics. No label holds a user's text. `Calls` counts calls and refusals."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class StoreMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"loradock_store_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"loradock_store_{name}", text, buckets=_SECONDS, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"loradock_store_{name}", text, registry=registry)

        self.uploads = counter("uploads", "Accepted uploads: stored or unchanged.", "result")
        self.uploaded_bytes = counter("uploaded_bytes", "Packed bytes of new versions.")
        self.upload_seconds = histogram("upload_seconds", "From an upload's header to its end.")
        self.open_uploads = gauge("open_uploads", "Uploads in progress.")
        self.pulls = counter(
            "pulls", "Pulls, by whether the blob was staged, fetched, unstaged or read in place.", "source"
        )
        self.pulled_bytes = counter("pulled_bytes", "Bytes sent to pulls.")
        self.fetch_seconds = histogram("fetch_seconds", "Staging one blob from S3 or the folder.")
        self.repairs = counter("staging_repairs", "Staged files found damaged and fetched again.")
        self.staging_bytes = gauge("staging_bytes", "Staging disk in use or reserved.")
