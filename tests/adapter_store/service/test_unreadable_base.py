"""A store that has only its base's config still records which weights each version is for."""

import shutil

import grpc
import pytest

from loradock.errors import FailedPrecondition
from loradock.fingerprint import check_base, fingerprint
from loradock.model_files import ModelFiles
from loradock.v1 import adapter_store_pb2 as pb
from testkit.stack import Store
from tests.support.store_calls import refused, stub

ROOM = {"max_rank": 64, "max_vocab_size": 1024, "pool_bytes": 1 << 30, "host_cache_bytes": 1 << 30}


def test_an_upload_takes_the_fingerprint_of_the_running_executors_or_fails(tiny_llama, tiny_adapters, tmp_path):
    real = fingerprint(ModelFiles.open(str(tiny_llama)))
    base = shutil.copytree(tiny_llama, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    with Store(base) as store, store.client() as client:

        def executor_serves(executor, weights):
            limits = pb.ExecutorLimits(**ROOM, dtype="bfloat16", ranks=1, base_fingerprint=weights)
            stub(store).ReportLimits(pb.ReportLimitsRequest(executor_id=executor, limits=limits))

        with refused(FailedPrecondition, "NO_FINGERPRINT", "no executor is running"):
            client.upload("a", tiny_adapters["a"])
        unusable = pb.ReportLimitsRequest(executor_id="odd", limits=pb.ExecutorLimits(**ROOM, dtype="int8", ranks=1))
        with pytest.raises(grpc.RpcError, match="one of the types bfloat16"):  # or every upload would fail on it
            stub(store).ReportLimits(unusable)
        executor_serves("one", "")
        made_up = client.upload("benchmarked", tiny_adapters["a"]).version.base_fingerprint
        with refused(FailedPrecondition, "BASE_MISMATCH"):
            check_base(made_up, real, (), "benchmarked")
        executor_serves("one", real)
        upload = client.upload("a", tiny_adapters["a"])
        assert (upload.version.version, upload.version.base_fingerprint) == (1, real)
        assert not any("fingerprint" in warning for warning in upload.report.warnings)
        executor_serves("two", "other weights")
        with refused(FailedPrecondition, "NO_FINGERPRINT", "different weights"):
            client.upload("a", tiny_adapters["b"], promote=False)
