"""The two sources of text, against plain searches, and the bounds of what is remembered."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_executor.core.speculation import habits as module
from gpu_executor.core.speculation.drafter import Drafter, as_text
from gpu_executor.core.speculation.habits import MATCH_LENGTHS, Habits, HabitStore, Owner
from gpu_executor.protocol import AdapterKey

# With an id that is half of a surrogate pair as a character, and one beyond 16 bits.
TOKENS = st.lists(st.sampled_from([0, 1, 0xD800, 250_000]), min_size=1, max_size=60)
quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@quick
@given(TOKENS)
def test_the_first_guess_follows_the_last_of_the_longest_matches(tokens):
    matches = [
        (length, end)
        for length in MATCH_LENGTHS
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    drafter = Drafter(Habits(), tokens[:-1])
    assert drafter.draft(tokens, (), 0, 1).tokens == ([tokens[max(matches)[1]]] if matches else [])


@quick
@given(TOKENS, st.lists(TOKENS, max_size=6), st.lists(TOKENS, max_size=3), st.integers(1, 15), st.floats(0, 1))
def test_a_draft_keeps_its_limits_whatever_came_before(tokens, steps, answers, limit, least):
    habits = Habits()
    for answer in answers:
        habits.learn(as_text(answer), 1, len(answer))
    drafter = Drafter(habits, tokens)
    for new in steps:
        tokens = tokens + new[:5]
        forced = new[5:7]
        drafted, chances = drafter.draft(tokens, forced, least, limit)
        assert len(drafted) == len(chances) <= limit and drafted[: len(forced)] == forced[:limit]
        assert chances == sorted(chances, reverse=True) and all(least <= chance <= 1 for chance in chances)
        assert set(drafted) <= {*tokens, *forced, *(token for answer in answers for token in answer)}


def test_a_longer_context_tells_apart_what_follows_one_token():
    habits = Habits()
    for value in range(100, 120):
        answer = [1, 9, value, 2, 9, 3]
        habits.learn(as_text(answer), 1, len(answer))
    assert Drafter(habits, [50]).draft([50, 2], (), 0.5, 8).tokens == [9, 3]


def test_guesses_that_no_step_checks_are_measured_too():
    habits = Habits()
    tokens = [5, 6]
    drafter = Drafter(habits, tokens)
    for number in range(100, 200):  # 5 keeps coming, and never with the same token after it
        tokens += [5, number]
        drafter.draft(tokens[:-1], (), 1, 4)
        drafter.draft(tokens, (), 1, 4)
    assert habits.rates[0] < 0.01


def test_all_habits_together_keep_their_bound_and_the_longest_unused_go_first(monkeypatch):
    monkeypatch.setattr(module, "MAX_CONTEXTS", 100)
    monkeypatch.setattr(module, "MAX_TOTAL_CONTEXTS", 300)
    store = HabitStore()
    owners = [Owner("tenant", AdapterKey("tenant", str(number)), "") for number in range(6)]
    first = store.of(owners[0])
    for number, owner in enumerate(owners[1:] * 3):
        assert store.of(owners[0]) is first
        store.add_answer(owner, store.of(owner), as_text(range(number * 90, number * 90 + 90)), 1)
        for _ in range(2):
            store.learn_some()
        assert store.size == sum(map(len, store._habits.values())) <= 300 and len(store.of(owner)) <= 116
    assert not store._answers and owners[1] not in store._habits
