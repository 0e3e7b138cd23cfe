"""The machines and the situations in which the rule is judged.

docs/replay.md gives the source of each cost.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vllm_ssd.measure.costs import milliseconds
from vllm_ssd.measure.replay import Profile, Situation, Text

TRACE = Path(__file__).with_name("trace.npz")
# The steps in which the rule must recover from a change that it is told of, and from
# one that only a probe can find.
TOLD, PROBED = 60, 300


_GPU_PASS = milliseconds({1: 2.5, 32: 2.7, 256: 4.6, 1024: 14})
_CPU_PASS = milliseconds({1: 13, 4: 17, 8: 26, 16: 47, 32: 87})
# These are 83f52b5's, with which its rule was recorded. Only the rules are compared.
_GPU_LOOK_UP = milliseconds({1: 0.47, 8: 1.26, 32: 3.7})
_CPU_LOOK_UP = milliseconds({1: 3, 16: 6})
PROFILES = {
    "own GPU": Profile(
        milliseconds({1: 18.3, 128: 21, 256: 27, 1024: 75}),
        *(_GPU_PASS, _GPU_LOOK_UP),
        share=0.0,
        is_gpu=True,
        noise=0.02,
    ),
    "shared GPU": Profile(
        milliseconds({1: 25, 128: 28, 256: 35, 1024: 120}),
        *(_GPU_PASS, _GPU_LOOK_UP),
        share=1.0,
        is_gpu=True,
        noise=0.02,
    ),
    "cheap rows": Profile(
        milliseconds({1: 330, 4: 345, 8: 367, 16: 409, 64: 660}),
        *(_CPU_PASS, _CPU_LOOK_UP),
        share=0.0,
        is_gpu=False,
        noise=0.05,
    ),
    "costly rows": Profile(
        milliseconds({1: 107, 4: 123, 8: 188, 16: 340, 32: 688, 64: 1277}),
        *(_CPU_PASS, _CPU_LOOK_UP),
        share=0.5,
        is_gpu=False,
        noise=0.05,
        lent_speedup=1.4,
    ),
}


class Case(NamedTuple):
    """The engine makes `lead_in` tokens in one situation, and is judged in the next."""

    before: Situation
    after: Situation
    steps: int = TOLD  # That it has to recover.
    lead_in: int = 400
    loads_draft: bool = False  # `load_draft` is called between the two.
    overlap: bool | str = "auto"
    # All requests end at the change. Otherwise the few that remain of a large batch
    # would be on other texts under each setting.
    is_afresh: bool = False

    @property
    def stretch(self) -> tuple[int, int]:
        """The tokens that are timed. Even plain decoding has had `steps` by then."""
        first = self.lead_in + self.steps * self.after.batch
        return first, first + 2000 + 250 * self.after.batch


def _sure(text: Text, factor: float) -> Text:
    """As if the draft's logits were so many times as large."""
    powers = text.probs**factor
    return text._replace(probs=powers / powers.sum(axis=1, keepdims=True))


def _shortened(text: Text) -> Text:
    """Its answer ends after 64 tokens, as in a benchmark."""
    tokens = text.tokens[: text.prompt_len + 64]
    return Text(tokens, text.candidates[:64], text.probs[:64])


@cache
def texts(temperature: int) -> tuple[Text, ...]:
    with np.load(TRACE) as trace:
        names = [name for name in trace if name.startswith(f"{temperature}/")]
        return tuple(
            Text(
                trace[name].tolist(),
                trace[name.replace("tokens", "candidates")].astype(np.int64),
                trace[name.replace("tokens", "probs")].astype(float),
            )
            for name in names
            if name.endswith("tokens")
        )


@cache
def cases(profile: Profile) -> dict[str, Case]:
    one = Situation(texts(0))
    useless, many = one._replace(useless=1.0), one._replace(batch=64)
    # A row then costs three tenths of a step, as 30 ms does beside 100.
    costly = one._replace(row_seconds=0.3 * profile.step(1))
    busy = one._replace(batch=4, prompt_rows=128 if profile.is_gpu else 16)
    slow = one._replace(pass_slowdown=20)
    short = tuple(map(_shortened, texts(0)))
    steady = {
        "1 request": one,
        "temperature 1": Situation(texts(1)),
        "4 requests": one._replace(batch=4),
        "16 requests": one._replace(batch=16),
        "closed batches of 16": Situation(short, batch=16, is_closed=True),
        "half reject their drafts": one._replace(batch=4, useless=0.5),
        "passes stall": one._replace(stalls=0.03),
        "the engine pauses": one._replace(batch=4, pauses=0.02),
        "a timid draft": Situation(tuple(_sure(text, 0.4) for text in texts(0))),
        "an overconfident draft": Situation(
            tuple(_sure(text, 3) for text in texts(1)), batch=4
        ),
        "no request wants drafts": one._replace(batch=16, cap=0),
    }
    return {name: Case(s, s) for name, s in steady.items()} | {
        "load rises to 64": Case(one, many),
        "load falls to 1": Case(many, one, lead_in=20000, is_afresh=True),
        "the drafter dies": Case(one, one._replace(drafter_is_dead=True)),
        "the drafter is back": Case(one._replace(drafter_is_dead=True), one),
        "load_draft mends the draft": Case(useless, one, TOLD, 1300, loads_draft=True),
        "the draft turns useful": Case(useless, one, PROBED, 1300),
        "the draft turns useless": Case(one, useless, PROBED),
        "useless, with overlap": Case(useless, useless, overlap=True),
        "rows turn costly": Case(one, costly, PROBED),
        "rows turn cheap": Case(costly, one, PROBED),
        "passes turn slow": Case(one, slow, PROBED),
        "passes turn quick": Case(slow, one, PROBED),
        "the machine recovers": Case(slow._replace(step_slowdown=3), one, PROBED),
        "a prompt in every step": Case(
            busy._replace(batch=64), busy, lead_in=8000, is_afresh=True
        ),
    }
