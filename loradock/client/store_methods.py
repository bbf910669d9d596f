"""Declares the clients' calls to the store that carry no files."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial

from loradock.client.calls import Call, as_list, build, read_adapter, read_nothing, read_version
from loradock.client.declaring import unary
from loradock.client.results import Adapter, AdapterPage, AdapterVersion, Garbage, UsageReport, read
from loradock.errors import InvalidArgument
from loradock.names import Reference
from loradock.v1 import adapter_store_pb2 as store


class StoreMethods:
    @unary
    def resolve(self, adapter: str, *, model_id: str | None = None) -> Call[AdapterVersion]:
        """The version that a name, `NAME@3`, `NAME@ALIAS` or a digest means now. `model_id` chooses among bases."""
        request = build(store.ResolveAdapterRequest, adapter=adapter, model_id=model_id)
        return Call("store", "ResolveAdapter", request, read_version, retry=True)

    @unary
    def get(self, name: str, *, model_id: str | None = None) -> Call[Adapter]:
        """A name with all its versions, and its history."""
        request = build(store.GetAdapterRequest, name=name, model_id=model_id)
        return Call("store", "GetAdapter", request, read_adapter, retry=True)

    @unary
    def list_page(
        self,
        *,
        model_id: str | None = None,
        page_size: int = 0,
        page_token: str = "",
        labels: Sequence[str] = (),
        include_staged: bool = False,
    ) -> Call[AdapterPage]:
        """One page of names. Pass its `next_page_token` to get the next.

        A name must meet all of `labels`, each `KEY=VALUE` or `KEY`. `include_staged` adds those with none current.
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
        )
        return Call("store", "ListAdapters", request, partial(read, AdapterPage), retry=True)

    @unary
    def promote(
        self, adapter: str, *, expected_version: int | None = None, model_id: str | None = None
    ) -> Call[AdapterVersion]:
        """Makes `NAME@4` or `NAME@ALIAS` current. With `expected_version`, only if that one still is; 0 for none."""
        request = build(
            store.PromoteVersionRequest, adapter=adapter, expected_version=expected_version, model_id=model_id
        )
        return Call("store", "PromoteVersion", request, read_version)

    @unary
    def rollback(self, name: str, version: int | None = None, *, model_id: str | None = None) -> Call[AdapterVersion]:
        """Undoes the name's last release, and returns the version that now gets all its requests.

        If the name has a canary, that ends and the current version stays. Otherwise the version that was live before
        becomes current. With `version`, that one becomes current, and a canary ends too.
        """
        if version is not None and version < 1:  # on the wire, 0 would mean "the one before"
            raise InvalidArgument(f"There is no version {version}: versions count from 1.", "BAD_REQUEST")
        request = build(store.RollbackAdapterRequest, name=name, version=version, model_id=model_id)
        return Call("store", "RollbackAdapter", request, read_version)

    @unary
    def set_alias(self, adapter: str, alias: str, *, model_id: str | None = None) -> Call[Adapter]:
        """Makes `NAME@ALIAS` mean the version that `adapter`, such as `NAME@4`, means now."""
        request = build(store.SetAliasRequest, adapter=adapter, alias=alias, model_id=model_id)
        return Call("store", "SetAlias", request, read_adapter)

    @unary
    def remove_alias(self, name: str, alias: str, *, model_id: str | None = None) -> Call[Adapter]:
        """Its version stays."""
        request = build(store.SetAliasRequest, adapter=name, alias=alias, remove=True, model_id=model_id)
        return Call("store", "SetAlias", request, read_adapter)

    @unary
    def set_canary(self, adapter: str, share: float, *, model_id: str | None = None) -> Call[Adapter]:
        """Sends `share`, from 0 to 1, of the requests for the name to the version `adapter`, such as `NAME@4`."""
        target = Reference.parse(adapter).name if share == 0 else adapter
        request = build(store.SetCanaryRequest, adapter=target, share=share, model_id=model_id)
        return Call("store", "SetCanary", request, read_adapter)

    @unary
    def end_canary(self, name: str, *, model_id: str | None = None) -> Call[Adapter]:
        """Sends all requests for the name to its current version again."""
        return Call("store", "SetCanary", build(store.SetCanaryRequest, adapter=name, model_id=model_id), read_adapter)

    @unary
    def set_labels(
        self,
        name: str,
        labels: Mapping[str, str] | None = None,
        *,
        remove: Sequence[str] = (),
        model_id: str | None = None,
    ) -> Call[Adapter]:
        """Sets these labels of the name, removes those with the keys in `remove`, and leaves the others."""
        request = build(store.SetLabelsRequest, name=name, labels=labels, remove=as_list(remove), model_id=model_id)
        return Call("store", "SetLabels", request, read_adapter)

    @unary
    def delete(self, name: str, *, model_id: str | None = None) -> Call[None]:
        """Removes the name with all its versions, or with `NAME@2` that version. Running requests finish."""
        reference = Reference.parse(name)
        if reference.is_bare:
            request = build(store.DeleteAdapterRequest, name=name, model_id=model_id)
            return Call("store", "DeleteAdapter", request, read_nothing)
        if not reference.version:
            raise InvalidArgument("Give NAME, or NAME@VERSION with the version's number.", "BAD_NAME")
        one = build(store.DeleteVersionRequest, name=reference.name, version=reference.version, model_id=model_id)
        return Call("store", "DeleteVersion", one, read_nothing)

    @unary
    def prune(self, name: str, keep: int, *, model_id: str | None = None) -> Call[tuple[int, ...]]:
        """Removes all versions but the `keep` newest, the current, the aliased and the canary. Returns the removed."""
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
        model_id: str | None = None,
        timeout: float | None = 600,
    ) -> Call[UsageReport]:
        """Requests and tokens by version, in whole hours; by default of the last 30 days.

        Other tenants than the key's own need the role executor.
        """
        request = build(
            store.GetUsageRequest,
            since=since and since.astimezone(UTC),
            until=until and until.astimezone(UTC),
            tenant=tenant,
            all_tenants=all_tenants,
            model_id=model_id,
        )
        return Call("store", "GetUsage", request, partial(read, UsageReport), retry=True, timeout=timeout)

    @unary
    def gc(self, *, dry_run: bool = False, timeout: float | None = 3600) -> Call[Garbage]:
        """Removes blobs that no version refers to. It reads every name, so it has a deadline of its own."""
        request = store.CollectGarbageRequest(dry_run=dry_run)
        return Call("store", "CollectGarbage", request, partial(read, Garbage), timeout=timeout)

    @unary
    def models(self) -> Call[tuple[str, ...]]:
        """The ids of the store's base models."""
        return Call("store", "ListModels", store.ListModelsRequest(), lambda reply: tuple(reply.model_ids), retry=True)
