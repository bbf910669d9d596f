"""Lets a server's event loop answer promptly while its other threads run Python code."""

import sys

# A thread that wants the interpreter waits this long for it. One call needs it dozens of times, so at Python's 5 ms a
# single busy thread would add a tenth of a second to every other tenant's call.
_SWITCH_SECONDS = 0.0001


def switch_threads_quickly() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
