"""Finds the address at which Prometheus can scrape a worker."""

import re

from asyncrl.monitoring.endpoints import host_and_port
from asyncrl.protocol.messages import MetricsPort

_ADDRESS = re.compile(r"[\w.:\[\]-]+")  # one bad target would make Prometheus drop the whole list


def scrape_address(served: MetricsPort | None, connected_from: str) -> str | None:
    """Returns None for a worker without metrics, or one on another machine that serves them only on its loopback."""
    if served is None:
        return None
    if served.address:
        address = served.address
    elif _is_loopback(served.host) and not _is_loopback(connected_from):
        return None
    elif served.host in ("0.0.0.0", "::"):
        address = host_and_port(connected_from, served.port)
    else:
        address = host_and_port(served.host, served.port)
    return address if _ADDRESS.fullmatch(address) else None


def _is_loopback(host: str) -> bool:
    return host.startswith("127.") or host in ("::1", "localhost")
