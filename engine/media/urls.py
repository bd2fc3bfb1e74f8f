"""Gets the bytes that a URL stands for."""

import base64
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address

from engine.errors import BadMedia


@dataclass(frozen=True)
class FetchRule:
    allowed_networks: tuple[IPv4Network | IPv6Network, ...] = ()
    max_bytes: int = 256 * 2**20
    seconds: float = 30.0
    redirects: int = 5

    def permits(self, address: str) -> bool:
        parsed = ip_address(address)
        return parsed.is_global or any(parsed in network for network in self.allowed_networks)


def read_url(url: str, rule: FetchRule = FetchRule()) -> bytes:  # noqa: B008
    if not url.startswith("data:"):
        raise BadMedia("must be a data: URL.")
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError as error:
        raise BadMedia("is a data URL whose base64 is broken.") from error
