"""Makes sure that the fast path is right before it is timed."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch

from benchmarks.workloads import Request, Setup, run_on, start_engine
from loradock.packed import PackedAdapter
from tests.support.engine import LocalEngine

_ALLOWED = 0.2  # of what leaving the adapter out does; deep random weights amplify every rounding


class Twin:
    """The same random weights under the kernels' plain-torch twins, with no graphs."""

    def __init__(self, engine: LocalEngine, setup: Setup) -> None:
        self._setup = setup
        sizes = {name: setup.settings[name] // 4 for name in ("pool_size", "kv_cache_size")}
        self.engine = start_engine(
            engine.settings.model,
            replace(setup, host_cache_size=setup.host_cache_size // 4),
            hardware=replace(engine.runtime.hardware, triton=False),
            cuda_graphs=False,
            **sizes,
        )

    def check(self, engine: LocalEngine, adapters: Mapping[Hashable, PackedAdapter]) -> None:
        """`engine` decodes a mixed batch, and the twin scores the answers with and without their adapters."""
        setup, names = self._setup, [*adapters, *adapters, next(iter(adapters)), None]
        for name, packed in adapters.items():
            self.engine.add_packed(name, packed)
        # These take the small tiles in a graph, the large tiles in a graph, and the large tiles without one.
        for length in (setup.prompt // 8, setup.prompt // 2, setup.prompt * 2):
            answers = run_on(engine, setup.requests(names, length, setup.short))
            found = torch.tensor([answer.logprobs for answer in answers])
            scores = []
            for used in (names, [None] * len(names)):
                whole = [Request(name, a.prompt + a.tokens, 1) for name, a in zip(used, answers, strict=True)]
                scored = run_on(self.engine, whole, prompt_logprobs=True)
                scores.append(torch.tensor([answer.prompt_logprobs[-setup.short :] for answer in scored]))
            worst, effect = (found - scores[0]).norm(dim=1).max(), (scores[0] - scores[1])[:-1].norm(dim=1).mean()
            assert worst < _ALLOWED * effect, f"log-probabilities are off by {worst:.3g}; adapters change {effect:.3g}"
