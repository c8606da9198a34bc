import huggingface_hub
import numpy as np
import pytest
import transformers

from asyncrl.cli.export.command import export
from asyncrl.config.schema import Lora
from asyncrl.runtime.errors import UserError
from asyncrl.store.choosing import of_run
from asyncrl.store.folder import RunFolder
from asyncrl.training.trainer import Trainer
from asyncrl.types import Datum, ModelInput
from benchmarks.harness.runs import Project, loaded_as_its_card_says
from benchmarks.harness.tiny import CPU, reference_logprobs, reference_model, save_model

PROMPT, REPLY = [0, *range(40, 50)], list(range(60, 70))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
async def test_merged_model_and_peft_folder_give_the_learners_logprobs(tmp_path, model_files, architecture):
    files = model_files(architecture)
    project = Project(tmp_path, files.name)
    await project.train("learner.checkpoint_every=1")
    tokens = PROMPT + REPLY
    datum = Datum(
        ModelInput.from_ints(tokens[:-1]), {"target_tokens": np.array(tokens[1:]), "mask": np.ones(len(tokens) - 1)}
    )
    trainer, found = Trainer(files, Lora(rank=4), "float32", CPU, 0), {}
    for which, merge in (("latest", True), ("2", False)):
        export(project.run, folder := tmp_path / which, which, merge, "float32")
        expected = trainer.forward([datum], of_run(RunFolder(project.run), which).adapter)[0][-len(REPLY) :]
        found[which] = reference_logprobs(loaded_as_its_card_says(folder), PROMPT, REPLY).detach()
        assert found[which].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
        assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
        assert (folder / "adapter_config.json").exists() != merge
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == files.tokenizer.chat_template
    for other in (found["2"], reference_logprobs(reference_model(files), PROMPT, REPLY)):
        assert (found["latest"] - other).abs().max() > 0.01


async def test_card_has_the_measured_rewards_and_no_path(project):
    lines = await project.train(project.with_eval, "env.letters.system_prompt=Use letters.")
    export(project.run, project.folder / "out", "latest", False, "float32")
    card = huggingface_hub.ModelCard.load(project.folder / "out/README.md")
    assert card.data.library_name == "peft"
    assert 'dtype="float32"' in card.text
    assert f"| {lines[0]['eval_reward']:.3f} | {lines[-1]['eval_reward']:.3f} |" in card.text
    assert ("Use letters." in card.text, str(project.folder.parent) in card.content) == (True, False)


async def test_nothing_is_overwritten_or_merged_into_another_model(tmp_path):
    project = Project(tmp_path, save_model(tmp_path / "model"))
    await project.train("steps=1")
    save_model(tmp_path / "model", seed=1)
    for target, which, message in (
        ("run", "latest", "there already"),
        ("out", "best", "no best"),
        ("out", "7", "Choose from"),
        ("out", "1", "no longer the model"),
    ):
        with pytest.raises(UserError, match=message):
            export(project.run, tmp_path / target, which, True, "float32")
    assert not list(tmp_path.glob("*out*"))
