"""Greedy continuations of a few prompts, to be read side by side."""

from collections.abc import Sequence
from typing import Any

import torch

from workbench.errors import WorkbenchError
from workbench.model.model import Model
from workbench.model.sampling import complete

NEW_TOKENS, MOST_PROMPTS, LONGEST_PROMPT = 40, 16, 512
PROMPTS = ("Why is the sky blue?", "Write a Python function that reverses a string.", "What is 17 times 23?")


def prompt_tokens(model: Model, prompts: Sequence[str]) -> list[list[int]]:
    if len(prompts) > MOST_PROMPTS or not all(isinstance(prompt, str) and prompt.strip() for prompt in prompts):
        raise WorkbenchError(f"Give at most {MOST_PROMPTS} prompts, each of them some text.")
    positions = model.layout.setting("max_position_embeddings") or model.layout.setting("n_positions")
    longest = min(LONGEST_PROMPT, positions - NEW_TOKENS) if isinstance(positions, int) else LONGEST_PROMPT
    found = [_encoded(model.tokenizer, prompt) for prompt in prompts]
    if any(len(tokens) > longest for tokens in found):
        raise WorkbenchError(f"A prompt has more than {longest} tokens with its chat template. Give shorter ones.")
    return found


@torch.no_grad()
def continuations(module: Any, prompts: Sequence[Sequence[int]], device: torch.device) -> list[list[int]]:
    if not prompts:
        return []
    length = max(map(len, prompts)) + NEW_TOKENS
    tokens = torch.tensor([[*prompt, *[-1] * (length - len(prompt))] for prompt in prompts], device=device)
    rows = complete(module, tokens, None).tolist()
    return [row[len(prompt) :][:NEW_TOKENS] for row, prompt in zip(rows, prompts, strict=True)]


def as_text(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Up to the first special token, which ends a turn or a text."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    end = next((place for place, token in enumerate(tokens) if token in special), None)
    return spelled(tokenizer, tokens[:end]) + "…" * (end is None)


def spelled(tokenizer: Any, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode([t for t in tokens if t < len(tokenizer)], clean_up_tokenization_spaces=False))


def _encoded(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
    )
    return list(tokenizer.encode(text, add_special_tokens=False))
