import pytest

from testkit.clients import Gateway
from tests.support.scripted import ScriptedExecutor
from tests.support.served import loradock, served  # noqa: F401


@pytest.fixture(scope="session")
def executor():
    with ScriptedExecutor() as executor:
        yield executor


@pytest.fixture(scope="session")
def gateway(executor):
    """In front of the scripted executor. A file that needs another one has its own fixture."""
    with Gateway(executor.address) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def api(gateway):
    with gateway.openai("key") as api:
        yield api
