"""Tells whether an address that a server listens on can be reached from other machines."""

import ipaddress

ANONYMOUS_ADVICE = (
    "If nobody else can reach that address, as in a container published on loopback, pass --allow-anonymous."
)


def is_loopback(host: str) -> bool:
    """Returns whether the host is loopback. No name but `localhost` counts, whatever it resolves to today."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
