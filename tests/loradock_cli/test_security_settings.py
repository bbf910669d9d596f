"""A server applies each security setting, or does not start. No server here gets as far as its socket."""

import pytest

from loradock.errors import FailedPrecondition
from loradock.serving.keys import add_key
from loradock.serving.server import Server
from loradock_gateway import server as gateway_server

SERVERS = {
    "serve": ["--model", "m"],
    "store": ["--model", "m"],
    "executor": ["--model", "m", "--store-address", "127.0.0.1:1"],
    "gateway": [],
}
GRPC_SERVERS = ["serve", "store", "executor"]
LISTENS = "would listen"


@pytest.fixture
def start(loradock, monkeypatch):
    """Returns what the command says as it stops."""

    def listen(*arguments):
        raise FailedPrecondition(LISTENS)

    monkeypatch.setattr(Server, "_bind", listen)
    monkeypatch.setattr(gateway_server, "listen", listen)
    monkeypatch.setattr("loradock.serving.server.configure_logging", lambda *_: None)
    monkeypatch.setattr("loradock.serving.logs.configure_logging", lambda *_: None)

    def start(verb, *flags, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"LORADOCK_{name}", str(value))
            return loradock(verb, *SERVERS.get(verb, ()), *flags, code=1).err

    return start


@pytest.mark.parametrize("verb", GRPC_SERVERS)
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "10.1.2.3", "gpu-1", ""])
def test_beyond_loopback_a_server_without_keys_does_not_start(start, verb, host):
    assert "--allow-anonymous" in start(verb, "--host", host)
    assert "--allow-anonymous" in start(verb, "--host", host, "--tls-cert", "c.pem", "--tls-key", "k.pem")


def test_keys_client_certificates_or_the_flag_let_it_start(start, tmp_path):
    add_key(tmp_path / "keys.json", "acme", ["admin"])
    for flags in (["--keys-file", tmp_path / "keys.json"], ["--tls-client-ca", "ca.pem"], ["--allow-anonymous"]):
        assert LISTENS in start("serve", "--host", "0.0.0.0", *flags)
    assert LISTENS in start("serve", "--host", "0.0.0.0", API_KEY="secret")
    for host in ("127.0.0.1", "127.0.0.2", "[::1]", "localhost"):
        assert LISTENS in start("serve", "--host", host)


def test_ranks_beyond_loopback_need_the_flag_even_with_keys(start):
    assert "neither keys nor TLS" in start("serve", "--rendezvous", "10.1.2.3:29500", API_KEY="secret")
    assert LISTENS in start("serve", "--rendezvous", "10.1.2.3:29500", "--allow-anonymous")
    assert LISTENS in start("serve", "--rendezvous", "127.0.0.1:29500")


@pytest.mark.parametrize("verb", SERVERS)
@pytest.mark.parametrize(
    "variables, message",
    [
        ({"API_KEY": ""}, "LORADOCK_API_KEY is set, but empty"),
        ({"KEYS_FILE": " "}, "LORADOCK_KEYS_FILE is set, but empty"),
        ({"API_KEY": "a private kéy"}, "printable ASCII"),
        ({"APIKEY": "a private key"}, "use LORADOCK_API_KEY"),
        ({"KEY_FILE": "keys.json"}, "use LORADOCK_KEYS_FILE"),
        ({"AUTH_TOKEN": "a private key"}, "No command reads"),
        ({"AUTH_SERVICE_HOST": "10.0.0.1", "AUTH_PORT_80_TCP": "tcp://10.0.0.1:80", "MAX_STEP_TOKENS": 64}, LISTENS),
    ],
)
def test_a_variable_that_would_protect_nothing_stops_the_start(start, verb, variables, message):
    said = start(verb, **variables)
    assert message in said
    assert "private" not in said


def test_tls_that_a_server_would_not_apply_stops_the_start(start):
    assert "without TLS" in start("serve", TLS="true")
    assert "--store-tls-ca" in start("executor", TLS_CA="ca.pem")
    assert "Cannot read k.pem" in start("gateway", TLS_CERT="c.pem", TLS_KEY="k.pem")
    assert "both --tls-cert and --tls-key" in start("gateway", TLS_CLIENT_CA="ca.pem")
    assert LISTENS in start("serve", TLS="false")
    assert LISTENS in start("serve", TLS_CA="ca.pem", TLS_CERT="c.pem", TLS_KEY="k.pem")


def test_a_rank_joins_beyond_loopback_only_with_the_flag(start, monkeypatch):
    def join(seat):
        raise FailedPrecondition(LISTENS)

    monkeypatch.setattr("loradock_cli.rank.start_rank", join)
    monkeypatch.setattr("loradock_cli.rank.signal.signal", lambda *_: None)
    rank = ("rank", "--rendezvous", "10.1.2.3:29500", "--rank", "1")
    assert "neither keys nor TLS" in start(*rank)
    assert LISTENS in start(*rank, "--allow-anonymous")
