"""When a step can do without a round of claims and admissions."""

# A round may take one more to act on what it found, as when it parks a request that the next one claims for.
_QUIET_ROUNDS = 2
# Waits run out and tenants' shares shift with no event to say so. These bound how late that is noticed.
_MAX_SKIPPED = 3
_MAX_SKIPPED_SECONDS = 0.05


class Pacing:
    """With a long queue and a full batch, most rounds would repeat the one before."""

    def __init__(self) -> None:
        self._quiet_rounds = 0
        self._skipped = 0
        self._last_round_at = 0.0

    def disturb(self) -> None:
        """Something has happened that the next round may act on."""
        self._quiet_rounds = 0

    def skips_round(self, now: float) -> bool:
        """Call it once a step."""
        settled = self._quiet_rounds >= _QUIET_ROUNDS
        recent = self._skipped < _MAX_SKIPPED and now - self._last_round_at < _MAX_SKIPPED_SECONDS
        if settled and recent:
            self._skipped += 1
            return True
        self._quiet_rounds += 1
        self._skipped = 0
        self._last_round_at = now
        return False
