"""Builds the store's parts from its settings."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.fan_out import WIDTH
from adapter_store.catalog.fleet import Fleet
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.state import ModelStates
from adapter_store.catalog.usage import UsageRecords
from adapter_store.export.exports import Exports
from adapter_store.imports import Imports
from adapter_store.metrics import StoreMetrics
from adapter_store.places import Places
from adapter_store.pulls import Pulls
from adapter_store.reading.base_model import BaseModel
from adapter_store.rpcs.listings import Listings
from adapter_store.settings import StoreSettings
from adapter_store.staging import Staging
from adapter_store.storage import s3
from adapter_store.storage.backend import Backend
from adapter_store.storage.folder import FolderBackend
from adapter_store.storage.reserve import Reserve
from adapter_store.uploads import Uploads
from loradock.errors import FailedPrecondition, InvalidArgument, LoradockError, NotFound
from loradock.names import quote
from loradock.serving.shares import UNSHARED, FairShares

log = logging.getLogger(__name__)

_PROBE_SECONDS = 30  # a SeaweedFS that has just started holds its first conditional write for up to 20 s


@dataclass(frozen=True)
class StoreShares:
    writers: FairShares = UNSHARED  # among the tenants that may upload, export and pull
    readers: FairShares = UNSHARED  # among those too for which executors pull


class Parts:
    """The constructor blocks: it reads the base models' configs and tries the back end."""

    def __init__(self, settings: StoreSettings, metrics: StoreMetrics, shares: StoreShares | None = None) -> None:
        shares = shares or StoreShares()
        self.models = _open_models(settings)
        with ExitStack() as stack:
            folder = settings.data_dir / "adapters"
            staging = partial(
                Staging,
                settings.data_dir / "staging",
                settings.staging_size,
                min_free=settings.min_free_disk,
                shares=shares.writers,
            )
            try:
                self.staging = Reserve(folder).spend_on(staging)  # so that a store starts on a full disk
            except LoradockError as error:
                raise FailedPrecondition(
                    f"Cannot use {str(settings.data_dir)!r}: {error.__cause__}. Choose another --data-dir."
                ) from error
            stack.callback(self.staging.close)
            metrics.staging_bytes.set_function(lambda: self.staging.used)
            uses_s3 = settings.s3_url or settings.import_prefix
            if settings.s3_endpoint and not uses_s3:
                raise FailedPrecondition("--s3-endpoint is set, but adapters would go to a folder. Add --s3-url.")
            client = s3.connect(settings.s3_endpoint, settings.s3_timeout) if uses_s3 else None
            backend: Backend
            if client and settings.s3_url:
                location = s3.Location.parse(settings.s3_url)
                with closing(s3.connect(settings.s3_endpoint, max(settings.s3_timeout, _PROBE_SECONDS))) as patient:
                    probed = s3.S3Backend(patient, location)
                    probed.prepare(settings.s3_create_bucket)
                backend = s3.S3Backend(client, location, probed.bare_tags)
            else:
                backend = FolderBackend(folder)
            fan_out = WIDTH if settings.s3_url else 1  # SQLite takes one request at a time
            self.catalog = Catalog(
                backend, settings.max_versions, settings.max_tenant_bytes, self.staging.discard, fan_out
            )
            self.states = ModelStates(self.catalog)
            self.fleet = Fleet(self.catalog)
            self.usage = UsageRecords(self.catalog)
            self.uploads = Uploads(settings, self.catalog, self.fleet, self.staging, metrics, shares.writers)
            places = Places(settings.max_client_pulls, shares.writers, "pulls", "--max-client-pulls", "PULL_LIMIT")
            self.pulls = Pulls(self.catalog, self.staging, metrics, places, shares.readers)
            self.exports = Exports(self.catalog, self.pulls, self.staging, shares.writers)
            self.listings = Listings(self.catalog, self.states, shares.readers)
            for part in (self.catalog, self.uploads, self.pulls, self.exports, self.listings):
                stack.callback(part.close)
            self.imports = Imports(settings, client)
            self.close: Callable[[], None] = stack.pop_all().close

    def model(self, model_id: str) -> BaseModel:
        if not model_id and len(self.models) == 1:
            return next(iter(self.models.values()))
        if model_id in self.models:
            return self.models[model_id]
        for model in self.models.values():
            if model.files.hub_id and "@" in model_id and model_id == model.source:  # the ID@REVISION that it pins
                return model
        known = ", ".join(map(quote, self.models))
        if not model_id:
            raise InvalidArgument(f"The store has several base models: {known}. Name one with --model.", "NO_MODEL")
        raise NotFound(f"The store has no base model {quote(model_id)}. It has {known}.", "NO_SUCH_MODEL")

    def delete(self, scope: Scope, name: str) -> None:
        deleted = self.states.delete(scope, name)
        log.info("adapter deleted", extra={"adapter": name})
        try:
            self.catalog.remove_leftovers(scope, name, deleted)
        except LoradockError as error:  # the delete is committed, and gc removes what is left
            log.warning("cleaning up after a delete failed", extra={"cause": error.message})


def _open_models(settings: StoreSettings) -> dict[str, BaseModel]:
    if not settings.model or len(settings.model_id) not in (0, len(settings.model)):
        raise FailedPrecondition("Give at least one --model, and either no --model-id or one for each.")
    models: dict[str, BaseModel] = {}
    for source, model_id in zip(settings.model, settings.model_id or [""] * len(settings.model), strict=True):
        model = BaseModel.open(source, model_id)
        if not model.id or not model.id.isprintable() or model.id in models:
            raise FailedPrecondition(
                f"The model id {quote(model.id)} is not printable, or not unique. Give each --model a --model-id."
            )
        models[model.id] = model
    return models
