"""Whether a finished run lost or doubled anything."""

from collections import Counter

from asyncrl.algorithms.update import StepSettings, update
from asyncrl.models.files import ModelFiles
from asyncrl.store.ledger import Ledger
from asyncrl.training.trainer import Trainer
from tests.tiny import CPU


def replay(project, spoil=lambda step, groups: groups, trainer=None):
    """The adapter that the recorded steps give, from the start."""
    config = project.load()
    trainer = trainer or Trainer(ModelFiles(config.model), config.lora, "float32", CPU, config.seed)
    start = trainer.snapshot()
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        for step in range(1, ledger.last_recorded_step() + 1):
            entries, settings = ledger.recorded_step(step)
            groups = spoil(step, [entry.group for entry in entries])
            update(trainer, groups, StepSettings.model_validate_json(settings), start)
    return trainer.snapshot().data


def audit(project, problems):
    """Of one epoch, over rows whose "n" counts from 0."""
    rollouts, lines = project.rollouts(), [line for line in project.metrics() if line["step"]]
    assert sorted(each["problem"]["n"] for each in rollouts) == list(range(problems))
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    fates = Counter(each["fate"] for each in rollouts)
    assert sum(line["trained"] for line in lines) == fates["trained"]
    with_signal = sum(line["trained"] > 0 for line in lines)
    assert with_signal >= 0.9 * len(lines)
    assert replay(project) == project.weights()
    middle = next(line["step"] for line in lines[len(lines) // 2 :] if line["trained"] == 2)
    assert replay(project, lambda step, groups: groups[1:] if step == middle else groups) != project.weights()
    assert replay(project, lambda step, groups: groups + groups[:1] if step == middle else groups) != project.weights()
    assert not any("Traceback" in log.read_text() for log in project.folder.glob("log"))
    return f"{len(lines)} steps, {with_signal} with signal; fates {dict(fates)}. The replay is equal bit for bit."
