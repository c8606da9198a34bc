"""The settings of the stages other than reinforcement learning."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from asyncrl.config.env import EnvConfig, JudgeConfig, OtherModel, Sampling
from asyncrl.config.principles import Principles
from asyncrl.config.schema import Advantage, Common, Config, EvalSchedule, Loss, Training
from asyncrl.config.section import Code, Section, Text
from asyncrl.config.services import Rollout


class StageConfig(Training):
    """Of training on data that is there already."""

    stage: str
    data: Text | None = None
    """A [file](data.md), or a folder of them. Default: required."""
    batch_size: PositiveInt = 16
    """Rows in a step; for `offline`, groups. An epoch's last batch may be short."""
    shuffle: bool = True
    """Take them in a new order each epoch."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Tokens after which a sequence is cut. Default: the model's context."""
    prompt_field: Text | None = None
    """The field with the prompt, if it has no [usual name](data.md#fields)."""
    reply_field: Text | None = None
    """The field with the reply, if it has no [usual name](stages.md#sft) or the row has several."""
    image_fields: list[Text] = ["image", "images"]
    """The fields with the prompt's [images](images.md). `[]` reads none."""
    system_prompt: str | None = None
    """For rows that have no system message of their own."""

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if (self.data is None) == (getattr(self, "builder", None) is None):
            raise ValueError("data is not set. Name a file" if self.data is None else "Set data or builder, not both")
        return self


class SupervisedConfig(StageConfig):
    eval_data: Text | None = None
    """Held-out rows, in the same form."""
    held_out: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of the prompts to [hold out](stages.md#held-out-rows) instead. Default: 0.05."""
    eval: EvalSchedule = EvalSchedule()

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.eval_data and self.held_out:
            raise ValueError("eval_data and held_out each choose the held-out rows. Remove one")
        if (self.optimizer.minibatches, self.optimizer.passes) != (1, 1):
            raise ValueError("optimizer.minibatches and passes are for groups. Set batch_size and epochs instead")
        return self


class SftConfig(SupervisedConfig):
    stage: Literal["sft"] = "sft"
    train_on: Literal["all", "last"] = "all"
    """Or `last`: which of the assistant's messages."""
    builder: Code | None = None
    """In place of `data`: a [`SupervisedDatasetBuilder`](stages.md#your-own-data-set), as `"file.py:name"`."""
    options: dict[str, Any] = {}
    """For the builder's constructor."""

    @model_validator(mode="after")
    def _leaves_the_rows_to_a_builder(self) -> Self:
        for key in ("max_length", "held_out", "eval_data", "prompt_field", "reply_field"):
            if self.builder and getattr(self, key):
                raise ValueError(f"{key} has no effect on a builder's batches. Remove it")
        return self


class DpoLoss(Section):
    beta: PositiveFloat = 0.1
    """The higher, the closer to the starting policy it stays."""


class DpoConfig(SupervisedConfig):
    stage: Literal["dpo"] = "dpo"
    loss: DpoLoss = DpoLoss()


class RewardModelConfig(SupervisedConfig):
    stage: Literal["reward-model"] = "reward-model"
    attributes: list[Text] = []
    """The fields with ratings or labels. Default: `rating`, `label`, `score` or `reward`, unless the rows are pairs."""

    @model_validator(mode="after")
    def _reads_as_it_is_served(self) -> Self:
        if self.system_prompt is not None or self.template_args:
            raise ValueError("a reward model is served without system_prompt and template_args. Remove them")
        return self


class OfflineLoss(Loss):
    name: Text = "dro"
    """Or any other [loss](algorithms.md#losses), with its options."""


class OfflineConfig(StageConfig):
    stage: Literal["offline"] = "offline"
    rescore: EnvConfig | None = None
    """A table as for [`asyncrl grade`](commands.md): a `kind` and its options, which scores the replies anew."""
    loss: OfflineLoss = OfflineLoss()
    advantage: Advantage = Advantage()


class WritingConfig(Common):
    """Of a command that writes data for the stages."""

    stage: str
    data: Text
    """A [file](data.md) of prompts, or a folder of them."""
    limit: PositiveInt | None = None
    """Take only the first so many rows."""
    prompt_field: Text | None = None
    """The field with the prompt, if it has no [usual name](data.md#fields)."""
    system_prompt: str | None = None
    """For rows that have no system message of their own."""
    sampling: Sampling = Sampling()
    rollout: Rollout = Rollout()


class FeedbackConfig(WritingConfig):
    stage: Literal["feedback"] = "feedback"
    judge: JudgeConfig | None = None
    """A [judge's table](#judges-and-other-players). Without one, a sheet is written for people."""


class ConstitutionalConfig(WritingConfig):
    stage: Literal["constitutional"] = "constitutional"
    principles: Annotated[Principles, Field(min_length=1)]
    """A file with one on each line, or a list."""
    rounds: PositiveInt = 1
    """Critiques and revisions of a reply, each by another principle."""
    critic: OtherModel | None = None
    """A table with the [keys](#judges-and-other-players) from `model` to `device`. Default: the model that replied."""


AnyConfig: TypeAlias = Config | StageConfig | WritingConfig

STAGES: dict[str, type[AnyConfig]] = {
    schema.model_fields["stage"].default: schema
    for schema in (Config, SftConfig, DpoConfig, RewardModelConfig, OfflineConfig, FeedbackConfig, ConstitutionalConfig)
}
