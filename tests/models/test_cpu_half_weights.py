import psutil
import pytest
import torch
import transformers

from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.models import cpu_half_weights
from asyncrl.models.files import ModelFiles
from asyncrl.types import SamplingParams
from benchmarks.harness.tiny import ARCHITECTURES, CPU, LORA, make_trainer, reference_model, save_model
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


def test_model_with_some_float32_weights_has_no_stored_dtype(tmp_path):
    published(tmp_path, change=lambda model: model.model.norm.float())
    assert cpu_half_weights.stored_dtype(tmp_path) is None


def test_products_are_the_same_where_torch_has_no_onednn(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    files = published(tmp_path)
    trainer = make_trainer(files)
    trainer.forward_backward(DATA, LOSS, 1)
    assert relative_error(gradient(trainer.parameters), reference_gradient(files, trainer.snapshot())) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_trainer_and_engine_use_the_weight_file_itself_and_copy_none_of_its_pages(tmp_path, dtype):
    files = published(tmp_path)
    trainer = make_trainer(files, dtype=dtype)
    trainer.forward_backward(DATA, LOSS, 1)
    engine = EmbeddedEngine(files, dtype, CPU, LORA, 4)
    mappings = [each for each in psutil.Process().memory_maps(grouped=False) if each.path.startswith(files.name)]
    assert not any(mapping.anonymous for mapping in mappings)
    spans = [range(*(int(end, 16) for end in mapping.addr.split("-"))) for mapping in mappings]
    for model in (trainer._base_model, engine._base_model):
        layers = [layer for layer in model.model.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Embedding)]
        weights = [getattr(layer, "stored", layer.weight) for layer in layers]
        frozen = [weight for weight in weights if not weight.requires_grad]
        assert len(frozen) == 16
        assert all(any(weight.data_ptr() in span for span in spans) for weight in frozen)
