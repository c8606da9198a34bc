"""The trainer's adapter is the one that `AdapterSpec` describes, and that peft loads."""

import peft
import pytest
import safetensors.torch
import torch
import transformers

from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import AdapterSpec, tensor_names
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import Adapter, write_peft_folder
from benchmarks.harness.tiny import LORA, make_trainer, reference_logprobs, save_model
from tests.training.batch import CASES, DATA

ATTENTION = ["k_proj", "o_proj", "q_proj", "v_proj"]
MLP = ["down_proj", "gate_proj", "up_proj"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QUERY_A, _ = tensor_names("model.layers.0.self_attn.q_proj")
HEAD_A, _ = tensor_names("lm_head")


@pytest.fixture(scope="module")
def shared_expert_files(tmp_path_factory):
    """A mixture of experts whose shared expert has linear layers with the same names as the fused experts."""
    folder = tmp_path_factory.mktemp("shared-expert")
    save_model(folder, model_type="qwen2_moe", shared_expert_intermediate_size=16, **EXPERTS)
    return ModelFiles(str(folder))


def adapted_layer_names(trainer):
    return sorted({name.split(".")[-3] for name in trainer.parameters})


def test_default_targets_are_all_linear_layers_but_the_output_layer(files):
    assert adapted_layer_names(make_trainer(files)) == sorted(ATTENTION + MLP)


def test_shared_experts_layers_are_adapted_without_the_routed_experts_of_the_same_names(shared_expert_files):
    trainer = make_trainer(shared_expert_files, lora=Lora(rank=4, targets=MLP))
    assert adapted_layer_names(trainer) == MLP


def test_attention_of_a_mixture_with_shared_experts_can_be_adapted(shared_expert_files):
    trainer = make_trainer(shared_expert_files, lora=Lora(rank=4, targets=ATTENTION))
    assert adapted_layer_names(trainer) == ATTENTION


def test_unknown_target_is_refused_with_the_layers_that_there_are(files):
    with pytest.raises(UserError, match=r'lora\.targets.*"q_prj".*q_proj'):
        AdapterSpec(files, Lora(targets=["q_prj"]))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [(QUERY_A, None), (QUERY_A, torch.zeros(5, 32)), (HEAD_A, torch.zeros(4, 32))],
    ids=["missing", "misshapen", "extra"],
)
def test_spec_refuses_an_adapter_and_names_the_tensor_that_differs(files, name, tensor):
    spec = AdapterSpec(files, LORA)
    tensors = spec.tensors(make_trainer(files).snapshot())
    if tensor is None:
        del tensors[name]
    else:
        tensors[name] = tensor
    with pytest.raises(UserError, match=name):
        spec.tensors(Adapter(safetensors.torch.save(tensors)))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_adapter_folder_loads_with_peft(architecture, model_files, tmp_path):
    files = model_files(architecture)
    trainer = make_trainer(files)
    write_peft_folder(tmp_path, trainer.snapshot(), trainer.peft_config)
    base_model = transformers.AutoModelForCausalLM.from_pretrained(files.name)
    model = peft.PeftModel.from_pretrained(base_model, tmp_path)
    case = CASES[0]
    expected = reference_logprobs(model, case.prompt, case.reply)
    (actual,) = trainer.forward(DATA[:1])
    assert actual[len(case.prompt) - 1 :] == pytest.approx(expected.tolist(), abs=1e-4)
