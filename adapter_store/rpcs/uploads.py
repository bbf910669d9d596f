"""Handles the RPCs that add a version."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from adapter_store.catalog.layout import Scope
from adapter_store.catalog.transitions import ReleaseOptions
from adapter_store.imports import Imports
from adapter_store.models import BaseModels
from adapter_store.rpcs.common import too_slow
from adapter_store.rpcs.messages import version_message
from adapter_store.rpcs.releases import check_keep
from adapter_store.spool import DeclaredFile
from adapter_store.uploads import Contents, IncomingUpload, Source, Uploaded, Uploads
from adapter_store.validation import PackOptions
from loradock.adapter_files import MAX_SOURCE_BYTES, MAX_UNUSED_FILES
from loradock.errors import Cancelled, InvalidArgument
from loradock.labels import check_labels
from loradock.names import check_alias, check_name, quote
from loradock.serving.access import Caller
from loradock.serving.calls import Context
from loradock.settings import MIB
from loradock.v1 import adapter_store_pb2 as pb

Request = TypeVar("Request", pb.UploadAdapterRequest, pb.AddVersionRequest)

_MAX_IGNORED = MAX_UNUSED_FILES
_MAX_IGNORED_BYTES = 255  # of one name, as of a file's


@dataclass(frozen=True)
class UploadHandlers:
    models: BaseModels
    uploads: Uploads
    imports: Imports
    transfer_timeout: float

    async def UploadAdapter(
        self, requests: AsyncIterator[pb.UploadAdapterRequest], caller: Caller, context: Context
    ) -> pb.UploadAdapterResponse:
        header = (await self._first(requests)).header
        uploaded = await self._upload(caller, header, self._streamed(header, requests), pb.ReleaseOptions())
        return pb.UploadAdapterResponse(**_reply_fields(uploaded))

    async def ImportAdapter(
        self, request: pb.ImportAdapterRequest, caller: Caller, context: Context
    ) -> pb.ImportAdapterResponse:
        source = self.imports.source(request.url, caller.tenant)
        uploaded = await self._upload(caller, request, source, pb.ReleaseOptions())
        return pb.ImportAdapterResponse(**_reply_fields(uploaded))

    async def AddVersion(
        self, requests: AsyncIterator[pb.AddVersionRequest], caller: Caller, context: Context
    ) -> pb.AddVersionResponse:
        header = (await self._first(requests)).header
        if header.HasField("from_s3"):
            source = self.imports.source(header.from_s3.url, caller.tenant)
            uploaded = await self._upload(caller, header.from_s3, source, header.release)
        else:
            source = self._streamed(header.upload, requests)
            uploaded = await self._upload(caller, header.upload, source, header.release)
        added = uploaded.added
        return pb.AddVersionResponse(
            **_reply_fields(uploaded),
            removed_versions=added.removed,
            is_current=added.is_current,
            is_deleted=added.is_deleted,
        )

    async def _first(self, requests: AsyncIterator[Request]) -> Request:
        first = await _receive(requests, self.transfer_timeout)
        if first is None or not first.HasField("header"):
            raise InvalidArgument("An upload must begin with its header.", "BAD_UPLOAD")
        return first

    def _streamed(self, header: pb.UploadHeader, requests: AsyncIterator[Request]) -> Source:
        files = [DeclaredFile(file.name, file.size_bytes, file.sha256, file.converted) for file in header.files]
        chunks = _chunks(requests, asyncio.get_running_loop(), self.transfer_timeout)
        _check_text("An upload's source", header.source, MAX_SOURCE_BYTES)
        contents = Contents(files, chunks, header.unused_files[:MAX_UNUSED_FILES], header.source)
        return lambda: contents

    async def _upload(
        self,
        caller: Caller,
        header: pb.UploadHeader | pb.ImportAdapterRequest,
        source: Source,
        release: pb.ReleaseOptions,
    ) -> Uploaded:
        base = self.models.get(header.model_id)
        upload = IncomingUpload(
            scope=Scope(caller.tenant, base.id),
            name=check_name(header.name),
            base=base,
            options=_pack_options(header.options),
            source=source,
            release=_release_options(release, caller),
            keeps_original=not header.options.no_original,
        )
        return await self.uploads.run(upload)


def _pack_options(asked: pb.PackOptions) -> PackOptions:
    if len(asked.ignore) > _MAX_IGNORED:
        raise InvalidArgument(f"An upload ignores at most {_MAX_IGNORED} names, not {len(asked.ignore)}.", "BAD_OPTION")
    for name in asked.ignore:
        _check_text("A name to ignore", name, _MAX_IGNORED_BYTES)
    return PackOptions(
        fp8=asked.fp8,
        pad=asked.pad,
        expert_layout=asked.expert_layout,
        base_text=asked.base_text,
        text_only=asked.text_only,
        ignore=tuple(asked.ignore),
        class_names=tuple(asked.class_names),
        multi_label=asked.multi_label,
        pooling=asked.pooling,
    )


def _check_text(what: str, text: str, max_bytes: int) -> None:
    if len(text.encode()) > max_bytes or not text.isprintable():
        raise InvalidArgument(
            f"{what} is printable text of at most {max_bytes} bytes, not {quote(text)}.", "BAD_OPTION"
        )


def _release_options(asked: pb.ReleaseOptions, caller: Caller) -> ReleaseOptions:
    return ReleaseOptions(
        promote=not asked.no_promote,
        expected=asked.expected_version if asked.HasField("expected_version") else None,
        keep=check_keep(asked.keep) if asked.HasField("keep") else None,
        alias=check_alias(asked.alias) if asked.alias else "",
        labels=check_labels(asked.labels),
        key_id=caller.key_id,
        once=asked.once,
    )


def _reply_fields(uploaded: Uploaded) -> dict[str, Any]:
    """Returns the fields that the replies of all three RPCs have."""
    report = {field.name: getattr(uploaded.verdict, field.name) for field in pb.UploadReport.DESCRIPTOR.fields}
    return {"version": version_message(uploaded.added.found), "report": report, "unchanged": uploaded.added.unchanged}


async def _receive(requests: AsyncIterator[Request], seconds: float) -> Request | None:
    try:
        async with asyncio.timeout(seconds):
            return await anext(requests, None)
    except TimeoutError:
        raise too_slow("upload") from None
    except grpc.aio.BaseError:
        raise Cancelled("The client left during the upload.") from None


def _chunks(requests: AsyncIterator[Request], loop: asyncio.AbstractEventLoop, seconds: float) -> Iterator[bytes]:
    """Yields the stream's bytes in an upload's thread. Time is counted by the MiB, so a trickle cannot hold it open."""
    deadline = time.monotonic() + seconds
    received = 0
    while (left := deadline - time.monotonic()) > 0:
        # The second limit is for a loop that has stopped.
        request = asyncio.run_coroutine_threadsafe(_receive(requests, left), loop).result(left + 5)
        if request is None:
            return
        if request.HasField("header"):
            raise InvalidArgument("An upload has one header, at its start.", "BAD_UPLOAD")
        if chunk := request.chunk:
            yield chunk
        if (received := received + len(chunk)) >= MIB:
            deadline = time.monotonic() + seconds
            received = 0
    raise too_slow("upload")
