"""Each loss and its gradient beside TRL's, on the same tiny model, adapter and rows, each rendering them itself."""

import datasets
import peft
import pytest
import safetensors.torch
import torch
import transformers
import trl

from asyncrl.models.files import ModelFiles
from asyncrl.weights.adapter import HEAD, write_peft_folder
from benchmarks.harness.tiny import CHATML, make_tokenizer, make_trainer, reference_model, save_model
from tests.stage_project import CHATS, PAIRS

QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
# Ours ends a reply at its end token, and TRL at the end of the text. Without a newline after the token, both agree.
TIGHT = CHATML.replace("<|im_end|>\n", "<|im_end|>")


def said(role, text):
    return [{"role": role, "content": text}]


@pytest.fixture
def files(tmp_path):
    make_tokenizer(TIGHT).save_pretrained(save_model(tmp_path / "model", attention_dropout=0.0))
    return ModelFiles(str(tmp_path / "model"))


def compare(ours, reference, plan, theirs):
    """Asserts that one step of the plan has the loss and the gradients of TRL's trainer."""
    gradients = {}

    def record_gradients(*_):
        gradients.update({name: parameter.grad for name, parameter in ours.parameters.items()})
        return 0.0

    ours.optim_step = record_gradients
    loss = plan.objective.step(ours, reference, plan.train.take(None, 0), 0.0)["loss"]
    batch = theirs.data_collator(list(theirs.train_dataset))
    expected = theirs.compute_loss(theirs.model.eval(), batch)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert abs(loss - 0.6931) > 0.005
    names = {
        name.replace(".modules_to_save", "").replace(".default", ""): p for name, p in theirs.model.named_parameters()
    }
    for name, gradient in gradients.items():
        torch.testing.assert_close(gradient, names[name].grad, atol=1e-5, rtol=1e-3)


def trainable(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    return model


def pairs():
    rows = [
        {"prompt": said("user", row["prompt"])} | {key: said("assistant", row[key]) for key in ("chosen", "rejected")}
        for row in PAIRS
    ]
    return datasets.Dataset.from_list(rows)


@pytest.mark.parametrize("pack_tokens", [None, 40])
async def test_sft_has_trls_loss_and_gradients(stage_project, files, tmp_path, pack_tokens):
    stage_project.write(CHATS)
    ours = make_trainer(files, pack_tokens=pack_tokens)
    rows = [
        {"prompt": said("user", row["prompt"]), "completion": said("assistant", row["completion"])} for row in CHATS
    ]
    model = trainable(reference_model(files, ours.snapshot()))
    settings = trl.SFTConfig(str(tmp_path), **QUIET)
    theirs = trl.SFTTrainer(
        model, settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=files.tokenizer
    )
    compare(ours, None, await stage_project.plan("sft", "batch_size=12"), theirs)


@pytest.mark.parametrize("pack_tokens", [None, 40])
async def test_dpo_against_a_reference_that_is_an_adapter(stage_project, files, tmp_path, pack_tokens):
    stage_project.write(PAIRS)
    ours = make_trainer(files, pack_tokens=pack_tokens)
    reference = make_trainer(files, seed=1).snapshot()
    theirs = trl.DPOTrainer(
        trainable(reference_model(files, ours.snapshot())),
        reference_model(files, reference).merge_and_unload(),
        args=trl.DPOConfig(str(tmp_path), beta=0.3, **QUIET),
        train_dataset=pairs(),
        processing_class=files.tokenizer,
    )
    compare(ours, reference, await stage_project.plan("dpo", "batch_size=12", "loss.beta=0.3"), theirs)


async def test_reward_model_whose_end_token_is_its_padding(stage_project, files, tmp_path):
    stage_project.write(PAIRS)
    plan = await stage_project.plan("reward-model", "batch_size=12")
    ours = make_trainer(files, attributes=plan.attributes)
    ours.parameters[HEAD].data.normal_(generator=torch.Generator().manual_seed(0))
    write_peft_folder(tmp_path / "adapter", ours.snapshot(), ours.peft_config)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(files.name, num_labels=1)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    assert safetensors.torch.load(ours.snapshot().data).keys() == peft.get_peft_model_state_dict(model).keys()
    theirs = trl.RewardTrainer(
        model, trl.RewardConfig(str(tmp_path), **QUIET), train_dataset=pairs(), processing_class=files.tokenizer
    )
    compare(ours, None, plan, theirs)
