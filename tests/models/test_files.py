"""What is known of a model from its folder."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import transformers

from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from benchmarks.harness.tiny import save_model


def test_model_is_loaded_without_kernels_from_the_hub(files):
    assert not files.load("float32").use_kernels


def test_fingerprint_follows_content_not_place_or_sharding(files, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(files.name)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    files.tokenizer.save_pretrained(tmp_path / "sharded")
    assert ModelFiles(str(tmp_path / "sharded")).fingerprint == files.fingerprint
    assert ModelFiles(str(save_model(tmp_path / "other", seed=1))).fingerprint != files.fingerprint


def test_fingerprints_are_those_that_released_runs_store(files, tmp_path):
    folder = shutil.copytree(files.name, tmp_path / "model")
    tensors = {"long": np.arange(20_000, dtype=np.float32), "short": np.ones(3, dtype=np.float32)}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    fixed = ModelFiles(str(folder))
    assert fixed.tokenizer_fingerprint == "d95ec2d6c432ea5d43eff2c4988c4d796cebbb851e91dcef6cd732fcba1370a8"
    assert fixed.fingerprint == "3feff94e4d8dbd9e8593d10768a9efbc7103eefc7982d01401951943b93bf2d7"


@pytest.mark.parametrize(
    ("name", "kept_bytes", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", 10, "Cannot read model"),
        ("generation_config.json", 10, "Cannot read model"),
        ("model.safetensors", None, "lacks its model.safetensors"),
        ("model.safetensors", 9000, "is damaged"),
    ],
)
def test_incomplete_model_is_named(files, tmp_path, name, kept_bytes, message):
    file = shutil.copytree(files.name, tmp_path / "model") / name
    if kept_bytes is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=message):
        _ = ModelFiles(str(file.parent)).fingerprint
