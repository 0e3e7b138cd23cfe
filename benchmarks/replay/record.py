"""Records the real pair's answers and draft scores, which the replay plays back.

python -m benchmarks.replay.record
"""

from typing import Any

import numpy as np

from benchmarks.replay.cases import TRACE
from vllm_ssd.measure import prompts
from vllm_ssd.measure.download import download
from vllm_ssd.measure.survey import survey

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_TOKENS = 192
_PROMPTS = (
    *prompts.BUILT_IN,
    "Why do bridges have expansion joints? Answer for a curious twelve-year-old.",
    "Write a Python class for a bounded queue, with push, pop and a length.",
    "A baker makes 14 trays of 18 rolls and sells all but 37. Each roll costs 3 "
    "dollars. How much does she earn? Show each step.",
    "Draft an email that asks a landlord to repair a heater before the weekend.",
    "Rename the variables in this code to say what they hold:\n\ndef f(a, b):\n"
    "    c = []\n    for d in a:\n        if d['price'] <= b:\n"
    "            c.append(d['name'])\n    c.sort()\n    return c",
    "Compare trains and planes for a trip of 600 kilometres, in three paragraphs.",
    "Write a SQL query that finds each customer's latest order, and explain it.",
    "A cyclist rides 45 km at 15 km an hour, rests for half an hour, and returns at "
    "18 km an hour. How long is the whole trip? Show each step.",
    "Plan three days of cheap vegetarian dinners, with a shopping list.",
    "Give three imaginary planets as a JSON list, each with a name, a mass in Earths "
    "and a sentence about its weather.",
)


def main() -> None:
    for model in (TARGET, DRAFT):
        download(model)
    chats = [prompts.ask(text) for text in _PROMPTS]
    asked = prompts.tokenize(chats, TARGET, {})
    spec, arrays = {"method": "ssd", "model": DRAFT}, dict[str, Any]()
    for temperature in (0, 1):
        args = {"enforce_eager": True}
        found = survey(TARGET, spec, args, asked, _MAX_TOKENS, temperature)
        for number, text in enumerate(found.trace):
            name = f"{temperature}/{number}"
            arrays[f"{name}/tokens"] = np.array(text.tokens, np.uint16)
            arrays[f"{name}/candidates"] = text.candidates.astype(np.uint16)
            arrays[f"{name}/probs"] = text.probs.astype(np.float16)
    np.savez_compressed(TRACE, **arrays)


if __name__ == "__main__":
    main()
