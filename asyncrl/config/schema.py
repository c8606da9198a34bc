"""Every setting, with its default. docs/config.md explains them, and a test holds the two together."""

import re
import shlex
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(advice)
        return value

    return AfterValidator(check)


def _address(value: str) -> str:
    match = re.fullmatch(r"tcp://[^\s/]+:(\d+|\*)", value)
    if not match or (match[1] != "*" and not 0 < int(match[1]) < 65536):
        raise ValueError("write it as tcp://HOST:PORT, such as tcp://127.0.0.1:5555")
    return value


def _words(value: str) -> str:
    for word in shlex.split(value):
        if (flag := word.partition("=")[0]) in ("--host", "--port", "--api-key", "--admin-api-key", "--config"):
            raise ValueError(f"the worker sets {flag} itself. Remove it, or run your own server and set rollout.url")
    return value.strip()


Text = Annotated[str, Field(min_length=1)]
Address = Annotated[str, AfterValidator(_address)]
Words = Annotated[str, AfterValidator(_words)]
Url = Annotated[str, _matching(r"https?://[^\s@/?#]+(/[^\s?#]*)?", "write it as http://HOST:PORT, with no key in it")]
EnvName = Annotated[str, _matching(r"[A-Za-z0-9_-]+", "name an environment with letters, digits, _ and -")]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "give a variable's name, never its value")]
Code = Annotated[str, _matching(r".+:\w+", 'write it as "file.py:name" or "package.module:name"')]
Device = Literal["auto", "cpu", "cuda"]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and not {bool, Any} & {annotation, *get_args(annotation)}:
            raise ValueError("it does not take true or false")
        return value


class OpenSection(Section):
    """A table whose other keys are options that the function or class it names declares."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Sampling(Section):
    max_tokens: PositiveInt = 256
    temperature: PositiveFloat = 1.0
    stop: list[Text] = []
    max_turns: PositiveInt | None = None
    episode_tokens: PositiveInt | None = None
    history: Literal["exact", "template"] = "exact"

    @model_validator(mode="before")
    @classmethod
    def _whole_vocabulary(cls, table: Any) -> Any:
        for key in ("top_p", "top_k", "min_p", "repetition_penalty"):
            if isinstance(table, dict) and key in table:
                raise ValueError(
                    f"{key} would sample from another distribution than the learner trains, which biases the "
                    "gradient. Remove it, and lower the temperature for less variety"
                )
        return table


class OtherModel(Section):
    """A language model that is not trained: at an endpoint, or else on the worker."""

    model: Text | None = None
    url: Url | None = None
    secret: Variable | None = None
    args: dict[str, Any] = {}
    max_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    concurrency: PositiveInt = 16
    requests_per_minute: PositiveFloat | None = None
    timeout: PositiveFloat = 120.0
    attempts: PositiveInt = 5
    device: Device = "auto"

    @model_validator(mode="after")
    def _is_somewhere(self) -> Self:
        if not (self.url or self.model):
            raise ValueError("it names no model. Set model, or url")
        self._refuse_unless(self.url, "an endpoint's url", "secret", "args", "requests_per_minute")
        return self

    def _refuse_unless(self, given: object, needed: str, *keys: str) -> None:
        for key in keys:
            if getattr(self, key) and not given:
                raise ValueError(f"{key} has no effect without {needed}. Remove it")


class JudgeConfig(OtherModel):
    function: Code | None = None
    classifier: Text | None = None
    label: Text | None = None
    reads: Literal["reply", "pair", "chat"] | None = None
    rubric: Text | None = None
    principles: list[Text] = []
    reference_field: Text | None = None

    @model_validator(mode="after")
    def _is_somewhere(self) -> Self:
        if sum(map(bool, (self.function, self.classifier, self.url or self.model))) != 1:
            raise ValueError("set one of function, classifier, model and url (which may come with model)")
        endpoints = "secret", "args", "requests_per_minute", "max_tokens", "temperature"
        self._refuse_unless(self.url, "an endpoint's url", *endpoints)
        self._refuse_unless(self.classifier, "a classifier", "label", "reads")
        self._refuse_unless(not self.classifier, "a judge that reads instructions", "rubric", "principles")
        self._refuse_unless(self.url or self.model, "a language model", "reference_field")
        return self


class EnvConfig(OpenSection):
    kind: Text
    data: Text | None = None
    eval_data: Text | None = None
    weight: PositiveFloat = 1.0
    shuffle: bool = True
    follow: bool = False
    solved_at: float | None = None
    prompt_field: Text | None = None
    system_prompt: str | None = None
    rewards: dict[str, float] = {}
    truncation: Literal["grade", "zero", "exclude", "penalty"] = "grade"
    timeout: PositiveFloat = 3600.0
    concurrency: PositiveInt | None = None
    graders: PositiveInt | None = None
    grader_timeout: PositiveFloat | None = None
    secrets: list[Variable] = []
    sampling: Sampling = Sampling()
    tools: list[Text] = []
    judge: JudgeConfig | None = None
    opponents: Annotated[list[Text], Field(min_length=1)] = ["self"]
    eval_opponents: list[Text] = []
    seats: dict[str, Text] = {}
    players: dict[EnvName, OtherModel] = {}

    @property
    def named_code(self) -> list[str]:
        """The user's functions that it names beside its kind."""
        judge = [self.judge.function or ""] if self.judge else []
        names = [*self.tools, *judge, *self.opponents, *self.eval_opponents, *self.seats.values()]
        return sorted({name for name in names if ":" in name})

    @property
    def all_secrets(self) -> list[str]:
        return [*self.secrets, *(each.secret for each in (self.judge, *self.players.values()) if each and each.secret)]

    @model_validator(mode="after")
    def _players_have_their_own_names(self) -> Self:
        for name in self.players.keys() & {"self", "base"}:
            raise ValueError(f'"{name}" is a player already. Give players.{name} another name')
        return self

    @model_validator(mode="after")
    def _rests_need_passes(self) -> Self:
        if self.follow and self.solved_at is not None:
            raise ValueError("solved_at is for problems that come round again, and follow for new ones. Remove one")
        return self


class Lora(Section):
    rank: PositiveInt = 32
    alpha: PositiveFloat = 32.0
    targets: list[Text] = []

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
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    minibatches: PositiveInt = 1
    passes: PositiveInt = 1


class Loss(OpenSection):
    name: Text = "cispo"
    kl_coef: NonNegativeFloat = 0.0


class Advantage(Section):
    scale: bool = False
    leave_one_out: bool = False


class Eval(Section):
    every: NonNegativeInt = 50
    limit: NonNegativeInt | None = None
    temperature: NonNegativeFloat = 0.0


def _at_least(least: int) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value != "all" and not (type(value) is int and value >= least):
            raise ValueError(f'it should be a whole number from {least} up, or "all"')
        return value

    return BeforeValidator(check)


class Keep(Section):
    checkpoints: Annotated[int | Literal["all"], _at_least(2)] = 3
    every: PositiveInt | None = None
    groups_mb: Annotated[int | Literal["all"], _at_least(0)] = 1000
    log_mb: Annotated[int | Literal["all"], _at_least(1)] = 20

    def for_good(self, step: int) -> bool:
        """Whether the step's checkpoint is never removed."""
        return self.checkpoints == "all" or (self.every is not None and step % self.every == 0)


class Placed(Section):
    """Where a process computes."""

    device: Device = "auto"
    gpus: list[NonNegativeInt] = []
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None


class Learner(Placed):
    gpus: Annotated[list[NonNegativeInt], Field(max_length=1)] = []
    listen: Address | None = None
    key: Text | None = None
    pack_tokens: PositiveInt | None = None
    checkpoint_every: PositiveInt = 10
    probe_every: PositiveInt = 10
    lease_timeout: Annotated[float, Field(ge=3)] = 60.0
    max_failures: PositiveInt = 32


class SGLang(Section):
    command: Words = ""
    args: Words = ""
    tensor_parallel: PositiveInt = 1
    segment_tokens: NonNegativeInt = 0
    start_timeout: PositiveFloat = 1200.0
    stall_timeout: Annotated[float, Field(ge=2)] = 120.0


class Rollout(Placed):
    workers: NonNegativeInt | None = None
    engine: Literal["auto", "torch", "sglang"] = "auto"
    url: Url | None = None
    model_path: Text | None = None
    code_dir: Text = "."
    max_groups: Annotated[int, Field(ge=1, le=2048)] = 128
    max_sequences: PositiveInt = 128
    patience: PositiveFloat = 3600.0
    block_timeout: Annotated[float, Field(ge=1)] = 30.0
    sglang: SGLang = SGLang()

    @property
    def attaches(self) -> bool:
        """Whether it samples from a server that someone else runs."""
        return self.url is not None and self.engine != "torch"


class Config(Section):
    model: Text
    revision: Text | None = None
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    run_dir: Text
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    groups_per_step: PositiveInt = 8
    group_size: Annotated[int, Field(ge=2, le=4096)] = 8
    max_lag: NonNegativeInt = 2
    max_age: NonNegativeInt | None = None
    refill: bool = False
    template_args: dict[str, Any] = {}
    env: Annotated[dict[EnvName, EnvConfig], Field(min_length=1)]
    lora: Lora = Lora()
    optimizer: Optimizer = Optimizer()
    loss: Loss = Loss()
    advantage: Advantage = Advantage()
    sampling: Sampling = Sampling()
    eval: Eval = Eval()
    keep: Keep = Keep()
    learner: Learner = Learner()
    rollout: Rollout = Rollout()

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.optimizer.schedule != "constant" and self.steps is None and not self.data_ends:
            advice = "Set steps" if self.follows else "Set steps or epochs"
            raise ValueError(f'optimizer.schedule = "{self.optimizer.schedule}" needs an end. {advice}')
        if self.keep.every and self.keep.every % self.learner.checkpoint_every:
            raise ValueError("keep.every must be a multiple of learner.checkpoint_every. Change one of them")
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
    def age_limit(self) -> int:
        return 8 * (self.max_lag + 1) if self.max_age is None else self.max_age

    def sampling_for(self, env: str) -> Sampling:
        return self.sampling.model_copy(update=self.env[env].sampling.model_dump(exclude_unset=True))

    def resolved(self) -> dict[str, Any]:
        """Every setting spelled out, as plain data that validates to the same run."""
        tree = self.model_dump(mode="json", exclude_none=True)
        for name, table in tree["env"].items():
            table["sampling"] = self.sampling_for(name).model_dump(exclude_none=True)
        return tree
