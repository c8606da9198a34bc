"""Writes tinker-N.tar.gz with today's code: python -m tests.formats.make_tinker

Run it once for each format of the Tinker server's folder. An archive that a release has had is never made again.
"""

import shutil
import tarfile
from pathlib import Path

from benchmarks.harness.tinker_server import TinkerServer
from benchmarks.harness.tiny import save_model
from tests.formats.make import HOME
from tests.tinker_server.data import SMOOTH_ADAM, train

FORMAT = 1
CENTURY = 100 * 365 * 86400


def main():
    save_model(HOME / "model")
    with TinkerServer(HOME, "./model", is_forked=False) as server, server.service_client() as service:
        client = service.create_lora_training_client("./model", rank=4, seed=0, user_metadata={"run": "old"}).result()
        train(client, 2, adam=SMOOTH_ADAM)
        client.save_state("two", ttl_seconds=CENTURY, user_metadata={"state": "old"}).result()
        train(client, adam=SMOOTH_ADAM)
        client.save_weights_for_sampler("three").result()
    (server.checkpoints / "api.key").write_text("tml-of-the-archive\n")
    with tarfile.open(Path(__file__).with_name(f"tinker-{FORMAT}.tar.gz"), "x:gz") as archive:
        archive.add(HOME / "model", "model")
        archive.add(HOME / "runs", "runs")


if __name__ == "__main__":
    HOME.mkdir()
    try:
        main()
    finally:
        shutil.rmtree(HOME)
