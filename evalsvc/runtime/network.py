"""Classification of host names."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IPv4 or IPv6 address."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
