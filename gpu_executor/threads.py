"""How the threads of the CPU's kernels wait for each other. OpenMP reads this once, as torch is imported."""

import os

# About 60 µs on an EPYC, which spans the Python between two kernels. Sleeping there halves one request's speed, and
# OpenMP's own 300,000 makes a step over ten times as long once another program wants one of the cores.
_SPINS = 10_000


def limit_spinning() -> None:
    """Unless the operator has chosen."""
    if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # for runtimes other than GNU's
        os.environ["GOMP_SPINCOUNT"] = str(_SPINS)
