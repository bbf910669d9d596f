"""The fixtures that the tests of the client, the command and the gateway share: one server, and the command."""

import io
import json
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from loradock.client import Client
from loradock.serving.keys import add_key
from loradock_cli.main import run
from testkit.stack import Serve


@dataclass(frozen=True)
class Served:
    address: str
    key: str  # an admin's, whose tenant has the adapters a, b and c
    other_key: str  # another tenant's, which may only generate
    client: Client

    @property
    def env(self):
        return {"LORADOCK_ADDRESS": self.address, "LORADOCK_API_KEY": self.key}


_SERVED = pytest.StashKey[Served]()


@pytest.fixture(scope="session")
def served(pytestconfig, tmp_path_factory, tiny_llama, tiny_adapters):
    """Stashed, because each conftest.py that imports a fixture gets its own instance of it."""
    if _SERVED not in pytestconfig.stash:
        keys = tmp_path_factory.mktemp("keys") / "keys.json"
        key, other_key = add_key(keys, "main", ["admin"])[1], add_key(keys, "other", ["generate"])[1]
        cleanup = ExitStack()
        pytestconfig.add_cleanup(cleanup.close)
        server = cleanup.enter_context(Serve(tiny_llama, keys_file=keys))
        client = cleanup.enter_context(server.client(api_key=key))
        for name, folder in tiny_adapters.items():
            client.upload(name, folder)
        pytestconfig.stash[_SERVED] = Served(server.address, key, other_key, client)
    return pytestconfig.stash[_SERVED]


@dataclass(frozen=True)
class Output:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def loradock(capsys, monkeypatch, tmp_path):
    """Runs the command in this process and checks its exit code. Until told otherwise it finds no server."""
    for name in [name for name in os.environ if name.startswith("LORADOCK_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LORADOCK_ADDRESS", f"unix:{tmp_path}/none")

    def command(*arguments, code=0, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        actual = run([str(argument) for argument in arguments])
        output = Output(*capsys.readouterr())
        assert actual == code and "bug in loradock" not in output.err, output
        return output

    return command
