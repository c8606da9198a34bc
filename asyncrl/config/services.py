"""The settings of the learner and the rollout workers, and of what a run keeps and reports."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from asyncrl.config.section import Address, Device, HostAndPort, Port, Section, SGLangFlags, Text, Url


def _all_or_at_least(minimum: int) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value != "all" and not (type(value) is int and value >= minimum):
            raise ValueError(f'it should be a whole number from {minimum} up, or "all"')
        return value

    return BeforeValidator(check)


class Keep(Section):
    """The `[keep]` table: how much a run keeps on disk."""

    checkpoints: Annotated[int | Literal["all"], _all_or_at_least(2)] = 3
    """How many of the newest checkpoints are kept. The minimum is 2, so that a damaged one has a fallback."""
    every: PositiveInt | None = None
    """A checkpoint whose step is a multiple of this is never removed. It must be a multiple of
    `learner.checkpoint_every`."""
    groups_mb: Annotated[int | Literal["all"], _all_or_at_least(0)] = 1000
    """How many megabytes of the newest groups and their rows are kept. Groups since the oldest of `keep.checkpoints`
    are kept even beyond this."""
    log_mb: Annotated[int | Literal["all"], _all_or_at_least(1)] = 20
    """How many megabytes of output are kept for each worker that `train` starts."""

    def for_good(self, step: int) -> bool:
        """Returns whether this step's checkpoint is never removed."""
        return self.checkpoints == "all" or (self.every is not None and step % self.every == 0)


class Tracking(Section):
    """The `[tracking]` table: the experiment trackers that get each step's metrics."""

    tensorboard: bool = False
    """Whether to write each step's metrics to `tensorboard/` in the run folder."""
    wandb: Text | None = None
    """The Weights & Biases project that gets the metrics and the config."""
    mlflow: Text | None = None
    """The MLflow experiment that gets the metrics and the config. `MLFLOW_TRACKING_URI` says where it is kept."""


class Placed(Section):
    """The settings that say where a process computes."""

    device: Device = "auto"
    """Where the process computes: `auto`, `cpu` or `cuda`."""
    gpus: list[NonNegativeInt] = []
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of its GPUs' memory that the process may [use](scaling.md#sharing-one-gpu)."""


class Service(Placed):
    """The settings that the learner and a worker both have."""

    metrics_host: Text = "127.0.0.1"
    """The address on which the process serves [metrics and health](service.md#metrics-and-alerts). `0.0.0.0` means
    every address."""
    metrics_port: Port | None = None
    """The port for metrics and health. `train` counts up from it for its workers. Default: a free one."""
    health_timeout: Annotated[float, Field(ge=1)] = 3600.0
    """[`/healthz`](service.md#health) fails after this many seconds without progress."""


class Learner(Service):
    """The `[learner]` table."""

    metrics_port: Port | None = None
    """The port for metrics and health. 0 means any free port. Default: 9400, or a free one if that is in use."""
    health_timeout: Annotated[float, Field(ge=1)] = 3600.0
    """After this many seconds without progress, [`/healthz`](service.md#health) fails and a rank stops waiting for the
    others."""
    ranks: PositiveInt = 1
    """The number of [processes](scaling.md#several-ranks) that train on this machine, each on its own GPU. Under
    torchrun, torchrun sets the number."""
    sharded: bool | None = None
    """Whether the base model's layers are divided among the ranks. Default: true if the model takes over half of a
    GPU's memory."""
    gpus: list[NonNegativeInt] = []
    """One GPU for each rank, such as `[2]`. Without it the learner takes the first GPUs, or those that [`train` gives
    it](scaling.md#dividing-the-gpus)."""
    deltas: Literal["lossless", "quantised"] = "lossless"
    """How new weights are sent to the workers: `lossless`, or `quantised` for [smaller updates](scaling.md#weights)."""
    weights_port: Annotated[int, Field(gt=0, lt=65536)] | None = None
    """The port on which the learner also serves weights over HTTP, for [relays](scaling.md#relays). It is on the host
    of `learner.listen`."""
    listen: Address | None = None
    """The address that workers connect to, as `tcp://HOST:PORT`. Without it, `train` takes a free port on loopback and
    `learner` takes `tcp://127.0.0.1:5555`."""
    key: Text | None = None
    """The path of a `learner.key` from [`asyncrl keygen`](service.md#keys). Without it, a key is made in the run
    folder."""
    pack_tokens: PositiveInt | None = None
    """The most tokens in one forward pass. Lower it to save memory; the gradient stays the same. A longer sequence gets
    a pass of its own, in which some layers are recomputed. A CPU with spare cores computes two passes at once. Default:
    1024 on a CPU; on a GPU, what fits in the memory that the weights leave."""
    checkpoint_every: PositiveInt = 10
    """The number of steps between checkpoints. After a crash, the steps since the last checkpoint are replayed from
    their stored groups."""
    probe_every: PositiveInt = 10
    """The number of steps between [probes](algorithms.md#the-logprob-gap) of each worker."""
    lease_timeout: Annotated[float, Field(ge=3)] = 60.0
    """After a worker has been silent for this many seconds, its problems go to other workers."""
    max_failures: PositiveInt = 32
    """The run stops after this many failed attempts in a row in an environment that has never worked, or that raises
    `ProblemError` each time. Any other [is waited for](service.md#outages)."""
    batch_patience: NonNegativeFloat = 30.0
    """When [followed data](service.md#following-a-folder) leaves too few rows for a step, they make a short step after
    this many seconds. With 0 they wait for more."""

    @model_validator(mode="after")
    def _check_one_gpu_per_rank(self) -> Self:
        if len(set(self.gpus)) < len(self.gpus) or len(self.gpus) not in (0, self.ranks):
            raise ValueError(f"it has {self.ranks} ranks, which need a GPU each. Make gpus and ranks agree")
        return self


class SGLang(Section):
    """The `[rollout.sglang]` table."""

    command: SGLangFlags = ""
    """The command that starts SGLang, such as `/opt/sglang/bin/python -m sglang.launch_server`. Without it, the
    worker's own Python starts SGLang."""
    args: SGLangFlags = ""
    """Extra flags for SGLang. They override the flags that the worker passes."""
    tensor_parallel: PositiveInt = 1
    """The number of GPUs for each server."""
    segment_tokens: NonNegativeInt = 0
    """A reply may [move to newer weights](scaling.md#segments) each time it has grown by this many tokens. With 0 it
    never does."""
    start_timeout: PositiveFloat = 1200.0
    """The seconds that a server may take to become ready, at the start or after an outage."""
    stall_timeout: Annotated[float, Field(ge=2)] = 120.0
    """A server counts as hung after this many seconds without a token, or if it takes this long to load or unload an
    adapter."""


class Rollout(Service):
    """The `[rollout]` table: the settings of the rollout workers."""

    gpus: list[NonNegativeInt] = []
    """For `train`, the GPUs to divide among its workers. For a single worker, the GPUs that it uses. A worker does not
    inherit this from the learner."""
    workers: NonNegativeInt | None = None
    """The number of workers that `train` starts. Default: one for each free GPU, and at least one."""
    engine: Literal["auto", "torch", "sglang"] = "auto"
    """The inference engine. `torch` is the embedded one. `auto` means [`sglang`](scaling.md#sglang) if `url` is set, or
    if there is a GPU and SGLang is installed or has a `command`."""
    url: Url | None = None
    """The address of a running SGLang server to attach to. Its keys are read from `SGLANG_API_KEY` and
    `SGLANG_ADMIN_API_KEY`."""
    weights_url: Url | None = None
    """The address of an HTTP cache in front of `learner.weights_port`, from which this worker [takes its
    weights](scaling.md#relays)."""
    model_path: Text | None = None
    """The folder with this worker's own copy of the model. Its content must match the learner's model."""
    code_dir: Text = "."
    """The folder in which `file.py` is looked for. A machine that lacks the file there uses its current folder.
    Default: the config's folder."""
    max_groups: Annotated[int, Field(ge=1, le=2048)] = 128
    """The most problems that one worker holds at once, up to 2048."""
    max_sequences: PositiveInt = 128
    """The most replies that a worker's engine decodes at once. Lower it to save memory."""
    quantisation: Literal["int8"] | None = None
    """With `int8`, the embedded engine samples with [8-bit products](scaling.md#an-8-bit-sampler). It needs a CPU
    with AVX-512 VNNI. A worker may turn it off, with `rollout.quantisation=`, but not on."""
    routing_replay: bool | None = None
    """Whether a worker sends the experts that a mixture chose for each token, so that the learner
    [uses the same](models.md#routing-replay). It does unless this is `false`."""
    patience: PositiveFloat = 3600.0
    """A worker exits after this many seconds without a message from the learner."""
    block_timeout: Annotated[float, Field(ge=1)] = 30.0
    """The seconds for which an environment may [block the event loop](environments.md#failures). The longest
    `env.NAME.timeout` applies if it is shorter."""
    metrics_address: HostAndPort | None = None
    """The `HOST:PORT` at which Prometheus reaches this worker, if it is behind NAT or a proxy. A worker does not
    inherit this from the learner."""
    sglang: SGLang = SGLang()

    @property
    def attaches(self) -> bool:
        """Whether the worker samples from a server that it does not start itself."""
        return self.url is not None and self.engine != "torch"
