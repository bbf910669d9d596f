"""Reads an adapter's files from a bucket. The store's keys may open more than a tenant should see, hence the list."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from adapter_store.reading.findings import some
from adapter_store.settings import StoreSettings
from adapter_store.storage.backend import CHUNK_SIZE
from adapter_store.storage.s3 import Location, error_code, s3_errors
from adapter_store.uploads import DeclaredFile, Source
from adapter_store.validation import UPLOAD_FILES
from loradock.adapter_files import CONFIG_FILE, PICKLE_FILE, WEIGHTS_FILE
from loradock.errors import InvalidArgument, NotFound, PermissionDenied
from loradock.names import DEFAULT_TENANT, quote

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MAX_KEYS = 1000  # looked at when searching subfolders


class Imports:
    def __init__(self, settings: StoreSettings, client: "S3Client | None") -> None:
        self._client = client
        self._prefixes = settings.import_prefix
        self._own = Location.parse(f"{settings.s3_url.rstrip('/')}/tenants") if settings.s3_url else None
        self._allowed(DEFAULT_TENANT)  # a malformed prefix stops the start

    def source(self, url: str, tenant: str) -> Source:
        location = Location.parse(url)
        parent, _, last = location.prefix.removesuffix("/").rpartition("/")
        if last in (CONFIG_FILE, WEIGHTS_FILE, PICKLE_FILE):
            location = replace(location, prefix=parent and f"{parent}/")
        client = self._client
        inside_store = self._own and self._own.contains(location)
        if client is None or inside_store or not any(allowed.contains(location) for allowed in self._allowed(tenant)):
            raise PermissionDenied(
                f"The store does not import from {quote(url)}. Its operator allows prefixes with --import-prefix; "
                "or download the files and upload their folder.",
                "IMPORT_NOT_ALLOWED",
            )
        return lambda: _open(client, location)

    def _allowed(self, tenant: str) -> list[Location]:
        return [Location.parse(prefix.replace("{tenant}", tenant)) for prefix in self._prefixes]


def _open(client: "S3Client", location: Location) -> tuple[list[DeclaredFile], Iterator[bytes]]:
    with s3_errors():
        if not _head(client, location, CONFIG_FILE):
            location = _only_subfolder(client, location)
        found = {name: head for name in UPLOAD_FILES if (head := _head(client, location, name))}
        if WEIGHTS_FILE not in found and _head(client, location, PICKLE_FILE):
            raise InvalidArgument(
                f"{PICKLE_FILE}: the store never unpickles. Download the folder and upload it; the client converts it.",
                "PICKLE",
            )

    def chunks() -> Iterator[bytes]:
        for name, (_, tag) in found.items():
            with s3_errors():  # the tag refuses a file that was replaced meanwhile
                body = client.get_object(Bucket=location.bucket, Key=location.prefix + name, IfMatch=tag)["Body"]
                with closing(body):
                    yield from body.iter_chunks(CHUNK_SIZE)

    return [DeclaredFile(name, size, None) for name, (size, _) in found.items()], chunks()


def _head(client: "S3Client", location: Location, name: str) -> tuple[int, str] | None:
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
    return reply["ContentLength"], reply["ETag"]


def _only_subfolder(client: "S3Client", location: Location) -> Location:
    """A trainer's output has checkpoint-N folders, and a named adapter has one of its own."""
    url = f"s3://{location.bucket}/{location.prefix}"
    try:
        reply = client.list_objects_v2(Bucket=location.bucket, Prefix=location.prefix, MaxKeys=_MAX_KEYS)
    except client.exceptions.NoSuchBucket:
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
    return Location.parse(f"s3://{location.bucket}/{folders[0]}")
