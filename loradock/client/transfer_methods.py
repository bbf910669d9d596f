"""Declares the clients' calls that send or fetch an adapter's files."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from loradock.adapter_files import PICKLE_FILE
from loradock.client.calls import Blocking, Call, as_list, build
from loradock.client.declaring import transfer
from loradock.client.folders import FolderUpload, upload_each
from loradock.client.results import AdapterVersion, Export, Upload, read
from loradock.client.sources import open_source
from loradock.client.sources.memory import files_in_memory
from loradock.client.transfer import Content, UploadBody, save, save_folder
from loradock.names import check_name
from loradock.v1 import adapter_store_pb2 as store


class TransferMethods:
    @transfer
    def upload(
        self: Blocking,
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
    ) -> Upload:
        """Stores a new version of `name`.

        `source` is a folder, a file in it, an archive, a Hugging Face id or `s3://bucket/prefix`. `max_expanded_size`
        bounds what an archive or a pickle may grow to. `progress(sent, total)` is called from another thread.
        `base_text` keeps the base's tokenizer, chat template, end tokens and sampling defaults. `text_only` drops
        what the adapter trained in a vision tower, and without it such an adapter is refused. `ignore` names the
        files and settings that may be left unapplied, though they change answers; a refusal gives their names. The
        version keeps the uploaded files, unless `original` is false.

        With `promote=False` the version is only staged. `expected_version`, `keep`, `alias` and `labels` do what they
        do in `promote`, `prune`, `set_alias` and `set_labels`, in the one write that adds the version. With `once`,
        repeating the call changes nothing, even if its version has been rolled back or deleted since.
        """
        options = build(
            store.PackOptions,
            fp8=fp8,
            pad=pad,
            expert_layout=expert_layout,
            base_text=base_text,
            text_only=text_only,
            ignore=as_list(ignore),
            no_original=not original,
        )
        fields = {"name": check_name(name), "model_id": model_id, "options": options}
        release = _release(promote, expected_version, keep, alias, labels, once)
        if isinstance(source, str) and source.startswith("s3://"):
            return _import(self, build(store.ImportAdapterRequest, url=source, **fields), release, timeout)
        with open_source(source, max_expanded_size) as files:
            unused = [name.encode(errors="replace").decode() for name in files.unused]  # a file's name may be any bytes
            header = build(store.UploadHeader, **fields, unused_files=unused, source=files.source)
            pickle = {PICKLE_FILE: files.pickle} if files.pickle and original else {}
            return _send(self, header, {**files, **pickle}, release, timeout, progress)

    @transfer
    def upload_tensors(
        self: Blocking,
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
    ) -> Upload:
        """Like `upload`, for weights that are in memory. They must not change until it returns.

        `tensors` are torch's, on any device, or numpy's, by the keys of PEFT's `get_peft_model_state_dict`. `config` is
        a `LoraConfig`, or the contents of adapter_config.json. `text_folder` has the tokenizer, chat template and
        generation config that training uses, if they are not the base's. The version keeps no original files.
        """
        options = build(
            store.PackOptions,
            fp8=fp8,
            pad=pad,
            expert_layout=expert_layout,
            text_only=text_only,
            ignore=as_list(ignore),
            no_original=True,
        )
        header = build(store.UploadHeader, name=check_name(name), model_id=model_id, options=options)
        release = _release(promote, expected_version, keep, alias, labels)
        return _send(self, header, files_in_memory(tensors, config, text_folder), release, timeout)

    @transfer
    def upload_each(
        self: Any,
        name: str,
        folder: str | PathLike[str],
        *,
        on_result: Callable[[FolderUpload], None] | None = None,
        **options: Any,
    ) -> tuple[FolderUpload, ...]:
        """Uploads every adapter in and below a folder, with the options of `upload`. A refusal stops no other.

        One in the subfolder SUB is named `NAME/SUB`, or `SUB` if `name` is ".". A trainer's checkpoints are versions of
        one name, in the order of their steps, and all but the last are only staged. Repeating the call changes
        nothing, and after more training it adds only the new checkpoints.
        """
        return upload_each(self.upload, name, Path(folder), options, on_result)

    @transfer
    def pull(
        self: Blocking,
        adapter: str,
        destination: str | PathLike[str],
        *,
        model_id: str | None = None,
        timeout: float | None = None,
    ) -> AdapterVersion:
        """Saves a version's packed file. `destination` appears only once the bytes match the digest."""
        request = build(store.PullAdapterRequest, adapter=adapter, model_id=model_id)
        call = Call("store", "PullAdapter", request, lambda reply: reply, retry=True, timeout=timeout)
        with closing(self._stream(call)) as replies:
            return read(AdapterVersion, save(replies, Path(destination)))

    @transfer
    def export(
        self: Blocking,
        adapter: str,
        destination: str | PathLike[str],
        *,
        model_id: str | None = None,
        timeout: float | None = None,
        original: bool = False,
    ) -> Export:
        """Saves a version as a folder that PEFT loads, with its tokenizer and template. It must be new or empty.

        With `original`, the folder gets the files that were uploaded, byte for byte.
        """
        request = build(store.ExportAdapterRequest, adapter=adapter, model_id=model_id, original=original)
        call = Call("store", "ExportAdapter", request, lambda reply: reply, retry=True, timeout=timeout)
        with closing(self._stream(call)) as replies:
            header = save_folder(replies, Path(destination))
        names = tuple(file.name for file in header.files)
        return Export(read(AdapterVersion, header.version), names, tuple(header.notes))


def _release(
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
    client: Blocking, request: store.ImportAdapterRequest, release: store.ReleaseOptions, timeout: float | None
) -> Upload:
    first = store.AddVersionRequest(header=store.AddVersionHeader(from_s3=request, release=release))
    return client._call(_add_version(partial(iter, [first]), timeout))


def _send(
    client: Blocking,
    header: store.UploadHeader,
    files: Mapping[str, Content],
    release: store.ReleaseOptions,
    timeout: float | None,
    progress: Callable[[int, int], None] | None = None,
) -> Upload:
    body = UploadBody(header, files, progress)
    first = store.AddVersionRequest(header=store.AddVersionHeader(upload=header, release=release))
    with body.failures():
        return client._call(_add_version(partial(body.messages, first), timeout))


def _add_version(requests: Callable[[], Any], timeout: float | None) -> Call[Upload]:
    return Call("store", "AddVersion", requests, partial(read, Upload), timeout=timeout)
