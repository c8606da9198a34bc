"""Where Prometheus can scrape a worker."""

import re

from asyncrl.monitoring.endpoints import host_and_port
from asyncrl.protocol.messages import MetricsPort


def reachable(served: MetricsPort | None, seen_from: str) -> str | None:
    """None for a worker on another machine that listens only on its own loopback."""
    if served is None or (not served.address and _is_loopback(served.host) and not _is_loopback(seen_from)):
        return None
    address = served.address or host_and_port(
        seen_from if served.host in ("0.0.0.0", "::") else served.host, served.port
    )
    return address if re.fullmatch(r"[\w.:\[\]-]+", address) else None  # one bad target would void the whole list


def _is_loopback(host: str) -> bool:
    return host.startswith("127.") or host in ("::1", "localhost")
