"""Tells the addresses of the public internet from those that only the server can reach."""

from __future__ import annotations

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Protocol assignments, Teredo among them, some of which older Pythons take for global; and the
# address at which Azure's hosts serve their guests.
_ALSO_PRIVATE = tuple(map(ip_network, ("192.0.0.0/24", "2001::/23", "168.63.129.16/32")))


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(str(IPv4Address(address.packed[-4:])))
        if carried := address.ipv4_mapped or address.sixtofour:
            return is_public(str(carried))
        if address not in _GLOBAL_UNICAST:
            return False
    is_special = address.is_multicast or any(address in network for network in _ALSO_PRIVATE)
    return address.is_global and not is_special
