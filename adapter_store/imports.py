"""Reads an adapter's files from a bucket. The store's keys may open more than a tenant should see, hence the list."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from adapter_store.reading.findings import some
from adapter_store.settings import StoreSettings
from adapter_store.spool import DeclaredFile
from adapter_store.storage.backend import CHUNK_SIZE
from adapter_store.storage.s3 import S3Location, error_code, s3_errors
from adapter_store.uploads import Contents, Source
from loradock.adapter_files import (
    ANY_WEIGHTS_FILE,
    CONFIG_FILE,
    MODULE_FILES,
    MODULES_FILE,
    PICKLE_FILE,
    TEMPLATE_FOLDER,
    UPLOAD_FILES,
    as_source,
    choose_text_files,
    unused_files,
)
from loradock.errors import InvalidArgument, NotFound, PermissionDenied
from loradock.names import DEFAULT_TENANT, quote

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MAX_KEYS = 1000  # looked at when searching subfolders


@dataclass(frozen=True)
class _Object:
    key: str
    size: int
    tag: str


class Imports:
    def __init__(self, settings: StoreSettings, client: "S3Client | None") -> None:
        self._client = client
        self._prefixes = settings.import_prefix
        self._own = S3Location.parse(f"{settings.s3_url.rstrip('/')}/tenants") if settings.s3_url else None
        self._allowed(DEFAULT_TENANT)  # a malformed prefix stops the start

    def source(self, url: str, tenant: str) -> Source:
        location = S3Location.parse(url)
        parent, _, last = location.prefix.removesuffix("/").rpartition("/")
        if last in (CONFIG_FILE, *ANY_WEIGHTS_FILE):
            location = replace(location, prefix=parent and f"{parent}/")
        client = self._client

        def may_read(location: S3Location) -> bool:
            inside_store = self._own and self._own.contains(location)
            return not inside_store and any(allowed.contains(location) for allowed in self._allowed(tenant))

        if client is None or not may_read(location):
            raise PermissionDenied(
                f"The store does not import from {quote(url)}. Its operator allows prefixes with --import-prefix; "
                "or download the files and upload their folder.",
                "IMPORT_NOT_ALLOWED",
            )
        return lambda: _open(client, location, may_read)

    def _allowed(self, tenant: str) -> list[S3Location]:
        return [S3Location.parse(prefix.replace("{tenant}", tenant)) for prefix in self._prefixes]


def _open(client: "S3Client", location: S3Location, may_read: Callable[[S3Location], bool]) -> Contents:
    with s3_errors():
        if not _head(client, location, CONFIG_FILE):
            location = _only_subfolder(client, location)
        own = _objects(client, location)
        if MODULES_FILE in own:
            own |= {name: head for name in MODULE_FILES if (head := _head(client, location, name))}
        above = {}
        if location.prefix and may_read(parent := _parent(location)):
            with suppress(PermissionDenied):
                above = _objects(client, parent)
    weights = [name for name in ANY_WEIGHTS_FILE if name in own][:1]
    if weights == [PICKLE_FILE]:
        raise InvalidArgument(
            f"{PICKLE_FILE}: the store never unpickles. Download the folder and upload it; the client converts it.",
            "PICKLE",
        )
    own_text, inherited = choose_text_files(own, above)
    found = {name: own[name] for name in (CONFIG_FILE, *weights, *own_text) if name in own}
    found |= {name: above[name] for name in inherited}

    def chunks() -> Iterator[bytes]:
        for one in found.values():
            with s3_errors():  # the tag refuses a file that was replaced meanwhile
                body = client.get_object(Bucket=location.bucket, Key=one.key, IfMatch=one.tag)["Body"]
                with closing(body):
                    yield from body.iter_chunks(CHUNK_SIZE)

    files = [DeclaredFile(name, one.size, None) for name, one in found.items()]
    return Contents(files, chunks(), unused_files(own), as_source(f"s3://{location.bucket}/{location.prefix}"))


def _parent(location: S3Location) -> S3Location:
    parent = location.prefix.removesuffix("/").rpartition("/")[0]
    return replace(location, prefix=parent and f"{parent}/")


def _objects(client: "S3Client", location: S3Location) -> dict[str, _Object]:
    """Returns a folder's own files and named templates. Where it cannot be listed whole, known names are tried."""
    objects = {}
    complete = True
    for prefix in (location.prefix, f"{location.prefix}{TEMPLATE_FOLDER}/"):
        try:
            reply = client.list_objects_v2(Bucket=location.bucket, Prefix=prefix, Delimiter="/", MaxKeys=_MAX_KEYS)
        except ClientError as error:
            if error_code(error) != "AccessDenied":
                raise
            complete = False
            continue
        complete = complete and not reply["IsTruncated"]
        for item in reply.get("Contents", ()):
            objects[item["Key"].removeprefix(location.prefix)] = _Object(item["Key"], item["Size"], item["ETag"])
    if not complete:
        objects |= {name: head for name in (*UPLOAD_FILES, PICKLE_FILE) if (head := _head(client, location, name))}
    return objects


def _head(client: "S3Client", location: S3Location, name: str) -> _Object | None:
    try:
        reply = client.head_object(Bucket=location.bucket, Key=location.prefix + name)
    except ClientError as error:
        if error_code(error) == "403":
            raise PermissionDenied(
                "The store's S3 keys may not read and list that prefix. Ask its operator.", "IMPORT_NOT_ALLOWED"
            ) from error
        if error_code(error) != "404":
            raise
        return None
    return _Object(location.prefix + name, reply["ContentLength"], reply["ETag"])


def _only_subfolder(client: "S3Client", location: S3Location) -> S3Location:
    """Returns the one folder below that holds an adapter, such as a trainer's checkpoint-N or a named adapter's."""
    url = f"s3://{location.bucket}/{location.prefix}"
    try:
        reply = client.list_objects_v2(Bucket=location.bucket, Prefix=location.prefix, MaxKeys=_MAX_KEYS)
    except ClientError as error:
        if error_code(error) != "NoSuchBucket":
            raise
        raise NotFound(f"The bucket of {quote(url)} does not exist.", "NO_SUCH_SOURCE") from None
    keys = [item["Key"] for item in reply.get("Contents", ())]
    folders = [key.removesuffix(CONFIG_FILE) for key in keys if key.endswith(f"/{CONFIG_FILE}")]
    if reply["IsTruncated"]:
        raise InvalidArgument(f"{quote(url)} holds over {_MAX_KEYS} files. Name the adapter's folder.", "BAD_URL")
    if not folders:
        raise NotFound(f"There is no {CONFIG_FILE} in or below {quote(url)}.", "NO_SUCH_SOURCE")
    if len(folders) > 1:
        candidates = some([quote(folder.removeprefix(location.prefix)) for folder in folders], 10)
        raise InvalidArgument(f"{quote(url)} holds several adapters: {candidates}. Name one.", "SEVERAL_ADAPTERS")
    return S3Location.parse(f"s3://{location.bucket}/{folders[0]}")
