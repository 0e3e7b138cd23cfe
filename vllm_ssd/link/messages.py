"""The messages between a worker and its drafter.

A worker gives each request that it adds a number that it never uses again. It also
counts the messages that it sends, and the drafter's replies say how many were `seen`.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from vllm_ssd.config.options import Options
from vllm_ssd.tree.priorities import Aim

# Raise it with any change to these messages, or to the records in `tree/copy.py` that
# they carry, but keep `Hello` readable.
PROTOCOL = 4
SHORT_BACKLOG = 32  # This many unread committed tokens go into a pass with their root.
NEVER = 2**31 - 1  # The backlog of a request that the drafter has no room for.

_Count = Annotated[int, Meta(ge=0, le=NEVER)]
_Seconds = Annotated[float, Meta(ge=0, le=3600)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class Message(Struct, tag=True):
    pass


# From the worker.


class Hello(Message):
    """The first message of a *guest*: a worker that did not start the drafter."""

    protocol: int
    traits: dict[str, str] = {}  # What must be the same on both sides, by name.
    width: int = 0  # K
    vocab_size: int = 0


class Beat(Message):
    """The guest lives. This message is not counted."""


class Part(Message):
    """A piece of a guest's message that is too long for one frame. Only the whole
    message is counted."""

    data: bytes
    is_last: bool


class Invitation(Struct, frozen=True):
    """Where a drafter listens for guests, and how much it takes on."""

    address: str
    key: str
    clients: int
    requests: int  # For each.
    traits: dict[str, str] = {}


class Load(Message):
    """The first message of the worker that started the drafter."""

    engine_args: dict[str, Any]  # For vLLM's EngineArgs.
    options: Options
    num_slots: int
    width: int  # K
    max_kv_bytes: int | None  # None on a GPU of its own, which it may fill.
    vocab_size: int  # The target's.
    use_fp64_gumbel: bool
    # The target's cores, and its threads, which a pass may use while the target waits.
    lent_cores: tuple[int, ...] = ()
    lent_threads: int = 0
    # For grammars: `get_tokenizer`'s arguments, and vLLM's `disable_*` switches.
    tokenizer: dict[str, Any] = {}
    grammar_switches: dict[str, bool] = {}
    guests: Invitation | None = None  # `num_slots` includes their requests.
    registered: bytes = b""  # The draft's classes, from `compat/registries.py`.

    @property
    def clients(self) -> int:
        return 1 + (self.guests.clients if self.guests else 0)


class Sampling(Struct, frozen=True):
    temperature: float = 0.0
    seed: int | None = None  # vLLM draws one only after it has added the request.
    top_k: int = 0  # 0 is no limit.
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def truncates(self) -> bool:
        return bool(self.temperature and (self.top_k or self.top_p < 1 or self.min_p))


class Grammar(Struct, frozen=True):
    backend: str
    kind: str
    text: str
    after: list[int]  # The tokens that end the reasoning, if the grammar waits for it.


class Constraints(Struct, frozen=True):
    """The request's options that change its logits, with vLLM's meanings."""

    prompt_len: int
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    bias: dict[int, float] = {}
    bad_words: list[list[int]] = []
    min_tokens: int = 0
    stops: list[int] = []
    allowed: list[int] = []
    grammar: Grammar | None = None

    @property
    def has_penalties(self) -> bool:
        """Whether single tokens' logits change."""
        counts = self.repetition != 1 or self.frequency or self.presence
        return bool(counts or self.bias or self.bad_words or self.min_tokens)


class Scope(Struct, frozen=True):
    """What a request may take from others, whose text its speed would reveal."""

    digest: bytes = b""  # Requests share nothing unless this is the same.
    # The tokens that vLLM's prefix cache served. The drafter's cache serves no more,
    # although it has smaller blocks and may hold other engines' prompts.
    cached_tokens: int = 0
    shares_answers: bool = False

    @property
    def of_answers(self) -> bytes:
        """The scope for `Matches`, in which an empty one shares nothing."""
        return self.digest if self.shares_answers else b""


class Add(Message):
    request: int
    tokens: list[int]
    sampling: Sampling
    scope: Scope = Scope()
    aim: Aim = Aim()
    constraints: Constraints | None = None


class Remove(Message):
    request: int


class Progress(Struct, frozen=True, array_like=True):
    """One request after a verification."""

    request: int
    tokens: list[int]  # Newly committed.
    seed: int
    aim: Aim


class Step(Message):
    requests: list[Progress]
    is_awaited: bool = False  # The target stands still until a pass has read these.


class Leave(Message):
    """A guest goes. For one that has vanished, the drafter tells itself so."""


class Chore(Message):
    """It may take seconds, and the drafter loses its KV."""


class Sleep(Chore):
    """Free the device's memory, and make no passes until `Wake`."""


class Wake(Chore):
    pass


class Reload(Chore):
    model: str  # A checkpoint with the draft's own shapes.


# From the drafter.


class Loading(Message):
    """The link is up."""


class Room(Struct, frozen=True):
    """A guest's limits."""

    requests: _Count
    tokens: _Count  # Of one request.
    width: _Count
    vocab_size: _Count


class Ready(Message):
    memory: str  # For the log.
    slowest_pass: _Seconds  # The deadlines are multiples of it.
    pass_tokens: _Count  # The most in one pass.
    room: Room | None = None


class Draining(Message):
    """It will end once its requests have, and should get no new ones."""


class Failed(Message):
    error: str


class Plan(Message):
    """What the drafter does next. It comes before each pass, and before a rest."""

    seen: int
    idle: bool
    reading: bytes  # Of `tree.copy.NAME`.
    backlogs: dict[int, _Count]  # By request, those that are not short.
    rounds: _Count  # Steps with an outcome since the last plan.
    kv_usage: _Share


class Read(Message):
    """What one pass found."""

    seen: int
    nodes: bytes  # Of `tree.copy.NODE`.
    extras: bytes  # Each node's `extra`, all of one length.
    rows: Annotated[int, Meta(gt=0, le=NEVER)]  # This client's.
    seconds: _Seconds
    share: _Share = 1.0  # This client's, of all the rows.


class Done(Message):
    """The answer to a `Chore`."""


ToDrafter = (
    Load | Hello | Beat | Part | Leave | Add | Remove | Step | Sleep | Wake | Reload
)
ToWorker = Loading | Ready | Draining | Failed | Plan | Read | Done
