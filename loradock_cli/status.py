"""`loradock status`."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from loradock.client import Client, ExecutorStatus, SlotStatus, Status
from loradock.errors import DeadlineExceeded, Unavailable, Unimplemented
from loradock.names import DEFAULT_TENANT
from loradock.settings import format_bytes
from loradock_cli.connection import Connection, client_command
from loradock_cli.flags import FiniteNumber
from loradock_cli.terminal import console, print_json, say, short_digest, table, text

if TYPE_CHECKING:
    from rich.console import RenderableType

_GAUGE_WIDTH = 24
_TIMEOUT = 10


@client_command("status")
@click.option("--watch", "-w", is_flag=True, help="Keep updating until Ctrl-C.")
@click.option(
    "--interval",
    type=FiniteNumber(0.05),
    default=1.0,
    metavar="SECONDS",
    help="The time between updates with --watch. Default: 1.",
)
def status(connection: Connection, watch: bool, interval: float, as_json: bool) -> None:
    """Show slots, memory, queue and hit rates.

    It exits with 0 only if the server is ready to serve. If the executors use Redis, it shows all of them.
    """
    with connection.client(timeout=_TIMEOUT, retries=0) as client:
        if watch:
            return _watch(client, interval, as_json)
        try:
            found = client.status()
        except Unimplemented:  # a store by itself
            models = client.models()
            if as_json:
                return print_json({"ready": True, "model_ids": models})
            return say(f"The adapter store is ready, for {', '.join(models)}. No executor runs at this address.")
    if as_json:
        print_json(_as_json(found))
    else:
        console().print(render(found))
    if not found.executor.ready:
        raise Unavailable("The executor is not ready: it is starting or draining.")


def _as_json(found: Status) -> dict[str, Any]:
    return {"ready": found.executor.ready, **asdict(found)}


def _watch(client: Client, interval: float, as_json: bool) -> None:
    from rich.live import Live

    screen = console()
    in_place = screen.is_terminal and not as_json
    with Live(console=screen if in_place else console(stderr=True), auto_refresh=False, screen=in_place) as live:
        while True:
            try:
                found = client.status()
                view = _as_json(found) if as_json else render(found)
            except (Unavailable, DeadlineExceeded) as error:  # a restart is what people watch for
                view = {"ready": False, "error": error.message} if as_json else text(error.message, "red")
            if isinstance(view, dict):
                print_json(view)
            elif in_place:
                live.update(view, refresh=True)
            else:
                screen.print(view, "")
            time.sleep(interval)


def render(found: Status) -> "RenderableType":
    from rich.console import Group

    here = found.executor
    title = text("").append(_state(here)).append(text(f"  {here.model_id}", "bold"))
    devices = f"{here.ranks} ranks of {here.device}" if here.ranks > 1 else here.device
    title.append(text(f"  {here.dtype} on {devices}, context {here.max_model_len:,}, {here.executor_id}", "dim"))
    parts: list[RenderableType] = [title, "", _gauges(here), "", table(["", ""], _counts(here).items())]
    for one in here.replaced_kernels:
        parts += ["", text(f"Replaced {one.kernel} by {one.by}: {one.reason}.", "yellow")]
    if found.fleet:  # above the slots, whose list may run off the screen
        headers = ["Executor", "State", ">Slots", ">Running", ">Queued", ">Slot hits", "Adapters"]
        parts += ["", table(headers, map(_fleet_row, sorted([here, *found.fleet], key=lambda one: one.executor_id)))]
    if here.slots:
        headers = [">Slot", "Adapter (next to be evicted first)", "Digest", ">Size", ">Running", ""]
        parts += ["", table(headers, map(_slot_row, here.slots))]
    return Group(*parts)


def _state(executor: ExecutorStatus) -> Any:
    return text("● ready", "green") if executor.ready else text("○ not ready", "red")


def _gauges(here: ExecutorStatus) -> "RenderableType":
    def row(name: str, used: int, total: int, show: Any = "{:,}".format) -> list[Any]:
        filled = min(-(-_GAUGE_WIDTH * used // max(total, 1)), _GAUGE_WIDTH)  # rounded up, so that any use shows
        bar = text("").append("█" * filled, "cyan").append("░" * (_GAUGE_WIDTH - filled), "dim")
        return [name, bar, f"{show(used)} of {show(total)}"]

    rows = [
        row("Slots", here.used_slots, here.max_slots),
        row("Adapter pool", here.pool_used_bytes, here.pool_bytes, format_bytes),
        row("Host cache", here.host_cache_used_bytes, here.host_cache_bytes, format_bytes),
        row("KV pages", here.kv_used_pages, here.kv_pages),
    ]
    return table(["", "", ""], rows)


def _counts(here: ExecutorStatus) -> dict[str, Any]:
    links = text("")
    for name, up in (("store", here.store_reachable), ("Redis", here.redis_reachable)):
        if up is not None:
            links.append(", " * bool(links)).append(f"{name} {'up' if up else 'unreachable'}", "" if up else "red")
    return {
        "Requests": f"{here.running_requests} running, {here.queued_requests} queued, {here.preemptions:,} preempted",
        "Slot hits": _hit_rate(here.slot_hits, here.slot_misses),
        "Slot loads": f"{here.slot_loads:,}, with {here.evictions:,} evictions",
        "Host hits": _hit_rate(here.host_cache_hits, here.host_cache_misses),
        "Graph steps": _hit_rate(here.graph_steps, here.steps - here.graph_steps),
        "Self-check": "passed" if here.self_check_passed else "not run",
        "Kernels": _kernels(here),
        "Connections ": links,  # as wide as the gauges' longest name
    }


def _kernels(here: ExecutorStatus) -> Any:
    replaced = f", {len(here.replaced_kernels)} replaced" if here.replaced_kernels else ""
    return text(("tuned" if here.tuned else "not tuned") + replaced, "yellow" if replaced else "")


def _hit_rate(hits: int, misses: int) -> str:
    return f"{hits / (hits + misses):.0%} of {hits + misses:,}" if hits + misses else "none yet"


def _label(slot: SlotStatus) -> str:
    return f"{slot.tenant}/" * (slot.tenant != DEFAULT_TENANT) + f"{slot.name}@{slot.version}"


def _slot_row(slot: SlotStatus) -> list[Any]:
    remarks = text(" ".join(["pinned"] * slot.pinned + ["loading"] * slot.loading), "yellow")
    name = text(_label(slot), "cyan" if slot.running_requests else "")
    return [slot.index, name, short_digest(slot.digest), format_bytes(slot.size_bytes), slot.running_requests, remarks]


def _fleet_row(one: ExecutorStatus) -> list[Any]:
    return [
        one.executor_id,
        _state(one),
        f"{one.used_slots}/{one.max_slots}",
        one.running_requests,
        one.queued_requests,
        _hit_rate(one.slot_hits, one.slot_misses),
        " ".join(sorted(map(_label, one.slots))),
    ]
