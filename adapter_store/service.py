"""Starts and ends AdapterStoreService, and passes each call to its handler in `rpcs/`."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
from prometheus_client import CollectorRegistry

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.fan_out import WIDTH
from adapter_store.catalog.fleet import Fleet
from adapter_store.catalog.state import ModelStates
from adapter_store.catalog.usage import UsageRecords
from adapter_store.export.exports import Exports
from adapter_store.imports import Imports
from adapter_store.metrics import StoreMetrics
from adapter_store.models import BaseModels
from adapter_store.pulls import Pulls
from adapter_store.rpcs.accounting import AccountingHandlers
from adapter_store.rpcs.executors import ExecutorHandlers
from adapter_store.rpcs.listings import Listings
from adapter_store.rpcs.reading import ReadingHandlers
from adapter_store.rpcs.releases import ReleaseHandlers
from adapter_store.rpcs.uploads import UploadHandlers
from adapter_store.settings import StoreSettings
from adapter_store.staging import Staging
from adapter_store.storage import s3
from adapter_store.storage.backend import Backend
from adapter_store.storage.folder import FolderBackend
from adapter_store.storage.reserve import Reserve
from adapter_store.transfers import OpenTransfers
from adapter_store.uploads import Uploads
from loradock.errors import FailedPrecondition, LoradockError, Unavailable
from loradock.serving.access import Caller
from loradock.serving.calls import Calls, Context
from loradock.serving.fairness import Tenants
from loradock.serving.lanes import Lane
from loradock.v1 import adapter_store_pb2_grpc

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

Handler = Callable[[Any, Caller, Context], Awaitable[Any]]
Part = TypeVar("Part", bound=Catalog | Exports | Lane | Listings | Pulls | Staging | Uploads)

# A caller needs any one of an RPC's roles. Where none is listed, any valid key will do.
_ROLES: dict[str, tuple[str, ...]] = {
    "UploadAdapter": ("upload",),
    "ImportAdapter": ("upload",),
    "AddVersion": ("upload",),
    "ResolveAdapter": (),
    "PullAdapter": ("upload", "executor"),
    "GetTextProfile": ("upload", "executor"),
    "GetAdapter": (),
    "ListAdapters": (),
    "RollbackAdapter": ("upload",),
    "DeleteAdapter": ("upload",),
    "PromoteVersion": ("upload",),
    "SetAlias": ("upload",),
    "SetCanary": ("upload",),
    "SetLabels": ("upload",),
    "DeleteVersion": ("upload",),
    "PruneVersions": ("upload",),
    "ExportAdapter": ("upload",),
    "GetUsage": ("admin", "executor"),
    "GetCanaryReport": ("upload",),
    "CollectGarbage": ("admin",),
    "ListModels": (),
    "SetPin": ("executor",),
    "GetModelState": ("executor",),
    "ResolveAdapters": ("executor",),
    "ReportLimits": ("executor",),
    "ReportUsage": ("executor",),
}
_PROBE_SECONDS = 30  # a SeaweedFS that has just started holds its first conditional write for up to 20 s


class AdapterStore:
    name = "loradock.v1.AdapterStoreService"

    def __init__(self, settings: StoreSettings, calls: Calls, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._calls = calls
        self._metrics = StoreMetrics(registry)
        self._handlers: dict[str, Handler] = {}  # by RPC; empty until `start` has returned
        self._cleanup = ExitStack()

    def register(self, server: grpc.aio.Server) -> None:
        servicer: Any = SimpleNamespace(**{rpc: self._method(rpc) for rpc in _ROLES})
        adapter_store_pb2_grpc.add_AdapterStoreServiceServicer_to_server(servicer, server)

    async def start(self) -> None:
        with closing(Lane("store-start", 1)) as lane:
            self._handlers, self._cleanup = await lane.start(self._open)

    async def wait_failed(self) -> str:
        """Never returns, because the store has no state to lose and recovers with its back end."""
        return await asyncio.Future()

    async def leave(self) -> None:
        """Does nothing, because the store has nothing to tell another service."""

    async def close(self) -> None:
        await asyncio.to_thread(self._cleanup.close)

    def _method(self, rpc: str) -> Callable[[Any, Context], Awaitable[Any]]:
        """Returns what gRPC calls for the RPC: it checks the caller, and then runs the handler."""

        async def method(request: Any, context: Context) -> Any:
            async with self._calls.handle(context, rpc, *_ROLES[rpc]) as caller:
                if not self._handlers:  # only a service of this process gets here so early
                    raise Unavailable("The server is starting. Try again.", "STARTING")
                return await self._handlers[rpc](request, caller, context)

        return method

    def _open(self) -> tuple[dict[str, Handler], ExitStack]:
        """Builds the store, and returns its handlers and what closes it. It blocks, and closes all if it fails."""
        with ExitStack() as cleanup:
            groups = _build_handlers(self._settings, self._calls, self._metrics, cleanup)
            handlers = {rpc: getattr(group, rpc) for group in groups for rpc in _ROLES if hasattr(group, rpc)}
            return handlers, cleanup.pop_all()


def _build_handlers(settings: StoreSettings, calls: Calls, metrics: StoreMetrics, cleanup: ExitStack) -> list[object]:
    """Makes each part of the store once, and gives each group of handlers the parts that it uses."""

    def owned(part: Part) -> Part:
        cleanup.callback(part.close)
        return part

    writers = calls.tenants("upload")  # the tenants that may upload, export and pull
    readers = calls.tenants("upload", "generate")  # and also those for which executors pull

    models = BaseModels(settings)
    staging = owned(_open_staging(settings, writers))
    metrics.staging_bytes.set_function(lambda: staging.used)
    client = _connect_to_s3(settings)
    backend = _open_backend(settings, client)
    fan_out = WIDTH if settings.s3_url else 1  # SQLite takes one request at a time
    catalog = owned(Catalog(backend, settings.max_versions, settings.max_tenant_bytes, staging.discard, fan_out))
    states = ModelStates(catalog)
    fleet = Fleet(catalog)
    uploads = owned(Uploads(settings, catalog, fleet, staging, metrics, writers))
    pulls = owned(Pulls(catalog, staging, metrics, readers))
    changes = owned(Lane("store-change", 8, readers))
    reports = owned(Lane("store-report", 8))
    return [
        UploadHandlers(models, uploads, Imports(settings, client), settings.transfer_timeout),
        ReadingHandlers(
            models,
            catalog,
            states,
            pulls,
            client_pulls=OpenTransfers(settings.max_client_pulls, writers, "pulls", "--max-client-pulls", "PULL_LIMIT"),
            exports=owned(Exports(catalog, pulls, staging, writers)),
            listings=owned(Listings(catalog, states, readers)),
            lookups=owned(Lane("store-lookup", 32, readers)),
            location=settings.s3_url or os.fsencode(settings.data_dir.absolute()).decode(errors="backslashreplace"),
            storage_timeout=settings.s3_timeout,
            transfer_timeout=settings.transfer_timeout,
        ),
        ReleaseHandlers(models, catalog, states, fleet, pulls, changes),
        ExecutorHandlers(
            models,
            catalog,
            states,
            fleet,
            polls=owned(Lane("store-poll", 8)),
            changes=changes,
            reports=reports,
            storage_timeout=settings.s3_timeout,
        ),
        AccountingHandlers(
            models,
            catalog,
            UsageRecords(catalog),
            reports=reports,
            totals=owned(Lane("store-usage", 2, calls.tenants("admin"))),
            canaries=owned(Lane("store-canary", 2, writers)),
            sweeps=owned(Lane("store-gc", 1)),
            commit_deadline=settings.commit_deadline,
            usage_days=settings.usage_days,
        ),
    ]


def _open_staging(settings: StoreSettings, tenants: Tenants) -> Staging:
    folder = settings.data_dir / "staging"
    make = partial(Staging, folder, settings.staging_size, min_free=settings.min_free_disk, tenants=tenants)
    try:
        return Reserve(settings.data_dir / "adapters").spend_on(make)  # so that a store starts on a full disk
    except LoradockError as error:
        raise FailedPrecondition(
            f"Cannot use {str(settings.data_dir)!r}: {error.__cause__}. Choose another --data-dir."
        ) from error


def _connect_to_s3(settings: StoreSettings) -> "S3Client | None":
    """Returns None unless the store keeps its adapters in S3 or imports from there."""
    if settings.s3_url or settings.import_prefix:
        return s3.connect(settings.s3_endpoint, settings.s3_timeout)
    if settings.s3_endpoint:
        raise FailedPrecondition("--s3-endpoint is set, but adapters would go to a folder. Add --s3-url.")
    return None


def _open_backend(settings: StoreSettings, client: "S3Client | None") -> Backend:
    """Returns the place where adapters are kept. A bucket must first show that it honours conditional writes."""
    if client is None or not settings.s3_url:
        return FolderBackend(settings.data_dir / "adapters")
    location = s3.S3Location.parse(settings.s3_url)
    with closing(s3.connect(settings.s3_endpoint, max(settings.s3_timeout, _PROBE_SECONDS))) as probe_client:
        probed = s3.S3Backend(probe_client, location)
        probed.prepare(settings.s3_create_bucket)
    return s3.S3Backend(client, location, probed.bare_tags)
