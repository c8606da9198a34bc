"""Every message between a worker and the learner. The names of the classes and of their fields are on the wire.

Any message may be lost or arrive twice. So each one is either repeated until it is answered, or harmless to lose.
"""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from asyncrl.protocol.codec import MAX_LENGTH
from asyncrl.protocol.group import Group, Name, Picture, Tokens
from asyncrl.protocol.record import Record

HEARTBEAT_SECONDS = 1.0
CHUNK_BYTES = 4 << 20
MAX_NEWS = 8
FIRST_RELEASE = 1
RELEASE = 2

Action = Literal["pause", "resume", "checkpoint", "eval", "stop", "set"]

# From a worker


class Hello(Record):
    """Asks to join the run. It is repeated until a `Welcome` arrives."""

    release: PositiveInt = FIRST_RELEASE  # That release does not send this field.


class Clock(Record):
    """The seconds since the worker's engine started, and for how many of them it had nothing to sample."""

    running: NonNegativeFloat = 0.0
    idle: NonNegativeFloat = 0.0


class MetricsPort(Record):
    """Where the worker serves its metrics. `address` is where Prometheus reaches them, if that is elsewhere."""

    host: Name
    port: Annotated[int, Field(gt=0, lt=65536)]
    address: Name | None = None


class Heartbeat(Record):
    """Renews the leases in `holding`. `capacity` is how many leases the worker can hold, and 0 until it is ready."""

    capacity: Annotated[int, Field(ge=0, le=MAX_LENGTH)]
    holding: list[str]
    clock: Clock
    news: list[str] = Field(default=[], max_length=MAX_NEWS)  # Lines for the learner's operator.
    version: NonNegativeInt = 0  # The newest policy version in its engine.
    full: Annotated[float, Field(ge=0, le=1)] = 0.0  # The share of the last second in which it could not do more.
    metrics: MetricsPort | None = None


class Failure(Record):
    """Why a lease gave no group. `retry` is False if another attempt at the problem would fail too."""

    reason: str
    retry: bool


class Result(Record):
    """The outcome of one attempt at a lease. It is repeated until an `Ack` arrives."""

    lease: str
    attempt: NonNegativeInt
    outcome: Group | Failure
    clock: Clock


class Fetch(Record):
    """Asks for a chunk of a version: of a delta if the learner still has `base`, and otherwise of a snapshot."""

    version: PositiveInt
    base: PositiveInt | None
    offset: NonNegativeInt
    by_digest: bool = False  # Asks for a `Located` in place of the chunk, if the learner serves weights over HTTP.


class ProbeResult(Record):
    """The completions that a `Probe` asked for."""

    version: PositiveInt
    group: Group | None  # None if the learner no longer had the version.


class Goodbye(Record):
    """Says that the worker is leaving, and hands back all of its leases."""

    reason: str


class StatusQuery(Record):
    """Asks for the run's status. Any key holder may send it, without joining the run."""


class Command(Record):
    """Steers the run. Only an operator's key may send it. It is repeated until it is done or refused."""

    id: Name
    action: Action
    settings: list[str] = Field(default=[])  # Each is `key=value`.


# From the learner


class CommandReply(Record):
    """The answer to a `Command`. It is "waiting" until the step in progress has ended."""

    id: Name
    state: Literal["waiting", "done", "refused"]
    text: str = ""


class StatusReport(Record):
    """The answer to a `StatusQuery`."""

    status: str  # JSON


class Welcome(Record):
    """Admits a worker. It holds the config, and fingerprints that the worker's model and environments must match."""

    run: Name
    config: str  # JSON, in which the dtype and the model's commit are resolved.
    context: PositiveInt  # The shortest context that the worker's engine may have.
    model_fingerprint: Name
    tokenizer_fingerprint: Name
    env_fingerprints: dict[str, str]
    teacher_fingerprints: dict[str, str] = {}


class Rejoin(Record):
    """Asks for a new `Hello`. The learner has restarted, or has given this worker up for lost."""


class Published(Record):
    """Announces the newest policy version, after each step and in answer to each heartbeat.

    The `pinned` versions are being evaluated, so a worker that has them keeps them.
    """

    version: PositiveInt
    pinned: list[PositiveInt]


class Lease(Record):
    """Asks for a group for one problem, sampled with `version` or a newer one.

    A `pinned` lease is for a held-out problem, and is sampled with exactly that version. A lease is repeated until a
    heartbeat names it. Its `id` is valid only for the worker that it was sent to.
    """

    id: str
    attempt: NonNegativeInt
    env: str
    epoch: NonNegativeInt
    index: NonNegativeInt
    row: str  # JSON, because a row may hold numbers and text that MessagePack cannot.
    version: PositiveInt
    pinned: bool
    step: NonNegativeInt = 0  # The number of steps that the learner's newest weights have been trained for.

    @property
    def is_eval(self) -> bool:
        return self.pinned


class Ack(Record):
    """Says that a result is on disk, or is no longer needed."""

    lease: str
    attempt: NonNegativeInt


class Chunk(Record):
    """The part at `offset` of a payload of `size` bytes: a delta against `base`, or a snapshot if that is None."""

    version: PositiveInt
    base: PositiveInt | None
    checksum: Name
    size: PositiveInt
    offset: NonNegativeInt
    data: Annotated[bytes, Field(min_length=1, max_length=CHUNK_BYTES)]


class Located(Record):
    """Names a payload, as `Chunk` describes it, that is to be fetched over HTTP. `digest` is its own SHA-256."""

    version: PositiveInt
    base: PositiveInt | None
    checksum: Name
    size: PositiveInt
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Gone(Record):
    """Says that the learner no longer has the version that a `Fetch` asked for."""

    version: PositiveInt


class Probe(Record):
    """Asks for a few short completions from one version, so that the learner can check their logprobs.

    It is repeated until a `ProbeResult` arrives.
    """

    version: PositiveInt
    prompt: Tokens
    temperature: PositiveFloat
    images: list[Picture] = Field(default=[])


class Paused(Record):
    """Says that the learner accepts nothing for the moment. The worker keeps its results, and waits."""

    reason: str


class Dismissed(Record):
    """Tells the worker to exit: because it is refused if `at_fault`, and otherwise because the run is over."""

    reason: str
    at_fault: bool


FROM_WORKER = (Hello, Heartbeat, Result, Fetch, ProbeResult, Goodbye, StatusQuery, Command)
FROM_LEARNER = (
    Welcome,
    Rejoin,
    Published,
    Lease,
    Ack,
    Chunk,
    Located,
    Gone,
    Probe,
    Paused,
    Dismissed,
    StatusReport,
    CommandReply,
)
