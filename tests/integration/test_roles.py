"""Which roles may call each RPC of the store and the executor, as a running server enforces it."""

import grpc
import pytest

from loradock.rpc import open_channel
from loradock.serving.keys import ROLES, add_key
from loradock.v1 import adapter_store_pb2, executor_pb2
from testkit.stack import Serve, eventually

# Each RPC, under the roles whose keys may call it. A new RPC fails the tests until it is listed here.
_RPCS_BY_ROLES = {
    ("generate", "upload", "admin", "executor"): (
        "ResolveAdapter GetAdapter ListAdapters ListModels GetStatus GetMetrics"
    ),
    ("generate", "admin"): "Generate GenerateStream Classify Embed Rerank Choose Tokenize Detokenize ResetPrefixCache",
    ("upload", "admin"): (
        "UploadAdapter ImportAdapter AddVersion ExportAdapter PromoteVersion RollbackAdapter SetAlias SetCanary "
        "SetLabels DeleteAdapter DeleteVersion PruneVersions UnloadAdapter GetCanaryReport"
    ),
    ("upload", "admin", "executor"): "PullAdapter GetTextProfile",
    ("admin",): "CollectGarbage PinAdapter UnpinAdapter",
    ("admin", "executor"): "GetUsage",
    ("executor",): "SetPin GetModelState ResolveAdapters ReportLimits ReportUsage",
}
ALLOWED_ROLES = {rpc: set(roles) for roles, rpcs in _RPCS_BY_ROLES.items() for rpc in rpcs.split()}
PATHS = {
    method.name: f"/{service.full_name}/{method.name}"
    for file in (adapter_store_pb2.DESCRIPTOR, executor_pb2.DESCRIPTOR)
    for service in file.services_by_name.values()
    for method in service.methods
}


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    return tmp_path_factory.mktemp("roles") / "keys.json"


@pytest.fixture(scope="module")
def keys(keys_file):
    return {role: add_key(keys_file, "acme", [role])[1] for role in ROLES}


@pytest.fixture(scope="module")
def server(tiny_llama, keys_file, keys):
    with Serve(tiny_llama, keys_file=keys_file) as server:
        yield server


def status_codes(server, key):
    """Calls every RPC with an empty request. Most calls that pass the role check are then refused for being empty."""
    metadata = [("authorization", f"Bearer {key}")] if key else []
    codes = {}
    with open_channel(server.address) as channel:
        for rpc, path in PATHS.items():
            replies = channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=60)
            try:
                next(replies)
                codes[rpc] = "OK"
            except grpc.RpcError as error:
                codes[rpc] = error.code().name
            finally:
                replies.cancel()
    return codes


def test_the_table_lists_every_rpc():
    assert ALLOWED_ROLES.keys() == PATHS.keys()


@pytest.mark.parametrize("role", ROLES)
def test_a_key_may_call_the_rpcs_of_its_role_and_no_others(server, keys, role):
    codes = status_codes(server, keys[role])
    assert not {"UNIMPLEMENTED", "UNAUTHENTICATED", "UNAVAILABLE"} & set(codes.values()), codes
    denied = {rpc for rpc, code in codes.items() if code == "PERMISSION_DENIED"}
    assert denied == {rpc for rpc, roles in ALLOWED_ROLES.items() if role not in roles}


def test_no_rpc_answers_without_a_key(server):
    assert status_codes(server, None) == dict.fromkeys(PATHS, "UNAUTHENTICATED")


def test_every_rpc_is_counted_under_its_own_name(server, keys):
    status_codes(server, keys["admin"])

    def counted():
        samples = [name for name in server.metrics() if name.startswith("loradock_calls_total")]
        return {name.rpartition("method=")[2].removesuffix("}") for name in samples}

    assert eventually(lambda: counted() == PATHS.keys())
