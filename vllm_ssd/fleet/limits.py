"""What a shared drafter accepts. It refuses the rest, so its guests never send that."""

from vllm_ssd.config.options import MAX_BUDGET
from vllm_ssd.link.messages import Add, Constraints, Hello, Progress, Room, Step
from vllm_ssd.tree.priorities import Aim

MESSAGE_BYTES = 8 << 20
# ZeroMQ takes in a whole frame before it checks the key, so the drafter allows no more
# than fits in a socket's own buffer. A longer message travels as several `Part`s.
FRAME_BYTES = 16 << 10
# The traits that an engine may leave out. A folder has no name that another host would
# know, and an engine may have no tokenizer, or no wish about the budget.
_OPTIONAL_TRAITS = ("draft model", "tokenizer", "budget")
_BAD_WORD_CELLS = 1 << 17  # Their number times the longest's tokens.
_MARKER_TOKENS = 64
_GRAMMAR_BACKENDS = ("xgrammar", "guidance", "outlines")
_INT32, _INT64 = range(-(2**31), 2**31), range(-(2**63), 2**63)


def mismatch(ours: Hello, theirs: Hello) -> str | None:
    """`ours` is the drafter's. A trait that it lacks is not compared."""
    if theirs.protocol != ours.protocol:
        return (
            f"the engine speaks protocol {theirs.protocol} and the drafter "
            f"{ours.protocol}. Install the same vllm-ssd on both"
        )
    for name, value in ours.traits.items():
        other = theirs.traits.get(name, value if name in _OPTIONAL_TRAITS else "absent")
        if other != value:
            return f"the engine's {name} is {other[:200]}, but the drafter's is {value}"
    for name, most, wanted in (
        ("num_speculative_tokens", ours.width, theirs.width),
        ("vocabulary size", ours.vocab_size, theirs.vocab_size),
    ):
        if not 0 < wanted <= most:
            return f"the engine's {name} is {wanted}, but the drafter allows {most}"
    return None


def fault_in_add(add: Add, room: Room) -> str | None:
    tokens, sampling = add.tokens, add.sampling
    if not 0 < len(tokens) <= room.tokens:
        return f"a request must have from 1 to {room.tokens} tokens"
    # A prompt may hold placeholders that are outside the vocabulary.
    if not _within(tokens, _INT32):
        return "a token is out of range"
    if not (
        0 <= sampling.temperature < 1e9
        and (sampling.seed or 0) in _INT64
        and 0 <= sampling.top_k <= room.vocab_size
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
    ):
        return "a sampling parameter is out of range"
    if not (add.request in _INT64 and _is_sound_aim(add.aim, room)):
        return "a request's number or aim is out of range"
    if add.constraints and not _are_sound(add.constraints, tokens, room.vocab_size):
        return "a penalty, bias, ban or grammar is out of range"
    return None


def fault_in_step(step: Step, room: Room) -> str | None:
    if len(step.requests) > room.requests:
        return f"a client may have {room.requests} requests"
    if not all(_is_sound(one, room) for one in step.requests):
        return "a request's progress is out of range"
    return None


def _is_sound(one: Progress, room: Room) -> bool:
    return (
        _within(one.tokens, range(room.vocab_size))
        and one.seed in _INT64
        and _is_sound_aim(one.aim, room)
    )


def _is_sound_aim(aim: Aim, room: Room) -> bool:
    return (
        0 <= aim.budget <= MAX_BUDGET
        and 0 <= aim.least <= 1
        and 0 <= aim.width <= room.width
        and len(aim.served) <= 8 * (1 + room.width)
    )


def _are_sound(given: Constraints, text: list[int], vocab_size: int) -> bool:
    words, grammar = given.bad_words, given.grammar
    lists = text[given.prompt_len :], [*given.bias], given.stops, given.allowed, *words
    numbers = given.frequency, given.presence, *given.bias.values()
    return (
        0 <= given.prompt_len <= len(text)
        and min(text) >= 0
        and all(_within(tokens, range(vocab_size)) for tokens in lists)
        and 1e-9 < given.repetition < 1e9
        and all(abs(number) < 1e30 for number in numbers)
        and given.min_tokens in _INT32
        and all(words)
        and len(words) * max(map(len, words), default=0) <= _BAD_WORD_CELLS
        and (not grammar or grammar.backend in _GRAMMAR_BACKENDS)
        and (not grammar or len(grammar.after) <= _MARKER_TOKENS)
    )


def _within(tokens: list[int], allowed: range) -> bool:
    return not tokens or (min(tokens) in allowed and max(tokens) in allowed)
