"""Text that the model writes: its calibration text, so that nothing is downloaded or licensed, and sample answers."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

from workbench.errors import WorkbenchError, first_line
from workbench.model.model import Model
from workbench.runtime.devices import is_out_of_memory, plain_attention
from workbench.text.prompts import OWN_TEXT_VERSION, prompts
from workbench.text.sequences import TEST_SEQUENCES, Sequences

# The model writes its own calibration text, so that nothing is downloaded or licensed.

_CACHES = ("cache", "past_key_values", "cache_params", "state")  # What families call the argument.
_TEST_SEEDS = 1_000_003
_LONG_PROMPT = 96  # Tokens. Such a prompt is mostly the template's preamble, and would outweigh the model's reply.


class TooLargeToWriteError(Exception):
    """A streamed model would read every weight for each token."""


class _PreallocatedCacheLayer(DynamicLayer):
    """Keys and values with room for a whole sequence. The usual layer copies all of them at every token.

    Transformers' `StaticCache` attends over the empty room too. It is slower here, and its sums round differently, so
    it samples other text than stored analyses were measured on.
    """

    def __init__(self, filled: Any, length: int) -> None:
        self.__dict__.update(vars(filled))
        self._rooms = [pad(x, (0, 0, 0, length - x.shape[-2])) for x in (filled.keys, filled.values)]

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        for room, new in zip(self._rooms, (key_states, value_states), strict=True):
            room[..., start:end, :] = new
        self.keys, self.values = (room[..., :end, :] for room in self._rooms)
        return self.keys, self.values


class Draw(NamedTuple):
    """A part of the model's own text."""

    sequences: int
    seed: int
    version: int = OWN_TEXT_VERSION


def held_out_draw(sequences: int = TEST_SEQUENCES, seed: int = 0) -> Draw:
    """Return the draw of text to measure on, whose seed is that of no likely calibration."""
    return Draw(sequences, _TEST_SEEDS + seed)


@torch.no_grad()
def generate_texts(model: Model, length: int, parts: Sequence[Draw]) -> list[Sequences]:
    """Sample at temperature 1, which is the distribution under which KL is defined. The ranks share the work.

    The parts go through the model together, since each step reads all weights however few sequences it has.
    """
    tokenizer, runner, ranks = model.tokenizer, model.runner, model.runtime.ranks
    by_part = [prompts(tokenizer, count, length, seed, version) for count, seed, version in parts]
    openings = [prompt for own in by_part for prompt in own]
    forced = torch.full((count := len(openings), length), -1, device="cpu")
    for row, (_, tokens) in zip(forced, openings, strict=True):
        row[: len(tokens)] = torch.tensor(tokens, device="cpu")
    # Drawn on the CPU beforehand, so that devices and batch sizes differ only where rounding moves a draw.
    generators = [(part.sequences, torch.Generator().manual_seed(part.seed)) for part in parts]
    draws = torch.cat([torch.rand(rows, length, generator=own, device="cpu") for rows, own in generators])
    own = torch.tensor(ranks.share(range(count)), dtype=torch.long, device="cpu")

    def attempt() -> bytes:
        runner.require_blockwise()  # Before the sampling, which would be for nothing.
        if runner.streamed:
            raise TooLargeToWriteError
        module, written = runner.whole(), b""
        with model.runtime.progress("Generating text", length * len(own), "token") as bar:
            for rows in own.tensor_split(-(-len(own) // runner.plan.sampled_rows)) if len(own) else ():
                try:
                    filled = complete(module, forced[rows].to(runner.device), draws[rows].to(runner.device), bar)
                except Exception as error:  # Each architecture's cache fails in its own way.
                    if is_out_of_memory(error):
                        raise
                    raise WorkbenchError(
                        f"transformers cannot generate with {runner.layout.name} ({first_line(error)}). Pass --text."
                    ) from error
                written += filled.cpu().numpy().tobytes()
        return written

    written = None
    with suppress(TooLargeToWriteError):
        written = runner.retry_on_oom(attempt, length)
    if not ranks.all(written is not None) or written is None:
        raise TooLargeToWriteError
    gathered = np.frombuffer(b"".join(ranks.exchange(written)), np.int64).reshape(count, length)
    found = []
    for part, own_prompts in zip(parts, by_part, strict=True):
        sampled, gathered = gathered[: part.sequences], gathered[part.sequences :]
        sequences = Sequences(sampled.astype(np.int32), tuple(domain for domain, _ in own_prompts))
        starts = np.array([len(tokens) - 1 if len(tokens) >= _LONG_PROMPT else 0 for _, tokens in own_prompts])
        found.append(_counting_from(sequences, starts) if part.version > 1 and starts.any() else sequences)
    return found


def without_prompts(sequences: Sequences, model: Model, seed: int, version: int, first: int = 0) -> Sequences:
    """Own text from sequence `first` on, with only what the model wrote counted. Prompts recur from seed to seed."""
    openings = prompts(model.tokenizer, first + len(sequences), sequences.tokens.shape[1], seed, version)[first:]
    return _counting_from(sequences, np.array([len(tokens) for _, tokens in openings]))


def _counting_from(sequences: Sequences, starts: np.ndarray) -> Sequences:
    return replace(sequences, counted=np.arange(sequences.tokens.shape[1]) >= starts[:, None])


def complete(
    model: Any, tokens: torch.Tensor, chances: torch.Tensor | None, bar: Any = None, first: int = 1
) -> torch.Tensor:
    """Fill the places that hold -1, from `first` on, and greedily if there are no `chances`.

    Rows move in step, so none needs padding.
    """
    keyword = next((name for name in _CACHES if name in inspect.signature(model.forward).parameters), _CACHES[1])
    memory: Any = None
    for position in range(first, tokens.shape[1]):
        start = 0 if memory is None else position - 1  # A model that keeps no cache reads all of the text again.
        output = model(input_ids=tokens[:, start:position], use_cache=True, **{keyword: memory})
        memory = getattr(output, keyword, None)
        for index, layer in enumerate(getattr(memory, "layers", ())):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                memory.layers[index] = _PreallocatedCacheLayer(layer, tokens.shape[1])
        drawn = (
            output.logits[:, -1].argmax(-1) if chances is None else _drawn(output.logits[:, -1], chances[:, position])
        )
        tokens[:, position] = torch.where(tokens[:, position] < 0, drawn, tokens[:, position])
        if bar is not None:
            bar.update(len(tokens))
    return tokens


def _drawn(logits: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
    cumulative = logits.float().softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, chances[:, None] * cumulative[:, -1:])[:, 0].clamp_(max=logits.shape[1] - 1)


# Greedy continuations of a few prompts, to be read side by side.

NEW_TOKENS, MOST_PROMPTS, LONGEST_PROMPT = 40, 16, 512
PROMPTS = ("Why is the sky blue?", "Write a Python function that reverses a string.", "What is 17 times 23?")


def prompt_tokens(model: Model, prompts: Sequence[str]) -> list[list[int]]:
    if len(prompts) > MOST_PROMPTS or not all(isinstance(prompt, str) and prompt.strip() for prompt in prompts):
        raise WorkbenchError(f"Give at most {MOST_PROMPTS} prompts, each of them some text.")
    longest = min(LONGEST_PROMPT, most_positions(model) - NEW_TOKENS)
    found = [encoded(model.tokenizer, prompt) for prompt in prompts]
    if any(len(tokens) > longest for tokens in found):
        raise WorkbenchError(f"A prompt has more than {longest} tokens with its chat template. Give shorter ones.")
    return [with_blanks(tokens, NEW_TOKENS) for tokens in found]


def most_positions(model: Model) -> int:
    positions = model.layout.setting("max_position_embeddings") or model.layout.setting("n_positions")
    return positions if isinstance(positions, int) else sys.maxsize


def with_blanks(prompt: Sequence[int], count: int) -> list[int]:
    return [*prompt, *[-1] * count]


@torch.no_grad()
def continuations(module: Any, rows: Sequence[Sequence[int]], device: torch.device) -> list[list[int]]:
    """Return what the model writes into the blanks at the end of each row."""
    if not rows:
        return []
    length = max(map(len, rows))
    tokens = torch.tensor([with_blanks(row, length - len(row)) for row in rows], device=device)
    with plain_attention(device):
        filled = complete(module, tokens, None, first=min(row.index(-1) for row in rows)).tolist()
    return [own[row.index(-1) : len(row)] for own, row in zip(filled, rows, strict=True)]


def as_text(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Up to the first special token, which ends a turn or a text."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    end = next((place for place, token in enumerate(tokens) if token in special), None)
    return spelled(tokenizer, tokens[:end]) + "…" * (end is None)


def spelled(tokenizer: Any, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode([t for t in tokens if t < len(tokenizer)], clean_up_tokenization_spaces=False))


def encoded(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    return list(tokenizer.encode(text, add_special_tokens=False))
