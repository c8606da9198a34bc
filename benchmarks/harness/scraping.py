"""Reads a service's HTTP port on loopback."""

import socket
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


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
