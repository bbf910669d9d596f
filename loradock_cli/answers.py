"""Says on standard error which version of an adapter answered."""

from loradock.client import Generation
from loradock.client.scores import Scored
from loradock_cli.terminal import say


def say_if_stale(answer: Generation | Scored) -> None:
    if answer.adapter_stale:
        say(
            f"The adapter store is unreachable, so the last known version ({answer.adapter_version}) answered. "
            "It may have been replaced or deleted.",
            err=True,
        )


def say_version(answer: Generation | Scored, asked_for: str | None) -> None:
    """Names the version, unless the user has named it already."""
    if answer.adapter_name and asked_for != (served := f"{answer.adapter_name}@{answer.adapter_version}"):
        say(f"Answered by {served}", err=True, dim=True)
