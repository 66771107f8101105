"""The model writes its own calibration text, so that nothing is downloaded or licensed."""

import inspect
from typing import Any

import numpy as np
import torch

from workbench.console import progress
from workbench.running.runner import Runner
from workbench.text.prompts import prompts
from workbench.text.windows import Windows

_ROWS = 32


@torch.no_grad()
def own_text(runner: Runner, tokenizer: Any, count: int, length: int, seed: int) -> Windows:
    """Sample at temperature 1, which is the distribution under which KL is defined."""
    openings = prompts(tokenizer, count, seed)
    forced = torch.full((count, length), -1)
    for row, (_, tokens) in zip(forced, openings, strict=True):
        kept = tokens[: max(1, length // 2)]
        row[: len(kept)] = torch.tensor(kept)
    # Drawn on the CPU beforehand, so that the text depends on neither device nor batch size.
    draws = torch.rand(count, length, generator=torch.Generator().manual_seed(seed))
    model, rows = runner.whole(), []
    with progress("Writing text", count * length, "token") as bar:
        for tokens_so_far, chances in zip(forced.split(_ROWS), draws.split(_ROWS), strict=True):
            rows.append(_complete(model, tokens_so_far.to(runner.device), chances.to(runner.device), bar))
    return Windows(torch.cat(rows).cpu().numpy().astype(np.int32), tuple(domain for domain, _ in openings))


def _complete(model: Any, tokens: torch.Tensor, chances: torch.Tensor, bar: Any) -> torch.Tensor:
    """Fill the places that hold -1. All rows move in step, so none needs padding."""
    # Newer transformers renamed this argument.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    memory = None
    for position in range(1, tokens.shape[1]):
        output = model(input_ids=tokens[:, position - 1 : position], use_cache=True, **{keyword: memory})
        memory = output[keyword] if keyword in output else output.past_key_values
        cumulative = output.logits[:, -1].float().softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(cumulative, chances[:, position, None] * cumulative[:, -1:])[:, 0]
        drawn = drawn.clamp_(max=cumulative.shape[1] - 1)
        tokens[:, position] = torch.where(tokens[:, position] < 0, drawn, tokens[:, position])
        bar.update(len(tokens))
    return tokens
