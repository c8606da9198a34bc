"""An environment's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from asyncrl.config.principles import Principles
from asyncrl.config.section import Capitals, Code, Device, EnvName, OpenSection, Section, Text, Url, Variable


class Sampling(Section):
    max_tokens: PositiveInt = 256
    """For each reply. The model's context may cut it shorter."""
    temperature: PositiveFloat = 1.0
    """Applied by the sampler and the learner alike."""
    stop: list[Text] = []
    """Strings that end a reply, beside the model's end tokens."""
    max_turns: PositiveInt | None = None
    """Replies in an episode: one of its [budgets](tools.md#budgets)."""
    episode_tokens: PositiveInt | None = None
    """Sampled tokens in an episode."""
    history: Literal["exact", "template"] = "exact"
    """Or `template`, which [renders every turn anew](tools.md#history)."""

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
    """`"base"`, a hub name or a folder; with `url`, its name there."""
    url: Url | None = None
    """An OpenAI-compatible server, up to `/v1`."""
    secret: Capitals | None = None
    """The name of the environment variable with its key."""
    args: dict[str, Any] = {}
    """More fields for each request's body. `max_completion_tokens` replaces `max_tokens`."""
    max_tokens: PositiveInt | None = None
    """For each reply. Default: 1024; a player's is the environment's."""
    temperature: NonNegativeFloat | None = None
    """For each reply. Default: 0; a player's is the environment's."""
    concurrency: PositiveInt = 16
    """Calls at once, on each worker."""
    requests_per_minute: PositiveFloat | None = None
    """On each worker, evenly spaced."""
    timeout: PositiveFloat = 120.0
    """Seconds for one request, or one call of a function."""
    attempts: PositiveInt = 8
    """Requests before an endpoint has failed."""
    device: Device = "auto"
    """Or `cpu` or `cuda`, for a model that the worker loads."""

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
    """`"file.py:name"` or `"package.module:name"`."""
    classifier: Text | None = None
    """A hub name or folder, or a run of `asyncrl reward-model`."""
    label: Text | None = None
    """The classifier's label or attribute to reward, if it has several."""
    reads: Literal["reply", "pair", "chat"] | None = None
    """`reply`, `pair` or `chat`: what the classifier is shown. Default: by the model."""
    rubric: Text | None = None
    """What makes a reply better, in words. Default: correct and helpful."""
    principles: Principles = []
    """The same, as a list, or a file with one on each line."""
    reference_field: Text | None = None
    """A field of the row with a good answer, which a language model is shown."""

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
    """A [built-in](graders.md), `"file.py:name"` or `"package.module:name"`."""
    data: Text | None = None
    """A [file of problems](data.md), or a folder of them. Required unless the kind makes its own."""
    eval_data: Text | None = None
    """Held-out problems, in the same form."""
    weight: PositiveFloat = 1.0
    """Its share of the problems, relative to the other environments."""
    shuffle: bool = True
    """Draw the file's rows in a new order each epoch."""
    follow: bool = False
    """[Take up rows](service.md#following-a-folder) that are added to `data` while the run goes on."""
    solved_at: float | None = None
    """A problem whose every episode reaches this reward is [drawn less often](service.md#solved-problems). Not with
    `follow`."""
    prompt_field: Text | None = None
    """The field with the prompt, if it has no [usual name](data.md#fields)."""
    text_cells: bool = False
    """Keep a [table's](data.md#tables) cells as text, where `1.10` would be read as 1.1."""
    image_fields: list[Text] = ["image", "images"]
    """The fields with the prompt's [images](images.md). `[]` reads none."""
    system_prompt: str | None = None
    """For rows that have no system message of their own."""
    rewards: dict[str, float] = {}
    """A weight for each [part of the reward](environments.md#rewards-with-parts)."""
    truncation: Literal["grade", "zero", "exclude", "penalty"] = "grade"
    """Or `zero`, `exclude` or `penalty`, for [replies that were cut](environments.md#replies-that-were-cut)."""
    timeout: PositiveFloat = 3600.0
    """Seconds that a group may take on a worker, waiting for the engine included."""
    concurrency: PositiveInt | None = None
    """Groups of this environment that a worker plays at once."""
    graders: PositiveInt | None = None
    """Calls of the reward function at once on a worker. Default: the cores, from 2 to 16; 1024 for an `async def`."""
    grader_timeout: PositiveFloat | None = None
    """Seconds for one call, from when its turn comes. Default: 60; 5 for `math` and `match`; none for `code`, which has
    `time_limit`."""
    secrets: list[Variable] = []
    """Names of [environment variables](environments.md#set-up-secrets-and-limits) that each worker must have."""
    sampling: Sampling = Sampling()
    """A table with the sampling keys that differ for this environment. Default: as `[sampling]`."""
    tools: list[Text] = []
    """[Tools](tools.md): `calculator`, `python` or `"file.py:name"`."""
    judge: JudgeConfig | None = None
    opponents: Annotated[list[Text], Field(min_length=1)] = ["self"]
    """Whom the policy [plays against](games.md#who-plays) in a game."""
    eval_opponents: list[Text] = []
    """The same, for held-out games. Default: the game's own, or else `opponents`."""
    seats: dict[str, Text] = {}
    """Roles that one player always holds."""
    players: dict[EnvName, OtherModel] = {}
    """A table for each other model that may hold a seat, with the keys [below](#judges-and-other-players)."""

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
