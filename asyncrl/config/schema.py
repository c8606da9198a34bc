"""A run's settings. docs/config.md is generated from the fields and their docstrings, here and in its tables."""

from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from asyncrl.config.env import EnvConfig, Sampling
from asyncrl.config.section import Beta, EnvName, OpenSection, Section, Text
from asyncrl.config.services import Keep, Learner, Rollout, Tracking


class Lora(Section):
    rank: PositiveInt = 32
    """The adapter's rank."""
    alpha: PositiveFloat = 32.0
    """The adapter is scaled by alpha / rank."""
    targets: list[Text] = []
    """Names of linear layers, such as `["q_proj", "v_proj"]`. Empty is all of them but the output layer."""

    @model_validator(mode="before")
    @classmethod
    def _plain_lora(cls, table: Any) -> Any:
        for key in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern"):
            if isinstance(table, dict) and key in table:
                instead = ", and multiply lora.alpha by the square root of the rank" if key == "use_rslora" else ""
                raise ValueError(
                    f"SGLang scales every layer by alpha / rank, so with {key} it would sample other weights than "
                    f"are trained. Remove it{instead}"
                )
        return table

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Optimizer(Section):
    learning_rate: NonNegativeFloat = 4e-5
    """Adam's, at its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Or `linear` or `cosine`, which decay to zero at the run's end."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from zero."""
    beta1: Beta = 0.9
    """Adam's decay of the mean gradient."""
    beta2: Beta = 0.95
    """Adam's decay of the squared gradient."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled, as in AdamW."""
    max_grad_norm: NonNegativeFloat = 1.0
    """0 turns clipping off."""
    minibatches: PositiveInt = 1
    """Updates in a pass, each on a share of the step's groups."""
    passes: PositiveInt = 1
    """Passes over a step's groups."""


class Loss(OpenSection):
    name: Text = "cispo"
    """Or `ppo`, `decoupled_ppo`, `importance_sampling`, `gspo`, `dro`."""
    kl_coef: NonNegativeFloat = 0.0
    """A penalty on moving away from the starting policy."""


class Advantage(Section):
    scale: bool = False
    """Divide by the group's standard deviation."""
    leave_one_out: bool = False
    """Compare an episode with the mean of the others."""
    best_of_n: bool = False
    """Train only on each group's best episode."""

    @model_validator(mode="after")
    def _is_one_way(self) -> Self:
        if self.best_of_n and (self.scale or self.leave_one_out):
            raise ValueError("best_of_n has no baseline to scale or leave out of. Remove the others")
        return self


class EvalSchedule(Section):
    every: NonNegativeInt = 50
    """Steps between evaluations. There is also one at the start and one at the end; 0 leaves only those."""
    limit: NonNegativeInt | None = None
    """Use only the first so many held-out problems of each environment. 0 turns evaluation off."""


class Eval(EvalSchedule):
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. A held-out row is played once."""


class Common(Section):
    """What every command with a config and a model takes."""

    model: Text
    """A hub name, or a folder from `save_pretrained` with safetensors weights. Remote code is never run. A gated model
    needs `HF_TOKEN`. What is in the cache is used without asking the hub."""
    revision: Text | None = None
    """A branch, tag or commit of a hub model. The run records the commit, and its workers download that one."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """`"bfloat16"` or `"float32"`, for sampling and training. `auto` is bfloat16 on a GPU that has it, and float32 on a
    CPU: most CPUs only emulate bfloat16. The adapter and Adam are always float32."""
    adapter: Text | None = None
    """A run's folder or a PEFT folder to [start from](stages.md#one-stage-after-another)."""
    run_dir: Text
    """The [run folder](formats.md#the-run-folder). Default: `runs/` and the config's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """For the adapter's start, the data's order and sampling. Overlap makes two runs with one seed differ."""
    template_args: dict[str, Any] = {}
    """Passed to the chat template, such as `{enable_thinking = false}`."""
    image_args: dict[str, Any] = {}
    """Settings of the model's [image processor](images.md#cost), such as `{do_image_splitting = false}`."""

    def resolved(self) -> dict[str, Any]:
        """The settings spelled out, as plain data that validates to the same run."""
        return self.model_dump(mode="json", exclude_none=True)


class Training(Common):
    steps: PositiveInt | None = None
    """Stop after this many steps."""
    epochs: PositiveInt | None = None
    """Stop after this many passes over each environment's problems. With both, the earlier end holds; with neither, the
    run goes on until stopped."""
    lora: Lora = Lora()
    optimizer: Optimizer = Optimizer()
    keep: Keep = Keep()
    tracking: Tracking = Tracking()
    learner: Learner = Learner()

    @model_validator(mode="after")
    def _keeps_what_is_written(self) -> Self:
        if self.keep.every and self.keep.every % self.learner.checkpoint_every:
            raise ValueError("keep.every must be a multiple of learner.checkpoint_every. Change one of them")
        return self


class Config(Training):
    """Of reinforcement learning."""

    stage: Literal["rl"] = "rl"
    """The command that the file is for: `rl`, or [another stage](stages.md). It may be left out."""
    groups_per_step: PositiveInt = 8
    """Problems in a step."""
    group_size: Annotated[int, Field(ge=2, le=4096)] = 8
    """Episodes of each problem, which are compared with one another. From 2 to 4096."""
    max_lag: NonNegativeInt = 2
    """Steps that sampling may run ahead of training. 0 is on-policy. See [lag](algorithms.md#lag)."""
    max_age: NonNegativeInt | None = None
    """A group that arrives more steps old than this is dropped, and its problem is leased again. Default: 8 ×
    (`max_lag` + 1)."""
    refill: bool = False
    """Replace each group that has no signal, so that every step has `groups_per_step` that do."""
    env: Annotated[dict[EnvName, EnvConfig], Field(min_length=1)]
    loss: Loss = Loss()
    advantage: Advantage = Advantage()
    sampling: Sampling = Sampling()
    eval: Eval = Eval()
    rollout: Rollout = Rollout()

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.optimizer.schedule != "constant" and self.steps is None and not self.data_ends:
            advice = "Set steps" if self.follows else "Set steps or epochs"
            raise ValueError(f'optimizer.schedule = "{self.optimizer.schedule}" needs an end. {advice}')
        if self.optimizer.minibatches > self.groups_per_step:
            raise ValueError("optimizer.minibatches is more than groups_per_step, and a group is not split. Lower it")
        if self.max_age is not None and self.max_age < self.max_lag:
            raise ValueError("max_age is below max_lag, so ordinary groups would be dropped. Raise max_age")
        return self

    @property
    def follows(self) -> bool:
        return any(env.follow for env in self.env.values())

    @property
    def data_ends(self) -> bool:
        return self.epochs is not None and not self.follows

    @property
    def window(self) -> int:
        """How many problems may be in flight."""
        return (self.max_lag + 1) * self.groups_per_step

    @property
    def age_limit(self) -> int:
        return 8 * (self.max_lag + 1) if self.max_age is None else self.max_age

    @property
    def longest_timeout(self) -> float:
        return max(env.timeout for env in self.env.values())

    def sampling_for(self, env: str) -> Sampling:
        return self.sampling.model_copy(update=self.env[env].sampling.model_dump(exclude_unset=True))

    def resolved(self) -> dict[str, Any]:
        tree = super().resolved()
        for name, table in tree["env"].items():
            table["sampling"] = self.env[name].sampling.model_dump(exclude_unset=True)  # the rest follow [sampling]
        return tree


class EngineSettings(Protocol):
    """What an engine reads of a `Config`."""

    @property
    def model(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def lora(self) -> Lora: ...
    @property
    def rollout(self) -> Rollout: ...
    @property
    def max_lag(self) -> int: ...
    @property
    def longest_timeout(self) -> float: ...
