import shutil

import pytest
import transformers

from asyncrl.errors import UserError
from asyncrl.models.files import ModelFiles
from tests.tiny import save_model


def test_fingerprint_follows_content_not_place_or_sharding(files, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(files.name)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    files.tokenizer.save_pretrained(tmp_path / "sharded")
    assert ModelFiles(str(tmp_path / "sharded")).fingerprint == files.fingerprint
    assert ModelFiles(str(save_model(tmp_path / "other", seed=1))).fingerprint != files.fingerprint


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", 10, "Cannot read model"),
        ("generation_config.json", 10, "Cannot read model"),
        ("model.safetensors", None, "lacks its model.safetensors"),
        ("model.safetensors", 9000, "is damaged"),
    ],
)
def test_incomplete_model_is_named(files, tmp_path, name, damage, message):
    file = shutil.copytree(files.name, tmp_path / "model") / name
    file.unlink() if damage is None else file.write_bytes(file.read_bytes()[:damage])
    with pytest.raises(UserError, match=message):
        _ = ModelFiles(str(file.parent)).fingerprint
