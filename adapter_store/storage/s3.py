"""Keeps everything under one prefix of an S3 bucket."""

import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from adapter_store.storage.backend import CHUNK_SIZE, NoSuchBlob, Stored
from adapter_store.storage.probe import BackendFault, find_fault
from loradock.errors import FailedPrecondition, InvalidArgument, Unavailable
from loradock.names import quote
from loradock.settings import MIB

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import GetObjectOutputTypeDef

log = logging.getLogger(__name__)

# 409 is AWS's answer to two conditional writes at once, and NoSuchKey to If-Match on nothing.
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_TRANSFER = TransferConfig(multipart_threshold=32 * MIB, multipart_chunksize=32 * MIB, max_concurrency=4)
# R2 takes one write a second to a key, and answers the others with 429.
_BUSY_TRIES = 8
_BUSY_PAUSE_SECONDS = 1.0
_FAULTS = {
    BackendFault.IGNORES_CONDITIONS: "ignores If-Match or If-None-Match on writes, so concurrent uploads would be lost",
    BackendFault.REFUSES_CURRENT_TAG: "refuses If-Match with an object's own ETag, with or without its quotes",
    BackendFault.SEVERAL_WINNERS: "lets racing conditional writes both win, so concurrent uploads would be lost",
}


@dataclass(frozen=True)
class S3Location:
    bucket: str
    prefix: str  # empty, or ending with a slash

    @classmethod
    def parse(cls, url: str) -> "S3Location":
        match = re.fullmatch(r"s3://([A-Za-z0-9][A-Za-z0-9._-]{1,254})(?:/(.{0,900}?)/?)?", url)
        pieces = match[2].split("/") if match and match[2] else []
        # Some servers and proxies resolve such pieces, which would lead out of a prefix.
        if not match or not url.isprintable() or "\\" in url or {"", ".", ".."} & set(pieces):
            raise InvalidArgument(
                f"{quote(url)} is not of the form s3://BUCKET/PREFIX, without empty, '.' or '..' parts.", "BAD_URL"
            )
        return cls(match[1], "".join(f"{piece}/" for piece in pieces))

    def contains(self, other: "S3Location") -> bool:
        return self.bucket == other.bucket and other.prefix.startswith(self.prefix)


def connect(endpoint: str | None, timeout: float) -> "S3Client":
    """Credentials come from boto3's usual places."""
    config = Config(
        connect_timeout=min(timeout, 3),
        read_timeout=timeout,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=128,  # above the store's threads
        tcp_keepalive=True,
    )
    if endpoint:  # several S3 servers reject boto3's default checksums
        config = config.merge(
            Config(request_checksum_calculation="when_required", response_checksum_validation="when_required")
        )
    try:
        return boto3.session.Session().client("s3", endpoint_url=endpoint, config=config)
    except (ValueError, BotoCoreError) as error:
        raise FailedPrecondition(f"Cannot set up S3: {error}. Check --s3-endpoint and the AWS variables.") from error


@contextmanager
def s3_errors() -> Iterator[None]:
    """Clients learn the kind of failure. Addresses and keys go to the log only."""
    try:
        yield
    except (ClientError, BotoCoreError, Boto3Error, HTTPError) as error:
        log.warning("S3 failed", extra={"cause": str(error)})
        kind = error_code(error) if isinstance(error, ClientError) else type(error).__name__
        raise Unavailable(f"The store's S3 failed ({kind}). Try again.", "S3_FAILED") from error


def error_code(error: ClientError) -> str:
    """Returns S3's name for the error. Match on it, and never on `client.exceptions`: botocore builds those classes
    on first use with no lock, so one thread can raise a class that another has just replaced."""
    return error.response.get("Error", {}).get("Code", "")


def _status(error: ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


@contextmanager
def _read_errors() -> Iterator[None]:
    with s3_errors():
        try:
            yield
        except ClientError as error:
            if error_code(error) != "AccessDenied":
                raise
            log.warning("S3 denied a read", extra={"cause": str(error)})
            raise Unavailable(
                "S3 denies the store a read (403). Its keys need s3:GetObject, and s3:ListBucket on the bucket, "
                "without which S3 answers 403 for a missing key.",
                "S3_FAILED",
            ) from None


def _when_not_busy(write: Callable[..., object], **request: Any) -> None:
    for _ in range(_BUSY_TRIES - 1):
        try:
            write(**request)
            return
        except ClientError as error:
            if _status(error) != HTTPStatus.TOO_MANY_REQUESTS:
                raise
        time.sleep(_BUSY_PAUSE_SECONDS * random.uniform(0.5, 1.5))
    write(**request)


class S3Backend:
    def __init__(self, client: "S3Client", location: S3Location, bare_tags: bool = False) -> None:
        """Sends If-Match without the ETag's quotes if `bare_tags` is set.

        Ceph wants that, and `prepare` finds it out.
        """
        self.bare_tags = bare_tags
        self._client = client
        self._bucket = location.bucket
        self._prefix = location.prefix

    def prepare(self, create_bucket: bool) -> None:
        """Makes sure that the bucket exists and honours conditions. One that ignored them would lose versions."""
        where = f"s3://{self._bucket}/{self._prefix}"
        try:
            if create_bucket:
                self._create_bucket()
            fault = find_fault(self)
            if fault is BackendFault.REFUSES_CURRENT_TAG:
                self.bare_tags = True
                fault = find_fault(self)
        except Unavailable as error:
            if not error.__cause__:  # it names the cause itself
                raise Unavailable(f"Cannot use {where}. {error.message}", error.reason) from error
            raise Unavailable(
                f"Cannot use {where}: {error.__cause__}. Check --s3-url, --s3-endpoint and the AWS keys; "
                "--s3-create-bucket creates a missing bucket.",
                error.reason,
            ) from error
        if fault:
            raise FailedPrecondition(
                f"The server of {where} {_FAULTS[fault]}. Use AWS S3, R2, MinIO, or SeaweedFS 4.18 or later."
            )

    def _create_bucket(self) -> None:
        region: Any = self._client.meta.region_name
        where: Any = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        with s3_errors():
            try:
                self._client.head_bucket(Bucket=self._bucket)
            except ClientError:
                try:
                    default = region in ("us-east-1", "aws-global", None)
                    self._client.create_bucket(Bucket=self._bucket, **({} if default else where))
                except ClientError as error:
                    if not error_code(error).startswith("BucketAlready"):  # another replica was quicker
                        raise

    def read(self, key: str) -> Stored | None:
        with _read_errors():
            reply = self._get(key)
            return None if reply is None else Stored(reply["Body"].read(), reply["ETag"])

    def _get(self, key: str) -> "GetObjectOutputTypeDef | None":
        try:
            return self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)
        except ClientError as error:
            if error_code(error) != "NoSuchKey":
                raise
            return None

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        if tag and self.bare_tags:
            tag = tag.strip('"')
        condition: Any = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}
        retried = False

        def put() -> None:
            nonlocal retried
            try:
                self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data, **condition)
            except ClientError as error:
                retried |= bool(error.response["ResponseMetadata"].get("RetryAttempts"))
                raise

        with s3_errors():
            try:
                _when_not_busy(put)
                return True
            except ClientError as error:
                if error_code(error) not in _CONFLICTS:
                    raise
        # If only the first attempt's reply was lost, the retry collided with our own write.
        return bool(retried and (stored := self.read(key)) and stored.data == data)

    def mark(self, key: str) -> None:
        with s3_errors():
            _when_not_busy(self._client.put_object, Bucket=self._bucket, Key=self._prefix + key, Body=b"")

    def delete(self, key: str) -> None:
        with s3_errors():
            _when_not_busy(self._client.delete_object, Bucket=self._bucket, Key=self._prefix + key)

    def keys(self, prefix: str, after: str = "", limit: int = 1000) -> list[str]:
        start: Any = {"StartAfter": self._prefix + after} if after else {}
        return [key for key, _ in self._list(prefix, {"MaxItems": limit, "PageSize": min(limit, 1000)}, **start)]

    def put_blob(self, key: str, source: Path) -> None:
        with s3_errors():
            self._client.upload_file(str(source), self._bucket, self._prefix + key, Config=_TRANSFER)

    def read_blob(self, key: str) -> Iterator[bytes]:
        with _read_errors():
            reply = self._get(key)
            if reply is None:
                raise NoSuchBlob(key)
            with closing(reply["Body"]) as body:
                yield from body.iter_chunks(CHUNK_SIZE)

    def blob_path(self, key: str) -> Path | None:
        return None

    def delete_blob(self, key: str) -> None:
        self.delete(key)

    def blobs(self, prefix: str) -> Iterator[tuple[str, int]]:
        return self._list(prefix, {})

    def _list(self, prefix: str, paging: Any, **start: Any) -> Iterator[tuple[str, int]]:
        paginator = self._client.get_paginator("list_objects_v2")
        with _read_errors():
            for page in paginator.paginate(
                Bucket=self._bucket, Prefix=self._prefix + prefix, PaginationConfig=paging, **start
            ):
                for item in page.get("Contents") or ():
                    yield item["Key"].removeprefix(self._prefix), item["Size"]

    def close(self) -> None:
        self._client.close()
