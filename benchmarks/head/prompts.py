"""Prompts to train on, of the kinds that are measured but from none of those sets.

The code in them is from the standard library of the Python that runs this.
"""

import ast
import random
import sysconfig
from pathlib import Path

_TOPICS = """a mountain village, sleep, inflation, volcanoes, a job interview, the Roman
Empire, vaccines, remote work, chess, a lost dog, solar power, jazz, the French
Revolution, machine learning, gardening, a first day at school, black holes, saving
money, coral reefs, public transport, a wedding, photosynthesis, democracy, a small
bakery, electric cars, friendship, the printing press, databases, a storm at sea,
exercise, advertising, earthquakes, learning a language, a haunted house, privacy,
evolution, a trip to Japan, probability, social media, architecture, a detective,
the immune system, a product launch, climate change, poetry, a team meeting, gravity,
cooking rice, online shops, a museum"""
_TASKS = (
    "Write a blog post about {a}.",
    "Write a short story that involves {a} and {b}.",
    "Explain {a} to a child.",
    "What are the main things to know about {a}? Give a numbered list.",
    "Draft an email to a colleague about {a}.",
    "How is {a} related to {b}?",
    "What are the benefits and the risks of {a}?",
    "Pretend that you are an expert on {a}, and give me some advice.",
    "Write an outline for a talk on {a}.",
    "Describe {a} in a vivid paragraph.",
)
_SUMS = (
    "{who} has {a} {things} and buys {b} more each day for {c} days. How many {things} "
    "does {who} have then?",
    "{who} sells {a} {things} for ${b} each, and spends ${c}. How much money is left?",
    "{who} has {b} times as many {things} as {other}, who has {a}. How many do they "
    "have together?",
    "A box holds {a} {things}. {who} gives half to {other} and loses {c}. How many "
    "remain?",
    "The price of {things} is ${a}, and it rises by {b}0%. What does {who} pay for "
    "{c}?",
    "{who} works {b} hours a day, {c} days a week, for ${a} an hour. What does {who} "
    "earn in a month?",
    "{who} drives {a} miles in {b} hours, and {other} is {c} miles an hour faster. How "
    "far does {other} get?",
)
_NAMES = "Ana Ben Carla Dev Emma Farid Grace Hugo Ines Jack Kim Leo Maria Noah Tom"
_THINGS = "apples books eggs tickets pencils cookies shirts stamps plants bottles cups"
_INPUTS = "a list of integers", "a string", "a list of strings", "a positive integer n"
_GOALS = """the largest element, the sum of the even values, whether it is a palindrome,
the number of vowels, the unique elements in order, its prime factors, the reversed
sequence, the most common element, the average, the longest increasing run, its digits
sorted, all pairs with a given sum, whether it is sorted, the running total"""
_EDITS = "Add comments to", "Add type hints to", "Explain", "Use clearer names in"


def make(count: int) -> list[str]:
    rng, functions = random.Random(0), _functions()
    topics, goals = (" ".join(text.split()).split(", ") for text in (_TOPICS, _GOALS))

    def chat() -> str:
        a, b = rng.sample(topics, 2)
        return rng.choice(_TASKS).format(a=a, b=b)

    def arithmetic() -> str:
        who, other = rng.sample(_NAMES.split(), 2)
        words = {"who": who, "other": other, "things": rng.choice(_THINGS.split())}
        a, b, c = 2 * rng.randint(6, 60), rng.randint(2, 9), rng.randint(2, 7)
        return rng.choice(_SUMS).format(a=a, b=b, c=c, **words)

    def code() -> str:
        if rng.random() < 0.5:
            edit, function = rng.choice(_EDITS), rng.choice(functions)
            return f"{edit} this function.\n\n```python\n{function}\n```"
        given, goal = rng.choice(_INPUTS), rng.choice(goals)
        return f"Write a Python function that takes {given} and returns {goal}."

    return [(chat, arithmetic, code)[number % 3]() for number in range(count)]


def _functions() -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    nodes = (node for file in files for node in ast.parse(file.read_bytes()).body)
    texts = (ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef))
    return [text for text in texts if 120 < len(text) < 360]
