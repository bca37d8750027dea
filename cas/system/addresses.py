"""Which hosts are this machine. A request to one of them must never go to a proxy, which is another machine."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

_LOOPBACK_NAMES = ("localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback")


def address_of(host: str) -> IPv4Address | IPv6Address | None:
    """The address that `host` spells, in any form that a socket takes, such as `127.1`. None for a name."""
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host))
    with suppress(ValueError):
        address = IPv6Address(host)
        return address.ipv4_mapped or address
    return None


def is_loopback(host: str) -> bool:
    """No name server is asked: where a proxy is needed, there may be none to answer."""
    if address := address_of(host):
        return address.is_loopback or address.is_unspecified
    name = host.lower().removesuffix(".")
    return name in _LOOPBACK_NAMES or name.endswith(".localhost")
