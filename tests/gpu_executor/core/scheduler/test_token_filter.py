import pickle
import random
from dataclasses import replace

import numpy as np

from gpu_executor.core.constraints.token_filter import TokenFilter
from gpu_executor.protocol import Sampling

IDS = (0, 1, 2, 256, 257)  # some differ only in their second byte


def test_a_mask_forbids_exactly_the_tokens_that_would_complete_a_banned_sequence_in_the_answer():
    rng = random.Random(0)
    for _ in range(500):
        prompt, answer = (rng.choices(IDS, k=rng.randint(least, 4)) for least in (1, 0))
        banned = tuple(tuple(rng.choices(IDS, k=rng.randint(1, 4))) for _ in range(rng.randint(0, 12)))
        allowed = tuple(rng.sample(IDS, rng.randint(1, 5)))
        token_filter = TokenFilter(Sampling(1, allowed_token_ids=allowed, banned_sequences=banned))
        mask = token_filter.mask(prompt + answer, len(prompt), words=9)
        left = set(np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist())
        assert left == {id for id in allowed if all((*answer, id)[-len(one) :] != one for one in banned)}


def test_a_prompts_samples_share_one_filter_and_other_requests_get_their_own():
    sampling = Sampling(1, allowed_token_ids=(1, 2))
    first, second = pickle.loads(pickle.dumps([sampling, replace(sampling, seed=1)]))
    shared = TokenFilter.of(first)
    assert TokenFilter.of(second, shared) is shared
    assert TokenFilter.of(replace(second, banned_sequences=((1,),)), shared) is not shared
    assert TokenFilter.of(replace(second, allowed_token_ids=(3,)), shared) is not shared
    assert TokenFilter.of(Sampling(1), shared) is None
