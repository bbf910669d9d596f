"""One declaration gives both clients a method that help(), editors and mocks can read."""

import inspect
from unittest.mock import create_autospec

import pytest

from loradock.client import AsyncClient, AsyncStream, Client, Generation, Stream
from loradock.client.declaring import Method

DECLARED = [name for cls in Client.__bases__ for name, member in vars(cls).items() if isinstance(member, Method)]


@pytest.mark.parametrize("name", DECLARED)
def test_both_clients_have_the_method_with_the_same_arguments_and_docstring(name):
    blocking = getattr(Client, name)
    awaited = getattr(AsyncClient, name)
    assert blocking.__name__ == awaited.__name__ == name
    assert blocking.__doc__ and blocking.__doc__ == awaited.__doc__
    assert inspect.signature(blocking).parameters == inspect.signature(awaited).parameters
    assert not inspect.iscoroutinefunction(blocking)
    assert inspect.iscoroutinefunction(awaited) == (name != "stream")


def test_stream_takes_what_generate_does_and_signatures_show_what_the_caller_gets(tmp_path):
    with Client(f"unix:{tmp_path}/none") as client:
        generate = inspect.signature(client.generate)
        stream = inspect.signature(client.stream)
    assert next(iter(generate.parameters)) == "prompt"
    assert stream.parameters == generate.parameters
    assert generate.return_annotation is Generation
    assert stream.return_annotation is Stream
    assert inspect.signature(AsyncClient.stream).return_annotation is AsyncStream


def test_a_users_mock_of_the_client_checks_arguments():
    client = create_autospec(Client, instance=True)
    client.generate("x", top_k=1)
    with pytest.raises(TypeError, match="topk"):
        client.generate("x", topk=1)
