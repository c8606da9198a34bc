"""Asking a service's HTTP port."""

import socket
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def get(port, path):
    """The status and the text. The status is 0 if nothing listens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def scrape(port):
    """By name without the prefix, and then the labels' values."""
    samples = (each for family in text_string_to_metric_families(get(port, "/metrics")[1]) for each in family.samples)
    return {" ".join([each.name.removeprefix("asyncrl_"), *each.labels.values()]): each.value for each in samples}
