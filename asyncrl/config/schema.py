"""The config of an RL run, and the tables that it shares with the other stages.

docs/config.md is generated from the fields of this package and the docstrings under them. Run folders hold checksums of
dumped configs, so a field's name, default and position are part of the stored format.
"""

from collections.abc import Mapping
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
from asyncrl.config.presets import expand_preset
from asyncrl.config.rules import Guard, Stop
from asyncrl.config.section import Beta, EnvName, OpenSection, Section, Text
from asyncrl.config.services import Keep, Learner, Rollout, Tracking
from asyncrl.config.teacher import Teacher
from asyncrl.runtime.errors import suggestion

_MAX_WINDOW = 1 << 16


class Lora(Section):
    """The `[lora]` table: the shape of the adapter that is trained."""

    rank: PositiveInt = 32
    """The adapter's rank."""
    alpha: PositiveFloat = 32.0
    """The adapter's output is scaled by alpha / rank."""
    targets: list[Text] = []
    """The names of the linear layers to adapt, such as `["q_proj", "v_proj"]`. `"experts"` stands for the routed
    experts of a mixture. An empty list means the experts and every linear layer, except routers, the output layer and
    [a few in some families](models.md#families)."""
    expert_rank: PositiveInt | Annotated[dict[Text, PositiveInt], Field(min_length=1)] | None = None
    """The rank of each expert's own adapter. By default it is `rank` divided by the number of experts that a token
    uses. A table such as `{down_proj = 8}` gives the rank of each matrix, and leaves the others without an adapter."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_lora_variants(cls, table: Any) -> Any:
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
    """The `[optimizer]` table: Adam's settings, and how many updates a step makes."""

    learning_rate: NonNegativeFloat = 4e-5
    """Adam's learning rate, at the peak of the schedule."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`constant`, `linear` or `cosine`. The last two decay to zero at the end of the run."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises from zero."""
    beta1: Beta = 0.9
    """Adam's decay rate for the mean of the gradient."""
    beta2: Beta = 0.95
    """Adam's decay rate for the mean of the squared gradient."""
    eps: PositiveFloat = 1e-12
    """The constant that Adam adds to its denominator. It must be far below the gradient, which on long replies is about
    1e-8."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, as in AdamW."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    minibatches: PositiveInt = 1
    """The number of updates in one pass. Each update trains on a share of the step's groups."""
    passes: PositiveInt = 1
    """The number of passes over a step's groups."""


class Loss(OpenSection):
    """The `[loss]` table. Keys that are not declared here are options of the named loss."""

    name: Text = "cispo"
    """The policy loss: `cispo`, `ppo`, `decoupled_ppo`, `importance_sampling`, `gspo` or `dro`. It may also be a
    [preset](algorithms.md#presets): `grpo`, `dr_grpo`, `dapo` or `rloo`."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of a KL penalty for moving away from the starting policy."""
    penalize_all_groups: bool = True
    """Whether the KL penalty, and `dro`'s, also apply to groups without signal."""
    average: Literal["tokens", "episodes", "constant"] = "tokens"
    """What the loss is [a mean over](algorithms.md#normalisation): `tokens`, `episodes` or `constant`."""

    @model_validator(mode="after")
    def _check_average(self) -> Self:
        if self.average != "tokens" and self.name in ("gspo", "dro"):
            raise ValueError(f"{self.name} has its own normalisation, so it takes no average. Remove it")
        return self


class TrustRegion(Section):
    """The `[trust_region]` table: how the learner limits what it takes from stale samples."""

    m2_threshold: NonNegativeFloat | None = None
    """[M2PO's](algorithms.md#the-trust-region) bound on the mean squared log-ratio. 0 turns its mask off. Default: 0.04
    for `cispo` and `importance_sampling`, and 0 for the losses that have a trust region of their own."""


class Advantage(Section):
    """The `[advantage]` table: how a group's rewards become advantages."""

    scale: bool = False
    """Whether advantages are divided by the standard deviation of the group's rewards."""
    leave_one_out: bool = False
    """Whether an episode's baseline is the mean reward of the other episodes, without its own."""
    best_of_n: bool = False
    """Whether to train only on each group's best episode."""
    scale_eps: NonNegativeFloat = 1e-4
    """With `scale`, this is added to the standard deviation, so that rewards which differ only by rounding give
    advantages near zero."""

    @model_validator(mode="after")
    def _check_best_of_n(self) -> Self:
        if self.best_of_n and (self.scale or self.leave_one_out):
            raise ValueError("best_of_n has no baseline to scale or leave out of. Remove the others")
        return self


class Curriculum(Section):
    """The `[curriculum]` table: problems that are unlikely to give a signal are drawn less often."""

    envs: Annotated[list[EnvName], Field(min_length=1)] | None = None
    """The environments that have a [curriculum](algorithms.md#curricula). Default: all."""
    pass_at: float = 1.0
    """An episode passes if its reward is at least this."""
    longest_wait: Annotated[int, Field(ge=1, le=1000)] = 32
    """Every problem is drawn again after at most this many epochs."""


class EvalSchedule(Section):
    """The `[eval]` table of a supervised stage: when to evaluate, and on how much."""

    every: NonNegativeInt = 50
    """The number of steps between evaluations. A run also evaluates at its start and its end, and with 0 it does so
    only then."""
    limit: NonNegativeInt | None = None
    """Evaluate on only this many held-out problems of each environment, from the first. 0 turns evaluation off."""


class Eval(EvalSchedule):
    """The `[eval]` table of an RL run."""

    temperature: NonNegativeFloat = 0.0
    """The sampling temperature in evaluations, where 0 is greedy. Each held-out row is played once."""


class Common(Section):
    """The top-level settings that every command with a config takes."""

    model: Text
    """A hub name, or a folder from `save_pretrained` with safetensors weights. Remote code is never run. A gated model
    needs `HF_TOKEN`. A cached model is used without asking the hub."""
    revision: Text | None = None
    """A branch, tag or commit of a hub model. The run records the commit, and its workers download that one."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of sampling and training: `"bfloat16"` or `"float32"`. `auto` means bfloat16 on a GPU that supports
    it, and [on some CPUs](scaling.md#speed-on-a-cpu). The adapter and Adam's state are always float32."""
    adapter: Text | None = None
    """A run folder or a PEFT folder whose adapter this run [starts from](stages.md#one-stage-after-another)."""
    run_dir: Text
    """The [run folder](formats.md#the-run-folder). Default: `runs/` and the config's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed for the adapter's initial weights, the order of the data and sampling. Two runs with one seed still
    differ if sampling overlaps training."""
    template_args: dict[str, Any] = {}
    """Arguments for the chat template, such as `{enable_thinking = false}`."""
    image_args: dict[str, Any] = {}
    """Settings for the model's [image processor](data.md#the-cost-of-images), such as `{do_image_splitting =
    false}`."""

    def resolved(self) -> dict[str, Any]:
        """Returns every setting, defaults included, as plain data that validates to the same config."""
        return self.model_dump(mode="json", exclude_none=True)

    def flattened(self) -> dict[str, Any]:
        """Returns the resolved settings under dotted keys, such as `optimizer.learning_rate`."""
        return _flatten(self.resolved())


class Training(Common):
    """The settings that RL shares with every other stage that trains an adapter."""

    steps: PositiveInt | None = None
    """Stop after this many steps."""
    epochs: PositiveInt | None = None
    """Stop after this many passes over each environment's problems. If `steps` is also set, the run ends at whichever
    comes first. With neither, it goes on until you stop it."""
    lora: Lora = Lora()
    optimizer: Optimizer = Optimizer()
    keep: Keep = Keep()
    tracking: Tracking = Tracking()
    learner: Learner = Learner()

    @model_validator(mode="after")
    def _check_keep_every(self) -> Self:
        if self.keep.every and self.keep.every % self.learner.checkpoint_every:
            raise ValueError("keep.every must be a multiple of learner.checkpoint_every. Change one of them")
        return self


class Config(Training):
    """The whole config of a reinforcement learning run."""

    stage: Literal["rl"] = "rl"
    """The command that the file is for: `rl`, or [another stage](stages.md). You may leave it out."""
    groups_per_step: PositiveInt = 8
    """The number of problems in one step. Each problem gives one group of episodes."""
    group_size: Annotated[int, Field(ge=1, le=4096)] = 8
    """The number of episodes of each problem, from 2 to 4096. They are compared with one another. Prompts that only a
    teacher scores may have 1."""
    max_lag: NonNegativeInt = 2
    """How many steps sampling may run ahead of training. 0 is on-policy. See [lag](algorithms.md#lag)."""
    max_age: NonNegativeInt | None = None
    """A group that is more than this many steps old when it arrives is dropped, and its problem is leased again.
    Default: 8 × (`max_lag` + 1)."""
    refill: bool = False
    """Whether to replace each group that has no signal, so that every step trains on `groups_per_step` groups that have
    one. This is also called dynamic sampling."""
    env: Annotated[dict[EnvName, EnvConfig], Field(min_length=1)]
    loss: Loss = Loss()
    advantage: Advantage = Advantage()
    sampling: Sampling = Sampling()
    eval: Eval = Eval()
    rollout: Rollout = Rollout()
    stop: Stop | None = None
    guard: Guard | None = None
    trust_region: TrustRegion = TrustRegion()
    teacher: dict[EnvName, Teacher] | None = None
    curriculum: Curriculum | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_preset(cls, tree: Any) -> Any:
        return expand_preset(tree) if isinstance(tree, dict) else tree

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.optimizer.schedule != "constant" and self.steps is None and not self.data_ends:
            advice = "Set steps" if self.follows else "Set steps or epochs"
            raise ValueError(f'optimizer.schedule = "{self.optimizer.schedule}" needs an end. {advice}')
        if self.optimizer.minibatches > self.groups_per_step:
            raise ValueError("optimizer.minibatches is more than groups_per_step, and a group is not split. Lower it")
        if self.window > _MAX_WINDOW:
            raise ValueError(
                f"max_lag and groups_per_step would put {self.window} problems in flight, and the most is "
                f"{_MAX_WINDOW}. Lower one of them"
            )
        if self.max_age is not None and self.max_age < self.max_lag:
            raise ValueError("max_age is below max_lag, so ordinary groups would be dropped. Raise max_age")
        if self.trust_region.m2_threshold and self.loss.name == "gspo":
            raise ValueError("trust_region.m2_threshold masks tokens, and gspo clips whole sequences. Remove one")
        return self

    @model_validator(mode="after")
    def _check_relay(self) -> Self:
        if self.rollout.weights_url and not self.learner.weights_port:
            raise ValueError("rollout.weights_url has nothing behind it. Set learner.weights_port")
        return self

    @model_validator(mode="after")
    def _check_env_names(self) -> Self:
        lists = {f"teacher.{name}.envs": teacher.envs for name, teacher in self.teachers.items()}
        lists["curriculum.envs"] = self.curriculum.envs if self.curriculum else None
        for key, names in lists.items():
            for name in names or ():
                if name not in self.env:
                    advice = suggestion(name, self.env).removesuffix(".")
                    raise ValueError(f"{key} names {name}, and there is no env.{name}. {advice}")
        return self

    @model_validator(mode="after")
    def _check_prompts_have_teachers(self) -> Self:
        for name, env in self.env.items():
            if env.kind == "prompts" and not self.teachers_of(name):
                raise ValueError(f'env.{name} has kind = "prompts", which gives no reward. Add a [teacher.NAME] for it')
            if self.group_size == 1 and env.kind != "prompts" and env.weight:
                raise ValueError(
                    f'group_size = 1 leaves a reward nothing to compare with, and env.{name}.kind is "{env.kind}", '
                    'not "prompts". Set 2 or more'
                )
        return self

    @model_validator(mode="after")
    def _check_something_is_learnt(self) -> Self:
        """Adam scales even a gradient of rounding errors up to full steps, so such a run would only drift."""
        trained_envs = [name for name, env in self.env.items() if env.weight]
        for name in trained_envs:
            if self.sampling_for(name).top_k == 1:
                raise ValueError("sampling.top_k = 1 is greedy, which gives no gradient. Raise it")
        has_reward = any(self.env[name].kind != "prompts" for name in trained_envs)
        is_base = [
            each.model in ("base", self.model) and not (each.hint_field or each.revision)
            for each in self.teachers.values()
        ]
        if is_base and all(is_base) and not (has_reward or self.adapter):
            key = f"teacher.{min(self.teachers)}.hint_field"
            raise ValueError(f"the teacher is the policy that the run starts from, so it can teach nothing. Set {key}")
        return self

    @model_validator(mode="after")
    def _check_curriculum(self) -> Self:
        for name, env in self.env.items():
            conflicts = {
                "follow, so its problems do not come round again": env.follow,
                "solved_at, which also skips problems": env.solved_at is not None,
                "a teacher, so each of its groups has a signal": bool(self.teachers_of(name)),
            }
            for conflict, applies in conflicts.items():
                if applies and self.curriculum_of(name):
                    raise ValueError(f"env.{name} has {conflict}. Leave it out of curriculum.envs")
        return self

    @property
    def teachers(self) -> dict[str, Teacher]:
        return self.teacher or {}

    def teachers_of(self, env: str) -> dict[str, Teacher]:
        """Returns the teachers of one environment, by name."""
        return {name: teacher for name, teacher in self.teachers.items() if teacher.teaches(env)}

    def curriculum_of(self, env: str) -> Curriculum | None:
        return self.curriculum if self.curriculum and env in (self.curriculum.envs or self.env) else None

    @property
    def follows(self) -> bool:
        """Whether any environment takes up rows that are added during the run."""
        return any(env.follow for env in self.env.values())

    @property
    def data_ends(self) -> bool:
        """Whether the run ends by running out of problems."""
        return self.epochs is not None and not self.follows

    @property
    def window(self) -> int:
        """The most problems that may be in flight at once."""
        return (self.max_lag + 1) * self.groups_per_step

    @property
    def age_limit(self) -> int:
        """The value of `max_age`, or its default."""
        return 8 * (self.max_lag + 1) if self.max_age is None else self.max_age

    @property
    def longest_timeout(self) -> float:
        return max(env.timeout for env in self.env.values())

    def sampling_for(self, env: str) -> Sampling:
        """Returns `[sampling]` with the keys that this environment sets laid over it."""
        overrides = self.env[env].sampling.model_dump(exclude_unset=True)
        return self.sampling.model_copy(update=overrides)

    def resolved(self) -> dict[str, Any]:
        tree = super().resolved()
        for name, table in tree["env"].items():
            # Keys that the environment does not set must go on following [sampling].
            table["sampling"] = self.env[name].sampling.model_dump(exclude_unset=True)
        return tree


class EngineSettings(Protocol):
    """The part of a `Config` that an inference engine reads."""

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


def _flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tables.items():
        if isinstance(value, dict):
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat
