"""Connections that ask for nothing neither last nor keep others out."""

import http.client
import json
import resource
import socket
from contextlib import ExitStack, closing

import pytest

from loradock_gateway.connections import MIN_IDLE_CONNECTIONS
from testkit.clients import Gateway
from testkit.stack import eventually
from tests.support.scripted import HANG

BODY = json.dumps({"model": "a", "prompt": "x", "stream": True})
BEGINNINGS = [b"", b"POST /v1/comp", b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-"]


@pytest.fixture(scope="module")
def patient(executor):
    with Gateway(executor.address, max_connections=2, header_timeout=3600) as gateway:
        yield gateway


@pytest.fixture
def opened():
    with ExitStack() as stack:

        def connect(gateway, beginning=b""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port), timeout=60))
            connection.sendall(beginning)
            return connection

        yield connect


def post(gateway):
    connection = http.client.HTTPConnection(gateway.address, timeout=60)
    connection.request("POST", "/v1/completions", BODY)
    return connection


def status(gateway):
    with closing(post(gateway)) as connection:
        response = connection.getresponse()
        response.read()
        return response.status


def test_an_unfinished_request_times_out_and_a_slow_answer_does_not(executor, opened):
    with Gateway(executor.address, header_timeout=0.5) as gateway:
        executor.play([HANG], ["x"])
        with closing(post(gateway)):
            assert executor.hanging.wait(60)
            with closing(post(gateway)) as reused:
                reused.getresponse().read()
                reused.send(BEGINNINGS[1])
                for connection in [reused.sock, *(opened(gateway, beginning) for beginning in BEGINNINGS)]:
                    assert connection.recv(1) == b""
            assert not executor.cancelled.is_set()
        assert executor.cancelled.wait(60)


def test_only_requests_in_progress_count_towards_the_limit(executor, patient, opened):
    for beginning in BEGINNINGS * 2:
        opened(patient, beginning)
    executor.play(["x", HANG], ["x", HANG], ["x"])
    with closing(post(patient)) as first, closing(post(patient)) as second:
        responses = [first.getresponse(), second.getresponse()]
        assert [response.status for response in responses] == [200, 200]
        assert status(patient) == 503
    eventually(lambda: status(patient) == 200)


def test_the_oldest_silent_connection_makes_room_for_a_new_one(executor, patient, opened):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    silent = [opened(patient) for _ in range(MIN_IDLE_CONNECTIONS)]
    executor.play(["x"])
    assert status(patient) == 200
    assert silent[0].recv(1) == b""
