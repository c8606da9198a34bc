"""What a released Tinker server stored still opens, and goes on as it would have."""

import tarfile
from pathlib import Path

import pytest
import tinker

from benchmarks.harness.tinker_server import TinkerServer
from tests.formats.make_tinker import FORMAT
from tests.formats.test_archives import assert_same_weights
from tests.tinker_server.data import PROMPT, SMOOTH_ADAM, train

WEIGHTS = "adapter_model.safetensors"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_checkpoints_are_listed_resumed_and_sampled(version, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"tinker-{version}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")

    with TinkerServer(tmp_path, "./model") as server, server.service_client() as service:
        assert server.key == "tml-of-the-archive"
        rest = server.rest_client()
        (run,) = rest.list_training_runs().result().training_runs
        after_three, after_two = rest.list_checkpoints(run.training_run_id).result().checkpoints
        assert (run.lora_rank, run.user_metadata) == (4, {"run": "old"})
        assert after_two.user_metadata == {"state": "old"}
        assert after_two.expires_at.year > 2100

        client = service.create_training_client_from_state_with_optimizer(after_two.tinker_path).result()
        train(client, adam=SMOOTH_ADAM)
        resumed = client.save_weights_for_sampler("resumed").result().path
        now, then = (server.folder_of(path) / WEIGHTS for path in (resumed, after_three.tinker_path))
        assert_same_weights(now.read_bytes(), then.read_bytes())

        def logprobs(**sampler):
            sampling_client = service.create_sampling_client(**sampler).result()
            return sampling_client.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result()[1:]

        stored = logprobs(model_path=after_three.tinker_path)
        assert stored == pytest.approx(logprobs(model_path=resumed), abs=1e-3)
        assert stored != pytest.approx(logprobs(base_model="./model"), abs=1e-3)
