"""Limits what a URL may fetch. An address is refused unless it is plainly public or the operator allows it."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

from engine.media.limits import MAX_CLIP_BYTES

# Spelled out, since `is_global` differs between Python's patch releases and passes multicast and NAT64.
GLOBAL_IPV6 = ip_network("2000::/3")  # leaves out mapped IPv4, NAT64, unique local, link-local and multicast
NOT_PUBLIC = tuple(
    ip_network(network)
    for network in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",  # carrier-grade NAT
        "127.0.0.0/8",
        "168.63.129.16/32",  # inside Azure, the host's own services
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.0.2.0/24",
        "192.88.99.0/24",  # 6to4 relays
        "192.168.0.0/16",
        "198.18.0.0/15",
        "198.51.100.0/24",
        "203.0.113.0/24",
        "224.0.0.0/3",  # multicast, reserved and broadcast
        "2001::/23",  # Teredo and other protocols
        "2001:db8::/32",
        "2002::/16",  # 6to4
        "3fff::/20",
    )
)


@dataclass(frozen=True)
class FetchRule:
    """The limits on one fetch: its addresses, bytes, time and redirects."""

    allowed_networks: tuple[IPv4Network | IPv6Network, ...] = ()  # beyond public addresses
    max_bytes: int = MAX_CLIP_BYTES
    seconds: float = 30.0  # in all, from the first look-up to the last byte
    redirects: int = 5

    def permits(self, address: str) -> bool:
        """Returns whether a connection may go to this IP address."""
        try:
            parsed = ip_address(address)
        except ValueError:
            return False
        if any(parsed in network for network in self.allowed_networks):
            return True
        return (parsed.version == 4 or parsed in GLOBAL_IPV6) and not any(parsed in network for network in NOT_PUBLIC)
