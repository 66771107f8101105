"""Whether a quantized model still behaves: how long its greedy answers follow the source's, and whether they end."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from workbench.evaluation.measurement import Behaviour
from workbench.model.model import Model
from workbench.model.sampling import encoded, most_positions, with_blanks

_LONGEST_ANSWER = 128
_SHORTEST_LOOP, _REPEATS = 16, 3  # In tokens, and in turns of the loop.
# Each calls for an answer of a few sentences, so that one which does not end is a fault.
_REQUESTS = (
    "In one sentence, why do leaves change colour in autumn?",
    "Write a Python function that adds two numbers. Give only the code.",
    "What is 12 times 14?",
    "Name three countries in South America.",
    "Translate into French: The library opens at nine.",
    "Write a two-line poem about rain.",
    "Give a JSON object with the name and the age of a cat.",
    "Which is heavier, a litre of water or a litre of oil? Answer briefly.",
    "Write a short note that thanks a neighbour for watering the plants.",
    "A train covers 90 km in 45 minutes. What is its speed in km/h?",
    "Write an SQL query that counts the rows of the table orders.",
    "Define the word 'fragile' in one sentence.",
    "List the days of the week.",
    "Correct the grammar: She don't like apples.",
    "What does the command ls -l do? Answer in one sentence.",
    "Suggest a title for a book about bees.",
)


class Questions:
    """The requests that a model is asked. There are as many as test sequences, and answers get half their length."""

    def __init__(self, model: Model, sequences: int, length: int) -> None:
        self._limit, self._stops = min(_LONGEST_ANSWER, length // 2), _stop_tokens(model)
        room = min(length, most_positions(model) - self._limit)
        asked = (encoded(model.tokenizer, request) for request in _REQUESTS[:sequences])
        self.rows = [with_blanks(tokens, self._limit) for tokens in asked if len(tokens) <= room]

    def behaviour(self, answers: Sequence[Sequence[int]], source: Sequence[Sequence[int]]) -> Behaviour | None:
        """Compare what was written into the rows with what the source wrote."""
        if not answers:
            return None
        agreed, lengths, runaway = [], [], []
        for own, expected in zip(answers, source, strict=True):
            own, expected = _up_to_stop(own, self._stops), _up_to_stop(expected, self._stops)
            differing = (place for place, (a, b) in enumerate(zip(own, expected, strict=False)) if a != b)
            agreed.append(next(differing, len(expected)))
            lengths.append(len(expected))
            should_stop = expected[-1] in self._stops and len(expected) <= self._limit // 2
            runaway.append(own[-1] not in self._stops and (should_stop or ends_in_a_loop(own)))
        return Behaviour(limit=self._limit, agreed=agreed, source_lengths=lengths, runaway=runaway)


def ends_in_a_loop(tokens: Sequence[int]) -> bool:
    found = np.array(tokens)
    spans = ((period, max(_SHORTEST_LOOP, (_REPEATS - 1) * period)) for period in range(1, len(found)))
    return any(
        (found[-span:] == found[-span - period : -period]).all()
        for period, span in spans
        if span + period <= len(found)
    )


def _up_to_stop(tokens: Sequence[int], stops: Collection[int]) -> Sequence[int]:
    return tokens[: next((place + 1 for place, token in enumerate(tokens) if token in stops), None)]


def _stop_tokens(model: Model) -> set[int]:
    files, name, stated = model.side_files, "generation_config.json", None
    with suppress(ValueError):  # As transformers does, which then goes by the model's config.
        stated = json.loads(files.read(name)).get("eos_token_id") if name in files else None
    found = (stated, model.layout.setting("eos_token_id"), model.tokenizer.eos_token_id)
    return {token for own in found for token in (own if isinstance(own, list) else [own]) if isinstance(token, int)}
