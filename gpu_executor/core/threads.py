"""Sets how the threads of torch's own operations wait for each other. OpenMP reads this once, as torch is imported."""

import os

# Enough to span the Python between two torch fallbacks, where sleeping halves their speed. Every further spin is lost
# while another program has one of the cores, and OpenMP's own default is thirty times as many.
_SPINS = 10_000


def limit_spinning() -> None:
    """Unless the operator has chosen."""
    if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # for runtimes other than GNU's
        os.environ["GOMP_SPINCOUNT"] = str(_SPINS)
