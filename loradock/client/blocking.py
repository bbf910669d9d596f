"""The blocking client. One instance may be shared between threads."""

import time
from collections.abc import Callable, Generator, Iterator
from functools import partial, wraps
from os import PathLike
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

import grpc

from loradock.client import calls
from loradock.client.base import LARGEST_PAGE, BaseClient
from loradock.client.calls import Call, build
from loradock.client.results import Adapter, AdapterVersion, Generation, Upload, read
from loradock.names import check_name
from loradock.rpc import open_channel
from loradock.v1 import adapter_store_pb2 as store

P = ParamSpec("P")
T = TypeVar("T")


class Stream(Iterator[Generation]):
    """An answer's parts, as they come. Closing it, or leaving its `with` block, cancels the request."""

    def __init__(self, parts: Generator[Generation, None, None]) -> None:
        self._parts = parts

    def __next__(self) -> Generation:
        return next(self._parts)

    def close(self) -> None:
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _unary(describe: Callable[P, Call[T]]) -> Callable[Concatenate["Client", P], T]:
    @wraps(describe, assigned=("__name__", "__doc__"))
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._call(describe(*args, **kwargs))

    return method


def _streaming(describe: Callable[P, Call[Generation]]) -> Callable[Concatenate["Client", P], Stream]:
    def stream(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Stream:
        """Like `generate`, but yields the answer in parts. The request is sent when the first is asked for."""
        return Stream(self._stream(calls.streamed(describe(*args, **kwargs))))

    return stream


class Client(BaseClient):
    _open = open_channel

    generate = _unary(calls.generate)
    stream = _streaming(calls.generate)
    status = _unary(calls.status)
    ready = _unary(calls.ready)
    pin = _unary(calls.pin)
    unpin = _unary(calls.unpin)
    resolve = _unary(calls.resolve)
    get = _unary(calls.get)
    list_page = _unary(calls.list_page)
    rollback = _unary(calls.rollback)
    delete = _unary(calls.delete)
    gc = _unary(calls.gc)
    models = _unary(calls.models)

    def adapters(self, *, model_id: str | None = None) -> Iterator[Adapter]:
        """Every name with its current version, fetched a page at a time."""
        token = ""
        while True:
            page = self.list_page(model_id=model_id, page_size=LARGEST_PAGE, page_token=token)
            yield from page.adapters
            if not (token := page.next_page_token):
                return

    def upload(
        self,
        name: str,
        source: str | PathLike[str],
        *,
        fp8: bool = False,
        pad: bool = False,
        expert_layout: str | None = None,
        model_id: str | None = None,
        max_expanded_size: int | None = None,
        progress: Callable[[int, int], None] | None = None,
        timeout: float | None = None,
    ) -> Upload:
        """Stores a new version of `name`.

        `source` is a folder, a file in it, an archive, a Hugging Face id or `s3://bucket/prefix`. `max_expanded_size`
        bounds what an archive or a pickle may grow to. `progress(sent, total)` is called from another thread.
        """
        from loradock.client.sources import open_source
        from loradock.client.transfer import UploadBody

        options = build(store.PackOptions, fp8=fp8, pad=pad, expert_layout=expert_layout)
        fields = {"name": check_name(name), "model_id": model_id, "options": options}
        if isinstance(source, str) and source.startswith("s3://"):
            request = build(store.ImportAdapterRequest, url=source, **fields)
            return self._call(Call("store", "ImportAdapter", request, partial(read, Upload), timeout=timeout))
        with open_source(source, max_expanded_size) as files:
            body = UploadBody(build(store.UploadHeader, **fields), files, progress)
            with body.failures():
                return self._call(Call("store", "UploadAdapter", iter(body), partial(read, Upload), timeout=timeout))

    def pull(
        self,
        adapter: str,
        destination: str | PathLike[str],
        *,
        model_id: str | None = None,
        timeout: float | None = None,
    ) -> AdapterVersion:
        """Saves a version's packed file. `destination` appears only once the bytes match the digest."""
        from loradock.client.transfer import save

        request = build(store.PullAdapterRequest, adapter=adapter, model_id=model_id)
        replies = self._stream(Call("store", "PullAdapter", request, lambda reply: reply, True, timeout))
        try:
            return read(AdapterVersion, save(replies, Path(destination)))
        finally:
            replies.close()

    def close(self) -> None:
        """Cancels whatever is in flight."""
        for channel in self._channels.values():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, call: Call[T]) -> T:
        method, attempts = self._prepare(call)
        while True:
            try:
                return call.read(method(call.request, **attempts.options()))
            except grpc.RpcError as failure:
                time.sleep(attempts.pause_after(failure))

    def _stream(self, call: Call[T]) -> Generator[T, None, None]:
        method, attempts = self._prepare(call)
        while True:
            replies = method(call.request, **attempts.options())
            try:
                for reply in replies:
                    attempts.began()
                    yield call.read(reply)
                return
            except grpc.RpcError as failure:
                time.sleep(attempts.pause_after(failure))
            finally:
                replies.cancel()
