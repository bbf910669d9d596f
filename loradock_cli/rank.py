"""`loradock rank`: ranks of an executor that runs on another machine."""

import os
import signal
import sys
from dataclasses import dataclass
from typing import Any

import click

from gpu_executor.core.parallel.addresses import Address
from gpu_executor.core.parallel.processes import Seat, start_rank, stop_ranks
from loradock.errors import FailedPrecondition
from loradock.model.shards import MAX_RANKS
from loradock.serving.exposure import is_loopback
from loradock.settings import setting
from loradock_cli import flags
from loradock_cli.extras import require


@dataclass(frozen=True, kw_only=True)
class RankSettings:
    rendezvous: str = setting("The executor's --rendezvous, as HOST:PORT.")
    rank: int = setting(
        "The number of this machine's first rank. The executor is rank 0.", minimum=1, maximum=MAX_RANKS - 1
    )
    local_ranks: int = setting("How many ranks run on this machine.", 1, minimum=1, maximum=MAX_RANKS - 1)
    model: str | None = setting("The base model's folder, if its path differs from the executor's.", None)
    join_timeout: float = setting("Seconds to wait for the executor.", 600.0, minimum=1, maximum=86400)
    allow_anonymous: bool = setting(
        "Allow a --rendezvous on another machine, although ranks use no keys and no TLS.", False
    )


def check_rendezvous(rendezvous: str, allow_anonymous: bool) -> None:
    """Refuses a rendezvous beyond loopback unless it is allowed, because every rank listens on that network."""
    if not (allow_anonymous or is_loopback(Address.parse(rendezvous).host)):
        raise FailedPrecondition(
            f"Ranks take neither keys nor TLS, so anyone who reaches --rendezvous {rendezvous} can read prompts and "
            "adapters. Keep them on a private network, and pass --allow-anonymous. API keys then still apply to calls."
        )


@click.command(params=flags.options(RankSettings))
def rank(**values: Any) -> int:
    """Add this machine's GPUs to an executor on another machine.

    The executor needs --tensor-parallel and --rendezvous, and all other settings come from it. This command exits when
    the executor does. Its exit code is 1 if any rank has failed.
    """
    require("executor")
    settings = flags.settings(RankSettings, values)
    check_rendezvous(settings.rendezvous, settings.allow_anonymous)
    address = str(Address.parse(settings.rendezvous))
    count = settings.local_ranks
    seats = [Seat(settings.rank + n, n, count, address, settings.join_timeout, settings.model) for n in range(count)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    processes = [start_rank(seat) for seat in seats]
    try:
        first = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    finally:
        stop_ranks(processes)
    return 0 if first and first.si_code == os.CLD_EXITED and first.si_status == 0 else 1
