"""Calls to a store below the client, as a generated stub makes them."""

import hashlib
from contextlib import contextmanager

import grpc
import pytest

from loradock.rpc import from_rpc_error, open_channel
from loradock.v1 import adapter_store_pb2 as pb
from loradock.v1.adapter_store_pb2_grpc import AdapterStoreServiceStub
from testkit.odd_adapters import adapter_files


@contextmanager
def refused(error, reason=None, match=None):
    """Like pytest.raises, for the client and for raw stubs."""
    with pytest.raises(error, match=match) as caught:
        try:
            yield
        except grpc.RpcError as failure:
            raise from_rpc_error(failure) from None
    assert reason in (None, caught.value.reason)


def header(name, folder, **changes):
    files = [
        pb.UploadFile(name=file, size_bytes=path.stat().st_size, sha256=hashlib.sha256(path.read_bytes()).hexdigest())
        for file, path in adapter_files(folder).items()
    ]
    return pb.UploadAdapterRequest(header=pb.UploadHeader(**{"name": name, "files": files} | changes))


def body(folder):
    return b"".join(path.read_bytes() for path in adapter_files(folder).values())


def chunk(data):
    return pb.UploadAdapterRequest(chunk=data)


def stub(store):
    return AdapterStoreServiceStub(open_channel(store.address))


def pulled(store, adapter, **options):
    replies = list(stub(store).PullAdapter(pb.PullAdapterRequest(adapter=adapter), **options))
    data = b"".join(reply.chunk for reply in replies)
    assert replies[0].version.digest == f"sha256:{hashlib.sha256(data).hexdigest()}"
    assert not any(reply.HasField("version") for reply in replies[1:])
    return data


def staged_files(store):
    return [path for path in (store.folder / "data/staging").rglob("*") if path.is_file()]
