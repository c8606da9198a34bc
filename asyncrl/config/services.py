"""The settings of the two services, and of what they keep and report."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from asyncrl.config.section import Address, Device, HostAndPort, Port, Section, Text, Url, Words


def _at_least(least: int) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value != "all" and not (type(value) is int and value >= least):
            raise ValueError(f'it should be a whole number from {least} up, or "all"')
        return value

    return BeforeValidator(check)


class Keep(Section):
    checkpoints: Annotated[int | Literal["all"], _at_least(2)] = 3
    """How many of the newest. At least 2, so that a damaged one has a fallback."""
    every: PositiveInt | None = None
    """Also keep, for good, the checkpoint of every so many steps: a multiple of `learner.checkpoint_every`."""
    groups_mb: Annotated[int | Literal["all"], _at_least(0)] = 1000
    """Megabytes of the newest groups and their rows. Those since the oldest of `keep.checkpoints` stay even past
    this."""
    log_mb: Annotated[int | Literal["all"], _at_least(1)] = 20
    """Megabytes of the output of each worker that `train` starts."""

    def for_good(self, step: int) -> bool:
        """Whether the step's checkpoint is never removed."""
        return self.checkpoints == "all" or (self.every is not None and step % self.every == 0)


class Tracking(Section):
    tensorboard: bool = False
    """Write each step's numbers to `tensorboard/` in the run folder."""
    wandb: Text | None = None
    """The Weights & Biases project to send them, and the config, to."""


class Placed(Section):
    """Where a process computes."""

    device: Device = "auto"
    """Or `cpu` or `cuda`."""
    gpus: list[NonNegativeInt] = []
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of its GPUs' memory that it may use. For SGLang, `--mem-fraction-static`."""


class Service(Placed):
    metrics_host: Text = "127.0.0.1"
    """Where it serves [metrics and health](operating.md#metrics-and-alerts). `0.0.0.0` is every address."""
    metrics_port: Port | None = None
    """`train` counts up from it for its workers. Default: a free one."""
    health_timeout: Annotated[float, Field(ge=1)] = 3600.0
    """Seconds without progress after which [`/healthz`](operating.md#health) fails."""


class Learner(Service):
    metrics_port: Port | None = None
    """0 is any free port. Default: 9400, or a free one if that is in use."""
    health_timeout: Annotated[float, Field(ge=1)] = 3600.0
    """Seconds without progress after which [`/healthz`](operating.md#health) fails, and a rank gives up another."""
    ranks: PositiveInt = 1
    """[Processes](scaling.md#several-ranks) that train on this machine, a GPU each. Under torchrun, it decides."""
    sharded: bool | None = None
    """Divide the base model's layers among the ranks. Default: true if the model takes over half of a GPU's memory."""
    gpus: list[NonNegativeInt] = []
    """A GPU for each rank, such as `[2]`. By default the first, or what [`train` gives
    it](sglang.md#dividing-the-gpus)."""
    deltas: Literal["lossless", "quantised"] = "lossless"
    """Or `quantised`, for [smaller updates](scaling.md#weights) to the workers."""
    listen: Address | None = None
    """`tcp://HOST:PORT`. Without it `train` takes a free port on loopback, and `learner` takes
    `tcp://127.0.0.1:5555`."""
    key: Text | None = None
    """A `learner.key` from [`asyncrl keygen`](service.md#keys). By default one is made in the run folder."""
    pack_tokens: PositiveInt | None = None
    """Tokens in a forward pass. Lower it to save memory; the gradient stays the same. A longer sequence goes alone,
    with its layers computed twice instead of kept. Default: 1024 on a CPU, and on a GPU what fits
    half of the memory that the weights leave. A CPU with cores to spare
    computes two passes at once."""
    checkpoint_every: PositiveInt = 10
    """Steps. After a crash, the steps since the last one are done again from their stored groups."""
    probe_every: PositiveInt = 10
    """Steps between [probes](algorithms.md#the-logprob-gap) of each worker."""
    lease_timeout: Annotated[float, Field(ge=3)] = 60.0
    """Seconds of silence after which a worker's problems go to others."""
    max_failures: PositiveInt = 32
    """An environment's failed attempts in a row that stop the run."""

    @model_validator(mode="after")
    def _has_a_gpu_a_rank(self) -> Self:
        if len(set(self.gpus)) < len(self.gpus) or len(self.gpus) not in (0, self.ranks):
            raise ValueError(f"it has {self.ranks} ranks, which need a GPU each. Make gpus and ranks agree")
        return self


class SGLang(Section):
    command: Words = ""
    """What starts SGLang, such as `/opt/sglang/bin/python -m sglang.launch_server`. By default, this Python does."""
    args: Words = ""
    """More flags for it, which override the worker's."""
    tensor_parallel: PositiveInt = 1
    """GPUs for each server."""
    segment_tokens: NonNegativeInt = 0
    """Let a reply [move to newer weights](sglang.md#segments) after every so many tokens. 0 is never."""
    start_timeout: PositiveFloat = 1200.0
    """Seconds that a server may take to be ready, also after an outage."""
    stall_timeout: Annotated[float, Field(ge=2)] = 120.0
    """Seconds without a token, or for an adapter to load or unload, after which a server counts as wedged."""


class Rollout(Service):
    gpus: list[NonNegativeInt] = []
    """For `train`, the GPUs to divide among its workers. For one worker, its own: it does not take this from the
    learner."""
    workers: NonNegativeInt | None = None
    """How many `train` starts. Default: one for each free GPU, and at least one."""
    engine: Literal["auto", "torch", "sglang"] = "auto"
    """`torch` is the embedded engine. `auto` is [`sglang`](sglang.md) if `url` is set, or if there is a GPU and SGLang
    is installed or has a `command`."""
    url: Url | None = None
    """A running SGLang server to attach to. Its keys come from `SGLANG_API_KEY` and `SGLANG_ADMIN_API_KEY`."""
    model_path: Text | None = None
    """This worker's own copy of the model. It is matched with the learner's by content."""
    code_dir: Text = "."
    """Where `file.py` is found. On a machine where it is not there, the current folder. Default: the config's
    folder."""
    max_groups: Annotated[int, Field(ge=1, le=2048)] = 128
    """Problems that a worker holds at once: at most 2048."""
    max_sequences: PositiveInt = 128
    """Replies that its engine decodes at once. Lower it to save memory."""
    patience: PositiveFloat = 3600.0
    """Seconds without a word from the learner after which it exits."""
    block_timeout: Annotated[float, Field(ge=1)] = 30.0
    """Seconds that an environment may [block the event loop](environments.md#failures), or the longest
    `env.NAME.timeout` if that is less."""
    metrics_address: HostAndPort | None = None
    """`HOST:PORT` under which Prometheus reaches this worker, behind NAT or a proxy. It does not take this from the
    learner."""
    sglang: SGLang = SGLang()

    @property
    def attaches(self) -> bool:
        """Whether it samples from a server that someone else runs."""
        return self.url is not None and self.engine != "torch"
