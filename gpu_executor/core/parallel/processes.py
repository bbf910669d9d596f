"""Starts ranks as processes of their own. Each exits when its standard input closes, so none outlives its starter."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

_MODULE = "gpu_executor.core.rank_worker"


@dataclass(frozen=True)
class Seat:
    """What a rank's process is started with. The executor's settings reach it from rank 0."""

    rank: int
    index: int  # among the ranks of its machine
    on_this_machine: int
    rendezvous: str
    join_timeout: float
    model: str | None = None  # where it is not what rank 0 calls it
    inherited: Sequence[int] = ()  # beside rank 0: the descriptors of its two connections and of the host cache


def start_rank(seat: Seat) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", _MODULE, json.dumps(asdict(seat))],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        pass_fds=seat.inherited,
    )


def stop_ranks(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    """Kills the ranks. They hold nothing that would be lost, and one that hangs would obey nothing milder."""
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()


def exit_with_starter(exit: Callable[[], object]) -> None:
    """Calls back when the process that started this one dies.

    That process holds the other end of stdin, so this fires however it dies, even while a model is loading.
    """

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        exit()

    threading.Thread(target=wait, daemon=True).start()
