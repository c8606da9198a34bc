import json

from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import read_peft_folder


async def test_trimmed_run_keeps_fates_rewards_and_all_that_a_damaged_checkpoint_needs(project, caplog):
    settings = "steps=20", "learner.checkpoint_every=4", "keep.groups_mb=0"
    lines = await project.train(*settings)
    weights = project.weights()
    oldest = Checkpoints(project.run / "checkpoints").steps()[0]
    assert len(lines) == 20
    assert oldest > 0
    for each in project.rollouts():
        assert len(each["rewards"]) == 4
        assert bool(each["text"]) == bool(each["problem"]) == (each["step"] > oldest)
    for checkpoint in sorted((project.run / "checkpoints").iterdir())[1:]:
        checkpoint.write_bytes(checkpoint.read_bytes()[:-1])
    await project.train(*settings, workers=0)
    assert project.weights() == weights
    assert "is damaged" in caplog.text


async def test_best_evaluated_adapter_is_kept_until_the_evaluation_changes(project):
    def best(folder):
        return json.loads((folder / "evaluation.json").read_text())

    project.write_code("""
def reward(completion, problem):
    letters = sum(character.isascii() and character.isalpha() for character in completion)
    return letters if problem["n"] >= 0 else -abs(letters - 3)
""")
    lines = await project.train("steps=16", "group_size=8", project.with_eval, "eval.every=2")
    top = max(line["eval_reward"] for line in lines if "eval_reward" in line)
    kept = best(project.run / "best")
    assert kept["eval_reward"] == lines[kept["step"]]["eval_reward"] == top
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        (version,) = ledger.versions([kept["eval_version"]]).values()
    assert read_peft_folder(project.run / "best").checksum == version.checksum
    await project.train("steps=17", project.with_eval, "eval.limit=2")
    assert (best(project.run / "best")["step"], best(project.run / "set-aside/best")) == (17, kept)
