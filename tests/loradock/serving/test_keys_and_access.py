import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from loradock.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied, Unauthenticated
from loradock.serving.access import Access
from loradock.serving.keys import ROLES, add_key, list_keys, revoke_key


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.json"


def identify(access, secret):
    return access.identify(f"Bearer {secret}", "id")


def test_the_file_holds_no_key_and_is_private(path):
    key, secret = add_key(path, "acme", ["upload", "generate"], "ci")
    assert secret not in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600
    assert list_keys(path) == [key]
    assert list(path.parent.iterdir()) == [path]


def test_concurrent_edits_lose_nothing(path):
    with ThreadPoolExecutor(8) as threads:
        added = list(threads.map(lambda n: add_key(path, f"t{n}", ["generate"])[0], range(24)))
    assert set(list_keys(path)) == set(added)


@pytest.mark.parametrize(("tenant", "roles"), [("../x", ["admin"]), ("acme", ["root"]), ("acme", [])])
def test_a_bad_key_is_not_added(path, tenant, roles):
    with pytest.raises(InvalidArgument):
        add_key(path, tenant, roles)
    assert not path.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(path, encoding):
    key, _ = add_key(path, "acme", ["admin"])
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert list_keys(path) == [key]


@pytest.mark.parametrize(
    "content", ["", "[]", '{"version": 2, "keys": []}', '{"version": 1, "keys": [{}]}', '{"version": 1, "keys": [3]}']
)
def test_a_broken_file_stops_the_start_and_is_not_overwritten(path, content):
    path.write_text(content)
    with pytest.raises(FailedPrecondition, match=r"keys\.json"):
        Access(path)
    with pytest.raises(FailedPrecondition):
        add_key(path, "acme", ["admin"])
    assert path.read_text() == content


def test_without_a_file_everyone_is_the_default_tenant():
    caller = Access().identify("Bearer anything", "id")
    assert (caller.tenant, caller.roles) == ("default", set(ROLES))


def test_one_api_key_is_the_default_tenants_with_all_roles():
    caller = identify(Access(api_key="secret\n"), "secret")
    assert (caller.tenant, caller.roles) == ("default", set(ROLES))
    with pytest.raises(FailedPrecondition, match="LORADOCK_API_KEY"):
        Access(api_key="")


def test_beside_a_file_the_api_key_must_be_in_it_and_gains_nothing(path):
    key, secret = add_key(path, "acme", ["generate"])
    with pytest.raises(FailedPrecondition, match="none of the keys"):
        Access(path, "another")
    access = Access(path, secret)
    assert identify(access, secret).roles == {"generate"}
    revoke_key(path, key.id)
    with pytest.raises(Unauthenticated):
        identify(access, secret)


def test_edits_count_from_the_next_call(path):
    first, first_secret = add_key(path, "acme", ["generate"])
    access = Access(path)
    _, second_secret = add_key(path, "zeta", ["generate"])
    assert identify(access, second_secret).tenant == "zeta"
    revoke_key(path, first.id)
    with pytest.raises(Unauthenticated):
        identify(access, first_secret)
    with pytest.raises(NotFound):
        revoke_key(path, first.id)


@pytest.mark.parametrize("ruin", [lambda path: path.write_text("{"), lambda path: path.unlink()])
def test_a_file_that_breaks_neither_opens_nor_closes_the_server(path, ruin):
    _, secret = add_key(path, "acme", ["generate"])
    access = Access(path)
    ruin(path)
    assert identify(access, secret).tenant == "acme"
    with pytest.raises(Unauthenticated):
        identify(access, "other")


def test_only_the_key_itself_gets_in(path):
    key, secret = add_key(path, "acme", ["generate"])
    assert json.loads(path.read_text())["keys"][0]["sha256"] == key.sha256
    for authorization in ("", "Bearer", "Bearer ", f"Basic {secret}", f"Bearer {key.sha256}", f"Bearer {key.id}"):
        with pytest.raises(Unauthenticated):
            Access(path).identify(authorization, "id")


def test_an_admin_is_bound_to_its_tenant_and_an_executor_is_not(path):
    admin, executor = (add_key(path, "acme", [role])[1] for role in ("admin", "executor"))
    admin, executor = identify(Access(path), admin), identify(Access(path), executor)
    assert admin.roles == {"admin", "upload", "generate"}
    assert admin.acting_for("") == admin.acting_for("acme") == "acme"
    with pytest.raises(PermissionDenied):
        admin.acting_for("zeta")
    assert executor.acting_for("zeta") == "zeta"
    with pytest.raises(InvalidArgument):
        executor.acting_for("../zeta")
    with pytest.raises(PermissionDenied, match="generate"):
        executor.require("generate")
