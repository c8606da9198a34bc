import huggingface_hub
import numpy as np
import pytest
import transformers

from asyncrl.cli.export.command import export
from asyncrl.config.schema import Lora
from asyncrl.runtime.errors import UserError
from asyncrl.session.choosing import of_run
from asyncrl.store.folder import RunFolder
from asyncrl.training.trainer import Trainer
from asyncrl.types import Datum, ModelInput
from benchmarks.harness.runs import Project, loaded_as_its_card_says
from benchmarks.harness.tiny import CPU, reference_logprobs, reference_model, save_model

PROMPT = [0, *range(40, 50)]
REPLY = list(range(60, 70))


def learners_logprobs(files, run, which):
    """Returns the logprobs of `REPLY` that the trainer gives with one of the run's adapters."""
    tokens = PROMPT + REPLY
    inputs = {"target_tokens": np.array(tokens[1:]), "mask": np.ones(len(tokens) - 1)}
    datum = Datum(ModelInput.from_ints(tokens[:-1]), inputs)
    adapter = of_run(RunFolder(run), which).adapter
    trainer = Trainer(files, Lora(rank=4), "float32", CPU, 0)
    (logprobs,) = trainer.forward([datum], adapter)
    return logprobs[-len(REPLY) :]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
async def test_merged_model_and_peft_folder_give_the_learners_logprobs(tmp_path, model_files, architecture):
    files = model_files(architecture)
    project = Project(tmp_path, files.name)
    await project.train("learner.checkpoint_every=1")

    logprobs = {}
    for which, merge in (("latest", True), ("2", False)):
        folder = tmp_path / which
        export(project.run, folder, which, merge, "float32")
        model = loaded_as_its_card_says(folder)
        logprobs[which] = reference_logprobs(model, PROMPT, REPLY).detach()
        expected = learners_logprobs(files, project.run, which)
        assert logprobs[which].tolist() == pytest.approx(expected.tolist(), abs=1e-4)

    # The comparison means something only if other weights give other logprobs.
    base_logprobs = reference_logprobs(reference_model(files), PROMPT, REPLY)
    for other in (logprobs["2"], base_logprobs):
        assert (logprobs["latest"] - other).abs().max() > 0.01


@pytest.mark.parametrize("merge", [True, False], ids=["merged", "peft"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
async def test_folder_has_the_right_files_with_equal_permissions(tmp_path, model_files, architecture, merge):
    files = model_files(architecture)
    project = Project(tmp_path, files.name)
    await project.train("steps=1")
    folder = tmp_path / "out"

    export(project.run, folder, "latest", merge, "float32")

    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    assert (folder / "adapter_config.json").exists() != merge
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == files.tokenizer.chat_template


async def test_card_has_the_measured_rewards_and_no_path(project):
    lines = await project.train(project.with_eval, "env.letters.system_prompt=Use letters.")

    export(project.run, project.folder / "out", "latest", False, "float32")

    card = huggingface_hub.ModelCard.load(project.folder / "out/README.md")
    assert card.data.library_name == "peft"
    assert 'dtype="float32"' in card.text
    assert f"| {lines[0]['eval_reward']:.3f} | {lines[-1]['eval_reward']:.3f} |" in card.text
    assert "Use letters." in card.text
    assert str(project.folder.parent) not in card.content


@pytest.mark.parametrize(
    ("target", "which", "cause"),
    [("run", "latest", "there already"), ("out", "best", "no best"), ("out", "7", "Choose from")],
)
async def test_existing_folder_or_missing_adapter_is_refused_and_nothing_is_written(project, target, which, cause):
    await project.train("steps=1")
    with pytest.raises(UserError, match=cause):
        export(project.run, project.folder / target, which, True, "float32")
    assert not list(project.folder.glob("*out*"))


async def test_adapter_is_not_merged_into_a_model_that_has_changed(tmp_path):
    project = Project(tmp_path, save_model(tmp_path / "model"))
    await project.train("steps=1")
    save_model(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match="no longer the model"):
        export(project.run, tmp_path / "out", "1", True, "float32")
    assert not list(tmp_path.glob("*out*"))
