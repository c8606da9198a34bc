"""Reads a service's HTTP port on loopback."""

import secrets
import socket
import urllib.error
import urllib.request
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

_PORTS = range(12_000, 29_000)  # Linux picks ports from 32,768 upwards.
_given_ports = set()


def free_port():
    """Returns a port that is free now, and that the kernel will not give to another socket before it is used."""
    while True:
        port = secrets.choice(_PORTS)
        if port in _given_ports:
            continue
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            _given_ports.add(port)
            return port


def get(port, path):
    """Returns the response's status and text. The status is 0 if nothing listens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def scrape(port):
    """Returns the Prometheus samples. A key is the name without its prefix, followed by the values of the labels."""
    _, text = get(port, "/metrics")
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            key = " ".join([sample.name.removeprefix("asyncrl_"), *sample.labels.values()])
            values[key] = sample.value
    return values
