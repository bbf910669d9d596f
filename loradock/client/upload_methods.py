"""The clients' methods that add a version to the store. All of them use the RPC AddVersion."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from loradock.adapter_files import PICKLE_FILE, WEIGHTS_FILE
from loradock.client.calls import Call, as_list, build
from loradock.client.declaring import blocking
from loradock.client.folders import FolderUpload, upload_each
from loradock.client.results import Upload, read
from loradock.client.sources import open_source
from loradock.client.sources.memory import Content, files_in_memory
from loradock.client.transport import BlockingTransport
from loradock.errors import LoradockError
from loradock.names import check_name
from loradock.settings import MIB
from loradock.v1 import adapter_store_pb2 as store

_CHUNK_BYTES = MIB


class UploadMethods:
    @blocking
    def upload(
        self: Any,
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
        base_text: bool = False,
        text_only: bool = False,
        promote: bool = True,
        expected_version: int | None = None,
        keep: int | None = None,
        alias: str | None = None,
        labels: Mapping[str, str] | None = None,
        ignore: Sequence[str] = (),
        original: bool = True,
        once: bool = False,
        class_names: Sequence[str] = (),
        multi_label: bool = False,
        pooling: str | None = None,
    ) -> Upload:
        """Stores a new version of `name`.

        `source` is a folder, a file in it, an archive, a Hugging Face id or `s3://bucket/prefix`. `max_expanded_size`
        bounds what an archive or a pickle may grow to. `progress(sent, total)` is called from another thread.
        `base_text` keeps the base's tokenizer, chat template, end tokens and sampling defaults. `text_only` drops
        what the adapter changes in a vision tower and in the image processor's settings. `ignore` names the
        files and settings that may be left unapplied, though they change answers; a refusal gives their names. The
        version keeps the uploaded files, unless `original` is false.

        `class_names` names a classifier's labels, and `multi_label` says that they are independent. `pooling` is `last`
        or `mean`, for an embedding adapter whose folder does not say how to pool.

        With `promote=False` the version is stored but does not become current. `expected_version`, `keep`, `alias` and
        `labels` work as in `promote`, `prune`, `set_alias` and `set_labels`, and take effect atomically with the
        upload. With `once`, repeating the call changes nothing, even if its version was rolled back or deleted since.
        """
        options = _pack_options(
            fp8,
            pad,
            expert_layout,
            text_only,
            ignore,
            base_text=base_text,
            no_original=not original,
            **_head_options(class_names, multi_label, pooling),
        )
        fields = {"name": check_name(name), "model_id": model_id, "options": options}
        release = _release_options(promote, expected_version, keep, alias, labels, once)
        if isinstance(source, str) and source.startswith("s3://"):
            return _import(self, build(store.ImportAdapterRequest, url=source, **fields), release, timeout)
        with open_source(source, max_expanded_size) as files:
            unused = [name.encode(errors="replace").decode() for name in files.unused]  # a file's name may be any bytes
            header = build(store.UploadHeader, **fields, unused_files=unused, source=files.source)
            pickle = {PICKLE_FILE: files.pickle} if files.pickle and original else {}
            return _send(self, header, {**files, **pickle}, release, timeout, progress)

    @blocking
    def upload_tensors(
        self: Any,
        name: str,
        tensors: Mapping[str, Any],
        config: Any,
        *,
        text_folder: str | PathLike[str] | None = None,
        fp8: bool = False,
        pad: bool = False,
        expert_layout: str | None = None,
        text_only: bool = False,
        model_id: str | None = None,
        timeout: float | None = None,
        promote: bool = True,
        expected_version: int | None = None,
        keep: int | None = None,
        alias: str | None = None,
        labels: Mapping[str, str] | None = None,
        ignore: Sequence[str] = (),
        class_names: Sequence[str] = (),
        multi_label: bool = False,
        pooling: str | None = None,
    ) -> Upload:
        """Stores a new version from weights in memory, as `upload` does from files. Leave them unchanged meanwhile.

        `tensors` are torch's, on any device, or numpy's, by the keys of PEFT's `get_peft_model_state_dict`. `config` is
        a `LoraConfig`, or the contents of adapter_config.json. `text_folder` has the tokenizer, chat template and
        generation config that training uses, if they are not the base's. The version keeps no original files.
        """
        options = _pack_options(
            fp8,
            pad,
            expert_layout,
            text_only,
            ignore,
            no_original=True,
            **_head_options(class_names, multi_label, pooling),
        )
        header = build(store.UploadHeader, name=check_name(name), model_id=model_id, options=options)
        release = _release_options(promote, expected_version, keep, alias, labels)
        return _send(self, header, files_in_memory(tensors, config, text_folder), release, timeout)

    @blocking
    def upload_each(
        self: Any,
        name: str,
        folder: str | PathLike[str],
        *,
        on_result: Callable[[FolderUpload], None] | None = None,
        **options: Any,
    ) -> tuple[FolderUpload, ...]:
        """Uploads every adapter in and below a folder, with the options of `upload`. If one is refused, the rest go on.

        The adapter in the subfolder SUB is named `NAME/SUB`, or `SUB` if `name` is ".". A trainer's checkpoints become
        versions of one adapter, in the order of their steps, and only the last becomes current. Repeating the call
        changes nothing, and after more training it adds only the new checkpoints.
        """
        return upload_each(self.upload, name, Path(folder), options, on_result)


def _pack_options(
    fp8: bool, pad: bool, expert_layout: str | None, text_only: bool, ignore: Sequence[str], **others: Any
) -> store.PackOptions:
    return build(
        store.PackOptions,
        fp8=fp8,
        pad=pad,
        expert_layout=expert_layout,
        text_only=text_only,
        ignore=as_list(ignore),
        **others,
    )


def _head_options(class_names: Sequence[str], multi_label: bool, pooling: str | None) -> dict[str, Any]:
    return {"class_names": as_list(class_names), "multi_label": multi_label, "pooling": pooling}


def _release_options(
    promote: bool,
    expected_version: int | None,
    keep: int | None,
    alias: str | None,
    labels: Mapping[str, str] | None,
    once: bool = False,
) -> store.ReleaseOptions:
    return build(
        store.ReleaseOptions,
        no_promote=not promote,
        expected_version=expected_version,
        keep=keep,
        alias=alias,
        labels=labels,
        once=once,
    )


def _import(
    client: BlockingTransport, request: store.ImportAdapterRequest, release: store.ReleaseOptions, timeout: float | None
) -> Upload:
    first = store.AddVersionRequest(header=store.AddVersionHeader(from_s3=request, release=release))
    return client._call(_add_version(partial(iter, [first]), timeout))


def _send(
    client: BlockingTransport,
    header: store.UploadHeader,
    files: Mapping[str, Content],
    release: store.ReleaseOptions,
    timeout: float | None,
    progress: Callable[[int, int], None] | None = None,
) -> Upload:
    body = _UploadBody(header, files, progress)
    first = store.AddVersionRequest(header=store.AddVersionHeader(upload=header, release=release))
    with body.failures():
        return client._call(_add_version(partial(body.messages, first), timeout))


def _add_version(requests: Callable[[], Any], timeout: float | None) -> Call[Upload]:
    return Call("store", "AddVersion", requests, partial(read, Upload), timeout=timeout)


class _UploadBody:
    """Adds each file's size and hash to the header, and then yields the files' bytes."""

    def __init__(
        self, header: store.UploadHeader, files: Mapping[str, Content], progress: Callable[[int, int], None] | None
    ) -> None:
        self._files = files
        self._progress = progress
        self._failure: Exception | None = None
        for name, content in files.items():
            digest = hashlib.sha256()
            size = 0
            for piece in _pieces(content):
                digest.update(piece)
                size += len(piece)
            converted = name == WEIGHTS_FILE and PICKLE_FILE in files
            header.files.add(name=name, sha256=digest.hexdigest(), size_bytes=size, converted=converted)
        self._total = sum(file.size_bytes for file in header.files)

    def messages(self, first: store.AddVersionRequest) -> Iterator[store.AddVersionRequest]:
        """Yields `first`, which has the header, and then the files in chunks."""
        yield first
        sent = 0
        try:
            for content in self._files.values():
                for chunk in _chunks(_pieces(content)):
                    sent += len(chunk)
                    if self._progress:
                        self._progress(sent, self._total)
                    yield store.AddVersionRequest(chunk=chunk)
        except Exception as error:
            # gRPC would log it and report UNKNOWN. Ending early makes the store refuse the upload instead.
            self._failure = error

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Raises the error that cut the body short, in place of the store's complaint about missing bytes."""
        try:
            yield
        except LoradockError:
            if self._failure:
                raise self._failure from None
            raise


def _pieces(content: Content) -> Iterator[memoryview]:
    if isinstance(content, Path):
        with content.open("rb") as file:
            while piece := file.read(_CHUNK_BYTES):
                yield memoryview(piece)
    else:
        yield from content


def _chunks(pieces: Iterable[memoryview]) -> Iterator[bytes]:
    """Regroups the pieces into full chunks. A message costs about the same at any size, so small tensors share one."""
    taken: list[memoryview] = []
    room = _CHUNK_BYTES
    for piece in pieces:
        while len(piece) >= room:
            yield b"".join([*taken, piece[:room]])
            piece = piece[room:]
            taken = []
            room = _CHUNK_BYTES
        taken.append(piece)
        room -= len(piece)
    if room < _CHUNK_BYTES:
        yield b"".join(taken)
