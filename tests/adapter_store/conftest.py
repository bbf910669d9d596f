import itertools

import pytest

from adapter_store.storage.folder import FolderBackend
from adapter_store.storage.s3 import S3Backend, S3Location
from adapter_store.storage.s3 import connect as s3_client
from adapter_store.validation import PackOptions, pack
from loradock.errors import InvalidArgument
from testkit.services import S3Server
from tests.support.replicas import Replica


@pytest.fixture(scope="session")
def s3():
    with S3Server() as server:
        yield server


@pytest.fixture(scope="session")
def base_of(tmp_path_factory):
    """The folder of one of odd_adapters.BASES, made on first use."""
    from testkit.odd_adapters import Case

    root = tmp_path_factory.mktemp("bases")
    return lambda name: root / name if (root / name).exists() else Case(name, None).make_base(root / name)


class Bench:
    """An adapter in memory, to change and then show to the store."""

    def __init__(self, folder, base, source):
        from testkit.odd_adapters import read_adapter

        self.base, self.extra_files = base, {}
        self.tensors, self.config = read_adapter(source)
        self._folders = (folder / f"attempt-{n}" for n in itertools.count())

    def save(self):
        from testkit.odd_adapters import adapter_files, write_adapter

        folder = write_adapter(next(self._folders), self.tensors, self.config)
        for name, content in self.extra_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        return adapter_files(folder)

    def pack(self, **options):
        """The verdict. The packed bytes are left in `packed`."""
        destination = next(self._folders)
        verdict = pack(self.save(), str(self.base), destination, PackOptions(**options))
        self.packed = destination.read_bytes()
        return verdict

    def refusal(self, *reasons, **options):
        """The message. The problems must be of exactly these kinds."""
        with pytest.raises(InvalidArgument) as caught:
            self.pack(**options)
        assert {problem.reason for problem in caught.value.problems} == set(reasons), caught.value.message
        self.problems = caught.value.problems
        return caught.value.message


@pytest.fixture
def plain(tmp_path, tiny_llama, tiny_adapters):
    """Rank 16 on all seven projections."""
    return Bench(tmp_path, tiny_llama, tiny_adapters["a"])


@pytest.fixture(scope="session")
def built_case(tmp_path_factory, base_of):
    """The base, folder and reference of one of odd_adapters.CASES, made on first use."""
    from testkit.odd_adapters import CASES

    root, built = tmp_path_factory.mktemp("cases"), {}

    def get(name):
        if name not in built:
            base = base_of(CASES[name].base)
            built[name] = base, *CASES[name].build(root / name, base)
        return built[name]

    return get


@pytest.fixture
def odd(tmp_path, built_case):
    return lambda name: Bench(tmp_path, *built_case(name)[:2])


@pytest.fixture(params=["folder", "s3"])
def connect(request, tmp_path):
    """Each call gives another replica's back end on the same empty storage."""
    server = request.getfixturevalue("s3") if request.param == "s3" else None
    location, opened = server and S3Location.parse(server.new_url()), []

    def open_backend():
        opened.append(
            S3Backend(s3_client(server.endpoint, 60), location) if server else FolderBackend(tmp_path / "kept")
        )
        return opened[-1]

    yield open_backend
    for backend in opened:
        backend.close()


@pytest.fixture
def replica(connect, tmp_path):
    """Each call gives another catalog on the same empty storage."""
    return lambda **limits: Replica(connect(), tmp_path, **limits)
