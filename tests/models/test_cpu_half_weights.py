import pytest
import torch
import transformers

from asyncrl.models import cpu_half_weights
from asyncrl.models.base import BaseModel
from asyncrl.models.files import ModelFiles
from asyncrl.types import SamplingParams
from benchmarks.harness.tiny import ARCHITECTURES, CPU, make_trainer, reference_model, save_model
from tests.engines.contract import PROMPT, TOKENS, gap
from tests.engines.test_embedded import running
from tests.training.test_trainer import DATA, LOSS, gradient, reference_gradient, relative_error


def published(folder, architecture="llama", dtype=torch.bfloat16, change=lambda model: None, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(folder, architecture, **settings), dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.2)
        change(model)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    return ModelFiles(str(folder))


def error_after_packing(files):
    model = BaseModel(files, "float32", CPU)
    model.pack_for_sampling()
    tokens = torch.tensor([TOKENS])
    expected = reference_model(files)(tokens).logits.detach()
    return relative_error(model.head(model.hidden(tokens)), expected)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *((architecture, {}) for architecture in ARCHITECTURES),
        ("llama", {"dtype": torch.float16, "tie_word_embeddings": True, "attention_bias": True}),
    ],
)
async def test_model_stored_in_16_bits_is_trained_and_sampled_as_in_float32(
    tmp_path, architecture, settings, monkeypatch
):
    monkeypatch.setattr(cpu_half_weights, "_SLAB_NUMBERS", 700)
    files = published(tmp_path, architecture, **settings)
    trainer = make_trainer(files)
    trainer.forward_backward(DATA, LOSS, 1)
    model = reference_model(files, trainer.snapshot())
    assert relative_error(gradient(trainer.parameters), reference_gradient(files, trainer.snapshot())) < 1e-4

    async with running(files) as engine:
        await engine.load(1, trainer.snapshot())
        assert gap(model, TOKENS, await engine.sample(PROMPT, SamplingParams(8, seed=0))) < 1e-4
    # Gemma scales its embeddings by a constant that loading in 16 bits would round.
    head = trainer._base_model.model.get_output_embeddings()
    assert isinstance(head, cpu_half_weights.HalfLinear) == (architecture != "softcapped")


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_matrix_that_float16_cannot_hold_is_not_rounded_for_sampling(tmp_path, scale):
    files = published(tmp_path, change=lambda model: model.lm_head.weight.mul_(scale))
    assert error_after_packing(files) < 1e-5


def test_model_with_some_float32_weights_has_no_stored_dtype(tmp_path):
    published(tmp_path, change=lambda model: model.model.norm.float())
    assert cpu_half_weights.stored_dtype(tmp_path) is None


def test_sampling_goes_on_where_torch_has_no_fbgemm(tmp_path, monkeypatch):
    def lacking(*_):
        raise RuntimeError("Didn't find engine for operation quantized::linear_prepack_fp16")

    monkeypatch.setattr(torch.ops.quantized, "linear_prepack_fp16", lacking)
    assert error_after_packing(published(tmp_path)) < 1e-5
