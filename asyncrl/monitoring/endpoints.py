"""A service's HTTP port: /metrics, /healthz and /readyz. It is served from threads, and changes nothing."""

import errno
import json
import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from asyncrl.monitoring.health import Health
from asyncrl.runtime.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_METRICS_PORT = 9400

_CONNECTIONS = 64


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(
        self, host: str, port: int, registry: CollectorRegistry, health: Health, pages: Mapping[str, Callable[[], Any]]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.registry, self.health, self.pages = registry, health, pages
        self._seats = threading.Semaphore(_CONNECTIONS)
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._seats.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(OSError):  # a client that left
                super().finish_request(request, client_address)
        finally:
            self._seats.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        status, kind, body = self._answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _answer(self, path: str) -> tuple[int, str, bytes]:
        server, text = self.server, "text/plain; charset=utf-8"
        if path == "/metrics":
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            return 200, kind, encode(server.registry)
        if path in ("/healthz", "/readyz"):
            fault = server.health.fault() or (server.health.not_ready if path == "/readyz" else None)
            return 503 if fault else 200, text, f"{fault or 'ok'}\n".encode(errors="replace")
        if path in server.pages:
            return 200, "application/json", json.dumps(server.pages[path]()).encode()
        return 404, text, f"Ask for {', '.join(['/metrics', '/healthz', '/readyz', *server.pages])}.\n".encode()


@contextmanager
def serving(
    table: str,
    host: str,
    port: int | None,
    registry: CollectorRegistry,
    health: Health,
    pages: Mapping[str, Callable[[], Any]],
    preferred: int = 0,
) -> Iterator[int]:
    """Gives the port. Without one it takes `preferred` or any, and where there is not even a loopback, none: 0."""
    try:
        server = _bound(lambda each: _Server(host, each, registry, health, pages), port, preferred)
    except OSError as error:
        key = "metrics_port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "metrics_host"
        place = host_and_port(host, port or preferred)
        fault = f"Cannot serve metrics on {place}: {error.strerror}. Set another {table}.{key}."
        if port is not None or host != "127.0.0.1":
            raise UserError(fault) from None
        log.warning("%s", fault)
        server = None
    if server is None:
        yield 0
        return
    threading.Thread(target=server.serve_forever, args=[0.1], name="metrics", daemon=True).start()
    try:
        log.info("Metrics are at http://%s/metrics", host_and_port(host, port := server.server_address[1]))
        yield port
    finally:
        server.shutdown()
        server.server_close()


def _bound(make: Callable[[int], _Server], port: int | None, preferred: int) -> _Server:
    try:
        return make(preferred if port is None else port)
    except OSError as error:
        if port is not None or error.errno != errno.EADDRINUSE:
            raise
    log.warning("Port %d is in use, so metrics are served on another.", preferred)
    return make(0)
