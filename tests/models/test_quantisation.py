"""A checkpoint in MXFP4 or FP8 is trained and exported as its decoded weights are. Any other is refused."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from asyncrl.cli.check import check_any
from asyncrl.cli.export.command import export
from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.training.trainer import Trainer
from benchmarks.harness.families import published_model
from benchmarks.harness.runs import Project, loaded_as_its_card_says
from benchmarks.harness.tiny import CPU
from tests.stage_project import CHATS, StageProject
from tests.stored_runs import LORA, logprobs_of, stored_tensors, trained_logprobs, write_run
from tests.training.batch import DATA, LOSS, gradient, relative_error

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [4, 8]}


def save_copy(files, folder, tensors, quantization_config=None):
    shutil.copytree(files.name, folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization_config:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return ModelFiles(str(folder))


def decode_e2m1(codes):
    """Decodes 4-bit floats, which have a sign, two bits of exponent and one of mantissa."""
    exponent = (codes >> 1) & 3
    mantissa = (codes & 1) / 2
    magnitude = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
    return torch.where(codes >= 8, -magnitude, magnitude)


def mxfp4(tensors):
    """Returns random experts in gpt-oss's published layout, and the same decoded. 32 inputs share a power of two."""
    quantised = dict(tensors)
    decoded = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = quantised.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, (experts, outputs, inputs // 32))
        quantised[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        quantised[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        decoded[name] = (decode_e2m1(codes) * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    return quantised, decoded


def fp8(tensors, block=(4, 8)):
    """Returns every projection in DeepSeek's published layout, and the same decoded."""
    quantised = dict(tensors)
    decoded = dict(tensors)
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        scales = 0.5 + torch.rand(-(-rows // block[0]), -(-columns // block[1]))
        quantised[name] = tensors[name].to(torch.float8_e4m3fn)
        quantised[f"{name}_scale_inv"] = scales
        scale_of_each = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
        decoded[name] = quantised[name].float() * scale_of_each
    return quantised, decoded


each_method = pytest.mark.parametrize(
    ("family", "quantise", "settings"),
    [("gpt_oss", mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}), ("deepseek_v3", fp8, FP8)],
)


@each_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_checkpoint_loads_as_its_decoded_weights_do(family_files, tmp_path, family, quantise, settings, dtype):
    torch.manual_seed(0)
    quantised, decoded = quantise(stored_tensors(family_files(family).folder))
    model = save_copy(family_files(family), tmp_path / "quantised", quantised, settings).load(dtype)
    reference = save_copy(family_files(family), tmp_path / "decoded", decoded).load(dtype)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())  # This compares the dtypes too.


@each_method
def test_checkpoint_trains_and_exports_as_its_decoded_weights_do(family_files, tmp_path, family, quantise, settings):
    torch.manual_seed(0)
    quantised, decoded = quantise(stored_tensors(family_files(family).folder))
    trainer = write_run(tmp_path / "run", save_copy(family_files(family), tmp_path / "quantised", quantised, settings))
    reference = Trainer(save_copy(family_files(family), tmp_path / "decoded", decoded), LORA, "float32", CPU, 0)
    reference.start_from(trainer.snapshot())

    for each in (trainer, reference):
        each.forward_backward(DATA, LOSS, 1)
    assert relative_error(gradient(trainer.parameters), gradient(reference.parameters)) < 1e-4

    expected = pytest.approx(trained_logprobs(reference), abs=1e-3)
    export(tmp_path / "run", tmp_path / "adapter", "latest", False, "float32")
    assert logprobs_of(loaded_as_its_card_says(tmp_path / "adapter")) == expected
    export(tmp_path / "run/adapter", tmp_path / "from-peft", "latest", False, "float32")
    assert logprobs_of(loaded_as_its_card_says(tmp_path / "from-peft")) == expected
    export(tmp_path / "run", tmp_path / "merged", "latest", True, "float32")
    assert logprobs_of(published_model(tmp_path / "merged")) == expected
    assert stored_tensors(tmp_path / "merged").keys() == decoded.keys()
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()


def with_one_weight_as(dtype):
    name = "model.layers.0.mlp.up_proj.weight"
    return lambda tensors: tensors | {name: tensors[name].to(dtype)}


REFUSED = {
    "AWQ": (dict, {"quant_method": "awq", "bits": 4}, "quantised with awq"),
    "old bitsandbytes": (dict, {"load_in_8bit": True}, "quantization_config"),
    "a method that transformers skips": (dict, {"quant_method": "new"}, "quantised with new"),
    "undeclared integers": (with_one_weight_as(torch.int8), None, "up_proj.weight as I8"),
    "undeclared FP8": (with_one_weight_as(torch.float8_e4m3fn), None, "up_proj.weight as F8_E4M3"),
    "FP8 with other scales": (with_one_weight_as(torch.float8_e4m3fn), FP8, "up_proj.weight_scale_inv"),
    "FP8 with partial blocks": (
        lambda tensors: fp8(tensors, (24, 8))[0],
        FP8 | {"weight_block_size": [24, 8]},
        "whole blocks",
    ),
}


@pytest.mark.parametrize(("change", "settings", "cause"), REFUSED.values(), ids=REFUSED)
async def test_other_quantisation_is_refused_by_check_and_on_loading(files, tmp_path, change, settings, cause):
    quantised = save_copy(files, tmp_path / "model", change(stored_tensors(files.folder)), settings)
    stage_project = StageProject(tmp_path, quantised.name)
    stage_project.write(CHATS)
    for config in (Project(tmp_path, quantised.name).config, stage_project.config_file("sft")):
        with pytest.raises(UserError, match=cause):
            await check_any(str(config), [])
    with pytest.raises(UserError, match=cause):
        quantised.load(torch.float32)


def test_model_that_takes_no_adapter_is_left_to_transformers_however_it_is_quantised(files, tmp_path):
    settings = {"quant_method": "homemade"}  # transformers loads the plain weights of a method that it does not know.
    quantised = save_copy(files, tmp_path / "model", stored_tensors(files.folder), settings)
    judge = EmbeddedEngine(quantised, "float32", CPU, None, 1)
    assert logprobs_of(judge._base_model.model) == pytest.approx(logprobs_of(published_model(files.name)), abs=1e-5)
    with pytest.raises(UserError, match="homemade"):
        EmbeddedEngine(quantised, "float32", CPU, LORA, 1)
