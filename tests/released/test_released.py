"""The last release's digests and answers stay as they were."""

import pytest

from tests.released import facts, made_up, numerics, served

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


def test_a_removal_or_a_change_breaks_a_promise_and_an_addition_does_not():
    recorded = {"kept": 1, "changed": 2, "removed": 3}
    present = {"kept": 1, "changed": 4, "added": 5}
    assert facts.broken_promises(recorded, present) == ["changed: was 2, is 4", "removed: removed"]


@pytest.mark.parametrize("base", made_up.BASES)
def test_adapters_pack_to_their_released_digests(base, tmp_path):
    assert_kept(of_base(facts.read("digests"), base), numerics.digests(base, tmp_path))


@pytest.mark.parametrize("base", made_up.BASES)
def test_greedy_and_seeded_answers_are_the_released_ones(base, tmp_path):
    assert_kept(up_to_rounding(of_base(facts.read("answers"), base)), numerics.answers(base, tmp_path))


def test_text_chat_and_samples_get_their_released_answers_from_a_server(tmp_path):
    with served.serve(tmp_path) as client:
        assert_kept(up_to_rounding(facts.read("served_answers")), served.answers(client))
