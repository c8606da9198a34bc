"""An export of every family gives the logprobs of what was trained, and a merged one is laid out as its base is."""

import json

import pytest
import safetensors.torch
import torch

from asyncrl.cli.export import merge
from asyncrl.cli.export.command import export
from asyncrl.models.files import ModelFiles
from benchmarks.harness.families import FAMILIES, published_model, save_family_model
from benchmarks.harness.runs import loaded_as_its_card_says
from benchmarks.harness.tiny import save_model
from tests.stored_runs import logprobs_of, stored_tensors, trained_logprobs, write_run


@pytest.mark.parametrize("family", FAMILIES)
def test_export_loaded_as_its_card_says_gives_the_trainers_logprobs(family, family_files, tmp_path):
    files = family_files(family)
    expected = trained_logprobs(write_run(tmp_path / "run", files))
    # The conformance test loads every family's adapter with peft. The card has transformers load some instead.
    for name in ("merged", "adapter") if files.has_text_only_class else ("merged",):
        export(tmp_path / "run", tmp_path / name, "latest", name == "merged", "float32")
        model = loaded_as_its_card_says(tmp_path / name)
        assert logprobs_of(model) == pytest.approx(expected, abs=1e-3), name
        assert [type(model).__name__] == files.config.architectures

    merged_shapes = {name: tensor.shape for name, tensor in stored_tensors(tmp_path / "merged").items()}
    assert merged_shapes == {name: tensor.shape for name, tensor in stored_tensors(files.folder).items()}


def rewrite_weights(folder, change):
    tensors = change(stored_tensors(folder))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_merged_model_keeps_tensors_that_transformers_ignores(tmp_path):
    folder = save_family_model(tmp_path / "model", "qwen3_moe")
    ignored = {"mtp.fc.weight": torch.randn(3, 4), "model.layers.2.mlp.experts.0.up_proj.weight": torch.randn(16, 32)}
    rewrite_weights(folder, lambda tensors: tensors | ignored)
    write_run(tmp_path / "run", ModelFiles(str(folder)))
    export(tmp_path / "run", tmp_path / "merged", "latest", True, "float32")
    merged = stored_tensors(tmp_path / "merged")
    assert all(torch.equal(merged[name], tensor) for name, tensor in ignored.items())


def fused_qwen3_5(folder):
    """Saves the experts stacked, and not one by one as transformers does by default."""
    save_family_model(folder, "qwen3_5_moe")
    published_model(folder).save_pretrained(folder, save_original_format=False)


def gpt2_without_prefix(folder):
    """Saves the tensors under the names of the model without its head, as the first GPT-2 has them."""
    save_model(folder, "gpt2")
    rewrite_weights(folder, lambda tensors: {name.removeprefix("transformer."): tensors[name] for name in tensors})


@pytest.mark.parametrize("save", [fused_qwen3_5, gpt2_without_prefix])
def test_merged_model_keeps_a_layout_that_is_not_the_default(save, tmp_path):
    save(tmp_path / "model")
    expected = trained_logprobs(write_run(tmp_path / "run", ModelFiles(str(tmp_path / "model"))))
    export(tmp_path / "run", tmp_path / "merged", "latest", True, "float32")
    assert stored_tensors(tmp_path / "merged").keys() == stored_tensors(tmp_path / "model").keys()
    assert logprobs_of(published_model(tmp_path / "merged")) == pytest.approx(expected, abs=1e-3)


def test_merged_model_keeps_the_config_and_tokenizer_files_of_an_older_transformers(tmp_path):
    folder = save_model(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 100_000, "torch_dtype": "float32", "transformers_version": "4.42.3"}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer_config.json", "tokenizer.json"):  # transformers would save them with other white space.
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text())))
    write_run(tmp_path / "run", ModelFiles(str(folder)))

    export(tmp_path / "run", tmp_path / "merged", "latest", True, "bfloat16")

    assert json.loads((tmp_path / "merged/config.json").read_text()) == config | {"torch_dtype": "bfloat16"}
    for name in ("tokenizer_config.json", "tokenizer.json", "generation_config.json"):
        assert (tmp_path / "merged" / name).read_bytes() == (folder / name).read_bytes()


def test_rounding_spares_what_a_16_bit_base_keeps_in_float32(tmp_path):
    folder = save_family_model(tmp_path / "model", "deepseek_v3")
    rewrite_weights(folder, lambda tensors: {n: t if "correction" in n else t.bfloat16() for n, t in tensors.items()})
    write_run(tmp_path / "run", ModelFiles(str(folder)))
    export(tmp_path / "run", tmp_path / "merged", "latest", True, "bfloat16")
    dtypes = {name: tensor.dtype for name, tensor in stored_tensors(tmp_path / "merged").items()}
    assert dtypes == {name: tensor.dtype for name, tensor in stored_tensors(folder).items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rounding_a_float32_base_loses_no_more_than_loading_it_in_16_bits(family, dtype, family_files, tmp_path):
    files = family_files(family)
    write_run(tmp_path / "run", files)
    export(tmp_path / "run", tmp_path / "exact", "latest", True, "float32")
    export(tmp_path / "run", tmp_path / "rounded", "latest", True, dtype)
    exact = files.loader.from_pretrained(tmp_path / "exact", dtype=dtype)
    rounded = files.loader.from_pretrained(tmp_path / "rounded", dtype=dtype)
    torch.testing.assert_close(rounded.state_dict(), exact.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "override"), [("bfloat16", ""), ("float16", " dtype=float32")])
def test_suggested_evaluation_does_not_round_the_export_again(files, tmp_path, dtype, override):
    write_run(tmp_path / "run", files)
    message = export(tmp_path / "run", tmp_path / "merged", "latest", True, dtype)
    assert message.endswith(f"model={tmp_path / 'merged'}{override} --adapter base")


def test_large_merged_model_is_written_in_shards(family_files, tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "_SHARD_BYTES", 50_000)
    expected = trained_logprobs(write_run(tmp_path / "run", family_files("mixtral")))
    export(tmp_path / "run", tmp_path / "merged", "latest", True, "float32")
    assert len(list((tmp_path / "merged").glob("model-*.safetensors"))) > 2
    assert logprobs_of(published_model(tmp_path / "merged")) == pytest.approx(expected, abs=1e-3)
