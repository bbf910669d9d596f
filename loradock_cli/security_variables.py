"""Stops a server whose environment asks for protection that it would not get.

An unknown flag is an error already. A variable that is empty, misspelt or meant for another command is simply not read.
"""

import difflib
import re
from collections.abc import Collection, Mapping

import click

from loradock.errors import FailedPrecondition
from loradock.names import quote

_PREFIX = "LORADOCK_"
_ABOUT_SECURITY = re.compile(r"KEY|TLS|SSL|CERT|AUTH|PASSWORD|SECRET|TOKEN$")
# Kubernetes describes each service in variables, and a service may well be called loradock-auth.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d+_(TCP|UDP|SCTP)(_[A-Z]+)?)?$")
_CLIENT_TLS = ("TLS_CA", "TLS_CLIENT_CERT", "TLS_CLIENT_KEY")


def check_variables(environment: Mapping[str, str], command: click.Command, others: Collection[click.Command]) -> None:
    """Refuses a security variable that is empty or misspelt. A variable of one of the `others` counts as known."""
    own = _variables(command)
    known = own.union(*map(_variables, others))
    for name, value in sorted(environment.items()):
        if not (name.startswith(_PREFIX) and _ABOUT_SECURITY.search(name.upper())) or _SERVICE_LINK.search(name):
            continue
        if name not in known:
            (closest,) = difflib.get_close_matches(name.upper(), filter(_ABOUT_SECURITY.search, known), 1, 0)
            raise FailedPrecondition(f"No command reads the variable {quote(name)}. Unset it, or use {closest}.")
        if name in own and not value.strip():
            raise FailedPrecondition(f"{name} is set, but empty. Give it a value, or unset it.")


def check_server_tls(environment: Mapping[str, str], has_certificate: bool) -> None:
    """Refuses to start a server without TLS while a client's TLS variable is set, which a server does not read."""
    asked = _given(environment, _CLIENT_TLS)
    if environment.get(f"{_PREFIX}TLS", "").strip().lower() not in ("", "0", "false", "f", "no", "n", "off"):
        asked.append(f"{_PREFIX}TLS")
    if asked and not has_certificate:
        raise FailedPrecondition(
            f"{asked[0]} is set, but it is for clients, and this server would listen without TLS. Give it --tls-cert "
            "and --tls-key, or unset the variable. An executor reaches its store over TLS with --store-tls-ca."
        )


def _given(environment: Mapping[str, str], names: tuple[str, ...]) -> list[str]:
    return [_PREFIX + name for name in names if environment.get(_PREFIX + name)]


def _variables(command: click.Command) -> set[str]:
    return {option.envvar for option in command.params if isinstance(option.envvar, str)}
