"""Measures how much longer a step takes for each further token, at each load, while the engine serves.

    time with drafts / time without = 1 + fixed + per_token * further tokens / requests

So `per_token` is what a drafted token costs, in tokens that are decoded the usual way. It is near 0 while a step waits
for its weights, and near 1 once it is bound by arithmetic. The times are from step to step, so they include the host's.
"""

from collections import defaultdict, deque
from statistics import median_low
from typing import NamedTuple

# Before anything is measured, drafts look cheap, since only steps that have some can show otherwise.
_FIRST_FIXED, _FIRST_PER_TOKEN = 0.02, 0.1
_DEAREST_FIRST = 0.8
_FIRST_WEIGHTS = 2.0, 0.1  # how many steps those two count as, of one further token for each request
_KEPT_BY_A_SAMPLE = 0.98
_KEPT_BY_A_PLAIN_STEP = 0.999  # so that drafts which once looked too dear are tried again
_NEW_SIZE_WEIGHT = 0.1  # the first step of a size may have to record or capture its graph
_LARGEST_SURPRISE = 1.5  # a step counts as at most so many times as long as expected
_FRESH_STEPS = 64  # for which a plain step's time is compared with; contexts grow, and adapters change


class Cost(NamedTuple):
    fixed: float
    per_token: float


class _Fit:
    """Fits a line by least squares, and forgets old samples in favour of the first estimate."""

    def __init__(self, first_per_token: float) -> None:
        self._first_per_token = first_per_token
        self._sums = [0.0] * 5  # of 1, x, x * x, y and x * y
        self.cost = Cost(_FIRST_FIXED, first_per_token)

    def add(self, x: float, y: float, weight: float, kept: float) -> None:
        terms = (1, x, x * x, y, x * y)
        self._sums = [kept * total + weight * term for total, term in zip(self._sums, terms, strict=True)]
        ones, xs, squares, ys, products = self._sums
        ones += _FIRST_WEIGHTS[0]
        ys += _FIRST_WEIGHTS[0] * _FIRST_FIXED
        squares += _FIRST_WEIGHTS[1]
        products += _FIRST_WEIGHTS[1] * self._first_per_token
        per_token = (ones * products - xs * ys) / (ones * squares - xs * xs)
        fixed = (ys - per_token * xs) / ones
        self.cost = Cost(fixed, max(per_token, 0.0)) if fixed > 0 else Cost(0.0, max(products / squares, 0.0))


class StepCosts:
    def __init__(self) -> None:
        self.plain_seconds = 0.0  # of the last step without drafts
        self._steps = 0
        self._plain: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=3))  # by the number of requests
        self._plain_at: dict[int, int] = {}
        self._fits: dict[int, _Fit] = {}  # by the load's power of two
        self._sizes: set[int] = set()

    def at(self, requests: int) -> Cost:
        return self._fit(requests).cost

    def observe(self, requests: int, further_tokens: int, seconds: float) -> None:
        """Takes the time of a step in which all requests decode."""
        self._steps += 1
        plain, fit = self._plain[requests], self._fit(requests)
        if self._steps - self._plain_at.get(requests, 0) > _FRESH_STEPS:
            plain.clear()
        if not further_tokens:
            plain.append(seconds)
            self._plain_at[requests] = self._steps
            self.plain_seconds = median_low(plain)
            fit.add(0, 0, 0, _KEPT_BY_A_PLAIN_STEP)
            return
        size = requests + further_tokens
        if plain and (usual := median_low(plain)):
            x = further_tokens / requests
            ratio = min(seconds / usual, _LARGEST_SURPRISE * (1 + fit.cost.fixed + fit.cost.per_token * x))
            fit.add(x, ratio - 1, 1 if size in self._sizes else _NEW_SIZE_WEIGHT, _KEPT_BY_A_SAMPLE)
        self._sizes.add(size)

    def _fit(self, requests: int) -> _Fit:
        """Returns the fit for this load. A new one starts from the lighter loads, at which drafts are no dearer."""
        load = (requests - 1).bit_length()
        if load not in self._fits:
            lighter = [fit.cost.per_token for other, fit in self._fits.items() if other < load]
            self._fits[load] = _Fit(min(max([_FIRST_PER_TOKEN, *lighter]), _DEAREST_FIRST))
        return self._fits[load]
