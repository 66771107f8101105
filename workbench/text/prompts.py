"""Openings from which a model writes its own calibration text. They are short, so it invents the rest."""

import random
from typing import Any

from workbench.text.windows import chat_text, opening_tokens

_TOPICS = (
    "the history of a city", "a famous battle", "a species of bird", "how vaccines work",
    "a film and its reception", "a river", "the life of a composer", "climate and farming", "a football season",
    "inflation", "a novel's plot", "a railway line", "the planets", "cooking with rice", "a legal dispute",
    "learning a language", "an ancient temple", "computer networks", "a storm at sea", "sleep and memory",
    "a video game", "an election", "volcanoes", "a job interview",
)  # fmt: skip
_TASKS = (
    "parses a log file", "sorts records by date", "caches web requests", "walks a directory tree",
    "merges intervals", "validates a form", "multiplies matrices", "queries a database", "reads a config file",
    "finds a shortest path",
)  # fmt: skip
_THINGS = (
    "apples", "tickets", "a train journey", "wages", "paint", "a garden", "savings", "marbles", "a recipe",
    "ages",
)  # fmt: skip

# Domain: (opening of plain text, request in a chat). A domain with both takes them in turn.
_OPENINGS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "prose": (("The", "In 19", "{Topic}\n\n", "After the", "He was born in", "During", "According to"), ()),
    "chat": (
        ("Question: What should I know about {topic}?\nAnswer:", "Dear all,\n\n", "Interviewer:"),
        ("Tell me about {topic}.", "Write a short story about {topic}.", "Give me advice on {topic}."),
    ),
    "code": (
        ("import os\nimport", "class ", "def ", "#include <", "from typing import", '"""This module {task}.'),
        ("Write a Python function that {task}.", "Write a program that {task}."),
    ),
    "maths": (
        ("Problem: A shop sells", "Theorem 1.", "Example 3. Solve"),
        ("Make up a word problem about {thing} and solve it step by step.",),
    ),
}


def prompts(tokenizer: Any, count: int, seed: int) -> list[tuple[str, list[int]]]:
    """(domain, tokens) for each window, the domains taking turns."""
    chance = random.Random(seed)
    result = []
    for index in range(count):
        turn, position = divmod(index, len(_OPENINGS))
        domain, (plain, requests) = list(_OPENINGS.items())[position]
        topic = chance.choice(_TOPICS)
        words = {"topic": topic, "Topic": topic.capitalize()}
        words |= {"task": chance.choice(_TASKS), "thing": chance.choice(_THINGS)}
        if requests and tokenizer.chat_template and (domain == "chat" or turn % 2):
            chat = [{"role": "user", "content": chance.choice(requests).format(**words)}]
            opening, text = [], chat_text(tokenizer, chat, reply_next=True)
        else:
            opening, text = opening_tokens(tokenizer), chance.choice(plain).format(**words)
        result.append((domain, opening + tokenizer(text, add_special_tokens=False).input_ids))
    return result
