"""Programs written against the last release keep working, and its digests and answers stay as they were."""

import pytest

from testkit.stack import eventually
from tests.released import facts, made_up, numerics, served, surface

# Another CPU or another batch sums in another order, which moves the last digits of fp32.
LOGPROB_TOLERANCE = 1e-4


def assert_kept(recorded, present):
    assert recorded
    broken = facts.broken_promises(recorded, present)
    assert not broken, "\n".join(broken)


def of_base(recorded, base):
    return {key: value for key, value in recorded.items() if key.startswith(f"{base} ")}


def up_to_rounding(answers):
    return {
        key: answer | {"logprobs": pytest.approx(answer["logprobs"], abs=LOGPROB_TOLERANCE, rel=0)}
        for key, answer in answers.items()
    }


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with served.serve(tmp_path_factory.mktemp("released")) as running:
        yield running


def test_a_removal_or_a_change_breaks_a_promise_and_an_addition_does_not():
    recorded = {"kept": 1, "changed": 2, "removed": 3}
    present = {"kept": 1, "changed": 4, "added": 5}
    assert facts.broken_promises(recorded, present) == ["changed: was 2, is 4", "removed: removed"]


@pytest.mark.parametrize("part", ["protos", "errors", "commands", "gateway"])
def test_the_released_surface_is_all_there(part):
    assert_kept(facts.read(part), getattr(surface, part)())


def test_the_released_client_is_all_there():
    def widened(fact):
        """A message may now hold tool calls. That type takes all that the released one did."""
        return fact.replace("Mapping[str, str]", "Mapping[str, Any]") if isinstance(fact, str) else fact

    assert_kept({key: widened(fact) for key, fact in facts.read("client").items()}, surface.client())


@pytest.mark.parametrize("base", made_up.BASES)
def test_adapters_pack_to_their_released_digests(base, tmp_path):
    assert_kept(of_base(facts.read("digests"), base), numerics.digests(base, tmp_path))


@pytest.mark.parametrize("base", made_up.BASES)
def test_greedy_and_seeded_answers_are_the_released_ones(base, tmp_path):
    assert_kept(up_to_rounding(of_base(facts.read("answers"), base)), numerics.answers(base, tmp_path))


def test_text_chat_and_samples_get_their_released_answers_from_a_server(running):
    assert_kept(up_to_rounding(facts.read("served_answers")), served.answers(running))


def test_each_rpc_lets_in_the_roles_that_it_did(running):
    assert_kept(facts.read("roles"), served.roles(running))


def test_released_metrics_keep_their_types_labels_and_buckets(running):
    assert_kept(facts.read("metrics"), served.metrics(running))


def test_every_rpc_is_counted_under_its_own_name(running):
    served.roles(running)

    def counted():
        samples = [name for name in running.server.metrics() if name.startswith("loradock_calls_total")]
        return {name.rpartition("method=")[2].removesuffix("}") for name in samples}

    assert eventually(lambda: counted() == {method.name for method in served.rpcs()})
