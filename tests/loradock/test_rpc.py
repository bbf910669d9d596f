import pytest

from loradock import errors
from loradock.client import ChannelSecurity, Client
from loradock.errors import FailedPrecondition, InvalidArgument, Problem
from tests.support.scripted import ScriptedExecutor


@pytest.fixture(scope="module")
def carry():
    """The error that a client gets when a server raises the given one."""
    with ScriptedExecutor() as server, Client(server.address, retries=0) as client:

        def carry(error):
            server.play([error])
            with pytest.raises(errors.LoradockError) as caught:
                client.generate("x")
            return caught.value

        yield carry


@pytest.mark.parametrize("cls", [errors.LoradockError, *errors.LoradockError.__subclasses__()])
def test_an_error_arrives_as_it_was_raised(carry, cls):
    problems = (Problem("layers.0.q_proj", "DORA", "Train it without DoRA."),)
    error = carry(cls("100% naïve\nsecond line", "SOME_REASON", problems))
    assert (type(error), error.message) == (cls, "100% naïve\nsecond line")
    assert (error.reason, error.problems) == ("SOME_REASON", problems)


@pytest.mark.parametrize("character", ["x", "%", "\n", "語", "😀", "\ud800"])
def test_a_huge_error_keeps_its_code_and_each_kind_of_problem(carry, character):
    problems = [Problem(character * 999, "SHAPE", character * 999)] * 500 + [Problem("config", "DORA", "No DoRA.")]
    error = carry(InvalidArgument(character * 100_000, "REFUSED", problems))
    assert (type(error), error.reason) == (InvalidArgument, "REFUSED")
    assert error.message.endswith("...") and 100 < len(error.message) <= 2000
    assert {problem.reason for problem in error.problems} == {"SHAPE", "DORA"}


def test_bad_tls_files_are_named(tmp_path):
    (text := tmp_path / "notes.txt").write_text("hello")
    for security, cause in [
        (ChannelSecurity(ca_file=tmp_path / "absent.pem"), "Cannot read .*absent.pem"),
        (ChannelSecurity(ca_file=text), "not a PEM file"),
        (ChannelSecurity(cert_file=text), "both a certificate and its private key"),
    ]:
        with pytest.raises(FailedPrecondition, match=cause):
            Client(f"unix:{tmp_path}/none", security=security)
