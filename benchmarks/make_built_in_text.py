"""Writes workbench/text/built_in.jsonl, the calibration text for models too large to write their own.

Recipes replay on that file, so a new one needs a new name and a new version.
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from workbench.text.prompts import _LANGUAGES, _PUZZLES, _TASKS, _THINGS, _TOPICS

WRITER = "ibm-granite/granite-3.1-1b-a400m-instruct"
EACH, TOKENS, BATCH = 52, 256, 65
_PROSE = ("an encyclopedia article", "a news report", "a blog post", "a page of a novel")
_CHAT = ("Tell me about {}.", "Give me advice on {}.", "Write a short story about {}.", "What is hard about {}?")
_CODE = ("Python", "C++", "JavaScript", "Java", "Rust", "Go")
_MATHS = ("fractions", "percentages", "two equations", "probability")


def requests(chance: random.Random) -> Iterator[tuple[str, str, str]]:
    """The domain, the request, and the words that the answer starts with."""
    puzzles = [
        puzzle.format(number=chance.randrange(100, 1000), task=chance.choice(_TASKS), topic=chance.choice(_TOPICS))
        for puzzle in _PUZZLES * 3
    ]
    problems = [f"Make up a problem on {x} about {y}, and solve it step by step." for x in _MATHS for y in _THINGS]
    domains = {
        "prose": [(f"Write {kind} about {topic}.", "") for kind, topic in itertools.product(_PROSE, _TOPICS)],
        "chat": [(request.format(topic), "") for request, topic in itertools.product(_CHAT, _TOPICS)],
        "code": [(f"Write a {name} program that {task}.", "") for name, task in itertools.product(_CODE, _TASKS)],
        "maths": [(request, "") for request in (*puzzles, *problems)],
        "languages": [("", start) for *starts, _ in _LANGUAGES for start in starts] * 2
        + [(request, "") for *_, request in _LANGUAGES],
    }
    for domain, own in domains.items():
        yield from ((domain, *pair) for pair in chance.sample(own, EACH))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("out", type=Path)
    out, rows = options.parse_args().out, []
    tokenizer = AutoTokenizer.from_pretrained(WRITER, padding_side="left", clean_up_tokenization_spaces=False)
    model = AutoModelForCausalLM.from_pretrained(WRITER, dtype=torch.float32)
    torch.manual_seed(0)
    wanted = list(requests(random.Random(0)))

    def prompt(request: str, start: str) -> str:
        turns = [{"role": "system", "content": "Answer at length."}, {"role": "user", "content": request}]
        return start or tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    for first in range(0, len(wanted), BATCH):
        batch = wanted[first : first + BATCH]
        inputs = tokenizer([prompt(request, start) for _, request, start in batch], return_tensors="pt", padding=True)
        written = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=True, temperature=0.9, top_k=40)
        answers = tokenizer.batch_decode(written[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        for (domain, request, start), answer in zip(batch, answers, strict=True):
            answer = (start + answer).strip().rstrip("\ufffd")  # The last token may end inside a character.
            turns = [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]
            rows.append({"domain": domain} | ({"text": answer} if start or domain == "prose" else {"messages": turns}))
        out.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()
