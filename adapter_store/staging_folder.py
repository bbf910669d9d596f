"""Gives each store process a staging folder of its own, and clears away those of processes that have died."""

import fcntl
import os
import shutil
import tempfile
from pathlib import Path


def claim_folder(parent: Path) -> tuple[Path, int]:
    """A new folder, and a descriptor whose lock shows that its owner lives."""
    parent.mkdir(parents=True, exist_ok=True)
    turn = os.open(parent, os.O_RDONLY)
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for other in parent.glob("store-*"):
            try:
                descriptor = os.open(other, os.O_RDONLY)
            except OSError:  # just closed, or another user's
                continue
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other, ignore_errors=True)
            except BlockingIOError:
                pass
            finally:
                os.close(descriptor)
        folder = Path(tempfile.mkdtemp(prefix="store-", dir=parent))
        claim = os.open(folder, os.O_RDONLY)
        fcntl.flock(claim, fcntl.LOCK_EX)
        return folder, claim
    finally:
        os.close(turn)
