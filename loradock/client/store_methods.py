"""The clients' methods that call the store and carry no files."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from loradock.client.calls import Call, as_list, build
from loradock.client.declaring import unary
from loradock.client.results import Adapter, AdapterPage, AdapterVersion, CanaryReport, Garbage, UsageReport, read
from loradock.errors import InvalidArgument
from loradock.names import Reference
from loradock.v1 import adapter_store_pb2 as store


class StoreMethods:
    @unary
    def resolve(self, adapter: str, *, model_id: str | None = None) -> Call[AdapterVersion]:
        """Returns the version that `NAME`, `NAME@3`, `NAME@ALIAS` or a digest means now. `model_id` picks the base."""
        request = build(store.ResolveAdapterRequest, adapter=adapter, model_id=model_id)
        return Call("store", "ResolveAdapter", request, _read_version, retry=True)

    @unary
    def get(self, name: str, *, model_id: str | None = None) -> Call[Adapter]:
        """Returns an adapter with all its versions and its release history."""
        request = build(store.GetAdapterRequest, name=name, model_id=model_id)
        return Call("store", "GetAdapter", request, _read_adapter, retry=True)

    @unary
    def list_page(
        self,
        *,
        model_id: str | None = None,
        page_size: int = 0,
        page_token: str = "",
        labels: Sequence[str] = (),
        include_staged: bool = False,
        prefix: str = "",
    ) -> Call[AdapterPage]:
        """Returns one page of at most `page_size` adapters. Pass its `next_page_token` to get the next page.

        An adapter is listed only if its name starts with `prefix` and it has all of `labels`, each written as
        `KEY=VALUE` or `KEY`. `include_staged` adds the adapters that have no current version yet.
        """
        if isinstance(labels, Mapping):
            raise InvalidArgument("labels is a list, as in ['team=search'].", "BAD_REQUEST")
        request = build(
            store.ListAdaptersRequest,
            model_id=model_id,
            page_size=page_size,
            page_token=page_token,
            labels=as_list(labels),
            include_staged=include_staged,
            prefix=prefix,
        )
        return Call("store", "ListAdapters", request, partial(read, AdapterPage), retry=True)

    @unary
    def promote(
        self, adapter: str, *, expected_version: int | None = None, model_id: str | None = None
    ) -> Call[AdapterVersion]:
        """Makes a version, given as `NAME@4` or `NAME@ALIAS`, the current one.

        With `expected_version`, the call fails unless that version is still current. 0 expects no current version.
        """
        request = build(
            store.PromoteVersionRequest, adapter=adapter, expected_version=expected_version, model_id=model_id
        )
        return Call("store", "PromoteVersion", request, _read_version)

    @unary
    def rollback(self, name: str, version: int | None = None, *, model_id: str | None = None) -> Call[AdapterVersion]:
        """Undoes the adapter's last release, and returns the version that now gets all its requests.

        If the adapter has a canary, the canary ends and the current version stays. Otherwise the version that was
        current before becomes current again. If you give `version`, it becomes current and any canary ends.
        """
        if version is not None and version < 1:  # on the wire, 0 would mean "the one before"
            raise InvalidArgument(f"There is no version {version}: versions count from 1.", "BAD_REQUEST")
        request = build(store.RollbackAdapterRequest, name=name, version=version, model_id=model_id)
        return Call("store", "RollbackAdapter", request, _read_version)

    @unary
    def set_alias(self, adapter: str, alias: str, *, model_id: str | None = None) -> Call[Adapter]:
        """Points `alias` at a version, such as `NAME@4`, so that requests can ask for `NAME@ALIAS`."""
        request = build(store.SetAliasRequest, adapter=adapter, alias=alias, model_id=model_id)
        return Call("store", "SetAlias", request, _read_adapter)

    @unary
    def remove_alias(self, name: str, alias: str, *, model_id: str | None = None) -> Call[Adapter]:
        """Removes an alias. The version that it pointed at stays."""
        request = build(store.SetAliasRequest, adapter=name, alias=alias, remove=True, model_id=model_id)
        return Call("store", "SetAlias", request, _read_adapter)

    @unary
    def set_canary(self, adapter: str, share: float, *, model_id: str | None = None) -> Call[Adapter]:
        """Sends a fraction of the adapter's requests to a version, such as `NAME@4`. `share` is from 0 to 1."""
        target = Reference.parse(adapter).name if share == 0 else adapter
        request = build(store.SetCanaryRequest, adapter=target, share=share, model_id=model_id)
        return Call("store", "SetCanary", request, _read_adapter)

    @unary
    def end_canary(self, name: str, *, model_id: str | None = None) -> Call[Adapter]:
        """Sends all requests for the adapter to its current version again."""
        return Call("store", "SetCanary", build(store.SetCanaryRequest, adapter=name, model_id=model_id), _read_adapter)

    @unary
    def canary_report(self, name: str, *, model_id: str | None = None) -> Call[CanaryReport]:
        """Returns the usage of the adapter's canary and of its current version, while they have shared its requests."""
        request = build(store.GetCanaryReportRequest, name=name, model_id=model_id)
        return Call("store", "GetCanaryReport", request, partial(read, CanaryReport), retry=True)

    @unary
    def set_labels(
        self,
        name: str,
        labels: Mapping[str, str] | None = None,
        *,
        remove: Sequence[str] = (),
        model_id: str | None = None,
    ) -> Call[Adapter]:
        """Sets the given labels on the adapter, removes those whose keys are in `remove`, and leaves the others."""
        request = build(store.SetLabelsRequest, name=name, labels=labels, remove=as_list(remove), model_id=model_id)
        return Call("store", "SetLabels", request, _read_adapter)

    @unary
    def delete(self, name: str, *, model_id: str | None = None) -> Call[None]:
        """Deletes an adapter with all its versions, or one version if given as `NAME@2`. Running requests finish."""
        reference = Reference.parse(name)
        if reference.is_bare:
            request = build(store.DeleteAdapterRequest, name=name, model_id=model_id)
            return Call("store", "DeleteAdapter", request, lambda _: None)
        if not reference.version:
            raise InvalidArgument("Give NAME, or NAME@VERSION with the version's number.", "BAD_NAME")
        one = build(store.DeleteVersionRequest, name=reference.name, version=reference.version, model_id=model_id)
        return Call("store", "DeleteVersion", one, lambda _: None)

    @unary
    def prune(self, name: str, keep: int, *, model_id: str | None = None) -> Call[tuple[int, ...]]:
        """Deletes old versions, and returns their numbers.

        It keeps the `keep` newest versions, the current one, the canary and every version that has an alias.
        """
        request = build(store.PruneVersionsRequest, name=name, keep=keep, model_id=model_id)
        return Call("store", "PruneVersions", request, lambda reply: tuple(reply.removed_versions))

    @unary
    def usage(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        tenant: str | None = None,
        all_tenants: bool = False,
        adapter: str | None = None,
        top: int | None = None,
        order_by: Literal["attempts", "errors", "tokens", "latency"] | None = None,
        model_id: str | None = None,
        timeout: float | None = 600,
    ) -> Call[UsageReport]:
        """Returns each version's requests, tokens, errors and latencies, in whole hours and by default for 30 days.

        `adapter` is `NAME` or `NAME@3`. `top` keeps only the records that are highest by `order_by`, or else by their
        attempts. Only a key with the role executor may ask about other tenants.
        """
        request = build(
            store.GetUsageRequest,
            since=since and since.astimezone(UTC),
            until=until and until.astimezone(UTC),
            tenant=tenant,
            all_tenants=all_tenants,
            adapter=adapter,
            top=top,
            order_by=order_by,
            model_id=model_id,
        )
        return Call("store", "GetUsage", request, partial(read, UsageReport), retry=True, timeout=timeout)

    @unary
    def gc(self, *, dry_run: bool = False, timeout: float | None = 3600) -> Call[Garbage]:
        """Removes blobs that no version refers to. It reads every adapter, so it has a deadline of its own."""
        request = store.CollectGarbageRequest(dry_run=dry_run)
        return Call("store", "CollectGarbage", request, partial(read, Garbage), timeout=timeout)

    @unary
    def models(self) -> Call[tuple[str, ...]]:
        """Returns the ids of the store's base models."""
        return Call("store", "ListModels", store.ListModelsRequest(), lambda reply: tuple(reply.model_ids), retry=True)


def _read_version(reply: Any) -> AdapterVersion:
    return read(AdapterVersion, reply.version)


def _read_adapter(reply: Any) -> Adapter:
    return read(Adapter, reply.adapter)
