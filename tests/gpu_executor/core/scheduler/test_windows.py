"""Pages that fall behind a sliding window are freed, and all that shares or preempts pages still works."""

from tests.support.simulated import BASE, SimulatedEngine, solo_answer

PROMPT = [n % 47 for n in range(400)]


def held_window_pages(front):
    pages = front.engine.scheduler.kv.paged[1].pool
    return pages.count - pages.available


def test_a_request_holds_no_more_than_its_window_however_long_it_runs():
    front = SimulatedEngine([], window=(32, 100))
    answer = front.submit(PROMPT, max_tokens=300)
    while_decoding = []
    while front.open:
        front.turn()
        if len(answer.tokens) > 2:
            while_decoding.append(held_window_pages(front))
    assert max(while_decoding) <= 4
    assert answer.tokens == solo_answer(PROMPT, BASE, 300)


def test_a_full_batch_of_long_requests_runs_at_once_in_pages_that_would_hold_only_two():
    front = SimulatedEngine([], window=(32, 56), prefix_cache=False)
    answers = [front.submit(PROMPT[n:], max_tokens=100) for n in range(8)]
    fullest = 0
    while front.open:
        front.turn()
        fullest = max(fullest, len(front.engine.scheduler.running))
    assert (fullest, front.engine.counters.preemptions) == (8, 0)
    assert [answer.tokens for answer in answers] == [solo_answer(PROMPT[n:], BASE, 100) for n in range(8)]


def test_a_prefix_is_reused_only_as_far_as_the_window_at_its_end_is_cached():
    roomy, tight = (SimulatedEngine([], window=(32, pages)) for pages in (100, 8))
    for front in (roomy, tight):
        front.generate(PROMPT)
        assert front.generate([*PROMPT, 1]).started.cached_tokens == 400
    fork = [*PROMPT[:200], 1]
    answers = [front.generate(fork) for front in (roomy, tight)]
    assert [answer.started.cached_tokens for answer in answers] == [192, 0]
    assert answers[0].tokens == answers[1].tokens == solo_answer(fork, BASE, 8)


def test_samples_compute_their_prompt_once():
    front = SimulatedEngine([], window=(32, 40), prefix_cache=False)
    answers = front.submit_samples(4, PROMPT, None, 20)
    front.run()
    assert front.device.tokens_run < 400 + 4 * (16 + 20)
    assert [answer.tokens for answer in answers] == [solo_answer(PROMPT, BASE, 20, seed=n) for n in range(4)]


def test_a_tenant_that_holds_all_the_windows_pages_makes_room_for_another():
    front = SimulatedEngine([], window=(64, 22), prefix_cache=False)
    greedy = [front.submit(PROMPT[n : n + 60], max_tokens=600, tenant="greedy") for n in range(4)]
    while len(greedy[-1].tokens) < 20:
        front.turn()
    modest = front.submit(PROMPT[:60], tenant="modest")
    while modest.reason is None:
        front.turn()
    assert max(len(answer.tokens) for answer in greedy) < 100
